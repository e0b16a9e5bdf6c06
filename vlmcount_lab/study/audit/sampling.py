"""Estimates an audit's accuracy from labels on a random sample.

The sample is a prefix of the entries' fixed random order. Labels that the user chose are biased towards miscounts, so
outside the sample they only bound the estimate.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from vlmcount_lab.scoring.estimates import TAIL_PROBABILITY
from vlmcount_lab.study.audit.entries import Entry


@dataclass(frozen=True)
class AccuracyEstimate:
    """The fraction of all entries whose count is exact, with its 95% interval."""

    value: float
    low: float
    high: float
    sample_size: int


def find_next_unlabelled(entries: Sequence[Entry]) -> Entry | None:
    unlabelled = (entry for entry in entries if entry.true_count is None)
    return min(unlabelled, key=lambda entry: entry.random_key, default=None)


def select_sample(entries: Sequence[Entry]) -> list[Entry]:
    """All entries if all are labelled. Otherwise the labelled prefix, up to the last label that was drawn at random."""
    ordered = sorted(entries, key=lambda entry: entry.random_key)
    prefix = list(takewhile(lambda entry: entry.true_count is not None, ordered))
    if len(prefix) == len(entries):
        return prefix
    return prefix[: max((size for size, entry in enumerate(prefix, 1) if entry.label_source == "sampled"), default=0)]


def select_scored(entries: Sequence[Entry]) -> list[Entry]:
    """The labelled entries that the user did not select after seeing their counts, in the order of `entries`."""
    sample = {entry.name for entry in select_sample(entries)}
    return [entry for entry in entries if entry.name in sample or entry.label_source in ("data set", "sampled")]


def estimate_accuracy(entries: Sequence[Entry]) -> AccuracyEstimate | None:
    """The exact hypergeometric interval, within the bounds that all labels set. None without a sample."""
    sample = select_sample(entries)
    if not sample:
        return None
    from scipy.stats import hypergeom  # slow to import

    total, sample_size = len(entries), len(sample)
    exact_in_sample = sum(entry.count == entry.true_count for entry in sample)
    is_exact = [entry.count == entry.true_count for entry in entries if entry.true_count is not None]

    def is_not_too_few(exact_count: int) -> bool:
        return hypergeom.sf(exact_in_sample - 1, total, exact_count, sample_size) > TAIL_PROBABILITY

    def is_too_many(exact_count: int) -> bool:
        return hypergeom.cdf(exact_in_sample, total, exact_count, sample_size) <= TAIL_PROBABILITY

    first, end = (bisect_left(range(total + 1), True, key=test) for test in (is_not_too_few, is_too_many))
    estimates = [total * exact_in_sample / sample_size, first, end - 1]
    value, low, high = (np.clip(estimates, is_exact.count(True), total - is_exact.count(False)) / total).tolist()
    return AccuracyEstimate(value, low, high, sample_size)
