"""The `vlmcount` command.

Each subcommand is a module with a `PURPOSE`, `add_arguments` and `run`. `run` imports what it needs, so that `--help`
and `scene` start without torch.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from vlmcount_lab.cli.flags import print_usage
from vlmcount_lab.errors import InputError, LabError
from vlmcount_lab.version import __version__

COMMANDS = (
    "serve",
    "scene",
    "probe",
    "explain",
    "fit",
    "study",
    "audit",
    "profile",
    "export",
    "report",
    "causes",
    "check",
    "lessons",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vlmcount", description="See why a vision-language model miscounts.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        command = importlib.import_module(f"vlmcount_lab.cli.{name}")
        subparser = subparsers.add_parser(name, help=command.PURPOSE, description=command.PURPOSE, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 when done, 1 when `check` finds a mismatch, 2 on bad input, and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for characters that the locale lacks
    try:
        options = build_parser().parse_args(argv)
        return options.run(options) or 0
    except (LabError, OSError) as error:
        print(f"vlmcount: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except UnicodeEncodeError as error:
        text = error.object[:200]
        print(f"vlmcount: Cannot encode {text!r} as {error.encoding}. Use UTF-8 and set PYTHONUTF8=1.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "vlmcount: interrupted. A study, an audit or a fit resumes when you run the same command again.",
            file=sys.stderr,
        )
        return 130
    finally:
        print_usage()
