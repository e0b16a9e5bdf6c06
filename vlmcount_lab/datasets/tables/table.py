"""From a table's rows to examples, with one for each image and question."""

import re
from pathlib import Path
from typing import Any

from vlmcount_lab.datasets.example import Embedded, Example
from vlmcount_lab.datasets.load_report import LoadReport
from vlmcount_lab.datasets.options import SKIP_ADVICE, Options
from vlmcount_lab.datasets.path_resolution import find_images, find_unlisted_images, is_url, locate
from vlmcount_lab.datasets.tables import cells, embedded, table_files
from vlmcount_lab.datasets.tables.choices import Choices
from vlmcount_lab.datasets.tables.columns import Table, choose_columns
from vlmcount_lab.datasets.tables.names import AUXILIARY_NAMES, STANDARD_NAMES, is_file_name, normalize_name
from vlmcount_lab.datasets.tables.table_files import Record
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.parsing.question import is_non_counting_question
from vlmcount_lab.support import validation

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_NON_COUNTING_WARNING = (
    'Left out {} whose answer is not a count. If all answers are counts, add the line answer_is = "count".'
)
_IMAGE_TOKEN = re.compile(r"\s*<image>\s*")  # where a training set marks the image's place


def load(path: Path, options: Options) -> Table:
    """The non-empty rows, with an `Embedded` reference instead of each embedded image."""
    records = []
    for location, row in table_files.read_records(path, options):
        row = {name: embedded.strip_content(cell, path) for name, cell in row.items()}
        if any(cells.to_text(cell) for cell in row.values()):
            records.append(Record(location, row))
    return Table(path.name, records)


def read_examples(table: Table, path: Path, options: Options, report: LoadReport) -> list[Example]:
    """The paths in the table are relative to the file `path`."""
    if not table.records:
        return []
    reader = _Reader(table, path, options, report)
    examples = []
    for location, row in table.records:
        try:
            examples += reader.parse_row(location, row)
        except InputError as error:
            if options.bad_rows != "leave_out":
                raise InputError(f"{location} of {table.name} {error} {SKIP_ADVICE}") from error
            reader.record_skipped("with no image or no true count", location)

    used = [file for example in examples for file in (example.path, example.mask) if isinstance(file, Path)]
    report.left_out.add(f"Left out {{}} that no row of {table.name} uses.", "image file", find_unlisted_images(used))
    return examples


