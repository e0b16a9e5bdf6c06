"""One question about one image in an audit, with its answers, label and trust score."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from more_itertools import map_reduce

from vlmcount_lab.study.design.audits import VIEWS_REMEDY, list_wordings
from vlmcount_lab.study.design.subjects import Question
from vlmcount_lab.study.report.row_cases import has_question
from vlmcount_lab.study.report.runs import StudyRun
from vlmcount_lab.study.running.rows import Row

type LabelSource = Literal["data set", "sampled", "chosen"]  # the last two are the user's


@dataclass(frozen=True)
class Entry:
    row: Row  # the answer to the unchanged image and question
    view_counts: list[int | None]  # on the unchanged image, and then on each augmented view
    label_source: LabelSource | None
    alternatives: dict[str, Row]  # by each other wording's text, and each remedy's name

    @property
    def name(self) -> str:
        return self.row["value"]

    @property
    def count(self) -> int | None:
        return self.row["count"]

    @property
    def true_count(self) -> int | None:
        return self.row.get("true_count")

    @property
    def probability(self) -> float | None:
        """Of `count`. None for a served model, and for a count above 99."""
        return self.row.get("count_probability")

    @property
    def agreement(self) -> float:
        """The fraction of the augmented views that repeat `count`."""
        augmented = self.view_counts[1:]
        return 0.0 if self.count is None else augmented.count(self.count) / len(augmented)

    @property
    def trust(self) -> float:
        """A score for ranking, from 0 to 1. It is not the probability that `count` is right."""
        return (self.agreement + (self.probability or 0)) / 2

    @property
    def label_warning(self) -> str | None:
        """For a data set's label, if all views give one other count, or all exceed it: labels often omit objects."""
        counts = [count for count in self.view_counts if count is not None]
        if self.label_source != "data set" or self.true_count is None or len(counts) < len(self.view_counts):
            return None
        if min(counts) > self.true_count:
            return "Check the label: every view counts more."
        return "Check the label: every view counts fewer." if min(counts) == max(counts) < self.true_count else None

    @property
    def random_key(self) -> bytes:
        """Sorts the entries into a fixed random order, which does not depend on their answers."""
        return hashlib.sha256(self.name.encode(errors="replace")).digest()


def list_entries(run: StudyRun) -> list[Entry]:
    """The least trusted first, with ties in random order. A case whose views are unanswered has no entry yet."""
    wordings = {text: Question(template=text) for text in list_wordings(run.manifest.study.blocks)}
    entries = []
    for name, rows in map_reduce([*run.rows, *run.remedied, *run.unlabelled], lambda row: row["value"]).items():
        direct_rows = [row for row in rows if "remedy" not in row]
        base_row = next((row for row in direct_rows if has_question(row, Question())), None)
        alternatives = {row["remedy"]: row for row in rows if "remedy" in row}
        augmented_counts = alternatives.get(VIEWS_REMEDY, {}).get("step_counts", [])[1:]
        if base_row is None or not augmented_counts:
            continue
        for text, question in wordings.items():
            alternatives |= {f"“{text}”": row for row in direct_rows if has_question(row, question)}
        source: LabelSource | None = "data set" if "true_count" in base_row else None
        if label := run.labels.get(name):
            source = "sampled" if label.is_sampled else "chosen"
        entries.append(Entry(base_row, [base_row["count"], *augmented_counts], source, alternatives))
    return sorted(entries, key=lambda entry: (entry.count is not None, entry.trust, entry.random_key))
