"""A remedy's result, and the helpers that query the model on derived images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import Case
from vlmcount_lab.display import overlays
from vlmcount_lab.display.blocks import Block, Pictures, Tile
from vlmcount_lab.display.overlays import RelativePosition
from vlmcount_lab.display.records import Displayed
from vlmcount_lab.errors import InputError
from vlmcount_lab.map_options import MapOptions
from vlmcount_lab.remedies.aggregation import Aggregation
from vlmcount_lab.result import Result
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.stimuli.stimulus import Stimulus
from vlmcount_lab.support import validation
from vlmcount_lab.support.progress import Progress, ignore_progress

_MAX_COUNT = 10**12


@dataclass(frozen=True, repr=False)
class Remedied(Displayed):
    count: int | None  # None if the remedy came to no count
    steps: Sequence[Result]  # every result that it requested
    note: str = ""  # how the count was computed
    tiles: Sequence[Tile] = field(default=(), repr=False)  # images that show it
    aggregation: Aggregation | None = field(default=None, kw_only=True)  # None for a user-provided remedy

    title = "A remedy's count"

    def __post_init__(self) -> None:
        count = validation.parse_optional_integer("A remedy's count", self.count, 0, _MAX_COUNT)
        steps = list(self.steps) if isinstance(self.steps, Iterable) else [self.steps]
        if not all(isinstance(step, Result) for step in steps):
            raise InputError("A remedy's steps must be the results that it got from the lab.")
        vars(self).update(count=count, steps=steps)

    def blocks(self) -> list[Block]:
        outcome = "It comes to no count." if self.count is None else f"It comes to {self.count:,}."
        return [f"{outcome} {self.note}".strip(), *([Pictures(self.tiles)] if self.tiles else [])]

    def to_dict(self) -> dict[str, Any]:
        return {"count": self.count, "step_counts": [step.count for step in self.steps], "note": self.note}


type Remedy = Callable[[Any, Case], Remedied]  # (lab, case). Any record with `count` and `steps` will do for `Remedied`


def load_stimulus(lab: AnswerBackend, case: Case, progress: Progress = ignore_progress) -> Stimulus:
    """The case's stimulus. It has a mask only if the plan needs one, so that no remedy can count from it."""
    if case.plan.needs_mask:
        stimulus = lab.stimulus(case, progress=progress)
        return Stimulus(stimulus.pixels, stimulus.labels)
    return Stimulus(case.stimulus().pixels)


def derive_case(
    case: Case, image: Image.Image | np.ndarray, mask: np.ndarray | None = None, prompt_prefix: str = ""
) -> Case:
    """The case's question, plan and detail, on another image. `case` must have its defaults resolved."""
    prompt = Prompt(text=prompt_prefix + case.prompt.render(case.scene))
    sources: tuple[Any, Any] = image, mask
    case = case.allow_out_of_scope()
    return replace(case, scene=None, image=ImageSource(*sources), prompt=prompt, maps=MapOptions())


def answer_cases(lab: AnswerBackend, cases: Iterable[Case], progress: Progress = ignore_progress) -> list[Result]:
    return lab.answer(list(cases), False, repeatable=True, progress=progress)


def create_tile(caption: str, step: Result) -> Tile:
    image = step.case.stimulus().image
    thumbnail = image.resize(overlays.fit_size(image.size, overlays.TILE_PIXELS), Image.Resampling.LANCZOS)
    return Tile(caption, thumbnail, f"Predicted: {format_count(step.count)}.", case=step.case)


def draw_regions(
    image: Image.Image, regions: np.ndarray, positions: Sequence[RelativePosition], counts: Sequence[int | None]
) -> Image.Image:
    """`image` with the borders of `regions`, and each region's count at its position."""
    size = overlays.fit_size(image.size, 2 * overlays.TILE_PIXELS)
    overlay = image.resize(size, Image.Resampling.LANCZOS).convert("RGBA")
    overlay.alpha_composite(overlays.render_outlines(regions, size).convert("RGBA"))

    draw = ImageDraw.Draw(overlay)
    font = ImageFont.load_default(max(size) // 14)
    for (x, y), count in zip(positions, counts, strict=True):
        text = "?" if count is None else format_count(count)
        draw.text((x * size[0], y * size[1]), text, "white", font, "mm", stroke_width=3, stroke_fill="black")
    return overlay.convert("RGB")


def format_count(count: int | None) -> str:
    return "no count" if count is None else f"{count:,}"
