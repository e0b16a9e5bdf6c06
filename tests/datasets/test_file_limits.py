"""Data set files that are oversized, of the wrong type or malformed."""

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from tests.datasets.table_helpers import GENERIC
from tests.study_helpers import record_inputs
from vlmcount_lab import InputError
from vlmcount_lab.datasets.options import MAX_BYTES


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.xlsx", "t.xml"])
def test_oversized_file_is_rejected_before_reading(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 1,024 MB"):
        record_inputs(tmp_path / name)


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.xml", "t.json", "t.zip"])
def test_wrong_file_type_is_rejected(table, name):
    with pytest.raises(InputError, match=name):
        record_inputs(table("file,count\na.png,3", name))


def test_workbook_with_distant_cell_opens(table, tmp_path):
    """The bounding box has 17 billion cells."""
    book = openpyxl.Workbook()
    for row in (["file", "count"], ["a.png", 3], ["b.png", 0]):
        book.active.append(row)
    book.active["XFD5000"] = book.active["C1048576"] = "note"
    book.save(tmp_path / "t.xlsx")
    assert record_inputs(tmp_path / "t.xlsx") == [(1, GENERIC, 3), (2, GENERIC, 0)]


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("in_list", [False, True])
def test_parquet_bomb_is_rejected(table, tmp_path, in_list, store_schema):
    notes = pyarrow.DictionaryArray.from_arrays([0] * 10_000, ["x" * 10_000_000])
    if in_list:
        notes = pyarrow.ListArray.from_arrays([0, 10_000], notes)
    columns = {"file": ["a.png"] * len(notes), "count": [1] * len(notes), "note": notes}
    parquet.write_table(
        pyarrow.table(columns), tmp_path / "t.parquet", compression="zstd", store_schema=store_schema,
        write_statistics=False, dictionary_pagesize_limit=2**30,
    )  # fmt: skip
    with pytest.raises(InputError, match=r"expands to more than 12[89] MB"):
        record_inputs(tmp_path / "t.parquet")


@pytest.mark.parametrize("left", ["inf", "nan", "1e999"])
def test_cvat_mask_with_non_finite_offset_is_rejected(table, left):
    mask = f'<mask label="cell" rle="0,1" left="{left}" top="0" width="1" height="1"/>'
    with pytest.raises(InputError, match=r"a\.png has a corrupt entry"):
        record_inputs(
            table(f'<annotations><image name="a.png" width="32" height="24">{mask}</image></annotations>', "t.xml")
        )
