"""An audit's design. The first block asks each image its question, and a second one asks any other wordings.

Wordings and remedies may be added to an audit that already has answers.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vlmcount_lab.errors import InputError
from vlmcount_lab.study.design.block import Block

VIEWS_REMEDY = "vote"  # its steps are the augmented views


def normalize_blocks(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Validate an audit's blocks, and apply its defaults: the views, heatmaps, and skipping unusable images."""
    first, *others = blocks
    if any(not block.audit or block.source != first.source or not block.prompts for block in others):
        raise InputError("An audit has one data set. Each further block may only give prompts, to compare them.")
    if any(list(block.plans) != ["baseline"] or block.maps or block.prompt_levels for block in blocks):
        raise InputError("An audit takes no presets, plan, maps or prompt_levels. Run a study on its labels for those.")
    if first.prompts:
        raise InputError("An audit's first block asks the data set's question. Give prompts in a second [[block]].")
    first = replace(first, heatmaps=first.heatmaps is not False, bad_rows=first.bad_rows or "leave_out")
    return add_alternatives([first], list_wordings(blocks), ())


def list_wordings(blocks: Sequence[Block]) -> list[str]:
    return [wording for block in blocks[1:] for wording in block.prompts or ()]


def add_alternatives(blocks: Sequence[Block], wordings: Iterable[str], remedies: Iterable[str]) -> tuple[Block, ...]:
    first = replace(blocks[0], remedies=(VIEWS_REMEDY, *(blocks[0].remedies or ()), *remedies))
    prompts = (*list_wordings(blocks), *wordings)
    if not prompts:
        return (first,)
    return first, replace(first, prompts=prompts, remedies=None, heatmaps=False, count_probabilities=False)


def generalize_wording(template: str, object_name: str) -> str:
    """Replace `object_name` in `template` with the field {object}, so that it suits each case of the audit."""
    return (
        re.sub(rf"\b{re.escape(object_name)}\b", "{object}", template, flags=re.IGNORECASE) if object_name else template
    )


def get_fixed_block(blocks: Sequence[Block]) -> Block:
    """The part of the design that may not change when an audit resumes."""
    return replace(blocks[0], remedies=None, heatmaps=None, max_images=None, ignore_labels=None)
