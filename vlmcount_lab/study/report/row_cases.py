"""Finds a stored answer by its id or image name, and rebuilds its case."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.estimates import Row
from vlmcount_lab.study.design.items import Item
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, Question
from vlmcount_lab.study.report.row_inputs import get_scene_subject
from vlmcount_lab.study.report.runs import StudyRun, read_runs
from vlmcount_lab.study.running import custom_images
from vlmcount_lab.study.running.rows import TYPED, normalize_id
from vlmcount_lab.support import validation
from vlmcount_lab.support.formatting import join_names

_MAX_LISTED_ROWS = 5


def load_case(directory: str | Path, row: str) -> Case:
    """The case of one answer in a study or an audit, with its true count and mask.

    `row` is the answer's id, or the name of its image.
    """
    run, stored_row = find_row(directory, row)
    return rebuild_case(run, stored_row, read_files=True)


def find_row(directory: str | Path, name: str) -> tuple[StudyRun, Row]:
    """An image's name selects its answer to the first prompt, under the baseline if there is one."""
    run, *other_runs = read_runs([directory])
    if other_runs:
        raise InputError(f"{directory} contains several models' studies. Give one, such as {run.store.path}.")
    key = normalize_id(validation.parse_text("row", name).strip())
    rows = [*run.rows, *run.remedied, *run.unlabelled]
    if by_id := [row for row in rows if normalize_id(row["id"]) == key]:
        return run, by_id[0]

    image_rows = [row for row in rows if row["axis"] == CUSTOM_IMAGES and "remedy" not in row]
    matches = [row for row in image_rows if normalize_id(row["value"]) == key]
    matches = matches or [row for row in image_rows if normalize_id(row["value"]).startswith(f"{key} (")]
    case_names = list(dict.fromkeys(row["value"] for row in matches))
    if len(case_names) > 1:
        listing = join_names([f"“{each}”" for each in case_names[:_MAX_LISTED_ROWS]], "or")
        raise InputError(f"{name} has {len(case_names)} cases. Give one as the row, such as {listing}.", field="row")
    if not matches:
        example = image_rows[0]["value"] if image_rows else rows[0]["id"]
        hint = validation.suggest_spelling(name, [row["value"] for row in image_rows])
        problem = f"{directory} has no row {validation.abbreviate(name)}.{hint}"
        raise InputError(f"{problem} Give an answer's id or an image's name, such as “{example}”.", field="row")
    block = next(block for block in run.manifest.study.blocks if block.images is not None)
    question = block.get_questions(CUSTOM_IMAGES)[0]
    return run, min(matches, key=lambda row: (row["preset"] != "baseline", not has_question(row, question)))


def has_question(row: Row, question: Question) -> bool:
    """Whether `row`, an answer about a custom image, is to the design's `question`."""
    return normalize_id(f"{row['value']}/{question.key}/") in normalize_id(row["id"])


def rebuild_case(run: StudyRun, row: Row, read_files: bool) -> Case:
    """The case as it ran, with the detail, format and length that the model's defaults gave it."""
    if row["axis"] != CUSTOM_IMAGES:
        item = _build_scene_item(run, row)
    elif read_files:
        item = _find_dataset_item(run, row)
    else:
        raise InputError("The image itself is not part of the study's directory.")
    fitted = run.manifest.fitted_plans.get(row["detail"])
    try:
        case = replace(item, maps=True).to_case(fitted, run.store.path)  # the Lab's maps are scored by the mask
    except InputError:  # a mask that the study did not need may be unusable
        case = item.to_case(fitted, run.store.path)
    if item.block.audit:
        case = _apply_label(case, run, row)

    if case.image is not None:
        current = custom_images.compute_digests(case.stimulus()) | {"true_count": case.true_count}
        if row.get("mask_digest") is None:  # the answer used no mask
            del current["mask_digest"]
        if changes := [custom_images.FIELD_LABELS[name] for name in current if row.get(name) != current[name]]:
            raise InputError(f"{row['value']} has changed since it was answered: its {' and '.join(changes)}.")

    prompt = case.prompt
    if prompt.text is None and row["answer_format"] != TYPED:
        prompt = replace(prompt, answer_format=row["answer_format"])
    return replace(case, prompt=prompt, detail=row["detail"], max_new_tokens=row["max_new_tokens"])


def _apply_label(case: Case, run: StudyRun, row: Row) -> Case:
    """The data set's mask is dropped if the current true count differs from the data set's."""
    assert case.image is not None
    image = case.image
    label = run.labels.get(row["value"])
    if label and label.mask:
        image = replace(image, path=str(label.image), mask=str(label.mask))
    elif row.get("true_count") != image.true_count:
        image = replace(image, mask=None)
    return replace(case, image=replace(image, true_count=row.get("true_count")))


def _build_scene_item(run: StudyRun, row: Row) -> Item:
    question = Question(level=row["prompt_level"])
    if "template" in row:
        question = Question(template=row["template"], asks_for=row.get("asks_for", "targets"))
    block = next(block for block in run.manifest.study.blocks if row["preset"] in block.plans)
    return Item(block, get_scene_subject(row), question, row["preset"], maps=False, rules=run.manifest.study.rules)


def _find_dataset_item(run: StudyRun, row: Row) -> Item:
    for item in chain.from_iterable(run.manifest.study.iter_dataset_items()):
        if normalize_id(item.id) == normalize_id(row["id"]):
            return item
    raise InputError(f"{row['value']} is no longer in the study's list of images.")
