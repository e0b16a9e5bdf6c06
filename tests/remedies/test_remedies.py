"""The remedies, asked of counters with known faults that see only the pixels."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.counters import Observation
from tests.study_helpers import ScriptedLab
from vlmcount_lab import Case, ImageSource, InputError, Plan, Prompt, Scene, fitted, remedies
from vlmcount_lab.remedies import blobs, parts


def count_red(case):
    return len(Observation(case.stimulus().pixels, "", "low").reds)


def count_up_to_four(case):
    """Right up to four objects. It never says 0, and stops at 9."""
    return max(count_red(case), 1) if count_red(case) <= 4 else min(count_red(case) - 1, 9)


def make_red_case(count, **appearance):
    return Case(Scene(count, size=14, object_color="red", **appearance))


def make_photo(columns=4, rows=3):
    """Red squares on a blotchy ground, and their labels."""
    blotches = np.random.RandomState(0).randint(0, 140, (5, 6, 3), np.uint8)
    pixels = np.array(Image.fromarray(blotches).resize((240, 180), Image.Resampling.BICUBIC)).clip(0, 140)
    labels = np.zeros(pixels.shape[:2], np.uint8)
    for number in range(columns * rows):
        top, left = 20 + 58 * (number // columns), 15 + 50 * (number % columns)  # some lie on the middle lines
        pixels[top : top + 20, left : left + 20] = 255, 0, 0
        labels[top : top + 20, left : left + 20] = number + 1
    return pixels, labels


def assert_no_object_is_cut(found, labels):
    for label in range(1, labels.max() + 1):
        assert len(np.unique(found.regions[labels == label])) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("scene", fitted.generate_scenes("train", 12), ids=lambda scene: str(scene.seed))
def test_seams_avoid_objects_and_leave_no_empty_part(scene):
    drawn = scene.draw()
    found = blobs.find_blobs(drawn.pixels)
    cut = parts.partition_by_blobs(found, min(found.count, 12))
    assert found.count == scene.count and cut.is_visible[drawn.labels > 0].mean() > 0.99
    assert_no_object_is_cut(cut, drawn.labels)
    held = [
        len(np.unique(drawn.labels[(cut.regions == part) & (drawn.labels > 0)])) for part in range(1, cut.count + 1)
    ]
    assert sum(held) == scene.count and min(held) >= 1 and max(held) - min(held) <= 1


def test_photo_seams_avoid_objects_without_blobs():
    pixels, labels = make_photo()
    assert blobs.find_blobs(pixels) is None
    assert blobs.find_blobs(np.array(Image.fromarray(pixels).convert("L").convert("RGB"))) is None
    assert labels[:, 120].any() and labels[90].any()
    assert_no_object_is_cut(parts.partition_by_seams(pixels), labels)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case",
    [make_red_case(1), make_red_case(7), make_red_case(41, background_texture="dots")],
    ids=["1", "7", "41 on dots"],
)
def test_split_corrects_small_count_only_model(case):
    remedied = remedies.split(ScriptedLab(count_up_to_four), case)
    assert remedied.count == case.true_count and len(remedied.steps) <= 13
    assert remedied.steps[0].count == count_up_to_four(case)
    for step in remedied.steps[1:]:
        assert step.true_count is None and not step.case.has_mask and step.prompt == remedied.steps[0].prompt
        assert (step.case.stimulus().pixels[:100] == step.case.stimulus().pixels[0, 0]).mean() > 0.95  # no texture


@pytest.mark.parametrize("seed", range(4))
def test_split_declines_on_blob_like_background(seed):
    remedied = remedies.split(ScriptedLab(lambda case: 18), make_red_case(20, seed=seed, background_texture="bubbles"))
    assert (remedied.count, len(remedied.steps)) == (18, 1) and "background's texture" in remedied.note


def test_split_quarters_photo_only_for_large_count():
    many, few = (Case(image=make_photo(*grid)[0], prompt="How many berries are there?") for grid in [(4, 3), (3, 2)])
    remedied = remedies.split(ScriptedLab(lambda case: min(count_red(case), 9)), many)
    assert (remedied.count, len(remedied.steps)) == (12, 5) and "= 12" in remedied.note
    assert [step.count for step in remedies.split(ScriptedLab(count_up_to_four), few).steps] == [5]


@pytest.mark.parametrize("of_a_part", [None, 0, 30])
def test_split_keeps_baseline_over_implausible_sum(of_a_part):
    case = Case(image=make_photo()[0], prompt="How many berries are there?")
    remedied = remedies.split(ScriptedLab(lambda requested: 10 if requested.image == case.image else of_a_part), case)
    assert remedied.count == 10 and "baseline prediction is used" in remedied.note


@pytest.mark.thorough
def test_distractors_do_not_become_parts():
    case = replace(make_red_case(2, distractors={"count": 8, "color": "blue"}), prompt=Prompt("P2"))
    assert remedies.split(ScriptedLab(count_up_to_four), case).count <= 3  # one part for each blob would give 10


@pytest.mark.parametrize("remedy", [remedies.split, remedies.lines])
@pytest.mark.parametrize(
    "question",
    [
        "How many circles are on the left?",
        "How many different colors are there?",
        "How many pairs of circles touch?",
        "How many stripes are there?",
        "Wie viele Kreise?",
    ],
)
def test_non_additive_question_is_rejected_without_model(remedy, question):
    lab = ScriptedLab()
    with pytest.raises(InputError, match="How many cups"):
        remedy(lab, Case(Scene(5), prompt=question))
    assert not lab.calls


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (40, 40)])
def test_tiny_or_blank_image_keeps_baseline(shape):
    case = Case(image=np.zeros((*shape, 3), np.uint8))
    assert [each.run(ScriptedLab(lambda _: 0), case).count for each in remedies.BUILT_IN.values()] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([9, 16, 10, 14], 12), ([3, 2, 3, 2], 3), ([2, 3, 3, 2], 2), ([None, 5, 50, 6], 6), ([None] * 4, None)],
)
def test_vote_is_median_of_four_augmentations(counts, expected):
    said = iter(counts)
    remedied = remedies.vote(ScriptedLab(lambda _: next(said)), make_red_case(3))
    assert remedied.count == expected
    assert len({step.case.stimulus().digest for step in remedied.steps}) == 4


def test_lines_changes_only_three_bands():
    case = make_red_case(3)
    (step,) = remedies.lines(ScriptedLab(count_red), case).steps
    changed = (step.case.stimulus().pixels != case.stimulus().pixels).any(axis=(1, 2))
    assert np.flatnonzero(changed).tolist() == [127, 128, 255, 256, 383, 384]
    assert step.prompt.startswith("Scan the image row by row") and step.prompt.endswith("Answer with a number.")


def test_image_functions_become_remedies():
    case = Case(image=make_photo()[0])
    lab = ScriptedLab(count_red)
    (step,) = remedies.from_image(ImageOps.mirror)(lab, case).steps
    assert np.array_equal(step.case.stimulus().pixels, make_photo()[0][:, ::-1])

    def split_in_half(image):
        return [image.crop((0, 0, 240, 60)), image.crop((0, 60, 240, 180))]

    assert remedies.from_images(split_in_half)(lab, case).count == 12
    assert remedies.from_images(split_in_half, max)(lab, case).count == 8
    with pytest.raises(TypeError, match="PIL images"):
        remedies.from_image(lambda image: None)(lab, case)
    with pytest.raises(InputError, match="needs a mask"):
        remedies.from_image(ImageOps.mirror)(lab, replace(make_red_case(2), plan=Plan("late_amplify_visual_mask")))


@pytest.mark.thorough
def test_plan_mask_is_cropped_with_image(lab):
    case = replace(make_red_case(2), plan=Plan("late_amplify_visual_mask"), max_new_tokens=1)
    remedied = remedies.split(lab, case)
    assert len(remedied.steps) == 3
    for step in remedied.steps[1:]:
        shown = step.case.stimulus()
        assert step.case.plan == case.plan and ((shown.labels > 0) == (shown.pixels[..., 1] < 140)).mean() > 0.999


def test_remedies_ignore_mask_and_true_count():
    pixels, labels = make_photo()
    bare, reported = (Case(image=ImageSource(pixels, *more)) for more in [(), (labels, 3)])
    for each in remedies.BUILT_IN.values():
        assert (
            each.run(ScriptedLab(count_up_to_four), bare).to_dict()
            == each.run(ScriptedLab(count_up_to_four), reported).to_dict()
        )


@pytest.mark.parametrize("seed", range(3))
def test_part_labels_avoid_objects(seed):
    drawn = make_red_case(21, seed=seed).stimulus()
    cut = parts.partition_by_blobs(blobs.find_blobs(drawn.pixels), 12)
    positions = [(round(down * 512), round(across * 512)) for across, down in cut.find_label_positions()]
    assert [cut.regions[position] for position in positions] == list(range(1, 13))
    assert not any(drawn.labels[position] for position in positions)
