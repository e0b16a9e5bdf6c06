"""How the built-in remedies compute their count from their steps' counts. Reports repeat this after parsing again."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import ndimage

from vlmcount_lab.scoring.parsing.reasoning import mask_reasoning

type Aggregation = Literal["first", "median", "sum", "bounded_sum", "tiles"]

TILE_GRID = (2, 3)

_MAX_SUM_RATIO = 3
_AFFIRMATIVE = re.compile(r"\W*(?:answer\W+)?yes\b", re.IGNORECASE)


def aggregate_counts(
    aggregation: Aggregation, counts: Sequence[int | None], responses: Sequence[str] = ()
) -> int | None:
    """For the sums, the first count is the baseline prediction, and the others are those of the parts.

    Only `tiles` needs the steps' `responses`.
    """
    if aggregation == "median":
        return _compute_median([count for count in counts if count is not None])
    baseline, *part_counts = counts
    if aggregation == "tiles":
        lower_bound = compute_lower_bound(read_tile_counts(counts, responses))
        return max(baseline or 0, lower_bound) or baseline
    if aggregation == "first" or None in part_counts:
        return baseline
    total = sum(filter(None, part_counts))
    if baseline is None:
        return total
    is_too_large = aggregation == "bounded_sum" and total > baseline * _MAX_SUM_RATIO
    return baseline if is_too_large or total * _MAX_SUM_RATIO < baseline else total


def is_affirmative(response: str) -> bool:
    return bool(_AFFIRMATIVE.match(mask_reasoning(response)))


def read_tile_counts(counts: Sequence[int | None], responses: Sequence[str]) -> np.ndarray:
    """`TILE_GRID` counts from the steps of `zoom`. A tile that is said to have the object has at least one."""
    tile_counts = np.zeros(math.prod(TILE_GRID), object)  # a parsed count may exceed 64 bits
    remaining_counts = iter(counts[1 + tile_counts.size :])
    for index, response in enumerate(responses[1 : 1 + tile_counts.size]):
        if is_affirmative(response):
            tile_counts[index] = next(remaining_counts, None) or 1
    return tile_counts.reshape(TILE_GRID)


def compute_lower_bound(tile_counts: np.ndarray) -> int:
    """The total if one object spans each connected group of occupied tiles, and no other crosses a border."""
    is_occupied = tile_counts > 0
    return int(tile_counts.sum() - np.count_nonzero(is_occupied) + ndimage.label(is_occupied)[1])


def _compute_median(counts: list[int]) -> int | None:
    """A half is rounded towards the first count."""
    if not counts:
        return None
    median = statistics.median(counts)
    return math.ceil(median) if counts[0] > median else math.floor(median)
