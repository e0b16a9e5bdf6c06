"""Which augmentations and counterfactuals a question permits, and paraphrases of it.

A question is *plain* if it asks for the count of a named object, with no condition. Only allowlisted words pass, so a
question in another language, or one with a condition, is never classified as plain.
"""

import re
from dataclasses import replace

from vlmcount_lab.case import Case
from vlmcount_lab.scoring.parsing.nouns import is_plural
from vlmcount_lab.scoring.parsing.patterns import compile_any
from vlmcount_lab.scoring.parsing.question import parse_question
from vlmcount_lab.stimuli import prompts
from vlmcount_lab.stimuli.distractors import Distractors
from vlmcount_lab.stimuli.prompts import Prompt
from vlmcount_lab.stimuli.rendering import palette, shapes
from vlmcount_lab.stimuli.scene import Scene

# Allowlists of wording that cannot change which objects are counted.
_NEUTRAL_PHRASE = compile_any(
    r"\b(?:if (?:there (?:are|is)|you (?:see|find)) (?:none|no \w+)|if none\b(?: are \w+)?)"
    r",? \w+(?: with)? (?:0|zero)\b",
    r"\byou are an? (?:\w+ ){0,3}(?:counter|assistant|annotator|expert)\b(?=[.!]|$)",
    r"\b(?:(?:an?|one|single|whole|arabic) )+(?:word|number|integer|numeral)(?: or (?:an? )?(?:phrase|number|word))?\b",
    r"\b(?:no|without|do not|don't)(?: (?:any|add|include|give|use|extra|other|additional))*"
    r" (?:words|text|explanations?|explain|commentary|punctuation|units)\b",
    r"\bnothing (?:else|more)\b|\b(?:number|count|answer) alone\b|\bstep[ -]by[ -]step\b|\be\.g\.|'s\b|\{\w*\}",
)
_NEUTRAL_WORD = compile_any(
    r"how|many|what|count|the|this|an?|number|total|of|all|each|every|are|is|there|in|can|do|does|you|see|visible|shown"
    r"|present|appears?|contains?|exactly|image|picture|photo|scene|here|please|answer|reply|respond|give|with|within"
    r"|only|just|single|as|integer|digits?|numeral|curly|brackets|eg|10|directly|and|ignor(?:e|ing)|any|others?|ones"
    r"|objects|be|seen|pictured|depicted|displayed|given|provided|attached|photograph|altogether|exact|tell|me|could"
    r"|use|using|for|your|write|return|output|provide|state|say|report|put|final|question|response|format|numeric(?:al)?"
    r"|look|at|study|examine|closely|carefully|think|then|it|them|show|find|spot|braces|briefly"
)
_EXCLUSION_WORD = re.compile(r"ignor(?:e|ing)|others?")
_SHAPES = {*shapes.SHAPES, "square", "hexagon"}
_ATTRIBUTE_WORDS = {*_SHAPES, *map(prompts.to_prompt_term, palette.OBJECT_COLORS)}
# Object names whose count mirroring, moving, resizing or cropping could change.
_NON_INVARIANT_WORD = re.compile(
    r"\b(?:left|right|top|bottom|up|down|upper|lower|middle|cent(?:er|re|ral)|corner|edge|front|back|fore|north|south"
    r"|east|west|clockwise|anti|counterclock|invert|mirror|facing|pointing|letter|word|digit|numeral|number|character"
    r"|vowel|consonant|text|line|sentence|time|row|column|pair|group|cluster|gap|intersection|crossing|overlap|touch"
    r"|separate|isolated|hidden|near|far|distant|big|large|small|tiny|little|huge|tall|short|long|size|colors|colours"
    r"|kind|type|more|fewer|less|different|unique)(?:s|e?r|e?st|ger|gest|most|wards?|right|side|ground|p?ing|ed)?\b|^[a-z](?:'?s)?$"
)


def get_object_phrase(case: Case) -> str | None:
    """What a typed question counts, such as "red cups" or "cup". None if that is not known."""
    phrase = parse_question(case.prompt.text or "").object_phrase
    return phrase if phrase and not any(_NON_INVARIANT_WORD.search(word) for word in phrase.split()) else None


def is_about_shapes(case: Case) -> bool:
    """Whether a typed question plainly counts some of a scene's objects, and not, say, its background's stripes."""
    noun = (get_object_phrase(case) or "").rpartition(" ")[2].removesuffix("s")
    return is_plain(case) and noun in {*_SHAPES, "object", "shape"}


