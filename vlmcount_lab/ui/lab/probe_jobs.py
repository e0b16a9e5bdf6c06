"""Runs the current case: on a click, automatically in live mode, or as a prefetch."""

from contextlib import suppress
from dataclasses import replace

from vlmcount_lab.case import Case, with_encoder_map
from vlmcount_lab.errors import InputError, LabError
from vlmcount_lab.serving import zerogpu
from vlmcount_lab.serving.job_queue import Job
from vlmcount_lab.serving.probe_task import ProbeOutcome, probe_and_diagnose
from vlmcount_lab.serving.service import Service
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.ui import images
from vlmcount_lab.ui.controls import plan_controls
from vlmcount_lab.ui.controls.registry import CONTROLS
from vlmcount_lab.ui.image_html import ImagePreview
from vlmcount_lab.ui.job_submission import Publish, submit_job, submit_panel_job
from vlmcount_lab.ui.lab import case_loading, history, segmentation
from vlmcount_lab.ui.lab.run import Run, get_displayed_run
from vlmcount_lab.ui.page import Action, Page
from vlmcount_lab.ui.session import Computed


def get_run_error(page: Page) -> str:
    """Why the current case cannot run. Empty when it can."""
    for name, rejected in page.state.refused.items():
        return f"First correct “{CONTROLS[name].label}”: its value was rejected. {rejected.reason}"
    try:
        for path in images.list_paths(page.case):
            images.get_stored_image(page, path)
        plan_controls.get_strategies(page)
        page.backend.host.check_case(page.case)
    except InputError as error:
        return str(error)
    return ""


def require_runnable_case(page: Page) -> Case:
    if reason := get_run_error(page):
        raise InputError(reason)
    return page.case


def run_case(page: Page, action: Action | None = None) -> None:
    if get_run_error(page):  # the reason is already shown beside the button
        return
    if "mask" in page.session.jobs and page.session.jobs["mask"].job.error:  # so that segmentation is retried
        del page.session.jobs["mask"]
    start_probe(page)
    if page.view.panel == "history":
        page.view.panel = "maps"
    page.effects.append({"reveal": "result"})


def open_and_run(page: Page, case: Case) -> None:
    case_loading.open_case(page, case)
    if page.backend.host.is_served:
        page.show_message("status", "Press Count to send this case to the server.")
    else:
        run_case(page)


def start_probe(page: Page, is_transient: bool = False) -> None:
    """A transient run, from the middle of a drag, enters the history only if the drag ends on its case."""
    case = page.case
    session = page.session
    host = page.backend.host
    warnings = images.list_warnings(page, case)
    baseline_maps = page.view.beside_baseline

    def run_job(service: Service, job: Job, publish: Publish) -> None:
        runs: list[Run] = []

        def publish_run(outcome: ProbeOutcome) -> None:
            page.stop_jobs("prefetch")  # not earlier: the prefetch may be encoding this same image
            preview = runs[-1].preview if runs else ImagePreview.from_result(outcome.result)
            result = replace(outcome.result, warnings=[*warnings, *outcome.result.warnings])
            runs.append(Run(result, preview, outcome.diagnosis, outcome.baseline))
            publish(runs[-1])

        try:
            progress = job.report_progress
            # The encoder map more than doubles a probe's time, so `add_deferred_map` adds it if anything is waiting.
            is_deferred = (is_transient or job.has_queued_jobs()) and not zerogpu.is_zerogpu()
            arguments = case if is_deferred else with_encoder_map(case, service.info), baseline_maps
            publish_run(service.run(probe_and_diagnose, *arguments, progress=progress, on_partial=publish_run))
        finally:
            if runs and runs[-1].result.is_probed:  # even if it was stopped after that
                host.record_timings(runs[-1].result)
                if not (is_transient and session.is_editing):
                    history.add_run(session, Computed(runs[-1], case, service.model))

    submit_panel_job(page, "probe", segmentation.get_probe_priority(page, case), case, run_job, key=case)
    page.stop_jobs("encoder_map")
    session.jobs.pop("encoder_map", None)
    page.awaited_event = session.jobs["probe"].job.completed  # so that a cached result takes one round trip


