from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from vlmcount_lab.cli.flags import add_model_flags, get_study_model_options, load_lab, release_memory
from vlmcount_lab.cli.terminal import show_stage_bar
from vlmcount_lab.errors import InputError
from vlmcount_lab.support import validation
from vlmcount_lab.support.formatting import pluralize

if TYPE_CHECKING:
    from vlmcount_lab.study.report.runs import StudyRun

PURPOSE = "find the causes of a sample of a study's miscounts, and give each cause's fraction"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a study's directory")
    parser.add_argument("--sample", help="how many miscounts to search (default: 20). A larger number adds to them")
    add_model_flags(parser)


def run(options: Namespace) -> None:
    from vlmcount_lab.display import pages
    from vlmcount_lab.models import catalog
    from vlmcount_lab.study.report import causes
    from vlmcount_lab.study.report.runs import read_runs

    sample = validation.parse_integer("--sample", options.sample or causes.DEFAULT_SAMPLE_SIZE, 1, 1_000_000)
    runs = read_runs([options.directory])
    if len(runs) > 1 and options.model is not None:
        model_ids = [run.manifest.model["id"] for run in runs]
        model_id = options.model if options.base_url else catalog.canonicalize_name(options.model)
        if model_id not in model_ids:
            raise InputError(f"--model must be one of the study's models: {', '.join(model_ids)}.")
        runs = [runs[model_ids.index(model_id)]]

    for study_run in runs:
        if len(runs) > 1 and not causes.list_miscounts(study_run):
            print(f"{study_run.label} has no miscounts.")
            continue
        _search_miscounts(study_run, sample, options)
        release_memory(options)
        print(pages.to_text(causes.render_blocks(study_run)))
    print(f"\nFor the chart and the examples' images: vlmcount report {options.directory}")


def _search_miscounts(study_run: "StudyRun", sample: int, options: Namespace) -> None:
    """Load the model as the study ran it. It is released on return."""
    from vlmcount_lab.experiments import find_causes
    from vlmcount_lab.experiments.causes.search import MAX_COST
    from vlmcount_lab.study.report import causes

    lab = load_lab(get_study_model_options(study_run.manifest.model, options))
    if lab.info.is_served:
        searched_ids = study_run.store.read_causes()
        search_count = sum(row["id"] not in searched_ids for row in causes.list_miscounts(study_run)[:sample])
        print(f"Sending up to {pluralize(search_count * MAX_COST, 'request')} to {lab.model['host']}.", flush=True)
    with show_stage_bar() as progress:
        causes.search_miscounts(
            study_run, lab.model, lambda case, step: find_causes(lab, case, progress=step), sample, progress=progress
        )
