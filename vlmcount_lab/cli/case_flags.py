"""The flags that describe a case, and the case that they give."""

import argparse
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmcount_lab.case import DETAILS, Case
from vlmcount_lab.cli.flags import add_flags, get_flag_values, get_model_options, get_study_model_options
from vlmcount_lab.errors import InputError
from vlmcount_lab.map_options import EXTRA_MAPS
from vlmcount_lab.plans import FACTORS, FITTED, GROUPS, STRATEGIES, SWITCHES, Plan
from vlmcount_lab.stimuli import distractors
from vlmcount_lab.stimuli.scene_fields import SCENE_FIELDS, SceneField
from vlmcount_lab.support import validation

if TYPE_CHECKING:
    from vlmcount_lab.lab import Lab


def _format_scene_help(field: SceneField) -> str:
    values = ", ".join(field.choices) or f"{field.low} to {field.high}"
    default = "" if field.default is None else f" (default {field.default})"
    return f"{field.help}: {values}{default}"


_SCENE = {name: _format_scene_help(field) for name, field in SCENE_FIELDS.items()}
_PROMPT = {
    "prompt_level": "P0-P5",
    "answer_format": "braces or number",
    "ladder": "a scene axis, whose prompt ladder to use",
    "prompt": "your own text, sent exactly as typed",
    "asks_for": "which of a scene's objects your own prompt asks for: targets, distractors or all",
}
_CHOICE = {
    "preset": "one of the paper's 19, such as uniform_suppress; or fitted, for the plan fitted to this model",
    **{group: f"the {group} layers' strategy: {', '.join(STRATEGIES)}" for group in GROUPS},
    "layers": "one strategy per layer, with commas between",
}
_FACTORS = {name: f"{factor.help} (default {getattr(Plan(), name):g})" for name, factor in FACTORS.items()} | {
    "middle_start": "the middle group's first layer",
    "late_start": "the late group's first layer",
}
_SWITCHES = {name: switch.help for name, switch in SWITCHES.items()}
_SCOPE = {"allow_out_of_scope": "run a fitted plan on a case unlike the scenes that it was fitted on"}
_EDIT = {"edit": "such as 'factor=0 layers=17,18 heads=1,6 rows=all keys=image'; give it once for each edit"}
_MAPS = {
    "lpv_depth": "LPV's K",
    "lpv_sign": "for (the default), or against, as the paper prints it",
    "gradcam_layer": "from 0",
    "threshold": "for IoU, default 0.5",
    "explain": "answer or true_count",
    "explain_token": "explain this token of the response, from 0, in place of the count",
    "extra": f"more maps: {', '.join(EXTRA_MAPS)}",
}
_IMAGE = {
    "image": "your own image file",
    "mask": "a mask file, or sam",
    "true_count": "of your own image, or of what your own prompt asks for in a scene",
}
_RUN = {
    "detail": ", ".join(DETAILS),
    "max_new_tokens": "default 64, and more for a thinking model",
    "system_prompt": "sent before the image",
}
_THINKING = {"thinking": "let the model reason first, where its chat template has the switch (default off)"}


def add_scene_flags(parser: ArgumentParser) -> None:
    add_flags(parser, "scene", _SCENE)


def add_case_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "case",
        nargs="?",
        metavar="CASE.json",
        help="or a study's or an audit's directory, with --row. Flags override its fields",
    )
    parser.add_argument("--row", help="an answer's id or an image's name in that directory. Its model is the default")
    add_scene_flags(parser)
    add_flags(parser, "own image", _IMAGE)
    add_flags(parser, "prompt", _PROMPT)
    add_flags(parser, "plan", _CHOICE | _FACTORS)
    add_flags(parser, "plan switches", _SWITCHES, action=argparse.BooleanOptionalAction)
    add_flags(parser, "fitted plan", _SCOPE, action=argparse.BooleanOptionalAction)
    add_flags(parser, "plan edits", _EDIT, action="append")
    add_flags(parser, "maps", _MAPS)
    add_flags(parser, "run", _RUN)
    add_flags(parser, "thinking", _THINKING, action=argparse.BooleanOptionalAction)


def read_inputs(options: Namespace) -> tuple[Case, dict[str, Any]]:
    """The case that the flags describe, and the options of its model."""
    if options.row is None:
        if options.case and Path(options.case).is_dir():
            raise InputError(f"{options.case} is a directory. Give a case file, or select a study's row with --row.")
        return build_case(options), get_model_options(options)
    if options.case is None:
        raise InputError("--row needs the directory of a study or an audit, as in `DIR --row photo.jpg`.")

    from vlmcount_lab.study.report.row_cases import find_row, rebuild_case

    run, row = find_row(options.case, options.row)
    case = build_case(options, rebuild_case(run, row, read_files=True))
    if options.model not in (None, run.manifest.model["id"]):
        return case, get_model_options(options)
    return case, get_study_model_options(run.manifest.model, options)


def build_case(options: Namespace, stored: Case | None = None) -> Case:
    """`stored`, or else any case file, with its fields overridden by the flags."""
    if stored is None and getattr(options, "case", None):
        stored = Case.load(options.case)
    data = stored.to_dict() if stored else {}
    _override_prompt(data, get_flag_values(options, _PROMPT))
    _override_source(data, get_flag_values(options, _SCENE), get_flag_values(options, _IMAGE))
    _override_plan(data, options)
    _override_maps(data, _split_lists(get_flag_values(options, _MAPS)))
    return Case.from_dict(data | get_flag_values(options, _RUN | _THINKING))


