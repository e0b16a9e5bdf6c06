from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vlmcount_lab.errors import InputError

if TYPE_CHECKING:
    from vlmcount_lab.study.report.runs import StudyRun

PURPOSE = "write a study's tables and figures as HTML, CSV, PDF and SVG"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", metavar="DIR", help="a study's directory, or recorded")
    parser.add_argument("--out", metavar="DIR", help="default: the first directory")
    parser.add_argument("--by", action="append", default=[], metavar="COLUMN", help="also group your images by this")
    parser.add_argument("--no-figures", action="store_true", help="leave out the PDF and SVG files, which is quicker")


def run(options: Namespace) -> None:
    from vlmcount_lab.study.running.store import RECORDED_DIRECTORY

    directories = [
        RECORDED_DIRECTORY if name == "recorded" and not Path(name).exists() else name for name in options.directories
    ]
    if directories[0] == RECORDED_DIRECTORY and not options.out:
        raise InputError("Give --out: the recorded study is part of the installed package.")
    output_directory = Path(options.out or directories[0])
    write_and_print_report(directories, output_directory, figures=not options.no_figures, by=options.by)


def write_and_print_report(
    directories: Sequence[str | Path], output_directory: Path, *, figures: bool = True, by: Sequence[str] = ()
) -> None:
    from vlmcount_lab.study.profile.trials import is_profile
    from vlmcount_lab.study.report.pairing import pair_answers
    from vlmcount_lab.study.report.report import save_report
    from vlmcount_lab.study.report.report_tables import ReportTable
    from vlmcount_lab.study.report.runs import read_runs

    runs = read_runs(directories)
    for study_run in runs:
        print(study_run.description, study_run.rescored)
        if study_run.manifest.study.is_audit:
            write_and_print_audit(study_run, output_directory if len(runs) == 1 else study_run.store.path)
    runs = [study_run for study_run in runs if not study_run.unlabelled]  # some labels would give biased tables
    if not runs:
        return
    page = save_report(runs, output_directory, figures=figures, by=by)

    models = pair_answers(runs)
    for paired in models:
        print(paired.summary)
    if any(paired.pairs for paired in models):
        for label, table in ReportTable.from_runs(f"{models[0].factor}s", runs).measured.items():
            print(f"{label}, with 95% intervals:")
            for key, difference in table.cells.items():
                print(f"  {', '.join(key)}: {difference}")
    print(f"Wrote {page}")
    if all(is_profile(study_run.manifest.study) for study_run in runs):
        write_and_print_profiles(runs, output_directory)


def write_and_print_audit(study_run: "StudyRun", output_directory: Path) -> None:
    from vlmcount_lab.display import pages
    from vlmcount_lab.study.audit.audit import Audit
    from vlmcount_lab.study.audit.sheet import save_sheet

    audit = Audit(study_run)
    print(f"\n{pages.to_text(audit.blocks())}\n")
    print(f"Wrote {save_sheet(audit, output_directory)} and audit.csv")


def write_and_print_profiles(runs: Sequence["StudyRun"], output_directory: Path) -> None:
    from vlmcount_lab.display import pages
    from vlmcount_lab.study.profile.report import build_blocks, save_profiles

    for study_run in runs:
        if study_run.store.path.parent == output_directory and len(runs) > 1:  # one model of a multi-model study
            save_profiles([study_run], study_run.store.path)
    print(pages.to_text(build_blocks(save_profiles(runs, output_directory))))
    print(f"Wrote {output_directory / 'profile.html'}")
