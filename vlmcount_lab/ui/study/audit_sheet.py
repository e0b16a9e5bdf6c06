"""The Study tab's view of an audit: its summary, contact sheet and comparisons."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from markupsafe import Markup

from vlmcount_lab import remedies
from vlmcount_lab.display import pages
from vlmcount_lab.errors import InputError
from vlmcount_lab.study.audit import sheet
from vlmcount_lab.study.audit.audit import Audit, load_audit
from vlmcount_lab.study.design import audits
from vlmcount_lab.study.running.labels import LabelStore
from vlmcount_lab.study.running.store import StudyStore
from vlmcount_lab.support import validation
from vlmcount_lab.ui import images
from vlmcount_lab.ui.lab import probe_jobs
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page, get_digest
from vlmcount_lab.ui.state import AuditOrigin, check_length
from vlmcount_lab.ui.study import study_directories, study_setup

_CARDS_PER_PAGE = 24


@dataclass(frozen=True)
class _LoadedAudit:
    audit: Audit
    summary: Markup


def find_selected_audit(page: Page) -> tuple[str, Path] | None:
    """Its name and directory. An audit is always selected alone."""
    if len(page.view.studies) != 1:
        return None
    name = page.view.studies[0]
    directory = study_directories.list_directories(page).get(name)
    return (name, directory) if directory and study_directories.is_audit(directory) else None


def require_editable_audit(page: Page) -> tuple[str, Audit]:
    selected = find_selected_audit(page)
    if selected is None:
        raise InputError("That audit is no longer shown.")
    if not study_directories.can_read_files(page, selected[0]):
        raise InputError("An uploaded audit can only be read. Its images are not part of its files.")
    return selected[0], _load_audit(page, selected[1]).audit


def _load_audit(page: Page, directory: Path) -> _LoadedAudit:
    """Cached until a file changes. A new label retains the manifest, which caches the parsed data set."""
    store = StudyStore(directory)
    answers_key = _get_file_versions([store.manifest_file, store.corrections_file, *store.list_answer_files()])

    def load() -> _LoadedAudit:
        run = page.backend.run_file_task(lambda: load_audit(directory).run)
        audit = Audit(replace(run, manifest=page.session.memoize("audit manifest", answers_key, lambda: run.manifest)))
        return _LoadedAudit(audit, pages.to_html(audit.blocks()))

    return page.session.memoize("audit", (answers_key, _get_file_versions([LabelStore(directory).table_file])), load)


def _get_file_versions(paths: list[Path]) -> list[tuple[Path, int, int, int]]:
    statuses = ((path, path.stat()) for path in paths if path.exists())
    return [(path, status.st_ino, status.st_size, status.st_mtime_ns) for path, status in statuses]


def render_audit(page: Page, name: str, directory: Path) -> Markup:
    loaded = _load_audit(page, directory)
    audit = loaded.audit
    filters = {
        "all": ("All", audit.entries),
        "unlabelled": ("Unlabelled", [entry for entry in audit.entries if entry.true_count is None]),
        "wrong": ("Miscounted", [entry for entry in audit.entries if entry.true_count not in (None, entry.count)]),
        "doubtful": ("Labels to check", [entry for entry in audit.entries if entry.label_warning]),
    }
    entries = filters[page.view.audit_filter][1]
    page_count = max(math.ceil(len(entries) / _CARDS_PER_PAGE), 1)
    page_index = min(page.view.audit_page, page_count - 1)
    shown = entries[page_index * _CARDS_PER_PAGE :][:_CARDS_PER_PAGE]
    is_editable = study_directories.can_read_files(page, name)
    cards = page.session.memoize(
        "audit cards",
        (audit, [entry.name for entry in shown]),
        lambda: sheet.render_cards(audit, shown, "open_label" if is_editable else None),
    )
    tested_remedies = audit.run.manifest.study.remedies
    return render_template(
        "audit.html",
        page,
        audit=audit,
        summary=loaded.summary,
        cards=cards,
        is_editable=is_editable,
        labels_directory=LabelStore(directory).path,
        filters={key: f"{title} ({len(each):,})" for key, (title, each) in filters.items()},
        page_index=page_index,
        page_count=page_count,
        remedies={key: remedy for key, remedy in remedies.BUILT_IN.items() if key not in tested_remedies},
    )


def open_in_lab(page: Page, action: Action) -> None:
    name, audit = require_editable_audit(page)
    entry = audit.get_entry(str(action.value))
    case = page.backend.run_file_task(lambda: audit.load_case(entry.name))
    case = images.import_case(page, case, images.get_png_name(entry.name))
    assert case.image is not None
    page.state.audit_origin = AuditOrigin(
        study=name,
        image=get_digest(case.image.path),
        prompt=case.prompt.text or "",
        object_name=entry.row.get("columns", {}).get("object", ""),
    )
    probe_jobs.open_and_run(page, case)


def compare_typed_wording(page: Page, action: Action) -> None:
    wording = check_length(page.view.audit_wording).strip()
    if not wording:
        raise InputError("Type the wording to test.")
    _add_alternatives(page, [wording], [])
    page.view.audit_wording = ""


def compare_offered_wording(page: Page, action: Action) -> None:
    """From the Fix panel, on the audit that the current case came from."""
    origin = page.state.audit_origin
    if origin is None:
        raise InputError("This case did not come from an audit.")
    wording = str(action.value).replace("{", "{{").replace("}", "}}")
    study_directories.select_studies(page, [origin.study])
    _add_alternatives(page, [audits.generalize_wording(wording, origin.object_name)], [])
    page.view.tab = "study"
    page.state.labelling = None
    page.effects.append({"reveal": "study-status"})


def compare_remedy(page: Page, action: Action) -> None:
    _add_alternatives(page, [], [validation.parse_choice("remedy", action.value, remedies.BUILT_IN)])


def _add_alternatives(page: Page, wordings: list[str], remedy_names: list[str]) -> None:
    name, audit = require_editable_audit(page)
    study = audit.run.manifest.study
    study = replace(study, blocks=audits.add_alternatives(study.blocks, wordings, remedy_names))
    study_setup.continue_study(page, study, name, audit.run.store)
    page.effects.append({"reveal": "study-status"})


def download_sheet(page: Page, action: Action) -> None:
    selected = find_selected_audit(page)
    if selected is None:
        raise InputError("That audit is no longer shown.")
    file_name = validation.parse_choice("file", action.value, sheet.FILE_NAMES)
    render = sheet.format_table if file_name.endswith(".csv") else sheet.render_file
    audit = _load_audit(page, selected[1]).audit
    page.download_file(file_name, page.backend.run_file_task(lambda: render(audit).encode()))
