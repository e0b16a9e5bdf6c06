"""The cases that `benchmarks.causes` measures. Each scene follows from its seed alone."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmcount_lab import Case
from vlmcount_lab.datasets import masks, read_dataset
from vlmcount_lab.datasets.example import Outlines
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.stimuli.scene import Scene

PLANTED = ("distractors", "overlap", "background")
_COLORS = ("red", "blue", "green", "black")
_MIN_CROWD_COUNT = 4


@dataclass(frozen=True)
class Pair:
    cause: str
    planted: Case
    null: Case  # the same scene with nothing planted


def pair(seed: int) -> Pair:
    """6 to 11 objects with three oddities that are taken to be harmless: a shape, a colour and mixed sizes."""
    rng = random.Random(seed)
    null = _create_base_scene(seed, rng.randint(6, 11), rng)
    cause = PLANTED[seed % len(PLANTED)]
    planted = replace(null, **_choose_difficulty(cause, null, rng))
    return Pair(cause, _create_case(planted), _create_case(null))


def create_mixed_case(seed: int) -> Case:
    """4 to 24 objects. Each difficulty is there half of the time, and a third of the scenes have small objects."""
    rng = random.Random(seed)
    scene = replace(_create_base_scene(seed, rng.randint(4, 24), rng), size=rng.choice([10, 18, 22]))
    for cause in PLANTED:
        if rng.random() < 0.5:
            scene = replace(scene, **_choose_difficulty(cause, scene, rng))
    return _create_case(scene)


def list_photo_cases(paths: list[Path]) -> list[Case]:
    """The examples with masks, in a fixed shuffled order. Of a COCO file, only those with four objects or more."""
    cases = []
    for path in paths:
        for example in read_dataset(path).examples:
            is_too_few = path.suffix == ".json" and (example.true_count or 0) < _MIN_CROWD_COUNT
            if example.mask is None or is_too_few:
                continue
            mask: Any = example.mask
            if isinstance(mask, Outlines):
                mask = masks.compute_upright_labels(mask, Path(str(example.path)), None)
            image = ImageSource(str(example.path), mask, example.true_count)
            prompt = Prompt(text=f"Count each {example.object} in this image. Answer with a number.")
            cases.append(Case(image=image, prompt=prompt, detail="low", max_new_tokens=16))
    random.Random(0).shuffle(cases)
    return cases


def _create_base_scene(seed: int, count: int, rng: random.Random) -> Scene:
    return Scene(
        count=count,
        seed=seed,
        size=rng.randint(20, 26),
        shape=rng.choice(["star", "triangle", "rectangle", "polygon"]),
        object_color=rng.choice(_COLORS),
        size_spread=rng.choice([0.2, 0.3]),
    )


def _choose_difficulty(cause: str, scene: Scene, rng: random.Random) -> dict[str, Any]:
    if cause == "distractors":
        color = rng.choice([color for color in _COLORS if color != scene.object_color])
        return {"distractors": {"count": rng.randint(10, 16), "color": color}}
    if cause == "overlap":
        return {"overlap": rng.choice([0.5, 0.6, 0.7])}
    texture = rng.choice(["dots", "bubbles", "checkerboard"])
    return {"background_texture": texture, "background_color": rng.choice(["light_gray", "yellow"])}


def _create_case(scene: Scene) -> Case:
    return Case(scene, prompt=Prompt(level="P3"), detail="low", max_new_tokens=16)
