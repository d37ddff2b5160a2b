"""Validate a dataset, and report any problem that would prevent training."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_dataset_arguments, add_json_option, create_parser, get_specified_options
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.json_report import write_json_report
from dcclnet_core.cli.runner import run_command

_EXAMPLES = ("scans --labels labels", "dataset.yaml --sheet labels.png --json report.json")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `check` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.check`.

    Returns:
        The exit status: 0 if the dataset can be trained on, 2 if not or for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("check", __doc__, examples=_EXAMPLES, program_name=program_name)
    add_dataset_arguments(parser, required=True)
    add_json_option(parser)
    parser.add_argument("--yaml", metavar="FILE", help="also write the resolved dataset as an editable YAML file")
    parser.add_argument("--sheet", metavar="FILE.png", help="also write a contact sheet of each label over its scan")
    return run_command(parser, _run_check, argv)


def _run_check(arguments: Namespace) -> int:
    options = get_specified_options(arguments)
    options.pop("json", None)
    report = api.check(**options)
    print_line(report)
    if arguments.json:
        write_json_report(arguments.json, report.to_json())
    return 0 if report.can_train else api.InputError.exit_status


if __name__ == "__main__":
    sys.exit(main())
