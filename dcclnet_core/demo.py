"""Generate synthetic scans, train on them, then segment, score and plot held-out scans."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_device_option, create_parser
from dcclnet_core.cli.console import print_line
from dcclnet_core.cli.defaults import DEFAULT_DEMO_DIRECTORY, DEFAULT_DEVICE
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.cli.runner import run_command

_EXAMPLES = ("--out my-demo", "--device cpu")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `demo` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.demo`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("demo", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument(
        "--out",
        metavar="DIR",
        help=f"a new output directory (default: {DEFAULT_DEMO_DIRECTORY}, with a numeric suffix if that exists)",
    )
    add_device_option(parser)
    return run_command(parser, _run_demo, argv)


def _run_demo(arguments: Namespace) -> int:
    with display_events() as on_event:
        demo_result = api.demo(arguments.out, device=arguments.device or DEFAULT_DEVICE, on_event=on_event)
    print_line(demo_result)
    return 0


if __name__ == "__main__":
    sys.exit(main())
