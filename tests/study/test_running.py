"""Study designs, runs that survive anything, and their tables."""

import csv
import json
import signal
import socket
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tests.conftest import SMALL
from tests.helpers import record_calls
from vlmcount_lab import InputError, Scene
from vlmcount_lab.cli import main
from vlmcount_lab.study.design.layouts import get_bucket_name
from vlmcount_lab.study.design.study import Study, Workload
from vlmcount_lab.study.report import report_tables, tables
from vlmcount_lab.study.report.runs import read_runs
from vlmcount_lab.study.running.runner import execute_study
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY, StudyStore

SMALL_STUDY = """
axes = ["background_color"]
values = ["red", "blue"]
images_per_bucket = 1
max_new_tokens = 3
[[block]]
presets = ["baseline", "uniform_suppress"]
[[block]]
prompt_levels = ["P1"]
maps = true
"""
STUDY = Study.from_toml(SMALL_STUDY)


def read_answers(directory):
    """Every line of every file, so that a duplicate shows."""
    lines = [line for path in directory.glob("answers*.jsonl") for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda row: row["id"])


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return execute_study(STUDY, tmp_path_factory.mktemp("whole"), tiny()).path


@pytest.mark.thorough
def test_paper_design():
    images = list(Study.load("paper").iter_image_items())
    items = [item for image in images for item in image]
    cases = {item.id: item.to_case() for item in items}
    assert len(cases) == len(items)
    assert len({cases[image[0].id].scene for image in images}) == len(images)
    assert Counter(case.prompt.level == "P0" for case in cases.values()) == {False: 8350, True: 12 * 50 * 19}
    assert sum(item.maps for item in items) == (10 + 12) * 50 * 5
    layouts = {(case.scene.seed, case.scene.count) for case in cases.values()}
    assert list(Counter(get_bucket_name(count) for _, count in layouts).values()) == [10] * 5
    assert not any(cases[image[0].id].stimulus().warnings for image in images[:39])


@pytest.mark.thorough
def test_workload_equals_executed_items():
    study = Study.from_toml(
        SMALL_STUDY + "[[block]]\nimages_per_bucket = 3\nseed = 2\n[[block]]\nimages_per_bucket = 2"
    )
    items = [item for image in study.iter_image_items() for item in image]
    assert study.workload == Workload(len(list(study.iter_image_items())), len(items), sum(item.maps for item in items))


def test_design_file_variants_parse_equally(tmp_path):
    messy = SMALL_STUDY.replace("background_color", "Background Colour").replace("P1", "p1").replace("axes", "Axes")
    (tmp_path / "s.toml").write_bytes(messy.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Study.load(tmp_path / "s.toml") == STUDY == Study.from_dict(STUDY.to_dict())


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("image_per_bucket = 2", "Did you mean 'images_per_bucket'"),
        ("[[block]]\npreset = 'all'", "in block 1. Did you mean 'presets'"),
        ("prompt_levels = ['P5']", "shape ladder has no level P5"),
        ("axes = []", "empty"),
        ("values = ['star']", "nothing on the axis object_color"),
        ("images_per_bucket = nan", "whole number"),
        ("# nothing\n", "is empty"),
        ("axes = [", "not valid TOML"),
    ],
)
def test_invalid_design_error_names_cause(source, named):
    with pytest.raises(InputError, match=named):
        Study.from_toml(source)


@pytest.mark.thorough
def test_rows_equal_api_and_images_are_encoded_once(lab, whole, tmp_path):
    with record_calls(lab) as calls:
        execute_study(STUDY, tmp_path, lab)
    assert calls["images"] == 10
    rows = {row["id"]: row for row in read_answers(whole)}
    assert len(rows) == 60 and sum("maps" in row for row in rows.values()) == 10
    for item in next(STUDY.iter_image_items()):
        result = lab.probe(item.to_case(), False)
        assert (rows[item.id]["answer"], rows[item.id]["true_count"]) == (result.answer, result.true_count)
        if item.maps:
            assert rows[item.id]["maps"]["lpv"]["auc"] == pytest.approx(result.maps["lpv"].auc, abs=1e-5)


@pytest.mark.parametrize("lost", [1, 2, 40, 1500])
@pytest.mark.thorough
def test_truncated_file_resumes_to_same_answers(lab, whole, tmp_path, lost):
    (tmp_path / "study.json").write_bytes((whole / "study.json").read_bytes())
    (tmp_path / "answers.jsonl").write_bytes((whole / "answers.jsonl").read_bytes()[:-lost])
    execute_study(STUDY, tmp_path, lab)
    assert read_answers(tmp_path) == read_answers(whole)


