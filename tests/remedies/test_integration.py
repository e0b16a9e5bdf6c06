"""Remedies in studies and their reports, on the page, and in the examples."""

import csv
import json
import runpy
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import vlmcount_lab
from tests import ROOT
from tests.helpers import force_response, make_answer, make_case
from tests.page_server import Server
from tests.remedies.test_remedies import count_up_to_four, make_red_case
from tests.study_helpers import ScriptedLab, fail_on_load, read_answer_rows, save_image
from vlmcount_lab import Case, InputError, Plan, Scene, Stopped, experiments, fitted, run_study
from vlmcount_lab.remedies import Remedied, averages
from vlmcount_lab.serving.policy import Policy
from vlmcount_lab.study.design.study import Study, Workload
from vlmcount_lab.study.report.row_cases import rebuild_case
from vlmcount_lab.study.report.runs import read_runs
from vlmcount_lab.study.running import runner
from vlmcount_lab.support.environment import DATA_DIRECTORY

EXAMPLES = ROOT / "examples"
DESIGN = {"scene": {"size": 10}, "counts": [4, 10], "images_per_bucket": 3}


def predict_half(asked):
    return asked.true_count // 2


def make_scaling_remedy(factor):
    def remedy(lab, asked):
        steps = lab.answer([asked, asked])
        return Remedied(steps[0].count * factor, steps)

    return remedy


def read_table(directory, name="remedies"):
    """Each value by its row's labels and its metric."""
    heading, *lines = csv.reader((directory / f"{name}.csv").read_text("utf-8-sig").splitlines())
    width = heading.index("metric") + 1
    return {tuple(line[:width]): float(line[width]) for line in lines if line[width]}


def test_custom_remedy_is_paired_with_baseline(tmp_path):
    report = run_study(ScriptedLab(predict_half), DESIGN, tmp_path, remedies={"Doubled": make_scaling_remedy(2)})
    found = read_table(tmp_path)
    assert [found["plain answer", metric] for metric in ("MRCE", "accuracy", "answers asked")] == [0.5, 0, 1]
    assert [found["remedy doubled", metric] for metric in ("MRCE", "Δ MRCE", "Δ accuracy", "answers asked")] == [
        0,
        -0.5,
        1,
        2,
    ]
    assert read_table(tmp_path, "by_plan")["baseline", "MRCE"] == 0.5
    assert "remedy doubled" in report.read_text() and "unfinished" not in report.read_text()
    assert pd.read_csv(tmp_path / "answers.csv")["remedy"].count() == 6


