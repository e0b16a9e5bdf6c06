"""From a row of a study or an audit to its case, its cause and another wording."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.audit_helpers import AuditedLab, save_squares
from tests.study_helpers import ScriptedLab, read_answer_rows
from vlmcount_lab import Case, ImageSource, InputError, Lab, experiments, load_case, run_study
from vlmcount_lab.cli import main
from vlmcount_lab.display import pages


@pytest.fixture
def design(tmp_path):
    save_squares(tmp_path / "photos" / "a.png", 2)
    Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), ((30, 56), (10, 108)))).save(tmp_path / "mask.png")
    (tmp_path / "photos" / "metadata.csv").write_text("file,object,count,mask\na.png,square,1,../mask.png\n")
    return {"images": str(tmp_path / "photos"), "max_new_tokens": 2}


def test_every_row_of_a_scene_study_gives_the_case_that_ran(tmp_path):
    lab = ScriptedLab()
    design = {"counts": [3], "images_per_bucket": 2, "scene": {"size": [10, 20]}, "presets": ["uniform_suppress"]}
    run_study(lab, design, tmp_path)
    cases = {load_case(tmp_path, row["id"]) for row in read_answer_rows(tmp_path)}
    assert cases == {lab.resolve_defaults(case) for call in lab.calls for case in call} and len(cases) == 4


def test_image_name_selects_the_first_prompt_under_the_baseline(design, tmp_path):
    prompts = ["Count each {object}.", "How many {object}s?"]
    design |= {"prompts": prompts, "presets": ["uniform_suppress", "baseline"], "remedies": ["vote"]}
    run_study(AuditedLab(), design, tmp_path / "study")
    case = load_case(tmp_path / "study", "A.png")
    assert (case.prompt.text, case.plan.is_baseline, case.true_count) == ("Count each square.", True, 1)
    assert np.count_nonzero(case.stimulus().labels) == 100
    with pytest.raises(InputError, match=r"no row.*Did you mean 'a.png'"):
        load_case(tmp_path / "study", "aa.png")


def test_explain_opens_a_row_with_its_mask_and_model(design, checkpoint, tmp_path, capsys):
    model = str(checkpoint("smolvlm")[0])
    run_study(Lab(model, "cpu"), design, tmp_path / "study")
    command = ["explain", str(tmp_path / "study"), "--no-causes", "--out", str(tmp_path / "why")]
    assert main(command) == 2 and "--row" in capsys.readouterr().err
    assert main([*command, "--row", "a.png"]) == 0
    result = json.loads((tmp_path / "why" / "explanation.json").read_text())["result"]
    assert (result["model"]["id"], result["true_count"]) == (model, 1) and np.any(result["coverage"])
    assert "encoder_gradcam" in result["maps"]


def test_unlabelled_photo_shows_no_empty_scores(checkpoint, tmp_path, capsys):
    photo = save_squares(tmp_path / "a.png", 2)
    flags = ["--image", str(photo), "--prompt", "How many squares?", "--max-new-tokens", "2"]
    for command in (["probe"], ["explain", "--fix"]):
        assert main([*command, *flags, "--model", str(checkpoint("smolvlm")[0]), "--out", str(tmp_path / "out")]) == 0
    output = capsys.readouterr().out.lower()
    assert "vote" in output
    assert not any(text in output for text in ("n/a", "cannot tell", "not scored", "iou", "study “remedies”"))


@pytest.mark.parametrize("is_helpful", [True, False])
def test_fix_offers_a_wording_only_if_it_helps(tmp_path, is_helpful):
    image = ImageSource(save_squares(tmp_path / "a.png", 3, is_hard=True), true_count=3)
    lab = AuditedLab() if is_helpful else AuditedLab(lambda case: 7)
    fixes = experiments.try_to_fix(lab, Case(image=image, prompt="Count the squares. Answer with a number."))
    assert ("Asked “How many squares are there" in pages.to_text(fixes.blocks())) == is_helpful
    assert fixes.to_dict().get("rewording", {}).get("counts") == ([3] * 4 if is_helpful else None)


def test_report_omits_provenance_columns_and_tiny_groups(tmp_path):
    lines = ["file,count,licence,site,camera"]
    for index in range(8):
        save_squares(tmp_path / "photos" / f"{index}.png", 1, shade=100 + index)
        lines.append(f"{index}.png,{10 * index},CC {index % 2},site {index % 2},camera {index % 4}")
    (tmp_path / "photos" / "metadata.csv").write_text("\n".join(lines))
    run_study(ScriptedLab(), {"images": str(tmp_path / "photos")}, tmp_path / "study")
    assert {path.stem for path in (tmp_path / "study").glob("by_*.csv")} == {"by_plan", "by_column_site"}
    assert main(["report", str(tmp_path / "study"), "--by", "licence", "--by", "camera", "--no-figures"]) == 0
    assert len(list((tmp_path / "study").glob("by_column_*.csv"))) == 3
