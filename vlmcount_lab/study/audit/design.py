"""Builds an audit's design from the arguments of the command, the page and Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlmcount_lab.study.design.study import Study


def create_design(
    images: str | Path, *, wordings: Sequence[str] = (), remedies: Sequence[str] = (), **fields: Any
) -> Study:
    """`fields` are further design fields, such as `object` and `max_images`. Reads no file."""
    shared = {name: value for name, value in fields.items() if value is not None} | {"images": images, "audit": True}
    blocks = [{"remedies": remedies} if remedies else {}, *([{"prompts": wordings}] if wordings else [])]
    return Study.from_dict(shared | {"block": blocks}).resolve_paths(Path.cwd())
