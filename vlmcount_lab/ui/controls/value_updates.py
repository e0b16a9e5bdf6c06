"""Applies a control's new value to the case or to the view."""

from pydantic import ValidationError

from vlmcount_lab.errors import InputError
from vlmcount_lab.ui.controls.registry import CONTROLS
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.state import RejectedValue, View


def set_value(page: Page, action: Action) -> None:
    if action.field in CONTROLS:
        page.state.refused.pop(action.field, None)
        page.state.refused[action.field] = RejectedValue(value=action.value, reason="")
        apply_pending_values(page)
    else:
        _set_view(page, action.field, action.value)


def apply_pending_values(page: Page) -> None:
    """Apply every pending value that the case now accepts, newest first.

    A rejected value stays in its control, with the reason, and is retried after each change. So a count that was too
    large takes effect as soon as the size allows it.
    """
    pending = page.state.refused
    for name in reversed(list(pending)):
        control = CONTROLS.get(name)
        try:
            if control and control.applies(page.case):
                page.case = control.change(page, pending[name].value)
        except InputError as error:
            pending[name].reason = str(error)
        else:
            del pending[name]
            return apply_pending_values(page)


def _set_view(page: Page, field: str, value: object) -> None:
    name, _, entry = field.partition(".")
    if name not in View.model_fields:
        raise InputError("That control is no longer on the page. Reload it.")
    if entry:
        value = getattr(page.view, name) | {entry: value}
    previous_view = page.view.model_copy()
    try:
        setattr(page.view, name, value)
    except ValidationError as error:
        raise InputError(f"{error.errors()[0]['msg']}.") from None

    if name == "design":
        page.view.is_design_typed = True
    elif name == "audit_filter":
        page.view.audit_page = 0
    elif name == "vary":  # each variable retains the values that were typed for it
        page.view.typed_values[previous_view.vary] = previous_view.vary_values
        page.view.vary_values = page.view.typed_values.pop(page.view.vary, None)
