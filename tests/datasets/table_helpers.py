"""The default prompts, and writers of test files."""

import io

import pyarrow
from PIL import Image
from pyarrow import parquet

EACH = "Count each {} in this image. Answer with a number."
GENERIC = "Count the number of distinct objects in this image. Answer with a number."


def encode_image(shade, kind="PNG"):
    buffer = io.BytesIO()
    Image.new("L", (32, 24), shade).save(buffer, kind)
    return buffer.getvalue()


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
