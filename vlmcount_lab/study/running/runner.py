"""Runs or resumes a study, a batch of images at a time, in one process or several.

1. The first process locks the directory, repairs a partial last line, and validates the custom images.
2. Each process loads the model, which must be the one that gave the earlier answers.
3. The design's images are cut into batches, and process i of n takes every n-th batch.
4. A batch that lacks any answer runs whole, and its new answers are appended.

The batches depend on the design and the kind of device alone. So they have the same members in every run, and even
16-bit rounding repeats. A served model has no batches: see `requests`.
"""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from more_itertools import map_reduce

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import Case, with_encoder_map
from vlmcount_lab.errors import InputError, Stopped, Unable
from vlmcount_lab.model_info import DEFAULT_MAX_NEW_TOKENS, BatchSize
from vlmcount_lab.plans import Plan
from vlmcount_lab.plans.presets import FITTED
from vlmcount_lab.remedies import BUILT_IN, Remedy
from vlmcount_lab.result import Result
from vlmcount_lab.scoring.parsing.pointing import asks_to_point
from vlmcount_lab.study.design.items import Item
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.running import custom_images
from vlmcount_lab.study.running.manifest import Manifest
from vlmcount_lab.study.running.mitigations import RemedyRunner, try_built_in_remedy
from vlmcount_lab.study.running.plan_scope import check_study_scope
from vlmcount_lab.study.running.requests import describe_requests, run_requests
from vlmcount_lab.study.running.rows import normalize_id
from vlmcount_lab.study.running.serialization import serialize_remedy, to_row
from vlmcount_lab.study.running.store import StudyStore
from vlmcount_lab.support.progress import Progress, ignore_progress


