"""Tests an audit's order on its labelled entries: do the counts that it trusts more have a lower error?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlmcount_lab.charts import BLUE, Axis, Chart, Panel, ReferenceLine, Series
from vlmcount_lab.scoring import estimates
from vlmcount_lab.scoring.estimates import Estimate, Row, compute_relative_error
from vlmcount_lab.study.audit.entries import Entry

MIN_LABELS = 20  # on fewer, the bootstrap's interval is too narrow
_MAX_POINTS = 100


@dataclass(frozen=True)
class RiskCoverage:
    rows: list[Row]  # the most trusted first. Each has a count, and a true count above 0

    @classmethod
    def from_entries(cls, entries: Sequence[Entry]) -> "RiskCoverage":
        """`entries` have the least trusted first."""
        return cls([entry.row for entry in reversed(entries) if compute_relative_error(entry.row) is not None])

    @property
    def halves(self) -> tuple[list[Row], list[Row]]:
        """The more trusted half, and the less trusted one."""
        return self.rows[: len(self.rows) // 2], self.rows[len(self.rows) // 2 :]

    def estimate_difference(self) -> Estimate | None:
        """The less trusted half's MRCE minus the other's, which is 0 for a random order. None on too few labels."""
        if len(self.rows) < MIN_LABELS:
            return None
        trusted, others = self.halves
        return estimates.estimate_contrast(others, trusted, compute_relative_error)

    def create_chart(self) -> Chart:
        sizes = np.arange(1, len(self.rows) + 1)
        risks = np.cumsum([compute_relative_error(row) or 0 for row in self.rows]) / sizes
        indices = np.unique(np.linspace(0, len(sizes) - 1, _MAX_POINTS).round().astype(int))
        coverage = (sizes[indices] / len(sizes)).tolist()
        curve = Series("the audit's order", BLUE, coverage, risks[indices].tolist(), symbol=None, line="solid")
        x_axis = Axis("counts accepted, the most trusted first", percent=True, from_zero=True)
        random_order = ReferenceLine("y", float(risks[-1]), "a random order", line="dash")
        panel = Panel(x_axis, Axis("MRCE of those counts", from_zero=True), [curve], [random_order])
        return Chart("Risk against coverage", [[panel]], panel_width=4.5)
