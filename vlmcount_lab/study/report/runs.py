"""A study's answers, read from its directory for a report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

from vlmcount_lab.completion import Usage
from vlmcount_lab.errors import InputError
from vlmcount_lab.model_info import is_served
from vlmcount_lab.stimuli.scene_fields import MAX_SEED
from vlmcount_lab.study.report import rescoring
from vlmcount_lab.study.running.labels import Label, LabelStore
from vlmcount_lab.study.running.manifest import Manifest
from vlmcount_lab.study.running.multi_model import list_study_directories
from vlmcount_lab.study.running.rows import Row
from vlmcount_lab.study.running.store import StudyStore
from vlmcount_lab.support import validation
from vlmcount_lab.support.environment import DATA_DIRECTORY
from vlmcount_lab.support.formatting import join_names, pluralize

_MAX_NOTES = 5
_STATUS_LABELS = {
    "refused": "Refusals",
    "truncated": "Truncated responses",
    "reasoning_limit": "Responses whose reasoning used up max_new_tokens",
}
_FITTED_NOTE = (
    "The plan “fitted” is this lab's own, and not one of the paper's. It was fitted to the model on synthetic scenes, "
    "and part of any gain may be no more than a recalibration of the answer."
)


@dataclass(frozen=True, eq=False)
class StudyRun:
    label: str
    description: str
    rows: list[Row]  # the answers without a remedy
    store: StudyStore
    manifest: Manifest
    rescored: str  # how many counts the current parser changed
    notes: list[str]  # what was skipped, and the warnings that its answers carry
    remedied: list[Row]  # the counts by remedies. They stand apart, so that no table pools them with a plan's
    unlabelled: list[Row] = field(default_factory=list)  # an audit's answers with no true count, with any remedy
    labels: dict[str, Label] = field(default_factory=dict)  # the user's, by case name. The rows have their counts


def read_runs(paths: Iterable[str | Path]) -> list[StudyRun]:
    """Opens no file that a design names. The directory of a study of several models gives a run for each."""
    runs: list[StudyRun] = []
    for path in [member for root in paths for member in list_study_directories(Path(root))]:
        store = StudyStore(path)
        manifest = store.read_manifest()
        rows = list(store.read_rows())
        if not rows:
            raise InputError(f"The study in {store.path.name} has no answers yet.")
        _match_plan_names(rows, manifest, store)
        rescoring.rescore(rows, manifest)
        labels = _apply_labels(rows, store) if manifest.study.is_audit else {}

        parts = Path(manifest.model["id"]).name, manifest.model.get("quantization")
        label = " ".join(str(part) for part in parts if part)
        skipped = store.read_skipped()
        description = _describe_run(store, manifest.model, rows, manifest.planned - len(skipped))
        notes = [
            *manifest.study.notes,
            *manifest.notes,
            *describe_skipped(skipped, manifest.study.is_audit),
            *_describe_warnings(rows),
        ]
        notes += describe_completions(rows)
        if manifest.fitted_plans:
            notes.append(_FITTED_NOTE)
        direct_rows = [row for row in rows if "true_count" in row and "remedy" not in row]
        remedied = [row for row in rows if "true_count" in row and "remedy" in row]
        unlabelled = [row for row in rows if "true_count" not in row]
        rescored = rescoring.describe_rescoring(rows)
        runs.append(
            StudyRun(label, description, direct_rows, store, manifest, rescored, notes, remedied, unlabelled, labels)
        )
    return _disambiguate_labels(runs)


def _apply_labels(rows: list[Row], store: StudyStore) -> dict[str, Label]:
    """Give `rows` their current true counts: the user's, or else the data set's. Return the user's labels."""
    labels = LabelStore(store.path).read_labels(rows)
    true_counts = store.read_corrections() | {name: label.true_count for name, label in labels.items()}
    for row in rows:
        true_count = true_counts.get(row["value"], row.get("true_count"))
        if true_count != row.pop("true_count", None):
            row.pop("true_count_probability", None)
        if true_count is not None:
            row["true_count"] = true_count
    return labels


