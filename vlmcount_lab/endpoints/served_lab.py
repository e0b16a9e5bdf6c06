"""What `Lab(model, base_url=...)` returns: the answers of a model behind a chat endpoint."""

import base64
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlmcount_lab.answer_backend import AnswerBackend
from vlmcount_lab.case import THINKING_MAX_NEW_TOKENS, Case
from vlmcount_lab.completion import STATUS_WARNINGS, STATUSES_WITHOUT_COUNT, Status, Usage
from vlmcount_lab.endpoints.client import ChatClient
from vlmcount_lab.endpoints.endpoint import Endpoint
from vlmcount_lab.endpoints.responses import ChatResponse
from vlmcount_lab.errors import InputError, Unable
from vlmcount_lab.map_options import ENCODER_MAP
from vlmcount_lab.model_info import SERVED_BACKEND, ModelInfo
from vlmcount_lab.models import catalog
from vlmcount_lab.plans import Plan
from vlmcount_lab.result import Result
from vlmcount_lab.result.pixels import identify_stimulus
from vlmcount_lab.scoring.parsing import parse_count, reasoning
from vlmcount_lab.scoring.parsing.formats import REASONING_DELIMITERS
from vlmcount_lab.stimuli import prompts
from vlmcount_lab.stimuli.images import encode_photo_png
from vlmcount_lab.stimuli.stimulus import Stimulus
from vlmcount_lab.support import validation
from vlmcount_lab.support.concurrency import map_concurrently
from vlmcount_lab.support.formatting import join_names
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.support.progress import Progress, ignore_progress
from vlmcount_lab.version import __version__

DEFAULT_MAX_CONCURRENCY = 8
MAX_IMAGE_SIDE = 2048  # as a PNG, a larger photo exceeds hosted APIs' size limits
_DETAIL = "native"  # the server applies the model's own image processing

_INTERNALS = "the model's internals, and a served model returns only text."
_FEATURES = {
    "count_probabilities": "Count probabilities",
    "plans": "Attention interventions",
    "blocking": "Tests that block image tokens",
    "states": "Hidden states",
    "maps": "Maps",
    ENCODER_MAP: "Maps in the vision encoder",
    "logit_lens": "Logit lens experiments",
    "patching": "Patching experiments",
    "head_effects": "Head effects",
    "fitting": "Fits",
}
_UNSUPPORTED = {name: f"{feature} need {_INTERNALS}" for name, feature in _FEATURES.items()} | {
    "detail": "The server chooses a served model's image token budget, so detail has no effect."
}
_LOCAL_ONLY_NAMES = frozenset(
    {"engine", "depth", "heads", "prepare", "reply", "hidden_states", "image_states", "count_logprobs"}
    | {"compute_layer_probabilities", "head_gradient", "patched_logprobs"}
)
_REFUSAL = re.compile(
    r"\W*(?:(?:I'm|I am) )?(?:sorry\W+(?:but )?)?I(?: can't| cannot| won't|(?:'m| am) unable to)", re.IGNORECASE
)
_TEMPERATURE_WARNING = "The server rejected temperature 0, so the response is a random sample."
_RESIZE_WARNING = f"The image was scaled down to {MAX_IMAGE_SIDE} pixels before it was sent."


