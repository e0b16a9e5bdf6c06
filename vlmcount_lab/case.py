"""The input of one run: an image, a prompt, an attention intervention and map options."""

import os
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from vlmcount_lab import case_migrations
from vlmcount_lab.chat_options import ChatOptions, Thinking, parse_system_prompt, parse_thinking
from vlmcount_lab.display import overlays
from vlmcount_lab.display.blocks import Block, Pictures, Table, Tile
from vlmcount_lab.display.records import Displayed, format_short_repr
from vlmcount_lab.errors import InputError, LabError
from vlmcount_lab.map_options import ENCODER_MAP, MapOptions
from vlmcount_lab.model_info import ModelInfo
from vlmcount_lab.plans import Plan
from vlmcount_lab.scoring.parsing.pointing import asks_to_point
from vlmcount_lab.stimuli import images, prompts
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.stimuli.scene import Scene
from vlmcount_lab.stimuli.stimulus import Stimulus
from vlmcount_lab.support import file_writing, structured_text, validation
from vlmcount_lab.support.field_types import Choice, Parser, Range, validated_dataclass
from vlmcount_lab.support.formatting import format_number

DETAILS = {"low": 64, "medium": 400, "native": 4096}  # image token budgets
MAX_NEW_TOKENS = 8192
THINKING_MAX_NEW_TOKENS = 2048  # the default for a model that reasons before it answers, or is asked to point
_DEFAULT_PROMPT = Prompt()  # a sentinel: the case then takes the first level that suits its scene


def get_default_max_new_tokens(question: str | None, model_default: int) -> int:
    """The default max_new_tokens for a typed question, or for a ladder's. Each point takes some twenty tokens."""
    return THINKING_MAX_NEW_TOKENS if asks_to_point(question or "") else model_default


def get_default_detail(device: str) -> str:
    return "low" if device == "cpu" else "medium"


