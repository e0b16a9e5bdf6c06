import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlmcount_lab.cli import study as study_command
from vlmcount_lab.cli.flags import add_flags, add_model_flags, add_out_flag, get_flag_values
from vlmcount_lab.cli.report import write_and_print_audit
from vlmcount_lab.support import outputs

PURPOSE = "count an object in your photos, with or without labels, and rank the counts to check"

_FIELDS = {
    "object": "what to count, such as bottle. Optional if the data set names its objects or has questions",
    "max_images": "audit only the first so many",
    "image_folder": "the images' directory, if they are not beside their table",
    "split": "of a Hugging Face data set",
    "detail": "low, medium or native (default: low on a CPU, medium on a GPU)",
    "max_new_tokens": "default: the model's",
}
_ALTERNATIVES = {
    "wording": "another prompt, in which {object} is the object's name",
    "remedy": "a mitigation, such as zoom",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="a directory of images, or any data set")
    add_out_flag(parser)
    add_flags(parser, "audit", _FIELDS)
    parser.add_argument("--count-column", metavar="NAME", help="the table's column of true counts")
    parser.add_argument("--ignore-labels", action="store_true", help="read no true counts from IMAGES")
    parser.add_argument("--no-heatmaps", action="store_true", help="on a CPU, this saves about 40%% of the time")
    add_flags(parser, "alternatives to compare in pairs, also added later", _ALTERNATIVES, action="append", default=[])
    add_model_flags(parser)


def run(options: Namespace) -> None:
    from vlmcount_lab.study.audit.design import create_design
    from vlmcount_lab.study.audit.sheet import FILE_NAMES
    from vlmcount_lab.study.report.runs import read_runs

    directory = Path(options.out)
    outputs.check_replaceable(directory, FILE_NAMES)
    study = create_design(
        options.images,
        wordings=options.wording,
        remedies=options.remedy,
        columns=options.count_column and {"true_count": options.count_column},
        ignore_labels=options.ignore_labels,
        heatmaps=not options.no_heatmaps,
        **get_flag_values(options, _FIELDS),
    )
    if study_command.run_design(study, options):
        write_and_print_audit(read_runs([directory])[0], directory)
        print(f"To label photos, open the Study tab of: vlmcount serve --studies {shlex.quote(str(directory))}")