@pytest.mark.parametrize("line_end", [b"\r", b"\r\n"])
@pytest.mark.thorough
def test_crlf_answers_are_retained(whole, tmp_path, line_end):
    saved = b"\xef\xbb\xbf" + (whole / "answers.jsonl").read_bytes().replace(b"\n", line_end)
    (tmp_path / "answers.jsonl").write_bytes(saved + b'{"id":"to')
    StudyStore(tmp_path).repair()
    assert (tmp_path / "answers.jsonl").read_bytes() == saved
    assert sorted(StudyStore(tmp_path).read_rows(), key=lambda row: row["id"]) == read_answers(whole)


@pytest.mark.parametrize(("encoding", "line_end", "named"), [("utf-16", "\n", "UTF-16"), ("utf-8", " ", "corrupt")])
@pytest.mark.thorough
def test_unreadable_answers_are_not_truncated(whole, tmp_path, encoding, line_end, named):
    saved = (whole / "answers.jsonl").read_text().replace("\n", line_end).encode(encoding)
    (tmp_path / "answers.jsonl").write_bytes(saved)
    with pytest.raises(InputError, match=named):
        StudyStore(tmp_path).repair()
    assert (tmp_path / "answers.jsonl").read_bytes() == saved


@pytest.mark.thorough
def test_foreign_or_locked_directory_is_rejected(tiny, whole):
    before = read_answers(whole)
    with pytest.raises(InputError, match="another study"):
        execute_study(Study.from_toml("seed = 1\n" + SMALL_STUDY), whole, tiny())
    with pytest.raises(InputError, match="was run with"):
        execute_study(STUDY, whole, tiny("qwen3_vl"))
    for process in (0, 1):
        with StudyStore(whole).lock(process), pytest.raises(InputError, match="in use"):
            execute_study(STUDY, whole, tiny())
    assert read_answers(whole) == before


def interrupt(command, directory, how):
    """Run until it has added an answer, then send the signal."""

    def size():
        return sum(path.stat().st_size for path in directory.glob("answers*.jsonl"))

    def restore_sigint():  # a shell's background job ignores it, and so would the job's children
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    before = size()
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint)
    while size() == before and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1]
    return process.returncode


@pytest.mark.real
def test_run_survives_sigint_and_sigkill(tmp_path):
    design = f"""
        model = "{SMALL}"
        counts = "1-3"  # each image's ten answers are one batch
        images_per_bucket = 1
        prompt_levels = ["P1", "P3"]
        max_new_tokens = 6
        count_probabilities = false
        scene.shape = "star"
        plan = {{preset = "uniform_suppress", beta = [0.6, 0.7, 0.8, 0.9]}}
    """
    (tmp_path / "s.toml").write_text(design)
    flags = ["study", str(tmp_path / "s.toml"), "--device", "cpu", "--out"]
    command = [sys.executable, "-m", "vlmcount_lab", *flags, str(tmp_path / "broken")]
    assert interrupt(command, tmp_path / "broken", signal.SIGINT) == 130
    assert interrupt(command, tmp_path / "broken", signal.SIGKILL) == -9
    assert 0 < len(read_answers(tmp_path / "broken")) < 30
    assert [main([*flags, str(tmp_path / name)]) for name in ("broken", "whole")] == [0, 0]
    assert read_answers(tmp_path / "broken") == read_answers(tmp_path / "whole")


@pytest.mark.thorough
def test_two_processes_resume_single_process_run(lab, whole, tmp_path):
    (tmp_path / "s.toml").write_text(SMALL_STUDY)
    (tmp_path / "study.json").write_bytes((whole / "study.json").read_bytes())
    (tmp_path / "answers.jsonl").write_bytes((whole / "answers.jsonl").read_bytes()[:3000])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    study = ["study", tmp_path / "s.toml", "--model", lab.model["id"], "--device", "cpu", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "vlmcount_lab", *study], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "answers-1.jsonl").stat().st_size and read_answers(tmp_path) == read_answers(whole)


def test_export_is_imagefolder(tmp_path):
    (tmp_path / "s.toml").write_text(SMALL_STUDY)
    assert main(["export", str(tmp_path / "s.toml"), "--out", str(tmp_path)]) == 0
    rows = [json.loads(line) for line in (tmp_path / "metadata.jsonl").read_text().splitlines()]
    row = rows[-1]
    drawn = Scene(row["count"], row["seed"], object_color="white", background_color="blue").draw()
    assert len(rows) == 10 and "white circles in this image with blue background" in row["prompts"][2]
    assert np.array_equal(Image.open(tmp_path / row["file_name"]), drawn.pixels)
    assert np.array_equal(Image.open(tmp_path / row["mask_file_name"]), (drawn.labels > 0) * 255)


