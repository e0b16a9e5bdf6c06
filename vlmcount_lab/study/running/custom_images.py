"""Validates custom images before the model loads, and detects those that changed since they were answered."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

from more_itertools import map_reduce
from PIL import Image

from vlmcount_lab import datasets
from vlmcount_lab.datasets.example import Embedded
from vlmcount_lab.errors import InputError
from vlmcount_lab.plans import Plan
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.stimulus import Stimulus
from vlmcount_lab.study.design import templates
from vlmcount_lab.study.design.items import Item
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, IMAGES_DIRECTORY, ImageSubject
from vlmcount_lab.study.running.rows import Row, normalize_id
from vlmcount_lab.study.running.store import StudyStore
from vlmcount_lab.support import file_writing, outputs
from vlmcount_lab.support.formatting import pluralize
from vlmcount_lab.support.progress import Progress

THUMBNAIL_SIDE = 256
_MAX_LISTED_PROBLEMS = 100
_PROBLEMS_FILE = "unusable-images.txt"
FIELD_LABELS = {"image_digest": "image", "mask_digest": "mask", "true_count": "count", "prompt": "question"}

# New images are opened before the model loads until they add up to this many pixels, which takes some seconds.
_MAX_VALIDATED_PIXELS = 300_000_000
_PIXELS_PER_FILE = 150_000  # what any file costs, however small
_MASK_COST = 4  # times its image's


class ImageDigests:
    """The digests of images and masks, cached by each file's size and modification time."""

    def __init__(self, store: StudyStore, process: int = 0) -> None:
        self.pixels_opened = 0
        self._store = store
        self._process = process
        self._cache = store.read_image_stamps()
        self._unsaved: dict[str, dict[str, Any]] = {}

    def get_digests(self, source: ImageSource) -> dict[str, Any]:
        """Raises `InputError` if the image or the mask cannot be used."""
        stamp = _hash_file_stats(source)
        if stamp not in self._cache:
            self._cache[stamp] = self._unsaved[stamp] = self._open(source)
        return self._cache[stamp]

    def save(self) -> None:
        if self._unsaved:
            self._store.add_image_stamps(self._process, self._unsaved)
            self._unsaved = {}

    def _open(self, source: ImageSource) -> dict[str, Any]:
        stimulus = source.load()
        pixels = stimulus.pixels.size // 3 + _PIXELS_PER_FILE
        self.pixels_opened += pixels if stimulus.labels is None else pixels * _MASK_COST
        if not self._store.get_thumbnail_path(stimulus.digest).exists():
            file_writing.create_directory(self._store.thumbnails)
            file_writing.write_bytes(self._store.get_thumbnail_path(stimulus.digest), encode_thumbnail(stimulus.image))
        return compute_digests(stimulus)


def check_images(study: Study, store: StudyStore, progress: Progress) -> None:
    """Name every row that cannot be run, and every answered one that has changed.

    Every file is looked for. Those that have answers are opened, and so are the first new ones. One that turns out to
    be corrupt later is skipped then, and the report says so.
    """
    _unpack_images(study, store, progress)
    answered = {normalize_id(row["id"]): row for row in store.read_rows() if row["axis"] == CUSTOM_IMAGES}
    digests = ImageDigests(store)
    unusable: list[str] = []
    changed: list[str] = []
    corrections: dict[str, int | None] = {}
    for items in _group_items_by_example(study, progress):
        stored_rows = {item.id: row for item in items if (row := answered.pop(normalize_id(item.id), None))}
        if study.is_audit and isinstance(subject := items[0].subject, ImageSubject):
            true_count = subject.example.true_count
            corrections |= {
                row["value"]: true_count for row in stored_rows.values() if row.get("true_count") != true_count
            }
        try:
            _check_row(items)
            if stored_rows or digests.pixels_opened < _MAX_VALIDATED_PIXELS:
                changes = _find_changes(items, stored_rows, store, digests)
                changed += [f"{items[0].value}: its {' and '.join(changes)} changed."] if changes else []
        except InputError as error:
            if stored_rows or items[0].block.bad_rows != "leave_out":
                unusable.append(f"{items[0].value}: {error}")
    changed += dict.fromkeys(f"{row['value']}: it is no longer listed." for row in answered.values())
    digests.save()

    outputs.delete_outputs(store.path, _PROBLEMS_FILE)
    if unusable:
        advice = 'Fix them, give the images\' directory as image_folder, or add the line bad_rows = "leave_out".'
        problem = f"{len(unusable):,} of the images cannot be used."
        raise InputError(f"{problem}\n{_format_problems(unusable, store)}\n{advice}")
    if changed:
        advice = "Put them back as they were, or choose another directory."
        problem = f"{store.path} contains answers on {pluralize(len(changed), 'case')} that changed since."
        raise InputError(f"{problem}\n{_format_problems(changed, store)}\n{advice}")
    if study.is_audit:
        store.write_corrections(corrections)


