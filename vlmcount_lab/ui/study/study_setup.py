"""The top half of the Study tab: setting up, running and resuming a study."""

import re
import time
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from markupsafe import Markup

from vlmcount_lab.datasets.load_report import ROLES
from vlmcount_lab.errors import InputError, LabError
from vlmcount_lab.model_info import find_model_difference
from vlmcount_lab.models.catalog import canonicalize_name
from vlmcount_lab.plans import PRESETS
from vlmcount_lab.serving.job_queue import Job
from vlmcount_lab.serving.service import Service
from vlmcount_lab.study.audit.design import create_design
from vlmcount_lab.study.design import form
from vlmcount_lab.study.design import study as design
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.report.report import render_dataset_summary
from vlmcount_lab.study.running.runner import execute_study
from vlmcount_lab.study.running.store import StudyStore, compute_directory_name
from vlmcount_lab.support import files, validation
from vlmcount_lab.support.formatting import humanize, join_names, pluralize
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.ui.controls import plan_controls
from vlmcount_lab.ui.job_submission import Publish, submit_multi_model_job, submit_panel_job
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.state import check_length
from vlmcount_lab.ui.study import study_directories, study_form, study_list

_PUBLIC_STUDY_BYTES = 2_000_000


def _get_design_text(page: Page) -> str:
    return files.read_text(design.get_built_in_path("quick")) if page.view.design is None else page.view.design


def _build_audit(page: Page) -> Study:
    view = page.view
    check_length(view.audit_images + view.audit_object + view.audit_max_images)
    if not view.audit_images.strip():
        raise InputError("Give the path of your photos.")
    max_images = view.audit_max_images.strip() or None
    return create_design(
        form.normalize_path(view.audit_images),
        object=view.audit_object.strip() or None,
        max_images=validation.parse_optional_integer("The number of photos", max_images, 1, 10**9),
        ignore_labels=view.audit_ignore_labels,
    )


def _build_study(page: Page) -> Study:
    if page.view.study_setup == "audit":
        return page.backend.policy.check_study(_build_audit(page))
    inputs = [_get_design_text(page)] if page.view.study_setup == "toml" else list(page.view.study_form.values())
    check_length("".join(map(str, inputs)))
    if page.view.study_setup == "toml":
        return page.backend.policy.check_study(Study.from_toml(_get_design_text(page)))
    return page.backend.policy.check_study(study_form.build_study(page))


def load_design(page: Page, action: Action) -> None:
    name = validation.parse_choice("design", action.value, design.BUILT_IN)
    page.view.replace_design(files.read_text(design.get_built_in_path(name)))


def restore_design(page: Page, action: Action) -> None:
    if page.view.replaced_design is not None:
        page.view.replace_design(page.view.replaced_design)
        page.view.is_design_typed = True


def edit_as_toml(page: Page, action: Action) -> None:
    page.view.replace_design(_build_study(page).to_toml())
    page.view.study_setup = "toml"


def run_design(page: Page, action: Action) -> None:
    study = _build_study(page)
    if page.model is None:
        raise InputError("A study can start once the model has loaded.")
    directories = study_directories.list_directories(page)
    name = _choose_study_name(study, page.model, directories)
    if name not in directories and (error := _get_preview(page).error):
        raise InputError(error)
    if study.models:
        _submit_multi_model_study(page, study, directories)
        return
    if name in directories and StudyStore(directories[name]).read_status().finished:
        advice = "Only new photos are counted." if study.is_audit else "A new name runs it anew."
        page.show_message("studies", f"This design has already run, so its answers are reused. {advice}")
    _submit_study(page, study, name, directories.get(name) or _allocate_directory(page, name))
    if page.view.study_setup == "audit":  # so that its sheet is not below the form
        page.view.study_setup = ""


def _choose_study_name(study: Study, model: dict[str, Any], directories: dict[str, Path]) -> str:
    """The directory name for `study`. A design resumes an earlier run, unless that was removed or has another name."""
    default_name = compute_directory_name(study, model)
    for name, path in directories.items():
        is_same_design = re.fullmatch(rf"{re.escape(default_name)}(-\d+)?", name)
        if (
            is_same_design
            and not study_list.is_removed(path)
            and study.name in (None, StudyStore(path).read_status().title)
            and not find_model_difference(StudyStore(path).read_manifest().model, model)
        ):
            return name
    names = chain([default_name], (f"{default_name}-{number}" for number in count(2)))
    return next(name for name in names if name not in directories)


def _allocate_directory(page: Page, name: str) -> Path:
    if not page.backend.policy.public:
        return page.backend.policy.studies / name
    with page.backend.storage.reserve_path(page.session.id, name, _PUBLIC_STUDY_BYTES) as directory:
        return directory


def resume_study(page: Page, action: Action) -> None:
    """Use the design stored with the study, not the one in the editor."""
    name, store = study_list.resolve_study(page, action)
    continue_study(page, store.read_study(), name, store)


def continue_study(page: Page, study: Study, name: str, store: StudyStore) -> None:
    if reason := study_list.get_resume_error(page, name, store):
        raise InputError(reason)
    _submit_study(page, page.backend.policy.check_study(study), name, store.path)


