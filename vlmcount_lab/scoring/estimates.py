"""Groups answers, pairs them, and gives their means with a 95% bootstrap interval over layouts.

A layout is one image of the user's, or one seed: scenes of one seed share their positions whatever their count or look.
Answers on one layout are not independent, so layouts are what is resampled. Fewer than five give no interval.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

type Row = Mapping[str, Any]  # with at least layout, true_count and count
type Metric = Callable[[Row], float | None]  # None leaves the answer out
type Pairing = Callable[[Row], Hashable]  # equal for an answer and its partner
type Score = tuple[int, float]  # a layout, and a metric's value for one answer on it

RESAMPLES = 2000
MIN_LAYOUTS = 5
MAX_CLUSTERS = 1000  # more layouts than this are resampled in groups, which bounds the time and the memory
NO_INTERVAL_NOTE = f"A value has no interval if it has fewer than {MIN_LAYOUTS} scene seeds or images, or if all agree."
_MIN_WIDTH = 1e-12  # above the rounding error of a resampled mean
TAIL_PROBABILITY = 0.025  # the fraction that an interval leaves out at each end
_LAYOUT_DIGITS = 12  # of an image's hexadecimal digest: 48 bits, which a spreadsheet's numbers still represent exactly


def derive_image_layout(image_digest: str) -> int:
    return int(image_digest[:_LAYOUT_DIGITS], 16)


def compute_accuracy(row: Row) -> float:
    """An unparsable answer is wrong."""
    return float(row["count"] == row["true_count"])


def compute_relative_error(row: Row) -> float | None:
    """One term of MRCE (Eq. 1)."""
    if row["count"] is None or not row["true_count"]:
        return None
    return abs(row["count"] - row["true_count"]) / row["true_count"]


def compute_signed_error(row: Row) -> float | None:
    return None if row["count"] is None else row["count"] - row["true_count"]


@dataclass(frozen=True)
class Estimate:
    value: float | None
    low: float | None  # None with fewer than `MIN_LAYOUTS` layouts, or identical ones
    high: float | None
    n: int  # answers, or pairs of them
    unparsable: float  # their fraction
    layouts: int  # behind the value

    @property
    def sign(self) -> int | None:
        """1 if the interval lies above 0, -1 if below, and 0 if it contains 0. With no interval there is no verdict."""
        if self.low is None or self.high is None:
            return None
        return (self.low > 0) - (self.high < 0)

    @property
    def interval(self) -> tuple[float, float]:
        """For a chart. With no interval, both ends are the value."""
        value = self.value or 0.0
        return (value, value) if self.low is None or self.high is None else (self.low, self.high)

    def __str__(self) -> str:
        if self.value is None:
            return "undefined"
        if self.low is None:
            return f"{self.value:z.3f}"
        return f"{self.value:z.3f} [{self.low:z.3f}, {self.high:z.3f}]"


class Baseline:
    def __init__(self, rows: Iterable[Row], pairing: Pairing) -> None:
        self._pairing = pairing
        self._by_key = {pairing(row): row for row in rows}

    def find_pairs(self, rows: Iterable[Row]) -> list[tuple[Row, Row]]:
        """Each of `rows` that has a partner here, with that partner."""
        return [(row, self._by_key[key]) for row in rows if (key := self._pairing(row)) in self._by_key]


def find_closest_pairs(
    rows: Sequence[Row], baseline: Sequence[Row], key: Pairing, form: Pairing
) -> list[tuple[Row, Row]]:
    """Pairs with the same `key`. They have the same `form` too, unless neither side has a partner of its own form."""

    def get_exact_key(row: Row) -> Hashable:
        return key(row), form(row)

    shared = set(map(get_exact_key, rows)) & set(map(get_exact_key, baseline))
    others = Baseline([row for row in baseline if get_exact_key(row) not in shared], key)
    unmatched = (row for row in rows if get_exact_key(row) not in shared)
    return Baseline(baseline, get_exact_key).find_pairs(rows) + others.find_pairs(unmatched)


def estimate_mean(scores: Iterable[Score]) -> Estimate:
    """The mean of any values, each given after its layout."""
    score_list = list(scores)
    return _estimate_mean(score_list, [False] * len(score_list))


def estimate_fraction(flags: Iterable[tuple[int, bool]]) -> Estimate:
    """The fraction of the flags that are set, each given after its layout."""
    return _with_binomial_interval(estimate_mean((layout, float(flag)) for layout, flag in flags))


def estimate_metric(rows: Sequence[Row], metric: Metric) -> Estimate:
    estimate = _estimate_mean(_compute_scores(rows, metric), _flag_unparsable(rows))
    return _with_binomial_interval(estimate) if metric is compute_accuracy else _drop_zero_width(estimate)


def estimate_paired(rows: Sequence[Row], baseline: Sequence[Row], metric: Metric, key: Pairing) -> Estimate:
    return estimate_difference(Baseline(baseline, key).find_pairs(rows), metric)


def estimate_difference(pairs: Sequence[tuple[Row, Row]], metric: Metric) -> Estimate:
    """The mean of each answer minus its partner. A pair counts only if both sides are defined."""
    differences: list[Score] = []
    for row, partner in pairs:
        value = metric(row)
        partner_value = metric(partner)
        if value is not None and partner_value is not None:
            differences.append((row["layout"], value - partner_value))
    unparsable = [row["count"] is None or partner["count"] is None for row, partner in pairs]
    estimate = _estimate_mean(differences, unparsable)
    if metric is not compute_accuracy:
        return _drop_zero_width(estimate)
    if estimate.low is None or estimate.low != estimate.high:
        return estimate
    # Every layout has the same difference, so all resamples agree. This fraction of unseen ones could differ.
    unseen_fraction = 1 - TAIL_PROBABILITY ** (1 / estimate.layouts)
    center = (1 - unseen_fraction) * estimate.low
    return replace(estimate, low=center - unseen_fraction, high=center + unseen_fraction)


def estimate_contrast(rows: Sequence[Row], others: Sequence[Row], metric: Metric) -> Estimate:
    """One group's mean minus another's. Both are resampled together, so a layout that they share stays paired."""
    first = _compute_scores(rows, metric)
    second = _compute_scores(others, metric)
    layouts = _list_layouts(first + second)

    difference = _compute_mean(first) - _compute_mean(second) if first and second else None
    resampled = None
    if min(len(_list_layouts(first)), len(_list_layouts(second))) >= MIN_LAYOUTS:
        resampled = _resample_means(first, layouts) - _resample_means(second, layouts)
    return _with_interval(difference, resampled, _flag_unparsable([*rows, *others]), len(layouts))


def describe_change(accuracy: Estimate, error: Estimate) -> str:
    """Name the significant ones of two paired differences. A change can raise both the accuracy and the error."""
    findings = [
        {1: "more often right", -1: "less often right"}.get(accuracy.sign or 0),
        {-1: "closer", 1: "further off"}.get(error.sign or 0),
    ]
    return " and ".join(filter(None, findings)) or "no clear difference"


def _compute_scores(rows: Sequence[Row], metric: Metric) -> list[Score]:
    return [(row["layout"], value) for row in rows if (value := metric(row)) is not None]


def _list_layouts(scores: list[Score]) -> list[int]:
    return sorted({layout for layout, _ in scores})


def _flag_unparsable(rows: Sequence[Row]) -> list[bool]:
    return [row["count"] is None for row in rows]


def _compute_mean(scores: list[Score]) -> float:
    return float(np.mean([value for _, value in scores]))


def _estimate_mean(scores: list[Score], unparsable: list[bool]) -> Estimate:
    layouts = _list_layouts(scores)
    value = _compute_mean(scores) if scores else None
    resampled = _resample_means(scores, layouts) if len(layouts) >= MIN_LAYOUTS else None
    return _with_interval(value, resampled, unparsable, len(layouts))


def _resample_means(scores: list[Score], layouts: list[int]) -> np.ndarray:
    """[resample]: the mean in each resample of the layouts. It is NaN where a resample contains none of the scores."""
    cluster_of = dict(zip(layouts, _assign_clusters(len(layouts)), strict=True))
    cluster_count = min(len(layouts), MAX_CLUSTERS)
    clusters = [cluster_of[layout] for layout, _ in scores]
    sums = np.bincount(clusters, weights=[value for _, value in scores], minlength=cluster_count)
    sizes = np.bincount(clusters, minlength=cluster_count)

    resampled_sums, resampled_sizes = (_draw_resamples(cluster_count) @ np.stack([sums, sizes], axis=1)).T
    return resampled_sums / np.where(resampled_sizes > 0, resampled_sizes, np.nan)


def _assign_clusters(layouts: int) -> np.ndarray:
    """[layout]: the cluster that each is resampled with. Ordinarily a layout is a cluster of its own.

    Random groups of independent layouts are independent too, so resampling the groups estimates the same variance.
    """
    if layouts <= MAX_CLUSTERS:
        return np.arange(layouts)
    return np.random.RandomState(0).permutation(layouts) % MAX_CLUSTERS


@lru_cache(maxsize=16)
def _draw_resamples(clusters: int) -> np.ndarray:
    """[resample, cluster]: how often each is drawn. Seeded, so that a report is the same every time."""
    draws = np.random.RandomState(0).multinomial(clusters, [1 / clusters] * clusters, RESAMPLES)
    return draws.astype(np.uint8)  # a cluster is drawn once on average, and never 256 times


def _with_interval(value: float | None, resampled: np.ndarray | None, unparsable: list[bool], layouts: int) -> Estimate:
    low = high = None
    if resampled is not None:
        low, high = np.quantile(resampled[np.isfinite(resampled)], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
    unparsable_fraction = sum(unparsable) / max(len(unparsable), 1)
    return Estimate(value, low, high, len(unparsable), unparsable_fraction, layouts)


def _drop_zero_width(estimate: Estimate) -> Estimate:
    """If all layouts agree, the bootstrap would claim certainty. An unbounded metric has no exact interval instead."""
    if estimate.low is None or estimate.high is None or estimate.high - estimate.low > _MIN_WIDTH:
        return estimate
    return replace(estimate, low=None, high=None)


def _with_binomial_interval(estimate: Estimate) -> Estimate:
    """Where every answer is right, or every one wrong, all resamples agree, and the bootstrap would claim certainty.

    The exact (Clopper-Pearson) interval takes its place, with each layout as one trial.
    """
    if estimate.low is None or estimate.value not in (0, 1):
        return estimate
    bound = TAIL_PROBABILITY ** (1 / estimate.layouts)
    return replace(estimate, low=bound) if estimate.value == 1 else replace(estimate, high=1 - bound)
