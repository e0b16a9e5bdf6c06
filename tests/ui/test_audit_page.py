"""An audit in the Study tab: running it, labelling it, and testing a wording on it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from tests.audit_helpers import AuditedLab, read_csv, save_photos
from tests.page_client import PageClient
from tests.page_server import Server
from vlmcount_lab import load_audit, run_audit
from vlmcount_lab.errors import BackgroundClickError
from vlmcount_lab.models.sam import Segmenter
from vlmcount_lab.serving.policy import Policy
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.ui.session import SessionStore


@pytest.fixture
def server(checkpoint, tmp_path):
    started = Server(checkpoint("smolvlm")[0], tmp_path / "studies")
    started.backend.policy = replace(started.backend.policy, is_prefetch_enabled=False)
    yield started
    started.backend.storage.close()


@pytest.fixture
def directory(tmp_path):
    save_photos(tmp_path / "photos", 4)
    run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "studies" / "mine", "square")
    return tmp_path / "studies" / "mine"


@pytest.fixture
def page(server, directory):
    return server.open().finish().set(tab="study").do("choose_study", "mine")


@pytest.fixture
def square_segmenter(monkeypatch):
    """Outlines the red square under each click, in place of SAM."""

    def compute_labels(self, stimulus, clicks, progress):
        squares, _ = ndimage.label(stimulus.pixels[..., 1] == 0)
        if rejected := tuple(click for click in clicks if not squares[click[::-1]]):
            raise BackgroundClickError("Background.", clicks=rejected)
        return sum((squares == squares[y, x]) * number for number, (x, y) in enumerate(clicks, 1)).astype(np.uint16)

    monkeypatch.setattr(Segmenter, "compute_labels", compute_labels)


def get_editor_id(page):
    return re.search(r'data-field="(\w{32})"', page.regions["labelling"])[1]


def edit(page, action, value=None):
    return page.do(action, value, field=get_editor_id(page)).finish()


def read_labels(directory):
    return {line["case"]: line["true_count"] for line in read_csv(directory / "labels" / "metadata.csv")}


def test_form_runs_an_audit_and_adds_a_wording(server, tmp_path):
    save_photos(tmp_path / "photos", 2)
    page = server.open().finish().set(tab="study", study_setup="audit", audit_images=str(tmp_path / "photos"))
    assert "Name the object" in page.text("studies")
    page.set(audit_object="square").do("run_design").finish()
    assert page.regions["sheet"].count('data-do="open_label"') == 2
    page.set(audit_wording="How many {object}s?").do("compare_typed_wording").finish()
    assert "with “How many {object}s?”" in page.download("download_audit", "audit.csv").decode()
    page.do("compare_remedy", "lines").finish().set(study_setup="audit").do("run_design").finish()
    assert len(list((tmp_path / "studies").iterdir())) == 1
    assert "How many {object}s?" in page.text("sheet") and "lines" in page.text("sheet")


def test_random_labelling_hides_the_count_and_ends_with_the_accuracy(page, directory):
    page.do("open_random_label")
    assert "The model's count is hidden" in page.text("labelling")
    first_id = get_editor_id(page)
    assert "whole number" in edit(page.set(label_count="many"), "save_label").said
    for _ in range(4):
        true_count = 1 + int(page.state["labelling"]["case"][:3])
        edit(page.set(label_count=str(true_count)), "save_label")
        page.set(label_count="99").do("save_label", field=first_id)  # a second click, queued for the first photo
    assert read_labels(directory) == {"000.png": "1", "001.png": "2", "002.png": "3", "003.png": "4"}
    assert page.state["labelling"] is None and "2 of 4 counts (50%)" in page.text("sheet")


def test_clicks_add_and_remove_outlines_and_survive_a_restart(server, page, directory, square_segmenter):
    page.do("open_label", "002.png")
    for x in (15, 37, 59, 100):
        edit(page, "click_label", [x / 128, 35 / 96])
    assert "3 outlines" in page.regions["labelling"] and "background" in page.said
    edit(page, "click_label", [19 / 128, 39 / 96])
    page.do("close_label").do("open_label", "001.png").do("open_label", "002.png")

    restarted = PageClient.connect_in_process(server.backend, SessionStore(server.backend))
    restarted.state = page.state
    edit(restarted.do("resume").finish(), "save_label")
    case = load_audit(directory).load_case("002.png")
    assert case.true_count == 2 and case.stimulus().labels[35, [15, 37, 59]].tolist() == [0, 1, 2]

    restarted.do("open_audit_case", "002.png").finish()
    assert restarted.state["view"]["tab"] == "lab" and restarted.case.true_count == 2 and restarted.case.has_mask


def test_saved_outlines_are_edited_and_not_replaced(page, directory, square_segmenter):
    for columns, expected_labels in [
        ((15, 37), [1, 2, 0]),
        ((59,), [1, 2, 3]),
        ((15,), [0, 1, 2]),
        ((37, 37), [0, 2, 1]),
    ]:
        page.do("open_label", "002.png")
        for x in columns:
            edit(page, "click_label", [x / 128, 35 / 96])
        edit(page, "save_label")
        case = load_audit(directory).load_case("002.png")
        assert case.stimulus().labels[35, [15, 37, 59]].tolist() == expected_labels
        assert case.true_count == max(expected_labels)


def test_typed_count_that_differs_from_the_outlines_saves_no_mask(page, directory, square_segmenter):
    edit(page.do("open_label", "002.png"), "click_label", [15 / 128, 35 / 96])
    assert "were not saved" in edit(page.set(label_count="3"), "save_label").said
    assert not load_audit(directory).load_case("002.png").has_mask
    edit(page.do("open_label", "002.png"), "delete_label")
    assert read_labels(directory) == {} and page.state["view"]["label_count"] == "3"


def test_fix_offers_a_wording_that_the_audit_tests(server, tmp_path, monkeypatch):
    page = server.open().finish()
    scripted = AuditedLab()
    with server.backend.host.acquire_model(lambda *_: None, Priority.FOREGROUND) as service:
        lab = service.lab
    monkeypatch.setattr(type(lab), "answer", lambda self, *arguments, **options: scripted.answer(*arguments, **options))
    save_photos(tmp_path / "photos", 2)
    directory = tmp_path / "studies" / "mine"
    run_audit(lab, tmp_path / "photos", directory, "square", heatmaps=False, max_new_tokens=2).save_label("001.png", 2)

    page.set(tab="study").do("choose_study", "mine").do("open_audit_case", "001.png").finish()
    page.do("try_to_fix").finish()
    wording = "Look for every square in this image. How many are there? Answer with a number."
    assert 'id="audit-wording"' in page.regions["panel"] and wording in page.text("panel")
    other = page.duplicate().do("use_wording").finish()
    assert (other.case.prompt.text, other.case.true_count) == (wording, 2)

    page.do("compare_offered_wording", wording).finish()
    key = f"“{wording.replace('square', '{object}')}”"
    assert [entry.alternatives[key]["count"] for entry in load_audit(directory).entries] == [2, 1]


def test_public_lab_reads_no_photos(server, page, directory):
    server.backend.policy = Policy(public=True)
    page.set(study_setup="audit", audit_images=str(directory.parent.parent / "photos"), audit_object="square")
    assert "reads no paths" in page.text("studies") and "Audit your photos" not in page.text("studies")
    assert "no longer shown" in page.do("open_label", "000.png").said
