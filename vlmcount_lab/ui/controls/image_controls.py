"""The controls of an uploaded image: its mask, and clicks on the preview."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.rendering.placement import CANVAS_SIZE
from vlmcount_lab.support import validation
from vlmcount_lab.ui import images
from vlmcount_lab.ui.controls.control import Control
from vlmcount_lab.ui.controls.scene_controls import with_scene
from vlmcount_lab.ui.page import Action, Page, get_digest

MASK_TITLES = {"none": "No mask", "file": "A mask file", "clicks": "SAM, by clicks", "automatic": "SAM, automatic"}
_CLICK_TOLERANCE = 0.025  # fraction of the image's longer side: a click this close to a mark removes it

type _Point = tuple[int, int]


def _require_image(page: Page) -> ImageSource:
    if page.case.image is None:
        raise InputError("Open your image first, then its mask.")
    return page.case.image


def get_mask_kind(page: Page) -> str:
    image = page.case.image
    if image is None or image.mask is None:
        return page.state.awaits_mask or "none"
    if image.mask != "sam":
        return "file"
    return "clicks" if image.clicks else "automatic"


def _change_mask(page: Page, kind: Any) -> Case:
    """The mask file and the clicks are stashed, so that selecting their kind again restores them."""
    kind = validation.parse_choice("mask", kind, MASK_TITLES)
    image = _require_image(page)
    stash = page.state.set_aside
    if image.mask not in (None, "sam"):
        stash.mask = get_digest(str(image.mask))
    if get_mask_kind(page) == "clicks":
        stash.clicks = list(image.clicks)

    page.state.awaits_mask = "file" if kind == "file" else "clicks" if kind == "clicks" else None
    if kind == "clicks":
        return with_clicks(page, tuple(stash.clicks))
    mask = {"file": stash.mask and page.get_image_path(stash.mask), "automatic": "sam"}.get(kind)
    return replace(page.case, image=replace(image, mask=mask, clicks=()))


def with_clicks(page: Page, clicks: tuple[tuple[int, int], ...]) -> Case:
    """Empty `clicks` give no mask, since SAM with no clicks would mean automatic masks."""
    return replace(page.case, image=replace(_require_image(page), mask="sam" if clicks else None, clicks=clicks))


def parse_position(action: Action) -> tuple[float, float]:
    """A click's position, as fractions of the image's width and height."""
    x, y = (
        validation.parse_number("place", fraction, 0, 1)
        for fraction in validation.parse_sequence("place", action.value, 2)
    )
    return x, y


def to_pixel(position: tuple[float, float], size: tuple[int, int]) -> _Point:
    (x, y), (width, height) = position, size
    return min(int(x * width), width - 1), min(int(y * height), height - 1)


def toggle_click(clicks: Sequence[_Point], point: _Point, size: tuple[int, int]) -> tuple[_Point, ...]:
    """Remove the clicks near `point`, or add `point` if there are none."""
    others = tuple(click for click in clicks if math.dist(click, point) > _CLICK_TOLERANCE * max(size))
    return others if len(others) < len(clicks) else (*clicks, point)


def handle_image_click(page: Page, action: Action) -> None:
    x, y = parse_position(action)
    if page.case.scene:
        page.case = with_scene(page, page.case.scene.toggle_object(round(x * CANVAS_SIZE), round(y * CANVAS_SIZE)))
        return
    if get_mask_kind(page) != "clicks":
        page.show_message(action.place, "To mark objects by clicking, choose “SAM, by clicks” as the mask.")
        return

    size = images.get_stored_image(page, _require_image(page).path).size
    page.case = with_clicks(page, toggle_click(_require_image(page).clicks, to_pixel((x, y), size), size))
    page.state.awaits_mask = "clicks"


def restore_scene(page: Page, action: Action) -> None:
    """Restore the scene with its own question. One typed for the image would be scored against the scene's count."""
    if page.case.scene:
        return
    stash = page.state.set_aside
    stashed_case = Case.from_dict({"scene": stash.scene, "prompt": stash.prompt})
    maps = replace(page.case.maps, explain="answer", token=None)
    page.case = replace(page.case, scene=stashed_case.scene, image=None, prompt=stashed_case.prompt, maps=maps)
    page.state.counterfactual = None
    for control in ("text", "true_count", "mask"):
        page.state.refused.pop(control, None)


CONTROLS = {"mask": Control("Mask", get_mask_kind, _change_mask, lambda case: case.image is not None)}
