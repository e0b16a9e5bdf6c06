"""How an audit reads directories and tables whose images may lack true counts."""

import json

import pytest

from tests.study_helpers import save_image
from vlmcount_lab import InputError
from vlmcount_lab.datasets import read_dataset
from vlmcount_lab.datasets.options import Options


def read_cases(directory, files, tables=None, **options):
    for index, name in enumerate(files.split()):
        save_image(directory / name, index)
    for name, text in (tables or {}).items():
        (directory / name).write_text(text)
    dataset = read_dataset(directory, Options(is_audit=True, **{"object": "cup"} | options))
    return {example.name: (example.object, example.true_count) for example in dataset.examples}, dataset.report


def format_coco(annotations):
    return json.dumps(
        {
            "images": [{"id": index, "file_name": f"{name}.png"} for index, name in enumerate("abc")],
            "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "cup"}],
            "annotations": [
                {"id": index, "image_id": image, "category_id": category, "bbox": [index, 0, 2, 2]}
                for index, (image, category) in enumerate(annotations)
            ],
        }
    )


def test_directory_gives_every_image_but_hidden_ones(tmp_path):
    cases, report = read_cases(tmp_path, "a.png B.JPG trip/c.png .thumbs/d.png ._a.png", {"readme.txt": "Photos"})
    assert cases == dict.fromkeys(["B.JPG", "a.png", "trip/c.png"], ("cup", None))
    assert report.left_out.collect() == ()


@pytest.mark.parametrize("files", ["2024/a.png 2025/b.png", "2024/05/a.png 2024/06/b.png", "2024/a.png 12/b.png"])
def test_dates_are_not_true_counts(tmp_path, files):
    assert read_cases(tmp_path, files)[0] == dict.fromkeys(files.split(), ("cup", None))


def test_count_directories_give_labels_unless_ignored(tmp_path):
    files = "3/a.png new/b.png"
    assert read_cases(tmp_path, files)[0] == {"3/a.png": ("cup", 3), "new/b.png": ("cup", None)}
    assert read_cases(tmp_path, files, ignore_labels=True)[0]["3/a.png"] == ("cup", None)


@pytest.mark.parametrize("empty", ["", "NA", "-"])
def test_table_may_label_some_images(tmp_path, empty):
    table = f"file,count,mask\na.png,2,masks/a.png\nb.png,{empty},\n"
    cases, report = read_cases(tmp_path, "a.png b.png c.png masks/a.png masks/c.png", {"metadata.csv": table})
    assert cases == {"a.png": ("cup", 2), "b.png": ("cup", None), "c.png": ("cup", None)}
    assert report.left_out.collect() == ()
    assert any("taken to be of “cup”" in note.text for note in report.notes.collect())


def test_table_needs_no_count_column_but_an_ambiguous_one_is_rejected(tmp_path):
    assert read_cases(tmp_path, "a.png", {"list.csv": "file,width\na.png,32\n"})[0] == {"a.png": ("cup", None)}
    with pytest.raises(InputError, match=r"(?s)n_cups.*ignore the labels"):
        read_cases(tmp_path, "a.png", {"list.csv": "file,n_cups\na.png,3\n"})
    assert read_cases(tmp_path, "a.png", columns={"true_count": "n_cups"})[0] == {"a.png": ("cup", 3)}
    assert read_cases(tmp_path, "a.png", ignore_labels=True)[0] == {"a.png": ("cup", None)}


def test_object_selects_a_class_and_other_photos_are_unlabelled(tmp_path):
    tables = {"instances.json": format_coco([(0, 1), (0, 1), (0, 2), (1, 2)])}
    cases, report = read_cases(tmp_path, "a.png b.png c.png", tables, object="People")
    assert cases == {"a.png (person)": ("person", 2), "b.png": ("person", None), "c.png": ("person", None)}
    assert report.left_out.collect() == ()

    assert list(read_cases(tmp_path, "", object=None)[0]) == ["a.png (cup)", "a.png (person)", "b.png (cup)"]
    cases, report = read_cases(tmp_path, "", object="persn")
    assert set(cases.values()) == {("persn", None)}
    assert any("Did you mean 'person'" in note.text for note in report.notes.collect())


def test_missing_object_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match="lists no image"):
        read_cases(tmp_path, "")
    with pytest.raises(InputError, match="Name the object"):
        read_cases(tmp_path, "a.png", object=None)
    with pytest.raises(InputError, match="is one image"):
        read_dataset(tmp_path / "a.png", Options(is_audit=True, object="cup"))
