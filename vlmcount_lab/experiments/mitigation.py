"""Tries each built-in mitigation on a case, and reports its average effect, since one case may be chance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import Case
from vlmcount_lab.display.blocks import Block, Pictures, Section, Table, Tile
from vlmcount_lab.display.records import Displayed
from vlmcount_lab.experiments.causes import find_causes
from vlmcount_lab.experiments.causes.evidence import Redraw
from vlmcount_lab.experiments.record import Experiment, register
from vlmcount_lab.remedies import BUILT_IN
from vlmcount_lab.remedies.averages import Average, describe_averages
from vlmcount_lab.remedies.record import format_count
from vlmcount_lab.support.formatting import join_names
from vlmcount_lab.support.progress import Progress, create_step_progress, ignore_progress
from vlmcount_lab.vary.augmentations import AUGMENTATION_COUNT

_REWORDING_COST = 2 * AUGMENTATION_COUNT + 2  # both wordings, and the test for a prior


@dataclass(frozen=True)
class Attempt:
    """A mitigation's result without its steps, whose full-size images are too large to retain per client."""

    count: int | None
    step_counts: list[int | None]
    note: str
    average: Average  # how the remedy does on many scenes, or that this is not known
    tiles: Sequence[Tile] = field(repr=False)

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [self.note] if self.note else []
        if self.tiles:
            blocks.append(Pictures(self.tiles))
        return [*blocks, self.average.details]

    def to_dict(self) -> dict[str, Any]:
        average = self.average._asdict()
        return {"count": self.count, "step_counts": self.step_counts, "note": self.note, "average": average}


@dataclass(frozen=True, repr=False)
class Fixes(Displayed):
    count: int | None  # the baseline prediction
    true_count: int | None
    attempts: dict[str, Attempt]  # by the remedy's name
    refused: dict[str, str]  # why each other one does not apply
    finished: bool = False
    rewording: Redraw | None = None  # the counterfactual `wording`, if it clearly helps

    title = "Try to fix it"

    def blocks(self) -> list[Block]:
        rows = [self._build_row("Baseline", self.count, "", 1, is_baseline=True)]
        sections: list[Block] = []
        if self.rewording:
            rows.append(self._build_row("Another wording", self.rewording.counts[0], "not measured", 1))
            sections.append(Section("Another wording helps", [_describe_rewording(self.rewording)]))
        for name, attempt in self.attempts.items():
            title = BUILT_IN[name].title
            rows.append(self._build_row(title, attempt.count, attempt.average.verdict, len(attempt.step_counts)))
            sections.append(Section(f"{title}: {format_count(attempt.count)}", attempt.blocks()))
        sections += [Section(f"{BUILT_IN[name].title}: not tried", [reason]) for name, reason in self.refused.items()]

        scores = [] if self.true_count is None else ["True count", "On this image"]
        counts = [attempt.count for attempt in self.attempts.values()]
        counts += self.rewording.counts[:1] if self.rewording else []
        if self.finished and self.true_count not in (None, *counts):
            sections.insert(0, "No mitigation gives the true count here.")
        return [Table(["Mitigation", "Count", *scores, "On average", "Answers asked"], rows), *sections]

    def _build_row(
        self, title: str, count: int | None, average: str, answer_count: int, is_baseline: bool = False
    ) -> list[object]:
        scores = []
        if self.true_count is not None:
            scores = [f"{self.true_count:,}", self._grade_count(count, self.true_count, is_baseline)]
        return [title, format_count(count), *scores, average, answer_count]

    def _grade_count(self, count: int | None, true_count: int, is_baseline: bool) -> str:
        if count == true_count:
            return "right"
        if is_baseline or count is None or self.count is None:
            return "wrong"
        gain = abs(self.count - true_count) - abs(count - true_count)
        return "closer" if gain > 0 else "further off" if gain < 0 else "no closer"

    def to_dict(self) -> dict[str, Any]:
        attempts = {name: attempt.to_dict() for name, attempt in self.attempts.items()}
        entries = {"count": self.count, "true_count": self.true_count, "attempts": attempts, "refused": self.refused}
        return entries | ({"rewording": self.rewording.to_dict()} if self.rewording else {})


def _describe_rewording(rewording: Redraw) -> str:
    case = rewording.case
    counts = join_names(map(format_count, rewording.counts))
    advice = (
        "An audit tests it on all your photos (the Study tab, or `vlmcount audit --wording`)."
        if case.image
        else "A study tests it on more."
    )
    return f"Asked “{case.prompt.render(case.scene)}”, the augmentations give {counts}. That is one image. {advice}"


def try_to_fix(
    lab: AnswerBackend,
    case: Case,
    *,
    progress: Progress = ignore_progress,
    on_partial: Callable[[Fixes], None] = lambda fixes: None,
) -> Fixes:
    """`on_partial` gets the outcome so far after each remedy."""
    case = lab.resolve_defaults(case)
    (baseline,) = lab.answer([case], progress=progress)
    unsupported = {name: reason for name, remedy in BUILT_IN.items() if (reason := remedy.get_unsupported_reason(case))}
    fixes = Fixes(baseline.count, case.true_count, {}, unsupported)
    averages = describe_averages(lab.info.metadata, case)

    answer_count = 0
    for name, remedy in BUILT_IN.items():
        if name not in unsupported:
            remedied = remedy.run(
                lab, case, progress=create_step_progress(progress, remedy.title, answer_count / _estimate_cost(case))
            )
            answer_count += remedy.max_answers
            if all(step.case == baseline.case for step in remedied.steps):  # it found nothing to change
                fixes = replace(fixes, refused=fixes.refused | {name: remedied.note})
            else:
                step_counts = [step.count for step in remedied.steps]
                attempt = Attempt(remedied.count, step_counts, remedied.note, averages[name], remedied.tiles)
                fixes = replace(fixes, attempts=fixes.attempts | {name: attempt})
            on_partial(fixes)
    if case.true_count not in (None, baseline.count):
        step = create_step_progress(progress, "Another wording", answer_count / _estimate_cost(case))
        fixes = replace(fixes, rewording=find_causes(lab, case, redraws=["wording"], progress=step).helpful_rewording)
    return replace(fixes, finished=True)


def _estimate_cost(case: Case) -> float:
    remedy_cost = sum(remedy.max_answers for remedy in BUILT_IN.values() if not remedy.get_unsupported_reason(case))
    return remedy_cost + (0 if case.true_count is None else _REWORDING_COST)


_QUESTION = "Does zooming, splitting, voting, drawing lines or another wording correct the count?"
EXPERIMENT = register(
    Experiment("fix", Fixes.title, _QUESTION, try_to_fix, _estimate_cost, has_partial_results=True, panel="fix")
)
