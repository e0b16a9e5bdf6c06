"""Generates a short title for a design."""

import textwrap
from collections.abc import Sequence
from pathlib import PureWindowsPath

from vlmcount_lab.stimuli.scene_fields import AXES, SCENE_FIELDS
from vlmcount_lab.study.design.block import Block
from vlmcount_lab.support.formatting import humanize

_MAX_TITLE_LENGTH = 90
_MAX_PROMPT_LENGTH = 24


def describe(blocks: Sequence[Block]) -> str:
    """Such as "Overlap · 3 prompts · baseline, uniform suppress"."""
    if blocks[0].audit:
        counted = f": {blocks[0].object}" if blocks[0].object else ""
        return f"Audit of {_list_subjects(blocks[0])[0]}{counted}"[:_MAX_TITLE_LENGTH]
    subjects = _deduplicate([subject for block in blocks for subject in _list_subjects(block)])
    levels = _deduplicate([level for block in blocks for level in block.prompt_levels or ()])
    typed = _deduplicate([text for block in blocks for text in block.prompts or ()])
    typed = [f"“{textwrap.shorten(text[:_MAX_TITLE_LENGTH], _MAX_PROMPT_LENGTH, placeholder='…')}”" for text in typed]
    plans = _deduplicate([humanize(name) for block in blocks for name in block.plans])

    parts = [_join_or_count(subjects, "kinds of image", 3)]
    if levels or typed:
        parts.append(_join_or_count(levels + typed, "prompts", 1 if typed else 3))
    if plans != ["baseline"]:
        swept = _deduplicate([name for block in blocks for name in _list_swept_fields(block)])
        parts.append(_join_or_count(plans, "plans", 2) + (f", by {humanize(' and '.join(swept))}" if swept else ""))
    if remedies := _deduplicate([humanize(name) for block in blocks for name in block.remedies or ()]):
        parts.append(_join_or_count(remedies, "remedies", 3))
    if any(block.maps for block in blocks):
        parts.append("maps")
    return textwrap.shorten(" · ".join(parts)[: 2 * _MAX_TITLE_LENGTH], _MAX_TITLE_LENGTH, placeholder=" …")


def _list_subjects(block: Block) -> list[str]:
    if block.images is not None:
        return [PureWindowsPath(block.images).name]  # it splits at either kind of slash
    if block.test_scenes:
        return ["Test scenes"]
    if len(block.axes or ()) == len(AXES):
        subjects = ["All five axes"]
    else:
        subjects = [SCENE_FIELDS[axis].label for axis in block.axes or ()]
    subjects += [SCENE_FIELDS[name].label for name, values in (block.scene or {}).items() if len(values) > 1]
    return subjects or ["Scenes"]


def _list_swept_fields(block: Block) -> list[str]:
    return [name for table in block.plan or () for name, value in table.items() if isinstance(value, list)]


def _deduplicate(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _join_or_count(names: list[str], plural: str, max_names: int) -> str:
    return ", ".join(names) if len(names) <= max_names else f"{len(names)} {plural}"
