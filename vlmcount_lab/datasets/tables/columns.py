"""Assigns a role to each column of a table, by its name and its cells. An ambiguous column raises `InputError`."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from vlmcount_lab.datasets.example import Embedded
from vlmcount_lab.datasets.load_report import ROLES, LoadReport
from vlmcount_lab.datasets.options import Options
from vlmcount_lab.datasets.path_resolution import is_url
from vlmcount_lab.datasets.tables import cells
from vlmcount_lab.datasets.tables.names import (
    FALLBACK_NAMES,
    STANDARD_NAMES,
    is_count_like,
    is_file_name,
    normalize_name,
    rank_count_candidates,
)
from vlmcount_lab.datasets.tables.table_files import Record
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.parsing.question import is_counting_question
from vlmcount_lab.support import validation
from vlmcount_lab.support.formatting import join_names

_SAMPLE_SIZE = 200  # cells that show what a column contains
_MAX_LISTED_COLUMNS = 20

type Roles = dict[str, list[str]]  # the columns of each role. Several of them agree wherever both are filled in


@dataclass(frozen=True)
class Table:
    name: str  # of its file
    records: list[Record]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record.cells if name.strip()))

    def find_columns(self, names: frozenset[str]) -> list[str]:
        return [column for column in self.columns if normalize_name(column) in names and self.sample(column)]

    def iter_cells(self, column: str) -> Iterator[Any]:
        return (cell for record in self.records if cells.to_text(cell := record.cells.get(column)))

    def sample(self, column: str) -> list[Any]:
        return list(islice(self.iter_cells(column), _SAMPLE_SIZE))

    def matches_majority(self, column: str, predicate: Callable[[Any], object]) -> bool:
        sample = self.sample(column)
        return bool(sample) and 2 * sum(bool(predicate(cell)) for cell in sample) >= len(sample)


def choose_columns(table: Table, options: Options, report: LoadReport) -> Roles:
    roles = {role: _find_named_columns(table, role, name) for role, name in options.columns.items()}
    if options.ignore_labels:
        roles["true_count"] = []
    for role in ROLES:
        if role not in roles:
            assigned = {column for columns in roles.values() for column in columns}
            roles[role] = _CHOOSERS[role](_ColumnSearch(table, role, assigned, roles, report, options))
    report.columns |= {role: roles[role][0] for role in ROLES if roles[role]}
    return roles


def format_columns_hint(role: str, column: str) -> str:
    return f"\n[columns]\n{role} = {json.dumps(column, ensure_ascii=False)}"


def _find_named_columns(table: Table, role: str, name: str) -> list[str]:
    if not name:
        return []
    found = [column for column in table.columns if validation.canonicalize(column) == validation.canonicalize(name)]
    if not found:
        hint = validation.suggest_spelling(name, table.columns)
        raise InputError(
            f"[columns] gives “{name}” for {role}, and {table.name} lacks it.{hint} {_describe_columns(table)}"
        )
    return found


def _describe_columns(table: Table) -> str:
    more = ["others"] if len(table.columns) > _MAX_LISTED_COLUMNS else []
    return f"Its columns are {join_names([*map(validation.abbreviate, table.columns[:_MAX_LISTED_COLUMNS]), *more])}."


@dataclass(frozen=True)
class _ColumnSearch:
    table: Table
    role: str
    assigned: set[str]  # by other roles
    roles: Roles
    report: LoadReport
    options: Options

    def find_standard(self) -> list[str]:
        return [column for column in self.table.find_columns(STANDARD_NAMES[self.role]) if column not in self.assigned]

    def find_fallback(self) -> list[str]:
        return [column for column in self.table.find_columns(FALLBACK_NAMES[self.role]) if column not in self.assigned]

    def filter_columns(self, predicate: Callable[[Any], object], columns: Sequence[str] | None = None) -> list[str]:
        columns = [name for name in self.table.columns if name not in self.assigned] if columns is None else columns
        return [column for column in columns if self.table.matches_majority(column, predicate)]

    def require_agreement(self, columns: list[str], key: Callable[[Any], object] = cells.to_text) -> list[str]:
        """Return `columns`, or raise `InputError` if their values differ in a row."""
        for record in self.table.records if len(columns) > 1 else ():
            filled = {column: cell for column in columns if not cells.is_missing(cell := record.cells.get(column))}
            if len({key(cell) for cell in filled.values()}) > 1:
                values = join_names(validation.abbreviate(cells.to_text(cell)) for cell in filled.values())
                names = join_names(f"“{column}”" for column in filled)
                raise InputError(
                    f"In {self.table.name}, the columns {names} could each be the "
                    f"{ROLES[self.role]}, and {record.location.lower()} has {values}. Name the right one at the end of "
                    f"the design, as in:{format_columns_hint(self.role, next(iter(filled)))}"
                )
        return columns

    def create_missing_error(self, candidates: list[str]) -> InputError:
        return InputError(
            f"{self.table.name} needs a header with a column for the {ROLES[self.role]}, such as {self.role}. "
            f"{_describe_columns(self.table)} If it is one of them, name it at the end of the design, as in:"
            f"{format_columns_hint(self.role, candidates[0] if candidates else 'its name')}"
        )


def _choose_file_columns(search: _ColumnSearch) -> list[str]:
    """The image itself goes before a path, and a path before a URL or an id."""
    named = search.find_standard() + search.find_fallback()
    if embedded := [column for column in named if any(map(_is_embedded, search.table.iter_cells(column)))]:
        return search.require_agreement(embedded)
    if paths := search.filter_columns(_is_path, search.find_standard()) or search.filter_columns(_is_path, named):
        longest_first = sorted(paths, key=lambda column: -len(cells.to_text(search.table.sample(column)[0])))
        return search.require_agreement(longest_first, lambda cell: re.split(r"[/\\]", cells.to_text(cell))[-1])
    if search.find_standard():
        return search.require_agreement(search.find_standard())
    if addresses_or_ids := search.filter_columns(lambda cell: is_url(cells.to_text(cell)), named) or named:
        return addresses_or_ids[:1]
    if empty := [column for column in search.table.columns if normalize_name(column) in STANDARD_NAMES["file"]]:
        return empty[:1]
    raise search.create_missing_error(search.filter_columns(lambda cell: _is_embedded(cell) or _is_path(cell)))


def _choose_count_columns(search: _ColumnSearch) -> list[str]:
    standard = search.find_standard()
    count_like = [name for name in search.filter_columns(_is_count) if is_count_like(name) and name not in standard]
    if not standard:
        empty = [column for column in search.table.columns if normalize_name(column) in STANDARD_NAMES["true_count"]]
        if found := search.filter_columns(cells.as_list, search.find_fallback()) or empty:
            return found[:1]
        if solutions := [column for column in count_like if normalize_name(column) == "solution"]:
            others = [name for name in count_like if name not in solutions]
            return search.require_agreement(solutions + others, _parse_counts)[:1]
        candidates = rank_count_candidates(search.filter_columns(_is_count))
        candidates = [name for name in candidates if is_count_like(name) or not _is_serial(search.table, name)]
        if search.options.is_audit and not count_like:
            return []
        raise search.create_missing_error(candidates)

    # A column that says it is the true count wins over those that may be a model's answers, as in the lab's own files.
    if exact := [column for column in standard if normalize_name(column) == "truecount"]:
        answers = [column for column in standard if normalize_name(column) in ("count", "answer")]
        for column in answers:
            search.report.notes.add(f"The column “{column}” is not used, since “{exact[0]}” gives the true count.")
        standard = exact + [column for column in standard if column not in (*exact, *answers)]
    numeric = search.filter_columns(_is_count, standard)
    if not numeric:  # letters of options, or mistakes that each row will name
        return search.require_agreement(standard)
    search.require_agreement(numeric + count_like, _parse_counts)
    return numeric


def _choose_question_columns(search: _ColumnSearch) -> list[str]:
    """Under a nonstandard name, such as 'text', only questions are accepted: a caption may leak the count."""
    question_columns = search.filter_columns(lambda cell: isinstance(cell, str) and is_counting_question(cell))
    standard = search.find_standard()
    return search.require_agreement(
        standard or [column for column in question_columns if not search.table.matches_majority(column, _is_structure)]
    )


def _choose_object_columns(search: _ColumnSearch) -> list[str]:
    """Beside a question, "category" or "label" often says what kind of question it is, so only clear names count."""
    standard = search.filter_columns(_is_name, search.find_standard())
    if exact := [column for column in search.find_standard() if normalize_name(column) == "object"]:
        return exact
    if search.roles["question"]:
        return standard if len(standard) == 1 else []
    return search.require_agreement(standard or search.filter_columns(_is_name, search.find_fallback()))


def _choose_mask_columns(search: _ColumnSearch) -> list[str]:
    columns = search.filter_columns(lambda cell: not isinstance(cell, list | dict), search.find_standard())
    return search.require_agreement(columns)


_CHOOSERS = {
    "file": _choose_file_columns,
    "true_count": _choose_count_columns,
    "question": _choose_question_columns,
    "object": _choose_object_columns,
    "mask": _choose_mask_columns,
}


def _is_serial(table: Table, column: str) -> bool:
    values = [cells.try_parse_count(cell) for cell in table.sample(column)]
    return len(values) > 3 and values == list(range(values[0] or 0, (values[0] or 0) + len(values)))


def _is_embedded(cell: Any) -> bool:
    return isinstance(cell, Embedded)


def _is_path(cell: Any) -> bool:
    return is_file_name(cells.to_text(cell)) and not is_url(cells.to_text(cell))


def _is_structure(cell: Any) -> bool:
    return cells.to_text(cell).startswith(("{", "["))


def _parse_counts(cell: Any) -> tuple[int | None, ...]:
    return tuple(cells.try_parse_count(item) for item in cells.as_list(cell) or [cell])


def _is_count(cell: Any) -> bool:
    return None not in _parse_counts(cell)


def _is_name(cell: Any) -> bool:
    """A name, and not a class's number, a flag or a structure."""
    items = cells.as_list(cell) or [cell]
    return all(isinstance(item, str) and re.search(r"[^\W\d]", item) and not _is_count(item) for item in items)
