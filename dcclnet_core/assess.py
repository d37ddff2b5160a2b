"""Compare a run's scores with earlier rounds, list suspected label errors, and write its report."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_device_option, create_parser, get_specified_options
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.defaults import DEFAULT_MAX_FOLD_COUNT, DEFAULT_MINUTES_TEXT
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.cli.runner import run_command

_EXAMPLES = ("runs/first", "runs/first --cross-validate --minutes 10")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `assess` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.assess`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("assess", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument("run_folder", metavar="RUN", help="the run directory that was passed to train --out")
    parser.add_argument(
        "--cross-validate", action="store_true", help="run k-fold cross-validation over the labeled patients"
    )
    budget_group = parser.add_mutually_exclusive_group()
    budget_group.add_argument(
        "--minutes",
        metavar="M",
        type=float,
        help=f"total wall-clock time for all folds (default: {DEFAULT_MINUTES_TEXT})",
    )
    budget_group.add_argument("--steps", metavar="N", type=int, help="steps per fold, for a reproducible result")
    parser.add_argument(
        "--folds",
        metavar="K",
        type=int,
        help=f"the fold count (default: up to {DEFAULT_MAX_FOLD_COUNT}, limited by --minutes and the patient count)",
    )
    parser.add_argument("--names", action="store_true", help="also write a copy of the report with the case names")
    add_device_option(parser)
    return run_command(parser, _run_assess, argv)


def _run_assess(arguments: Namespace) -> int:
    with display_events() as on_event:
        assessment = api.assess(**get_specified_options(arguments), on_event=on_event)
    print_line(assessment)
    return 0


if __name__ == "__main__":
    sys.exit(main())
