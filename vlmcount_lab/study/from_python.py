from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.errors import InputError
from vlmcount_lab.models.catalog import canonicalize_name
from vlmcount_lab.remedies import Remedy
from vlmcount_lab.study.audit.audit import Audit, load_audit
from vlmcount_lab.study.audit.design import create_design
from vlmcount_lab.study.audit.sheet import FILE_NAMES, save_sheet
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.profile.report import save_profiles
from vlmcount_lab.study.profile.trials import is_profile
from vlmcount_lab.study.report.report import write_report
from vlmcount_lab.study.report.runs import read_runs
from vlmcount_lab.study.running import runner
from vlmcount_lab.support import outputs
from vlmcount_lab.support.progress import Progress, ignore_progress


def run_study(
    lab: AnswerBackend,
    design: str | Path | Mapping[str, Any],
    out: str | Path,
    remedies: Mapping[str, Remedy] | None = None,
    *,
    progress: Progress = ignore_progress,
) -> Path:
    """Run or resume a study in the directory `out`, and write its report there. Returns the path of report.html.

    design: a design's file, the name of a built-in study, or a dict with the fields of a file.
    remedies: your own, by name. Each goes into the blocks whose `remedies` name it or, if none does, into every block.
    progress: called with a stage and the fraction of the answers that is done. It may raise `Stopped`.
    """
    if not isinstance(design, str | Path | Mapping):
        raise InputError("The design must be a path or a dict. The order is run_study(lab, design, out).")
    if not design:  # the defaults would start thousands of answers
        raise InputError("The design is empty. Give at least one field, such as axes.")
    study = Study.from_dict(dict(design)) if isinstance(design, Mapping) else Study.load(design)
    _execute_with_progress(study, lab, out, remedies, progress)
    if study.is_audit:
        return save_sheet(load_audit(out), Path(out))
    if is_profile(study):
        save_profiles(read_runs([out]), Path(out))
    return write_report([out], figures=False)


def run_audit(
    lab: AnswerBackend,
    images: str | Path,
    out: str | Path,
    object: str | None = None,
    *,
    wordings: Sequence[str] = (),
    remedies: Sequence[str] = (),
    progress: Progress = ignore_progress,
    **fields: Any,
) -> Audit:
    """Run or resume an audit in the directory `out`, and write audit.html and audit.csv there.

    images: a directory of images, or any data set.
    object: what to count. A data set that names its objects or has questions needs none.
    wordings, remedies: other prompts and built-in mitigations, each compared with the plain count in pairs.
    fields: further design fields, such as `max_images` or `detail`.
    """
    study = create_design(images, object=object, wordings=wordings, remedies=remedies, **fields)
    outputs.check_replaceable(out, FILE_NAMES)
    _execute_with_progress(study, lab, out, None, progress)
    audit = load_audit(out)
    save_sheet(audit, Path(out))
    return audit


def _execute_with_progress(
    study: Study, lab: AnswerBackend, out: str | Path, remedies: Mapping[str, Remedy] | None, progress: Progress
) -> None:
    if study.model and canonicalize_name(study.model) != canonicalize_name(lab.info.metadata["id"]):
        raise InputError(f"The design names {study.model}, and {lab.info.metadata['id']} is loaded. Change either.")

    completed_fraction = 0.0

    def on_answers(done: int, total: int) -> None:
        nonlocal completed_fraction
        completed_fraction = done / max(total, 1)
        progress("Running the study", completed_fraction)

    def on_stage(stage: str, done: float) -> None:
        progress(stage, completed_fraction)

    runner.execute_study(study, out, lab, remedies=remedies, on_answers=on_answers, progress=on_stage)
