"""Serializes a result as a row of the answers file."""

import hashlib
import json
from dataclasses import replace
from typing import Any

from vlmcount_lab.case import Case
from vlmcount_lab.completion import STATUS_WARNINGS, STATUSES_WITHOUT_COUNT
from vlmcount_lab.remedies import Remedied
from vlmcount_lab.result import Result
from vlmcount_lab.scoring.estimates import derive_image_layout
from vlmcount_lab.scoring.overlap import SCORES
from vlmcount_lab.scoring.parsing.reasoning import ends_in_reasoning
from vlmcount_lab.study.design.items import Item
from vlmcount_lab.study.design.subjects import ImageSubject, SceneSubject
from vlmcount_lab.study.running.custom_images import ImageDigests
from vlmcount_lab.study.running.heatmaps import serialize_heatmap
from vlmcount_lab.study.running.rows import TYPED, Row, read_row


def to_row(item: Item, result: Result, digests: ImageDigests) -> Row:
    return read_row(_serialize_case(item, result.case, digests) | _serialize_answer(item, result), "A new answer")


def serialize_remedy(item: Item, case: Case, remedied: Remedied, digests: ImageDigests) -> Row:
    """`case` must have its defaults resolved."""
    remedy_fields = {
        "remedy": item.remedy,
        "true_count": case.true_count,
        "count": remedied.count,
        "answer": "",
        "step_counts": [step.count for step in remedied.steps],
        "step_responses": [_serialize_response(step) for step in remedied.steps],
        "aggregation": remedied.aggregation,
        "steps_digest": hash_steps(remedied),
        "image_tokens": sum(step.image_tokens for step in remedied.steps),
        "completions": [step.completion for step in remedied.steps if step.completion] or None,
    }
    return read_row(_serialize_case(item, case, digests) | remedy_fields, "A new answer")


def _serialize_response(step: Result) -> dict[str, Any]:
    in_thought = ends_in_reasoning(step.chat or "")
    is_parsed = (step.completion or {}).get("status") not in STATUSES_WITHOUT_COUNT
    answer = step.answer if is_parsed else ""  # reports parse every stored step again
    return {"prompt": step.prompt, "answer": answer, "cut_off": step.cut_off, "in_thought": in_thought}


def hash_steps(remedied: Remedied) -> str:
    inputs = [
        (step.image_digest or step.case.source.to_dict(), step.prompt, step.case.plan.key, step.case.detail)
        for step in remedied.steps
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _serialize_case(item: Item, case: Case, digests: ImageDigests) -> dict[str, Any]:
    if isinstance(item.subject, SceneSubject):
        image_fields = _serialize_scene(item, item.subject, case)
    else:
        assert case.image is not None
        image_fields = _serialize_custom_image(item.subject, digests.get_digests(case.image))

    template = item.resolved_question.template
    return image_fields | {
        "id": item.id,
        "unlabelled": case.true_count is None or None,
        "axis": item.axis,
        "value": item.value,
        "prompt_level": case.prompt.level if template is None else TYPED,
        "preset": item.plan_name,
        "plan_key": None if item.plan_key == item.plan_name else item.plan_key,
        "detail": case.detail,
        "answer_format": case.prompt.answer_format if template is None else TYPED,
        "max_new_tokens": case.max_new_tokens,
        "asks_for": None if item.resolved_question.asks_for == "targets" else item.resolved_question.asks_for,
        "template": template,
        "prompt": case.prompt.text,
    }


def _serialize_answer(item: Item, result: Result) -> dict[str, Any]:
    return {
        "true_count": result.true_count,
        "count": result.count,
        "answer": result.answer,
        "cut_off": result.cut_off,
        "in_thought": ends_in_reasoning(result.chat or "") or None,
        "maps": _serialize_map_scores(item, result) if item.maps else None,
        "heatmap": serialize_heatmap(result) if item.has_heatmap else None,
        "count_probability": _round_optional(result.count_probability, 4) if item.block.audit else None,
        "image_tokens": result.image_tokens or None,
        "warnings": [warning for warning in result.warnings if warning not in STATUS_WARNINGS.values()] or None,
        "completions": [result.completion] if result.completion else None,
        **_serialize_probabilities(result),
    }


def _serialize_scene(item: Item, subject: SceneSubject, case: Case) -> dict[str, Any]:
    assert case.scene is not None
    entries: dict[str, Any] = {"layout": case.scene.seed}
    block = item.block
    asks_for = item.resolved_question.asks_for
    if block.scene is not None or block.counts is not None or block.test_scenes or asks_for != "targets":
        entries["scene"] = {"count": subject.layout.count, **dict(subject.appearance.settings)}
    if case.scene.layout_size is not None:
        entries["scene"]["layout_size"] = case.scene.layout_size
    return entries


def _serialize_custom_image(subject: ImageSubject, digests: dict[str, Any]) -> dict[str, Any]:
    layout = subject.example.layout
    if layout is None:
        layout = derive_image_layout(digests["image_digest"])
    return {"layout": layout, "columns": subject.example.columns or None, **digests}


def _serialize_probabilities(result: Result) -> dict[str, float | None]:
    """Empty unless the predicted and the true count are both within `result.count_probabilities`."""
    probabilities = result.count_probabilities
    if not probabilities or result.expected_count is None or result.true_count is None:
        return {}
    if result.true_count >= len(probabilities):
        return {}
    return {
        "expected_count": _round_optional(result.expected_count, 3),
        "true_count_probability": float(f"{probabilities[result.true_count]:.4g}"),
    }


def _serialize_map_scores(item: Item, result: Result) -> dict[str, dict[str, float | None]]:
    """LPV in both signs, which one run gives."""
    maps = dict(result.maps)
    has_all_scores = item.rules.scores_lift_and_both_signs
    scores = [score for score in SCORES if score != "lift" or has_all_scores]
    if has_all_scores and (against := result.with_options(replace(result.case.maps, lpv_sign="against"))):
        maps["lpv_against"] = against.maps["lpv"]
    return {
        name: {score: _round_optional(getattr(heatmap, score), 5) for score in scores} for name, heatmap in maps.items()
    }


def _round_optional(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
