"""Compute the volume of each class in each label file or result, in milliliters."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_ignore_label_option, create_parser
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.runner import run_command
from dcclnet_core.errors import InputError
from dcclnet_core.messages import join_messages

_EXAMPLES = ("results", "results --csv volumes.csv")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `measure` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.measure`.

    Returns:
        The exit status: 0 on success, 2 for invalid input or a skipped file, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("measure", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument("labels", metavar="LABELS", nargs="+", help="a label file or a result, or a directory of them")
    parser.add_argument("--csv", metavar="FILE", help="also write the table as CSV")
    parser.add_argument(
        "--scan-header", choices=["stated"], help="confirm that a default header (1 mm voxels at the origin) is correct"
    )
    add_ignore_label_option(parser)
    return run_command(parser, _run_measure, argv)


def _run_measure(arguments: Namespace) -> int:
    volumes = api.measure(arguments.labels, scan_header=arguments.scan_header, ignore_label=arguments.ignore_label)
    print_line(volumes)
    if arguments.csv:
        volumes.write_csv(arguments.csv)
    if skipped_cases := volumes.left_out:
        unique_notes = dict.fromkeys(case.note for case in skipped_cases)
        raise InputError("label-files-skipped", join_messages("\n", unique_notes))
    return 0


if __name__ == "__main__":
    sys.exit(main())
