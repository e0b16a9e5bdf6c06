"""An audit's run, order, files and comparisons."""

from dataclasses import replace

import numpy as np
import pytest

from tests.audit_helpers import AuditedLab, read_csv, save_photos, save_squares, write_counts
from tests.chat_server import build_completion, run_chat_server
from tests.counters import Observation
from tests.helpers import force_response
from vlmcount_lab import InputError, Lab, Stopped, load_audit, run_audit, run_study
from vlmcount_lab.cli import main
from vlmcount_lab.display import pages
from vlmcount_lab.study.audit.outline_proposals import find_peaks
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.running.heatmaps import decode_heatmap

WORDING = "How many {object}s are there? Answer with a number."


@pytest.fixture
def photos(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "audit"


def test_unlabelled_audit_ranks_inconsistent_counts_first_and_claims_nothing(photos, out):
    save_photos(photos, 6)
    audit = run_audit(AuditedLab(), photos, out, "square")
    lines = read_csv(out / "audit.csv")
    assert {line["case"] for line in lines[:3]} == {"001.png", "003.png", "005.png"}
    line = next(line for line in lines if line["case"] == "001.png")
    assert (line["count"], line["view_counts"], line["true_count"], line["flagged"]) == ("4", "4 6 4 6", "", "")
    assert (audit.accuracy, audit.flagged_names) == (None, frozenset())
    html = (out / "audit.html").read_text()
    assert html.count('class="card"') == 6 and "takes labels" in html
    assert not any(text in html for text in ("n/a", "undefined", "annot tell", 'class="tag"', "plotly"))


def test_audit_resumes_and_counts_only_new_photos(photos, out):
    save_photos(photos, 6)

    def stop_halfway(stage, fraction):
        if fraction > 0.5:
            raise Stopped("Stopped.")

    with pytest.raises(Stopped):
        run_audit(AuditedLab(), photos, out, "square", progress=stop_halfway)
    assert 0 < len(load_audit(out).entries) < 6
    run_audit(AuditedLab(), photos, out, "square")
    run_audit(AuditedLab(), photos, out.with_name("whole"), "square")
    assert (out / "audit.csv").read_bytes() == (out.with_name("whole") / "audit.csv").read_bytes()

    save_squares(photos / "new.png", 2)
    lab = AuditedLab()
    assert len(run_audit(lab, photos, out, "square").entries) == 7
    assert sum(map(len, lab.calls)) == 5
    with pytest.raises(InputError, match="another study"):
        run_audit(lab, photos, out, "circle")


def test_flags_need_labels_on_which_the_order_beats_chance(photos, out):
    write_counts(photos / "metadata.csv", true_counts := save_photos(photos, 24))
    audit = run_audit(AuditedLab(), photos, out, "square")
    hard_names = set(list(true_counts)[1::2])
    assert audit.flagged_names == hard_names
    expected_error = np.mean([2 / true_counts[name] for name in hard_names])
    assert audit.risk_coverage.estimate_difference().value == pytest.approx(expected_error)
    (curve,) = audit.risk_coverage.create_chart().panels[0][0].series
    assert (curve.values[11], curve.values[-1]) == (0, pytest.approx(expected_error / 2))

    # With these labels, the consistent counts are the wrong ones.
    write_counts(photos / "metadata.csv", {name: count + 2 for name, count in true_counts.items()})
    lab = AuditedLab()
    audit = run_audit(lab, photos, out, "square")
    assert (audit.flagged_names, lab.calls) == (frozenset(), [])
    assert "does not clearly beat a random order" in pages.to_text(audit.blocks())


@pytest.mark.parametrize(
    ("is_hard", "label", "expected"),
    [(True, 3, "more"), (True, 6, None), (True, 9, None), (False, 9, "fewer"), (False, 3, None), (False, "", None)],
)
def test_views_that_agree_against_a_label_suggest_checking_it(photos, out, is_hard, label, expected):
    write_counts(photos / "metadata.csv", {save_squares(photos / "a.png", 3, is_hard).name: label})
    (entry,) = run_audit(AuditedLab(), photos, out, "square").entries
    assert entry.label_warning == (expected and f"Check the label: every view counts {expected}.")


def test_wording_is_added_later_and_compared_in_pairs(photos, out):
    write_counts(photos / "metadata.csv", save_photos(photos, 24))
    run_audit(AuditedLab(), photos, out, "square")
    run_audit(AuditedLab(), photos, out, "square", wordings=[WORDING])
    lab = AuditedLab()
    audit = run_audit(lab, photos, out, "square")
    assert lab.calls == []
    row = next(row for row in audit.blocks()[-1].blocks[0].rows if WORDING in row[0])
    assert (row[2], row[3], row[4].value, row[1]) == ("12 of 24", 24, 0.5, "more often right and closer")
    assert all(line[f"with “{WORDING}”"] == line["true_count"] for line in read_csv(out / "audit.csv"))


def test_wording_must_ask_for_each_cases_object(photos, out):
    save_photos(photos, 2)
    (photos / "metadata.csv").write_text("file,object,count\n000.png,cup,1\n001.png,fork,2\n")
    with pytest.raises(InputError, match=r"does not use \{object\}"):
        run_audit(AuditedLab(), photos, out, wordings=["How many cups?"])
    with pytest.raises(InputError, match=r"field \{thing\}, which does not exist"):
        run_audit(AuditedLab(), photos, out, "cup", wordings=["How many {thing}?"])
    (entry, _) = run_audit(AuditedLab(), photos, out, "cup", wordings=["How many cups?"]).entries
    assert "“How many cups?”" in entry.alternatives


def test_design_file_round_trips_and_rejects_interventions(photos, out):
    save_photos(photos, 2)
    design = {"images": str(photos), "audit": True, "object": "square", "block": [{}, {"prompts": [WORDING]}]}
    assert run_study(AuditedLab(), design, out) == out / "audit.html"
    study = load_audit(out).run.manifest.study
    assert Study.from_toml(study.to_toml()) == study
    with pytest.raises(InputError, match="takes no presets"):
        Study.from_dict(design | {"presets": ["uniform_suppress"]})
    with pytest.raises(InputError, match="audit = true"):
        Study.from_dict({"images": str(photos), "object": "square"})


def test_corrupt_photo_is_listed_and_text_stays_text(photos, out):
    save_squares(photos / "=<b onclick=x>.png", 1)
    (photos / "broken.jpg").write_bytes(b"not an image")
    run_audit(AuditedLab(lambda case: None), photos, out, "<i>")
    html = (out / "audit.html").read_text()
    assert "broken.jpg" in html and "No count" in html and "<b onclick" not in html and "<i>" not in html
    assert [line["case"] for line in read_csv(out / "audit.csv")] == ["'=<b onclick=x>.png"]


def test_edited_csv_is_not_overwritten(photos, out):
    save_photos(photos, 1)
    run_audit(AuditedLab(), photos, out, "square")
    (out / "audit.csv").write_text("my notes")
    with pytest.raises(InputError, match=r"Refusing to overwrite audit\.csv"):
        run_audit(AuditedLab(), photos, out, "square")


def test_command_audits_a_served_model_inside_the_photos_directory(photos, capsys):
    true_counts = save_photos(photos, 3)
    with run_chat_server(
        lambda request: build_completion(str(len(Observation(request.pixels, "", "").reds)))
    ) as server:
        command = ["audit", str(photos), "--object", "squares", "--out", str(photos / "audit")]
        command += ["--model", "scripted", "--base-url", server.url]
        assert main(command) == main(command) == 0
        assert len(server.requests) == 15
        with pytest.raises(InputError, match="another study"):
            run_audit(Lab("scripted", base_url=server.url), photos, photos / "audit", "cups")
    lines = read_csv(photos / "audit" / "audit.csv")
    assert {line["case"]: int(line["count"]) for line in lines} == true_counts
    assert {line["question"] for line in lines} == {"Count the squares in this image. Answer with a number."}
    assert main(["report", str(photos / "audit")]) == 0
    assert "Label them all" in capsys.readouterr().out


def test_stored_heatmap_is_the_encoder_map(lab, photos, out):
    save_photos(photos, 1)
    with force_response(lab, "3"):
        audit = run_audit(lab, photos, out, "square", max_new_tokens=2)
        case = audit.load_case("000.png")
        result = lab.probe(replace(case, maps=replace(case.maps, extra=["encoder_gradcam"])))
    grid = np.array(result.maps["encoder_gradcam"].grid)
    (entry,) = audit.entries
    assert decode_heatmap(entry.row["heatmap"]) == pytest.approx((grid - grid.min()) / np.ptp(grid), abs=0.003)
    assert entry.probability == pytest.approx(result.count_probability, abs=1e-4)
    assert 'class="mapped"' in (out / "audit.html").read_text()


def test_peaks_are_positions_on_the_image():
    rows = ["00000000", "000000ff", "00000000", "c8000010"]
    assert find_peaks({"heatmap": {"rows": rows, "box": (0, 0, 1, 1)}}) == [(0.875, 0.375), (0.125, 0.875)]
    assert find_peaks({"heatmap": {"rows": rows, "box": (0, 0, 1, 2)}}) == [(0.875, 0.75)]  # the other is on padding
    assert find_peaks({}) == []
