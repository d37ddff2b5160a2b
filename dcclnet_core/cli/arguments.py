"""Construction of the commands' argument parsers, and conversion of parsed arguments to API keywords."""

import shutil
import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dcclnet_core.cli.defaults import DEFAULT_DEVICE
from dcclnet_core.errors import InputError
from dcclnet_core.schemas.dataset_options import OPTION_VALUES

_HELP_BY_DATASET_OPTION = {
    "missing_structures": "how to interpret a class that a labeled scan lacks",
    "empty_slices": "how to interpret irregular gaps in a label; with complete, regular gaps are background too",
    "label_header": "use the scan's geometry for a label that has the same size but another position",
    "scan_header": "for a scan whose header may be lost: use it as stated, or use the geometry of the labeled scans",
    "modality": "whether the scans are CT in Hounsfield units (default: detected from headers and intensities)",
    "fourth_axis": "whether the fourth axis of a 4D scan indexes time frames or MR sequences (default: frames)",
}


def create_parser(
    command_name: str, description: str | None, *, examples: Sequence[str], program_name: str | None = None
) -> ArgumentParser:
    """Create the argument parser of one command.

    Args:
        command_name: The name of the command's module, such as `train`.
        description: The summary at the top of `--help`.
        examples: The arguments of each example invocation at the end of `--help`.
        program_name: The invocation shown in usage lines and examples. The default is
            `python -m dcclnet_core.<command_name>`.

    Returns:
        A parser that has only the `--help` option.
    """
    program_name = program_name or f"python -m dcclnet_core.{command_name}"
    # The formatter preserves the line breaks of the examples, and therefore does not wrap the description either.
    line_width = max(shutil.get_terminal_size().columns - 2, 20)
    return ArgumentParser(
        prog=program_name,
        description=textwrap.fill(description or "", line_width),
        epilog="\n".join(["examples:", *(f"  {program_name} {example}" for example in examples)]),
        formatter_class=RawDescriptionHelpFormatter,
    )


def add_dataset_arguments(parser: ArgumentParser, *, required: bool) -> None:
    """Add `DATA` and the dataset options that `check` and `train` share.

    Args:
        parser: The parser to extend.
        required: Whether the positional argument `DATA` is required.
    """
    parser.add_argument(
        "data", metavar="DATA", nargs=None if required else "?", help="a directory of scans, or a dataset YAML file"
    )
    parser.add_argument("--labels", metavar="DIR", help="a directory of labels, each named like its scan")
    parser.add_argument("--unlabeled", metavar="DIR", help="a directory of additional scans, whose labels are not read")
    for option_key in _HELP_BY_DATASET_OPTION:
        add_dataset_option(parser, option_key)
    add_segments_option(parser)
    add_ignore_label_option(parser)
    parser.add_argument(
        "--labeled-patients", metavar="N", type=int, help="use only the labels of the first N patients (default: all)"
    )


def add_dataset_option(parser: ArgumentParser, option_key: str) -> None:
    """Add an option that resolves an ambiguity in the data and has a fixed set of values.

    Args:
        parser: The parser to extend.
        option_key: The option's key in a dataset YAML file, such as `scan_header`.
    """
    parser.add_argument(
        f"--{option_key.replace('_', '-')}", choices=OPTION_VALUES[option_key], help=_HELP_BY_DATASET_OPTION[option_key]
    )


def add_segments_option(parser: ArgumentParser) -> None:
    """Add `--segments`, which `get_specified_options` converts to a mapping.

    Args:
        parser: The parser to extend.
    """
    parser.add_argument(
        "--segments",
        metavar="OLD=NEW",
        nargs="+",
        action="extend",
        help="name, rename or merge segments or label values; OLD=ignore maps one to background",
    )


def add_ignore_label_option(parser: ArgumentParser) -> None:
    """Add `--ignore-label`.

    Args:
        parser: The parser to extend.
    """
    parser.add_argument(
        "--ignore-label",
        metavar="VALUE",
        type=int,
        help="the label value of unannotated voxels, which are excluded from the loss and the metrics",
    )


def add_device_option(parser: ArgumentParser) -> None:
    """Add `--device`. Its value is None if omitted, so that a resumed run can keep its device.

    Args:
        parser: The parser to extend.
    """
    parser.add_argument("--device", metavar="D", help=f"auto, cpu, cuda, cuda:1 or mps (default: {DEFAULT_DEVICE})")


def add_json_option(parser: ArgumentParser) -> None:
    """Add `--json`, the path for `write_json_report`.

    Args:
        parser: The parser to extend.
    """
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report as JSON")


def get_specified_options(arguments: Namespace) -> dict[str, Any]:
    """Convert parsed arguments to keyword arguments of the command's API function.

    Args:
        arguments: The parsed arguments.

    Returns:
        The arguments whose value is not None, so that the API function's defaults apply to the others.

    Raises:
        InputError: A value of `--segments` does not have the form `OLD=NEW`.
    """
    options = {name: value for name, value in vars(arguments).items() if value is not None}
    if "segments" in options:
        options["segments"] = parse_key_value_pairs(options["segments"], "--segments", "OLD=NEW, as in Tumor=Tumour")
    return options


def parse_key_value_pairs(tokens: Sequence[str], option: str, syntax: str) -> dict[str, str]:
    """Split each token at its first `=`.

    Args:
        tokens: The values of one option, each of the form `KEY=VALUE`.
        option: The option's name, for the error message.
        syntax: The expected form with an example, for the error message.

    Returns:
        The value of each key. The last occurrence of a repeated key takes precedence.

    Raises:
        InputError: A token contains no `=`.
    """
    if invalid_tokens := [token for token in tokens if "=" not in token]:
        raise InputError(
            "invalid-key-value-pair",
            "{option} takes {syntax}, and not '{token}'.",
            option=option,
            syntax=syntax,
            token=invalid_tokens[0],
        )
    return dict(token.split("=", 1) for token in tokens)
