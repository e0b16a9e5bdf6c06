"""What varied in a study: its plans, prompts, scene fields, run settings and the columns of its table of images."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from vlmcount_lab.datasets.path_resolution import is_url
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.estimates import Row
from vlmcount_lab.stimuli.scene_fields import AXES, SCENE_FIELDS
from vlmcount_lab.study.design import sweeps
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, NO_AXIS, TEST_SCENE
from vlmcount_lab.study.report.cells import format_setting, get_prompt_label
from vlmcount_lab.study.report.row_inputs import build_scene, get_question, get_target_count
from vlmcount_lab.support.formatting import format_value

_MAX_COLUMNS = 12
_MAX_GROUPS = 100
_SMALL_GROUP_COUNT = 5
_MAX_LABEL_LENGTH = 60
_PROVENANCE_COLUMN = re.compile(
    r"(^|_)(licen[cs]es?|copyright|rights|credits?|attribution|authors?|owner|photographer|url|link|sampled)(_|$)"
)
_DEFAULTS = {name: field.default for name, field in SCENE_FIELDS.items() if name not in ("count", "seed")}


@dataclass(frozen=True)
class DesignFactor:
    """Something that the design varies on one layout, so that its values can be compared in pairs."""

    name: str
    label: str
    get_value: Callable[[Row], str | None]  # None where it does not apply
    order: tuple[str, ...]  # as the design lists its values

    def get_other_conditions(self, row: Row) -> Hashable:
        """Equal for answers that differ in this factor and in their image alone."""
        conditions = {"plan": row["preset"], "prompt": get_prompt_label(row), "setting": format_setting(row)}
        conditions["axis"] = row["axis"]
        conditions |= get_scene_conditions(row)
        if self.name != "size" and row["axis"] != CUSTOM_IMAGES:  # a sweep of size keeps the positions of its largest
            conditions["layout_size"] = row.get("scene", {}).get("layout_size") or conditions["size"]
        if self.name == "prompt":  # a typed prompt has no answer format
            conditions["setting"] = row["detail"], row["max_new_tokens"]
        conditions.pop(self.name, None)
        return tuple(conditions.items())

    def get_pair_key(self, row: Row) -> Hashable:
        image = row["value"] if row["axis"] == CUSTOM_IMAGES else get_target_count(row)
        return self.get_other_conditions(row), row["layout"], image

    def find_confounds(self, row: Row, partner: Row) -> list[str]:
        """What else differs between the two sides of a pair, because it follows from this factor."""
        if self.name not in SCENE_FIELDS:
            return []
        confounds = [] if _has_same_positions(row, partner) else ["the objects' positions"]
        if get_question(row) != get_question(partner):
            confounds.append("the question's wording")
        return confounds

    def select_reference(self, values: set[str]) -> str:
        """The value that differences are taken from. One that the design does not list is a default that it implies."""
        return min(values, key=lambda value: (self.order.index(value) if value in self.order else -1, value))


def get_scene_conditions(row: Row) -> dict[str, object]:
    """Every scene setting except the layout. The axis represents the paper's fixed settings for it."""
    if row["axis"] == CUSTOM_IMAGES:
        return {}
    on_axis = {row["axis"]: row["value"]} if row["axis"] in AXES else {}
    return _DEFAULTS | on_axis | {name: value for name, value in row.get("scene", {}).items() if name in _DEFAULTS}


def format_scene_label(row: Row) -> str:
    """A label that distinguishes the row's kind of image within its study."""
    if row["axis"] == CUSTOM_IMAGES:
        return "your images"
    if row["value"] == TEST_SCENE:  # no two are alike
        return "test scenes"
    settings = {name: value for name, value in row.get("scene", {}).items() if name in _DEFAULTS}
    if row["axis"] != NO_AXIS:
        settings = {row["axis"]: row["value"]} | settings
    return sweeps.format_settings(settings) or "plain"


def list_design_factors(studies: Sequence[Study]) -> list[DesignFactor]:
    """Every factor that these designs could vary, but for the plan."""
    blocks = [block for study in studies for block in study.blocks]
    levels = [level for block in blocks for level in block.prompt_levels or ()]
    typed = [text for block in blocks for text in block.prompts or ()]
    factors = []
    for name in _DEFAULTS:
        design_values = [value for block in blocks for value in (block.scene or {}).get(name, ())]
        design_values += [
            value for block in blocks if name in (block.axes or ()) for value in block.get_axis_values(name)
        ]
        if design_values:
            order = tuple(format_value(value) for value in design_values)
            factors.append(DesignFactor(name, SCENE_FIELDS[name].label.lower(), partial(_get_scene_value, name), order))
    factors.append(DesignFactor("prompt", "prompt", get_prompt_label, (*levels, *typed)))
    factors.append(DesignFactor("setting", "detail, format and length", format_setting, ()))
    return factors


def select_grouping_columns(rows: Sequence[Row], requested: Sequence[str] = ()) -> dict[str, str]:
    """The columns of the table of images that sort them into groups, by a name that is safe in a file's.

    A column with a long text or another value on every line, such as an id, or one about provenance, such as a licence,
    is taken only if `requested`.
    """
    by_image = {row["value"]: row["columns"] for row in rows if "columns" in row}
    values: dict[str, set[str]] = {}
    for columns in by_image.values():
        for name, value in columns.items():
            values.setdefault(name, set()).add(value)

    def is_categorical(name: str) -> bool:
        repeats = len(values[name]) <= _SMALL_GROUP_COUNT or len(values[name]) <= min(len(by_image) / 2, _MAX_GROUPS)
        if _PROVENANCE_COLUMN.search(name) or any(is_url(value) for value in values[name]):
            return False
        return len(values[name]) > 1 and repeats and max(map(len, values[name])) <= _MAX_LABEL_LENGTH

    categorical = [name for name in values if is_categorical(name)]
    selected = [name for name in requested if name in values] + categorical[:_MAX_COLUMNS]
    columns_by_name: dict[str, str] = {}
    for name in dict.fromkeys(selected):
        safe_name = re.sub(r"[^a-z0-9]+", "_", name)[:40]
        columns_by_name[safe_name if safe_name not in columns_by_name else f"{safe_name}_{len(columns_by_name)}"] = name
    return columns_by_name


def _has_same_positions(row: Row, partner: Row) -> bool:
    try:
        return build_scene(row).objects() == build_scene(partner).objects()
    except InputError:
        return False


def _get_scene_value(name: str, row: Row) -> str | None:
    if row["axis"] == CUSTOM_IMAGES:
        return None
    conditions = get_scene_conditions(row)
    value = conditions[name]
    if SCENE_FIELDS[name].group == "distractors" and name != "distractor_count" and not conditions["distractor_count"]:
        return None  # absent distractors have no appearance
    return "the objects'" if value is None else format_value(value)
