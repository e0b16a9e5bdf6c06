"""A user-provided image with its mask, from files or from memory."""

import io
import os
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Annotated, Any

import imagecodecs
import numpy as np
from PIL import Image

from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.decoding.decoded_image import MAX_SIDE, DecodedImage, get_working_size
from vlmcount_lab.stimuli.decoding.image_files import copy_image, read_image
from vlmcount_lab.stimuli.decoding.masks import POINT_MASK_WARNING, is_point_mask, read_labels
from vlmcount_lab.stimuli.decoding.pixels import read_pixels
from vlmcount_lab.stimuli.stimulus import MAX_TRUE_COUNT, Stimulus
from vlmcount_lab.support import validation
from vlmcount_lab.support.field_types import Parser, Range, validated_dataclass

_MEMORY_PREFIX = "memory:"


@validated_dataclass()
class ImageSource:
    """`path` and `mask` also take a PIL image, an array, or the bytes of an image file.

    That is copied into `held`, and the field becomes "memory:" and its digest. So sources with the same pixels are
    equal, and hash alike.
    """

    path: Annotated[str, Parser()] = ""
    mask: Annotated[str | None, Parser()] = None  # a path, or "sam"
    true_count: Annotated[int, Range(0, MAX_TRUE_COUNT)] | None = None
    # For SAM: one point per object. No points means automatic masks.
    clicks: Annotated[
        tuple[tuple[int, int], ...], Parser(lambda value: validation.parse_points("clicks", value, MAX_SIDE))
    ] = ()
    held: Annotated[Mapping[str, DecodedImage], Parser()] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        held = dict(self.held)
        path = _register_source("path", self.path, held)
        mask = None if self.mask is None else _register_source("mask", self.mask, held)
        vars(self).update(
            path=path,
            mask="sam" if mask and validation.canonicalize(mask) == "sam" else mask,
            held={name: decoded for name, decoded in held.items() if name in (path, mask)},
        )
        if self.clicks and self.mask != "sam":
            raise InputError("clicks are for SAM: set the mask to 'sam'.", field="clicks")

    @classmethod
    def from_dict(cls, data: object) -> "ImageSource":
        if isinstance(data, Mapping) and data.get("held") == {}:  # as `dataclasses.asdict` writes a source of files
            data = {name: value for name, value in data.items() if name != "held"}
        return cls(**validation.parse_section("image", data, ("path", "mask", "true_count", "clicks")))

    def to_dict(self) -> dict[str, Any]:
        """An image in memory appears by its digest alone. `Case.save` and `Result.save` write the pixels too."""
        clicks = validation.to_json_data(self.clicks)
        return {"path": self.path, "mask": self.mask, "true_count": self.true_count, "clicks": clicks}

    def without_annotations(self) -> "ImageSource":
        """Without the true count, mask file and clicks, which belong to one question. Automatic SAM belongs to none."""
        is_automatic = self.mask == "sam" and not self.clicks
        return replace(self, true_count=None, mask="sam" if is_automatic else None, clicks=())

    def load(self, *, top_bytes: bool = False) -> Stimulus:
        """The image with its mask file. The lab adds a SAM mask, since that needs a model.

        With `top_bytes`, high-depth colour is read from its top 8 bits, as it was for results of format 1.
        """
        decoded = self._decode(self.path, top_bytes)
        image_size = decoded.size
        pixels, notes = read_pixels(decoded)
        del decoded  # so that a large image and its mask are never both in memory at full size
        if self.mask is None or self.mask == "sam":
            return Stimulus(pixels, None, self.true_count, notes)

        mask = self._decode(self.mask, top_bytes, as_mask=True).resize_nearest()
        _check_same_size(mask.size, image_size)
        labels, mask_notes = read_labels(mask, self.true_count)
        if has_point_mask := is_point_mask(labels):
            mask_notes += (POINT_MASK_WARNING,)
        return Stimulus(pixels, labels, self.true_count, notes + mask_notes, has_point_mask=has_point_mask)

    def _decode(self, name: str, top_bytes: bool, *, as_mask: bool = False) -> DecodedImage:
        if name in self.held:
            return self.held[name]
        if is_in_memory(name):
            advice = "Use case.save or result.save, which write the pixels too."
            raise InputError(f"This case's image or mask was in memory, and was not stored with it. {advice}")
        return read_image(Path(name), top_bytes=top_bytes, as_mask=as_mask)


def is_image_data(value: object) -> bool:
    """Whether this is a PIL image, an array, or the bytes of an image file."""
    return isinstance(value, Image.Image | bytes) or hasattr(value, "__array__")


def is_in_memory(name: str | None) -> bool:
    return name is not None and name.startswith(_MEMORY_PREFIX)


def is_file(name: str | None) -> bool:
    """Whether a source's `path` or `mask` names a file."""
    return name not in (None, "sam") and not is_in_memory(name)


def encode_png(image: Image.Image | np.ndarray) -> bytes:
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, "PNG")
    return buffer.getvalue()


def encode_photo_png(pixels: np.ndarray) -> bytes:
    """On photos, run-length coding compresses as well as `encode_png`, in a sixth of the time."""
    png = imagecodecs.PNG
    return bytes(imagecodecs.png_encode(pixels, level=1, strategy=png.STRATEGY.RLE, filter=png.FILTER.PAETH))


def _register_source(field: str, value: object, held: dict[str, DecodedImage]) -> str:
    """The text that stands for a path, or for an image, which is added to `held`."""
    if is_image_data(value):
        label = "the mask" if field == "mask" else "the image"
        if isinstance(value, bytes):
            decoded = read_image(value, label)
        else:
            decoded = copy_image(value, label, as_mask=field == "mask")
        name = _MEMORY_PREFIX + decoded.compute_digest()[:32]
        held[name] = decoded
        return name
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return validation.parse_text(field, text, label=f"image {field}")


def _check_same_size(mask: tuple[int, int], image: tuple[int, int]) -> None:
    """Either of the two may already have been scaled down, as the lab's own copies are."""
    if mask in (image, get_working_size(image)) or image == get_working_size(mask):
        return
    scaled = get_working_size(image)
    scaled_note = "" if scaled == image else f", or {scaled[0]}×{scaled[1]} once scaled down"
    sizes = f"The mask is {mask[0]}×{mask[1]}, and the image is {image[0]}×{image[1]}{scaled_note}."
    raise InputError(f"{sizes} They must be the same size.", field="mask")
