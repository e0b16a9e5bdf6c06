import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields, is_dataclass
from typing import Any

from vlmcount_lab import experiments, fitted
from vlmcount_lab.case import Case, with_encoder_map
from vlmcount_lab.cli.case_flags import add_case_flags, read_inputs, resolve_fitted_plan
from vlmcount_lab.cli.flags import add_model_flags, add_out_flag, add_sam_flag, load_lab
from vlmcount_lab.cli.terminal import show_stage_bar
from vlmcount_lab.display import pages
from vlmcount_lab.display.blocks import Block, Section
from vlmcount_lab.errors import InputError, Unable
from vlmcount_lab.experiments import EXPERIMENTS
from vlmcount_lab.experiments.diagnosis import diagnose_served_result
from vlmcount_lab.result import Result
from vlmcount_lab.support import outputs, structured_text, validation
from vlmcount_lab.support.formatting import pluralize

PURPOSE = "say why the model miscounts one case, in words and as one HTML file"


def add_arguments(parser: ArgumentParser) -> None:
    add_out_flag(parser)
    group = parser.add_argument_group("experiments to add")
    for name, experiment in EXPERIMENTS.items():
        action: Any = BooleanOptionalAction if experiment.by_default else "store_true"
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, action=action, default=experiment.by_default, help=experiment.question)
    group.add_argument("--donor", metavar="CASE.json", help="patch from this case's image, not from another count")
    add_model_flags(parser)
    add_case_flags(parser)
    add_sam_flag(parser)


def run(options: Namespace) -> None:
    # Reject a bad image or directory before the model loads.
    case, model_options = read_inputs(options)
    case.stimulus()
    arguments = {"patch": {"donor": Case.load(options.donor)}} if options.donor else {}
    selected = [experiment for name, experiment in EXPERIMENTS.items() if getattr(options, name) or name in arguments]
    outputs.check_replaceable(options.out, ["explanation.html", "explanation.json"])

    lab = load_lab(model_options)
    case = resolve_fitted_plan(case, options, lab)
    if lab.info.is_served:
        supported = [each for each in selected if not each.get_unsupported_reason(lab.unable)]
        request_count = 1 + sum(math.ceil(each.cost(case)) for each in supported)
        print(f"Sending up to {pluralize(request_count, 'request')} to {lab.model['host']}.", flush=True)
    stored = {}
    findings: dict[bool, list[Section]] = {True: [], False: []}  # by `Experiment.by_default`
    with show_stage_bar() as progress:
        result = lab.probe(with_encoder_map(case, lab.info), progress=progress)
        if lab.info.is_served:
            diagnosis = diagnose_served_result(result)
        else:
            diagnosis = experiments.diagnose(lab, case, progress=progress)
        for experiment in selected:
            try:
                if reason := experiment.get_unsupported_reason(lab.unable):
                    raise Unable(reason)
                outcome = experiment.run(lab, case, **arguments.get(experiment.name, {}), progress=progress)
            except InputError as error:  # an unsupported experiment does not stop the others
                stored[experiment.name] = {"could_not_run": str(error)}
                findings[experiment.by_default].append(Section(experiment.title, [f"It could not run. {error}"]))
            else:
                stored[experiment.name] = _serialize(outcome)
                findings[experiment.by_default].append(Section(experiment.title, outcome.blocks()))

    # Print first, so that a full disk does not lose the answer too.
    diagnosis_sections = [_create_diagnosis_section(diagnosis, result)] if case.scene else []  # no probe reads photos
    sections = [*findings[True], *diagnosis_sections, *findings[False], _create_answer_section(result)]
    print(pages.to_text(sections))
    data = {"diagnosis": diagnosis.to_dict(), "experiments": stored, "result": result.to_dict()}
    contents: dict[str, str | bytes] = {
        "explanation.html": pages.render_file("Why did the model give this count?", sections),
        "explanation.json": structured_text.format_json({"format": validation.FORMAT_VERSION, **data}),
    }
    outputs.write_outputs(options.out, "explanation", contents)
    print(f"\nWrote explanation.html and explanation.json to {options.out}")


def _create_diagnosis_section(diagnosis: experiments.Diagnosis, result: Result) -> Section:
    blocks = diagnosis.blocks()
    if diagnosis.needs_readout:
        blocks.append(f"`vlmcount fit readout --detail {result.case.detail}` with the same model options fits one.")
    return Section(f"The count probe: {diagnosis.title.lower()}", blocks)


def _create_answer_section(result: Result) -> Section:
    plan_blocks: list[Block] = []
    if note := fitted.build_plan_note(result.model, result.case):
        cautions = [caution for caution in note.cautions if caution not in result.warnings]
        plan_blocks = [f"{note.label}. {note.average}", *cautions]
    return Section(result.title, [*plan_blocks, *result.blocks()])


def _serialize(outcome: Any) -> Any:
    """An outcome's fields, except those with `repr=False`, which contain images."""
    if hasattr(outcome, "to_dict"):
        return outcome.to_dict()
    if not is_dataclass(outcome):
        return outcome
    return {field.name: _serialize(getattr(outcome, field.name)) for field in fields(outcome) if field.repr}
