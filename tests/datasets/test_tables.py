"""Tables and directories, as benchmarks publish them and as people keep them."""

import hashlib
import json
import os
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest

from tests.datasets.table_helpers import EACH, GENERIC, encode_image, write_parquet
from tests.study_helpers import ScriptedLab, fail_on_load, get_load_report, record_inputs, save_image
from vlmcount_lab import InputError
from vlmcount_lab.cli import main
from vlmcount_lab.datasets import read_column_names
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.running import custom_images
from vlmcount_lab.study.running.runner import execute_study


@pytest.mark.parametrize(
    ("content", "question"),
    [
        ("file_name,prompt,answer\na.png,How many on top?,3", "How many on top?"),
        ("ImagePath,Query,GT Count\na.png,How\xa0many?,three", "How many?"),
        ("image,text,answer\na.png,<image> How many cups?,3", "How many cups?"),
        ("image,text,number\na.png,three cups on a table,3", GENERIC),
        ("image_name,category_name,answer\na.png,cup,3", EACH.format("cup")),
        ("img,label,count\na.png,people,3", "Count the people in this image. Answer with a number."),
        ("file,object,category,count\na.png,cup,kitchen,3", EACH.format("cup")),
        ("file,question,category,answer\na.png,How many?,counting,3", "How many?"),
        ("file,class,count\na.png,7,3", GENERIC),
        ("file,true_count,count\na.png,3,8", GENERIC),
        ("file,ground_truth,answer\na.png,3,3.0", GENERIC),
        ("file,count,answer\na.png,3,There are three.", GENERIC),
        ("file,count,predicted_count\na.png,3,8", GENERIC),
        ("image_id,count\na,3", GENERIC),
        ("file,count\nA.PNG,3", GENERIC),
        ("file,count\nC:\\Users\\lab\\a.png,3", GENERIC),
        ("file,count\n,(pieces)\na.png,3\nTotal,3", GENERIC),
        ("image,question,A,B,answer\na.png,How many?,2,3,B", "How many?"),
        ("image,question,choices,answer\na.png,How many?,['5' '3'],(B)", "How many?"),
        ('image,question,choices,answer\na.png,How many?,"[2, 3]",3', "How many?"),
    ],
)
def test_row_uses_own_question_and_count(table, content, question):
    assert record_inputs(table(content)) == [(1, question, 3)]


@pytest.mark.parametrize(
    ("content", "lines", "right"),
    [
        ("image,ground_truth,answer\na.png,3,8", '[columns]\ntrue_count = "ground_truth"', [(1, GENERIC, 3)]),
        ("image,count,n_cells\na.png,3,8", '[columns]\ntrue_count = "count"', [(1, GENERIC, 3)]),
        ("file,Count_Nuclei\na.png,3", '[columns]\ntrue_count = "Count_Nuclei"', [(1, GENERIC, 3)]),
        ("FileName_DNA,count\na.png,3", '[columns]\nfile = "FileName_DNA"', [(1, GENERIC, 3)]),
        ("image,file,count\nb.png,a.png,3", '[columns]\nfile = "image"', [(2, GENERIC, 3)]),
        ("file,question,prompt,count\na.png,One?,Two?,3", '[columns]\nquestion = "question"', [(1, "One?", 3)]),
        ("file,class,label,count\na.png,cup,easy,3", '[columns]\nobject = "class"', [(1, EACH.format("cup"), 3)]),
        ('file,choices,answer\na.png,"[1, 3]",1', 'answer_is = "index_from_0"', [(1, GENERIC, 3)]),
        ("file,A,B,answer\na.png,3,1,1", 'answer_is = "index_from_1"', [(1, GENERIC, 3)]),
        ("file,A,B,answer\na.png,3,1,1", 'answer_is = "count"', [(1, GENERIC, 1)]),
        (
            "id,file,animal,count\n1,a.png,cat,3\n2,a.png,dog,0",
            '[columns]\nobject = "animal"',
            [(1, EACH.format("cat"), 3), (1, EACH.format("dog"), 0)],
        ),
        ("file,count\na.png,3\na.png,4\nb.png,5", 'bad_rows = "leave_out"', [(2, GENERIC, 5)]),
        ("file,count\na.png,n/a\nb.png,5", 'bad_rows = "leave_out"', [(2, GENERIC, 5)]),
        ("file,count\ngone.png,1\nb.png,5", 'bad_rows = "leave_out"', [(2, GENERIC, 5)]),
    ],
)
def test_ambiguous_columns_error_suggests_setting(table, tmp_path, content, lines, right):
    path = table(content)
    with pytest.raises(InputError) as rejection:
        execute_study(Study.from_dict({"images": path}), tmp_path / "refused", fail_on_load)
    assert lines in str(rejection.value) and not (tmp_path / "refused").exists()
    assert record_inputs(path, lines) == right


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("file,question,answer\na.png,How many red cars?,3", 'prompts = ["How many cars?"]'),
        ("file,question,object,answer\na.png,How many red cars?,car,3", 'prompts = ["How many {object}s?"]'),
        ("file,label,answer\na.png,car,3", 'prompts = ["How many {object}s?", "How many dogs?"]'),
        ("file,label,answer\na.png,car,3", 'prompt_levels = ["P1"]'),
    ],
)
def test_prompt_omitting_row_question_is_rejected(table, content, lines):
    with pytest.raises(InputError, match='asks_for = "targets"'):
        record_inputs(table(content), lines)
    assert {count for _, _, count in record_inputs(table(content), lines + '\nasks_for = "targets"')} == {3}


