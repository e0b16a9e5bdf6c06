"""A study's design: its blocks, its file format and its validation (paper, section 3.1).

Parsing a design never opens a file that it names. Only `datasets` and its callers do.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import tomlkit
from more_itertools import map_reduce

from vlmcount_lab import remedies
from vlmcount_lab.case import Case
from vlmcount_lab.datasets.example import Dataset
from vlmcount_lab.datasets.load_report import DatasetSummary
from vlmcount_lab.datasets.path_resolution import is_hub_name, locate
from vlmcount_lab.errors import InputError
from vlmcount_lab.models.catalog import canonicalize_name
from vlmcount_lab.plans import PRESETS, Plan
from vlmcount_lab.study.design import audits, dataset_loading, expansion, titles
from vlmcount_lab.study.design.block import LOADING_FIELDS, Block, DatasetSource
from vlmcount_lab.study.design.items import Item
from vlmcount_lab.study.design.workload import Workload, compute_workload
from vlmcount_lab.study.migrations import rules as format_rules
from vlmcount_lab.support import files, structured_text, validation
from vlmcount_lab.support.environment import DATA_DIRECTORY
from vlmcount_lab.support.formatting import join_names
from vlmcount_lab.support.ranges import split_values

BUILT_IN = ("quick", "paper", "recorded", "clutter", "remedies", "profile")
MAX_MODELS = 8
_MAX_BLOCKS = 20
_MAX_CHARACTERS = 1_000_000
_MAX_NAME_LENGTH = 80


def get_built_in_path(name: str) -> Path:
    return DATA_DIRECTORY / "studies" / f"{name}.toml"


@dataclass(frozen=True)
class Study:
    blocks: tuple[Block, ...]
    model: str | None = None
    name: str | None = None  # for lists of studies. It is no part of the design
    format: int = validation.FORMAT_VERSION  # a study retains the semantics of its original format: see `notes`
    models: tuple[str, ...] = ()  # instead of `model`. Each runs the whole design, as a study of its own

    @classmethod
    def from_dict(cls, data: object) -> "Study":
        known = validation.get_field_names(Block)
        shared = validation.parse_section("the study", data, ["format", "model", "models", "name", "block", *known])
        version = validation.check_format("study", shared.pop("format", validation.FORMAT_VERSION))
        model, models = _parse_model_fields(shared.pop("model", None), shared.pop("models", None))
        name = validation.parse_text("name", shared.pop("name")).strip() if "name" in shared else None
        if name and len(name) > _MAX_NAME_LENGTH:
            raise InputError(f"name has more than {_MAX_NAME_LENGTH} characters.", field="name")
        tables = shared.pop("block", None) or [{}]
        tables = validation.parse_sequence("block", [tables] if isinstance(tables, dict) else tables, _MAX_BLOCKS)

        blocks = []
        for number, table in enumerate(tables, 1):
            entries = shared | validation.parse_section(f"block {number}", table, known)
            if "images" not in entries and len(tables) > 1:  # [columns] at the end of a design is for its other blocks
                entries.pop("columns", None)
            blocks.append(Block(**entries))
        if len({(block.system_prompt, block.thinking or False) for block in blocks}) > 1:
            raise InputError("system_prompt and thinking must be equal in all blocks. Run a study for each value.")
        if any(block.audit for block in blocks):
            return cls(audits.normalize_blocks(blocks), model, name, version, models)
        return cls(tuple(blocks), model, name, version, models)

    @classmethod
    def from_toml(cls, source: str, name: str = "The study") -> "Study":
        if len(source) > _MAX_CHARACTERS:
            raise InputError(f"{name} is longer than {_MAX_CHARACTERS:,} characters.")
        data = structured_text.parse_toml(source, name)
        if not data:  # the defaults would start thousands of answers
            raise InputError(f"{name} is empty. Give at least one field, such as axes.")
        return cls.from_dict(data)

    @classmethod
    def load(cls, source: str | Path) -> "Study":
        """A study file, or a built-in study by name. The paths in a file are relative to it."""
        path = Path(source)
        if not path.is_file() and validation.canonicalize(str(source)) in BUILT_IN:
            path = get_built_in_path(validation.canonicalize(str(source)))
        return cls.from_toml(files.read_text(path), path.name).resolve_paths(path.parent)

    def resolve_paths(self, directory: Path) -> "Study":
        return self._with_paths(lambda path: os.path.abspath(locate(directory, os.path.expanduser(path))))

    def with_model(self, model: str | None) -> "Study":
        return replace(self, model=model, models=())

    def is_same_design(self, other: "Study") -> bool:
        """Ignores the location and load options of custom images, which are checked for each answer."""

        def normalize_blocks(study: Study) -> list[Block]:
            blocks = study._with_paths(os.path.basename).blocks
            if study.is_audit:
                blocks = (audits.get_fixed_block(blocks),)
            blocks = tuple(replace(block, asks_for=None) if block.asks_for == "targets" else block for block in blocks)
            unset: dict[str, Any] = dict.fromkeys(LOADING_FIELDS)
            return [block if block.images is None else replace(block, **unset) for block in blocks]

        return normalize_blocks(self) == normalize_blocks(other)

    def check(self, custom_remedies: Collection[str] = ()) -> None:
        """Reject an unknown remedy, and a typed prompt on scenes with no true count. Reads no file.

        This is no part of reading a design, since a study of format 1 may have begun with such a prompt.
        """
        for name in self.remedies:
            if name not in remedies.BUILT_IN and name not in custom_remedies:
                problem = f"There is no remedy called {name}.{validation.suggest_spelling(name, remedies.BUILT_IN)}"
                raise InputError(f"{problem} The lab has {join_names(remedies.BUILT_IN)}. Give your own to run_study.")
        if self.rules.requires_asks_for and (ambiguous := self._find_ambiguous_prompts()):
            raise InputError(
                f"The prompt {validation.abbreviate(ambiguous[0])} does not say which objects it asks for, so it has "
                'no true count. Use {object} or {color} in it, or add the line asks_for = "targets" beside prompts. '
                'For other objects, give "distractors" or "all".',
                field="asks_for",
            )

    def _find_ambiguous_prompts(self) -> list[str]:
        return [text for block in self.blocks if block.asks_for is None for text in block.ambiguous_prompts]

    @property
    def notes(self) -> list[str]:
        """How a study of format 1 differs from a new one with the same design. Reads no file."""
        differences = []
        if self._find_ambiguous_prompts():
            differences.append("every typed prompt is scored against the targets, whatever it asks for")
        if any(len(sizes) > 1 for sizes in expansion.collect_object_sizes(self.blocks).values()):
            differences.append("each size has positions of its own")
        if any(block.maps for block in self.blocks):
            differences.append("LPV has the paper's printed sign, against the count")
        if self.format > 1 or not differences:
            return []
        return [f"This study keeps the meaning that an earlier release began it with: {join_names(differences)}."]

    @property
    def default_case(self) -> Case:
        block = self.blocks[0]
        thinking = self.rules.default_thinking if block.thinking is None else block.thinking
        return Case(system_prompt=block.system_prompt, thinking=thinking)

    @property
    def rules(self) -> format_rules.Rules:
        return format_rules.get_rules(self.format)

    @property
    def plans(self) -> dict[str, Plan | None]:
        return {title: plan for block in self.blocks for title, plan in block.plans.items()}

    @property
    def remedies(self) -> list[str]:
        return list(dict.fromkeys(name for block in self.blocks for name in block.remedies or ()))

    @property
    def max_remedy_answers(self) -> int:
        """The most answers that one count by a built-in remedy takes."""
        built_in = [remedies.BUILT_IN[name] for name in self.remedies if name in remedies.BUILT_IN]
        return max((remedy.max_answers for remedy in built_in), default=1)

    @property
    def max_requests(self) -> int:
        """An upper bound on the model's answers, if no remedy is user-provided."""
        return self.workload.answers + self.workload.remedied * (self.max_remedy_answers - 1)

    def with_remedies(self, names: Iterable[str]) -> "Study":
        """Each remedy that no block names goes into every block."""
        added = sorted(set(names) - set(self.remedies))
        if not added:
            return self
        blocks = (replace(block, remedies=(*(block.remedies or ()), *added)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def _with_paths(self, map_path: Callable[[str], str]) -> "Study":
        if not self.reads_files:
            return self
        blocks = []
        for block in self.blocks:
            if block.images is not None:
                image_folder = block.image_folder and map_path(block.image_folder)
                path = map_path(block.images)
                is_on_hub = block.split is not None and is_hub_name(block.images, path)
                block = replace(block, images=block.images if is_on_hub else path, image_folder=image_folder)
            blocks.append(block)
        updated = replace(self, blocks=tuple(blocks))
        return self if updated == self else updated  # so that data sets that were already read are kept

    def to_dict(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"format": self.format, "model": self.model}
        entries["block"] = [block.to_dict() for block in self.blocks]
        if self.models:
            entries["models"] = list(self.models)
        return entries if self.name is None else entries | {"name": self.name}

    def to_toml(self) -> str:
        """Round-trips through `from_toml`. Fields at their defaults are omitted."""
        tables = []
        for block in self.blocks:
            defaults = validation.to_json_data({field.name: field.default for field in fields(block)})
            table = {name: value for name, value in block.to_dict().items() if value != defaults[name]}
            if block.presets == tuple(PRESETS):
                table["presets"] = "all"
            tables.append(table)
        format = self.format if self.format < validation.FORMAT_VERSION else None
        head: dict[str, Any] = {"format": format, "name": self.name, "model": self.model}
        head["models"] = list(self.models) or None
        head = {key: value for key, value in head.items() if value is not None}
        return tomlkit.dumps(head | (tables[0] if len(tables) == 1 else {"block": tables}))

    @property
    def title(self) -> str:
        """`name`, or a generated summary of what the study varies."""
        if self.name:
            return self.name
        for name in BUILT_IN:
            if self.blocks == _load_built_in_blocks(name):
                return f"The {name} study"
        return titles.describe(self.blocks)

    @property
    def is_audit(self) -> bool:
        return bool(self.blocks[0].audit)

    @property
    def reads_files(self) -> bool:
        """Whether running or measuring the study would read files that it names. A public server rejects these."""
        return any(block.images is not None for block in self.blocks)

    @cached_property
    def datasets(self) -> dict[DatasetSource, Dataset]:
        """Reads the lists of images that the blocks name, but no image."""
        by_source = self._blocks_by_source
        return {source: dataset_loading.load_dataset(blocks, self.format) for source, blocks in by_source.items()}

    @cached_property
    def readings(self) -> tuple[DatasetSummary, ...]:
        by_source = self._blocks_by_source
        return tuple(dataset_loading.summarize_dataset(self.datasets[key], blocks) for key, blocks in by_source.items())

    @cached_property
    def _blocks_by_source(self) -> dict[DatasetSource, list[Block]]:
        return map_reduce((block for block in self.blocks if block.images is not None), lambda block: block.source)

    def iter_image_items(self) -> Iterator[list[Item]]:
        """The items of each distinct image, in a fixed order."""
        yield from expansion.iter_scene_items(self.blocks, self.rules)
        yield from self.iter_dataset_items()

    def iter_dataset_items(self) -> Iterator[list[Item]]:
        return expansion.iter_dataset_items(self._blocks_by_source, self.datasets, self.rules)

    def iter_cases(self) -> Iterator[Case]:
        """Every case whose objects fit. The baseline replaces the model's fitted plan."""
        for item in chain.from_iterable(self.iter_image_items()):
            with suppress(InputError):
                yield item.to_case(fitted=Plan())

    @cached_property
    def workload(self) -> Workload:
        return compute_workload(self.blocks, self.datasets)


def parse_models(value: object, is_served: bool = False) -> tuple[str, ...]:
    """A server's names retain their spelling."""
    names = (validation.parse_text("models", name).strip() for name in split_values("models", value, MAX_MODELS))
    return tuple(dict.fromkeys(names if is_served else map(canonicalize_name, names)))


def _parse_model_fields(model: object, models: object) -> tuple[str | None, tuple[str, ...]]:
    """Either field accepts a list."""
    if model is not None and models is not None:
        raise InputError("A design has model or models, not both.", field="models")
    if models is not None or isinstance(model, list | tuple):
        return None, parse_models(model if models is None else models)
    return None if model is None else validation.parse_text("model", model), ()


@cache
def _load_built_in_blocks(name: str) -> tuple[Block, ...]:
    return Study.from_toml(files.read_text(get_built_in_path(name))).blocks
