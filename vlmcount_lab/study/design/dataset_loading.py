"""Loads a design's data set and validates its prompts. A count is scored only under the question that it answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from more_itertools import map_reduce

from vlmcount_lab.datasets import masks, read_dataset
from vlmcount_lab.datasets.example import Dataset, Example
from vlmcount_lab.datasets.load_report import CasePreview, DatasetSummary, LoadReport
from vlmcount_lab.datasets.options import SKIP_ADVICE
from vlmcount_lab.datasets.tables.columns import format_columns_hint
from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.decoding.masks import POINT_MASK_WARNING
from vlmcount_lab.stimuli.prompts import ANSWER_FORMATS, Prompt
from vlmcount_lab.study.design import templates
from vlmcount_lab.study.design.block import Block
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, Question
from vlmcount_lab.study.migrations import datasets as old_datasets
from vlmcount_lab.support import validation
from vlmcount_lab.support.formatting import join_names

_PREVIEW_CASE_COUNT = 5
_MAX_PREVIEW_LENGTH = 300
_RERUN_ADVICE = "For the current loader, run the design into a new directory."


def load_dataset(blocks: Sequence[Block], format: int) -> Dataset:
    first = blocks[0]
    read = old_datasets.read_dataset if format == 1 else read_dataset
    dataset = read(Path(str(first.images)), replace(first.load_options, is_format_2=format <= 2))
    report = dataset.report
    examples = _limit_images(dataset.examples, [block.max_images for block in blocks], report)
    if format == 1:
        _warn_about_legacy_loader(examples, blocks, report)
        return Dataset(examples, report)

    for block in blocks:
        for wording in block.prompts or () if block.audit else ():  # an unknown field would skip every image
            templates.fill(wording, examples[0].fields)
        _validate_prompts(block, examples, report)
    missing = {example.name for example in examples if example.missing_file}
    if first.bad_rows == "leave_out":
        examples = _exclude_examples(examples, missing, "Left out {} whose file is missing.", report)
    else:
        report.notes.add("A file is missing for {}, so the study cannot start.", "case", sorted(missing))
    conflicts = _find_conflicts(examples, blocks, report)
    warning = "Left out {} where one image has two counts under one question."
    examples = _exclude_examples(examples, conflicts, warning, report)
    if not examples:
        raise InputError(" ".join(["No case is left to run.", *map(str, report.left_out.collect())]))
    if any(block.get_questions(CUSTOM_IMAGES) == [Question()] for block in blocks):
        without_question = [example.name for example in examples if example.question is None and example.object is None]
        note = "No question and no object is given for {}, so the model is asked to count all the distinct objects."
        report.notes.add(note, "case", without_question)
    mask_paths = (example.mask for example in examples if isinstance(example.mask, Path) and example.true_count)
    if any(map(masks.is_point_mask_file, islice(mask_paths, 1))):  # each result has its own warning too
        report.notes.add(POINT_MASK_WARNING)
    if format == 2:
        _warn_about_legacy_loader(examples, blocks, report)
    return Dataset(examples, report)


def summarize_dataset(dataset: Dataset, blocks: Sequence[Block]) -> DatasetSummary:
    resolved = (
        CasePreview(
            image=example.name[:_MAX_PREVIEW_LENGTH], question=text[:_MAX_PREVIEW_LENGTH], true_count=example.true_count
        )
        for example in dataset.examples[:_PREVIEW_CASE_COUNT]
        for text in dict.fromkeys(_iter_prompts(example, blocks))
    )
    return DatasetSummary(
        source=Path(str(blocks[0].images)).name,
        layout=dataset.report.layout,
        cases=len(dataset.examples),
        images=len(group_by_image(dataset.examples)),
        columns=dataset.report.columns,
        first_cases=tuple(islice(resolved, _PREVIEW_CASE_COUNT)),
        left_out=dataset.report.left_out.collect(),
        notes=dataset.report.notes.collect(),
    )


def group_by_image(examples: Sequence[Example]) -> list[list[Example]]:
    return list(map_reduce(examples, lambda example: example.path).values())


def _iter_prompts(example: Example, blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        for question in block.get_questions(CUSTOM_IMAGES):
            yield _render_prompt(example, question, block)


def _render_prompt(example: Example, question: Question, block: Block) -> str:
    resolved = question.resolve_for_example(example)
    if resolved.template is None:
        text = Prompt(str(resolved.level), block.answer_format).render(None, "number")
        return text if block.answer_format else text.removesuffix(ANSWER_FORMATS["number"])  # the model's is added
    try:
        return templates.fill(resolved.template, example.fields)
    except InputError:  # the check of the images names each such row
        return f"{resolved.template} ({example.name} cannot fill this in)"


def _limit_images(examples: list[Example], limits: list[int | None], report: LoadReport) -> list[Example]:
    if None in limits:
        return examples
    groups, limit = group_by_image(examples), max(filter(None, limits))
    report.left_out.add("Left out {} beyond max_images.", "image", [group[0].name for group in groups[limit:]])
    return [example for group in groups[:limit] for example in group]


def _validate_prompts(block: Block, examples: list[Example], report: LoadReport) -> None:
    """Reject a prompt that omits the examples' question or object, unless `block.asks_for` is set."""
    role = next((role for role in ("question", "object") if any(getattr(example, role) for example in examples)), None)
    if role is None or block.asks_for is not None:
        return
    if block.audit and len({(example.question, example.object) for example in examples}) == 1:
        return  # an audit's wordings are, by definition, for its one question
    example = next(candidate for candidate in examples if getattr(candidate, role))
    role_fields = {role, validation.canonicalize(report.columns.get(role, role))}
    for question in block.get_questions(CUSTOM_IMAGES):
        if question != Question() and not role_fields & templates.find_fields(question.template or ""):
            prompt, value = validation.abbreviate(question.template or question.level), getattr(example, role)
            raise InputError(
                f"The prompt {prompt} does not use {{{role}}}, and each true count belongs to its own {role}: for "
                f"{example.name}, {validation.abbreviate(value)}. "
                f"Put {{{role}}} into a typed prompt, or give no prompts. If the prompt does ask for the same things, "
                'add the line asks_for = "targets".'
            )