def encode_thumbnail(image: Image.Image) -> bytes:
    thumbnail = image.copy()
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _unpack_images(study: Study, store: StudyStore, progress: Progress) -> None:
    for source, dataset in study.datasets.items():
        example_files = (file for example in dataset.examples for file in (example.path, example.mask))
        if embedded := [file for file in example_files if isinstance(file, Embedded)]:
            progress("Unpacking the images", 0)
            datasets.unpack(embedded, source.options, store.path / IMAGES_DIRECTORY)


def _group_items_by_example(study: Study, progress: Progress) -> Iterator[list[Item]]:
    for number, items in enumerate(study.iter_dataset_items()):
        progress("Checking the images", number / study.workload.images)
        yield from map_reduce(items, lambda item: item.value).values()


def _check_row(items: list[Item]) -> None:
    """The checks that open no file."""
    subject = items[0].subject
    assert isinstance(subject, ImageSubject)
    example = subject.example
    if file := example.missing_file:
        raise InputError(f"Cannot read {file}: there is no such file.")
    for item in items:
        item.check_mask(item.block.plans[item.plan_name] or Plan())
        templates.fill(item.resolved_question.template or "", example.fields)


def _find_changes(
    items: list[Item], stored_rows: dict[str, Row], store: StudyStore, digests: ImageDigests
) -> list[str]:
    """Opens an example's files, and returns the labels of the fields that differ from its stored answers."""
    changes: dict[str, None] = {}
    for item in items:
        case = item.to_case(Plan(), store.path)
        assert case.image is not None
        current = digests.get_digests(case.image) | {"true_count": case.true_count, "prompt": case.prompt.text}
        if not (row := stored_rows.get(item.id)):
            continue
        if item.rules.reads_top_bytes and row.get("image_digest") != current["image_digest"]:
            current |= compute_digests(case.image.load(top_bytes=True))
        if not item.needs_mask(case.plan):
            del current["mask_digest"]
        if item.block.audit:  # its labels may be corrected
            del current["true_count"]
        changes |= {FIELD_LABELS[name]: None for name in current if row.get(name) != current[name]}
    return list(changes)


def compute_digests(stimulus: Stimulus) -> dict[str, Any]:
    mask_digest = None if stimulus.labels is None else hashlib.sha256((stimulus.labels > 0).tobytes()).hexdigest()
    return {"image_digest": stimulus.digest, "mask_digest": mask_digest}


def _hash_file_stats(source: ImageSource) -> str:
    file_stats = []
    for path in filter(None, (source.path, source.mask)):
        try:
            status = os.stat(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        file_stats.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(repr(file_stats).encode()).hexdigest()[:32]


def _format_problems(problems: Iterable[str], store: StudyStore) -> str:
    lines = list(problems)
    if len(lines) <= _MAX_LISTED_PROBLEMS or (store.path / _PROBLEMS_FILE).exists():  # an existing file is the user's
        return "\n".join(lines)
    outputs.write_outputs(store.path, _PROBLEMS_FILE, {_PROBLEMS_FILE: "\n".join(lines) + "\n"})
    return "\n".join([*lines[:5], f"All of them are listed in {store.path / _PROBLEMS_FILE}."])