def _disambiguate_labels(runs: list[StudyRun]) -> list[StudyRun]:
    """Add the study's title to the labels of runs that share a model, and a number where that is equal too."""
    run_counts = Counter(run.label for run in runs)
    labels: list[str] = []
    for run in runs:
        label = run.label if run_counts[run.label] == 1 else f"{run.manifest.study.title} ({run.label})"
        candidates = chain([label], (f"{label} {number}" for number in count(2)))
        labels.append(next(candidate for candidate in candidates if candidate not in labels))
    return [replace(run, label=label) for run, label in zip(runs, labels, strict=True)]


def describe_skipped(skipped: dict[str, str], is_audit: bool = False) -> list[str]:
    """An audit has several answers for each photo, so their number would mislead."""
    reasons = Counter(skipped.values())
    top_reasons = reasons.most_common(_MAX_NOTES)
    notes = [f"{pluralize(size, 'answer is', 'answers are')} left out: {reason}" for reason, size in top_reasons]
    if is_audit:
        notes = [f"Left out: {reason}" for reason, _ in top_reasons]
    if len(reasons) > _MAX_NOTES:
        notes.append(f"In all, {len(skipped):,} answers are left out. The directory's left-out*.jsonl names each.")
    return notes


def _match_plan_names(rows: list[Row], manifest: Manifest, store: StudyStore) -> None:
    """Canonicalize each row's plan name. A name that the design lacks would be excluded from its plan's pairs."""
    planned = manifest.study.plans
    by_key = {plan.key: title for title, plan in planned.items() if plan}
    by_canonical_name = {validation.canonicalize(title): title for title in planned}
    for row in rows:
        row["preset"] = by_key.get(row.get("plan_key", ""), row["preset"])  # its title may have been reworded since
        if row["preset"] not in planned:
            if validation.canonicalize(row["preset"]) not in by_canonical_name:
                answer_id, preset = validation.abbreviate(row["id"]), validation.abbreviate(row["preset"])
                problem = f"the answer {answer_id} has the plan {preset}"
                raise InputError(f"In {store.path.name}, {problem}, which the design lacks. Fix or delete its line.")
            row["preset"] = by_canonical_name[validation.canonicalize(row["preset"])]


def _describe_run(store: StudyStore, model: dict[str, object], rows: list[Row], planned: int) -> str:
    kind = "A recorded run" if store.path.is_relative_to(DATA_DIRECTORY) else "A run"
    size = pluralize(len(rows), "answer")
    if len(rows) < planned:
        size = f"unfinished, {len(rows):,} of {pluralize(planned, 'answer')}"
    is_photos = all(row["layout"] > MAX_SEED for row in rows)  # made from their pixels, and not a scene's seed
    layouts = pluralize(len({row["layout"] for row in rows}), "image" if is_photos else "scene seed")
    runtime = f"at {model.get('host')}" if is_served(model) else f"in {model.get('dtype')}"
    return f"{kind} of {model['id']} {runtime}: {size} on {layouts}."


def describe_completions(rows: list[Row]) -> list[str]:
    """For a served model: its usage, its responses that are not ordinary answers, and the versions that answered."""
    completions = [completion for row in rows for completion in row.get("completions", ())]
    if not completions:
        return []
    notes = [f"The stored answers took {Usage().add_completions(completions)}."]
    statuses = Counter(completion.get("status") for completion in completions)
    if parts := [f"{label}: {statuses[status]:,}" for status, label in _STATUS_LABELS.items() if statuses[status]]:
        notes.append(f"{'. '.join(parts)}. Those without a count are listed as unparsable.")
    versions = Counter(completion["model"] for completion in completions if "model" in completion)
    if versions:
        names = [f"{name} ({size:,})" for name, size in versions.most_common(_MAX_NOTES)]
        notes.append(f"The server answered as {join_names(names)}.")
    return notes


def _describe_warnings(rows: list[Row]) -> list[str]:
    warnings = Counter(warning for row in rows for warning in row.get("warnings", ()))
    top_warnings = warnings.most_common(_MAX_NOTES)
    return [f"{pluralize(size, 'answer carries', 'answers carry')} a warning: {text}" for text, size in top_warnings]
