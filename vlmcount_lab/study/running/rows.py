"""One line of a study's answers file.

People pass these files through pandas and editors, which write 4.0 for 4 and null for what a line lacks, or change the
letter case. All of that reads as the clean line does, since a label that differed would drop its answer out of a pair.
"""

import math
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vlmcount_lab.case import DETAILS
from vlmcount_lab.completion import Completion
from vlmcount_lab.errors import InputError
from vlmcount_lab.plans import PRESETS
from vlmcount_lab.remedies.aggregation import Aggregation
from vlmcount_lab.stimuli.prompts import ANSWER_FORMATS, ASKS_FOR, LEVELS
from vlmcount_lab.stimuli.scene_fields import AXES, SCENE_FIELDS
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, NO_AXIS
from vlmcount_lab.study.running.heatmaps import StoredHeatmap
from vlmcount_lab.support import validation

TYPED = "typed"  # the prompt level and the answer format of a typed prompt, which has neither
type Row = dict[str, Any]  # a `StoredAnswer` as plain data, which is what tables and pandas take

_PRESET_NAMES = {validation.canonicalize(name): name for name in PRESETS}
_NULLABLE_FIELDS = ("count", "answer")
_SCENE_SETTINGS = SCENE_FIELDS | {"layout_size": SCENE_FIELDS["size"]}


def _coerce_text(value: object) -> object:
    """pandas reads a column of answers such as "4" as numbers, and an empty one as missing."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float):
        return str(value)
    return "" if value is None else value


def _normalize_plan_name(value: object) -> object:
    if not isinstance(value, str) or value in PRESETS:
        return value
    return _PRESET_NAMES.get(validation.canonicalize(value), value.strip().lower())


_Text = Annotated[str, BeforeValidator(_coerce_text)]
_Digest = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]
_Count = Annotated[int, Field(ge=0, lt=10**12)]


class StepResponse(BaseModel):
    """The arguments that `parse_count` needs for one step of a remedy."""

    prompt: _Text
    answer: _Text
    cut_off: bool = False
    in_thought: bool = False


class StoredAnswer(BaseModel):
    id: Annotated[str, AfterValidator(str.strip)]
    axis: Annotated[str, validation.create_choice_validator("axis", (*AXES, NO_AXIS, CUSTOM_IMAGES))]
    value: _Text  # on that axis; or the scene's settings; or the image's name
    layout: int  # answers that share it are resampled together: the scene's seed, or a number made from the pixels
    prompt_level: Annotated[str, validation.create_choice_validator("prompt level", (*LEVELS, TYPED))]
    preset: Annotated[str, BeforeValidator(_normalize_plan_name)]  # or the title of any other plan
    detail: Annotated[str, validation.create_choice_validator("detail", DETAILS)]
    answer_format: Annotated[str, validation.create_choice_validator("answer format", (*ANSWER_FORMATS, TYPED))]
    max_new_tokens: int
    unlabelled: bool | None = None  # an audit's answer about an image with no true count
    true_count: _Count | None = Field(None, validate_default=True)
    count: Annotated[int, Field(ge=0, lt=10**300)] | None  # None when unparsable
    answer: _Text
    cut_off: bool = False
    # The fields below are written only when they are set.
    plan_key: Annotated[str, AfterValidator(str.lower)] | None = None  # the identity of a plan that is no preset
    remedy: Annotated[str, AfterValidator(validation.canonicalize)] | None = None  # its `answer` is then empty
    step_counts: list[Annotated[int, Field(ge=0)] | None] | None = None  # of each answer that the remedy asked for
    step_responses: list[StepResponse] | None = None
    aggregation: Aggregation | None = None  # how a built-in remedy computed `count` from `step_counts`
    steps_digest: _Digest | None = None  # of what it asked
    image_tokens: _Count | None = None  # in all that was asked
    completions: list[Completion] | None = None  # of a served model's answer, or of each step of a remedy
    in_thought: bool | None = None  # the chat template opened a reasoning block, so the response began inside it
    asks_for: Annotated[str, validation.create_choice_validator("asks_for", ASKS_FOR)] | None = None  # None: targets
    expected_count: FiniteFloat | None = None
    true_count_probability: FiniteFloat | None = None
    count_probability: Annotated[float, Field(ge=0, le=1)] | None = None  # in an audit
    heatmap: StoredHeatmap | None = None  # in an audit
    maps: dict[str, dict[str, FiniteFloat | None]] | None = None  # each map's scores
    template: str | None = None  # a typed prompt, as the design gives it
    prompt: str | None = None  # the same as it was sent
    scene: dict[str, Any] | None = None  # the count, and the settings from [scene]
    columns: dict[str, _Text] | None = None  # the image's other columns in its table
    image_digest: _Digest | None = None
    mask_digest: _Digest | None = None
    warnings: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        entries = {}
        for key, value in data.items():
            name = key if key in cls.model_fields else validation.canonicalize(key)
            is_null = value is None or (isinstance(value, float) and math.isnan(value))
            if not is_null or name in _NULLABLE_FIELDS:
                entries[name] = None if is_null else value
        return entries

    @field_validator("true_count")
    @classmethod
    def _require_true_count(cls, true_count: int | None, info: ValidationInfo) -> int | None:
        if true_count is None and not info.data.get("unlabelled"):
            raise ValueError("Field required")
        return true_count

    @field_validator("maps", mode="before")
    @classmethod
    def _normalize_map_names(cls, maps: Any) -> Any:
        if not isinstance(maps, dict):
            return maps
        return {validation.canonicalize(key): _normalize_score_names(scores) for key, scores in maps.items() if scores}

    @field_validator("scene")
    @classmethod
    def _validate_scene(cls, scene: dict[str, Any]) -> dict[str, Any]:
        settings = validation.parse_section("scene", scene, _SCENE_SETTINGS)
        return {name: field.parse(settings[name]) for name, field in _SCENE_SETTINGS.items() if name in settings}

    @model_validator(mode="after")
    def _normalize_value(self) -> "StoredAnswer":
        if self.axis in AXES and self.value not in AXES[self.axis]:
            self.value = SCENE_FIELDS[self.axis].parse(self.value)
        return self

    def to_row(self) -> Row:
        row = {name: value for name, value in self if value is not None or name == "count"}
        if self.step_responses is not None:
            row["step_responses"] = [step.model_dump() for step in self.step_responses]
        if self.heatmap is not None:
            row["heatmap"] = self.heatmap.model_dump()
        return row


def read_row(data: dict[str, Any], location: str) -> Row:
    try:
        return StoredAnswer.model_validate(data).to_row()
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0] if problem["loc"] else "value"  # the one check that spans fields
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        advice = "Delete that line, and the study will run it again."
        raise InputError(f"{location} lacks a valid '{name}' ({reason}). {advice}") from error


def get_status(row: Row) -> str | None:
    """The status of a served model's answer. None for a local model's, and for a remedy's count."""
    return row["completions"][0].get("status") if row.get("completions") and "remedy" not in row else None


def normalize_id(answer_id: str) -> str:
    return answer_id.casefold()


def _normalize_score_names(scores: Any) -> Any:
    if not isinstance(scores, dict):
        return scores
    return {validation.canonicalize(name): None if score != score else score for name, score in scores.items()}
