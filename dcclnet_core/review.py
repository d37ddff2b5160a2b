"""Rank the scans to annotate next: by a run's expected error or, without a run, by representativeness."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_device_option, create_parser, get_specified_options
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.defaults import DEFAULT_DEVICE, DEFAULT_SUGGESTION_COUNT
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.cli.runner import run_command
from dcclnet_core.storage.run_directory import RunDirectory

_EXAMPLES = ("runs/first", "scans --labels labels --count 10")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `review` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.review`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("review", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument(
        "source", metavar="RUN|DATA", help="a run directory; or a directory of scans, or a dataset YAML file"
    )
    parser.add_argument("--labels", metavar="DIR", help="with DATA: a directory of the existing labels")
    parser.add_argument(
        "--count",
        metavar="N",
        type=int,
        help=f"with DATA: the number of scans to suggest (default: {DEFAULT_SUGGESTION_COUNT})",
    )
    add_device_option(parser)
    return run_command(parser, _run_review, argv)


def _run_review(arguments: Namespace) -> int:
    options = get_specified_options(arguments)
    source_path = Path(options.pop("source")).expanduser()
    device = options.pop("device", DEFAULT_DEVICE)
    with display_events() as on_event:
        if not RunDirectory(source_path).contains_run():
            review_queue = api.suggest(source_path, **options, on_event=on_event)
        elif options:
            raise api.InputError(
                "conflicting-options",
                "{path} is a run directory, so all of its unlabeled cases are ranked. Omit --labels and --count.",
                path=source_path,
            )
        else:
            review_queue = api.review(source_path, device=device, on_event=on_event)
    print_line(review_queue)
    return 0


if __name__ == "__main__":
    sys.exit(main())
