"""Mitigations that need no fitting, no mask and no true count.

A remedy is a function `(lab, case)` that returns a record with `.count` and `.steps`, the results that it requested.
It raises `InputError` for an unsupported case.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vlmcount_lab.case import Case
from vlmcount_lab.remedies import scaffold, splitting, zooming
from vlmcount_lab.remedies.factories import from_image, from_images
from vlmcount_lab.remedies.record import Remedied, Remedy
from vlmcount_lab.remedies.scaffold import lines
from vlmcount_lab.remedies.splitting import split
from vlmcount_lab.remedies.voting import vote
from vlmcount_lab.remedies.zooming import zoom
from vlmcount_lab.vary.augmentations import AUGMENTATION_COUNT

__all__ = ["BUILT_IN", "BuiltIn", "Remedied", "Remedy", "from_image", "from_images", "lines", "split", "vote", "zoom"]


@dataclass(frozen=True)
class BuiltIn:
    run: Callable[..., Remedied]  # a remedy that also takes `progress`
    title: str
    max_answers: int
    get_unsupported_reason: Callable[[Case], str | None] = lambda case: None


# By the names that designs use.
BUILT_IN = {
    "split": BuiltIn(split, "Split the image", 1 + splitting.MAX_PARTS, splitting.get_unsupported_reason),
    "vote": BuiltIn(vote, "Vote over augmentations", AUGMENTATION_COUNT),
    "lines": BuiltIn(lines, "Draw lines across it", 1, scaffold.get_unsupported_reason),
    "zoom": BuiltIn(zoom, "Zoom into six tiles", zooming.MAX_ANSWERS, zooming.get_unsupported_reason),
}
