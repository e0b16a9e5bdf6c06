"""Parses stored answers again with the current parser, and migrates their map names.

Only the rows in memory change. The study's files are never written.
"""

from collections.abc import Callable
from functools import cache

from vlmcount_lab.completion import STATUSES_WITHOUT_COUNT
from vlmcount_lab.remedies.aggregation import aggregate_counts
from vlmcount_lab.scoring.parsing import parse_count, reasoning
from vlmcount_lab.study.migrations import rules as format_rules
from vlmcount_lab.study.report.cells import PROBABILITY_FIELDS
from vlmcount_lab.study.report.row_inputs import get_question
from vlmcount_lab.study.running.manifest import Manifest
from vlmcount_lab.study.running.rows import Row, get_status
from vlmcount_lab.support.formatting import join_names, pluralize

_MAX_SCORED_COUNT = 99  # the count probabilities end here


def rescore(rows: list[Row], manifest: Manifest) -> None:
    """A row whose count changes keeps the old one as `stored_count`."""
    is_reasoning_model = _is_reasoning_model(rows, manifest)
    parse = cache(_parse_response)  # most responses recur
    for row in rows:
        format_rules.migrate_lpv_key(row, manifest.study.format)
        if row["answer"] and get_status(row) not in STATUSES_WITHOUT_COUNT:
            # Older lines do not say whether the chat template opened a reasoning block. One that gave a count had
            # closed it.
            in_thought = row.get("in_thought", is_reasoning_model and row["count"] is None)
            _set_count(row, parse(row["answer"], get_question(row), row["cut_off"], in_thought, row["count"]))
        elif row.get("step_responses"):
            _rescore_steps(row, parse)
        if row["count"] is None or max(row["count"], row.get("true_count", 0)) > _MAX_SCORED_COUNT:
            _drop_probabilities(row)


def describe_rescoring(rows: list[Row]) -> str:
    changed = [row for row in rows if "stored_count" in row]
    prefix = f"The responses were parsed again with the current parser: {pluralize(len(changed), 'count')} changed"
    warning = ""
    if stale_count := sum("has_stale_count" in row for row in rows):
        warning = (
            f" The steps behind {pluralize(stale_count, 'count')} by your own remedies now parse differently. "
            "Run those remedies again in a new directory to update them."
        )
    if not changed:
        return f"{prefix}.{warning}"

    gained = sum(row["stored_count"] is None for row in changed)
    lost = sum(row["count"] is None for row in changed)
    kinds = {"to another number": len(changed) - gained - lost, "from unparsable": gained, "to unparsable": lost}
    breakdown = join_names(f"{size:,} {kind}" for kind, size in kinds.items() if size)
    return (
        f"{prefix}, {breakdown}. The tables use the new counts, without the probabilities and the maps' scores that "
        f"belonged to the old ones. The stored answers are unchanged.{warning}"
    )


def _rescore_steps(row: Row, parse: Callable[..., int | None]) -> None:
    """A user-provided remedy's count cannot be recomputed, so a row whose steps change is flagged instead."""
    steps, stored_counts = row["step_responses"], row.get("step_counts", [])
    if len(steps) != len(stored_counts):  # the line was edited
        return
    counts = [
        parse(step["answer"], step["prompt"], step["cut_off"], step["in_thought"], stored) if step["answer"] else stored
        for step, stored in zip(steps, stored_counts, strict=True)
    ]
    if counts == stored_counts:
        return
    row["step_counts"] = counts
    if "aggregation" in row:
        _set_count(row, aggregate_counts(row["aggregation"], counts, [step["answer"] for step in steps]))
    else:
        row["has_stale_count"] = True


def _parse_response(
    response: str, question: str | None, cut_off: bool, in_thought: bool, stored: int | None
) -> int | None:
    def parse_text(text: str) -> int | None:
        return parse_count(text, question, cut_off=cut_off, in_thought=in_thought)

    # A response is stored without trailing whitespace, which may be the only sign that a truncated number is complete.
    if cut_off and stored is not None and parse_text(f"{response} ") == stored:
        return stored
    return parse_text(response)


def _is_reasoning_model(rows: list[Row], manifest: Manifest) -> bool:
    has_closing_delimiter = any(tag in row["answer"] for row in rows for tag in reasoning.CLOSING_DELIMITERS)
    return has_closing_delimiter or "think" in manifest.model["id"].lower()


def _set_count(row: Row, count: int | None) -> None:
    """The probabilities and the maps were computed at the old count's position, so they are dropped with it."""
    if count == row["count"]:
        return
    row["stored_count"] = row["count"]
    row["count"] = count
    _drop_probabilities(row)
    row.pop("count_probability", None)
    row.pop("heatmap", None)
    if "maps" in row:
        row["maps"] = {}


def _drop_probabilities(row: Row) -> None:
    for name in PROBABILITY_FIELDS:
        row.pop(name, None)
