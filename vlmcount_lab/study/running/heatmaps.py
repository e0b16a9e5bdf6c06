"""The heatmap that an audit stores with an answer: at most 64 by 64 cells of one byte each."""

from typing import Annotated, Any, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, model_validator

from vlmcount_lab.map_options import ENCODER_MAP
from vlmcount_lab.result import Result
from vlmcount_lab.scoring.overlap import has_signal

_MAX_SIDE = 64

_Fraction = Annotated[float, Field(ge=-16, le=16)]


class StoredHeatmap(BaseModel):
    name: str
    rows: Annotated[  # hexadecimal: 00 is the minimum, and ff the maximum
        list[Annotated[str, Field(pattern=f"^([0-9a-fA-F]{{2}}){{1,{_MAX_SIDE}}}$")]],
        Field(min_length=1, max_length=_MAX_SIDE),
    ]
    box: tuple[_Fraction, _Fraction, _Fraction, _Fraction]  # left, top, right and bottom, as fractions of the image

    @model_validator(mode="after")
    def _check_rectangular(self) -> Self:
        if len(set(map(len, self.rows))) > 1:
            raise ValueError("its rows differ in length")
        return self


def serialize_heatmap(result: Result) -> dict[str, Any] | None:
    """Encoder Grad-CAM, or else LPV. None if the result has neither, or if its map does not explain a count."""
    name = next((name for name in (ENCODER_MAP, "lpv") if name in result.maps), None)
    if name is None or result.count is None:
        return None
    cells = Image.fromarray(np.array(result.maps[name].grid, np.float32))
    grid = np.asarray(cells.resize([min(side, _MAX_SIDE) for side in cells.size], Image.Resampling.BOX))
    if not has_signal(grid):
        return None
    levels = np.rint(255 * (grid - grid.min()) / np.ptp(grid)).astype(np.uint8)
    return {"name": name, "rows": [row.tobytes().hex() for row in levels], "box": result.grid_box}


def decode_heatmap(heatmap: dict[str, Any]) -> np.ndarray:
    """[row, column], from 0 to 1."""
    return np.array([np.frombuffer(bytes.fromhex(row), np.uint8) for row in heatmap["rows"]]) / 255
