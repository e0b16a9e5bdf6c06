"""A study on disk: study.json says what it is, and answers*.jsonl contain one line per answer."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.stimulus import MAX_TRUE_COUNT
from vlmcount_lab.study.design import audits
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.design.subjects import IMAGES_DIRECTORY, MASKS_DIRECTORY
from vlmcount_lab.study.migrations.plan_names import with_plan_keys
from vlmcount_lab.study.migrations.remedy_lists import get_resumed_remedies
from vlmcount_lab.study.migrations.rules import to_hashed_design
from vlmcount_lab.study.running import answers_file
from vlmcount_lab.study.running.manifest import Manifest
from vlmcount_lab.study.running.rows import Row, normalize_id
from vlmcount_lab.support import file_writing, files, outputs, structured_text, validation
from vlmcount_lab.support.environment import DATA_DIRECTORY
from vlmcount_lab.support.formatting import pluralize

RECORDED_DIRECTORY = DATA_DIRECTORY / "recorded_study"
_LOG_FILE_NAME = re.compile(r"(answers|left-out|causes|image-stamps)(-\d+)?\.jsonl")
_DIGEST_FILE_NAME = re.compile(r"[0-9a-f]{32}([0-9a-f]{32})?(\.\w+)?")
_MAX_SIDE_FILE_BYTES = 2**30


def compute_directory_name(study: Study, model: dict[str, Any]) -> str:
    """The same design and model always get the same name, so that running them again resumes."""
    design = to_hashed_design(study.to_dict())
    identity_fields = [design, *(model[key] for key in ("revision", "dtype", "quantization", "device"))]
    digest = hashlib.sha256(json.dumps(identity_fields).encode()).hexdigest()
    return f"{Path(model['id']).name}-{digest[:8]}"


@dataclass(frozen=True)
class Status:
    title: str
    model: str = ""
    done: int = 0
    planned: int = 0  # without the answers whose scenes turned out not to fit
    reads_files: bool = False
    problem: str | None = None  # why the directory cannot be read

    @property
    def finished(self) -> bool:
        return self.problem is None and self.done >= self.planned

    def __str__(self) -> str:
        if self.problem:
            return f"{self.title} (unreadable)"
        size = (
            pluralize(self.done, "answer") if self.finished else f"{self.done:,} of {pluralize(self.planned, 'answer')}"
        )
        return f"{self.title} on {Path(self.model).name}: {size}"


class StudyStore:
    """Never opens a file that the design names, so an untrusted directory is safe to read."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "study.json"
        self.thumbnails = self.path / "thumbnails"
        self.corrections_file = self.path / "corrected-counts.json"

    def read_manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            raise InputError(f"{self.path} contains no study: it has no study.json.")
        return Manifest.read(self.manifest_file)

    def read_study(self) -> Study:
        return self.read_manifest().study

    def read_status(self) -> Status:
        """Fast enough for listing many studies: lines are counted, not parsed."""
        try:
            manifest = self.read_manifest()
            done = sum(answers_file.count_rows(path) for path in self.list_answer_files())
            planned = manifest.planned - len(self.read_skipped())
        except (InputError, OSError) as error:
            return Status(self.path.name, problem=str(error))
        return Status(manifest.study.title, manifest.model["id"], done, planned, manifest.study.reads_files)

    def read_rows(self) -> Iterator[Row]:
        """Every complete answer, without duplicates."""
        seen: set[str] = set()
        plans = self.read_study().plans.values() if self.manifest_file.exists() and self.has_answers() else ()
        for row in with_plan_keys(self._read_stored_rows(), filter(None, plans)):
            if normalize_id(row["id"]) not in seen:
                seen.add(normalize_id(row["id"]))
                yield row

    def _read_stored_rows(self) -> Iterator[Row]:
        for path in self.list_answer_files():
            yield from answers_file.read_rows(path)

    def read_skipped(self) -> dict[str, str]:
        entries = _read_entries(self.list_skipped_files(), ("id", "reason"))
        return {str(entry["id"]): str(entry["reason"]) for entry in entries}

    def read_image_stamps(self) -> dict[str, dict[str, Any]]:
        """The digests of the user's files that have been opened, by a stamp of their paths, sizes and times."""
        paths = sorted(self.path.glob("image-stamps*.jsonl"))
        entries = _read_entries(paths, ("stamp", "image_digest", "mask_digest"))
        return {str(entry.pop("stamp")): entry for entry in entries}

    def read_causes(self) -> dict[str, dict[str, Any]]:
        entries = _read_entries(self.list_cause_files(), ("id", "cause", "text", "needs_mask"), ("labels_digest",))
        return {str(entry["id"]): entry for entry in entries}

    def add_cause(
        self, answer_id: str, cause: str, text: str, needs_mask: bool, labels_digest: str | None = None
    ) -> None:
        entry = {"id": answer_id, "cause": cause, "text": text, "needs_mask": needs_mask}
        entry["labels_digest"] = labels_digest
        answers_file.append_rows(self._get_log_path(0, "causes"), [entry])

    def read_corrections(self) -> dict[str, int | None]:
        """By case name, the true counts that an audit's data set has changed since the cases were answered."""
        if not self.corrections_file.is_file():
            return {}
        entries = structured_text.read_json(self.corrections_file)
        if not isinstance(entries, dict):
            raise InputError(f"{self.corrections_file} is corrupt. Delete it, and run the audit again.")
        return {
            name: validation.parse_optional_integer(f"{name} in {self.corrections_file}", count, 0, MAX_TRUE_COUNT)
            for name, count in entries.items()
        }

    def write_corrections(self, true_counts: dict[str, int | None]) -> None:
        if true_counts:
            file_writing.write_json(self.corrections_file, true_counts)
        else:
            self.corrections_file.unlink(missing_ok=True)

    def list_cause_files(self) -> list[Path]:
        return sorted(self.path.glob("causes*.jsonl"))

    def get_thumbnail_path(self, image_digest: str) -> Path:
        return self.thumbnails / f"{image_digest}.jpg"

    def list_answer_files(self) -> list[Path]:
        return sorted(self.path.glob("answers*.jsonl"))

    def list_skipped_files(self) -> list[Path]:
        return sorted(self.path.glob("left-out*.jsonl"))

    def has_answers(self) -> bool:
        return any(True for _ in self._read_stored_rows())

    def apply_stored_design(self, study: Study) -> Study:
        """`study` with the format of any stored answers. An audit also retains its stored wordings and remedies."""
        if not self.manifest_file.exists() or not self.has_answers():
            return study
        recorded = self.read_study()
        if study.is_audit and recorded.is_audit:
            blocks = audits.add_alternatives(study.blocks, audits.list_wordings(recorded.blocks), recorded.remedies)
        else:
            stored_remedies = chain((block.remedies for block in recorded.blocks), repeat(None))
            blocks = tuple(
                replace(block, remedies=get_resumed_remedies(block.remedies, stored)) if block.remedies else block
                for block, stored in zip(study.blocks, stored_remedies, strict=False)
            )
        study = study if blocks == study.blocks else replace(study, blocks=blocks)
        return study if recorded.format == study.format else replace(study, format=recorded.format)

    def check_study(self, study: Study) -> None:
        """Reject a directory that contains another design's answers. One with no answer yet can be used again."""
        if not self.has_answers():
            self._check_no_user_files()
            return
        if not self.manifest_file.exists():
            raise InputError(f"{self.path} contains answers but no study.json. Choose another directory.")
        if not self.read_study().is_same_design(study):
            raise InputError(f"{self.path} contains another study. Choose another directory.")

    def _check_no_user_files(self) -> None:
        """A run rewrites these files, so they may exist only as part of a study."""
        try:
            self.read_manifest()
        except InputError:
            logs = self.list_answer_files() + self.list_skipped_files() + self.list_cause_files()
            paths = [self.manifest_file, *logs]
            if conflicts := [path.name for path in paths if path.exists() and path.stat().st_size]:
                raise outputs.create_conflict_error(self.path, conflicts) from None

    def write_manifest(self, manifest: Manifest, *, resuming: bool) -> None:
        """Record the study and its model, or reject a model that would mix other answers in."""
        if resuming:
            recorded = self.read_manifest()
            if difference := recorded.find_difference(manifest):
                raise InputError(f"{self.path} {difference} Choose another directory.")
            if not manifest.study.reads_files:  # custom images may have moved, or grown in number
                return
        file_writing.write_json(self.manifest_file, manifest.to_dict())

    @contextmanager
    def lock(self, process: int) -> Iterator[None]:
        """Lock this process's file. Process 0 locks first, and also checks the other processes' locks."""
        file_writing.create_directory(self.path)
        lock_path = self.path / f".lock-{process}"
        others = set(self.path.glob(".lock-*")) - {lock_path} if process == 0 else set()
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(lock_path, timeout=0))
                for other in others:
                    with FileLock(other, timeout=0):
                        pass
            except Timeout as error:
                raise InputError(f"{self.path} is in use by another run.") from error
            yield

    def append(self, process: int, rows: list[Row]) -> None:
        answers_file.append_rows(self._get_log_path(process, "answers"), rows)

    def record_skipped(self, process: int, reasons: dict[str, str]) -> None:
        entries = [{"id": answer_id, "reason": reason} for answer_id, reason in reasons.items()]
        answers_file.append_rows(self._get_log_path(process, "left-out"), entries)

    def add_image_stamps(self, process: int, digests: dict[str, dict[str, Any]]) -> None:
        entries = [{"stamp": stamp} | entry for stamp, entry in digests.items()]
        answers_file.append_rows(self._get_log_path(process, "image-stamps"), entries)

    def repair(self) -> None:
        """Prepare for appending. The skipped answers are cleared, since the run will record them again."""
        for path in self.list_answer_files():
            answers_file.repair_last_line(path)
        _delete_matching(self.list_skipped_files(), _LOG_FILE_NAME)

    def remove(self) -> None:
        """Delete what a run wrote, and the directory itself unless it contains something else."""
        if self.path == RECORDED_DIRECTORY:
            raise InputError("The recorded study is part of the lab, and cannot be removed.")
        with self.lock(0):
            _delete_matching(self.path.glob("*.jsonl"), _LOG_FILE_NAME)
            self.manifest_file.unlink(missing_ok=True)
            self.corrections_file.unlink(missing_ok=True)
            for subdirectory in (self.path / MASKS_DIRECTORY, self.path / IMAGES_DIRECTORY, self.thumbnails):
                _delete_matching(subdirectory.glob("*"), _DIGEST_FILE_NAME)
                with suppress(OSError):
                    subdirectory.rmdir()
        for lock in self.path.glob(".lock-*"):
            lock.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def _get_log_path(self, process: int, name: str) -> Path:
        return self.path / (f"{name}-{process}.jsonl" if process else f"{name}.jsonl")


def _delete_matching(paths: Iterable[Path], pattern: re.Pattern[str]) -> None:
    for path in list(paths):
        if pattern.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _read_entries(
    paths: list[Path], keys: tuple[str, ...], optional_keys: tuple[str, ...] = ()
) -> Iterator[dict[str, Any]]:
    """The lines that have `keys`. A corrupt one is skipped, since the next run recomputes it."""
    for path in paths:
        for line in files.read_text(path, _MAX_SIDE_FILE_BYTES).split("\n"):
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                entry = json.loads(line)
                yield {key: entry[key] for key in keys} | {key: entry.get(key) for key in optional_keys}
