"""A directory as a data set: Hugging Face's layouts, an unpacked export, or a directory of images for each count."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vlmcount_lab.datasets.annotations import fsc147, unsupported
from vlmcount_lab.datasets.example import Example
from vlmcount_lab.datasets.path_resolution import is_image_name
from vlmcount_lab.datasets.tables import table_files
from vlmcount_lab.errors import InputError
from vlmcount_lab.support.formatting import join_names

_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)(?![a-z])", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+.*|^(part-)?\d+$")  # test-00000-of-00013, or 0000
# 12, count_12 or "12 seeds". A name such as 01_cats or "2024 trips" only numbers its directory.
_COUNT_DIRECTORY = re.compile(
    r"(?:count[ _=-]?)?(\d{1,5})|(0|[1-9]\d{0,2})[ _-]([^\W\d][\w -]*s)|(1)[ _-]([^\W\d_]+)", re.I
)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "notes.json", "study.json")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_MAX_DEPTH = 8


@dataclass
class Contents:
    reads_counts: bool = True  # from the names of directories
    listings: list[Path] = field(default_factory=list)  # tables and files of annotations
    examples: list[Example] = field(default_factory=list)  # the images in the counts' directories
    others: list[Path] = field(default_factory=list)


def scan_directory(directory: Path, reads_counts: bool = True) -> Contents:
    contents = Contents(reads_counts)
    _collect_contents(directory, Path(), contents)
    return contents


def list_image_files(directory: Path) -> dict[str, Path]:
    """Every image in `directory` and below it, by relative path."""
    return {path.as_posix(): directory / path for path in _iter_files(directory, Path()) if is_image_name(path.name)}


def infer_split(path: Path) -> str | None:
    """From a listing's directory or, as in test-00000-of-00013.parquet, from its name."""
    named = _SPLIT.search(path.stem)
    if path.parent.name and not named and path.parent.name not in ("annotations", "data"):
        return path.parent.as_posix()
    return named[1] if named else None


def _collect_contents(root: Path, relative_path: Path, contents: Contents) -> None:
    files, subdirectories = _list_entries(root / relative_path)
    counts = [name for name in subdirectories if contents.reads_counts and _COUNT_DIRECTORY.fullmatch(name)]
    listings = [name for name in files if _is_listing(Path(name))]
    metadata = [name for name in listings if Path(name).stem.lower() == "metadata"]
    if metadata or (listings and not counts and not _has_metadata_below(root / relative_path, subdirectories)):
        names = _validate_single_dataset(root, relative_path, metadata or listings)
        contents.listings += [relative_path / name for name in names]
        return
    if "annotations" in subdirectories and not counts:  # the other directories contain its images
        subdirectories = ["annotations"]

    contents.others += [relative_path / name for name in files]
    for name in subdirectories:
        if name in counts and not any(
            Path(each).stem == "metadata" for each in _list_entries(root / relative_path / name)[0]
        ):
            _collect_count_directory(root, relative_path / name, contents)
        elif len(relative_path.parts) < _MAX_DEPTH:
            _collect_contents(root, relative_path / name, contents)


def _validate_single_dataset(root: Path, relative_path: Path, names: list[str]) -> list[str]:
    """Several files are one data set if they are its shards or its splits."""
    base_names = {_SPLIT.sub("", _SHARD.sub("", Path(name).stem)) + Path(name).suffix for name in names}
    if len(base_names) > 1:
        if len({Path(name).suffix for name in names}) == 1:
            unsupported.reject_unsupported_formats([root / relative_path / names[0]])
        advice = f'Name one of them, as in images = "{(Path(root.name) / relative_path / names[0]).as_posix()}".'
        raise InputError(
            f"{root / relative_path} contains {join_names(names[:10])}, and each could be the data set. {advice}"
        )
    return names


def _collect_count_directory(root: Path, relative_path: Path, contents: Contents) -> None:
    found = _COUNT_DIRECTORY.fullmatch(relative_path.name)
    assert found is not None
    count, object_name = int(found[1] or found[2] or found[4]), found[3] or found[5]
    columns = {"object": object_name or ""}
    if relative_path.parent.name:
        parent = relative_path.parent.as_posix()
        columns["split" if _SPLIT.fullmatch(parent) else "folder"] = parent
    for path in _iter_files(root, relative_path):
        if inner := [part for part in path.relative_to(relative_path).parts[:-1] if part.isdecimal()]:
            advice = "List the images and their counts in a metadata.csv, or give the inner directory as images."
            raise InputError(f"{path.as_posix()} could have the count {relative_path.name} or {inner[0]}. {advice}")
        if is_image_name(path.name):
            contents.examples.append(Example(path.as_posix(), root / path, count, columns, object=object_name))
        else:
            contents.others.append(path)


def _iter_files(root: Path, relative_path: Path) -> Iterator[Path]:
    files, subdirectories = _list_entries(root / relative_path)
    yield from (relative_path / name for name in files)
    for name in subdirectories if len(relative_path.parts) < _MAX_DEPTH else ():
        yield from _iter_files(root, relative_path / name)


def _has_metadata_below(directory: Path, subdirectories: list[str]) -> bool:
    return any(next((directory / name).glob("metadata.*"), None) for name in subdirectories)


def _is_listing(path: Path) -> bool:
    is_data = path.suffix.lower() in (*table_files.SUFFIXES, ".xml")
    return is_data and path.name.lower() not in _NOT_DATA and not fsc147.is_split_file(path)


def _list_entries(directory: Path) -> tuple[list[str], list[str]]:
    """The names of its files and of its directories, without hidden ones and those of studies."""
    try:
        with os.scandir(directory) as found:
            entries = sorted((entry.name, entry.is_dir()) for entry in found)
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from error
    entries = [(name, is_dir) for name, is_dir in entries if not (is_dir and _contains_study(directory / name))]
    visible = [entry for entry in entries if not entry[0].startswith((".", "~$"))]
    visible = [entry for entry in visible if entry[0].lower() not in _SYSTEM_FILES]
    return [name for name, is_dir in visible if not is_dir], [name for name, is_dir in visible if is_dir]


def _contains_study(directory: Path) -> bool:
    return os.path.exists(directory / "study.json") or os.path.exists(directory / ".lock-0")
