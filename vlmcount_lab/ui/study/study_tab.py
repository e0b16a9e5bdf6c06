"""The Study tab's tables, charts, worst cases and downloads."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from markupsafe import Markup

from vlmcount_lab.errors import InputError
from vlmcount_lab.study.report import archive, pairing, report_tables, worst
from vlmcount_lab.study.report import report as study_report
from vlmcount_lab.study.report.runs import StudyRun, read_runs
from vlmcount_lab.study.report.table_charts import create_table_chart
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY
from vlmcount_lab.support import validation
from vlmcount_lab.ui import images
from vlmcount_lab.ui.lab import probe_jobs
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page, parse_index
from vlmcount_lab.ui.study import (
    audit_sheet,
    labelling,
    study_causes,
    study_directories,
    study_form,
    study_list,
    study_setup,
)
from vlmcount_lab.ui.study.rendered_tables import RenderedTables

_MISSING_STUDY = "A study that was selected is no longer stored here. Open its files again, or choose another."


@dataclass(frozen=True)
class _StudyReport:
    """Everything that the page renders for some studies. Their answers, which can be many, are not retained."""

    descriptions: list[str]
    readings: list[Markup]  # how each data set was read
    runs: int
    sheets: RenderedTables
    worst: list[worst.WorstCase]
    causes: Markup
    disagreements: Markup  # between models


def _get_selected_studies(page: Page) -> dict[str, Path]:
    directories = study_directories.list_directories(page)
    if not page.view.studies:
        raise InputError("Choose a study above.")
    if not all(name in directories for name in page.view.studies):
        raise InputError(_MISSING_STUDY)
    if len(page.view.studies) > 1 and any(study_directories.is_audit(directories[name]) for name in page.view.studies):
        raise InputError("An audit is shown alone. Deselect the other studies.")
    return {name: directories[name] for name in page.view.studies}


def deselect_missing_studies(page: Page) -> None:
    if page.view.tab != "study":
        return
    directories = study_directories.list_directories(page)
    if not all(name in directories for name in page.view.studies):
        page.view.studies = [name for name in page.view.studies if name in directories]
        page.show_message("sheet", _MISSING_STUDY)


def _get_report(page: Page) -> _StudyReport:
    paths = list(_get_selected_studies(page).values())
    if paths == [RECORDED_DIRECTORY]:
        return _load_recorded_report()

    answer_files = [(file, file.stat().st_size) for path in paths for file in sorted(path.glob("*.jsonl"))]
    manifests = [(path / "study.json").read_bytes() for path in paths]  # they change on a rename
    return page.session.memoize("study tables", (paths, answer_files, manifests), lambda: _load_report(page, paths))


def _load_report(page: Page, directories: list[Path]) -> _StudyReport:
    """Return once the answers are loaded. The same task then renders every table, and releases the answers."""
    future: Future[_StudyReport] = Future()

    def load_and_render() -> None:
        try:
            runs = read_runs(directories)
            future.set_result(_build_report(runs, page.view.sheet))
        except Exception as error:
            return future.set_exception(error)
        future.result().sheets.render_all(runs)

    page.backend.submit_file_task(load_and_render)
    return future.result()


@cache
def _load_recorded_report() -> _StudyReport:
    runs = read_runs([RECORDED_DIRECTORY])
    report = _build_report(runs, "")
    report.sheets.render_all(runs)
    return report


def _build_report(runs: list[StudyRun], first_table: str) -> _StudyReport:
    worst_cases = worst.find_worst_cases(runs)
    descriptions = [line for run in runs for line in (f"{run.description} {run.rescored}", *run.notes)]
    readings = [study_report.render_dataset_summary(reading) for run in runs for reading in run.manifest.readings]
    causes = study_report.render_causes(runs)
    models = pairing.pair_answers(runs)
    descriptions += [each.summary for each in models]
    disagreements = study_report.render_disagreements(models)
    tables = RenderedTables(runs, first_table)
    return _StudyReport(descriptions, readings, len(runs), tables, worst_cases, causes, disagreements)


def _render_report(page: Page) -> Markup:
    values: dict[str, Any] = {"tables": None, "notice": "", "causes_step": study_causes.MISCOUNTS_PER_SEARCH}
    values["max_cause_requests"] = study_causes.MAX_ANSWERS_PER_SEARCH
    audit = audit_sheet.find_selected_audit(page)
    if page.is_running("study") and (audit is None or audit[0] == page.session.last_run_study):
        values["notice"] = "The results appear when the run ends, or when you stop it."
    else:
        try:
            if audit:
                return audit_sheet.render_audit(page, *audit)
            report = _get_report(page)
            values |= {"tables": report, "sheet": report.sheets.get_table(page.view.sheet)}
        except InputError as error:
            values["notice"] = str(error)
    values |= {"guide": study_report.REPORT_GUIDE, "worst_guide": worst.EXPLANATION}
    return render_template("sheet.html", page, **values)


def open_worst_case(page: Page, action: Action) -> None:
    cases = _get_report(page).worst
    index = parse_index(action, len(cases))
    case = cases[index].case
    if case is None:  # a case on a user's image needs its data set, which is read only now
        selected = _get_selected_studies(page)
        if not all(study_directories.can_read_files(page, name) for name in selected):
            raise InputError(str(cases[index].case_error))
        case = page.backend.run_file_task(lambda: worst.get_worst_case(read_runs(selected.values()), index))
    probe_jobs.open_and_run(page, images.import_case(page, case, images.get_png_name(cases[index].image_name)))


def find_study_causes(page: Page, action: Action) -> None:
    name, directory = next(iter(_get_selected_studies(page).items()))
    study_causes.search_next_miscounts(page, name, directory)


def download_report(page: Page, action: Action) -> None:
    directories = list(_get_selected_studies(page).values())
    html = page.backend.run_file_task(lambda: study_report.render_report(read_runs(directories)).encode())
    page.download_file("report.html", html)


def download_archive(page: Page, action: Action) -> None:
    directories = list(_get_selected_studies(page).values())

    def build_archive() -> bytes:
        return archive.write_archive(directories, study_report.build_report_files(read_runs(directories)))

    page.download_file("study.zip", page.backend.run_file_task(build_archive))


def download_chart(page: Page, action: Action) -> None:
    kind = validation.parse_choice("format", action.value, ("pdf", "svg"))
    directories = list(_get_selected_studies(page).values())
    name = _get_report(page).sheets.get_table(page.view.sheet).name

    def render_chart() -> bytes:
        from vlmcount_lab.charts import paper

        return paper.draw_chart(
            create_table_chart(report_tables.ReportTable.from_runs(name, read_runs(directories)))
        ).to_bytes(kind)

    page.download_file(f"{name}.{kind}", page.backend.run_file_task(render_chart))


REGIONS = {"studies": study_setup.render_setup, "labelling": labelling.render_editor, "sheet": _render_report}
ACTIONS = {
    "load_design": study_setup.load_design,
    "restore_design": study_setup.restore_design,
    "read_again": study_form.clear_cached_files,
    "edit_as_toml": study_setup.edit_as_toml,
    "run_design": study_setup.run_design,
    "resume_study": study_setup.resume_study,
    "remove_study": study_list.remove_study,
    "edit_study_name": study_list.edit_name,
    "rename_study": study_list.rename_study,
    "undo_removal": study_list.undo_removal,
    "delete_removed": study_list.delete_removed,
    "choose_study": study_list.toggle_study,
    "open_worst": open_worst_case,
    "find_study_causes": find_study_causes,
    "download_report": download_report,
    "download_archive": download_archive,
    "download_chart": download_chart,
    "download_audit": audit_sheet.download_sheet,
    "open_audit_case": audit_sheet.open_in_lab,
    "compare_remedy": audit_sheet.compare_remedy,
    "compare_typed_wording": audit_sheet.compare_typed_wording,
    "compare_offered_wording": audit_sheet.compare_offered_wording,
    "open_label": labelling.open_label,
    "open_random_label": labelling.open_random_label,
    "close_label": labelling.close_label,
    "click_label": labelling.handle_click,
    "propose_outlines": labelling.propose_outlines,
    "discard_outlines": labelling.discard_outlines,
    "save_label": labelling.save_label,
    "delete_label": labelling.delete_label,
}
FOLLOW_UPS = (
    study_setup.select_started_studies,
    study_form.discard_outdated_choices,
    deselect_missing_studies,
    labelling.update_outlines,
)