class ServedLab(AnswerBackend):
    """`Lab` documents the methods. Each answer is one request, and nothing is cached. Safe to share between threads."""

    def __init__(
        self,
        model: object,
        base_url: object,
        api_key: object = None,
        max_concurrency: object = DEFAULT_MAX_CONCURRENCY,
        sam: str | Path | None = None,
    ) -> None:
        endpoint = Endpoint.create(base_url, api_key)
        if not isinstance(model, str | Path) or not str(model).strip():
            raise InputError("With base_url, model must be the server's name for the model.", field="model")
        name = str(model).strip()
        self._max_concurrency = validation.parse_integer("max_concurrency", max_concurrency, 1, 256)
        self._client = ChatClient(endpoint, name, self._max_concurrency)
        known_model = catalog.CATALOG.get(catalog.canonicalize_name(Path(name).name))
        self._answer_format = known_model.answer_format if known_model else "braces"
        self._starts_in_reasoning = "think" in name.lower()  # its chat template may open the reasoning block
        self._sam = sam
        self._segmenter: Any = None
        self._segmenter_lock = threading.Lock()
        self._model: dict[str, Any] = {
            "id": name,
            "backend": SERVED_BACKEND,
            "base_url": endpoint.base_url,
            "host": endpoint.host,
            "revision": f"{name} at {endpoint.base_url}",  # another server may give the same name to other weights
            **dict.fromkeys(("dtype", "quantization", "device")),
            "versions": {"vlmcount_lab": __version__},
        }

    @property
    def model(self) -> dict[str, Any]:
        return dict(self._model)

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            metadata=self.model,
            num_layers=1,  # unknown. The model is one opaque layer
            answer_format=self._answer_format,
            default_detail=_DETAIL,
            default_max_new_tokens=THINKING_MAX_NEW_TOKENS,  # any served model may reason first
            unsupported=self.unable,
            max_concurrency=self._max_concurrency,
        )

    @property
    def unable(self) -> dict[str, str]:
        return dict(_UNSUPPORTED)

    @property
    def usage(self) -> Usage:
        """The responses and tokens that this lab has received."""
        return self._client.usage

    def set_model_id(self, model_id: str) -> None:
        """Requests still name the original model."""
        self._model["revision"] = f"{model_id} at {self._model['base_url']}"
        self._model["id"] = model_id

    def __repr__(self) -> str:
        return f"Lab({self._model['id']!r}, base_url={self._model['base_url']!r})"

    def __getattr__(self, name: str) -> Any:
        if name in _LOCAL_ONLY_NAMES:
            raise Unable(f"lab.{name} needs {_INTERNALS}")
        raise AttributeError(f"A served model's lab has no attribute {name!r}")

    def resolve_defaults(self, case: Case) -> Case:
        if not case.plan.is_baseline:
            raise Unable(_UNSUPPORTED["plans"])
        if case.thinking is True:
            raise Unable("The server decides whether a served model reasons. Turn thinking off.", field="thinking")
        return replace(
            case,
            prompt=prompts.resolve_defaults(case.prompt, case.scene, self._answer_format),
            detail=_DETAIL,
            max_new_tokens=case.max_new_tokens or THINKING_MAX_NEW_TOKENS,
            thinking=False,
        )

    def fitted_plan(self, detail: str | None = None) -> Plan | None:
        return None

    def stimulus(self, case: Case, *, progress: Progress = ignore_progress) -> Stimulus:
        """SAM runs locally on the CPU, so only a case that asks for its mask imports torch."""
        if case.source.mask != "sam" or not case.has_mask:
            return case.stimulus()
        import torch

        from vlmcount_lab.models.sam import Segmenter

        with self._segmenter_lock:
            self._segmenter = self._segmenter or Segmenter(self._sam, torch.device("cpu"))
            return self._segmenter.segment_case(case, progress)

    def answer(
        self,
        cases: Iterable[Case],
        count_probabilities: bool = False,
        *,
        stimuli: Sequence[Stimulus] | None = None,
        repeatable: bool = False,
        progress: Progress = ignore_progress,
    ) -> list[Result]:
        """Every case is validated before the first request is sent."""
        if count_probabilities:
            raise Unable(_UNSUPPORTED["count_probabilities"])
        cases = list(cases)
        for case in cases:
            self.resolve_defaults(case)
        if stimuli is not None and len(stimuli) != len(cases):
            raise InputError(f"stimuli has {len(stimuli)} items, and cases has {len(cases)}.")
        calls = [(case, stimuli[index] if stimuli else None) for index, case in enumerate(cases)]
        return list(self.run_each(ServedLab._answer_case, calls, progress))

    def probe(
        self,
        case: Case,
        count_probabilities: bool = True,
        *,
        progress: Progress = ignore_progress,
        on_partial: Callable[[Result], None] | None = None,
    ) -> Result:
        """The answer, with the reason that it has no maps."""
        (result,) = self.answer([case], progress=progress)
        return replace(result, no_maps=_UNSUPPORTED["maps"])

    def run_each[T](
        self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]], progress: Progress, cost: float = 1
    ) -> Iterator[T]:
        def run_call(arguments: tuple[Any, ...], call_progress: Progress) -> T:
            return function(self, *arguments, progress=call_progress)

        return map_concurrently(run_call, list(calls), self.info.worker_count, progress)

    def _answer_case(self, requested: Case, substitute: Stimulus | None, progress: Progress) -> Result:
        case = self.resolve_defaults(requested)
        stimulus = substitute or case.stimulus()
        prompt = case.prompt.render(case.scene)
        start_time = time.perf_counter()
        messages = _build_messages(stimulus.image, prompt, case.system_prompt)
        response = self._client.complete_chat(messages, case.max_new_tokens or 0, progress)
        status, count = self._parse_answer(response, prompt)
        warnings = {
            STATUS_WARNINGS.get(status, ""): status != "complete",
            _UNSUPPORTED["detail"]: requested.detail not in (None, _DETAIL),
            _TEMPERATURE_WARNING: not self._client.sends_temperature,
            _RESIZE_WARNING: max(stimulus.pixels.shape) > MAX_IMAGE_SIDE,
        }
        if case.source.mask == "sam":  # SAM has not run, and a scene's exact mask is not SAM's
            stimulus = replace(stimulus, labels=None)
        return Result(
            case=case,
            model=self.model,
            prompt=prompt,
            answer=response.text.strip(),
            count=count,
            true_count=case.true_count,
            cut_off=status in ("truncated", "reasoning_limit"),
            warnings=[*stimulus.warnings, *(warning for warning, applies in warnings.items() if applies)],
            timings={"answer": time.perf_counter() - start_time},
            completion=response.completion | {"status": status},
            **identify_stimulus(case, stimulus, substitute is not None),
        )

    def _parse_answer(self, response: ChatResponse, prompt: str) -> tuple[Status, int | None]:
        """A server without a reasoning parser leaves the reasoning in the text, perhaps with no opening delimiter."""
        text, status = response.text, response.completion["status"]
        is_closed = any(delimiter in text for delimiter in reasoning.CLOSING_DELIMITERS)
        is_opened = any(delimiter in text for delimiter in REASONING_DELIMITERS)
        if is_closed and not is_opened:
            self._starts_in_reasoning = True
        if status == "truncated" and not reasoning.mask_reasoning(text, self._starts_in_reasoning).strip():
            status = "reasoning_limit"
        if status in STATUSES_WITHOUT_COUNT:
            return status, None
        count = parse_count(text, prompt, cut_off=status == "truncated")
        if count is None and _REFUSAL.match(reasoning.mask_reasoning(text).replace("’", "'")):
            return "refused", None
        return status, count

    # The server schedules its own work, and there is no lock or cache.

    def set_priority(self, priority: Priority = Priority.FOREGROUND) -> AbstractContextManager[None]:
        return nullcontext()

    background = ahead = set_priority

    def acquire_model(self, progress: Progress = ignore_progress) -> AbstractContextManager[Progress]:
        return nullcontext(progress)

    def clear_caches(self) -> None:
        pass


def create_served_lab(model: object, base_url: object, options: dict[str, Any]) -> ServedLab:
    """From `Lab`'s arguments. One that configures local weights is an error, since it would have no effect."""
    given = {name: value for name, value in options.items() if value is not None}
    served_options = {name: given.pop(name) for name in ("api_key", "max_concurrency", "sam") if name in given}
    if invalid := [name for name, value in given.items() if name not in ("progress", "check") and value != "auto"]:
        raise InputError(f"With base_url the server runs the model, so omit {join_names(invalid)}.")
    return ServedLab(model, base_url, **served_options)


def _build_messages(image: Image.Image, prompt: str, system_prompt: str | None) -> list[dict[str, Any]]:
    """The image precedes the prompt, as it does for a local model."""
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), Image.Resampling.LANCZOS)
    url = f"data:image/png;base64,{base64.b64encode(encode_photo_png(np.asarray(image))).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
    system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system_messages, {"role": "user", "content": content}]
