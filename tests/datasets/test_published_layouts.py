"""Public data sets, in the layouts in which they are published."""

import base64
import hashlib
import json

import pytest

from tests.datasets.table_helpers import EACH, encode_image, write_parquet
from tests.study_helpers import get_load_report, record_inputs, save_image
from vlmcount_lab import InputError


def test_countbenchqa(tmp_path):
    rows = [
        {"image": image, "text": "two cups", "question": "How many cups?", "number": 2}
        for image in (
            {"bytes": encode_image(7), "path": None},
            None,
            {"bytes": encode_image(9, "JPEG"), "path": "x.jpg"},
        )
    ]
    path = write_parquet(tmp_path / "test.parquet", rows)
    assert record_inputs(path) == [(7, "How many cups?", 2), (9, "How many cups?", 2)]
    assert [warning.examples for warning in get_load_report(path).left_out] == [("row 2",)]


def test_sharded_countqa(tmp_path):
    for shard in range(2):
        row = {
            "image": {"bytes": encode_image(shard), "path": "image.jpeg"},
            "questions": ["How many pens?", "How many caps?"],
            "answers": ["12", str(shard)],
            "objects": ["caps", "pens"],  # not in the order of the questions
            "categories": ["Office"],
            "is_focused": True,
            "full_config": '{"QA": [{"question": "How many pens?"}]}',
        }
        write_parquet(tmp_path / f"CountQA/data/test-0000{shard}-of-00002.parquet", [row])
    right = [(0, "How many pens?", 12), (0, "How many caps?", 0), (1, "How many pens?", 12), (1, "How many caps?", 1)]
    assert record_inputs(tmp_path / "CountQA") == right


def test_pixmo_count_resolves_downloads_and_reports_dead_links(tmp_path):
    urls = ["https://a.example/x/my%20cars.png?w=9", "https://a.example/1.png", "https://b.example/1.png"]
    urls += ["https://c.example/gone.png"]
    names = ["my cars.png", hashlib.sha256(urls[1].encode()).hexdigest(), "0002.png"]
    (tmp_path / "saved").mkdir()
    for shade, name in enumerate(names):
        (tmp_path / "saved" / name).write_bytes(encode_image(shade))
    rows = [
        {"image_url": url, "image_sha256": hashlib.sha256(encode_image(n)).hexdigest(), "count": n, "label": "cars"}
        | {"points": {"x": [], "y": []}}
        for n, url in enumerate(urls)
    ]
    path = write_parquet(tmp_path / "test.parquet", rows)
    question = "Count the cars in this image. Answer with a number."
    assert record_inputs(path, 'image_folder = "saved"') == [(n, question, n) for n in range(3)]
    assert get_load_report(path, 'image_folder = "saved"').left_out[0].examples == (urls[3],)
    with pytest.raises(InputError, match=r"4 links with no image here.* image_folder"):
        record_inputs(path)


def test_vlmevalkit(table):
    first, second = (base64.b64encode(encode_image(shade, kind)).decode() for shade, kind in ((7, "JPEG"), (9, "PNG")))
    rows = [
        "index\timage\tquestion\tA\tB\tC\tanswer\tcategory",
        f"10\t{first}\tHow many cats?\t1\t4\t\tB\tcounting",
        f"11\tdata:image/png;base64,{second}\tHow many dogs?\ttwo\tfive\tsix\tA\tcounting",
        "12\t10\tHow many hats?\t0\t1\t2\tA\tcounting",
        "13\t10\tWhat colour?\tred\tblue\t\tA\tcolour",
    ]
    path = table("\n".join(rows), "set.tsv")
    assert record_inputs(path) == [(7, "How many cats?", 4), (7, "How many hats?", 0), (9, "How many dogs?", 2)]
    assert get_load_report(path).left_out[0].examples == ("line 5: What colour?",)


def test_vlmevalkit_after_spreadsheet_with_dangling_reference(table):
    image = base64.b64encode(encode_image(7)).decode()
    text = f"Index,Image,Question,A,B,Answer\n1.0,{image},Cats?,1,4,B\n2.0,1,Hats?,0,1,A"
    assert record_inputs(table(text)) == [(7, "Cats?", 4), (7, "Hats?", 0)]
    with pytest.raises(InputError, match="9: Cannot read"):
        record_inputs(table(text + "\n3.0,9,Dogs?,0,1,A"))


def test_emoji_count_and_fsc_147(tmp_path):
    save_image(tmp_path / "emoji/images/0.png", 1)
    rows = [{"image_file": "0.png", "object_of_interest": "cactus", "answer": 31}]
    (tmp_path / "emoji/annotation.json").write_text(json.dumps(rows))
    assert record_inputs(tmp_path / "emoji") == [(1, EACH.format("cactus"), 31)]

    entries = {}
    for number in (2, 3):
        save_image(tmp_path / f"fsc/images_384_VarV2/{number}.png", number)
        entries[f"{number}.png"] = {"H": 9, "img_path": f"/nfs/{number}.png", "points": [[1.5, 2]] * (number + 5)}
    (tmp_path / "fsc/annotation_FSC147_384.json").write_text(json.dumps(entries))
    (tmp_path / "fsc/ImageClasses_FSC147.txt").write_text("2.png\tsea shells\n3.png\tgrapes\n")
    (tmp_path / "fsc/Train_Test_Val_FSC_147.json").write_text('{"test": ["2.png"], "train": ["3.png"]}')
    counted = [(2, "sea shells?", 7), (3, "grapes?", 8)]
    assert record_inputs(tmp_path / "fsc", 'prompts = ["{object}?"]') == counted
    assert record_inputs(tmp_path / "fsc", 'prompts = ["{object} {split}"]\nclasses = ["Grapes"]') == [
        (3, "grapes train", 8)
    ]