def is_object_count(case: Case) -> bool:
    """Whether the question is plain and, on a scene, is about its objects. The answer then adds up over parts."""
    if case.scene and case.prompt.text is not None:
        return is_about_shapes(case)
    return is_plain(case)


def is_plain(case: Case) -> bool:
    """Whether the question stays true wherever the objects lie, however large, and whatever is behind them."""
    if case.prompt.text is None:
        return True
    object_phrase = get_object_phrase(case)
    if object_phrase is None:
        return False
    remainder = " ".join(case.prompt.text.lower().replace("’", "'").split()).replace(object_phrase, " ", 1)
    words = re.findall(r"\w+", _NEUTRAL_PHRASE.sub(" ", remainder))
    knows_objects = case.scene is not None and case.asks_for is not None  # so an attribute can only select objects
    return all(
        _NEUTRAL_WORD.fullmatch(word) or (knows_objects and word.removesuffix("s") in _ATTRIBUTE_WORDS)
        for word in words
    )


def asks_for_same_objects(case: Case, other: Case) -> bool:
    """Whether the two questions differ only in words that cannot change which objects are counted."""

    def get_content_words(variant: Case) -> list[str]:
        words = re.findall(r"\w+", variant.prompt.render(variant.scene).lower())
        return [
            word.removesuffix("s")
            for word in words
            if _EXCLUSION_WORD.fullmatch(word) or not _NEUTRAL_WORD.fullmatch(word)
        ]

    return get_content_words(case) == get_content_words(other)


def build_count_prompt(object_phrase: str, case: Case) -> Prompt:
    """A plain question about `object_phrase`, worded differently from the case's own."""
    original_text = (case.prompt.text or "").lower()
    if not is_plural(object_phrase.split()[-1]):
        question = f"Look for every {object_phrase} in this image. How many are there?"
    elif "how many" in original_text:
        question = f"Count the {object_phrase} in this image."
    else:
        question = f"How many {object_phrase} are there in this image?"
    return Prompt(text=question + prompts.ANSWER_FORMATS[case.prompt.answer_format or "number"])


def build_presence_prompt(case: Case) -> Prompt:
    """A yes-or-no question about the objects that the case counts. `is_object_count(case)` must hold."""
    if case.scene and case.asks_for:
        object_phrase = _describe_objects(case.scene, case.asks_for)
    else:
        object_phrase = get_object_phrase(case) or "object"
    verb = "Are" if is_plural(object_phrase.split()[-1]) else "Is"
    return Prompt(text=f"{verb} there any {object_phrase} in this image? Answer yes or no.")


def paraphrase_prompt(case: Case) -> Prompt | None:
    """None unless the case's prompt is typed and plain."""
    object_phrase = get_object_phrase(case)
    if not (object_phrase and is_plain(case)):
        return None
    return replace(build_count_prompt(object_phrase, case), asks_for=case.prompt.asks_for)


def build_scene_prompt(scene: Scene, case: Case) -> Prompt:
    """A plain question about the objects of `scene` that the case asks for."""
    return replace(build_count_prompt(_describe_objects(scene, str(case.asks_for)), case), asks_for=case.asks_for)


def _describe_objects(scene: Scene, asks_for: str) -> str:
    """Such as "red circles". It names every attribute in which the targets and the distractors differ."""
    if asks_for == "all" and scene.distractor_count:
        return "shapes"
    color, shape, texture = scene.object_color, scene.shape, scene.object_texture
    if asks_for == "distractors":
        distractors = scene.distractors or Distractors()
        color, shape, texture = distractors.color or color, distractors.shape or shape, distractors.texture or texture

    words = ["hexagons" if shape == "polygon" else f"{prompts.to_prompt_term(shape)}s"]
    if color != "multicolor":
        words.insert(0, prompts.to_prompt_term(color))
    elif scene.distractor_count and "color" in scene.get_distinguishing_attributes():
        others = scene.object_color if asks_for == "distractors" else scene.distractors and scene.distractors.color
        words.insert(0, f"non-{prompts.to_prompt_term(str(others))}")
    if scene.distractor_count and "texture" in scene.get_distinguishing_attributes():
        words.insert(0, "plain" if texture == "none" else f"{prompts.to_prompt_term(texture)}-patterned")
    return " ".join(words)