class _Reader:
    def __init__(self, table: Table, path: Path, options: Options, report: LoadReport) -> None:
        self._table = table
        self._mask_directory = options.image_folder or path.parent
        self._report = report
        self._filters_questions = options.answer_is != "count" and not options.is_format_2
        self._roles = choose_columns(table, options, report)
        self._roles |= {role: table.find_columns(names) for role, names in AUXILIARY_NAMES.items()}
        self._is_audit = options.is_audit
        self._count_column = next(iter(self._roles["true_count"]), "")
        self._choices = Choices(table, self._count_column, options)
        self._has_paths = table.matches_majority(self._roles["file"][0], lambda cell: is_file_name(cells.to_text(cell)))
        file_columns = table.find_columns(STANDARD_NAMES["file"])
        self._name_columns = [column for column in file_columns if column not in self._roles["file"]]

        used = {*self._roles["file"], *self._roles["true_count"], *self._roles["mask"], *self._choices.columns}
        self._retained_columns = {name: validation.canonicalize(name) for name in table.columns if name not in used}

        # VLMEvalKit writes an image once. Its other rows give the index of that row in the image's place.
        # A spreadsheet may have written 12 as 12.0 in either column.
        indexed = ((self._get_text(row, "index"), self._get_cell(row, "file")) for _, row in table.records)
        self._embedded = {index.removesuffix(".0"): image for index, image in indexed if isinstance(image, Embedded)}

        named = [(name, row) for _, row in table.records for name in self._get_images(row) if isinstance(name, str)]
        checksums = {name: checksum.lower() for name, row in named if (checksum := self._get_text(row, "checksum"))}
        self._paths = find_images([name for name, _ in named], path, options.image_folder, report, checksums)

    def record_skipped(self, reason: str, location: str) -> None:
        self._report.left_out.add(f"Left out {{}} of {self._table.name} {reason}.", "row", [location.lower()])

    def _get_cell(self, row: dict[str, Any], role: str) -> Any:
        for column in self._roles[role]:
            if (cell := row.get(column)) is not None and cells.to_text(cell):
                return cell
        return None

    def _get_text(self, row: dict[str, Any], role: str) -> str:
        return cells.to_text(self._get_cell(row, role))

    def parse_row(self, location: str, row: dict[str, Any]) -> list[Example]:
        """Raises `InputError` with a message that the caller prefixes with `location`."""
        image, *more_images = self._get_images(row) or [""]
        if more_images:
            raise InputError("has several images, and a case has one.")
        if isinstance(image, str) and (reason := self._get_skip_reason(row, image)):
            self.record_skipped(reason, location)
            return []
        if not image:
            raise InputError("names no image.")

        # The lab's own export lists the prompts that suit each scene, and the seed of its layout.
        is_exported = isinstance(row.get("prompts"), list) and bool(row["prompts"]) and "prompt_levels" in row
        parsed = self._parse_questions(location, row, row["prompts"][0] if is_exported else None)
        layout = validation.parse_integer("has a seed that", row.get("seed"), 0, 2**32) if is_exported else None

        file = image if isinstance(image, Embedded) else self._paths.get(image)
        if file is None:  # a dead link, which `find_images` has noted
            return []
        name = self._format_name(location, row, image)
        mask = self._get_mask(row)
        retained = ((key, row.get(column)) for column, key in self._retained_columns.items())
        columns = {key: cells.to_text(cell) for key, cell in retained if cells.is_scalar(cell)}
        return [Example(name, file, count, columns, mask, layout, question, noun) for count, question, noun in parsed]

    def _get_images(self, row: dict[str, Any]) -> list[str | Embedded]:
        cell = self._get_cell(row, "file")
        if isinstance(cell, Embedded):
            return [cell]
        items = cells.as_list(cell)
        names = filter(None, map(cells.to_text, [cell] if items is None else items))
        return [self._embedded.get(name.removesuffix(".0"), name) for name in names]

    def _get_mask(self, row: dict[str, Any]) -> Path | Embedded | None:
        cell = self._get_cell(row, "mask")
        if isinstance(cell, Embedded):
            return cell
        return None if cells.is_missing(cell) else locate(self._mask_directory, cells.to_text(cell))

    def _get_skip_reason(self, row: dict[str, Any], image: str) -> str | None:
        if is_file_name(image) or is_url(image):
            return None
        if any(_TOTAL.fullmatch(cells.to_text(cell)) for cell in list(row.values())[:2]):
            return "with a total"
        if not image and self._embedded:
            return "whose image is empty"
        has_count = cells.try_parse_count(self._get_cell(row, "true_count")) is not None
        if self._has_paths and not has_count and not self._get_cell(row, "question"):  # units, or a comment
            return "with neither an image nor a count"
        return None

    def _format_name(self, location: str, row: dict[str, Any], image: str | Embedded) -> str:
        if isinstance(image, str):
            return image if is_url(image) else image.replace("\\", "/")
        names = [cells.to_text(row.get(column)) for column in self._name_columns]
        name = next(filter(is_file_name, [*names, image.given_name]), None)
        return f"{name} ({location.lower()})" if name else location.lower()

    def _parse_questions(
        self, location: str, row: dict[str, Any], exported_question: str | None
    ) -> list[tuple[int | None, str | None, str | None]]:
        answer = self._get_cell(row, "true_count")
        question = self._get_cell(row, "question") or exported_question
        object_cell = self._get_cell(row, "object")
        answers = cells.as_list(answer)
        if answers is not None and normalize_name(self._count_column) == "points":
            answers = [len(answers)]

        # A row may have a list of questions or of objects, with a list of answers in the same order.
        questions, objects = cells.as_list(question), cells.as_list(object_cell)
        if questions is not None:
            pairs = [(item, None if objects else object_cell) for item in questions]
        elif objects is not None:
            pairs = [(question, None)] if question else [(None, item) for item in objects]
        else:
            pairs = [(question, object_cell)]
        is_unlabelled = self._is_audit and cells.is_missing(answer)
        if answers is None:
            answers = [answer] * (len(pairs) if is_unlabelled else 1)
        if len(pairs) == 1:  # several people may have given the same answer
            answers = list(dict.fromkeys(map(cells.to_text, answers)))
        if len(answers) != len(pairs):
            raise InputError(f"has {len(answers)} answers, and its questions or objects number {len(pairs)}.")
        if not pairs:
            self.record_skipped("with no question", location)

        parsed: list[tuple[int | None, str | None, str | None]] = []
        for (question, object_cell), answer in zip(pairs, answers, strict=True):
            has_questions = self._roles["question"] or exported_question
            text = _IMAGE_TOKEN.sub(" ", cells.normalize_text(question)).strip() if has_questions else None
            if text and self._filters_questions and not exported_question and is_non_counting_question(text):
                self._report.left_out.add(_NON_COUNTING_WARNING, "question", [f"{location.lower()}: {text}"])
                continue
            count = None if is_unlabelled else self._parse_count(location, row, answer)
            if is_unlabelled or count is not None:
                parsed.append((count, text, cells.normalize_text(object_cell) if self._roles["object"] else None))
        return parsed

    def _parse_count(self, location: str, row: dict[str, Any], answer: Any) -> int | None:
        option = self._choices.resolve_option(answer, row)
        if option is None:
            return cells.parse_count(answer)
        count = cells.try_parse_count(option)
        if count is None:
            self.record_skipped("whose right option is not a number", location)
            return None
        note = "The options of {} are not shown to the model. The true count is the number in the right one."
        self._report.notes.add(note, "row", [location.lower()])
        return count
