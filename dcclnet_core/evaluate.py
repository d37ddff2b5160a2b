"""Score predictions against references: Dice, HD95 and ASD for each case and class."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import (
    add_ignore_label_option,
    add_json_option,
    add_segments_option,
    create_parser,
    get_specified_options,
)
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.json_report import write_json_report
from dcclnet_core.cli.runner import run_command
from dcclnet_core.schemas.dataset_options import OPTION_VALUES

_EXAMPLES = ("results new-labels", "results new-labels --voxels --json scores.json")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `evaluate` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.evaluate`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("evaluate", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument("predictions", metavar="PREDICTIONS", help="a label file, or a directory of label files")
    parser.add_argument("references", metavar="REFERENCES", help="the ground-truth labels, named like the predictions")
    parser.add_argument(
        "--voxels",
        action="store_true",
        help="report distances in voxels and one-way ASD, as SSL4MIS papers do (default: millimeters, symmetric ASD)",
    )
    parser.add_argument(
        "--empty-slices",
        choices=OPTION_VALUES["empty_slices"],
        default="background",
        help="how to interpret irregular gaps in a reference (default: %(default)s)",
    )
    add_segments_option(parser)
    add_ignore_label_option(parser)
    add_json_option(parser)
    return run_command(parser, _run_evaluate, argv)


def _run_evaluate(arguments: Namespace) -> int:
    options = get_specified_options(arguments)
    options.pop("json", None)
    evaluation = api.evaluate(**options)
    print_line(evaluation)
    if arguments.json:
        write_json_report(arguments.json, evaluation.to_json())
    return 0


if __name__ == "__main__":
    sys.exit(main())