@validated_dataclass(repr=False)
class Case(Displayed):
    """Each part may also be given as a dict. A text stands for a typed prompt, a preset, or an image's path."""

    # With no image either, the default scene
    scene: (
        Annotated[Scene, Parser(lambda value: value if isinstance(value, Scene) else Scene.from_dict(value))] | None
    ) = None
    image: Annotated[ImageSource, Parser(lambda value: _parse_image(value))] | None = None  # also a PIL image or array
    prompt: Annotated[Prompt, Parser()] = _DEFAULT_PROMPT
    plan: Annotated[Plan, Parser(lambda value: _parse_plan(value))] = field(default_factory=Plan)
    detail: Annotated[str, Choice(DETAILS)] | None = None  # None: low on a CPU, medium on a GPU
    # None: 64, and more for a model that thinks first or is asked to point
    max_new_tokens: Annotated[int, Range(1, MAX_NEW_TOKENS)] | None = None
    maps: Annotated[MapOptions, Parser(lambda value: _parse_part(MapOptions, "maps", value))] = field(
        default_factory=MapOptions
    )
    # None: the chat template's own, if it has one
    system_prompt: Annotated[str | None, Parser(partial(parse_system_prompt, "system_prompt"))] = None
    thinking: Annotated[Thinking, Parser(partial(parse_thinking, "thinking"))] = False  # the chat template's switch

    def __post_init__(self) -> None:
        if self.scene is not None and self.image is not None:
            raise InputError("A case has a scene or an image, not both.", field="image")
        scene = None if self.image else self.scene or Scene()
        vars(self).update(scene=scene, prompt=_parse_prompt(self.prompt, scene))
        self.prompt.render(self.scene)  # raises for an unavailable level
        if self.scene and self.scene.own_true_count is not None and self.prompt.text is None:
            message = "A scene takes its own true_count only with a typed prompt. A level asks for all its objects."
            raise InputError(message, field="true_count")
        if self.image and self.prompt.asks_for not in (None, "targets"):
            message = "Only a scene has distractors. With your own image, give the question's true count and its mask."
            raise InputError(message, field="asks_for")
        if self.maps.explain == "true_count" and self.true_count is None:
            advice = "Give true_count." if self.image else "Give asks_for or true_count."
            raise InputError(f"Maps can explain the true count only when there is one. {advice}", field="true_count")

    @property
    def source(self) -> Scene | ImageSource:
        return self.image or self.scene or Scene()

    @property
    def chat_options(self) -> ChatOptions:
        return ChatOptions(self.system_prompt, self.thinking)

    @property
    def asks_for(self) -> str | None:
        """Which objects the question asks for. None for a typed question that does not specify it."""
        return "targets" if self.prompt.text is None else self.prompt.asks_for

    @property
    def own_true_count(self) -> int | None:
        """The true count that the user gave."""
        return self.scene.own_true_count if self.scene else self.source.true_count

    @property
    def true_count(self) -> int | None:
        """The right answer to this question about this picture, if it is known."""
        if self.own_true_count is None and self.scene and self.asks_for:
            return self.scene.count_objects(self.asks_for)
        return self.own_true_count

    @property
    def has_mask(self) -> bool:
        """Whether it is known which pixels the question asks for."""
        return self.image.mask is not None if self.image else self.asks_for is not None

    @property
    def true_count_note(self) -> str:
        """Which count the answer is scored against, and where that comes from."""
        if self.true_count is None:
            if self.image:
                return "The image has no true count, so the answer is not scored."
            return "The answer is not scored until you say what your question asks for."
        scored = f"The answer is scored against {self.true_count}"
        if self.scene is None:
            return f"{scored}, the true count given with the image."
        if self.own_true_count is not None:
            return f"{scored}, the true count given with the question."
        if self.asks_for == "distractors":
            return f"{scored}, the number of distractors."
        if not self.scene.distractor_count:
            return f"{scored}, the number of objects drawn."
        return (
            f"{scored}, the number of objects drawn {'with' if self.asks_for == 'all' else 'without'} the distractors."
        )

    def stimulus(self) -> Stimulus:
        """The image, with the mask of what the question asks for. `Lab.stimulus` also makes SAM masks."""
        source = self.source
        if isinstance(source, ImageSource):
            return source.load()
        if self.asks_for is None:
            return replace(source.draw(), labels=None, true_count=self.true_count)
        return source.draw(self.asks_for)

    def blocks(self) -> list[Block]:
        properties = {
            "Image": format_short_repr(self.source),
            "True count": format_number(self.true_count, "d"),
            "Prompt": self.prompt.render(self.scene),
            "Intervention": self.plan.title,
            "Image token budget": self.detail or "the model's default",
        }
        properties |= {
            name.replace("_", " ").capitalize(): str(value) for name, value in self.chat_options.to_dict().items()
        }
        if self.prompt.text is None and self.prompt.answer_format is None:
            properties["Answer format"] = "the model's default, which may change the prompt's last sentence"
        try:
            image, _ = overlays.render_layers(self.stimulus(), overlays.TILE_PIXELS)
        except LabError as error:
            return [str(error), Table.from_mapping(properties)]
        return [Table.from_mapping(properties), Pictures([Tile("The image", image)])]

    def with_prompt(self, prompt: Prompt | str) -> "Case":
        """Another question about the same image, without what was given for the old question.

        A chosen token belongs to the old response. A true count and an image's mask stay only between levels, which all
        ask for the same objects. `with_mask_of` restores the mask.
        """
        prompt = _parse_prompt(prompt, self.scene)
        if replace(prompt, asks_for=None) == replace(self.prompt, asks_for=None):
            case = self
        elif prompt.text == self.prompt.text:
            case = replace(self, maps=replace(self.maps, token=None))
        else:
            case = replace(self._clear_annotations(), image=self.image and self.image.without_annotations())
        if case.own_true_count is None and prompt.text is not None and prompt.asks_for is None:
            case = replace(case, maps=replace(case.maps, explain="answer"))  # it has no true count to explain
        return replace(case, prompt=prompt)

    def with_mask_of(self, other: "Case") -> "Case":
        """This case with the mask and clicks of `other`, if both have the same image. Otherwise it is unchanged."""
        if self.image is None or other.image is None or self.image.path != other.image.path:
            return self
        return replace(self, image=replace(other.image, true_count=self.image.true_count))

    def with_scene(self, scene: Scene) -> "Case":
        """The same question about another scene, without what was given for the old image."""
        if self.scene and replace(scene, mask=self.scene.mask) == self.scene:
            return replace(self, scene=scene)
        prompt = prompts.adapt_prompt(self.prompt, scene)
        return replace(self._clear_annotations(), scene=replace(scene, own_true_count=None), image=None, prompt=prompt)

    def _clear_annotations(self) -> "Case":
        """Without the user's true count, and with maps of the answer."""
        return replace(
            self,
            scene=self.scene and replace(self.scene, own_true_count=None),
            image=self.image and replace(self.image, true_count=None),
            maps=replace(self.maps, explain="answer", token=None),
        )

    def allow_out_of_scope(self) -> "Case":
        """This case, permitted to run a fitted plan outside that plan's scope.

        Experiments and remedies use it for the variants that they derive from a case that the lab has accepted.
        """
        if self.plan.head_factors is None:
            return self
        return replace(self, plan=replace(self.plan, allow_out_of_scope=True))

    def baseline(self) -> "Case":
        """The same case with no strategy on any layer."""
        return replace(self, plan=Plan(tau=self.plan.tau))

    @classmethod
    def from_dict(cls, data: object, folder: str | Path | None = None) -> "Case":
        """Read a case. Image paths are relative to `folder`, or else to the working directory."""
        entries = validation.parse_section("the case", data, ["format", *validation.get_field_names(cls)])
        version = validation.check_format("case", entries.pop("format", validation.FORMAT_VERSION))
        case = cls(**case_migrations.migrate_case(entries, version))
        return case if folder is None else case.with_paths(lambda path: str(_resolve_path(Path(folder), path)))

    @classmethod
    def load(cls, path: str | Path) -> "Case":
        """Read a case file, or the case inside a result file."""
        data = structured_text.read_json(Path(path))
        if isinstance(data, dict) and "case" in data and "answer" in data:
            data = data["case"]
        return cls.from_dict(data, Path(path).parent)

    def to_dict(self) -> dict[str, Any]:
        return validation.to_json_data(
            {
                "format": validation.FORMAT_VERSION,
                "image" if self.image else "scene": self.source.to_dict(),
                "prompt": self.prompt.to_dict(),
                "plan": self.plan,
                "detail": self.detail,
                "max_new_tokens": self.max_new_tokens,
                "maps": self.maps,
            }
            | self.chat_options.to_dict()
        )

    def save(self, path: str | Path) -> None:
        """Write the case as JSON. An image or mask from memory goes beside it, as NAME.image.png or NAME.mask.png."""
        path = Path(path)
        directory = path.resolve().parent
        case = self.with_paths(lambda file: Path(os.path.relpath(Path(file).resolve(), directory)).as_posix())
        contents: dict[str, str | bytes] = {}
        if (image := case.image) and image.held:
            stimulus = self.stimulus()
            if images.is_in_memory(image.path):
                image = replace(image, path=f"{path.stem}.image.png")
                contents[image.path] = images.encode_png(stimulus.pixels)
            if images.is_in_memory(image.mask) and stimulus.labels is not None:
                image = replace(image, mask=f"{path.stem}.mask.png")
                contents[str(image.mask)] = images.encode_png(stimulus.labels)
            case = replace(case, image=image)
        contents[path.name] = structured_text.format_json(case.to_dict())
        file_writing.write_atomically(path.parent, contents)

    def with_paths(self, transform: Callable[[str], str]) -> "Case":
        """The same case with each file path passed through `transform`."""
        if self.image is None:
            return self
        names = {"path": self.image.path, "mask": self.image.mask}
        paths: dict[str, Any] = {part: transform(str(name)) for part, name in names.items() if images.is_file(name)}
        return replace(self, image=replace(self.image, **paths))


