"""Reads the list of a user's images, with their counts. No image is opened here.

1. `directories` finds the listings in a directory: its tables, or its annotation files.
2. `table_files` gives a table's rows, `columns` says which column is which, and `table` makes the examples.
3. `coco`, `cvat` and `label_studio` parse annotated images, and `annotated` makes the examples.

Each records its decisions and skipped inputs in a `LoadReport`.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from more_itertools import map_reduce

from vlmcount_lab.datasets import directories, unlabelled
from vlmcount_lab.datasets.annotations import annotated, box_tables, coco, cvat, fsc147, label_studio, unsupported
from vlmcount_lab.datasets.example import Dataset, Embedded, Example
from vlmcount_lab.datasets.load_report import LoadReport
from vlmcount_lab.datasets.options import Options
from vlmcount_lab.datasets.path_resolution import is_image_name
from vlmcount_lab.datasets.tables import embedded, nested_questions, table, table_files
from vlmcount_lab.datasets.tables.columns import Table
from vlmcount_lab.errors import InputError
from vlmcount_lab.support import file_writing
from vlmcount_lab.support.formatting import join_names, pluralize

_MAX_LISTED_FILES = 5
_MAX_INSPECTED_FILES = 100
_PLURAL = re.compile(r"([^isu]s|people|men|children)$", re.IGNORECASE)
_YEAR_DIRECTORY = re.compile(r"(^|/)(19|20)\d\d/")

type _Reader = Callable[[Path, Options, LoadReport], list[Example]]


def read_dataset(path: Path, options: Options | None = None) -> Dataset:
    """Reads a table, an annotation file or a directory. Every example gets a unique name."""
    options = options or Options()
    report = LoadReport()
    read: _Reader
    if options.split is not None:
        read = _read_split
    elif not os.path.exists(path) and not path.suffix:
        advice = 'For a data set on the Hugging Face hub, also give its split, as in split = "test".'
        raise InputError(f"Cannot read {path}: there is no such file or directory. {advice}")
    else:
        read = _read_directory if path.is_dir() else _read_file
    examples = _read_for_audit(read, path, options, report) if options.is_audit else read(path, options, report)
    examples = normalize_examples(examples, path, report)
    return Dataset(_mark_plurals(examples), report)


def normalize_examples(examples: list[Example], path: Path, report: LoadReport) -> list[Example]:
    """Give the examples of `path` the same fields and unique names. Raises `InputError` if there are none."""
    if not examples:
        raise InputError(" ".join([f"{path.name} lists no image to count.", *map(str, report.left_out.collect())]))
    return _number_duplicates(_unify_fields(examples))


def read_column_names(path: Path, sheet: str | None = None, encoding: str | None = None) -> list[str]:
    """A table's header, for manual column selection. Empty for other and for unreadable data sets."""
    options = Options(sheet=sheet, encoding=encoding)
    with suppress(InputError, LookupError):  # `encoding` is not validated yet
        for listing in (
            [path / name for name in directories.scan_directory(path).listings[:1]] if path.is_dir() else [path]
        ):
            if listing.suffix.lower() != ".xml" and coco.load(listing, options) is None:
                first_rows = islice(table_files.read_records(listing, options), 100)
                return Table(listing.name, list(first_rows)).columns
    return []


def unpack(images: Iterable[Embedded], options: Options, directory: Path) -> None:
    """Write these images from their tables into the directory, unless they are there."""
    missing = (image for image in images if not (directory / image.file_name).exists())
    for path, table_images in map_reduce(missing, lambda image: image.table).items():
        names = {image.file_name for image in table_images}
        file_writing.create_directory(directory)
        # The table was already accepted, perhaps in format 2 with no encoding. Base64 is the same in all of them.
        for _, row in table_files.read_records(path, replace(options, is_format_2=True)):
            for content in filter(None, map(embedded.extract_content, row.values())):
                if (name := embedded.compute_file_name(content)) in names:
                    file_writing.write_bytes(directory / name, content)
                    names.remove(name)
            if not names:
                break


def _read_for_audit(read: _Reader, path: Path, options: Options, report: LoadReport) -> list[Example]:
    """A directory needs no listing. If it has a directory for a year, its directories' names are dates, not counts."""
    if read is _read_file and is_image_name(path.name):
        raise InputError(f"{path.name} is one image, and an audit takes a directory of them or a data set.")
    if read is not _read_directory:
        return unlabelled.complete_examples(read(path, options, report), {}, options, report)

    image_files = directories.list_image_files(path)
    examples = []
    report.layout = "a directory of images"
    if not options.ignore_labels:
        try:
            contents = directories.scan_directory(path, not any(map(_YEAR_DIRECTORY.search, image_files)))
            if contents.listings or contents.examples:
                report.layout = LoadReport.layout
                examples = _read_contents(path, contents, options, report)
        except InputError as error:
            raise InputError(f"{error} To audit the images alone, choose to ignore the labels.") from error
    return unlabelled.complete_examples(examples, image_files, options, report)


def _read_split(path: Path, options: Options, report: LoadReport) -> list[Example]:
    if path.is_file():
        raise InputError(f"split selects from a hub data set or a directory, and {path.name} is a file.")
    if path.is_dir() and options.image_folder is None:
        options = replace(options, image_folder=path)
    report.layout = f"the split “{options.split}” of a Hugging Face data set"
    return _read_table(path, options, report)


