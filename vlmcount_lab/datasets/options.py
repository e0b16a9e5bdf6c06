"""What a design says about how to read its data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vlmcount_lab.support import validation

MAX_BYTES = 1024 * 1024 * 1024  # of a file that is read whole. COCO's training annotations have 450 MB
SKIP_ADVICE = 'To go on without such rows, add the line bad_rows = "leave_out".'

# The design fields that resolve an ambiguity, with their allowed values.
DISAMBIGUATION_FIELDS = {
    "answer_is": ("count", "index_from_0", "index_from_1"),
    "crowds": ("leave_out", "count"),
    "bad_rows": ("refuse", "leave_out"),
    "outlines": ("upright", "stored"),
}


@dataclass(frozen=True)
class Options:
    image_folder: Path | None = None
    classes: tuple[str, ...] | None = None
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)  # by role. An empty name means no column
    sheet: str | None = None
    answer_is: str | None = None
    crowds: str | None = None
    bad_rows: str | None = None
    encoding: str | None = None
    split: str | None = None  # if set, the `datasets` library loads the data set
    subset: str | None = None
    is_audit: bool = False  # an image may lack a true count
    object: str | None = None  # what an audit counts
    ignore_labels: bool = False  # an audit reads no true counts or masks
    is_format_2: bool = False  # a study stored in format 1 or 2 resumes with the true counts that it began with

    def select_classes(self, known: set[str]) -> set[str]:
        if self.classes is None:
            return known
        return {validation.parse_choice("class", name, sorted(known)) for name in self.classes}
