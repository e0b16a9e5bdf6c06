"""Tables for any design: accuracy and errors by whatever varied, with paired differences."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median_high

from more_itertools import map_reduce

from vlmcount_lab.scoring.estimates import Baseline, Row
from vlmcount_lab.study.design.layouts import get_bucket_name
from vlmcount_lab.study.design.subjects import CUSTOM_IMAGES
from vlmcount_lab.study.report import factors
from vlmcount_lab.study.report.cells import (
    COUNT_METRICS,
    PROBABILITY_METRICS,
    Key,
    Labels,
    Table,
    TableSpec,
    get_image_key,
    get_prompt_label,
    select_main_setting,
)
from vlmcount_lab.study.report.factors import DesignFactor
from vlmcount_lab.study.report.remedies_table import build_remedies_spec
from vlmcount_lab.study.report.row_inputs import get_target_count
from vlmcount_lab.study.report.runs import StudyRun
from vlmcount_lab.study.report.tables import FIGURE_MAPS, MAP_METRICS, is_paper_row
from vlmcount_lab.support.formatting import humanize, join_names

_METRICS = COUNT_METRICS | PROBABILITY_METRICS
_MAX_UNBUCKETED_COUNTS = 12
_MIN_GROUP_SIZE = 4
_BASELINE_NOTE = "Δ is the difference from the baseline, paired by image and prompt."


def build_general_specs(runs: Sequence[StudyRun], by: Sequence[str] = ()) -> dict[str, TableSpec]:
    """The tables of what the designs varied come first. The paper's own designs have its tables, and get only one."""
    rows = [row for run in runs for row in run.rows]
    tables = {"remedies": build_remedies_spec(runs)} if any(run.remedied for run in runs) else {}
    if has_only_paper_rows(runs):
        spec = _build_plan_spec("Every plan that was run", ("preset", "level"), _get_plan_and_prompt)
        return tables | {"conditions": spec}

    for factor in factors.list_design_factors([run.manifest.study for run in runs]):
        if any(_select_matched_rows(factor, _select_main_plan(run.rows)[0]) for run in runs):
            tables[f"by_{factor.name}"] = _build_factor_spec(factor)

    has_multiple_plans = len({row["preset"] for row in rows}) > 1
    by_plan = _build_plan_spec("By plan" if has_multiple_plans else "Overall", ("plan",), lambda row: (row["preset"],))
    by_count = _build_grouped_spec("true count", _make_count_labeler(rows), has_multiple_plans)
    has_multiple_counts = any(len(block.counts or ()) > 1 for run in runs for block in run.manifest.study.blocks)
    if has_multiple_counts and not has_multiple_plans:
        tables |= {"by_count": by_count, "by_plan": by_plan}
    else:
        tables |= {"by_plan": by_plan, "by_count": by_count}

    if all(row["axis"] == CUSTOM_IMAGES for row in rows) and _has_small_groups(rows, _make_count_labeler(rows)):
        del tables["by_count"]

    for safe_name, column in factors.select_grouping_columns(rows, by).items():
        get_value = partial(_get_column_value, column)
        if column in by or not _has_small_groups(rows, get_value):
            tables[f"by_column_{safe_name}"] = _build_grouped_spec(column, get_value, has_multiple_plans)
    if len({(get_prompt_label(row), factors.format_scene_label(row)) for row in rows}) > 1:
        tables["conditions"] = _build_conditions_spec(rows)
    tables["maps"] = _build_map_scores_spec()
    return tables


def _has_small_groups(rows: Sequence[Row], get_value: Callable[[Row], str | None]) -> bool:
    """Whether most groups would have under `_MIN_GROUP_SIZE` cases. Such a table shows only noise."""
    sizes = Counter(value for value, _ in {(get_value(row), row["value"]) for row in rows} if value is not None)
    return not sizes or median_high(sizes.values()) < _MIN_GROUP_SIZE


def has_only_paper_rows(runs: Sequence[StudyRun]) -> bool:
    return all(is_paper_row(row) for run in runs for row in run.rows)


def _get_plan_and_prompt(row: Row) -> Key:
    return row["preset"], get_prompt_label(row)


def _get_image_and_prompt(row: Row) -> Hashable:
    return get_image_key(row), get_prompt_label(row)


def _accept_row(row: Row) -> bool:
    return True


def _build_plan_spec(
    title: str, columns: tuple[str, ...], get_labels: Labels, uses: Callable[[Row], bool] = _accept_row
) -> TableSpec:
    def tabulate(rows: list[Row]) -> Table:
        table = Table()
        without_plan = [row for row in rows if row["preset"] == "baseline"]
        baseline = Baseline(without_plan, _get_image_and_prompt)
        for group_labels, group in map_reduce(rows, get_labels).items():
            table.add_means(group_labels, group, _METRICS)
            if without_plan and group[0]["preset"] != "baseline":
                table.add_differences(group_labels, group, baseline, _METRICS)
                table.note = _BASELINE_NOTE
        return table

    return TableSpec(title, "", columns, uses, tabulate)


