"""Why a study's answers are wrong: `find_causes` on a sample of its miscounts, and each cause's fraction of them."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from vlmcount_lab.case import Case
from vlmcount_lab.charts import BLUE, Axis, Chart, Panel, Series
from vlmcount_lab.display.blocks import Block, Pictures, Table, Tile
from vlmcount_lab.errors import InputError
from vlmcount_lab.experiments.causes import Causes
from vlmcount_lab.experiments.causes.summary import CAUSE_TITLES
from vlmcount_lab.model_info import find_model_difference
from vlmcount_lab.scoring import estimates
from vlmcount_lab.study.report import worst
from vlmcount_lab.study.report.row_cases import rebuild_case
from vlmcount_lab.study.report.runs import StudyRun
from vlmcount_lab.study.running.rows import Row
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY
from vlmcount_lab.support import formatting, validation
from vlmcount_lab.support.progress import Progress, create_step_progress, ignore_progress

DEFAULT_SAMPLE_SIZE = 20
_EXAMPLES_PER_CAUSE = 2
_ROW_HEIGHT = 28  # in pixels
_TITLES = CAUSE_TITLES | {"none": "no cause found", "untested": "not testable without a mask"}
type Search = Callable[[Case, Progress], Causes]


def list_miscounts(run: StudyRun) -> list[Row]:
    """In a fixed random order, so that a larger sample contains a smaller one. Plans count only without a baseline."""
    rows = [row for row in run.rows if row["preset"] == "baseline"] or run.rows
    wrong = [row for row in rows if row["count"] != row["true_count"]]
    return sorted(wrong, key=lambda row: hashlib.sha256(row["id"].encode(errors="replace")).digest())


def search_miscounts(
    run: StudyRun,
    model: Mapping[str, Any],
    search: Search,
    sample: int = DEFAULT_SAMPLE_SIZE,
    *,
    read_files: bool = True,
    progress: Progress = ignore_progress,
) -> None:
    """Add the findings that the study's directory lacks. `model` describes the model that `search` runs.

    `read_files` must be off for a study that somebody else supplied.
    """
    sample = validation.parse_integer("sample", sample, 1, 1_000_000)
    if run.store.path == RECORDED_DIRECTORY:
        raise InputError("The recorded study is part of the lab, and takes no findings. Run a study of your own.")
    if difference := find_model_difference(run.manifest.model, model):
        expected = f"{run.manifest.model['id']} ({difference})"
        raise InputError(f"These miscounts are those of {expected}. Load that model to find their causes.")
    sampled = list_miscounts(run)[:sample]
    if not sampled:
        raise InputError("This study has no miscounts.")

    with run.store.lock(0):
        by_key = run.store.read_causes()
        for number, row in enumerate(sampled):
            finding = by_key.get(row["id"])
            if finding and not (read_files and finding["labels_digest"] is not None):
                continue
            case = rebuild_case(run, row, read_files)
            labels_digest = _hash_labels(case)
            if finding and finding["labels_digest"] == labels_digest:
                continue
            step = create_step_progress(progress, f"Miscount {number + 1} of {len(sampled)}", number / len(sampled))
            causes = search(case, step)
            run.store.add_cause(row["id"], causes.cause or "none", causes.text, causes.needs_mask, labels_digest)


def _hash_labels(case: Case) -> str | None:
    """Identify a photo's mask, which a finding depends on even if the answer does not. None for a scene."""
    if case.image is None:
        return None
    labels = case.stimulus().labels
    return "no mask" if labels is None else hashlib.sha256(labels.tobytes()).hexdigest()


def estimate_fractions(run: StudyRun) -> dict[str, estimates.Estimate]:
    """Each cause's fraction of the miscounts that were searched, the largest first."""
    searched = _list_findings(run)
    by_key = {}
    for cause in dict.fromkeys(finding["cause"] for _, finding in searched):
        by_key[cause] = estimates.estimate_fraction(
            (row["layout"], finding["cause"] == cause) for row, finding in searched
        )
    return dict(sorted(by_key.items(), key=lambda entry: -(entry[1].value or 0)))


def render_blocks(run: StudyRun) -> list[Block]:
    searched = _list_findings(run)
    if not searched:
        return []
    sample = f"{len(searched):,} of its {formatting.pluralize(len(list_miscounts(run)), 'miscount')}"
    method = f"For {run.label}, {sample} were drawn at random and tested on counterfactuals. Bars are 95% intervals."
    if without_mask := sum(bool(finding["needs_mask"]) for _, finding in searched):
        method += f" {formatting.pluralize(without_mask, 'image has', 'images have')} no mask, which limits the tests."

    by_key = estimate_fractions(run)
    rows = [[_TITLES[cause], round((fraction.value or 0) * fraction.n), fraction] for cause, fraction in by_key.items()]
    examples = [tile for cause in by_key for tile in _create_example_tiles(run, cause, searched)]
    return [method, _create_chart(by_key), Table(["Cause", "Miscounts", "Share"], rows), Pictures(examples)]


def _list_findings(run: StudyRun) -> list[tuple[Row, dict[str, Any]]]:
    by_key = {name: finding for name, finding in run.store.read_causes().items() if str(finding["cause"]) in _TITLES}
    for finding in by_key.values():
        if finding["needs_mask"] and finding["cause"] in ("none", "chance"):  # earlier releases stored "chance"
            finding["cause"] = "untested"
    return [(row, by_key[row["id"]]) for row in list_miscounts(run) if row["id"] in by_key] if by_key else []


def _create_chart(by_key: dict[str, estimates.Estimate]) -> Chart:
    values = [fraction.value for fraction in by_key.values()]
    intervals = [fraction.interval for fraction in by_key.values()]
    series = Series("share", BLUE, range(len(by_key)), values, intervals=intervals)
    x_axis = Axis("fraction of the miscounts", percent=True, from_zero=True)
    panel = Panel(x_axis, Axis(names=[_TITLES[cause] for cause in by_key]), [series])
    return Chart("Fraction of miscounts by cause", [[panel]], max(_ROW_HEIGHT * len(by_key), 80), horizontal=True)


def _create_example_tiles(run: StudyRun, cause: str, searched: list[tuple[Row, dict[str, Any]]]) -> list[Tile]:
    tiles = []
    for row, finding in [pair for pair in searched if pair[1]["cause"] == cause][:_EXAMPLES_PER_CAUSE]:
        if image := worst.decode_thumbnail(run, row):
            tiles.append(Tile(_TITLES[cause].capitalize(), image, str(finding["text"])[:400]))
    return tiles
