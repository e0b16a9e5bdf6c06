"""VLMCount Lab: see why a vision-language model miscounts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlmcount_lab.case import Case, MapOptions
from vlmcount_lab.errors import InputError, LabError, ModelError, Stopped, Unable
from vlmcount_lab.plans import PRESETS, STRATEGIES, Plan
from vlmcount_lab.result import Result
from vlmcount_lab.scoring.parsing import parse_count
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.stimuli.scene import Scene
from vlmcount_lab.version import __version__

if TYPE_CHECKING:
    from vlmcount_lab.frames import summarize, to_frame
    from vlmcount_lab.lab import Lab
    from vlmcount_lab.study.audit.audit import load_audit
    from vlmcount_lab.study.from_python import run_audit, run_study
    from vlmcount_lab.study.report.row_cases import load_case
    from vlmcount_lab.ui.notebook import open_page

__all__ = [
    "PRESETS", "STRATEGIES", "Case", "ImageSource", "InputError", "Lab", "LabError", "MapOptions", "ModelError",
    "Plan", "Prompt", "Result", "Scene", "Stopped", "Unable", "__version__", "load_audit", "load_case", "open_page",
    "parse_count", "run_audit", "run_study", "summarize", "to_frame",
]  # fmt: skip

# These are imported lazily, because torch and pandas take seconds to import.
_LAZY_MODULES = {
    "Lab": "lab",
    "load_audit": "study.audit.audit",
    "load_case": "study.report.row_cases",
    "open_page": "ui.notebook",
    "run_audit": "study.from_python",
    "run_study": "study.from_python",
    "summarize": "frames",
    "to_frame": "frames",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
