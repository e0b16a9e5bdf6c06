import pytest

from tests.study_helpers import save_image


@pytest.fixture
def table(tmp_path):
    """Writes a table beside a.png and b.png, whose shades are 1 and 2."""
    save_image(tmp_path / "a.png", 1)
    save_image(tmp_path / "b.png", 2)

    def write(text, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write
