"""Completes a data set for an audit, in which an image needs no true count."""

import re
from dataclasses import replace
from pathlib import Path

from more_itertools import map_reduce

from vlmcount_lab.datasets.example import Example
from vlmcount_lab.datasets.load_report import LoadReport
from vlmcount_lab.datasets.options import Options
from vlmcount_lab.errors import InputError
from vlmcount_lab.scoring.parsing.nouns import get_stem
from vlmcount_lab.support import validation


def complete_examples(
    examples: list[Example], image_files: dict[str, Path], options: Options, report: LoadReport
) -> list[Example]:
    """Select the examples of `options.object`, and add an unlabelled one for each image that has none.

    `image_files` are the images in the data set's directory, by relative path. It is empty for a data set in a file.
    """
    unlisted = _find_unlisted(examples, image_files)
    if any(example.question for example in examples):
        if options.object:
            report.notes.add(f"The data set has its own questions, so the object “{options.object}” is not used.")
    elif name := _select_object(examples, options.object, report):
        if any(each.true_count is not None and not each.object for each in examples) and not options.ignore_labels:
            assumption = f"The data set does not name its object, so its true counts are taken to be of “{name}”."
            report.notes.add(f"{assumption} If they count something else, choose to ignore the labels.")
        examples = [_ask_about(name, group, report) for group in map_reduce(examples, lambda each: each.path).values()]
        examples += [Example(file_name, path, None, object=name) for file_name, path in unlisted.items()]
        report.left_out.discard({*unlisted, *(path.name for path in unlisted.values())})
    if options.ignore_labels:
        examples = [replace(example, true_count=None, mask=None) for example in examples]
    return [replace(each, columns=each.columns | {"object": each.object or ""}) for each in examples]


def _find_unlisted(examples: list[Example], image_files: dict[str, Path]) -> dict[str, Path]:
    """A directory that contains masks and no listed image is excluded."""
    images = {example.path.resolve() for example in examples if isinstance(example.path, Path)}
    masks = {example.mask.resolve() for example in examples if isinstance(example.mask, Path)}
    mask_directories = {path.parent for path in masks} - {path.parent for path in images}
    listed = images | masks
    resolved = {name: path.resolve() for name, path in image_files.items()}
    return {
        name: image_files[name]
        for name, path in resolved.items()
        if path not in listed and path.parent not in mask_directories
    }


def _select_object(examples: list[Example], requested: str | None, report: LoadReport) -> str | None:
    """The data set's own name for `requested`, in the singular or plural. None if each of its classes is audited."""
    classes = sorted({example.object for example in examples if example.object})
    if requested is None:
        if not classes:
            raise InputError("Name the object to count, such as “bottle”.", field="object")
        return classes[0] if len(classes) == 1 else None
    matches = [name for name in classes if _get_stems(name) == _get_stems(requested)]
    if classes and not matches:
        hint = validation.suggest_spelling(requested, classes)
        report.notes.add(f"The data set has no class “{requested}”, so none of its labels is used.{hint}")
    return requested if requested in matches else next(iter(matches), requested)


def _get_stems(name: str) -> list[str]:
    return [get_stem(word) for word in re.split(r"[\W_]+", name.casefold())]


def _ask_about(object_name: str, examples: list[Example], report: LoadReport) -> Example:
    """The example about `object_name` among those of one image, or else an unlabelled one."""
    matches = [example for example in examples if example.object == object_name or not example.object]
    if not matches:
        first = examples[0]
        return Example(first.name.removesuffix(f" ({first.object})"), first.path, None, object=object_name)
    if len({example.true_count for example in matches}) > 1:
        report.notes.add("The data set gives several true counts for {}, so none is used.", "image", [matches[0].name])
        return replace(matches[0], object=object_name, true_count=None, mask=None)
    return replace(matches[0], object=object_name)
