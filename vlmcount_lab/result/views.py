"""A result as display blocks: charts, images and a table of scores."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from vlmcount_lab.charts import BLUE, GREEN, ORANGE, Axis, Chart, Panel, ReferenceLine, Series
from vlmcount_lab.display import overlays
from vlmcount_lab.display.blocks import Block, Pictures, Section, Table, Tile
from vlmcount_lab.errors import LabError
from vlmcount_lab.plans import STRATEGY_KINDS
from vlmcount_lab.result import captions
from vlmcount_lab.result.breakdown import describe_breakdown
from vlmcount_lab.result.record import ResultRecord
from vlmcount_lab.result.regions import compute_region_lifts
from vlmcount_lab.scoring.overlap import NO_MASK, has_signal
from vlmcount_lab.support.formatting import format_number

_PANEL_HEIGHT = 140


def build_result_blocks(result: ResultRecord) -> list[Block]:
    properties = {"Prompt": result.prompt, "Answer": result.answer + (" (truncated)" if result.cut_off else "")}
    if result.expected_count is not None:
        properties["Expected count"] = format_number(result.expected_count, ".2f")
    properties["Intervention"] = result.case.plan.title
    properties["Model"] = f"{result.model.get('id')}, {result.case.detail} detail"
    if result.maps:
        properties["Maps"] = captions.describe_target(result)

    blocks: list[Block] = [
        *filter(None, [describe_breakdown(result)]),
        *result.warnings,
        Table.from_mapping(properties),
    ]
    has_scores = any(heatmap.reason != NO_MASK for heatmap in result.maps.values())
    if has_scores and result.explains == "first_token":
        blocks.append(Section(captions.FIRST_TOKEN_SCORES, [_build_score_table(result)], collapsed=True))
    elif has_scores:
        blocks.append(_build_score_table(result))
    blocks.append(build_image_tiles(result))
    if result.count_probabilities:
        blocks.append(_plot_count_probabilities(result, None))
    return blocks


def build_image_tiles(result: ResultRecord, suffix: str = "") -> Block:
    """The image and each map over it, or an error message if its file is missing or has changed."""
    try:
        image, outlines = overlays.render_layers(result.stimulus(), overlays.TILE_PIXELS)
    except LabError as error:
        return str(error)
    tiles = [Tile("The image" + suffix, image)]
    for name, heatmap in result.maps.items():
        composite = overlays.render_overlay(image, np.array(heatmap.grid), result.grid_box, outlines)
        tiles.append(Tile(captions.get_map_title(name) + suffix, _append_color_bar(composite, np.array(heatmap.grid))))
    return Pictures(tiles)


def _append_color_bar(image: Image.Image, grid: np.ndarray) -> Image.Image:
    """`image` above the colour bar of `grid`, with the values at its ends."""
    if not has_signal(grid):
        return image
    low, high, signed = overlays.compute_color_scale(grid)
    tile = Image.new("RGB", (image.width, image.height + 24), "white")
    tile.paste(image)
    tile.paste(overlays.render_colorbar(signed).resize((image.width, 8)), (0, image.height + 2))
    draw = ImageDraw.Draw(tile)
    draw.text((1, image.height + 11), format_number(low, ".2g"), "black")
    draw.text((image.width - 1, image.height + 11), format_number(high, ".2g"), "black", anchor="ra")
    return tile


def _build_score_table(result: ResultRecord) -> Table:
    iou = captions.format_iou_name(result.case.maps.threshold)
    lifts = {name: compute_region_lifts(result, heatmap) for name, heatmap in result.maps.items()}
    regions = list(dict.fromkeys(region for by_region in lifts.values() for region in by_region))
    rows = []
    for name, heatmap in result.maps.items():
        overlap = format_number(heatmap.iou50_object, ".2f"), format_number(heatmap.chance_object, ".2f")
        auc = heatmap.reason or format_number(heatmap.auc, ".2f")
        sign_label = captions.describe_sign(result, heatmap)
        region_lifts = [format_number(lifts[name].get(region), ".2f") for region in regions]
        rows.append([captions.get_map_title(name), sign_label, *overlap, auc, *region_lifts])
    lift_headings = [f"Lift on {region}" for region in regions]
    return Table(["Map", "High values are", f"{iou} on objects", "By chance", "AUC", *lift_headings], rows)


def build_charts(result: ResultRecord, baseline: ResultRecord | None = None) -> dict[str, Chart]:
    """The charts that the result has data for, by name."""
    charts = {}
    if result.count_probabilities:
        charts["count_probabilities"] = _plot_count_probabilities(result, baseline)
    if result.vision_share:
        charts["vision_share"] = _plot_vision_share(result.vision_share, result.strategies)
    return charts


def _plot_count_probabilities(result: ResultRecord, baseline: ResultRecord | None) -> Chart:
    runs = {"intervention": result, "baseline": baseline} if baseline else {"the model": result}
    counts = _select_count_range(list(runs.values()))
    series = []
    for (name, run), color in zip(runs.items(), (BLUE, ORANGE), strict=False):
        probabilities = run.count_probabilities or []
        label = name if sum(probabilities) > 0.95 else f"{name} ({sum(probabilities):.0%} on 0-99)"
        if probabilities:
            series.append(Series(label, color, counts, [probabilities[count] for count in counts], bars=True))

    true_count = result.true_count
    rules = [] if true_count is None else [ReferenceLine("x", true_count, f"true count, {true_count}", GREEN, "dash")]
    panel = Panel(Axis("count", is_integer=True), Axis("probability"), series, rules)
    return Chart("Each count's probability", [[panel]], _PANEL_HEIGHT)


def _select_count_range(results: Sequence[ResultRecord]) -> range:
    """The counts to plot: those around the true count, and all of non-negligible probability."""
    counts = [min(result.true_count, 99) for result in results if result.true_count is not None]
    for result in results:
        probabilities = result.count_probabilities or []
        min_probability = 0.02 * max(probabilities, default=0)
        counts += [count for count, probability in enumerate(probabilities) if probability > min_probability]
    min_count = max(min(counts, default=0) - 3, 0)
    max_count = min(max(counts, default=20) + 3, 99)
    return range(min_count, max_count + 1)


def _plot_vision_share(fractions: list[float | None], strategies: list[str]) -> Chart:
    measured = {layer: fraction for layer, fraction in enumerate(fractions) if fraction is not None}
    series = []
    for strategy in dict.fromkeys(strategies[layer] for layer in measured):
        layers = [layer for layer in measured if strategies[layer] == strategy]
        label = "unchanged" if strategy == "none" else strategy
        color = STRATEGY_KINDS[strategy].color
        series.append(Series(label, color, layers, [measured[layer] for layer in layers], bars=True))
    if others := [layer for layer in range(len(fractions)) if layer not in measured]:
        series.append(Series("no attention weights", "gray", others, [0.0] * len(others), hollow=True))
    panel = Panel(Axis("layer", is_integer=True), Axis("attention on the image", percent=True), series)
    return Chart("Each layer's share of attention on the image", [[panel]], _PANEL_HEIGHT)
