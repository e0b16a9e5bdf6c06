from argparse import ArgumentParser, Namespace

from vlmcount_lab.cli.case_flags import add_case_flags, read_inputs, resolve_fitted_plan
from vlmcount_lab.cli.flags import add_model_flags, add_out_flag, add_sam_flag, load_lab
from vlmcount_lab.cli.terminal import show_stage_bar
from vlmcount_lab.result import Result
from vlmcount_lab.scoring import points
from vlmcount_lab.scoring.overlap import NO_MASK

PURPOSE = "run one case, and write its answer, maps and scores"
_TOP_COUNTS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_out_flag(parser)
    add_model_flags(parser)
    add_case_flags(parser)
    add_sam_flag(parser)


def run(options: Namespace) -> None:
    from vlmcount_lab.result import saving

    # Reject a bad image or directory before the model loads.
    case, model_options = read_inputs(options)
    case.stimulus()
    saving.check_output_directory(case, options.out)

    lab = load_lab(model_options)
    case = resolve_fitted_plan(case, options, lab)
    with show_stage_bar() as progress:
        result = lab.probe(case, progress=progress)
    stimulus = lab.stimulus(case)

    # Print first, so that a full disk does not lose the answer too.
    _print_result(result)
    if result.points and stimulus.labels is not None:
        print(f"Points: {points.match_points(result.points, stimulus.labels).sentence}")
    if stimulus.sam_match and not stimulus.sam_match.is_poor:  # a poor match is among the result's notes
        print(f"Note: {stimulus.sam_match.summary}")
    saving.save_result(result, stimulus, options.out)
    print(f"Wrote {options.out}")


def _print_result(result: Result) -> None:
    from vlmcount_lab import fitted
    from vlmcount_lab.result.captions import format_scores

    print(f"Prompt: {result.prompt}")
    print(f"Answer: {result.answer!r}{' (truncated: raise --max-new-tokens)' if result.cut_off else ''}")
    count = "unparsable" if result.count is None else result.count
    print(f"Count:  {count}" + ("" if result.true_count is None else f" (true: {result.true_count})"))
    if result.count_probability is not None and result.count_probabilities:
        print(f"Most probable counts: {format_top_counts(result.count_probabilities, result.true_count)}")
    for name, heatmap in result.maps.items():
        if heatmap.reason != NO_MASK:
            print(f"{name:20} {format_scores(result, heatmap)}")
    if result.no_maps and result.no_maps not in result.warnings:
        print(f"Note: {result.no_maps}")
    if result.case.scene and result.case.prompt.text is not None:
        advice = (
            "" if result.case.asks_for else " With --asks-for targets, distractors or all, the maps are scored too."
        )
        print(f"Note: {result.case.true_count_note}{advice}")
    if note := fitted.build_plan_note(result.model, result.case):
        print(f"Note: {note.label}. {note.average}", *(text for text in note.cautions if text != note.outside))
    for warning in result.warnings:
        print(f"Note: {warning}")


def format_top_counts(probabilities: list[float], true_count: int | None) -> str:
    """The most probable counts with their probabilities, and the true count's if it is not among them."""

    def format_probability(count: int) -> str:
        return f"{probabilities[count]:.1%}" if probabilities[count] >= 0.001 else "under 0.1%"

    ranked = sorted(range(len(probabilities)), key=lambda count: -probabilities[count])
    top_counts = [count for count in ranked[:_TOP_COUNTS] if probabilities[count] >= 0.001]
    line = ", ".join(f"{count} ({format_probability(count)})" for count in top_counts) or "none reaches 0.1%"
    if true_count is not None and true_count < len(probabilities) and true_count not in top_counts:
        line += f"; the true count has {format_probability(true_count)}"
    return line
