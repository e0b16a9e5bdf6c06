"""The editor that labels one photo of an audit, by a typed count or by SAM's outlines."""

from markupsafe import Markup

from vlmcount_lab.errors import InputError, LabError
from vlmcount_lab.remedies.record import format_count
from vlmcount_lab.serving.job_queue import Job
from vlmcount_lab.serving.service import Service
from vlmcount_lab.stimuli.stimulus import MAX_TRUE_COUNT
from vlmcount_lab.study.audit.audit import Audit
from vlmcount_lab.study.audit.entries import Entry
from vlmcount_lab.study.audit.outline_proposals import find_peaks
from vlmcount_lab.study.running.labels import LabelStore
from vlmcount_lab.support import validation
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.ui import image_html
from vlmcount_lab.ui.controls import image_controls
from vlmcount_lab.ui.job_submission import Publish, submit_panel_job
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.state import MAX_OUTLINE_DRAFTS, Labelling, OutlineDraft
from vlmcount_lab.ui.study import audit_sheet
from vlmcount_lab.ui.study.outlines import Outlines, Photo, apply_click, compute_outlines

_JOB = "label_outlines"


def open_label(page: Page, action: Action) -> None:
    name, audit = audit_sheet.require_editable_audit(page)
    _open_entry(page, name, audit.get_entry(str(action.value)), is_sampled=False)


def open_random_label(page: Page, action: Action | None = None) -> None:
    name, audit = audit_sheet.require_editable_audit(page)
    if entry := audit.find_next_unlabelled():
        _open_entry(page, name, entry, is_sampled=True)
    else:
        close_label(page)


def _open_entry(page: Page, study: str, entry: Entry, is_sampled: bool) -> None:
    page.stop_jobs(_JOB)
    page.session.jobs.pop(_JOB, None)
    page.state.labelling = Labelling(study=study, case=entry.name, is_sampled=is_sampled)
    page.view.label_count = ""
    page.effects.append({"reveal": "labelling", "focus": "#label_count input"})


def close_label(page: Page, action: Action | None = None) -> None:
    """Its unsaved outlines stay as a draft."""
    page.stop_jobs(_JOB)
    page.state.labelling = None


def _require_editor(page: Page, action: Action | None = None) -> tuple[Labelling, Audit, Entry]:
    """`action.field` names the case that was displayed, so that a queued action never applies to the next one."""
    name, audit = audit_sheet.require_editable_audit(page)
    labelling = page.state.labelling
    if labelling is None or labelling.study != name or (action and action.field != labelling.id):
        raise InputError("That photo is no longer open, so nothing was changed.")
    return labelling, audit, audit.get_entry(labelling.case)


def _get_photo(page: Page, audit: Audit, entry: Entry) -> Photo:
    def load() -> Photo:
        return page.backend.run_file_task(lambda: Photo.from_case(audit.load_case(entry.name)))

    return page.session.memoize("labelled photo", (audit, entry.name), load)


def _get_outlines(page: Page, labelling: Labelling) -> Outlines | None:
    """The displayed outlines, which may be of an earlier draft while SAM runs."""
    computed = page.session.panels.get(_JOB)
    is_shown = computed and computed.value.draft_id == labelling.id and labelling.id in page.state.outline_drafts
    return computed.value if computed and is_shown else None


def propose_outlines(page: Page, action: Action) -> None:
    labelling, audit, entry = _require_editor(page, action)
    photo = _get_photo(page, audit, entry)
    clicks = [image_controls.to_pixel(peak, photo.size) for peak in find_peaks(entry.row)]
    _set_draft(page, labelling, photo, OutlineDraft(clicks=clicks))


def handle_click(page: Page, action: Action) -> None:
    labelling, audit, entry = _require_editor(page, action)
    photo = _get_photo(page, audit, entry)
    point = image_controls.to_pixel(image_controls.parse_position(action), photo.size)
    draft = page.state.outline_drafts.get(labelling.id, OutlineDraft())
    _set_draft(page, labelling, photo, apply_click(draft, point, photo, _get_outlines(page, labelling)))


def discard_outlines(page: Page, action: Action) -> None:
    labelling, _, _ = _require_editor(page, action)
    _delete_draft(page, labelling)


def _delete_draft(page: Page, labelling: Labelling) -> None:
    page.stop_jobs(_JOB)
    page.session.panels.pop(_JOB, None)
    page.state.outline_drafts.pop(labelling.id, None)


