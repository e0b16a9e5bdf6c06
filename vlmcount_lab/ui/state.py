"""The page's state. The browser stores it and sends it with every request, so no restart or eviction can lose it."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from vlmcount_lab.errors import InputError

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortText = Annotated[str, Field(max_length=300)]
MAX_TEXT_LENGTH = 20_000
MAX_UNDO_STEPS = 50
MAX_CLICKS = 99
MAX_OUTLINE_DRAFTS = 50

Clicks = Annotated[list[tuple[int, int]], Field(max_length=MAX_CLICKS)]


def check_length(text: str) -> str:
    """Validate `text` where it is used, since a text box retains whatever is typed."""
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"On the page, this holds at most {MAX_TEXT_LENGTH:,} characters.")
    return text


class View(BaseModel):
    """Display settings, and the other tabs' forms. Nothing here changes the Lab's case."""

    model_config = ConfigDict(validate_assignment=True, allow_inf_nan=False)

    tab: Literal["lab", "learn", "compare", "study", "model"] = "lab"
    panel: Literal["maps", "why", "fix", "words", "heads", "tests", "history"] = "maps"
    live: bool = False
    enlarged: bool = False
    brush: ShortText = "amplify"

    left: ShortText = "lpv"
    right: ShortText = "gradcam_elementwise"
    opacity: float = Field(default=1.0, ge=0, le=1)
    smooth: bool = False
    thumbnail: bool = False
    beside_baseline: bool = False
    subtract_blank: bool = False

    lesson: ShortText = ""
    predictions: dict[ShortText, ShortText] = Field(default={}, max_length=50)  # by lesson
    revealed_lessons: dict[ShortText, bool] = Field(default={}, max_length=50)

    vary: ShortText = "prompt_ladder"
    vary_values: str | None = None  # None: the variable's default values
    typed_values: dict[ShortText, str | None] = Field(default={}, max_length=100)  # `vary_values` of other variables
    compare_map: ShortText = "lpv"
    compare_causes: bool | None = None  # None: on a GPU, and not on a CPU

    studies: list[ShortText] = Field(default=["recorded"], max_length=8)
    sheet: ShortText = ""
    renamed_study: ShortText = ""  # the study whose name is being edited
    new_study_name: ShortText = ""
    study_setup: Literal["", "form", "toml", "audit"] = ""  # which study editor is open
    design: str | None = None  # None: the first built-in design
    is_design_typed: bool = False  # whether the user has changed it since it was put in its box
    replaced_design: str | None = None  # a typed one that a click or a dropped file replaced
    study_form: dict[ShortText, str | bool] = Field(default={}, max_length=60)

    audit_images: str = ""
    audit_object: str = ""
    audit_max_images: str = ""
    audit_ignore_labels: bool = False
    audit_wording: str = ""
    audit_filter: Literal["all", "unlabelled", "wrong", "doubtful"] = "all"
    audit_page: int = Field(default=0, ge=0)
    label_count: ShortText = ""

    model: ShortText | None = None  # None: the loaded one
    quantize: ShortText = ""
    dtype: ShortText = ""

    def replace_design(self, design: str) -> None:
        """A typed design is retained, so that a click can restore it."""
        if self.is_design_typed:
            self.replaced_design = self.design
        self.design = design
        self.is_design_typed = False


class Message(BaseModel):
    text: str
    kind: Literal["note", "warning", "error"] = "note"


class RejectedValue(BaseModel):
    value: Any
    reason: str


class StashedInputs(BaseModel):
    """Inputs that another choice replaced, retained so that switching back restores them."""

    scene: dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    mask: Digest | None = None
    clicks: Clicks = []
    distractors: dict[ShortText, ShortText | None] = Field(default={}, max_length=3)  # appearance, while there are none


class Counterfactual(BaseModel):
    """Where the current case came from, if it was opened from an experiment's images. Cases are as in `PageState`."""

    experiment: ShortText
    caption: ShortText
    original_case: dict[str, Any]
    opened_case: dict[str, Any]


class Adjustment(BaseModel):
    """The control that is being typed in or dragged."""

    field: ShortText
    began_at: str  # its value before that


class DiscardedInputs(BaseModel):
    """Inputs that the last change discarded as a side effect."""

    things: list[str]
    may_still_hold: bool  # whether they include a true count, a mask or an `asks_for` that the new case accepts
    includes_mask: bool = False


class Labelling(BaseModel):
    """The case of an audit that is open in the label editor."""

    study: ShortText
    case: str
    is_sampled: bool  # drawn at random

    @property
    def id(self) -> str:
        return hashlib.sha256(repr((self.study, self.case)).encode()).hexdigest()[:32]


class OutlineDraft(BaseModel):
    """Unsaved edits of a photo's outlines."""

    clicks: Clicks = []  # for SAM
    removed_labels: list[int] = Field(default=[], max_length=1000)  # of the mask that its label already has


class AuditOrigin(BaseModel):
    """The audit from which a case was last opened in the Lab."""

    study: ShortText
    image: Digest
    prompt: str
    object_name: str


class PageState(BaseModel):
    case: dict[str, Any] = {}  # as in case.json, with the digest of each image's pixels in place of its path
    refused: dict[ShortText, RejectedValue] = Field(default={}, max_length=100)  # by control; any entry blocks runs
    awaits_mask: Literal["file", "clicks"] | None = None  # chosen, with no file or click given yet
    set_aside: StashedInputs = StashedInputs()
    labels: dict[Digest, ShortText] = Field(default={}, max_length=200)  # each image's original file name
    server_images: list[Digest] = Field(default=[], max_length=200)  # those of `labels` that the user did not upload
    counterfactual: Counterfactual | None = None
    view: View = View()
    messages: dict[ShortText, Message] = Field(default={}, max_length=20)  # by display location
    undo: list[ShortText] = Field(default=[], max_length=MAX_UNDO_STEPS)  # keys of the session's snapshots, latest last
    redo: list[ShortText] = Field(default=[], max_length=MAX_UNDO_STEPS)
    adjustment: Adjustment | None = None
    dropped: DiscardedInputs | None = None
    study_to_show: ShortText = ""
    labelling: Labelling | None = None
    outline_drafts: dict[ShortText, OutlineDraft] = Field(default={}, max_length=MAX_OUTLINE_DRAFTS)  # by its id
    audit_origin: AuditOrigin | None = None
    challenge: str = ""  # of the lesson that the case came from
    model: str | None = None  # the one that the header named when this state was rendered
    visit_began: str | None = None  # changes when the server has lost the session
    has_results: bool = False  # that would be lost with it
    shows_recording: bool = False
