"""How a data set was read. It is plain data, which the command prints, study.json keeps and the report repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from vlmcount_lab.support.formatting import pluralize

ROLES = {"file": "image", "true_count": "true count", "question": "question", "object": "object", "mask": "mask"}
_MAX_EXAMPLES = 3
_MAX_EXAMPLE_LENGTH = 100


class CasePreview(BaseModel, frozen=True):
    image: str
    question: str  # as it is sent
    true_count: int | None = None

    def __str__(self) -> str:
        label = "" if self.true_count is None else f" True count: {self.true_count:,}."
        return f"{self.image}: “{self.question}”{label}"


class LoadWarning(BaseModel, frozen=True):
    """A warning that applies to several rows or files."""

    text: str  # a whole sentence, which says how many they are
    size: int
    examples: tuple[str, ...] = ()  # the first few

    def __str__(self) -> str:
        if not self.examples:
            return self.text
        more = f" and {self.size - len(self.examples):,} more" if self.size > len(self.examples) else ""
        return f"{self.text} Affected: {', '.join(self.examples)}{more}."


class DatasetSummary(BaseModel, frozen=True):
    source: str  # the name of the file or directory
    layout: str  # such as "a table" or "COCO annotations"
    cases: int
    images: int
    columns: dict[str, str] = {}  # the table's own name for each of `ROLES` that it has
    first_cases: tuple[CasePreview, ...] = ()
    left_out: tuple[LoadWarning, ...] = ()
    notes: tuple[LoadWarning, ...] = ()  # on what is kept

    @property
    def summary(self) -> str:
        size = f"{pluralize(self.cases, 'case')} on {pluralize(self.images, 'image')}"
        roles = [f"The {ROLES.get(role, role)} is in the column “{name}”." for role, name in self.columns.items()]
        return " ".join([f"{self.source} was read as {self.layout}: {size}.", *roles])

    def format_lines(self) -> list[str]:
        previews = [str(case) for case in self.first_cases]
        warnings = [str(warning) for warning in (*self.left_out, *self.notes)]
        return [self.summary, *previews, *warnings, *([] if self.left_out else ["Nothing was left out."])]


class WarningLog:
    """Collects warnings, and merges those with equal text."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], list[str]] = {}

    def add(self, text: str, noun: str = "", names: Sequence[str] = ()) -> None:
        """The {} in `text` becomes the amount, such as '3 rows'. With no `noun`, it applies to the whole data set."""
        if names or not noun:
            self._names.setdefault((text, noun), []).extend(names)

    def discard(self, names: set[str]) -> None:
        """Remove `names` from every warning, and the warnings that then apply to nothing."""
        remaining = {key: [name for name in listed if name not in names] for key, listed in self._names.items()}
        self._names = {(text, noun): listed for (text, noun), listed in remaining.items() if listed or not noun}

    def collect(self) -> tuple[LoadWarning, ...]:
        warnings = []
        for (text, noun), names in self._names.items():
            examples = tuple(name[:_MAX_EXAMPLE_LENGTH] for name in names[:_MAX_EXAMPLES])
            sentence = text.replace("{}", pluralize(len(names), noun), 1) if noun else text
            warnings.append(LoadWarning(text=sentence, size=len(names), examples=examples))
        return tuple(warnings)


@dataclass
class LoadReport:
    layout: str = "a table"
    columns: dict[str, str] = field(default_factory=dict)
    left_out: WarningLog = field(default_factory=WarningLog)
    notes: WarningLog = field(default_factory=WarningLog)