def _build_grouped_spec(column: str, get_value: Callable[[Row], str | None], has_multiple_plans: bool) -> TableSpec:
    """By something that differs between images, so that only the plans can be paired."""

    def get_labels(row: Row) -> Key:
        return (str(get_value(row)), row["preset"]) if has_multiple_plans else (str(get_value(row)),)

    columns = (column, "plan") if has_multiple_plans else (column,)
    spec = _build_plan_spec(f"By {column}", columns, get_labels, uses=lambda row: get_value(row) is not None)
    return replace(spec, verbatim=(column,))


def _make_count_labeler(rows: Sequence[Row]) -> Callable[[Row], str]:
    def format_true_count(row: Row) -> str:
        return str(row["true_count"])

    is_sparse = all(row["axis"] == CUSTOM_IMAGES for row in rows) and _has_small_groups(rows, format_true_count)
    if len({row["true_count"] for row in rows}) <= _MAX_UNBUCKETED_COUNTS and not is_sparse:
        return format_true_count
    return lambda row: get_bucket_name(row["true_count"])


def _get_column_value(column: str, row: Row) -> str | None:
    return (row["columns"].get(column) or "(empty)") if "columns" in row else None


def _build_conditions_spec(rows: Sequence[Row]) -> TableSpec:
    describers = {"scenes": factors.format_scene_label, "prompt": get_prompt_label}
    varied = {name: describe for name, describe in describers.items() if len(set(map(describe, rows))) > 1}

    def get_labels(row: Row) -> Key:
        return (*(describe(row) for describe in varied.values()), row["preset"])

    return _build_plan_spec("Every condition", (*varied, "plan"), get_labels)


def _select_main_plan(rows: Sequence[Row]) -> tuple[list[Row], str]:
    """The answers under the baseline or, in a study without it, under the first plan by name."""
    plans = {row["preset"] for row in rows}
    plan = "baseline" if "baseline" in plans else min(plans, default="")
    return [row for row in rows if row["preset"] == plan], plan


def _select_matched_rows(factor: DesignFactor, rows: list[Row]) -> list[Row]:
    """The answers whose other conditions were run with several of the factor's values.

    Any others come from a block that varies something else, and would mix its effect into this one.
    """
    applicable = [row for row in rows if factor.get_value(row) is not None]
    groups = map_reduce(applicable, factor.get_other_conditions)
    return [row for group in groups.values() if len(set(map(factor.get_value, group))) > 1 for row in group]


def _build_factor_spec(factor: DesignFactor) -> TableSpec:
    def tabulate(rows: list[Row]) -> Table:
        rows, plan = _select_main_plan(rows)
        rows = _select_matched_rows(factor, rows)
        setting = ""
        if factor.name != "setting":
            rows, setting = select_main_setting(rows)
        groups = map_reduce(rows, lambda row: (str(factor.get_value(row)),))
        if not groups:
            return Table()

        first = factor.select_reference({value for (value,) in groups})
        baseline = Baseline(groups[(first,)], factor.get_pair_key)
        label = first if factor.name == "prompt" else humanize(first)
        reference = f"under the plan {humanize(plan)}, with Δ taken from “{label}”"
        table = Table(setting="; ".join(filter(None, [reference, setting])))
        confounds: set[str] = set()
        for get_labels, group in groups.items():
            table.add_means(get_labels, group, _METRICS)
            if get_labels != (first,):
                table.add_differences(get_labels, group, baseline, _METRICS)
                if pairs := baseline.find_pairs(group):  # the scenes with most objects reveal any confound
                    confounds.update(factor.find_confounds(*max(pairs, key=lambda pair: get_target_count(pair[0]))))
        table.note = _format_pairing_note(factor, confounds)
        return table

    return TableSpec(f"By {factor.label}", "", (factor.label,), _accept_row, tabulate, main_setting_only=False)


def _format_pairing_note(factor: DesignFactor, confounds: set[str]) -> str:
    if not confounds:
        return "Δ is paired: the two sides have the same scene seed or image, and differ in this alone."
    changes = join_names([f"the {factor.label}", *sorted(confounds)])
    return f"Δ is paired by seed and count. The two sides differ in {changes}, and Δ does not tell these effects apart."


def _build_map_scores_spec() -> TableSpec:
    scores = ("object IoU@50", "object chance", "AUC", "lift")

    def tabulate(rows: list[Row]) -> Table:
        table = Table()
        for (plan,), group in map_reduce(rows, lambda row: (row["preset"],)).items():
            for title in FIGURE_MAPS.values():
                table.add_means((title, plan), group, {score: MAP_METRICS[f"{title}: {score}"] for score in scores})
        return table

    def has_scores(row: Row) -> bool:
        return "maps" in row and any(metric(row) is not None for metric in MAP_METRICS.values())

    note = (
        "Over the answers that gave a count and have a mask. Compare each IoU with its chance level, and AUC with 0.5. "
        "The lift is the map's mean on the objects over its mean everywhere, so 1 is chance. "
        "It exists for small objects too."
    )
    return TableSpec("How well the maps find the objects", note, ("map", "plan"), has_scores, tabulate)
