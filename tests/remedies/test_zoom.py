"""`zoom`, asked of a counter that misses small objects and never counts 0."""

import json

import numpy as np
import pytest

from tests.audit_helpers import AuditedLab, save_squares
from tests.counters import Observation
from vlmcount_lab import Case, ImageSource, InputError, Scene, remedies, run_study
from vlmcount_lab.remedies.aggregation import aggregate_counts, is_affirmative
from vlmcount_lab.study.report.runs import read_runs


def count_visible(case):
    pixels = case.stimulus().pixels
    return sum(area > pixels[..., 0].size / 500 for area in Observation(pixels, "", "low").reds)


class NearsightedLab(AuditedLab):
    def __init__(self):
        super().__init__(lambda case: max(count_visible(case), 1))

    def result(self, case, count_probabilities=False):
        result = super().result(case, count_probabilities)
        if "yes or no" in result.prompt:
            vars(result).update(count=None, answer="Yes." if count_visible(case) else "No.")
        return result


def make_case(boxes, is_portrait=False, prompt="How many cups are there?"):
    """Red boxes (left, top, width, height) on a 300 by 200 image."""
    pixels = np.full((200, 300, 3), 255, np.uint8)
    for left, top, width, height in boxes:
        pixels[top : top + height, left : left + width] = 255, 0, 0
    return Case(image=ImageSource(pixels.transpose(1, 0, 2) if is_portrait else pixels), prompt=prompt)


@pytest.mark.parametrize("is_portrait", [False, True])
@pytest.mark.parametrize(
    ("boxes", "expected", "answer_count"),
    [
        ([(10, 10, 6, 6), (40, 40, 6, 6), (70, 10, 6, 6), (250, 150, 6, 6)], 4, 9),
        ([(10, 10, 6, 6), (150, 150, 6, 6), (250, 10, 6, 6)], 3, 10),  # diagonal tiles are not neighbours
        ([(20, 60, 260, 80)], 1, 12),  # one object in all six tiles
        ([(20, 20, 30, 30), (120, 20, 30, 30), (220, 20, 30, 30)], 3, 10),  # the baseline is above the bound
        ([], 1, 7),
    ],
)
def test_zoom_finds_small_objects_and_counts_a_large_one_once(boxes, expected, answer_count, is_portrait):
    remedied = remedies.zoom(NearsightedLab(), make_case(boxes, is_portrait))
    assert (remedied.count, len(remedied.steps)) == (expected, answer_count)
    assert remedied.steps[1].prompt == "Are there any cups in this image? Answer yes or no."


def test_zoom_reads_no_mask_and_no_true_count():
    remedied = remedies.zoom(NearsightedLab(), Case(Scene(3, object_color="red")))
    assert remedied.steps[1].prompt == "Are there any red circles in this image? Answer yes or no."
    assert not any(step.case.has_mask or step.true_count for step in remedied.steps[1:])


def test_zoom_rejects_a_question_about_positions():
    with pytest.raises(InputError, match="add up over tiles"):
        remedies.zoom(NearsightedLab(), make_case([], prompt="How many cups are on the left?"))


@pytest.mark.parametrize(
    ("response", "expected"),
    [("Yes.", True), ("**yes**, two", True), ("<think>No? Hm.</think>\nAnswer: Yes", True), ("No, yesterday", False)],
)
def test_affirmative_responses(response, expected):
    assert is_affirmative(response) == expected


@pytest.mark.parametrize(("baseline", "first", "expected"), [(None, "No", None), (0, "No", 0), (None, "Yes", 1)])
def test_missing_counts(baseline, first, expected):
    assert aggregate_counts("tiles", [baseline, *[None] * 7], ["", first, *["No"] * 5, ""]) == expected


def test_report_recomputes_the_count_from_the_stored_responses(tmp_path):
    save_squares(tmp_path / "photos" / "1 cup" / "a.png", 1)
    run_study(NearsightedLab(), {"images": str(tmp_path / "photos"), "remedies": ["zoom"]}, tmp_path / "study")
    answers = tmp_path / "study" / "answers.jsonl"
    baseline, zoomed = map(json.loads, answers.read_text().splitlines())
    zoomed["step_responses"][-1]["answer"] = "Four"
    answers.write_text(f"{json.dumps(baseline)}\n{json.dumps(zoomed)}\n")
    (row,) = read_runs([tmp_path / "study"])[0].remedied
    assert (row["stored_count"], row["count"]) == (1, 4)


def test_study_of_all_remedies_resumes_with_those_that_it_began_with(tmp_path):
    design = {"counts": [2], "images_per_bucket": 1, "scene": {"size": 20}}
    run_study(NearsightedLab(), design | {"remedies": ["split", "vote", "lines"]}, tmp_path)
    lab = NearsightedLab()
    run_study(lab, design | {"remedies": "all"}, tmp_path)
    assert lab.calls == []