def test_recorded_study_is_complete():
    directory = StudyStore(RECORDED_DIRECTORY)
    assert directory.read_study() == directory.apply_stored_design(Study.load("recorded"))
    assert {row["id"] for row in directory.read_rows()} == {
        item.id for items in directory.read_study().iter_image_items() for item in items
    }


@pytest.mark.thorough
def test_tables_equal_pandas_reference():
    import pandas as pd

    rows = list(StudyStore(RECORDED_DIRECTORY).read_rows())
    frame = pd.DataFrame(rows).assign(error=lambda f: (f["count"] - f.true_count).abs() / f.true_count)
    frame["right"] = frame["count"] == frame.true_count
    frame["bucket"] = pd.cut(
        frame.true_count, [0, 9, 19, 29, 39, 50], labels=["1-9", "10-19", "20-29", "30-39", "40-50"]
    )
    ladder, plans = frame.query("detail == 'low' and prompt_level != 'P0'"), frame.query("prompt_level == 'P0'")
    mapped = frame.dropna(subset=["maps", "count"]).assign(iou=lambda f: [m["lpv"]["iou50_object"] for m in f.maps])
    by_level = ladder.pivot_table("error", ["axis", "value", "layout"], "prompt_level")
    by_plan = plans.query("value != 'bubbles'").pivot_table("error", ["value", "layout"], "preset")

    def cells(name, metric):
        found = tables.TABLES[name].compute(rows).cells
        return {key[:-1] if len(key) > 2 else key[0]: e.value for key, e in found.items() if key[-1] == metric}

    def means(data, by, column):
        return pytest.approx(data.groupby(by, observed=True)[column].mean().to_dict())

    assert cells("table2", "accuracy") == means(ladder, ["axis", "prompt_level"], "right")
    assert cells("table4", "MRCE") == means(ladder, ["axis", "bucket"], "error")
    for name, level in {"table12": "P1", "table3": "P2", "table13": "P3", "table14": "P4", "table15": "P5"}.items():
        assert cells(name, "MRCE") == means(ladder[ladder.prompt_level == level], ["axis", "value"], "error")
    assert cells("table2", "Δ MRCE")["shape", "P3"] == pytest.approx((by_level.P3 - by_level.P1)["shape"].mean())
    assert cells("table5", "MRCE")["baseline"] == pytest.approx(plans.query("preset == 'baseline'").error.mean())
    expected = (by_plan.uniform_balance - by_plan.baseline).mean()
    assert cells("table6-8", "Δ MRCE")["uniform_balance", "all"] == pytest.approx(expected)
    assert cells("figure2", "LPV (for the count): object IoU@50") == means(mapped, ["axis", "prompt_level"], "iou")
    crowded = mapped.query("true_count > 30 and axis == 'object_texture' and prompt_level == 'P2'").iou.mean()
    assert cells("figure3", "LPV (for the count): object IoU@50")["object_texture", "over 30", "P2"] == pytest.approx(
        crowded
    )


@pytest.mark.thorough
def test_report_has_model_and_paper_columns_and_escapes_text(whole, tmp_path):
    manifest = json.loads((whole / "study.json").read_text())
    manifest["model"]["id"] = "=<img src=x onerror=alert(1)>"
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    (tmp_path / "answers.jsonl").write_text(
        "".join(json.dumps(r | {"answer": "@SUM(1)"}) + "\n" for r in read_answers(whole))
    )
    assert main(["report", str(tmp_path), "recorded", "--no-figures"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "<script src" not in page and "not a reproduction" in page
    with (tmp_path / "table12.csv").open(encoding="utf-8-sig") as file:
        bubbles = next(row for row in csv.DictReader(file) if row["value"] == "bubbles")
    assert (bubbles["paper: Qwen2.5-VL-32B"], bubbles["SmolVLM-500M-Instruct n"]) == ("1.209", "10")
    assert "'=<img src=x onerror=alert(1)> value" in bubbles and ",'@SUM(1)" in (tmp_path / "answers.csv").read_text(
        "utf-8"
    )


@pytest.mark.thorough
def test_each_published_value_has_row():
    runs = read_runs([RECORDED_DIRECTORY])
    for name in tables.TABLES:
        sheet = report_tables.ReportTable.from_runs(name, runs)
        unmatched = {key[0] for key in sheet.keys if key not in sheet.measured[runs[0].label].cells}
        assert unmatched == ({"early visual only (Table 5's own plan)"} if name == "table5" else set())