def _submit_study(page: Page, study: Study, name: str, directory: Path) -> None:
    _require_no_running_study(page)

    def run_job(service: Service, job: Job, publish: Publish) -> None:
        loaded_id = service.model["id"]
        if study.model and canonicalize_name(study.model) != canonicalize_name(loaded_id):
            raise InputError(f"The design names {study.model}, and {loaded_id} is loaded. Change one of them.")
        _run_study(page, study, directory, service, job)

    submit_panel_job(page, "study", Priority.BACKGROUND, None, run_job)
    study_directories.add_study(page, name, directory)
    page.state.study_to_show = page.session.last_run_study = name


def _submit_multi_model_study(page: Page, study: Study, directories: dict[str, Path]) -> None:
    """Each model uses the directory that it would use alone, so its existing answers are reused."""
    _require_no_running_study(page)
    design = study.with_model(None)
    names: list[str] = []

    def run_job(model: str, service: Service, job: Job, publish: Publish) -> None:
        name = _choose_study_name(design, service.model, directories)
        names.append(name)
        publish(list(dict.fromkeys(names)))
        prefix = f"Model {len(names)} of {len(study.models)}: "
        _run_study(page, design, directories.get(name) or _allocate_directory(page, name), service, job, prefix)

    submit_multi_model_job(page, study.models, "study", None, run_job)


def _require_no_running_study(page: Page) -> None:
    if page.is_running("study"):
        raise InputError("A study of yours is running. Stop it first: its answers are kept.")


def _run_study(page: Page, study: Study, directory: Path, service: Service, job: Job, prefix: str = "") -> None:
    progress = _StudyProgress()

    def report_progress(stage: str, fraction_done: float) -> None:
        job.report_progress(prefix + progress.text, progress.fraction_done)

    try:
        execute_study(study, directory, service, on_answers=progress.update_count, progress=report_progress)
    finally:
        page.session.notify_update()


def _select_multi_model_studies(page: Page) -> None:
    """When a multi-model study ends, select the studies of all models that have answers."""
    if not page.is_running("study") and (finished := page.session.panels.pop("study", None)):
        paths = study_directories.list_directories(page)
        names = [name for name in finished.value if name in paths and StudyStore(paths[name]).has_answers()]
        if names:
            study_directories.select_studies(page, names)


def _describe_models(page: Page) -> str:
    with suppress(LabError):
        if page.view.study_setup and (models := _build_study(page).models):
            return f"each of {join_names(models)}, which load in turn"
    return page.model["id"] if page.model else "the model, once it has loaded"


def select_started_studies(page: Page) -> None:
    """A follow-up: select a started study once it has a directory. One that failed before that changes nothing."""
    if page.view.tab != "study":
        return
    _select_multi_model_studies(page)
    if page.state.study_to_show in study_directories.list_directories(page):
        study_directories.select_studies(page, [page.state.study_to_show])
        page.state.study_to_show = ""


def render_setup(page: Page) -> Markup:
    preview = _get_preview(page) if page.view.study_setup else study_form.Preview()
    return render_template(
        "studies.html",
        page,
        form=_build_form_context(page) if page.view.study_setup == "form" else None,
        design=_get_design_text(page),
        built_in=design.BUILT_IN,
        preview=preview,
        models=_describe_models(page),
        max_requests=_build_study(page).max_requests if page.info.is_served and preview.workload else 0,
        readings=[render_dataset_summary(reading) for reading in preview.readings],
        study_rows=study_list.list_studies(page),
    )


def _get_preview(page: Page) -> study_form.Preview:
    try:
        study = _build_study(page)
    except LabError as error:
        return study_form.Preview(error=str(error))
    preview = study_form.get_preview(page, study)
    return study_form.rewrite_preview_hints(preview) if page.view.study_setup == "form" else preview


def _build_form_context(page: Page) -> dict[str, Any]:
    form_values = study_form.get_form_values(page)
    plans = {"": "nothing else"} | {name: humanize(name) for name in PRESETS if name != "baseline"}
    if plan_controls.get_fitted_plan(page):
        plans[plan_controls.FITTED] = "the fitted intervention (ours)"
    return form_values | {
        "plans": plans,
        "offered_columns": study_form.list_columns(page),
        "roles": ROLES,
        "no_column": form.NO_COLUMN,
        "ambiguity_menus": study_form.AMBIGUITY_MENUS,
    }


class _StudyProgress:
    """Formats a study's progress, and estimates the remaining time from this run's rate."""

    def __init__(self) -> None:
        self.text = "Starting"
        self.fraction_done = 0.0
        self._start: tuple[float, int] | None = None  # this run's start time, and the answer count at that time

    def update_count(self, answer_count: int, total: int) -> None:
        self._start = self._start or (time.monotonic(), answer_count)
        start_time, initial_count = self._start
        self.text = f"{answer_count:,} of {pluralize(total, 'answer')}"
        self.fraction_done = answer_count / total
        if answer_count > initial_count:
            minutes = (time.monotonic() - start_time) / (answer_count - initial_count) * (total - answer_count) / 60
            self.text += f", about {max(round(minutes), 1)} min left"
