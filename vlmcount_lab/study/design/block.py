"""One block of a study's design: some images, each asked every prompt under every plan.

A block is made in three steps:

1. Each field is parsed independently, by the parser in its metadata.
2. It has either scenes or custom images, and the fields of the other kind are rejected.
3. Every question must apply to every kind of scene, so that a valid design can be run.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from vlmcount_lab.case import DETAILS, MAX_NEW_TOKENS
from vlmcount_lab.chat_options import Thinking, parse_system_prompt, parse_thinking
from vlmcount_lab.datasets.load_report import ROLES
from vlmcount_lab.datasets.options import DISAMBIGUATION_FIELDS, Options
from vlmcount_lab.errors import InputError
from vlmcount_lab.fitted.scenes import MAX_SCENES
from vlmcount_lab.model_info import DEFAULT_MAX_NEW_TOKENS
from vlmcount_lab.plans import FITTED, PRESETS, Plan
from vlmcount_lab.remedies import BUILT_IN
from vlmcount_lab.stimuli.paper_scenes import STUDY_VALUES
from vlmcount_lab.stimuli.prompts import ANSWER_FORMATS, ASKS_FOR, LADDERS, LEVELS, Prompt, get_axis_ladder
from vlmcount_lab.stimuli.scene_fields import AXES, SCENE_FIELDS
from vlmcount_lab.study.design import sweeps, templates
from vlmcount_lab.study.design.layouts import MAX_PER_BUCKET, PAPER_BUCKETS, Bucket
from vlmcount_lab.study.design.subjects import NO_AXIS, Appearance, Question
from vlmcount_lab.support import validation
from vlmcount_lab.support.formatting import humanize
from vlmcount_lab.support.ranges import parse_integers
from vlmcount_lab.vary import VARIABLES

LOADING_FIELDS = ("columns", "sheet", "encoding", *DISAMBIGUATION_FIELDS)  # how a data set is read
_GENERATED_SCENE_FIELDS = ("axes", "values", "counts", "scene")
_SCENE_ONLY_FIELDS = (*_GENERATED_SCENE_FIELDS, "test_scenes")
_IMAGE_ONLY_FIELDS = ("image_folder", "classes", "max_images", "split", "subset", "audit", *LOADING_FIELDS)
_AUDIT_ONLY_FIELDS = ("object", "ignore_labels", "heatmaps")

_MAX_PROMPTS = 100
_MAX_REMEDIES = 20
_MAX_SEED = 800_000  # so that every layout's seed fits in 32 bits

type FieldParser = Callable[[str, Any], Any]  # (field name, raw value) -> canonical value


def _create_field(reader: FieldParser, default: object = None, **options: Any) -> Any:
    return field(default=default, metadata={"reader": reader}, **options)


def _make_range_parser(low: int, high: int) -> FieldParser:
    return partial(validation.parse_integer, minimum=low, maximum=high)


def _make_choice_parser(options: Collection[str], label: str | None = None) -> FieldParser:
    return partial(validation.parse_choice, options=options, label=label)


def _make_list_parser(read: FieldParser, max_length: int = 1000, *, all_value: object = None) -> FieldParser:
    """Parses one item or a list, without duplicates. The word 'all' expands to `all_value`."""

    def read_list(name: str, value: object) -> object:
        if _is_all(value):
            return all_value
        items = validation.parse_sequence(name, [value] if isinstance(value, str) else value, max_length)
        if not items:
            raise InputError(f"{name} is empty, so there would be nothing to run.")
        return tuple(dict.fromkeys(read(name, item) for item in items))

    return read_list


def _is_all(value: object) -> bool:
    return isinstance(value, str) and validation.canonicalize(value) == "all"


def _parse_presets(name: str, value: object) -> tuple[str, ...]:
    """The list may contain 'all' together with the fitted plan."""
    presets: list[str] = []
    for item in validation.parse_sequence(name, [value] if isinstance(value, str) else value):
        presets += PRESETS if _is_all(item) else [item]
    return _make_list_parser(lambda _, preset: VARIABLES["presets"].parse_value(preset), 20_000)(name, presets)


def _parse_remedy_name(_: str, value: object) -> str:
    """Validates the name's syntax only. `Study.check` validates that the remedy exists."""
    if not isinstance(value, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", validation.canonicalize(value)):
        problem = f"{validation.abbreviate(value)} cannot name a remedy."
        raise InputError(f"{problem} Use up to 40 letters, digits and underscores, and begin with a letter.")
    return validation.canonicalize(value)


def _parse_counts(name: str, value: object) -> tuple[int, ...]:
    return tuple(parse_integers(name, value, int(SCENE_FIELDS["count"].high)))


def _parse_path(name: str, value: object) -> str:
    return validation.parse_text(name, str(value) if isinstance(value, Path) else value).strip()


def _parse_encoding(name: str, value: object) -> str:
    encoding = validation.parse_text(name, value).strip()
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(f'Unknown encoding {validation.abbreviate(encoding)}. Try "Windows-1252".') from error
    return encoding


def _parse_columns(_: str, value: object) -> dict[str, str] | None:
    """An empty name means that the table has no column for that role."""
    if isinstance(value, dict):
        value = {
            "true_count" if validation.canonicalize(str(key)) == "count" else key: name for key, name in value.items()
        }
        if block_fields := [role for role in value if role not in ROLES and role in validation.get_field_names(Block)]:
            raise InputError(f"{block_fields[0]} is not a column. Move its line above [columns].")
    given = validation.parse_section("[columns]", value, ROLES)
    return {
        role: ""
        if name == "" and role not in ("file", "true_count")
        else validation.parse_text(f"[columns] {role}", name)
        for role, name in given.items()
    } or None


class DatasetSource(NamedTuple):
    images: str | None
    options: Options


@dataclass(frozen=True, kw_only=True)
class Block:
    # Scenes. With no `axes`, those of the paper's five, unless there is a `scene` table.
    axes: tuple[str, ...] | None = _create_field(
        _make_list_parser(_make_choice_parser(AXES, "axis"), all_value=tuple(AXES))
    )
    values: tuple[str, ...] | None = _create_field(_make_list_parser(validation.parse_text))  # None: all of each axis
    scene: dict[str, tuple[Any, ...]] | None = _create_field(
        lambda _, table: sweeps.read_scene_table(table), hash=False
    )
    counts: tuple[int, ...] | None = _create_field(_parse_counts)  # replaces the paper's buckets
    images_per_bucket: int = _create_field(_make_range_parser(1, MAX_PER_BUCKET), 10)
    seed: int = _create_field(_make_range_parser(0, _MAX_SEED), 0)
    test_scenes: int | None = _create_field(_make_range_parser(1, MAX_SCENES))  # of the fits' test set

    # Custom images, instead of scenes
    images: str | None = _create_field(_parse_path)  # a table, a file of annotations or a directory
    image_folder: str | None = _create_field(_parse_path)  # where the files that `images` lists are, if not beside it
    classes: tuple[str, ...] | None = _create_field(_make_list_parser(validation.parse_text))  # None: all classes
    max_images: int | None = _create_field(_make_range_parser(1, 10**9))
    columns: dict[str, str] | None = _create_field(_parse_columns, hash=False)  # a table's column for each of `ROLES`
    sheet: str | None = _create_field(validation.parse_text)
    encoding: str | None = _create_field(_parse_encoding)  # of text files without a byte order mark; None: UTF-8
    split: str | None = _create_field(validation.parse_text)  # if set, `images` is a Hugging Face data set
    subset: str | None = _create_field(validation.parse_text)  # that data set's configuration
    answer_is: str | None = _create_field(_make_choice_parser(DISAMBIGUATION_FIELDS["answer_is"]))
    crowds: str | None = _create_field(_make_choice_parser(DISAMBIGUATION_FIELDS["crowds"]))
    bad_rows: str | None = _create_field(_make_choice_parser(DISAMBIGUATION_FIELDS["bad_rows"]))
    outlines: str | None = _create_field(_make_choice_parser(DISAMBIGUATION_FIELDS["outlines"]))

    # An audit of custom images, which need no true counts
    audit: bool | None = _create_field(lambda name, value: validation.parse_boolean(name, value) or None)
    object: str | None = _create_field(lambda name, value: " ".join(validation.parse_text(name, value).split()))
    ignore_labels: bool | None = _create_field(lambda name, value: validation.parse_boolean(name, value) or None)
    heatmaps: bool | None = _create_field(validation.parse_boolean)  # store each answer's heatmap

    # Questions. With neither levels nor typed prompts, each axis's whole ladder.
    prompt_levels: tuple[str, ...] | None = _create_field(
        _make_list_parser(_make_choice_parser(LEVELS, "prompt level"))
    )
    prompts: tuple[str, ...] | None = _create_field(
        _make_list_parser(validation.parse_text, _MAX_PROMPTS, all_value=("all",))
    )
    asks_for: str | None = _create_field(_make_choice_parser(ASKS_FOR))  # which objects the typed prompts ask for
    answer_format: str | None = _create_field(_make_choice_parser(ANSWER_FORMATS))

    # Plans
    presets: tuple[str, ...] = _create_field(_parse_presets, ("baseline",))
    plan: tuple[dict[str, Any], ...] | None = _create_field(
        lambda _, tables: sweeps.read_plan_tables(tables), hash=False
    )
    fitted_is_optional: bool | None = _create_field(validation.parse_boolean)  # skip it if the model has none
    allow_out_of_scope: bool | None = _create_field(validation.parse_boolean, compare=False)  # as in `Plan`

    remedies: tuple[str, ...] | None = _create_field(
        _make_list_parser(_parse_remedy_name, _MAX_REMEDIES, all_value=tuple(BUILT_IN))
    )

    # How the model runs, and what is recorded
    detail: str | None = _create_field(_make_choice_parser(DETAILS))
    # 64 selects the model's default
    max_new_tokens: int = _create_field(_make_range_parser(1, MAX_NEW_TOKENS), DEFAULT_MAX_NEW_TOKENS)
    system_prompt: str | None = _create_field(parse_system_prompt)
    thinking: Thinking | None = _create_field(parse_thinking)  # None: off
    maps: bool = _create_field(validation.parse_boolean, False)
    count_probabilities: bool = _create_field(validation.parse_boolean, True, compare=False)  # may change on resume

    def __post_init__(self) -> None:
        for spec in fields(self):
            if (value := getattr(self, spec.name)) is not None:
                vars(self).update(**{spec.name: spec.metadata["reader"](spec.name, value)})
        if self.images is None:
            self._reject_fields(_IMAGE_ONLY_FIELDS, "is for your own images. Give images too.")
            if self.test_scenes:
                self._reject_fields(_GENERATED_SCENE_FIELDS, "cannot go with test_scenes. Give each its own [[block]].")
            self._resolve_counts()
            self._resolve_axes()
        else:
            self._reject_fields(
                _SCENE_ONLY_FIELDS, "describes scenes, so it cannot go with images. Give each its own [[block]]."
            )
            if self.split is None:
                self._reject_fields(
                    ("subset",), 'selects from a Hugging Face data set. Give split too, as in split = "test".'
                )
        if not self.audit:
            self._reject_fields(_AUDIT_ONLY_FIELDS, "is for an audit. Add the line audit = true.")
        self._check_levels()
        self._check_prompts()
        _ = self.plans  # validates [plan] eagerly

    def to_dict(self) -> dict[str, Any]:
        return validation.to_json_data(self)

    @property
    def setting(self) -> str:
        """The part of an answer id that identifies the generation settings."""
        return f"{self.detail or 'default'}/{self.answer_format or 'default'}/{self.max_new_tokens}"

    @property
    def load_options(self) -> Options:
        return Options(
            image_folder=None if self.image_folder is None else Path(self.image_folder),
            classes=self.classes,
            columns=self.columns or {},
            sheet=self.sheet,
            answer_is=self.answer_is,
            crowds=self.crowds,
            bad_rows=self.bad_rows,
            encoding=self.encoding,
            split=self.split,
            subset=self.subset,
            is_audit=bool(self.audit),
            object=self.object,
            ignore_labels=bool(self.ignore_labels),
        )

    @property
    def source(self) -> DatasetSource:
        return DatasetSource(self.images, self.load_options)

    @property
    def ambiguous_prompts(self) -> list[str]:
        prompts = self.prompts or () if self.images is None else ()
        return [text for text in prompts if not templates.is_target_prompt(text)]

    @cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        if self.images is not None or self.test_scenes:
            return ()
        if self.counts is None:
            return PAPER_BUCKETS
        return tuple(Bucket(is_explicit=True, value=count) for count in self.counts)

    @cached_property
    def appearances(self) -> dict[str, list[Appearance]]:
        if self.images is not None:
            return {}
        if not self.axes:
            combinations = sweeps.expand_scene_table(self.scene or {})
            return {NO_AXIS: [Appearance.from_settings(NO_AXIS, None, settings) for settings in combinations]}
        values = {axis: self.get_axis_values(axis) for axis in self.axes}
        limit = sweeps.MAX_SCENES // sum(map(len, values.values()))
        combinations = sweeps.expand_scene_table(self.scene or {}, limit)
        return {
            axis: [
                Appearance.from_settings(axis, value, settings) for value in values[axis] for settings in combinations
            ]
            for axis in self.axes
        }

    @cached_property
    def plans(self) -> dict[str, Plan | None]:
        """By title. The fitted plan is None here, since it belongs to the model."""
        presets = {name: None if name == FITTED else Plan(name) for name in self.presets}
        return presets | sweeps.expand_plans(self.plan or ())

    def get_axis_values(self, axis: str) -> list[str]:
        return [value for value in STUDY_VALUES[axis] if self.values is None or value in self.values]

    def get_questions(self, axis: str) -> list[Question]:
        levels = self.prompt_levels or ()
        if not levels and not self.prompts:
            if self.images is not None:
                return [Question()]
            levels = self._default_levels[axis]
        return [Question(level=level) for level in levels] + self._typed_questions

    @cached_property
    def _typed_questions(self) -> list[Question]:
        """`asks_for` applies to the ambiguous prompts or, if there are none, to all prompts."""
        applicable = self.ambiguous_prompts or self.prompts or ()
        return [
            Question(template=text, asks_for=self.asks_for if self.asks_for and text in applicable else "targets")
            for text in self.prompts or ()
        ]

    @cached_property
    def _default_levels(self) -> dict[str, tuple[str, ...]]:
        """An axis gets its full ladder, and other scenes one level. Each level must apply to every appearance."""
        defaults = {}
        for axis, appearances in self.appearances.items():
            supported = [level for level in LEVELS[1:] if all(level in appearance.levels for appearance in appearances)]
            if not supported:
                raise InputError("No prompt level tells the targets from the distractors in every scene. Give prompts.")
            defaults[axis] = tuple(supported[:1] if axis == NO_AXIS else supported)
        return defaults

    def _reject_fields(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"{name} {reason}")

    def _resolve_counts(self) -> None:
        """[scene] may also give the counts and the seeds, which choose the layouts."""
        if self.scene and "count" in self.scene:
            if self.counts is not None:
                raise InputError("The counts are given twice: as counts, and as count in [scene].")
            vars(self).update(counts=self.scene.pop("count"))
        if self.scene and "seed" in self.scene:  # more layouts would only repeat these
            vars(self).update(images_per_bucket=1)

    def _resolve_axes(self) -> None:
        if self.axes is None and self.scene is None and self.test_scenes is None:
            vars(self).update(axes=tuple(AXES))
        if self.values is not None:
            vars(self).update(values=tuple(dict.fromkeys(map(self._parse_axis_value, self.values))))
        for axis in self.axes or ():
            if not self.get_axis_values(axis):
                raise InputError(f"values names nothing on the axis {axis}.")
            if axis in (self.scene or {}):
                raise InputError(f"{axis} is in both axes and [scene]. Leave it out of one.")

    def _parse_axis_value(self, name: str) -> str:
        if self.axes is None:
            raise InputError("values chooses among the values of axes. Give axes too, or list the values in [scene].")
        if len(self.axes) == 1:  # an alias such as "square" is unambiguous only on a single axis
            name = VARIABLES[self.axes[0]].parse_value(name)
        known = dict.fromkeys(value for axis in self.axes for value in STUDY_VALUES[axis])
        return validation.parse_choice("value", name, known)

    def _check_levels(self) -> None:
        for level in self.prompt_levels or ():
            if self.images is not None:
                Prompt(level).render(None)
            for axis, appearances in self.appearances.items():
                if axis != NO_AXIS and level not in LADDERS[get_axis_ladder(axis)]:
                    advice = "Give the other axes their own [[block]]."
                    raise InputError(f"The {humanize(axis)} ladder has no level {level}. {advice}")
                for appearance in appearances:
                    if level not in appearance.levels:
                        Prompt(level, ladder=appearance.ladder).render(appearance.sample)

    def _check_prompts(self) -> None:
        if self.asks_for not in (None, "targets"):
            if self.images is not None:
                raise InputError('Only scenes have distractors. With images, asks_for can only be "targets".')
            if self.prompts is None:
                raise InputError("A prompt level always asks for the targets. Give prompts, or omit asks_for.")
        for axis, appearances in self.appearances.items():
            self.get_questions(axis)  # raises if no level applies
            scene_fields = [
                templates.get_scene_fields(appearance.sample) for appearance in appearances
            ]  # validates each
            for template in self.prompts or ():
                templates.fill(template, scene_fields[0])