def with_encoder_map(case: Case, info: ModelInfo) -> Case:
    """`case` with Encoder Grad-CAM, if the model supports it. The page, `explain` and audits lead with that map."""
    if ENCODER_MAP in info.unsupported:
        return case
    return replace(case, maps=replace(case.maps, extra=(*case.maps.extra, ENCODER_MAP)))


def _parse_part(part_type: Any, name: str, value: object) -> Any:
    if isinstance(value, part_type):
        return value
    return part_type() if value is None else validation.parse_dataclass(part_type, name, value)


def _parse_image(value: Any) -> ImageSource:
    if isinstance(value, ImageSource):
        return value
    if isinstance(value, str | os.PathLike) or images.is_image_data(value):
        return ImageSource(value)
    return ImageSource.from_dict(value)


def _parse_prompt(value: object, scene: Scene | None) -> Prompt:
    if value is None or value is _DEFAULT_PROMPT:
        value = {}
    if isinstance(value, str):
        return Prompt(level=value) if prompts.is_level(value) else Prompt(text=value)
    prompt = _parse_part(Prompt, "prompt", value)
    if isinstance(value, Mapping) and "level" not in validation.parse_section(
        "prompt", value, validation.get_field_names(Prompt)
    ):
        return replace(prompt, level=prompts.adapt_prompt(prompt, scene).level)
    return prompt


def _parse_plan(value: object) -> Plan:
    return Plan(preset=value) if isinstance(value, str) else _parse_part(Plan, "plan", value)


def _resolve_path(directory: Path, path: str) -> Path:
    """Paths typed on Windows use backslashes."""
    return directory / (path if os.path.exists(directory / path) else path.replace("\\", "/"))
