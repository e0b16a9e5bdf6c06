"""The Fix panel: each mitigation's count beside the true count."""

from dataclasses import replace

from markupsafe import Markup

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.experiments import mitigation
from vlmcount_lab.ui.lab import outcomes, probe_jobs
from vlmcount_lab.ui.lab.panels import experiment_views
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page, get_digest


def run_mitigations(page: Page, action: Action) -> None:
    """Open this panel, and run the mitigations unless they have run on this case."""
    page.view.panel = "fix"
    experiment_views.start_if_needed(page, mitigation.EXPERIMENT)


def render_panel(page: Page) -> Markup:
    offer = Markup()
    if reworded := _find_reworded_case(page):
        origin, image = page.state.audit_origin, page.case.image
        current = image and (get_digest(image.path), page.case.prompt.text)
        is_from_audit = origin is not None and current == (origin.image, origin.prompt)
        wording = reworded.prompt.render(reworded.scene)
        offer = render_template("wording_offer.html", page, wording=wording, is_from_audit=is_from_audit)
    return offer + experiment_views.render_experiment(page, mitigation.EXPERIMENT)


def use_wording(page: Page, action: Action) -> None:
    """The wording asks for the same objects, so the true count and the mask stay."""
    reworded = _find_reworded_case(page)
    if reworded is None:
        raise InputError("That is no longer on the page.")
    probe_jobs.open_and_run(page, replace(page.case, prompt=reworded.prompt, maps=replace(page.case.maps, token=None)))


def _find_reworded_case(page: Page) -> Case | None:
    """The current case in a wording that Fix or the search for a cause has shown to help."""
    fixes, causes = (outcomes.get_current_value(page, name) for name in ("fix", "causes"))
    rewording = (fixes and fixes.rewording) or (causes and causes.finished and causes.helpful_rewording)
    return rewording.case if rewording else None