def _set_draft(page: Page, labelling: Labelling, photo: Photo, draft: OutlineDraft) -> None:
    others = [(key, other) for key, other in page.state.outline_drafts.items() if key != labelling.id]
    page.state.outline_drafts = dict([*others, (labelling.id, draft)][-MAX_OUTLINE_DRAFTS:])

    def run_job(service: Service, job: Job, publish: Publish) -> None:
        publish(compute_outlines(service, photo, labelling.id, draft, job.report_progress))

    submit_panel_job(page, _JOB, Priority.SEGMENTATION, None, run_job)


def update_outlines(page: Page) -> None:
    """A follow-up: drop the clicks that SAM rejected, and segment a draft that has no outlines, as after a restart."""
    labelling = page.state.labelling
    if page.view.tab != "study" or labelling is None or labelling.id not in page.state.outline_drafts:
        return
    draft = page.state.outline_drafts[labelling.id]
    outlines = _get_outlines(page, labelling)
    if outlines and outlines.matches_draft(draft):
        if draft != outlines.accepted:
            page.state.outline_drafts[labelling.id] = outlines.accepted
            page.show_message("labelling", "SAM found only background at some points, so they were dropped.")
    elif _JOB not in page.session.jobs and page.model and page.view.studies == [labelling.study]:
        try:
            _, audit, entry = _require_editor(page)
            _set_draft(page, labelling, _get_photo(page, audit, entry), draft)
        except LabError as error:
            page.show_message("labelling", str(error), "error")


def save_label(page: Page, action: Action) -> None:
    """Save the typed count, or else the number of outlines. Outlines of another number stay as a draft."""
    labelling, audit, entry = _require_editor(page, action)
    draft = page.state.outline_drafts.get(labelling.id)
    outlines = _get_outlines(page, labelling)
    if draft and not (outlines and outlines.matches_draft(draft)):
        raise InputError("Wait for SAM's outlines, or discard them to save a typed count alone.")
    given_count = page.view.label_count.strip() or (outlines and outlines.count)
    if not given_count:
        raise InputError("Type the count, or click each object.")

    count = validation.parse_integer("count", given_count, 0, MAX_TRUE_COUNT, label="The count")
    mask = outlines.labels if outlines and count and outlines.count == count else None
    page.backend.run_file_task(lambda: audit.save_label(entry.name, count, mask, is_sampled=labelling.is_sampled))

    note = f"Saved {count:,} for {entry.name}{'' if mask is None else ', with its outlines'}."
    if outlines and outlines.count in (0, count):
        _delete_draft(page, labelling)
    elif outlines:
        note += f" Its {outlines.count} outlines differ from that count, so they were not saved."
    if labelling.is_sampled:
        open_random_label(page)
    else:
        close_label(page)
    page.show_message("audit", f"{note} The model's count is {format_count(entry.count)}.")


def delete_label(page: Page, action: Action) -> None:
    _, audit, entry = _require_editor(page, action)
    LabelStore(audit.run.store.path).delete_label(entry.name)
    page.view.label_count = str(entry.true_count)
    page.show_message("labelling", "Your label is removed. Save restores its count.")


def render_editor(page: Page) -> Markup:
    labelling = page.state.labelling
    if labelling is None or page.view.studies != [labelling.study]:
        return Markup()
    values = {"labelling": labelling, "error": "", "job": _JOB}
    try:
        _, audit, entry = _require_editor(page)
        photo = _get_photo(page, audit, entry)
    except InputError as error:
        return render_template("labelling.html", page, **values | {"error": str(error)})

    draft = page.state.outline_drafts.get(labelling.id)
    clicks = draft.clicks if draft else []
    outlines = _get_outlines(page, labelling)
    marks = Markup().join(image_html.render_badge((x / photo.size[0], y / photo.size[1]), "+") for x, y in clicks)
    preview = outlines.preview if outlines else photo.preview
    return render_template(
        "labelling.html",
        page,
        **values,
        entry=entry,
        picture=preview.to_html(f"The photo {entry.name}", marks, show_mask=True),
        has_draft=draft is not None,
        outlines=outlines,
        can_propose="heatmap" in entry.row and photo.preview.mask_layers is None,
        accuracy=audit.accuracy,
    )
