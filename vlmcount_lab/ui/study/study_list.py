"""The Study tab's list: selecting, renaming, removing and restoring studies.

Remove only writes a marker file in a study's directory, so it can be undone after a reload or a restart.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from vlmcount_lab.errors import InputError
from vlmcount_lab.model_info import find_model_difference, is_served
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY, Status, StudyStore
from vlmcount_lab.support import file_writing, structured_text
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.study import study_directories

_REMOVAL_MARKER = ".removed"
_REMOVED_ROW_SECONDS = 600  # how long a removed study retains its row


@dataclass(frozen=True)
class StudyRow:
    name: str
    status: Status
    origin: str  # its start date and directory
    is_recorded: bool
    is_removed: bool
    has_row: bool
    is_unfinished: bool
    resume_error: str


def list_studies(page: Page) -> list[StudyRow]:
    """The newest first, and the recorded study last."""
    stores = {name: StudyStore(path) for name, path in study_directories.list_directories(page).items()}
    names = sorted(
        stores, key=lambda name: (stores[name].path == RECORDED_DIRECTORY, -_get_mtime(stores[name].manifest_file))
    )
    return [_build_row(page, name, stores[name]) for name in names]


def resolve_study(page: Page, action: Action) -> tuple[str, StudyStore]:
    directories = study_directories.list_directories(page)
    if action.value not in directories:
        raise InputError("That study is no longer here.")
    return action.value, StudyStore(directories[action.value])


def get_resume_error(page: Page, name: str, store: StudyStore) -> str:
    if study_directories.is_uploaded(page, name):
        return "An uploaded study can only be read here. To resume it, use “vlmcount study” on its directory."
    study_model = store.read_manifest().model
    if page.model is None or study_model.get("revision") != page.model["revision"]:
        if is_served(study_model):
            return f"To resume it, start the lab with the --model and --base-url of {study_model.get('revision')}."
        return f"To resume it, load {study_model['id']} in the Model tab."
    difference = find_model_difference(study_model, page.model)
    if difference and difference.startswith(("dtype", "quantization")):
        return f"To resume it, load the model in {study_model.get('quantization') or study_model.get('dtype')}."
    return f"The model's files have changed since it began ({difference})." if difference else ""


def toggle_study(page: Page, action: Action) -> None:
    """Toggle a study's selection. The first one selected replaces the recorded study, and an audit stands alone."""
    name, _ = resolve_study(page, action)
    selected = page.view.studies
    directories = study_directories.list_directories(page)
    has_audit = any(study_directories.is_audit(directories[each]) for each in (*selected, name) if each in directories)
    if name in selected:
        page.view.studies = [other for other in selected if other != name]
    elif selected in ([], ["recorded"]) or has_audit:
        study_directories.select_studies(page, [name])
    else:
        page.view.studies = [*selected, name][-8:]


def edit_name(page: Page, action: Action) -> None:
    name, store = resolve_study(page, action)
    page.view.renamed_study = name
    page.view.new_study_name = store.read_status().title


def rename_study(page: Page, action: Action) -> None:
    """Store `view.new_study_name` in the study's manifest. An empty name restores the title of its design."""
    _, store = resolve_study(page, action)
    if store.path == RECORDED_DIRECTORY:
        raise InputError("The recorded study is part of the lab.")
    with store.lock(0):  # raises if the study is running
        store.read_manifest()  # validates the file
        manifest = structured_text.read_json(store.manifest_file)
        manifest["study"].pop("name", None)
        if new_name := page.view.new_study_name.strip():
            manifest["study"]["name"] = new_name
        Study.from_dict(manifest["study"])  # validates the name
        status = store.manifest_file.stat()
        file_writing.write_json(store.manifest_file, manifest)
        os.utime(store.manifest_file, ns=(status.st_atime_ns, status.st_mtime_ns))  # the list shows it as the date
    page.view.renamed_study = ""


def remove_study(page: Page, action: Action) -> None:
    name, store = resolve_study(page, action)
    if store.path == RECORDED_DIRECTORY:
        raise InputError("The recorded study is part of the lab.")
    with store.lock(0):  # raises if the study is running
        file_writing.write_text(store.path / _REMOVAL_MARKER, "")
    if name in page.view.studies:
        page.view.studies = [other for other in page.view.studies if other != name] or ["recorded"]


def undo_removal(page: Page, action: Action) -> None:
    _, store = resolve_study(page, action)
    (store.path / _REMOVAL_MARKER).unlink(missing_ok=True)


def is_removed(path: Path) -> bool:
    return _get_removal_time(StudyStore(path)) is not None


def delete_removed(page: Page, action: Action) -> None:
    for name, path in study_directories.list_directories(page).items():
        if is_removed(path):
            StudyStore(path).remove()
            (path / _REMOVAL_MARKER).unlink(missing_ok=True)
            with suppress(OSError):  # it may contain the user's files, such as a report
                path.rmdir()
            page.session.studies.pop(name, None)


def _build_row(page: Page, name: str, store: StudyStore) -> StudyRow:
    status = store.read_status()
    removed_at = _get_removal_time(store)
    is_unfinished = not status.finished and not status.problem
    return StudyRow(
        name=name,
        status=status,
        origin=_describe_origin(page, name, store),
        is_recorded=store.path == RECORDED_DIRECTORY,
        is_removed=removed_at is not None,
        has_row=removed_at is None or time.time() - removed_at < _REMOVED_ROW_SECONDS,
        is_unfinished=is_unfinished,
        resume_error=get_resume_error(page, name, store) if is_unfinished else "",
    )


def _describe_origin(page: Page, name: str, store: StudyStore) -> str:
    if store.path == RECORDED_DIRECTORY:
        return "comes with the lab"
    started_at = datetime.fromtimestamp(_get_mtime(store.manifest_file)).astimezone()
    date = f"{started_at.day} {started_at:%b %Y, %H:%M %Z}"
    if study_directories.is_uploaded(page, name):
        return f"uploaded {date}"
    return date if page.backend.policy.public else f"{date} · directory {name}"


def _get_removal_time(store: StudyStore) -> float | None:
    """None for a study that is not removed, or that has new answers since its removal."""
    removed_at = _get_mtime(store.path / _REMOVAL_MARKER)
    if not removed_at or any(_get_mtime(path) > removed_at for path in store.list_answer_files()):
        return None
    return removed_at


def _get_mtime(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