def resolve_fitted_plan(case: Case, options: Namespace, lab: "Lab") -> Case:
    """`build_case`'s case with what only the model can supply: the head factors of `--preset fitted`."""
    if not _uses_fitted_plan(options):
        return case
    from vlmcount_lab import fitted

    plan = case.plan.with_preset(FITTED, fitted.require_plan(lab.model, str(lab.resolve_defaults(case).detail)))
    return replace(
        case, plan=replace(plan, edits=case.plan.edits, **get_flag_values(options, _SCOPE))
    )  # from the flags


def _uses_fitted_plan(options: Namespace) -> bool:
    return validation.canonicalize(getattr(options, "preset", None) or "") == FITTED


def _override_prompt(data: dict[str, Any], flags: dict[str, Any]) -> None:
    if not flags:
        return
    renamed = {"prompt_level": "level", "prompt": "text"}
    new = {renamed.get(name, name): value for name, value in flags.items()}
    old = data.get("prompt", {})
    is_same_kind = "text" not in new and ("text" not in old or new.keys() == {"asks_for"})
    data["prompt"] = old | new if is_same_kind else new
    if data["prompt"].get("text") != old.get("text"):  # a true count was the answer to the old question
        for source in ("scene", "image"):
            data.get(source, {}).pop("true_count", None)
        data.get("maps", {}).pop("explain", None)
        image = data.get("image", {})
        if image.get("mask") != "sam" or image.get("clicks"):  # the mask marks the old question's objects
            image |= {"mask": None, "clicks": []}
    elif "asks_for" in old:
        data["prompt"].setdefault("asks_for", old["asks_for"])
    if data["prompt"] | {"asks_for": None} != old | {"asks_for": None}:
        _clear_token(data)


def _clear_token(data: dict[str, Any]) -> None:
    """A chosen token belongs to the response to one question about one image."""
    data.get("maps", {}).pop("token", None)


def _override_source(data: dict[str, Any], scene_flags: dict[str, Any], image_flags: dict[str, Any]) -> None:
    if scene_flags or "image" in image_flags:
        _clear_token(data)
    if "image" in image_flags:  # another image: the file's mask and count do not carry over
        data.pop("scene", None)
        data.get("prompt", {}).pop("asks_for", None)
        data["image"] = {"path": image_flags.pop("image")}
    if "image" in data:
        if scene_flags:
            flag = next(iter(scene_flags)).replace("_", "-")
            raise InputError(f"--{flag} describes a scene, and this case has an image.")
        data["image"] |= image_flags | ({"clicks": []} if "mask" in image_flags else {})
        return

    if validation.canonicalize(image_flags.get("mask", "exact")) not in ("sam", "exact"):
        raise InputError("A mask file needs --image. A scene has its own exact mask.")
    scene = data.setdefault("scene", {})
    if scene_flags and "true_count" in scene and "true_count" not in image_flags:
        raise InputError("This case has its own true count, which another scene may not share. Give --true-count too.")
    for name, value in (scene_flags | image_flags).items():
        section = scene.setdefault("distractors", {}) if name.startswith(distractors.DISTRACTOR_PREFIX) else scene
        section[name.removeprefix(distractors.DISTRACTOR_PREFIX)] = value


def _override_plan(data: dict[str, Any], options: Namespace) -> None:
    plan = data.get("plan", {})
    choice = _split_lists(get_flag_values(options, _CHOICE))
    if _uses_fitted_plan(options):
        choice["preset"] = "baseline"  # until `resolve_fitted_plan`
    if "preset" in choice:  # a fitted plan is chosen as a preset, so another preset replaces it
        plan.pop("head_factors", None)
    if choice:  # a flag for one group keeps the file's other groups, and any other choice replaces the file's
        retained = GROUPS if choice.keys() <= set(GROUPS) else ()
        plan = {name: value for name, value in plan.items() if name not in _CHOICE or name in retained}
    data["plan"] = plan | choice | get_flag_values(options, [*_FACTORS, *_SWITCHES, *_SCOPE])
    if edits := getattr(options, "edit", None):
        data["plan"]["edits"] = [_read_edit(edit) for edit in edits]


def _read_edit(flag: str) -> dict[str, Any]:
    edit: dict[str, Any] = {}
    for setting in flag.split():
        name, equals, value = setting.partition("=")
        if not equals or name in edit:
            raise InputError(f"--edit takes each setting once, like 'factor=0 layers=8-15', not {flag!r}.")
        edit[name] = value
    return edit


def _override_maps(data: dict[str, Any], flags: dict[str, Any]) -> None:
    maps = data.get("maps", {})
    if "explain" in flags or "explain_token" in flags:  # either one replaces whatever the file explains
        maps = {name: value for name, value in maps.items() if name not in ("explain", "token")}
    data["maps"] = maps | {name.removeprefix("explain_"): value for name, value in flags.items()}


def _split_lists(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value.split(",") if name in ("layers", "extra") else value for name, value in flags.items()}
