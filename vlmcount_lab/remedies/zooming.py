"""`zoom`: look for the object in six enlarged tiles, and count it in those that have it.

In photos, models mostly miss small objects. They seldom count 0 in an empty tile, so each tile is first asked a
yes-or-no question. `aggregation` turns the tiles' counts into a lower bound, which can only raise the baseline.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import Case
from vlmcount_lab.display.blocks import Tile
from vlmcount_lab.errors import InputError
from vlmcount_lab.remedies import aggregation
from vlmcount_lab.remedies.aggregation import TILE_GRID
from vlmcount_lab.remedies.record import Remedied, answer_cases, derive_case, draw_regions, format_count, load_stimulus
from vlmcount_lab.support.progress import Progress, create_step_progress, ignore_progress
from vlmcount_lab.vary import questions

MAX_ANSWERS = 12

_MIN_SIDE = 16

type _Region = tuple[slice, slice]  # rows and columns


def zoom(lab: AnswerBackend, case: Case, *, progress: Progress = ignore_progress) -> Remedied:
    """The steps are the baseline, each tile's yes-or-no answer, and then the counts of the tiles that said yes."""
    case = lab.resolve_defaults(case)
    if reason := get_unsupported_reason(case):
        raise InputError(reason)
    stimulus = load_stimulus(lab, case, progress)
    (baseline,) = answer_cases(lab, [case], create_step_progress(progress, "Counting the whole image", 0))
    if min(stimulus.image.size) < _MIN_SIDE:
        note = f"The baseline prediction is used. The image has a side under {_MIN_SIDE} pixels."
        return Remedied(baseline.count, [baseline], note, aggregation="first")

    width, height = stimulus.image.size
    regions = _list_regions(height, width)
    tiles = [
        derive_case(case, stimulus.pixels[region], None if stimulus.labels is None else stimulus.labels[region])
        for region in regions
    ]
    presence_prompt = questions.build_presence_prompt(case)
    presence_steps = answer_cases(lab, [replace(tile, prompt=presence_prompt) for tile in tiles], progress)
    occupied = [
        tile for tile, step in zip(tiles, presence_steps, strict=True) if aggregation.is_affirmative(step.answer)
    ]
    count_steps = answer_cases(lab, occupied[: MAX_ANSWERS - 1 - len(tiles)], progress) if occupied else []

    steps = [baseline, *presence_steps, *count_steps]
    counts, responses = [step.count for step in steps], [step.answer for step in steps]
    tile_counts = aggregation.read_tile_counts(counts, responses)
    note = (
        f"The tiles show at least {aggregation.compute_lower_bound(tile_counts):,}, since neighbours may share an "
        f"object. The whole image gives {format_count(baseline.count)}, and the larger number is used."
    )
    tile_numbers = np.zeros((height, width), np.uint8)
    for number, region in enumerate(regions, 1):
        tile_numbers[region] = number
    centres = [((x.start + x.stop) / 2 / width, (y.start + y.stop) / 2 / height) for y, x in regions]
    overlay = draw_regions(stimulus.image, tile_numbers, centres, tile_counts.ravel().tolist())
    picture = Tile("The tiles", overlay, "Each number is the model's count of that tile.")
    return Remedied(
        aggregation.aggregate_counts("tiles", counts, responses), steps, note, [picture], aggregation="tiles"
    )


def get_unsupported_reason(case: Case) -> str | None:
    if questions.is_object_count(case):
        return None
    return "Zooming needs a question whose answers add up over tiles, such as “How many cups are there?”."


def _list_regions(height: int, width: int) -> list[_Region]:
    """In the order of `TILE_GRID`, whose second axis is the image's longer side."""

    def split_side(length: int, part_count: int) -> list[slice]:
        return [slice(*(round(length * end / part_count) for end in (part, part + 1))) for part in range(part_count)]

    short, long = map(split_side, sorted((height, width)), TILE_GRID)
    return [(across, along) if width >= height else (along, across) for across, along in product(short, long)]
