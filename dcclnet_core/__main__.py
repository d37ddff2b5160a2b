"""The `dcclnet` command and `python -m dcclnet_core`, which dispatch to the command modules."""

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from dcclnet_core import __version__, assess, check, demo, evaluate, measure, review, segment, train
from dcclnet_core.utils.garbage_collection import configure_garbage_collector

MODULE_BY_COMMAND = {
    "check": check,
    "train": train,
    "segment": segment,
    "evaluate": evaluate,
    "review": review,
    "assess": assess,
    "measure": measure,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None, *, program_name: str = "dcclnet") -> int:
    """Run the command that the first argument names.

    Args:
        argv: The command's name, followed by its arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines and examples.

    Returns:
        The command's exit status.

    Raises:
        SystemExit: The arguments are invalid, or include `--help` or `--version`.
    """
    tokens = sys.argv[1:] if argv is None else list(argv)
    # The command's own parser receives the remaining tokens, so that its errors show its own usage line.
    command_name = _create_parser(program_name).parse_args(tokens[:1]).command
    if argv is None:
        configure_garbage_collector()
    return MODULE_BY_COMMAND[command_name].main(tokens[1:], program_name=f"{program_name} {command_name}")


def _create_parser(program_name: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=program_name,
        description="Semi-supervised segmentation of medical scans with DCCLNet.",
        epilog=(
            "examples:\n"
            f"  {program_name} train scans --labels labels --out runs/first\n"
            f"  {program_name} segment runs/first new-scans --out results\n\n"
            f"Run '{program_name} COMMAND --help' for the options of a command."
        ),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dcclnet {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command_name, module in MODULE_BY_COMMAND.items():
        subparsers.add_parser(command_name, help=module.__doc__)
    return parser


if __name__ == "__main__":
    sys.exit(main(program_name="python -m dcclnet_core"))