@pytest.mark.parametrize(("aggregation", "expected"), [("median", 4), ("first", 4), ("sum", 11), (None, 10)])
def test_report_reparses_remedy_steps(tmp_path, aggregation, expected):
    run_study(ScriptedLab(predict_half), DESIGN, tmp_path, remedies={"doubled": make_scaling_remedy(2)})
    rows = read_answer_rows(tmp_path)
    row = next(row for row in rows if "remedy" in row)
    assert [int(step["answer"].strip("{}.")) for step in row["step_responses"]] == row["step_counts"]

    responses = ["4 forks and 6 spoons, for a total of 10", "4", "[THINK]10[/THINK]7"]
    steps = [{"prompt": "How many forks?", "answer": response} for response in responses]
    row |= {"count": 10, "step_counts": [10, 4, 10], "step_responses": steps, "aggregation": aggregation}
    (tmp_path / "answers.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    (run,) = read_runs([tmp_path])
    rescored = next(each for each in run.remedied if each["id"] == row["id"])
    assert (rescored["count"], rescored["step_counts"]) == (expected, [4, 4, 7])
    assert ("now parse differently" in run.rescored) == (aggregation is None)


def test_remedies_resume_and_keep_baseline_rows(tmp_path):
    def stop(stage, done):
        if done > 0.4:
            raise Stopped

    own = {"doubled": make_scaling_remedy(2)}
    with pytest.raises(Stopped):
        run_study(ScriptedLab(predict_half), DESIGN, tmp_path / "parts", own, progress=stop)
    assert 4 < len(read_answer_rows(tmp_path / "parts")) < 12
    with pytest.raises(InputError, match="does not repeat"):
        run_study(ScriptedLab(predict_half), DESIGN, tmp_path / "parts", {"doubled": make_scaling_remedy(3)})
    with pytest.raises(InputError, match="no remedy called doubled"):
        runner.execute_study(read_runs([tmp_path / "parts"])[0].manifest.study, tmp_path / "parts", fail_on_load)

    for name, given in {"parts": own, "whole": own, "plain": None}.items():
        run_study(ScriptedLab(predict_half), DESIGN, tmp_path / name, given)
    assert read_answer_rows(tmp_path / "parts") == read_answer_rows(tmp_path / "whole")
    assert read_answer_rows(tmp_path / "plain") == [
        line for line in read_answer_rows(tmp_path / "whole") if "remedy" not in line
    ]


@pytest.mark.parametrize(
    ("names", "own", "message"),
    [
        (["splitt"], None, "no remedy called splitt.*split"),
        (["os.path:join"], None, "cannot name a remedy"),
        (None, {"split": make_scaling_remedy(2)}, "another name"),
        (None, {"mine": "module.function"}, "a function for each name"),
        (None, [make_scaling_remedy(2)], "a function for each name"),
    ],
)
def test_invalid_remedy_is_rejected_before_loading(names, own, message, tmp_path):
    with pytest.raises(InputError, match=message):
        runner.execute_study(
            Study.from_dict(DESIGN | {"remedies": names}), tmp_path / "out", fail_on_load, remedies=own
        )
    assert not (tmp_path / "out").exists()


def test_invalid_remedy_result_stops_run_and_keeps_rows(tmp_path):
    with pytest.raises(TypeError, match="mine must give a record"):
        run_study(ScriptedLab(), DESIGN, tmp_path, {"mine": lambda lab, asked: 4})
    assert read_answer_rows(tmp_path)


def test_user_images_are_separate_and_rejected_questions_listed(tmp_path):
    save_image(tmp_path / "a.png", 200)
    (tmp_path / "list.csv").write_text(
        "file,count,question\na.png,4,How many cups?\na.png,2,How many cups are on the left?"
    )
    blocks = [{"images": str(tmp_path / "list.csv")}, {"scene": {}, "counts": [2], "images_per_bucket": 1}]
    for _ in range(2):
        report = run_study(ScriptedLab(lambda _: 2), {"remedies": "lines", "block": blocks}, tmp_path / "out")
    found = read_table(tmp_path / "out")
    assert (found["your images", "plain answer", "MRCE"], found["scenes", "remedy lines", "MRCE"]) == (0.5, 0)
    assert "1 answer is left out: lines: Lines could change" in report.read_text()


@pytest.mark.thorough
def test_built_in_study_uses_fit_test_scenes(tmp_path):
    def say(asked):
        is_better = asked.plan.preset == "uniform_amplify" or asked.plan.head_factors or asked.detail == "medium"
        return asked.true_count * (1 if is_better else 2)

    study = Study.load("remedies")
    assert study.workload == Workload(200, 200 * (len(vlmcount_lab.PRESETS) + 8), 0, 1200)
    blocks = [block.to_dict() | {"test_scenes": 20} for block in study.blocks]
    blocks[0] |= {"remedies": ["mine"]}
    blocks[1] |= {"presets": ["baseline", "uniform_amplify", "uniform_suppress"]}

    lab = ScriptedLab(say, fitted=Plan(head_factors=[[2.0]]))
    run_study(lab, {"block": blocks}, tmp_path / "fitted", {"mine": make_scaling_remedy(3)})
    errors = {method: value for (method, metric), value in read_table(tmp_path / "fitted").items() if metric == "MRCE"}
    assert errors == {
        "plain answer": 1, "remedy mine": 5, "fitted": 0, "fitted + remedy mine": 2, "medium detail": 0,
        "best preset": 0, "recalibrated answer": 0,
    }  # fmt: skip
    assert read_table(tmp_path / "fitted")["fitted + remedy mine, against fitted", "Δ MRCE"] == 2
    (run,) = read_runs([tmp_path / "fitted"])
    scenes = [rebuild_case(run, row, False).scene for row in run.remedied if row["preset"] == "baseline"]
    assert scenes == fitted.generate_scenes("test", 20)

    few = {"block": [blocks[0] | {"test_scenes": 2}]}
    report = run_study(ScriptedLab(say), few, tmp_path / "unfitted", {"mine": make_scaling_remedy(3)})
    assert "4 answers are left out: No plan has been fitted" in report.read_text()


def test_public_limit_counts_remedy_answers():
    design = {"scene": {}, "counts": [3], "images_per_bucket": 20}
    Policy(public=True).check_study(Study.from_dict(design | {"remedies": "vote"}))
    with pytest.raises(InputError, match="taken as 13"):
        Policy(public=True).check_study(Study.from_dict(design | {"remedies": "split"}))


def test_averages_are_scoped_to_recorded_model():
    (run,) = read_runs([averages.RECORDED_DIRECTORY])
    assert run.manifest.study.blocks == Study.load(EXAMPLES.parent / "benchmarks" / "remedies.toml").blocks
    plain = [row for row in run.rows if (row["preset"], row["detail"]) == ("baseline", "low")]
    (shipped,) = (DATA_DIRECTORY / "fitted").glob("plan-low-*.json")  # an earlier run of the same scenes
    baseline = json.loads(shipped.read_text())["test"]["counts"]["baseline"]
    assert [row["count"] for row in plain] == baseline[: len(plain)]
    answers = pd.DataFrame(run.remedied).query("preset == 'baseline'")
    errors = (
        ((answers["count"].astype(float) - answers["true_count"]).abs() / answers["true_count"])
        .groupby(answers["remedy"])
        .mean()
    )

    asked = Case(detail="low")
    found = averages.describe_averages(run.manifest.model, asked)
    assert found.pop("zoom").verdict == "not measured"
    for name, (_, words) in found.items():
        assert f"was {errors[name]:.1%} with it" in words and f"{len(plain)} generated scenes" in words
    assert found["split"].verdict == "more often right and closer"
    assert found["lines"].verdict == "less often right and further off"
    on_photo = replace(asked, scene=None, image=np.zeros((8, 8, 3), np.uint8))
    verdict, details = averages.describe_averages(run.manifest.model, on_photo)["split"]
    assert verdict == "not measured" and "vlmcount audit" in details and "study" not in details
    assert "questions about COCO photos" in averages.describe_averages(run.manifest.model, on_photo)["zoom"].details
    for model, other in [
        (run.manifest.model | {"revision": "other"}, asked),
        (run.manifest.model, Case(detail="medium")),
    ]:
        assert "has not been measured for this model" in averages.describe_averages(model, other)["split"].details


def test_try_to_fix_compares_with_true_count():
    fixes = experiments.try_to_fix(ScriptedLab(count_up_to_four), make_red_case(12))
    assert fixes.blocks()[0].rows[:3] == [
        ["Baseline", "9", "12", "wrong", "", 1],
        ["Split the image", "12", "12", "right", "not measured", 13],
        ["Vote over augmentations", "9", "12", "no closer", "not measured", 4],
    ]
    assert "No mitigation gives the true count here." not in fixes.blocks()
    assert (
        "No mitigation gives the true count here."
        in experiments.try_to_fix(ScriptedLab(lambda _: 5), make_red_case(3)).blocks()
    )
    on_the_left = experiments.try_to_fix(
        ScriptedLab(count_up_to_four), make_red_case(3).with_prompt("How many are on the left?")
    )
    assert (list(on_the_left.attempts), list(on_the_left.refused)) == (["vote"], ["split", "lines", "zoom"])
    uncut = experiments.try_to_fix(ScriptedLab(lambda _: 5), make_red_case(1))
    assert "split" not in uncut.attempts and "Splitting needs several objects" in uncut.refused["split"]
    assert json.loads(json.dumps(fixes.to_dict()))["attempts"]["split"]["step_counts"] == [9] + [1] * 12


@pytest.mark.thorough
def test_page_offers_fix_for_miscount(checkpoint, tmp_path, request):
    server = Server(checkpoint("smolvlm")[0], tmp_path)
    request.addfinalizer(server.backend.storage.close)
    with force_response(server.backend.host._service.lab, "1"):
        page = server.open(Case(Scene(3), max_new_tokens=2)).finish().run()
        assert "Try to fix it" in page.text("verdict")
        text = page.do("try_to_fix").finish().text("panel")
        assert "Split the image 3 3 right not measured 4" in text and "The parts give 1 + 1 + 1 = 3." in text
        assert text.count("has not been measured for this model") == 4
        assert page.do("open_tile", "With lines", field="fix").finish().case.prompt.text.startswith("Scan")
        assert page.case.true_count == 3
        assert "Try to fix it" not in server.open(Case(Scene(1), max_new_tokens=2)).finish().run().text("verdict")


@pytest.fixture
def run_example(lab, tmp_path, monkeypatch):
    """On the tiny model, with its answers kept short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vlmcount_lab, "Lab", lambda: lab)
    monkeypatch.setattr(lab.engine.text, "get_max_new_tokens", lambda prompt: 1)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "remedy", "asked"), [("own_transform", "blurred", 1), ("own_procedure", "largest", 3)]
)
def test_remedy_examples_run(run_example, lab, name, remedy, asked):
    with force_response(lab, "6"):
        found = read_table(run_example(name)["report"].parent)
    assert (found[f"remedy {remedy}", "answers asked"], found[f"remedy {remedy}", "Δ MRCE"]) == (asked, 0)
    assert found[f"remedy {remedy}", "image tokens"] == asked * found["plain answer", "image tokens"]


def mock_responses(lab, *texts):
    return mock.patch.object(lab, "reply", side_effect=[make_answer(lab, text) for text in texts])


@pytest.mark.thorough
def test_measure_example_runs(run_example, lab):
    with mock_responses(lab, "3", "8"):
        example = run_example("own_measure")
    logprobs = lab.count_logprobs([Case(Scene(3)), Case(Scene(8))], range(100), after=make_answer(lab, "3"))
    assert example["patching"].measured == pytest.approx([example["expected_count"](each) for each in logprobs], 1e-4)
    assert example["patching"].recovered["image"][0] == pytest.approx(1, abs=0.01)


@pytest.mark.thorough
def test_custom_measure_is_patched_and_constant_one_rejected(lab):
    own, donor = make_case(), make_case(scene={"count": 9, "size": 50, "seed": 3})
    with mock_responses(lab, "4", "9"):
        patching = experiments.patch(
            lab, own, donor, layers=[1], parts=["image"], measure=lambda each: each[7] - each[2]
        )
    found = lab.patched_logprobs(own, donor, [("image", 1)], [2, 7], after=make_answer(lab, "4"))
    own_odds, donor_odds, patched = (np.diff(each).item() for each in (found.own, found.donor, found.patched))
    assert patching.recovered["image"] == pytest.approx([(patched - own_odds) / (donor_odds - own_odds)], abs=0.01)
    for measure, message in [(lambda each: 1, "barely differs"), (lambda each: np.nan, "finite")]:
        with mock_responses(lab, "4", "9"), pytest.raises(InputError, match=message):
            experiments.patch(lab, own, donor, layers=[1], measure=measure)