@dataclass(frozen=True)
class Worker:
    index: int = 0
    count: int = 1
    local_index: int = 0
    wait_for_all: Callable[[], None] = lambda: None

    @classmethod
    def from_environment(cls) -> "Worker":
        """Under `accelerate launch`. The processes meet only once, so the CPU's backend serves GPUs too."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=True)
        return cls(state.process_index, state.num_processes, state.local_process_index, state.wait_for_everyone)


def execute_study(
    study: Study,
    output_directory: str | Path,
    lab: AnswerBackend | Callable[[], AnswerBackend],
    *,
    remedies: Mapping[str, Remedy] | None = None,
    worker: Worker | None = None,
    on_answers: Callable[[int, int], None] = lambda done, total: None,
    progress: Progress = ignore_progress,
) -> StudyStore:
    """Append every missing answer. `lab` may be a factory, which is called once `output_directory` is validated.

    `on_answers` gets this worker's finished and total answers. With several workers, the total is split evenly.
    `remedies` are the user-provided ones, by name.
    """
    if study.models:
        advice = "Run it with `vlmcount study`, or take its `models` out and give each model a directory."
        raise InputError(f"This design lists models to load in turn, and one lab cannot run it. {advice}")
    worker = worker or Worker()
    store = StudyStore(output_directory)
    remedy_runner = RemedyRunner(remedies or {})
    study = store.apply_stored_design(study.with_remedies(remedy_runner.custom).resolve_paths(Path.cwd()))
    study.check(remedy_runner.custom)
    total = math.ceil(study.workload.answers / worker.count)
    with ExitStack() as stack:
        if worker.count == 1:
            stack.enter_context(_remove_on_failure(store))
        if worker.index == 0:
            stack.enter_context(store.lock(0))
            store.check_study(study)
            store.repair()
            custom_images.check_images(study, store, progress)
        worker.wait_for_all()
        if worker.index != 0:
            stack.enter_context(store.lock(worker.index))
        finished = {normalize_id(row["id"]) for row in store.read_rows()}

        shard = _Shard(study, store, lab() if callable(lab) else lab, worker.index, finished, remedy_runner, progress)
        store.write_manifest(shard.manifest, resuming=bool(finished))
        if shard.lab.info.is_served:
            progress(describe_requests(study, len(finished), shard.lab.info.metadata["host"]), 0)
        shard.check_custom_remedies(study)

        done = min(len(finished) // worker.count, total)
        on_answers(done, total)
        with closing(shard.run_study(study, worker.count)) as completed_counts:
            for completed_count in completed_counts:
                done = min(done + completed_count, total)
                on_answers(done, total)
        if done < total:
            on_answers(total, total)
    return store


@contextmanager
def _remove_on_failure(store: StudyStore) -> Iterator[None]:
    """Remove a new directory if the run fails before its first answer. A stopped run can resume, so it stays."""
    is_new = not os.path.exists(store.path)
    try:
        yield
    except BaseException as error:
        can_resume = isinstance(error, Stopped | KeyboardInterrupt) and store.manifest_file.exists()
        with suppress(InputError, OSError):
            if is_new and not can_resume and store.path.is_dir() and not store.has_answers():
                store.remove()
        raise


def iter_batches(images: Iterable[list[Item]], size: BatchSize) -> Iterator[list[Item]]:
    batch: list[Item] = []
    images_in_batch = 0
    for items in images:
        if batch and (images_in_batch == size.images or len(batch) + len(items) > size.answers):
            yield batch
            batch = []
            images_in_batch = 0
        batch += items
        images_in_batch += 1
    if batch:
        yield batch


def _run_cases(
    lab: AnswerBackend, cases: list[Case], count_probabilities: bool, maps: bool, progress: Progress = ignore_progress
) -> list[Result]:
    if maps:
        return [lab.probe(case, count_probabilities, progress=progress) for case in cases]
    return lab.answer(cases, count_probabilities, repeatable=True, progress=progress)


def _needs_maps(item: Item) -> bool:
    return item.maps or item.has_heatmap


class _Shard:
    """One process's shard of a study, with its loaded model."""

    def __init__(
        self,
        study: Study,
        store: StudyStore,
        lab: AnswerBackend,
        process: int,
        finished: set[str],
        remedies: RemedyRunner,
        progress: Progress,
    ) -> None:
        self.lab = lab
        self.batch_size = lab.info.batch_size
        self._store = store
        self._process = process
        self._finished = finished
        self._remedies = remedies
        self._progress = progress
        self._lock = threading.Lock()  # for the store and the digests. A served model's items run in threads
        self._has_probabilities = not lab.info.is_served
        self._digests = custom_images.ImageDigests(store, process)
        defaults = lab.resolve_defaults(study.default_case)
        self._default_detail = str(defaults.detail)
        self._default_max_new_tokens = defaults.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        if finished:  # a study resumes with the length that it began with
            stored_model = store.read_manifest().model
            self._default_max_new_tokens = stored_model.get("default_max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
        self._fitted_plans = self._find_fitted_plans(study)

        model = dict(lab.info.metadata) | {"default_detail": self._default_detail}
        if self._default_max_new_tokens != DEFAULT_MAX_NEW_TOKENS:
            model["default_max_new_tokens"] = self._default_max_new_tokens
        self.manifest = Manifest.from_study(study, model, self._fitted_plans)
        if not finished:
            check_study_scope(study, model, self._fitted_plans)

        # Reject an unsupported plan before the first answer.
        for block in study.blocks:
            for plan in filter(None, block.plans.values()):
                lab.resolve_defaults(Case(plan=plan).allow_out_of_scope())
            if block.maps and lab.info.is_served:
                raise Unable(f"{lab.info.unsupported['maps']} Remove maps from the design.")

    def run_study(self, study: Study, process_count: int) -> Generator[int]:
        """Run this process's missing answers. Yields the number of answers completed by each save."""
        if self.lab.info.is_served:
            items = islice(chain.from_iterable(study.iter_image_items()), self._process, None, process_count)
            yield from run_requests(
                lambda item, progress: sum(self._run_batch([item], progress)),
                filter(self._is_new, items),
                self.lab.info.worker_count,
                self._progress,
            )
            return
        for batch in islice(
            iter_batches(study.iter_image_items(), self.batch_size), self._process, None, process_count
        ):
            yield from self._run_batch(batch, self._progress)

    def _run_batch(self, batch: list[Item], progress: Progress) -> Iterator[int]:
        """Run `batch`, unless it is finished. Yields the number of answers completed by each save."""
        if not any(self._is_new(item) for item in batch):
            return
        with self._lock:
            cases, skipped = self._build_cases(batch)
            if skipped:
                self._store.record_skipped(self._process, skipped)
        if skipped:
            yield len(skipped)

        steps = self._group_calls([item for item in batch if item.id in cases and not item.remedy])
        calls = [
            ([cases[item.id] for item in step], self._needs_probabilities(step[0]), _needs_maps(step[0]))
            for step in steps
        ]
        for step, results in zip(steps, self.lab.run_each(_run_cases, calls, progress), strict=True):
            yield self._save(step, results)

        remedied = [item for item in batch if item.remedy and item.id in cases and self._is_new(item)]
        resolved_cases = [self.lab.resolve_defaults(cases[item.id]) for item in remedied]
        yield from self._apply_remedies(remedied, resolved_cases, progress)

    def _needs_probabilities(self, item: Item) -> bool:
        return self._has_probabilities and item.block.count_probabilities

    def _group_calls(self, items: list[Item]) -> list[list[Item]]:
        """Group `items` into backend calls, and drop the finished groups. An item with maps has its own call."""
        steps = []
        size = self.batch_size.answers_per_call or max(len(items), 1)
        for with_probabilities in (True, False):
            without_maps = [
                item for item in items if not _needs_maps(item) and item.block.count_probabilities == with_probabilities
            ]
            steps += [without_maps[start : start + size] for start in range(0, len(without_maps), size)]
        steps += [[item] for item in items if _needs_maps(item)]
        return [step for step in steps if any(map(self._is_new, step))]

    def _apply_remedies(self, items: list[Item], cases: list[Case], progress: Progress) -> Iterator[int]:
        calls = [(str(item.remedy), case) for item, case in zip(items, cases, strict=True)]
        if not self._remedies.custom:  # a user's function may not be picklable
            cost = max((BUILT_IN[name].max_answers for name, _ in calls), default=1)
            outcomes = self.lab.run_each(try_built_in_remedy, calls, progress, cost)
        else:
            outcomes = (self._remedies.try_apply(self.lab, *call, progress) for call in calls)
        for item, case, outcome in zip(items, cases, outcomes, strict=True):
            with self._lock:
                if isinstance(outcome, str):
                    self._store.record_skipped(self._process, {item.id: f"{item.remedy}: {outcome}"})
                else:
                    self._store.append(self._process, [serialize_remedy(item, case, outcome, self._digests)])
            yield 1

    def check_custom_remedies(self, study: Study) -> None:
        """The store records only a custom remedy's name, so each must reproduce its first stored count."""
        if not self._remedies.custom:
            return
        by_remedy = map_reduce(self._store.read_rows(), lambda row: row.get("remedy"))
        first_rows = {
            normalize_id(rows[0]["id"]): rows[0] for name, rows in by_remedy.items() if name in self._remedies.custom
        }
        for item in chain.from_iterable(study.iter_image_items()):
            if not first_rows:
                break
            if row := first_rows.pop(normalize_id(item.id), None):
                case = self.lab.resolve_defaults(self._build_case(item))
                self._remedies.check_reproducible(row, self.lab, case, self._progress)

    def _is_new(self, item: Item) -> bool:
        return normalize_id(item.id) not in self._finished

    def _build_cases(self, batch: list[Item]) -> tuple[dict[str, Case], dict[str, str]]:
        """By id: the cases, and the reason for each skipped item (objects that do not fit, or a corrupt file)."""
        cases = {}
        skipped = {}
        for item in batch:
            try:
                cases[item.id] = self._build_case(item)
            except InputError as error:
                skipped[item.id] = str(error)
        self._digests.save()
        return cases, skipped

    def _build_case(self, item: Item) -> Case:
        case = item.to_case(self._fitted_plans.get(item.block.detail or self._default_detail), self._store.path)
        if case.image is not None:
            self._digests.get_digests(case.image)  # rejects a corrupt file before it can stop its whole batch
        if item.has_heatmap:
            case = with_encoder_map(case, self.lab.info)
        needs_pointing_length = item.rules.extends_pointing_length and asks_to_point(case.prompt.text or "")
        if case.max_new_tokens is None and not needs_pointing_length:
            return replace(case, max_new_tokens=self._default_max_new_tokens)
        return case

    def _save(self, items: list[Item], results: list[Result]) -> int:
        answered = zip(items, results, strict=True)
        with self._lock:
            rows = [to_row(item, result, self._digests) for item, result in answered if self._is_new(item)]
            self._store.append(self._process, rows)
        return len(rows)

    def _find_fitted_plans(self, study: Study) -> dict[str, Plan]:
        plans = {}
        for block in study.blocks:
            if FITTED in block.presets:
                detail = block.detail or self._default_detail
                plan = self.lab.fitted_plan(detail)
                if plan is None and block.fitted_is_optional:
                    continue
                if plan is None:
                    advice = f"Make one with `vlmcount fit plan --detail {detail}`, or leave '{FITTED}' out."
                    model_id = self.lab.info.metadata["id"]
                    raise InputError(f"No plan has been fitted to {model_id} at {detail} detail. {advice}")
                plans[detail] = plan
        return plans
