"""One planned answer. Its case is built lazily, since object placement is slow."""

from dataclasses import dataclass
from pathlib import Path

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.map_options import MapOptions
from vlmcount_lab.model_info import DEFAULT_MAX_NEW_TOKENS
from vlmcount_lab.plans import FITTED, Plan
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.study.design import templates
from vlmcount_lab.study.design.block import Block
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES, ImageSubject, Question, SceneSubject
from vlmcount_lab.study.migrations.rules import Rules


@dataclass(frozen=True)
class Item:
    block: Block
    subject: SceneSubject | ImageSubject
    question: Question
    plan_name: str
    maps: bool
    rules: Rules  # its study's
    remedy: str | None = None  # None for the baseline prediction

    @property
    def id(self) -> str:
        base_id = f"{self.subject.key}/{self.question.key}/{self.plan_key}/{self.block.setting}"
        return base_id if self.remedy is None else f"{base_id}/{self.remedy}"

    @property
    def plan_key(self) -> str:
        plan = self.block.plans[self.plan_name]
        return FITTED if plan is None else plan.key

    @property
    def axis(self) -> str:
        return self.subject.appearance.axis if isinstance(self.subject, SceneSubject) else CUSTOM_IMAGES

    @property
    def value(self) -> str:
        return self.subject.appearance.value if isinstance(self.subject, SceneSubject) else self.subject.example.name

    @property
    def resolved_question(self) -> Question:
        """The question, with the example's instead of the default."""
        if isinstance(self.subject, SceneSubject):
            return self.question
        return self.question.resolve_for_example(self.subject.example)

    @property
    def has_heatmap(self) -> bool:
        return bool(self.block.heatmaps) and self.remedy is None

    def needs_mask(self, plan: Plan) -> bool:
        return self.maps or plan.needs_mask

    def check_mask(self, plan: Plan) -> None:
        if isinstance(self.subject, ImageSubject) and plan.needs_mask and self.subject.example.mask is None:
            raise InputError(f"It has no mask, which the plan {self.plan_name} needs.")

    def to_case(self, fitted: Plan | None = None, directory: Path | None = None) -> Case:
        """`directory` is the study's. Raises `InputError` if the scene's objects do not fit, or if a row is unusable.

        The scope of a fitted plan is checked once, before a study's first answer: see `running.plan_scope`.
        """
        block = self.block
        plan = block.plans[self.plan_name] or Plan().with_preset(FITTED, fitted)
        self.check_mask(plan)

        scene = image = ladder = None
        if isinstance(self.subject, SceneSubject):
            scene = self.subject.appearance.create_scene(self.subject.layout, self.subject.sweep)
            ladder = self.subject.appearance.ladder
            fields = templates.get_scene_fields(scene)
        else:
            outlines = self.rules.outlines or block.outlines
            image = self.subject.create_source(directory, with_mask=self.needs_mask(plan), outlines=outlines)
            fields = self.subject.example.fields

        question = self.resolved_question
        if question.template is None:
            prompt = Prompt(str(question.level), block.answer_format, ladder)
        else:
            prompt = Prompt(
                text=templates.fill(question.template, fields), asks_for=question.asks_for if scene else None
            )
        max_new_tokens = None if block.max_new_tokens == DEFAULT_MAX_NEW_TOKENS else block.max_new_tokens
        maps = MapOptions(lpv_sign=self.rules.lpv_sign)
        thinking = self.rules.default_thinking if block.thinking is None else block.thinking
        case = Case(scene, image, prompt, plan, block.detail, max_new_tokens, maps, block.system_prompt, thinking)
        return case.allow_out_of_scope()
