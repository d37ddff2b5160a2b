"""Train a segmentation model on labeled and unlabeled scans."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import (
    add_dataset_arguments,
    add_device_option,
    create_parser,
    get_specified_options,
    parse_key_value_pairs,
)
from dcclnet_core.cli.defaults import DEFAULT_MINUTES_TEXT, DEFAULT_RECIPE
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.cli.runner import run_command
from dcclnet_core.config.recipe import DEFAULT_SEED
from dcclnet_core.utils.formatting import join_with_and

_EXAMPLES = (
    "scans --labels labels --out runs/first --minutes 5",
    "dataset.yaml --out runs/second --from runs/first",
    "--resume runs/first",
)


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `train` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.train`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("train", __doc__, examples=_EXAMPLES, program_name=program_name)
    add_dataset_arguments(parser, required=False)
    parser.add_argument("--out", metavar="RUN", help="a new directory for the run and its model")
    budget_group = parser.add_mutually_exclusive_group()
    budget_group.add_argument(
        "--minutes",
        metavar="M",
        type=float,
        help=f"wall-clock time for reading, training and saving (default: the recipe's budget; for auto, "
        f"{DEFAULT_MINUTES_TEXT})",
    )
    budget_group.add_argument(
        "--steps", metavar="N", type=int, help="a fixed number of steps, for a reproducible result"
    )
    parser.add_argument(
        "--recipe", metavar="R", help=f"auto, paper, or a YAML file of settings (default: {DEFAULT_RECIPE})"
    )
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        help="override a setting of the recipe, as in vit=false",
    )
    parser.add_argument("--seed", metavar="S", type=int, help=f"the random seed (default: {DEFAULT_SEED})")
    add_device_option(parser)
    parser.add_argument("--labeled-only", action="store_true", default=None, help="exclude the unlabeled scans")
    parser.add_argument(
        "--from", metavar="MODEL", dest="start_from", help="initialize the weights from an earlier run or its model"
    )
    parser.add_argument(
        "--project", metavar="DIR", help="a directory that records test patients, to hold them out in later rounds"
    )
    parser.add_argument(
        "--resume", metavar="RUN", help="continue a stopped or killed run, by default on the same device"
    )
    return run_command(
        parser, _run_train, argv, interrupt_hint="If the run directory exists, continue it with --resume."
    )


def _run_train(arguments: Namespace) -> int:
    options = get_specified_options(arguments)
    if "resume" in options:
        conflicting_names = [_format_option_name(key) for key in options if key not in ("resume", "device")]
        if conflicting_names:
            raise api.InputError(
                "conflicting-options",
                "A resumed run keeps its data and settings, so {options} cannot be used. "
                "Pass only --resume RUN, and --device.",
                options=join_with_and(conflicting_names),
            )
        with display_events() as on_event:
            api.resume(arguments.resume, device=arguments.device, on_event=on_event)
    elif not {"data", "out"} <= options.keys():
        raise api.InputError(
            "missing-argument", "Specify DATA and --out RUN to start a run, or --resume RUN to continue one."
        )
    else:
        settings = parse_key_value_pairs(options.pop("set", []), "--set", "KEY=VALUE with no spaces, as in vit=false")
        with display_events() as on_event:
            api.train(**options, settings=settings, on_event=on_event)
    return 0


def _format_option_name(key: str) -> str:
    return {"data": "DATA", "start_from": "--from"}.get(key, f"--{key.replace('_', '-')}")


if __name__ == "__main__":
    sys.exit(main())