def _read_file(path: Path, options: Options, report: LoadReport) -> list[Example]:
    unsupported.reject_unsupported_formats([path])
    instances = coco.load(path, options)
    if path.suffix.lower() == ".xml" or instances is not None:
        if options.columns:
            raise InputError(f"[columns] names the columns of a table, and {path.name} contains annotations.")
        if instances is None:
            return cvat.read_examples(path, options, report)
        return coco.read_examples(instances, path, options, report)
    return _read_table(path, options, report)


def _read_table(path: Path, options: Options, report: LoadReport) -> list[Example]:
    rows = label_studio.unwrap_numbers(label_studio.flatten_export(table.load(path, options), report))
    if label_studio.has_regions(rows, options):
        return label_studio.read_examples(rows, path, options, report)
    rows = nested_questions.expand_questions(fsc147.add_classes(rows, path, options, report), options, report)
    if boxes := box_tables.find_boxes(rows, options):
        examples = box_tables.read_boxes(boxes, path, options, report)
    else:
        examples = table.read_examples(rows, path, options, report)
    return _filter_classes(examples, options, report)


def _read_directory(directory: Path, options: Options, report: LoadReport) -> list[Example]:
    contents = directories.scan_directory(directory)
    if not contents.listings and not contents.examples:
        candidates = (directory / path for path in contents.others if path.suffix.lower() in unsupported.SUFFIXES)
        unsupported.reject_unsupported_formats(islice(candidates, _MAX_INSPECTED_FILES))
        kinds = "a table or a file of annotations, or directories of images named by their count"
        advice = "A metadata.csv with the columns file and count is the simplest. Without counts, run an audit."
        raise InputError(f"{directory} needs {kinds}. {advice}")
    return _read_contents(directory, contents, options, report)


def _read_contents(
    directory: Path, contents: directories.Contents, options: Options, report: LoadReport
) -> list[Example]:
    if names := [listing.as_posix() for listing in contents.listings]:
        overflow = [pluralize(len(names) - _MAX_LISTED_FILES, "more file")] if len(names) > _MAX_LISTED_FILES else []
        report.notes.add(f"The cases come from {join_names(names[:_MAX_LISTED_FILES] + overflow)}.")
    examples = []
    for listing in contents.listings:
        split = directories.infer_split(listing)
        is_only_listing = len(contents.listings) == 1 and not (listing.parent.name and split)
        prefix = listing.parent if listing.stem.lower() == "metadata" else listing
        for example in _read_file(directory / listing, options, report):
            name = example.name if is_only_listing else f"{prefix.as_posix()}/{example.name}"
            columns = {"split": split} | example.columns if split else example.columns
            examples.append(replace(example, name=name, columns=columns))
    if contents.examples:
        examples += _filter_classes(contents.examples, options, report)
        report.layout = report.layout if contents.listings else "folders named by their count"

    used = {path for example in examples for path in (example.path, example.mask) if isinstance(path, Path)}
    others = [path.as_posix() for path in contents.others if directory / path not in used]
    report.left_out.add("Left out {} that no table lists and that is no image in a count's directory.", "file", others)
    return examples


def _filter_classes(examples: list[Example], options: Options, report: LoadReport) -> list[Example]:
    canonical_names = annotated.merge_classes((example.object for example in examples if example.object), report)
    if options.classes is not None and not canonical_names:
        raise InputError("classes chooses among the objects that a data set counts, and this one names none.")
    chosen = options.select_classes(set(canonical_names.values()))
    retained = []
    for example in examples:
        name = canonical_names[example.object] if example.object else example.object
        if options.classes is not None and name not in chosen:
            report.left_out.add("Left out {} of other classes.", "case", [example.name])
        elif name and name != example.object:
            columns = {key: name if cell == example.object else cell for key, cell in example.columns.items()}
            retained.append(replace(example, object=name, columns=columns))
        else:
            retained.append(example)
    return retained


def _unify_fields(examples: list[Example]) -> list[Example]:
    """Add each column that any row fills to all examples, and drop the empty columns."""
    used = dict.fromkeys(name for example in examples for name, cell in example.columns.items() if cell)
    has_questions = any(example.question for example in examples)
    has_objects = any(example.object for example in examples)
    unified = []
    for example in examples:
        question = example.question if has_questions else None
        object_name = example.object if has_objects else None
        if (question, object_name, example.columns.keys()) != (example.question, example.object, used.keys()):
            columns = {name: example.columns.get(name, "") for name in used}
            example = replace(example, columns=columns, question=question, object=object_name)
        unified.append(example)
    return unified


def _mark_plurals(examples: list[Example]) -> list[Example]:
    """Decided once per data set, so that all its rows get the same prompt."""
    names = {example.object for example in examples if example.object}
    if 2 * sum(bool(_PLURAL.search(name)) for name in names) <= len(names):
        return examples
    return [replace(example, is_plural=True) for example in examples]


def _number_duplicates(examples: list[Example]) -> list[Example]:
    """An image that is listed again, with another question, becomes "name #2"."""
    if len({example.name.casefold() for example in examples}) == len(examples):
        return examples
    seen: Counter[str] = Counter()
    named = []
    for example in examples:
        seen[example.name.casefold()] += 1
        repeat = seen[example.name.casefold()]
        named.append(example if repeat == 1 else replace(example, name=f"{example.name} #{repeat}"))
    return named