def test_prompt_placeholders_resolve_and_distinguish_rows(table):
    path = table("file,label,color,count\na.png,car,red,3\na.png,car,blue,1")
    assert record_inputs(path, 'prompts = ["{color} {label}s?"]') == [(1, "red cars?", 3), (1, "blue cars?", 1)]
    with pytest.raises(InputError, match=r"true counts 3 and 1 .* as {color}"):
        record_inputs(path, 'prompts = ["{color} {object}s?", "Any {object}s?"]')


def test_image_paths_never_resolve_to_wrong_file(table, tmp_path):
    for content in ("file,count\nb.png,1\ntrain/a.png,3", "file,count\n/x/train/a.png,3\n/x/test/a.png,4"):
        with pytest.raises(InputError, match=r"train/a.png: Cannot read"):
            record_inputs(table(content))


def test_windows_1252_and_json_layouts(table):
    assert record_inputs(table("file;count;object\na.png;3;Käfer", encoding="cp1252"), 'encoding = "cp1252"') == [
        (1, EACH.format("Käfer"), 3)
    ]
    frame = pd.DataFrame({"file": ["a.png", "b.png"], "count": [3, 1200]})
    shapes = [frame.to_json(orient=orient) for orient in ("columns", "index", "records")]
    shapes += [frame.to_json(orient="records", lines=True), json.dumps(frame.to_dict("list"))]
    for text in [*shapes, '{"a.png": 3, "b.png": "1 200"}']:
        assert record_inputs(table(text, "t.json")) == [(1, GENERIC, 3), (2, GENERIC, 1200)]


