"""The labels that a user gives an audit's images. They are stored as a data set, which the user may also edit."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from more_itertools import map_reduce

from vlmcount_lab.datasets.options import Options
from vlmcount_lab.datasets.path_resolution import locate
from vlmcount_lab.datasets.tables import cells, table
from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.images import encode_photo_png, encode_png
from vlmcount_lab.stimuli.stimulus import Stimulus
from vlmcount_lab.study.running.rows import Row, normalize_id
from vlmcount_lab.support import file_writing, validation
from vlmcount_lab.support.formatting import format_csv

LABELS_DIRECTORY = "labels"

_COLUMNS = ("file", "true_count", "object", "question", "mask", "case", "sampled")

type _Cells = dict[str, Any]  # one line of the table, by canonical column name


@dataclass(frozen=True)
class Label:
    true_count: int
    is_sampled: bool  # the image was drawn at random, and not chosen by the user
    image: Path
    mask: Path | None


class LabelStore:
    def __init__(self, audit_directory: Path) -> None:
        self.path = audit_directory / LABELS_DIRECTORY
        self.table_file = self.path / "metadata.csv"

    def read_labels(self, rows: Iterable[Row]) -> dict[str, Label]:
        """By the case names of `rows`, an audit's answers. A line with an empty count is skipped."""
        rows_by_case = map_reduce(rows, lambda row: _get_key(row["value"]))
        labels: dict[str, Label] = {}
        for location, line in self._read_lines():
            if line["true_count"] is None:
                continue
            try:
                name = _match_case(line, rows_by_case.get(_get_key(line.get("case")), []))
                if name in labels:
                    raise InputError(f"has the case {validation.abbreviate(name)}, which an earlier line has too.")
                labels[name] = self._parse_label(line)
            except InputError as error:
                raise InputError(f"{location} of {self.table_file} {error}") from error
        return labels

    def save_label(self, row: Row, image: Path, true_count: int, is_sampled: bool, masked: Stimulus | None) -> None:
        """Add or replace the label of `row`, whose image file is `image`.

        The pixels of `masked` are stored with its mask, so that no EXIF rotation or scaling can separate the two.
        An earlier mask is retained while the count is unchanged.
        """
        role = "question" if row.get("template") == "{question}" else "object"
        line: _Cells = {"true_count": true_count, "case": row["value"]}
        line[role] = row["prompt"] if role == "question" else row["columns"]["object"]
        contents: dict[str, str | bytes] = {}
        with self._lock():
            lines = [each for _, each in self._read_lines()]
            previous = next((each for each in lines if _get_key(each.get("case")) == _get_key(row["value"])), {})
            if masked and masked.labels is not None:
                stem = hashlib.sha256(row["value"].encode(errors="replace")).hexdigest()[:16]
                line |= {"file": f"images/{stem}.png", "mask": f"masks/{stem}.png"}
                contents = {line["file"]: encode_photo_png(masked.pixels), line["mask"]: encode_png(masked.labels)}
            elif cells.try_parse_count(previous.get("true_count")) != true_count:
                line |= {"file": Path(os.path.relpath(image.resolve(), self.path.resolve())).as_posix(), "mask": ""}
            line["sampled"] = "yes" if is_sampled or _is_yes(previous.get("sampled")) else "no"
            self._write_lines([*(each for each in lines if each is not previous), previous | line], contents)

    def delete_label(self, case_name: str) -> None:
        with self._lock():
            lines = (line for _, line in self._read_lines() if _get_key(line.get("case")) != _get_key(case_name))
            self._write_lines(lines, {})

    def _lock(self) -> FileLock:
        return FileLock(file_writing.create_directory(self.path) / ".lock")

    def _read_lines(self) -> list[tuple[str, _Cells]]:
        if not self.table_file.is_file():
            return []
        lines = []
        for location, record in table.load(self.table_file, Options()).records:
            line = {validation.canonicalize(name): cell for name, cell in record.items()}
            if "true_count" not in line:
                raise InputError(f"{self.table_file} needs a header with the columns case and true_count.")
            lines.append((location, line | {"true_count": None} if cells.is_missing(line["true_count"]) else line))
        return lines

    def _write_lines(self, lines: Iterable[_Cells], contents: dict[str, str | bytes]) -> None:
        lines = list(lines)
        columns = list(dict.fromkeys([*_COLUMNS, *(name for line in lines for name in line if name)]))
        text = format_csv([columns, *([line.get(name) for name in columns] for line in lines)])
        file_writing.write_atomically(self.path, contents | {self.table_file.name: text})

    def _parse_label(self, line: _Cells) -> Label:
        image, mask = (locate(self.path, cells.to_text(line.get(column))) for column in ("file", "mask"))
        has_mask = not cells.is_missing(line.get("mask"))
        true_count = cells.parse_count(line["true_count"])
        return Label(true_count, _is_yes(line.get("sampled")), image, mask if has_mask else None)


def _match_case(line: _Cells, rows: list[Row]) -> str:
    """The case name of `rows`. Labels outlast their audit, so they may be of another object or question."""
    if not rows:
        raise InputError(
            f"has the case {validation.abbreviate(cells.to_text(line.get('case')))}, which is not in the audit."
        )
    asked = {"object": [rows[0].get("columns", {}).get("object")], "question": [row.get("prompt") for row in rows]}
    for role, values in asked.items():
        if (given := _get_key(line.get(role))) and given not in map(_get_key, values):
            raise InputError(f"is for the {role} {validation.abbreviate(given)}, which this audit does not ask about.")
    return rows[0]["value"]


def _get_key(case_name: object) -> str:
    """`format_csv` puts a quote before a name that a spreadsheet would run as a formula."""
    return normalize_id(cells.normalize_text(case_name)).lstrip("'")


def _is_yes(cell: object) -> bool:
    return cells.to_text(cell).lower() in ("yes", "true", "1")
