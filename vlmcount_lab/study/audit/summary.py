"""Answers an audit's three questions: how accurate the counts are, which to check, and what would help."""

from collections.abc import Sequence

from vlmcount_lab.display.blocks import Block, Section, Table
from vlmcount_lab.scoring import estimates
from vlmcount_lab.scoring.estimates import Estimate, compute_accuracy, compute_relative_error
from vlmcount_lab.study.audit.entries import Entry
from vlmcount_lab.study.audit.risk_coverage import MIN_LABELS, RiskCoverage
from vlmcount_lab.study.audit.sampling import AccuracyEstimate, select_scored
from vlmcount_lab.support.formatting import pluralize

_MRCE_NOTE = (
    "MRCE, the mean relative count error, averages |count − true count| / true count, and brackets are 95% intervals."
)


def build_blocks(entries: Sequence[Entry], accuracy: AccuracyEstimate | None, risk: RiskCoverage) -> list[Block]:
    if not entries:
        return ["No image has all of its answers yet. Resume the audit."]
    return [
        Section("Can you trust the counts?", _describe_accuracy(entries, accuracy)),
        Section("Which should you check?", _describe_order(entries, risk)),
        Section("What helps?", _describe_alternatives(entries)),
    ]


def _describe_accuracy(entries: Sequence[Entry], accuracy: AccuracyEstimate | None) -> list[Block]:
    labelled = [entry for entry in entries if entry.true_count is not None]
    exact_count = sum(entry.count == entry.true_count for entry in labelled)
    total = pluralize(len(entries), "count")
    if len(labelled) == len(entries):
        sentences = [f"{exact_count:,} of {total} ({exact_count / len(entries):.0%}) equal their labels."]
    elif accuracy:
        sentences = [
            f"About {accuracy.value:.0%} of the {total} are exact. The 95% interval is {accuracy.low:.0%} to "
            f"{accuracy.high:.0%}, from {accuracy.sample_size:,} labelled at random. More labels narrow it."
        ]
    else:
        is_small = len(entries) <= MIN_LABELS
        advice = (
            "Label them all." if is_small else f"Label {MIN_LABELS} photos at random to estimate the accuracy on all."
        )
        sentences = [f"That takes labels. {advice}"]
        if labelled:
            sentences.append(
                f"{exact_count:,} of {pluralize(len(labelled), 'labelled count')} are exact, but these are not a "
                "random sample."
            )

    consistent_count = sum(entry.agreement == 1 for entry in entries)
    sentences.append(
        f"{consistent_count:,} of {total} stay the same in all views: the photo, and shifted or mirrored copies. "
        "A consistent count can still be wrong."
    )
    if unparsable_count := sum(entry.count is None for entry in entries):
        sentences.append(f"{pluralize(unparsable_count, 'response has', 'responses have')} no count.")
    if doubtful_count := sum(bool(entry.label_warning) for entry in entries):
        sentences.append(
            f"The views agree against {pluralize(doubtful_count, 'label')}. Check those: either side may be wrong."
        )
    return [" ".join(sentences)]


def _describe_order(entries: Sequence[Entry], risk: RiskCoverage) -> list[Block]:
    has_probabilities = any(entry.probability is not None for entry in entries)
    method = "The sheet starts with the counts on which the views disagree most"
    method += ", and that have the lowest probability." if has_probabilities else "."
    difference = risk.estimate_difference()
    if difference is None or difference.sign is None:
        requirement = f"That takes {MIN_LABELS} random labels of photos that have the object"
        return [f"{method} None is flagged until this order is tested. {requirement}. So far: {len(risk.rows)}."]

    verdict = (
        "On the labelled photos it beats a random order, so the first half is flagged."
        if difference.sign == 1
        else "On the labelled photos it does not clearly beat a random order, so none is flagged."
    )
    rows = [
        [
            name,
            len(half),
            *(estimates.estimate_metric(half, metric) for metric in (compute_accuracy, compute_relative_error)),
        ]
        for name, half in zip(("More trusted", "Less trusted"), risk.halves, strict=True)
    ]
    table = Table(["Half", "Counts", "Accuracy", "MRCE"], rows)
    return [f"{method} {verdict}", table, f"The MRCEs differ by {difference}.", risk.create_chart()]


def _describe_alternatives(entries: Sequence[Entry]) -> list[Block]:
    scored = select_scored(entries)
    rows = []
    for name in dict.fromkeys(name for entry in entries for name in entry.alternatives):
        changes = [entry.alternatives[name]["count"] != entry.count for entry in entries if name in entry.alternatives]
        row: list[object] = [name, f"{sum(changes):,} of {len(changes):,}"]
        if scored:
            pairs = [(entry.alternatives[name], entry.row) for entry in scored if name in entry.alternatives]
            accuracy = estimates.estimate_difference(pairs, compute_accuracy)
            error = estimates.estimate_difference(pairs, compute_relative_error)
            row = [name, _format_verdict(accuracy, error), *row[1:], len(pairs), accuracy, error]
        rows.append(row)

    heading = ["Mitigation or wording", "Counts changed"]
    notes = ["`vote` is the views' median."]
    if scored:
        heading = [heading[0], "Verdict", *heading[1:], "Labelled pairs", "Δ accuracy", "Δ MRCE"]
        notes.append("Each Δ is paired with the model's plain count of the same labelled photo.")
        notes.append(_MRCE_NOTE)
    else:
        notes.append("Whether a change is for the better takes labels.")
    if not any("zoom" in entry.alternatives for entry in entries):
        notes.append("If the model misses small objects, test `zoom` on the page or with `--remedy zoom`.")
    return [Table(heading, rows), " ".join(notes)]


def _format_verdict(accuracy: Estimate, error: Estimate) -> str:
    return (
        "too few labels"
        if accuracy.n < MIN_LABELS or accuracy.sign is None
        else estimates.describe_change(accuracy, error)
    )
