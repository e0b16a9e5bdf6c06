"""How each remedy does on average, from the recorded runs on scenes and on photos that ship with the lab."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from vlmcount_lab.case import Case
from vlmcount_lab.model_info import find_model_difference
from vlmcount_lab.remedies import BUILT_IN
from vlmcount_lab.scoring import estimates
from vlmcount_lab.scoring.estimates import Row
from vlmcount_lab.support import environment, files, structured_text
from vlmcount_lab.support.formatting import pluralize

RECORDED_DIRECTORY = environment.DATA_DIRECTORY / "recorded_remedies"
RECORDED_PHOTOS_DIRECTORY = environment.DATA_DIRECTORY / "recorded_audit"
_MIN_PAIRS = 20  # for a verdict: on fewer, the bootstrap's interval is too narrow


class Average(NamedTuple):
    verdict: str  # in a few words, for a table
    details: str


def describe_averages(model: Mapping[str, Any], case: Case) -> dict[str, Average]:
    """For each built-in remedy. `case` must have its defaults resolved."""
    recorded_model, rows = _load_recorded_run(RECORDED_DIRECTORY if case.scene else RECORDED_PHOTOS_DIRECTORY)
    if find_model_difference(recorded_model, model):
        rows = []
    rows = [row for row in rows if row["detail"] == case.detail and row["preset"] == "baseline"]
    baseline = [row for row in rows if "remedy" not in row]
    return {
        name: _describe_average([row for row in rows if row.get("remedy") == name], baseline, case) for name in BUILT_IN
    }


def _describe_average(rows: list[Row], baseline: list[Row], case: Case) -> Average:
    pairs = estimates.Baseline(baseline, lambda row: (row["layout"], row["value"])).find_pairs(rows)
    if not pairs:
        method = (
            "The built-in study “remedies”"
            if case.scene
            else "An audit of your photos (the Study tab, or `vlmcount audit`)"
        )
        return Average(
            "not measured",
            f"How it does on average has not been measured for this model at {case.detail} detail, so this one "
            f"outcome may be chance. {method} measures it.",
        )
    remedy_rows, baseline_rows = ([pair[side] for pair in pairs] for side in (0, 1))
    change = estimates.estimate_difference(pairs, estimates.compute_relative_error)
    sides = remedy_rows, baseline_rows
    exact, baseline_exact = (sum(row["count"] == row["true_count"] for row in side) for side in sides)
    error, baseline_error = (estimates.estimate_metric(side, estimates.compute_relative_error).value for side in sides)
    sample = pluralize(len(pairs), "generated scene") if case.scene else f"{len(pairs)} questions about COCO photos"
    sentences = [
        f"In a recorded run of this model on {sample}, it was exact on {exact}, and "
        f"the baseline on {baseline_exact}. The mean relative error was {error:.1%} with it and {baseline_error:.1%} "
        "without it."
    ]
    if change.low is not None and change.high is not None:
        low, high = (f"{100 * end:+z.1f}".replace("-", "−") for end in change.interval)
        sentences.append(f"The 95% interval of that difference is {low} to {high} percentage points.")
    if feature := _find_unrecorded_feature(case):
        sentences.append(f"That run had no {feature}, so it may not hold here.")
    if case.image:
        sentences.append("Your images may differ, and an audit with labels tests it on them.")
    if len(pairs) < _MIN_PAIRS:
        return Average("too few scenes to tell", " ".join(sentences))
    verdict = estimates.describe_change(estimates.estimate_difference(pairs, estimates.compute_accuracy), change)
    return Average(verdict if case.scene else f"{verdict} on COCO photos", " ".join(sentences))


def _find_unrecorded_feature(case: Case) -> str | None:
    if case.scene is None:
        return None if case.plan.is_baseline else "plan"
    if case.scene.count_objects("distractors") or case.scene.overlap:
        return "distractors or overlap"
    if not case.plan.is_baseline:
        return "plan"
    return None if case.prompt.text is None and case.prompt.level == "P1" else "question but level P1"


@cache
def _load_recorded_run(directory: Path) -> tuple[dict[str, Any], list[Row]]:
    lines = files.read_text(directory / "answers.jsonl").splitlines()
    return structured_text.read_json(directory / "study.json")["model"], [json.loads(line) for line in lines]
