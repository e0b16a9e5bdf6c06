"""The data that the Lab displays for one run."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from vlmcount_lab.errors import InputError
from vlmcount_lab.map_options import ENCODER_MAP
from vlmcount_lab.result import Result
from vlmcount_lab.ui.image_html import ImagePreview
from vlmcount_lab.ui.page import Page
from vlmcount_lab.ui.session import Computed

if TYPE_CHECKING:
    from vlmcount_lab.experiments import Diagnosis


@dataclass(frozen=True, eq=False)
class Run:
    """Its parts arrive in this order: the count, the maps, the diagnosis and the baseline."""

    result: Result
    preview: ImagePreview
    diagnosis: "Diagnosis | None" = None
    baseline: Result | None = None  # the same case with no intervention
    origin: Literal["live", "file", "recorded"] = "live"


def get_displayed_run(page: Page) -> Computed[Run] | None:
    """The latest run, recomputed for the case's map options where that needs no model."""
    computed = page.session.panels.get("probe")
    if computed is None or computed.case is None or computed.case.maps == page.case.maps:
        return computed
    return page.session.memoize("shown run", (computed, page.case.maps), lambda: _apply_map_options(computed, page))


def _apply_map_options(computed: Computed[Run], page: Page) -> Computed[Run]:
    run = computed.value
    options = page.case.maps

    def apply_options(result: Result) -> Result | None:
        retained = [ENCODER_MAP] if ENCODER_MAP in result.maps else []
        return result.with_options(replace(options, extra=(*options.extra, *retained)))

    try:
        result = apply_options(run.result)
        baseline = run.baseline and (apply_options(run.baseline) or replace(run.baseline, maps={}))
    except InputError:  # options for a deeper model than the result's
        return computed
    if result is None or computed.case is None:
        return computed
    return replace(
        computed, value=replace(run, result=result, baseline=baseline), case=replace(computed.case, maps=options)
    )
