"""Designs over any prompt, plan or scene: what they hold, and how they run and resume."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.study_helpers import ScriptedLab, read_answer_rows
from vlmcount_lab import InputError, Plan, Scene, Stopped
from vlmcount_lab.study.design import form, subjects
from vlmcount_lab.study.design.study import BUILT_IN, Study, Workload
from vlmcount_lab.study.running.runner import execute_study
from vlmcount_lab.study.running.store import StudyStore, compute_directory_name

SWEEP = """
counts = "2-3"
images_per_bucket = 2
prompts = ["How many {color} {Object}s? Answer as in {10} or {{n}}."]

[scene]
object_color = "red"
distractors = {count = [0, 2], shape = "star"}

[[plan]]
preset = "uniform_suppress"
beta = [0.25, 0.75]

[[plan]]
strategy = "amplify"
window = ["0-1", "2-3"]
alpha = 3

[[plan]]
edits = [{factor = [0, 0.5], layers = [1, 2], heads = ["0", "1"]}]
"""


def test_lists_expand_to_named_conditions():
    """The names are in the answers' ids, so they can never change."""
    first_image = next(Study.from_toml(SWEEP).iter_image_items())
    assert [item.plan_name for item in first_image] == [
        "baseline",
        "uniform_suppress (beta=0.25)",
        "uniform_suppress (beta=0.75)",
        "amplify in layers 0-1 (alpha=3)",
        "amplify in layers 2-3 (alpha=3)",
        "image ×0 in layers 1-2, head 0",
        "image ×0 in layers 1-2, head 1",
        "image ×0.5 in layers 1-2, head 0",
        "image ×0.5 in layers 1-2, head 1",
    ]
    assert first_image[0].id == (
        "scene/object_color=red, distractor_count=0, distractor_shape=star/2000x2/"
        "typed-36787b670d72e6da/baseline/default/default/64"
    )
    assert first_image[4].to_case().plan.strategies(6) == ("none", "none", "amplify", "amplify", "none", "none")
    assert first_image[0].to_case().prompt.text == "How many red circles? Answer as in {10} or {n}."


def test_seeds_are_per_count_and_shared_across_conditions():
    scenes = [items[0].to_case().scene for items in Study.from_toml(SWEEP).iter_image_items()]
    assert len({scene.seed for scene in scenes}) == len({(scene.seed, scene.count) for scene in scenes}) == 4
    assert scenes[1] == Scene(2, scenes[0].seed, object_color="red", distractors={"count": 2, "shape": "star"})


def test_distractors_get_first_discriminating_level():
    study = Study.from_toml("counts = 2\nscene.distractors = {count = [0, 3], shape = 'star'}")
    assert {item.to_case().prompt.level for items in study.iter_image_items() for item in items} == {"P3"}


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("[plan]\npreset = 'uniform_suppress'\nalpha = [1, 3]", "alpha in .plan. changes nothing"),
        ("[plan]\nwindow = '0-3'", "needs a strategy"),
        ("[plan]\nstrategy = 'focus'\nwindow = [1, 5]", "one run of layers"),
        ("prompts = 'How many {animal}s?'", "{animal}, which does not exist"),
        ("prompt_levels = 'P1'\nscene.distractors = {count = 2, color = 'red'}", "cannot tell the objects"),
        ("prompts = 'How many?'\nscene.distractors.count = 2", "No prompt could tell"),
        ("axes = 'shape'\nscene.shape = 'star'", "both axes and"),
        ("images = 'a.csv'\ncounts = [2]", "cannot go with images"),
        ("images = 'a.csv'\nprompt_levels = 'P3'", "describes a scene"),
        ("scene.overlap = []", "overlap: give from 1 to"),
        ("counts = [100]", "from 0 to 99"),
        (f"[scene]\nsize = {list(range(4, 80))}\nseed = {list(range(99))}", "too many combinations"),
        ('images = "C:\\photos\\cases.csv"', "single quotes"),
    ],
)
def test_invalid_design_error_names_cause(source, named):
    with pytest.raises(InputError, match=named):
        Study.from_toml(source)


def sample_subsets(*values):
    return st.lists(st.sampled_from(values), min_size=1, unique=True)


BLOCKS = st.fixed_dictionaries(
    {"axes": sample_subsets("shape", "object_color"), "values": st.just("all"), "images_per_bucket": st.integers(1, 2)},
    optional={
        "counts": sample_subsets(1, 3),
        "seed": st.integers(0, 1),
        "prompts": sample_subsets("How many?", "Count."),
        "prompt_levels": sample_subsets("P1", "P2"),
        "presets": sample_subsets("baseline", "uniform_focus"),
        "scene": st.fixed_dictionaries({"size": sample_subsets(10, 20)}),
        "maps": st.booleans(),
        "detail": st.just("low"),
    },
)


@pytest.mark.thorough
@given(st.lists(BLOCKS, min_size=1, max_size=3))
def test_workload_equals_item_count_and_toml_round_trips(blocks):
    study = Study.from_dict({"block": blocks})
    images = list(study.iter_image_items())
    items = [item for image in images for item in image]
    assert len({item.id for item in items}) == len(items)
    assert study.workload == Workload(len(images), len(items), sum(item.maps for item in items))
    assert Study.from_toml(study.to_toml()) == study


@pytest.mark.parametrize("study", [*map(Study.load, BUILT_IN), Study.from_toml(SWEEP)])
def test_design_round_trips_through_toml_and_json(study):
    assert Study.from_toml(study.to_toml()) == study == Study.from_dict(json.loads(json.dumps(study.to_dict())))


