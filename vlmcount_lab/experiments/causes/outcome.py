"""The result of the search for a cause."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from vlmcount_lab.case import Case
from vlmcount_lab.display import overlays
from vlmcount_lab.display.blocks import Block, Pictures, Section, Tile
from vlmcount_lab.display.records import Displayed
from vlmcount_lab.experiments.causes import classification, summary
from vlmcount_lab.experiments.causes.evidence import Redraw, Steadiness, Trial
from vlmcount_lab.experiments.causes.proposal import COUNTERFACTUALS

CAUSES = (*COUNTERFACTUALS, "number", "prior", "chance")
_EFFECT_LABELS = {"helps": "Clearly better.", "hurts": "Clearly worse.", "unclear": ""}
_ERASED_NOTE = "The same count here would not come from the objects."


@dataclass(frozen=True, repr=False)
class Causes(Displayed):
    steadiness: Steadiness
    redraws: list[Redraw]
    cause: str | None  # one of CAUSES. None if nothing was found, and until the search has finished
    erased: Trial | None  # the image without the objects, if a prior was tested for
    notes: list[str]  # what could not be tried, and why
    needs_mask: bool  # a mask, such as SAM's, would allow more counterfactuals
    cost: float  # in baseline predictions of the case
    finished: bool
    picture: Image.Image = field(repr=False)  # as shown, at most 1,024 pixels a side
    case: Case = field(repr=False)

    title = "Find the cause"

    @property
    def headline(self) -> str:
        """The finding in one short sentence, such as "It is the distractors."."""
        return summary.format_headline(
            self.case, self.steadiness, self.redraws, self.cause, self.finished, self.needs_mask
        )

    @property
    def strength(self) -> str | None:
        """The evidence for `cause`: "strong", "moderate" or "weak". None without a cause."""
        return classification.grade_evidence(self.cause, self.redraws, self.steadiness.true_count or 0)

    @property
    def helpful_rewording(self) -> Redraw | None:
        return next((redraw for redraw in self.redraws if (redraw.name, redraw.effect) == ("wording", "helps")), None)

    @property
    def sentences(self) -> list[str]:
        """The counts behind the headline. Until the search has finished, they are only about the consistency."""
        sentences = summary.describe_consistency(self.steadiness)
        if self.finished:
            sentences += summary.describe_counterfactuals(
                self.case, self.steadiness, self.redraws, self.erased, self.cause
            )
            sentences += summary.describe_evidence(self.steadiness, self.redraws, self.cause, self.strength)
        return sentences

    @property
    def text(self) -> str:
        """The whole finding."""
        return " ".join([self.headline, *self.sentences, *self.notes])

    def blocks(self) -> list[Block]:
        return [Section(self.headline, self.build_details())]

    def build_details(self) -> list[Block]:
        """The finding, and then the images with their counts. The one that shows the cause is second."""
        true_count = self.steadiness.true_count
        truth = "" if true_count is None else f"The true count is {true_count:,}."
        truth += f" “{_shorten_prompt(self.case)}”"
        tiles = [_build_tile(Trial("", "as shown", self.steadiness.counts, self.picture, self.case), truth)]
        for redraw in sorted(self.redraws, key=lambda redraw: redraw.name != self.cause):
            effect = _EFFECT_LABELS[redraw.effect] if self.finished else ""
            if _shorten_prompt(redraw.case) != _shorten_prompt(self.case):
                effect += f" “{_shorten_prompt(redraw.case)}”"
            tiles.append(_build_tile(redraw, effect, is_highlighted=redraw.name == self.cause))
        if self.erased:
            tiles.append(_build_tile(self.erased, _ERASED_NOTE, is_highlighted=self.cause == "prior"))
        return [" ".join(self.sentences), Pictures(tiles), *self.notes]

    def to_dict(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "strength": self.strength,
            "text": self.text,
            "steadiness": self.steadiness.to_dict(),
            "redraws": [redraw.to_dict() for redraw in self.redraws],
            "erased": self.erased and self.erased.to_dict(),
            "notes": self.notes,
            "needs_mask": self.needs_mask,
            "cost": self.cost,
            "finished": self.finished,
        }


def _build_tile(trial: Trial, note: str, is_highlighted: bool = False) -> Tile:
    image = trial.picture.resize(overlays.fit_size(trial.picture.size, overlays.TILE_PIXELS), Image.Resampling.LANCZOS)
    counts = ", ".join("no count" if count is None else str(count) for count in trial.counts)
    return Tile(
        trial.title,
        image,
        f"It predicts {counts}. {note.strip()}".strip(),
        is_highlighted=is_highlighted,
        case=trial.case,
    )


def _shorten_prompt(case: Case) -> str:
    return textwrap.shorten(case.prompt.render(case.scene), 100)
