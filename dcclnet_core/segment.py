"""Segment scans with a trained model. Each result has its scan's voxel grid."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from dcclnet_core import api
from dcclnet_core.cli.arguments import add_dataset_option, add_device_option, create_parser
from dcclnet_core.cli.defaults import DEFAULT_DEVICE
from dcclnet_core.cli.progress_bar import display_events
from dcclnet_core.cli.runner import run_command

_EXAMPLES = ("runs/first new-scans --out results", "model.safetensors scan.nii.gz --out results --format seg.nrrd")


def main(argv: Sequence[str] | None = None, *, program_name: str | None = None) -> int:
    """Run the `segment` command.

    Args:
        argv: The command's arguments. The default is `sys.argv[1:]`.
        program_name: The invocation shown in usage lines. The default is `python -m dcclnet_core.segment`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 1 for another failure.

    Raises:
        SystemExit: The arguments cannot be parsed, or include `--help`.
    """
    parser = create_parser("segment", __doc__, examples=_EXAMPLES, program_name=program_name)
    parser.add_argument("model", metavar="MODEL", help="a model.safetensors file, or its run directory")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="a scan, a directory to search for scans, or a dataset YAML file"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="the output directory")
    parser.add_argument(
        "--format",
        choices=("same", "seg.nrrd"),
        default="same",
        help="a label map in the scan's file format, or a Slicer segmentation (default: %(default)s)",
    )
    add_dataset_option(parser, "scan_header")
    add_device_option(parser)
    return run_command(parser, _run_segment, argv)


def _run_segment(arguments: Namespace) -> int:
    with display_events() as on_event:
        api.segment(
            arguments.model,
            arguments.inputs,
            out=arguments.out,
            output_format=arguments.format,
            scan_header=arguments.scan_header,
            device=arguments.device or DEFAULT_DEVICE,
            on_event=on_event,
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
