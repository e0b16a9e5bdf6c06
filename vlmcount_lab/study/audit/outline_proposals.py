"""Proposes where SAM should outline objects: at the peaks of an answer's heatmap."""

import numpy as np
from scipy import ndimage

from vlmcount_lab.study.running.heatmaps import decode_heatmap
from vlmcount_lab.study.running.rows import Row

_MIN_PEAK_LEVEL = 0.6  # of the map's range
_MAX_PEAKS = 12


def find_peaks(row: Row) -> list[tuple[float, float]]:
    """[x, y] as fractions of the image, the hottest first. Empty if `row` has no heatmap."""
    if "heatmap" not in row:
        return []
    grid = decode_heatmap(row["heatmap"])
    regions, region_count = ndimage.label((grid == ndimage.maximum_filter(grid, 3)) & (grid >= _MIN_PEAK_LEVEL))
    cells = sorted(ndimage.maximum_position(grid, regions, range(1, region_count + 1)), key=lambda cell: -grid[cell])
    top_left, bottom_right = np.reshape(row["heatmap"]["box"], (2, 2))
    points = (top_left + (bottom_right - top_left) * (np.add(cell, 0.5) / grid.shape)[::-1] for cell in cells)
    return [(float(x), float(y)) for x, y in points if 0 <= x < 1 and 0 <= y < 1][:_MAX_PEAKS]