def test_excel_reads_single_or_named_sheet(table, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Counted in May"])
    plates = book.create_sheet("Plates")
    for row in (["Plate counts"], [], ["FileName_DNA", "Count_Nuclei"], ["a.png", 3], ["b.png", 4.0]):
        plates.append(row)
    book.save(tmp_path / "plates.xlsx")
    columns = '[columns]\nfile = "FileName_DNA"\ntrue_count = "Count_Nuclei"'
    assert record_inputs(tmp_path / "plates.xlsx", columns) == [(1, GENERIC, 3), (2, GENERIC, 4)]
    assert read_column_names(tmp_path / "plates.xlsx") == ["FileName_DNA", "Count_Nuclei"]

    book.copy_worksheet(plates).delete_rows(5)
    book.save(tmp_path / "plates.xlsx")
    with pytest.raises(InputError, match='sheet = "Plates"'):
        record_inputs(tmp_path / "plates.xlsx", columns)
    assert record_inputs(tmp_path / "plates.xlsx", f'sheet = "Plates Copy"\n{columns}') == [(1, GENERIC, 3)]


def test_checksum_takes_precedence_over_name(tmp_path):
    rows = []
    for shade, address in enumerate(["https://a.example/1.png", "https://a.example/cars.png"]):
        (tmp_path / f"{shade}.png").write_bytes(encode_image(shade))  # saved under the row's number
        checksum = hashlib.sha256(encode_image(shade)).hexdigest()
        rows.append({"image_url": address, "image_sha256": checksum, "count": shade})
    assert record_inputs(write_parquet(tmp_path / "t.parquet", rows)) == [(0, GENERIC, 0), (1, GENERIC, 1)]


@pytest.mark.parametrize("name", ["café\xa01.png", "/data/upload/3/Cafe\u0301 1.png"])
def test_path_matching_normalizes_accents_and_spaces(table, tmp_path, name):
    save_image(tmp_path / "café 1.png", 5)
    assert record_inputs(table(f"file,count\n{name},3")) == [(5, GENERIC, 3)]


def test_object_name_is_normalized_across_questions(table):
    path = table("file,species,count\na.png,gull,1\nb.png,GULL.,2")
    assert record_inputs(path, 'prompts = ["{object} {species}"]') == [(1, "gull gull", 1), (2, "gull gull", 2)]


def test_load_report_lists_missing_files(table):
    assert get_load_report(table("file,count\na.png,1\ngone.png,2")).notes[0].examples == ("gone.png",)


def test_count_directories_account_for_every_file(tmp_path):
    names = ["train/2/a.png", "train/3/day1/b.png", "val/4 seeds/c.png", "val/01_cats/d.png", "loose.png"]
    for shade, name in enumerate(names):
        save_image(tmp_path / "data" / name, shade)
    (tmp_path / "data/train/2/e.jfif").write_bytes(encode_image(9, "JPEG"))
    save_image(tmp_path / "data/test/f.png", 8)
    (tmp_path / "data/test/metadata.tsv").write_text("file_name\tcount\nf.png\t5")
    assert {(shade, count) for shade, _, count in record_inputs(tmp_path / "data")} == {
        (0, 2),
        (1, 3),
        (2, 4),
        (9, 2),
        (8, 5),
    }
    assert get_load_report(tmp_path / "data").left_out[0].examples == ("loose.png", "val/01_cats/d.png")

    save_image(tmp_path / "years/2024/3/a.png", 1)
    with pytest.raises(InputError, match="could have the count 2024 or 3"):
        record_inputs(tmp_path / "years")


def test_directory_with_two_data_sets_is_rejected(table, tmp_path):
    table("file,count\na.png,3")
    table("file,count\na.png,4", "u.csv")
    with pytest.raises(InputError, match=r"t.csv and u.csv, and each could be"):
        record_inputs(tmp_path)


def test_command_prints_and_stores_load_report(table, tmp_path, capsys):
    design = table('images = "t.csv"', "study.toml")
    table("Photo,Species,Count\na.png,gull,3\nTotal,,3")
    assert main(["study", str(design), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines() == [
        "t.csv was read as a table: 1 case on 1 image. The image is in the column “Photo”. The true count is in the "
        "column “Count”. The object is in the column “Species”.",
        f"a.png: “{EACH.format('gull')}” True count: 3.",
        "Left out 1 row of t.csv with a total. Affected: line 3.",
        "Left out 1 image file that no row of t.csv uses. Affected: b.png.",
        "1 answer on 1 image.",
    ]
    (retained,) = execute_study(Study.load(design), tmp_path / "out", ScriptedLab()).read_manifest().readings
    assert retained.format_lines() == printed.splitlines()[:-1]


def test_late_corrupt_image_is_skipped_and_missing_one_rejected(table, tmp_path, monkeypatch):
    monkeypatch.setattr(custom_images, "_MAX_VALIDATED_PIXELS", 1)
    (tmp_path / "cut.png").write_bytes(encode_image(3)[:50])
    study = Study.from_dict({"images": table("file,count\na.png,1\ncut.png,2\nb.png,3")})
    directory = execute_study(study, tmp_path / "out", ScriptedLab())
    assert [row["true_count"] for row in directory.read_rows()] == [1, 3] and directory.read_status().finished
    assert "cut.png" in str(directory.read_skipped().values())
    with pytest.raises(InputError, match=r"gone.png"):
        execute_study(
            Study.from_dict({"images": table("file,count\na.png,1\ngone.png,2")}), tmp_path / "other", fail_on_load
        )


def test_resume_does_not_reopen_answered_images(table, tmp_path, monkeypatch):
    study = Study.from_dict({"images": table("file,count\na.png,1\nb.png,3")})
    execute_study(study, tmp_path / "out", ScriptedLab())
    monkeypatch.setattr("vlmcount_lab.ImageSource.load", lambda *args: pytest.fail("An image was read."))
    assert execute_study(study, tmp_path / "out", ScriptedLab()).read_status().done == 2


@pytest.mark.thorough
@pytest.mark.parametrize("image_name", ["a.png", "café.png"])
def test_ascii_locale_gives_no_traceback(table, tmp_path, image_name):
    save_image(tmp_path / image_name, 1)
    table(f"file,count,question\n{image_name},1,有几只猫?")
    design = table('images = "t.csv"', "design.toml")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "vlmcount_lab", "study", design, "--dry-run"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in process.stderr
    assert process.returncode == 0 or not image_name.isascii()
