"""One custom image with its true count and metadata."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmcount_lab.datasets.load_report import LoadReport


@dataclass(frozen=True, slots=True)
class Outlines:
    """A mask that is not drawn yet. Each object's shape stays JSON, since few of them may ever be needed."""

    width: int | None  # the image's, as the annotations give it
    height: int | None
    shapes: Sequence[Any]  # bytes, or a view of them: COCO's polygons or run lengths, or a patch of CVAT's brush


@dataclass(frozen=True, slots=True)
class Embedded:
    """An image inside a table. Its bytes are not kept: a run unpacks those that it needs into its directory."""

    file_name: str  # made from its bytes
    table: Path = field(compare=False)
    given_name: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Example:
    """An image and a true count. An image may be in several examples, each with its own question."""

    name: str  # the file's name as the data set gives it
    path: Path | Embedded
    true_count: int | None  # None only in an audit
    columns: dict[str, str] = field(default_factory=dict)  # they fill the prompts' {fields}, and group the report
    mask: Path | Embedded | Outlines | None = None
    layout: int | None = None  # set on exported scenes: those of one layout are not independent
    question: str | None = None  # None if the data set has no questions, and empty if this row lacks its own
    object: str | None = None  # what is counted, likewise
    is_plural: bool = False  # the data set names its objects as “birds”, and not as “bird”

    @property
    def fields(self) -> dict[str, str]:
        """What a typed prompt can use: every column, and {question} and {object} whatever their columns are called."""
        roles = {"question": self.question, "object": self.object}
        return self.columns | {role: text for role, text in roles.items() if text is not None}

    @property
    def missing_file(self) -> Path | None:
        named = (file for file in (self.path, self.mask) if isinstance(file, Path))
        return next((file for file in named if not os.path.isfile(file)), None)


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    report: LoadReport
