"""`split`: cut the image between the objects, count each part, and add up.

Models seldom say 0, and they count an enlarged texture. So wherever the pixels show blobs on a simple background, only
the blobs are cut out: no part is empty, and none has a texture. Any other image is cut in four, and only if the model
says that it contains many. An image whose texture cannot be separated from its objects is not cut.
"""

import re

import numpy as np
from PIL import Image

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import Case
from vlmcount_lab.display.blocks import Tile
from vlmcount_lab.errors import InputError
from vlmcount_lab.remedies.aggregation import Aggregation, aggregate_counts
from vlmcount_lab.remedies.blobs import find_blobs, has_ambiguous_texture
from vlmcount_lab.remedies.parts import Parts, partition_by_blobs, partition_by_seams
from vlmcount_lab.remedies.record import Remedied, answer_cases, derive_case, draw_regions, load_stimulus
from vlmcount_lab.support.progress import Progress, create_step_progress, ignore_progress
from vlmcount_lab.vary import questions

MAX_PARTS = 12
_MIN_COUNT_TO_SPLIT = 9  # the baseline prediction from which an image without blobs is split
_MAX_ANALYSIS_SIDE = 768  # the cuts are found on a copy no larger
_MIN_SIDE = 16
_TOO_FEW_REASON = (
    f"Splitting needs several objects on a simple background, or a baseline count ≥ {_MIN_COUNT_TO_SPLIT}."
)
_AMBIGUOUS_REASON = (
    "The objects cannot be told from the background's texture, which the model would count in each part."
)
_GENERIC_NOUN = re.compile(r"(?:distinct |separate )?(?:object|shape|item|thing)s?")


def split(lab: AnswerBackend, case: Case, *, progress: Progress = ignore_progress) -> Remedied:
    """The first step is the baseline, and the others are the parts. It reads neither mask nor true count."""
    case = lab.resolve_defaults(case)
    if reason := get_unsupported_reason(case):
        raise InputError(reason)
    stimulus = load_stimulus(lab, case, progress)
    (baseline,) = answer_cases(lab, [case], create_step_progress(progress, "Counting the whole image", 0))
    parts = _partition_image(stimulus.image, case, baseline.count)
    if isinstance(parts, str):
        return Remedied(baseline.count, [baseline], f"The baseline prediction is used. {parts}", aggregation="first")

    crops = [parts.crop(part, stimulus) for part in range(1, parts.count + 1)]
    part_results = answer_cases(lab, [derive_case(case, crop.pixels, crop.labels) for crop in crops], progress)
    # Parts that were cut along seams may be empty, and the model may hallucinate objects in those.
    aggregation: Aggregation = "bounded_sum" if parts.is_visible.all() else "sum"
    part_counts = [step.count for step in part_results]
    count = aggregate_counts(aggregation, [baseline.count, *part_counts])
    note = _describe_sum(count, part_counts)
    overlay = draw_regions(stimulus.image, parts.regions, parts.find_label_positions(), part_counts)
    tiles = [Tile("The cuts", overlay, "Each number is the model's count of that part.")]
    return Remedied(count, [baseline, *part_results], note, tiles, aggregation=aggregation)


def get_unsupported_reason(case: Case) -> str | None:
    if questions.is_object_count(case):
        return None
    return (
        "Splitting needs a question whose answers add up over the parts, such as “How many cups are there?”. "
        "This one is not known to: it may depend on a place, a size, other objects or the background."
    )


def _partition_image(image: Image.Image, case: Case, baseline: int | None) -> Parts | str:
    """The parts to count, or the reason not to cut `image`."""
    downscaled = image.copy()
    downscaled.thumbnail((_MAX_ANALYSIS_SIDE, _MAX_ANALYSIS_SIDE))
    if min(downscaled.size) < _MIN_SIDE:
        return _TOO_FEW_REASON
    pixels = np.asarray(downscaled)

    blobs = find_blobs(pixels)
    if has_ambiguous_texture(pixels, blobs):
        return _AMBIGUOUS_REASON
    if blobs is None or blobs.count == 1:  # one blob may be a plate or a heap
        is_large = baseline is not None and baseline >= _MIN_COUNT_TO_SPLIT
        return partition_by_seams(pixels) if is_large else _TOO_FEW_REASON
    part_count = min(blobs.count, MAX_PARTS)
    if not _is_generic_question(case):  # a blob may be of another kind, and the model would say 1 of it
        part_count = min(part_count, baseline or 0)
    return partition_by_blobs(blobs, part_count) if part_count > 1 else _TOO_FEW_REASON


def _is_generic_question(case: Case) -> bool:
    if case.prompt.text is None:
        return case.prompt.level in ("P0", "P1")
    return bool(_GENERIC_NOUN.fullmatch(questions.get_object_phrase(case) or ""))


def _describe_sum(count: int | None, part_counts: list[int | None]) -> str:
    if None in part_counts:
        return "The baseline prediction is used: the model gave no count for a part."
    total = sum(filter(None, part_counts))
    addition = f"The parts give {' + '.join(map(str, part_counts))} = {total}."
    if count != total:
        return f"{addition} That is too far from the baseline, so the baseline prediction is used."
    return addition
