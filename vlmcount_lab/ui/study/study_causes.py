"""The Study tab's search for the causes of a study's miscounts."""

from pathlib import Path

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.experiments.causes import Causes, causes_cost, find_causes
from vlmcount_lab.experiments.causes.search import MAX_COST
from vlmcount_lab.serving.job_queue import Job
from vlmcount_lab.serving.service import Service
from vlmcount_lab.study.report import causes
from vlmcount_lab.study.report.runs import read_runs
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.support.progress import Progress
from vlmcount_lab.ui.job_submission import Publish, submit_panel_job
from vlmcount_lab.ui.page import Page
from vlmcount_lab.ui.study import study_directories

MISCOUNTS_PER_SEARCH = 10
MAX_ANSWERS_PER_SEARCH = MISCOUNTS_PER_SEARCH * MAX_COST
_MAX_PUBLIC_MISCOUNTS = 10


def search_next_miscounts(page: Page, name: str, directory: Path) -> None:
    is_public = page.backend.policy.public
    read_files = study_directories.can_read_files(page, name)

    def run_job(service: Service, job: Job, publish: Publish) -> None:
        def search_case(case: Case, progress: Progress) -> Causes:
            return service.run(find_causes, page.backend.check_case(case), cost=causes_cost(case), progress=progress)

        (run,) = page.backend.run_file_task(lambda: read_runs([directory]))
        sample_size = len(run.store.read_causes()) + MISCOUNTS_PER_SEARCH
        if is_public and sample_size - MISCOUNTS_PER_SEARCH >= _MAX_PUBLIC_MISCOUNTS:
            raise InputError(f"A public lab searches up to {_MAX_PUBLIC_MISCOUNTS} miscounts of a study.")
        sample_size = _MAX_PUBLIC_MISCOUNTS if is_public else sample_size
        progress = job.report_progress
        causes.search_miscounts(run, service.model, search_case, sample_size, read_files=read_files, progress=progress)

    submit_panel_job(page, "study_causes", Priority.BACKGROUND, None, run_job)
