"""A scripted model, for tests of what a study does with its answers. Others run the real engine."""

import json
import tempfile
from dataclasses import replace

import numpy as np
from PIL import Image

from vlmcount_lab import Result
from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.model_info import CPU_BATCH_SIZE, GPU_BATCH_SIZE, ModelInfo
from vlmcount_lab.study.design.study import Study
from vlmcount_lab.study.running.runner import execute_study


class ScriptedLab(AnswerBackend):
    """Says `say(case)`, and gives that count three quarters of its probability and the true one the rest."""

    def __init__(self, predict=lambda case: case.true_count, fitted=None, device="cpu"):
        self.model = {"id": "scripted", "revision": "1", "dtype": "float32", "quantization": None, "device": device}
        self.calls = []
        self._say = predict
        self._fitted = fitted

    @property
    def info(self):
        batch_size = CPU_BATCH_SIZE if self.model["device"] == "cpu" else GPU_BATCH_SIZE
        return ModelInfo(
            metadata=self.model, num_layers=6, answer_format="number", default_detail="low", batch_size=batch_size
        )

    def resolve_defaults(self, case):
        prompt = case.prompt if case.prompt.text else replace(case.prompt, answer_format="number")
        return replace(case, detail=case.detail or "low", prompt=prompt, max_new_tokens=case.max_new_tokens or 64)

    def set_model_id(self, model_id):
        self.model["id"] = model_id

    def fitted_plan(self, detail=None):
        return self._fitted

    def stimulus(self, case, **options):
        return case.stimulus()

    def answer(self, cases, count_probabilities=False, **options):
        self.calls.append(cases)
        return [self.result(case, count_probabilities) for case in cases]

    def result(self, case, count_probabilities=False):
        count = self._say(case)
        probabilities = None
        if count_probabilities and count is not None:
            probabilities = [0.75 * (n == count) + 0.25 * (n == case.true_count) for n in range(100)]
        return Result(
            case=self.resolve_defaults(case),
            model=self.model,
            prompt=case.prompt.render(case.scene),
            answer="many" if count is None else str(count),
            count=count,
            true_count=case.true_count,
            count_logprob=None,
            count_probabilities=probabilities,
            warnings=list(case.scene.warnings) if case.scene else [],
        )


def fail_on_load():
    raise AssertionError("The model was loaded.")


def make_design(images, lines=""):
    return Study.from_toml(f"images = '{images.name}'\n{lines}").resolve_paths(images.parent)


def get_load_report(images, lines=""):
    return make_design(images, lines).readings[0]


def record_inputs(images, lines=""):
    """What a model gets from a run on these images: each one's first shade, with the prompt and the true count."""
    seen = []

    def record_case(case):
        shade = int(case.stimulus().pixels[0, 0, 0])
        seen.append((shade, case.prompt.render(None, "number"), case.true_count))

    with tempfile.TemporaryDirectory() as out:
        execute_study(make_design(images, lines), out, ScriptedLab(record_case))
    return seen


def save_image(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((24, 32, 3), shade, np.uint8)).save(path)


def read_answer_rows(directory):
    """Every line of every answers file, so that a duplicate shows."""
    lines = [line for path in directory.glob("answers*.jsonl") for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda row: row["id"])