def test_released_design_keeps_meaning_and_directory():
    from tests.project.test_released_formats import RELEASED, read_stored

    manifest = read_stored("unfinished_study/study.json")
    study = StudyStore(RELEASED / "unfinished_study").apply_stored_design(Study.load(RELEASED / "study.toml"))
    assert study == Study.from_dict(manifest["study"]) == Study.from_dict(study.to_dict())
    assert (
        compute_directory_name(Study.load(RELEASED / "study.toml"), manifest["model"])
        == "SmolVLM-256M-Instruct-f1cb65a7"
    )


def test_large_study_expands_lazily(tmp_path, monkeypatch):
    built = []
    scene = subjects.Appearance.create_scene
    monkeypatch.setattr(subjects.Appearance, "create_scene", lambda *args: built.append(args) or scene(*args))
    progress = []

    def stop_at_the_first(done, total):
        progress.append((done, total))
        if done:
            raise Stopped

    study = Study.from_toml("images_per_bucket = 1000\npresets = 'all'")
    with pytest.raises(Stopped):
        execute_study(study, tmp_path, ScriptedLab(), on_answers=stop_at_the_first)
    assert progress[-1] == (len(built), 167 * 19 * 5000) and len(built) < 200


@pytest.mark.parametrize(("device", "images_per_call"), [("cpu", 4), ("cuda:0", 32)])
def test_resume_sends_same_batches(tmp_path, device, images_per_call):
    study = Study.from_toml("counts = '1-4'\nimages_per_bucket = 9\n[scene]")
    unbroken = ScriptedLab(device=device)
    execute_study(study, tmp_path, unbroken)
    assert len(unbroken.calls[0]) == images_per_call

    whole = read_answer_rows(tmp_path)
    retained = (tmp_path / "answers.jsonl").read_text().splitlines(keepends=True)[: images_per_call + 1]
    (tmp_path / "answers.jsonl").write_text("".join(retained))
    resumed = ScriptedLab(device=device)
    execute_study(StudyStore(tmp_path).read_study(), tmp_path, resumed)
    assert resumed.calls == unbroken.calls[1:] and read_answer_rows(tmp_path) == whole


def test_oversized_scenes_are_skipped_and_listed(tmp_path):
    study = Study.from_toml("counts = [2, 40]\nimages_per_bucket = 1\nscene.size = [10, 70]")
    for _ in range(2):
        directory = execute_study(study, tmp_path, ScriptedLab())
    ((answer_id, reason),) = directory.read_skipped().items()
    assert "size=70" in answer_id and "40 objects of size 70 do not fit" in reason
    assert (directory.read_status().done, directory.read_status().planned, directory.read_status().finished) == (
        3,
        3,
        True,
    )


def test_resume_detects_changed_fitted_factors(tmp_path):
    study = Study.from_toml("counts = 2\nimages_per_bucket = 1\npresets = ['all', 'fitted']\n[scene]")
    with pytest.raises(InputError, match="vlmcount fit plan"):
        execute_study(study, tmp_path, ScriptedLab())
    lab = ScriptedLab(fitted=Plan(head_factors=[[0.5]]))
    execute_study(study, tmp_path, lab)
    assert len(lab.calls[0]) == 20 and lab.calls[0][-1].plan.head_factors == ((0.5,),)
    execute_study(study, tmp_path, lab)
    with pytest.raises(InputError, match="factors differ"):
        execute_study(study, tmp_path, ScriptedLab(fitted=Plan(head_factors=[[0.6]])))


def test_empty_directory_has_status_and_is_reusable(tmp_path):
    def stop(done, total):
        raise Stopped

    directory = StudyStore(tmp_path / "run")
    with pytest.raises(Stopped):
        execute_study(Study.load("quick"), directory.path, ScriptedLab(), on_answers=stop)
    assert str(directory.read_status()) == "The quick study on scripted: 0 of 190 answers"
    execute_study(form.build_simple_study("beta", "0.1, 0.2", counts="3", layouts=1), directory.path, ScriptedLab())
    assert str(directory.read_status()) == "Scenes · 3 plans, by beta on scripted: 3 answers"
    directory.remove()
    assert not directory.path.exists() and "contains no study" in directory.read_status().problem


@pytest.mark.parametrize("vary", form.CHOICES)
def test_each_form_choice_varies_study(vary):
    study = form.build_simple_study(vary, form.CHOICES[vary].values, counts="3", layouts=1)
    cases = list(study.iter_cases())
    assert len(set(cases)) == study.workload.answers > 1
    assert not any(case.scene.warnings for case in cases)


def test_rows_have_expected_count_and_true_count_probability(tmp_path):
    study = Study.from_toml("counts = 8\nimages_per_bucket = 1\n[scene]")
    (row,) = execute_study(study, tmp_path, ScriptedLab(lambda case: 4)).read_rows()
    assert (row["expected_count"], row["true_count_probability"]) == (0.75 * 4 + 0.25 * 8, 0.25)


@pytest.mark.thorough
def test_sweep_equals_its_cases(lab, tmp_path):
    study = Study.from_toml("max_new_tokens = 2\n" + SWEEP.replace('"2-3"', "2").replace("bucket = 2", "bucket = 1"))
    rows = {row["id"]: row for row in execute_study(study, tmp_path, lab).read_rows()}
    assert len(rows) == 18
    for item in next(study.iter_image_items()):
        assert rows[item.id]["answer"] == lab.answer([item.to_case()])[0].answer
    with pytest.raises(InputError, match="layers are 0 to"):
        execute_study(Study.from_toml("plan.edits = [{factor = 0, layers = 99}]"), tmp_path / "deep", lab)
