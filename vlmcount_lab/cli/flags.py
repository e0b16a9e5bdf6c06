"""Flags that several commands share. Values stay text here: the lab checks them."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

from vlmcount_lab.cli.terminal import show_stage_bar
from vlmcount_lab.errors import InputError, Unable
from vlmcount_lab.model_info import is_served
from vlmcount_lab.study.migrations.rules import lacks_system_message

if TYPE_CHECKING:
    from vlmcount_lab.lab import Lab

_MODEL = {
    "model": "the hub id or directory of a model, or of a PEFT adapter",
    "revision": "a branch, tag or commit of a model on the hub",
    "backend": "auto, or stock for the transformers backend even where the fast engine applies",
    "device": "auto, cpu, cuda, cuda:N or mps",
    "dtype": "float32, bfloat16 or float16",
    "quantize": "4bit or 8bit",
    "base_url": "an OpenAI-compatible endpoint that serves --model. Its key is read from VLMCOUNT_API_KEY",
    "max_concurrency": "the most simultaneous requests to --base-url (default: 8)",
}
_served_labs: list[Any] = []


def add_flags(parser: ArgumentParser, title: str, flags: dict[str, str], **options: Any) -> None:
    group = parser.add_argument_group(title)
    for name, help_text in flags.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=help_text, **options)


def add_model_flags(parser: ArgumentParser, has_several_models: bool = False) -> None:
    flags = dict(_MODEL)
    if has_several_models:
        parser.add_argument("--model", action="append", help=f"{flags.pop('model')}. Repeat it to compare models")
    add_flags(parser, "model", flags)
    parser.add_argument("--cuda-graphs", action=BooleanOptionalAction, help="by default, used wherever they apply")


def add_sam_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--sam", help="SAM's weights: a hub id, a directory or a .safetensors file")


def add_out_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR")


def get_flag_values(options: Namespace, names: Any) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def get_model_options(options: Namespace) -> dict[str, Any]:
    return get_flag_values(options, [*_MODEL, "cuda_graphs", "sam"])


def get_study_model_options(model: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """The options that load `model`, a study's, as that study ran it. The model flags override them."""
    if is_served(model):
        if options.base_url is None:  # the directory may come from someone else, and must not choose who gets the key
            raise InputError(f"This study ran on {model['id']} at {model.get('host')}. Give its --base-url.")
        return {"model": model["id"]} | get_model_options(options)
    if options.base_url is not None:
        raise InputError(f"This study ran on a local {model['id']}, so its causes cannot use --base-url.")
    return {
        "model": model["id"],
        "dtype": model.get("dtype"),
        "revision": None if options.model else model.get("asked_revision"),
        "quantize": None if model.get("prequantized") else model.get("quantization"),
        "add_system_message": not lacks_system_message(model),
    } | get_model_options(options)


def load_lab(settings: dict[str, Any]) -> "Lab":
    from vlmcount_lab.lab import Lab

    with show_stage_bar() as progress:
        lab = Lab(**settings, progress=progress)
    if lab.info.is_served:
        _served_labs.append(lab)
    return lab


def print_usage() -> None:
    """Print the tokens that the command's served models used, whether or not it succeeded."""
    while _served_labs:
        lab = _served_labs.pop(0)
        print(f"Used at {lab.model['host']} by {lab.model['id']}: {lab.usage}.", flush=True)


def reject_served_model(options: Namespace) -> None:
    if options.base_url is not None:
        raise Unable(f"`vlmcount {options.command}` needs the model's weights, so it cannot use --base-url.")


def release_memory(options: Namespace) -> None:
    """After a model's last use. It imports torch, which a served model does not need."""
    if options.base_url is None:
        from vlmcount_lab.models import hardware

        hardware.release_memory()