def add_deferred_map(page: Page) -> None:
    """A follow-up. Once the lab is idle, add the encoder map to a displayed run that was computed without it."""
    session = page.session
    computed = session.panels.get("probe")
    if computed is None or not page.model or session.is_editing or page.is_running("probe"):
        return
    run = computed.value
    case = with_encoder_map(run.result.case, page.info)
    is_missing = run.origin == "live" and run.result.maps and case != run.result.case
    submitted = page.get_job("encoder_map")
    if not is_missing or page.is_stale(computed) or (submitted and submitted.case == page.case):
        return

    def run_job(service: Service, job: Job) -> None:
        result = service.run(probe_and_diagnose, case, progress=job.report_progress).result
        completed = replace(computed, value=replace(run, result=replace(result, warnings=run.result.warnings)))
        if session.panels.get("probe") is computed:
            history.add_run(session, completed)
            session.panels["probe"] = completed

    with suppress(LabError):  # the queue may be full
        submit_job(page, "encoder_map", Priority.PREFETCH, page.case, page.backend.bind_model(run_job))


def toggle_baseline_maps(page: Page, action: Action) -> None:
    """Toggle the baseline's maps beside the intervention's, whose result comes from the caches."""
    page.view.beside_baseline = not page.view.beside_baseline
    computed = get_displayed_run(page)
    has_maps = computed and computed.value.baseline and computed.value.baseline.is_probed
    is_missing = page.view.beside_baseline and not has_maps
    if is_missing and computed and not page.is_stale(computed) and not get_run_error(page):
        start_probe(page)


def handle_idle(page: Page, action: Action) -> None:
    """The debounce delay has elapsed since the last edit, so start any automatic work on the case."""
    computed = get_displayed_run(page)
    is_live_run = computed and computed.value.origin == "live" and computed.value.result.is_probed
    if page.view.live and computed and is_live_run and not page.is_stale(computed):
        history.add_run(page.session, computed)
    with suppress(LabError):  # this work is automatic, so a full queue is not reported
        segmentation.start_segmentation(page)
        if page.view.tab != "lab" or page.backend.host.is_served or get_run_error(page) or is_answered(page):
            return
        if page.view.live:
            start_probe(page)
        elif page.case.source.mask != "sam" and not zerogpu.is_zerogpu() and page.backend.policy.is_prefetch_enabled:
            _start_prefetch(page)


def is_answered(page: Page) -> bool:
    computed = get_displayed_run(page)
    submitted = page.get_job("probe")
    if submitted and not submitted.job.finished:  # it is about to replace the displayed run
        return submitted.case == page.case
    is_shown = computed and computed.value.origin != "recorded" and not page.is_stale(computed)
    return bool(is_shown or (submitted and submitted.case == page.case))


def _start_prefetch(page: Page) -> None:
    """Fill the lab's caches, so that Count returns immediately."""
    case = page.case
    host = page.backend.host
    if (submitted := page.get_job("prefetch")) and submitted.case == case and not submitted.job.stop_requested:
        return

    def run_job(service: Service, job: Job) -> None:
        outcome = service.run(probe_and_diagnose, with_encoder_map(case, service.info), progress=job.report_progress)
        host.record_timings(outcome.result)

    submit_job(page, "prefetch", Priority.PREFETCH, case, page.backend.bind_model(run_job), key=case)


def clear_missing_token(page: Page) -> None:
    """Clear a chosen token that a shorter response lacks, and rerun the Count that failed on it."""
    for kind, submitted in list(page.session.jobs.items()):
        error = submitted.job.error
        if not (isinstance(error, InputError) and error.field == "token"):
            continue
        if submitted.case != page.case or kind == "prefetch":  # Count will fail on it too, and then report it
            continue
        del page.session.jobs[kind]
        note = f"This reply has no token {page.case.maps.token}, so the maps explain its count again."
        page.show_message("status", note)
        page.case = replace(page.case, maps=replace(page.case.maps, token=None))
        if kind == "probe":
            with suppress(LabError):  # the queue may be full
                start_probe(page)


def stop_outdated_jobs(page: Page) -> None:
    mask_case = segmentation.to_segmentation_case(page.case)
    for kind, case in (("prefetch", page.case), ("encoder_map", page.case), ("mask", mask_case)):
        if page.is_running(kind) and page.session.jobs[kind].case != case:
            page.stop_jobs(kind)
            del page.session.jobs[kind]
