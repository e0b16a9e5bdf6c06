import os
from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from vlmcount_lab.cli import report
from vlmcount_lab.cli.flags import add_model_flags, get_model_options, load_lab, release_memory
from vlmcount_lab.cli.terminal import show_stage_bar
from vlmcount_lab.errors import InputError
from vlmcount_lab.study.migrations.rules import lacks_system_message
from vlmcount_lab.support.formatting import join_names, pluralize

if TYPE_CHECKING:
    from vlmcount_lab.study.design.study import Study
    from vlmcount_lab.study.running.runner import Worker

PURPOSE = "run or resume a grid of cases"
_MAX_WARNINGS = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the study's directory, which only a dry run can do without")
    add_model_flags(parser)
    parser.add_argument(
        "study", metavar="STUDY.toml", help="a file, or a built-in study's name, such as quick or paper"
    )
    parser.add_argument("--models", metavar="A,B", help="run it on each in turn, and report their paired differences")
    parser.add_argument("--dry-run", action="store_true", help="only say how the design and its data sets are read")


def run(options: Namespace) -> None:
    from vlmcount_lab.study.design.study import Study, parse_models

    study = Study.load(options.study)
    if options.models is not None:
        study = replace(study, model=None, models=parse_models(options.models, options.base_url is not None))
    if options.out is None and not options.dry_run:
        raise InputError("Give the study's directory with --out.")
    if not run_design(study, options, options.dry_run):
        return
    if study.models or study.is_audit:
        report.write_and_print_report([options.out], Path(options.out))
    else:
        print(f"Done. For the tables: vlmcount report {options.out}")


def run_design(study: "Study", options: Namespace, is_dry_run: bool = False) -> bool:
    """Return whether all answers are stored now. One of several processes cannot know that."""
    from vlmcount_lab.study.running.runner import Worker
    from vlmcount_lab.study.running.store import StudyStore

    if options.out is not None:
        study = StudyStore(options.out).apply_stored_design(study)
    study.check()
    worker = Worker.from_environment()
    if worker.index == 0:
        print(*_describe_study(study), sep="\n", flush=True)
    if is_dry_run:
        if options.base_url is not None:
            print(f"A run sends up to {pluralize(study.max_requests * max(len(study.models), 1), 'request')}.")
        return False

    if study.models:
        _run_each_model(study, Path(options.out), worker, options)
    else:
        _run_one_model(study, Path(options.out), worker, options)
    return worker.count == 1


def _run_one_model(study: "Study", output_directory: Path, worker: "Worker", options: Namespace) -> None:
    from vlmcount_lab.study.report.runs import describe_completions, describe_skipped
    from vlmcount_lab.study.running.runner import execute_study

    with closing(_ProgressBars(worker)) as bars:
        store = execute_study(
            study,
            output_directory,
            lambda: load_lab(_build_lab_settings(study, output_directory, worker, options)),
            worker=worker,
            on_answers=bars.show_answers,
            progress=bars.show_checks,
        )
    if worker.count == 1:
        rows = list(store.read_rows())
        warnings = list(dict.fromkeys(warning for row in rows for warning in row.get("warnings", ())))
        for note in [
            *describe_skipped(store.read_skipped(), study.is_audit),
            *warnings[:_MAX_WARNINGS],
            *describe_completions(rows),
        ]:
            print(note)


def _run_each_model(study: "Study", output_directory: Path, worker: "Worker", options: Namespace) -> None:
    """One model is in memory at a time. With `--model`, only that one of them runs."""
    from vlmcount_lab.models import catalog
    from vlmcount_lab.study.running import multi_model

    directories = multi_model.get_model_directories(study, output_directory)
    selected = list(study.models)
    if options.model is not None:
        selected = [options.model if options.base_url else catalog.canonicalize_name(options.model)]
    if selected[0] not in directories:
        raise InputError(f"--model must be one of the study's models: {', '.join(directories)}.")
    if len(selected) > 1 and "revision" in get_model_options(options):
        raise InputError("A revision belongs to one model. Name that one with --model.")
    for model in [] if options.base_url else selected[1:]:  # so that a mistyped name shows now, and not hours later
        from vlmcount_lab.models import loading

        with show_stage_bar() as progress:
            loading.prepare(model, options.device, options.dtype, options.quantize, progress)

    if worker.index == 0:
        multi_model.write_index(output_directory, directories)
    for model in selected:
        if worker.index == 0:
            print(f"{model}:", flush=True)
        _run_one_model(study.with_model(model), directories[model], worker, options)
        release_memory(options)


def _describe_study(study: "Study") -> list[str]:
    lines = [line for summary in study.readings for line in summary.format_lines()]
    scene_questions = (
        question for block in study.blocks for axis in block.appearances for question in block.get_questions(axis)
    )
    for question in dict.fromkeys(question for question in scene_questions if question.template is not None):
        objects = "all the objects" if question.asks_for == "all" else f"the {question.asks_for}"
        lines.append(f"“{question.template}” is scored against the number of {objects}.")
    models_suffix = f", for each of {join_names(study.models)}" if study.models else ""
    return [*lines, *study.notes, f"{study.workload}{models_suffix}."]


def _build_lab_settings(study: "Study", output_directory: Path, worker: "Worker", options: Namespace) -> dict[str, Any]:
    from vlmcount_lab.study.running.store import StudyStore

    settings: dict[str, Any] = {"model": study.model} | get_model_options(options)
    if options.base_url is not None:
        return settings
    if worker.count > 1 and "device" not in settings:
        import torch

        on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        settings["device"] = "cpu" if on_cpu else f"cuda:{worker.local_index % torch.cuda.device_count()}"

    store = StudyStore(output_directory)
    if store.has_answers() and lacks_system_message(store.read_manifest().model):
        settings["add_system_message"] = False
    return settings


class _ProgressBars:
    """A progress bar while custom images are checked, and then one for the answers."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._checks: tqdm | None = None
        self._answers: tqdm | None = None

    def show_checks(self, stage: str, done: float) -> None:
        if self._answers is not None:  # of each answer's stages, only a rate limit lasts long enough to show
            postfix = stage if stage.startswith("Waiting") else ""
            if postfix != (self._answers.postfix or ""):
                self._answers.set_postfix_str(postfix)
            return
        if stage.startswith("Sending"):
            print(f"{stage}.", flush=True)
            return
        if self._checks is None:
            self._checks = tqdm(desc=stage, total=1, bar_format="{l_bar}{bar}", leave=False, delay=1)
        self._checks.update(done - self._checks.n)

    def show_answers(self, done: int, total: int) -> None:
        if self._answers is None:
            self.close()
            name = f"Process {self._worker.index}" if self._worker.count > 1 else "Answers"
            position = self._worker.local_index
            self._answers = tqdm(desc=name, total=total, initial=done, unit="answer", smoothing=0, position=position)
        self._answers.update(done - self._answers.n)

    def close(self) -> None:
        for bar in (self._checks, self._answers):
            if bar is not None:
                bar.close()
