"""A session's uploaded images and masks. Each is read once, and stored under the digest of its pixels."""

import base64
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from vlmcount_lab.case import Case
from vlmcount_lab.errors import InputError
from vlmcount_lab.result.pixels import compute_mask_digest
from vlmcount_lab.stimuli.decoding.image_files import read_header
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.ui.image_html import ImagePreview
from vlmcount_lab.ui.page import Action, Page, get_digest

PREVIEW_SIDE = 768
_MAX_STORED_IMAGES = 60  # more than the history can reference
_MAX_FILE_NAMES = 150


@dataclass(frozen=True)
class StoredImage:
    """What the page needs to show an image or a mask without reading its file again."""

    size: tuple[int, int]
    preview: ImagePreview  # for a mask, its image with the contours
    warnings: tuple[str, ...]  # warnings from reading the original file
    object_count: int = 0


@dataclass(frozen=True)
class UploadedFile:
    index: int | None  # among the action's files; None for one that the server read from its own disk
    name: str
    path: Path


@contextmanager
def open_uploads(page: Page, action: Action) -> Iterator[list[UploadedFile]]:
    """Yield the uploaded files of `action`, and delete them afterwards. Errors use the original file names."""
    storage = page.backend.storage
    directories = [storage.get_path(page.session.id, upload.upload) for upload in action.uploads]
    files: list[UploadedFile] = []
    try:
        for index, (upload, directory) in enumerate(zip(action.uploads, directories, strict=True)):
            if upload.error or not storage.contains_path(directory):
                raise InputError(upload.error or f"The lab had no space to store {upload.name}. Open it again.")
            files.append(UploadedFile(index, upload.name, next(directory.iterdir())))
        yield files
    except InputError as error:
        message = str(error)
        for file in files:
            message = message.replace(str(file.path), file.path.name).replace(file.path.name, file.name)
        raise InputError(message) from error
    finally:
        for directory in directories:
            storage.delete(directory)


def store_image(page: Page, file: UploadedFile) -> str:
    """Return the path of the stored copy: upright RGB pixels, exactly as the model receives them."""

    def decode_file() -> tuple[str, StoredImage]:
        stimulus = ImageSource(str(file.path)).load()
        _write_png(page, stimulus.digest, stimulus.image)
        preview = ImagePreview.from_stimulus(stimulus, PREVIEW_SIDE)
        return stimulus.digest, StoredImage(stimulus.image.size, preview, stimulus.warnings)

    return _store_file(page, file, decode_file, read_header(file.path, as_mask=False).decoding_bytes)


def store_mask(page: Page, file: UploadedFile, image_path: str) -> str:
    """Return the path of the stored copy, which has one label per object."""
    image = get_stored_image(page, image_path)

    def decode_file() -> tuple[str, StoredImage]:
        stimulus = ImageSource(image_path, str(file.path)).load()
        assert stimulus.labels is not None
        digest = compute_mask_digest(stimulus.labels)
        _write_png(page, digest, Image.fromarray(stimulus.labels))
        preview = image.preview.with_mask(stimulus.labels)
        return digest, StoredImage(image.size, preview, stimulus.warnings, int(stimulus.labels.max()))

    memory_bytes = read_header(file.path).decoding_bytes + read_header(Path(image_path), as_mask=False).decoding_bytes
    return _store_file(page, file, decode_file, memory_bytes)


def _write_png(page: Page, digest: str, image: Image.Image) -> None:
    if page.backend.storage.contains_path(Path(page.get_image_path(digest))):
        return
    encoded = io.BytesIO()
    image.save(encoded, "png", compress_level=1)
    with page.backend.storage.reserve_path(page.session.image_owner, f"{digest}.png", encoded.tell()) as path:
        path.write_bytes(encoded.getbuffer())


