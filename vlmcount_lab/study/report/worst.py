"""The answers with the largest errors, each with its thumbnail and its case."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.estimates import Row
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES
from vlmcount_lab.study.report.cells import get_image_key, get_prompt_label
from vlmcount_lab.study.report.factors import format_scene_label
from vlmcount_lab.study.report.row_cases import rebuild_case
from vlmcount_lab.study.report.row_inputs import build_scene
from vlmcount_lab.study.report.runs import StudyRun
from vlmcount_lab.study.running import custom_images
from vlmcount_lab.support.formatting import humanize

MAX_THUMBNAIL_BYTES = 200_000
EXPLANATION = (
    "The wrong answers with the largest relative error, one for each image, and then those with no count. "
    "An image is shown under the baseline if that is wrong too, since some plans break the model on every image."
)


@dataclass(frozen=True)
class WorstCase:
    run: str  # its label
    condition: str  # the image, the prompt and the plan
    true_count: int
    count: int | None
    answer: str
    thumbnail: str | None  # a data: URI
    case: Case | None
    case_error: str | None = None
    image_name: str = ""  # in the data set


def find_worst_cases(runs: Sequence[StudyRun], limit: int = 12, *, read_files: bool = False) -> list[WorstCase]:
    """Up to `limit` for each run.

    A case on the user's own image needs the table that the design names. It is read only with `read_files`, which
    must never be set for a study that somebody else supplied.
    """
    return [_create_worst_case(run, row, read_files) for run in runs for row in select_worst_rows(run.rows, limit)]


def get_worst_case(runs: Sequence[StudyRun], index: int, limit: int = 12) -> Case:
    """The case of one of `find_worst_cases`. This reads the files that the design names."""
    run, row = [(run, row) for run in runs for row in select_worst_rows(run.rows, limit)][index]
    return rebuild_case(run, row, read_files=True)


def select_worst_rows(rows: Sequence[Row], limit: int) -> list[Row]:
    miscounts = [row for row in rows if row["count"] != row["true_count"]]
    miscounts.sort(key=lambda row: (-_compute_error(row), row["id"]))
    per_image: dict[object, Row] = {}
    for row in sorted(miscounts, key=lambda row: row["preset"] != "baseline"):
        per_image.setdefault(get_image_key(row), row)
    return sorted(per_image.values(), key=lambda row: (-_compute_error(row), row["id"]))[:limit]


def _compute_error(row: Row) -> float:
    if row["count"] is None:
        return -math.inf
    return abs(row["count"] - row["true_count"]) / max(row["true_count"], 1)


def format_condition(row: Row) -> str:
    image = (
        row["value"] if row["axis"] == CUSTOM_IMAGES else f"{humanize(format_scene_label(row))}, seed {row['layout']}"
    )
    return " · ".join([image, row.get("prompt") or get_prompt_label(row), humanize(row["preset"])])


def _create_worst_case(run: StudyRun, row: Row, read_files: bool) -> WorstCase:
    condition = format_condition(row)
    case = case_error = None
    try:
        case = rebuild_case(run, row, read_files)
    except InputError as error:
        case_error = str(error)

    thumbnail = read_thumbnail_uri(run, row)
    counts = row["true_count"], row["count"]
    return WorstCase(run.label, condition, *counts, row["answer"], thumbnail, case, case_error, row["value"])


def read_thumbnail_uri(run: StudyRun, row: Row) -> str | None:
    image = read_thumbnail(run, row)
    return f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" if image else None


def read_thumbnail(run: StudyRun, row: Row) -> bytes | None:
    """A JPEG of the answer's image: rendered for a scene, and read from the store for a custom image."""
    if row["axis"] != CUSTOM_IMAGES:
        try:
            return custom_images.encode_thumbnail(build_scene(row).draw().image)
        except InputError:
            return None
    if "image_digest" not in row:
        return None
    path = run.store.get_thumbnail_path(row["image_digest"])
    return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_THUMBNAIL_BYTES else None


def decode_thumbnail(run: StudyRun, row: Row) -> Image.Image | None:
    """None if the thumbnail is missing, corrupt or larger than `THUMBNAIL_SIDE`."""
    try:
        image = Image.open(io.BytesIO(read_thumbnail(run, row) or b""), formats=["JPEG"])
        return image.convert("RGB") if max(image.size) <= custom_images.THUMBNAIL_SIDE else None
    except (OSError, Image.DecompressionBombError):
        return None


def create_placeholder() -> Image.Image:
    return Image.new("RGB", (custom_images.THUMBNAIL_SIDE, 24), "lightgray")
