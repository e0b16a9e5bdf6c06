"""The outlines in the label editor: those of the photo's label, without the removed ones, and SAM's at each click."""

from dataclasses import dataclass

import numpy as np

from vlmcount_lab.case import Case
from vlmcount_lab.errors import BackgroundClickError, InputError
from vlmcount_lab.serving.service import Service
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.support.progress import Progress
from vlmcount_lab.ui import images
from vlmcount_lab.ui.controls import image_controls
from vlmcount_lab.ui.image_html import ImagePreview
from vlmcount_lab.ui.state import MAX_CLICKS, OutlineDraft

_MAX_PREVIEW_SIDE = 1280


@dataclass(frozen=True, eq=False)
class Photo:
    path: str
    size: tuple[int, int]
    labels: np.ndarray  # of its current label. All 0 if that has no mask
    preview: ImagePreview

    @classmethod
    def from_case(cls, case: Case) -> "Photo":
        assert case.image is not None
        stimulus = case.stimulus()
        size = stimulus.image.size
        labels = np.zeros(size[::-1], np.uint16) if stimulus.labels is None else stimulus.labels
        side = min(_MAX_PREVIEW_SIDE, max(images.PREVIEW_SIDE, *size))
        return cls(case.image.path, size, labels, ImagePreview.from_stimulus(stimulus, side))


@dataclass(frozen=True, eq=False)
class Outlines:
    draft_id: str
    requested: OutlineDraft
    accepted: OutlineDraft  # without the clicks that select the background
    labels: np.ndarray  # numbered from 1, with no gaps
    count: int
    preview: ImagePreview

    def matches_draft(self, draft: OutlineDraft | None) -> bool:
        return draft in (self.requested, self.accepted)


def compute_outlines(
    service: Service, photo: Photo, draft_id: str, draft: OutlineDraft, progress: Progress
) -> Outlines:
    labels = np.where(np.isin(photo.labels, draft.removed_labels), 0, photo.labels)
    clicks = draft.clicks
    while clicks:
        try:
            case = Case(image=ImageSource(photo.path, "sam", clicks=tuple(clicks)))
            added = service.stimulus(case, progress=progress).labels
        except BackgroundClickError as error:
            clicks = [click for click in clicks if click not in error.clicks]
        else:
            assert added is not None
            labels = np.where((labels == 0) & (added > 0), added.astype(np.uint16) + photo.labels.max(), labels)
            break

    is_used = np.bincount(labels.ravel()) > 0
    is_used[0] = False
    labels = (np.cumsum(is_used) * is_used).astype(np.uint16)[labels]
    accepted = draft.model_copy(update={"clicks": clicks})
    preview = photo.preview.with_mask(labels)
    return Outlines(draft_id, draft, accepted, labels, int(is_used.sum()), preview)


def apply_click(draft: OutlineDraft, point: tuple[int, int], photo: Photo, shown: Outlines | None) -> OutlineDraft:
    """A click on an outline or a mark removes it, and any other adds an object."""
    stored_label = int(photo.labels[point[::-1]])
    if stored_label and stored_label not in draft.removed_labels:
        return draft.model_copy(update={"removed_labels": [*draft.removed_labels, stored_label]})

    clicks = draft.clicks
    if shown and (label := shown.labels[point[::-1]]):
        clicks = [click for click in clicks if shown.labels[click[::-1]] != label]
    if clicks == draft.clicks:
        clicks = list(image_controls.toggle_click(clicks, point, photo.size))
    if len(clicks) > MAX_CLICKS:
        raise InputError(f"A photo takes up to {MAX_CLICKS} clicks at a time. Save it, and open it again for more.")
    return draft.model_copy(update={"clicks": clicks})
