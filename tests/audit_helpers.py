"""Photos of red squares, and a scripted model that miscounts those with a blue corner."""

import csv
import io
from dataclasses import replace

import numpy as np
from PIL import Image

from tests.counters import Observation
from tests.study_helpers import ScriptedLab
from vlmcount_lab import ImageSource


def save_squares(path, count, is_hard=False, shade=200):
    """A hard photo has a blue square at its top right. `shade` makes the pixels unique."""
    pixels = np.full((96, 128, 3), (150, shade, 150), np.uint8)
    for index in range(count):
        top, left = 30 + 20 * (index // 5), 10 + 22 * (index % 5)
        pixels[top : top + 10, left : left + 10] = 255, 0, 0
    if is_hard:
        pixels[6:20, 104:120] = 0, 0, 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def save_photos(directory, photo_count):
    """Every second photo is hard. Return the true counts by file name."""
    true_counts = {f"{index:03}.png": 1 + index % 7 for index in range(photo_count)}
    for index, (name, count) in enumerate(true_counts.items()):
        save_squares(directory / name, count, index % 2 == 1, 120 + index)
    return true_counts


def count_squares(case):
    """On a hard photo it adds 2, or 4 if the photo is mirrored. It is right whenever it is asked “how many”."""
    pixels = case.stimulus().pixels
    count = len(Observation(pixels, "", "low").reds)
    is_blue = (pixels[..., 2] > 200) & (pixels[..., 0] < 90)
    if not is_blue.any() or "how many" in case.prompt.text.lower():
        return count
    return count + (2 if is_blue[:, 64:].any() else 4)


class AuditedLab(ScriptedLab):
    """Its probabilities do not depend on the true count, and it has no maps."""

    def __init__(self, predict=count_squares):
        super().__init__(predict)

    def probe(self, case, count_probabilities=True, **options):
        return self.answer([case], count_probabilities)[0]

    def answer(self, cases, count_probabilities=False, stimuli=None, **options):
        if stimuli:
            cases = [replace(case, image=ImageSource(each.pixels)) for case, each in zip(cases, stimuli, strict=True)]
        return super().answer(cases, count_probabilities)

    def result(self, case, count_probabilities=False):
        result = super().result(case, count_probabilities)
        if result.count_probabilities:
            result.count_probabilities[:] = [0.75 * (count == result.count) for count in range(100)]
        return result


def write_counts(path, true_counts):
    path.write_text("file,count\n" + "".join(f"{name},{count}\n" for name, count in true_counts.items()))


def read_csv(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig"))))