def _store_file(page: Page, file: UploadedFile, decode: Callable[[], tuple[str, StoredImage]], num_bytes: int) -> str:
    page.backend.policy.check_decoding(num_bytes)
    digest, record = page.backend.run_file_task(decode, num_bytes)
    images = page.session.images
    images.pop(digest, None)
    images[digest] = record
    for evicted in list(images)[:-_MAX_STORED_IMAGES]:
        del images[evicted]
        page.backend.storage.delete(Path(page.get_image_path(evicted)))

    labels = page.state.labels
    labels.pop(digest, None)
    labels[digest] = file.name
    page.state.labels = dict(list(labels.items())[-_MAX_FILE_NAMES:])
    server_images = {*page.state.server_images, *([digest] if file.index is None else [])}
    page.state.server_images = sorted(server_images & page.state.labels.keys())

    # The browser stores the file, so that it can send it again after a restart.
    path = page.get_image_path(digest)
    if file.index is not None:
        page.effects.append({"keep": digest, "index": file.index})
    else:
        content = base64.b64encode(Path(path).read_bytes()).decode()
        page.effects.append({"keep": digest, "name": file.name, "base64": content})
    return path


def list_paths(case: Case) -> list[str]:
    """The image path, followed by the mask path if there is a mask file."""
    if case.image is None:
        return []
    return [case.image.path] + ([] if case.image.mask in (None, "sam") else [str(case.image.mask)])


def is_stored(page: Page, path: str) -> bool:
    return get_digest(path) in page.session.images and page.backend.storage.contains_path(Path(path))


def list_missing_digests(page: Page) -> list[str]:
    return [get_digest(path) for path in list_paths(page.case) if not is_stored(page, path)]


def get_stored_image(page: Page, path: str) -> StoredImage:
    if not is_stored(page, path):
        raise InputError(f"The lab no longer has {page.get_file_name(path)}. Open that file again.")
    return page.session.images[get_digest(path)]


def restore_file(page: Page, action: Action) -> None:
    """Store a lost file that the browser has resent. If the file has changed, it stays missing."""
    with open_uploads(page, action) as files:
        image = page.case.image
        if image and files and action.value == get_digest(image.path):
            store_image(page, files[0])
        elif image and files:
            store_mask(page, files[0], image.path)


def get_preview(page: Page, case: Case) -> ImagePreview:
    """The image of `case`, with the contours of its mask file."""
    image, *mask = (get_stored_image(page, path).preview for path in list_paths(case))
    return replace(image, mask_layers=mask[0].mask_layers, centres=mask[0].centres) if mask else image


def list_warnings(page: Page, case: Case) -> list[str]:
    """Warnings from reading the original files, which the stored copies would not repeat."""
    stored_images = [get_stored_image(page, path) for path in list_paths(case) if is_stored(page, path)]
    return [warning for image in stored_images for warning in image.warnings]


def import_case(page: Page, case: Case, name: str) -> Case:
    """Return `case`, from a study or an experiment, with its files or pixels replaced by stored copies.

    `name` is the image's file name on the page, and the mask's name is derived from it.
    """
    if case.image is None:
        return case
    if case.image.held:
        with TemporaryDirectory() as directory:
            case.save(Path(directory) / "case.json")
            return import_case(page, Case.load(Path(directory) / "case.json"), name)
    if all(Path(path).parent == page.backend.storage.root for path in list_paths(case)):
        return case
    image_path, *mask_paths = map(Path, list_paths(case))
    source = replace(case.image, path=store_image(page, UploadedFile(None, name, image_path)))
    for mask_path in mask_paths:
        mask = UploadedFile(None, f"{Path(name).stem} (mask).png", mask_path)
        source = replace(source, mask=store_mask(page, mask, source.path))
    return replace(case, image=source)


def get_png_name(image_name: str) -> str:
    """A PNG file name for a data set's `image_name`, which may be a path or a row's label."""
    stem = re.sub(r"\.(?:jpe?g|png|webp|tiff?|bmp|gif|hei[cf]|avif)$", "", image_name, flags=re.IGNORECASE)
    return re.sub(r'[\\/:*?"<>|]', "_", stem)[-100:] + ".png"


def download_server_images(page: Page, case: Case) -> list[str]:
    """Download those of the files of `case` that the user did not upload, and return their names."""
    paths = [path for path in list_paths(case) if get_digest(path) in page.state.server_images]
    for path in paths:
        get_stored_image(page, path)
        page.download_file(page.get_file_name(path), Path(path).read_bytes())
    return [page.get_file_name(path) for path in paths]
