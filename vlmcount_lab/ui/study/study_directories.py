"""The studies that a session may open. Only these can be named, so no path is built from user input."""

from contextlib import suppress
from pathlib import Path

from vlmcount_lab.errors import InputError
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.report import archive
from vlmcount_lab.study.running import multi_model
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY, StudyStore
from vlmcount_lab.support import files
from vlmcount_lab.ui import images
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.state import check_length

UPLOAD_PREFIX = "uploaded"
_MAX_UPLOAD_BYTES = 20_000_000  # uncompressed
_MAX_STUDIES = 12


def list_directories(page: Page) -> dict[str, Path]:
    """By name: the recorded study, the session's own, and on a private lab those in its studies directory."""
    policy = page.backend.policy
    saved = {} if policy.public else _find_saved_studies(policy.studies)
    session_studies = {name: path for name, path in page.session.studies.items() if (path / "study.json").exists()}
    for name, path in session_studies.items():  # mark them as used, so that resendable images are evicted first
        page.backend.storage.contains_path(path.parent if is_uploaded(page, name) else path)
    return saved | session_studies | {"recorded": RECORDED_DIRECTORY}


def _find_saved_studies(studies: Path) -> dict[str, Path]:
    if (studies / "study.json").is_file():  # the directory is itself one study
        return {studies.resolve().name: studies} | _find_nested_studies(studies)
    return _find_nested_studies(studies)


def _find_nested_studies(studies: Path) -> dict[str, Path]:
    """The CLI stores a multi-model study one level deeper, with a directory per model."""
    manifests = list(studies.glob("*/study.json"))
    for index in studies.glob(f"*/{multi_model.INDEX_FILE}"):
        manifests += index.parent.glob("*/study.json")
    return {path.parent.relative_to(studies).as_posix(): path.parent for path in sorted(manifests)}


def is_audit(directory: Path) -> bool:
    with suppress(InputError):
        return StudyStore(directory).read_study().is_audit
    return False


def is_uploaded(page: Page, name: str) -> bool:
    return name in page.session.studies and name.startswith(UPLOAD_PREFIX)


def can_read_files(page: Page, name: str) -> bool:
    """Whether the files that the study's design names may be read. Somebody else's design could name any."""
    return not (page.backend.policy.public or is_uploaded(page, name))


def add_study(page: Page, name: str, directory: Path) -> None:
    studies = page.session.studies
    studies[name] = directory
    for evicted in list(studies)[:-_MAX_STUDIES]:
        del studies[evicted]


def select_studies(page: Page, names: list[str]) -> None:
    """Replace the selection, and display the first table, which is for the varied variable."""
    page.view.studies = names
    page.view.sheet = ""
    page.view.audit_page = 0
    page.view.audit_filter = "all"


def has_study_files(action: Action) -> bool:
    names = [upload.name.lower() for upload in action.uploads]
    return any(name == "study.json" or name.endswith((".jsonl", ".zip", ".toml")) for name in names)


def open_files(page: Page, action: Action) -> None:
    """A design, a study.zip, or a study.json with its answers."""
    page.view.tab = "study"
    action.place = "studies"
    with images.open_uploads(page, action) as uploads:
        if len(uploads) == 1 and uploads[0].name.lower().endswith(".toml"):
            _import_design(page, uploads[0])
        else:
            _import_study(page, [file.path for file in uploads])


def _import_study(page: Page, paths: list[Path]) -> None:
    upload = f"{UPLOAD_PREFIX}-{page.session.allocate_number()}"
    with page.backend.storage.reserve_path(page.session.id, upload, _MAX_UPLOAD_BYTES) as destination:
        directories = page.backend.run_file_task(lambda: archive.open_upload(paths, destination, _MAX_UPLOAD_BYTES))
    names = {f"{upload}-{number}": directory for number, directory in enumerate(directories[:8], 1)}
    for name, directory in names.items():
        add_study(page, name, directory)
    select_studies(page, list(names))


def _import_design(page: Page, file: images.UploadedFile) -> None:
    design = check_length(files.read_text(file.path))
    Study.from_toml(design, file.name)
    page.view.replace_design(design)
    page.view.study_setup = "toml"
