"""Times an audit's own work, with a loopback server that answers at once in place of a model."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tests.chat_server import build_completion, run_chat_server
from tests.page_client import PageClient
from vlmcount_lab import Lab, load_audit, load_case, run_audit
from vlmcount_lab.serving.backend import Backend
from vlmcount_lab.serving.model_host import ModelHost
from vlmcount_lab.serving.policy import Policy
from vlmcount_lab.ui.session import SessionStore


def save_photos(directory: Path, photo_count: int, width: int) -> None:
    """Smooth colours with sensor noise, which compress about as photos do."""
    directory.mkdir()
    generator = np.random.default_rng(0)
    size = width, width * 3 // 4
    noise = generator.integers(0, 12, (*size[::-1], 3), np.uint8)
    for index in range(photo_count):
        colors = Image.fromarray(generator.integers(0, 240, (24, 32, 3), np.uint8)).resize(size)
        Image.fromarray(np.asarray(colors) + noise).save(directory / f"{index:05}.jpg", quality=90)


def print_time(name: str, function: Callable[[], object]) -> None:
    start_time = time.perf_counter()
    function()
    print(f"{name}: {time.perf_counter() - start_time:.2f} s", flush=True)


def time_page(base_url: str, studies: Path) -> None:
    backend = Backend(ModelHost({"model": "instant", "base_url": base_url}), Policy(studies=studies))
    backend.host.start()
    page = PageClient.connect_in_process(backend, SessionStore(backend)).finish().set(tab="study")
    print_time("Page, show the sheet", lambda: page.do("choose_study", "audit"))
    print_time("Page, next 24 photos", lambda: page.set(audit_page=1))
    print_time("Page, open a photo", lambda: page.do("open_random_label"))
    for number in (1, 2):
        editor_id = page.regions["labelling"].partition('data-field="')[2][:32]
        page.set(label_count="3")
        print_time(f"Page, save label {number} and open the next", partial(page.do, "save_label", field=editor_id))
    backend.storage.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--width", type=int, default=640)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root, run_chat_server(lambda request: build_completion("3")) as server:
        photos, out = Path(root, "photos"), Path(root, "studies", "audit")
        save_photos(photos, options.photos, options.width)
        lab = Lab("instant", base_url=server.url)
        print_time(
            "Python, run", lambda: run_audit(lab, photos, out, "cup", progress=lambda *_: server.requests.clear())
        )
        print_time("Python, load", lambda: load_audit(out).entries)
        print_time("Python, one row's case", lambda: load_case(out, "00000.jpg"))
        command = [sys.executable, "-m", "vlmcount_lab", "audit", str(photos), "--object", "cup", "--out", str(out)]
        command += ["--model", "instant", "--base-url", server.url]
        print_time("Command, resume a finished audit", lambda: subprocess.run(command, check=True, capture_output=True))
        time_page(server.url, out.parent)


if __name__ == "__main__":
    main()
