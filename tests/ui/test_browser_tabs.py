"""The Compare, Study, Learn and Model tabs in Chromium, on tiny random models."""

import re
import shutil
import zipfile
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.audit_helpers import save_photos
from tests.browser import TIMEOUT, download_result
from tests.study.test_running import SMALL_STUDY
from vlmcount_lab import Case
from vlmcount_lab.lessons.content import LESSONS, build_lesson
from vlmcount_lab.study.report import report_tables
from vlmcount_lab.study.report.report import write_report
from vlmcount_lab.study.report.runs import read_runs
from vlmcount_lab.study.running.store import RECORDED_DIRECTORY

pytestmark = pytest.mark.browser


def test_compare_streams_rows_and_opens_one(page, lab):
    page.choose("preset", "uniform_suppress")
    page.tab("Compare")
    page.expect_text("#held", "uniform suppress")
    page.choose("vary", "seed")
    page["#compare-run"].click()
    expect(page["#compare-table button"]).to_have_count(10)
    page.expect_text("#compare-summary", "plan minus baseline")
    assert page["#compare-table .heat"].count() == 19
    page.wait("#compare-chart .js-plotly-plot")
    expected = lab.probe(
        Case.from_dict({"scene": {"seed": 3}, "plan": {"preset": "uniform_suppress"}, "max_new_tokens": 3})
    )
    row = page["#compare-table tr >> nth=4"]
    assert row.locator("[data-score=auc]").inner_text() == f"{expected.maps['lpv'].auc:.2f}"
    page.run(row.locator("td >> nth=1").click)
    expected_case = replace(expected.case, maps=replace(expected.case.maps, extra=["encoder_gradcam"]))
    assert page.page.evaluate("scrollY") == 0 and download_result(page).case == expected_case


def test_study_tab_runs_stops_resumes_and_downloads(page, tmp_path):
    page.tab("Study")
    page.press("Write its design")
    page.type("design", SMALL_STUDY.replace("bucket = 1", "bucket = 4"))
    page.choose("sheet", "table2")
    page.expect_text("#workload", "240 answers")
    page.expect_text("#study-caption", "A recorded run of HuggingFaceTB/SmolVLM-500M-Instruct")
    page.expect_text("#study-table", "paper: Kimi-VL-A3B")

    page["#study-run"].click()
    page.expect_text("#study-status", "min left")
    page["#study-stop"].click()
    page.expect_text("#study-caption", "unfinished")
    page.press("Resume")
    page.expect_text("#study-caption", ": 240 answers")

    saved = page.download("Download CSV and answers").rename(tmp_path / "study.zip")
    with zipfile.ZipFile(saved) as archive:
        archive.extractall(tmp_path)
    (directory,) = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert len((directory / "answers.jsonl").read_text().splitlines()) == 240 and (tmp_path / "table2.csv").exists()
    page.upload("study-upload", saved)
    page.expect_text("#studies", "uploaded")
    page.tab("Lab")
    page.drop(directory / "study.json", directory / "answers.jsonl")
    expect(page["#studies .study:has-text('uploaded')"]).to_have_count(2)
    page.expect_text("#study-caption", ": 240 answers")


def test_recorded_worst_case_opens_in_lab(page):
    page.tab("Study")
    true_count = page["#worst button b"].first.inner_text().split()[-1]
    page.run(page["#worst button"].first.click)
    assert page["#verdict .true"].inner_text() == true_count


def test_report_renders_charts_offline(browser, tmp_path):
    page = browser.new_page()
    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.goto(write_report([RECORDED_DIRECTORY], tmp_path, figures=False).as_uri(), timeout=TIMEOUT)
    expect(page.locator(".js-plotly-plot:has(.point)")).to_have_count(
        len(report_tables.list_table_titles(read_runs([RECORDED_DIRECTORY])))
    )
    page.close()


def test_lessons_hide_answer_and_retain_graded_predictions(page):
    page.tab("Learn")
    for name in LESSONS:
        lesson = build_lesson(name)
        page.expect_text("#guess", lesson.question)
        assert page["#lesson-finding"].count() == 0
        wrong = [choice for choice in lesson.choices if not lesson.is_accepted(choice)]
        page["#guess"].get_by_text((wrong or lesson.near_ties)[0], exact=True).click()
        page["#reveal"].click()
        page.expect_text("#lesson-finding", "Not this time" if wrong else "A near tie")
        assert page["#lesson-finding canvas"].count() == {"head": 1, "heads": 1, "suppress": 2}.get(name, 0)
        if name != list(LESSONS)[-1]:
            page["#next-lesson"].click()

    page.reload()
    page.choose("lessons", "tokens")
    page.expect_text("#guess label:has(:checked)", "12")
    page.press("Start again")
    page.wait("#reveal")
    page["#guess"].get_by_text("64", exact=True).click()  # known without the recording: 8 x 8 cells
    page["#reveal"].click()
    page.expect_text("#lesson-finding", "You were right: 64.")
    page.expect_text("#lesson-setup", "Recorded from real runs of HuggingFaceTB/SmolVLM-500M-Instruct")


def test_lesson_opens_lab_with_challenge(page):
    page.tab("Learn")
    page.choose("lessons", "chance")
    page.press("Reveal")
    page.run(page["#try"].click)
    for selector in ("#challenge .message", "#status"):
        expect(page[selector]).to_be_in_viewport()
    assert download_result(page).case.scene.count == 45


@pytest.mark.usefixtures("model_is_put_back")
def test_model_tab_checks_recovers_and_switches(page, checkpoint, tmp_path):
    def load(directory):
        page.type("model", directory)
        page["#load"].click()

    page.tab("Model")
    page.expect_text("#catalog", "moonshotai/Kimi-VL-A3B-Instruct")
    # Its files are whole, so the fault shows only once the earlier model has made room.
    shutil.copytree(checkpoint("qwen3_vl")[0], tmp_path, dirs_exist_ok=True)
    shutil.copy(checkpoint("smolvlm")[0] / "model.safetensors", tmp_path)
    load(tmp_path)
    page.expect_text("#model-status", "The earlier model is loaded again")
    page["#check"].click()
    page.expect_text("#findings", "Every check passed")
    load(checkpoint("kimi_vl")[0])
    page.expect_text("#banner .hint", "kimi_vl")
    page.expect_text("#model-status", "Stale: this is from another model")
    page.tab("Lab")
    page.expect_text("#prompt", "curly brackets")
    page.run()
    assert download_result(page).model["id"].endswith("kimi_vl")


def test_audit_is_labelled_with_the_keyboard(page, tmp_path):
    save_photos(tmp_path / "photos", 2)
    page.tab("Study")
    page.press("Audit your photos")
    page.type("audit_images", str(tmp_path / "photos"))
    page.type("audit_object", "square")
    page.press("Run the audit")
    page.press("Label photos at random")
    for count in "34":
        page.wait_until_idle()
        expect(page["#label_count input"]).to_be_focused()
        expect(page["#label_count input"]).to_have_value("")
        page.page.keyboard.type(count)
        page.page.keyboard.press("Enter")
    expect(page["#labelling"]).to_have_count(0)
    assert sorted(re.findall(r"your label (\d+)", page[".audit-cards"].inner_text())) == ["3", "4"]