def _find_conflicts(examples: list[Example], blocks: Sequence[Block], report: LoadReport) -> set[str]:
    """The names of the examples that share their image and a prompt with one of another count."""
    conflicts: set[str] = set()
    repeats: dict[str, None] = {}
    for group in (group for group in group_by_image(examples) if len(group) > 1):
        by_text: dict[str, dict[str, Example]] = {}
        for example in group:
            for text in _iter_prompts(example, blocks):
                by_text.setdefault(text.casefold(), {})[example.name] = example
        for duplicates in (list(named.values()) for named in by_text.values() if len(named) > 1):
            if len({example.true_count for example in duplicates}) == 1:
                repeats |= dict.fromkeys(example.name for example in duplicates[1:])
            elif blocks[0].bad_rows == "leave_out":
                conflicts.update(example.name for example in duplicates)
            else:
                raise _create_conflict_error(duplicates, blocks)
    report.notes.add("An earlier case is repeated in {}, which is asked and counted again.", "case", list(repeats))
    return conflicts


def _create_conflict_error(duplicates: list[Example], blocks: Sequence[Block]) -> InputError:
    first = duplicates[0]
    other = next(example for example in duplicates if example.true_count != first.true_count)
    other_prompts = {text.casefold() for text in _iter_prompts(other, blocks)}
    text = next(text for text in _iter_prompts(first, blocks) if text.casefold() in other_prompts)
    problem = (
        f"{first.name} has the true counts {first.true_count} and {other.true_count} under one question: "
        f"{validation.abbreviate(text)}. {SKIP_ADVICE}"
    )
    differing_columns = [name for name, cell in first.columns.items() if cell != other.columns[name]]
    differing_columns = [
        name for name in differing_columns if not first.columns[name].isdecimal()
    ]  # not an object name
    if not differing_columns:
        return InputError(problem)
    advice = f"The rows differ in {join_names(differing_columns[:5])}. If that says what is counted,"
    if first.question is None and first.object is None and not any(block.prompts for block in blocks):
        return InputError(
            f"{problem} {advice} end the design with:{format_columns_hint('object', differing_columns[0])}"
        )
    return InputError(f"{problem} {advice} use it in every prompt, as {{{differing_columns[0]}}}.")


def _exclude_examples(examples: list[Example], names: set[str], warning: str, report: LoadReport) -> list[Example]:
    report.left_out.add(warning, "case", [example.name for example in examples if example.name in names])
    return [example for example in examples if example.name not in names]


def _warn_about_legacy_loader(examples: list[Example], blocks: Sequence[Block], report: LoadReport) -> None:
    """A study of format 1 or 2 resumes with its original loader. Warn where the current loader would differ."""

    def get_signature(example: Example) -> tuple[object, ...]:
        return example.path, example.true_count, *_iter_prompts(example, blocks)

    prefix = "This study resumes with the data set loader of the release that started it."
    try:
        current_examples = load_dataset(blocks, validation.FORMAT_VERSION).examples
    except InputError as error:
        report.notes.add(
            f"{prefix} A new study would be rejected, so its results may be wrong: {error}\n{_RERUN_ADVICE}"
        )
        return
    legacy, current = set(map(get_signature, examples)), set(map(get_signature, current_examples))
    changed = [example.name for example in examples if get_signature(example) not in current]
    added = [example.name for example in current_examples if get_signature(example) not in legacy]
    if changed:
        note = f"{prefix} The current loader reads {{}} differently, so their results may be wrong. {_RERUN_ADVICE}"
        report.notes.add(note, "case", changed)
    else:
        report.notes.add(f"{prefix} The current loader finds {{}} more. {_RERUN_ADVICE}", "case", added)
