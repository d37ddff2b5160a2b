"""Time `segment` and nnU-Net v2's 2D predictor on the 40 ACDC test volumes, as whole commands on the CPU.

It needs the `peers` extra. nnU-Net is planned for the same 7 patients but not trained: its time does not depend on its
weights. It predicts with one network, and not with its default five.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import nnunet
from benchmarks.public_data import add_data_option, describe_platform, list_split_scans


def time_segment(model_path: Path, scans: list[Path], output_directory: Path) -> float:
    """Return the seconds that `segment` takes to apply `model_path` to `scans` and write to `output_directory`."""
    start_seconds = time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "dcclnet_core.segment",
        model_path,
        *scans,
        "--out",
        output_directory,
        "--device",
        "cpu",
    ]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_seconds


def main() -> None:
    """Time both predictors and print the ratio."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("model", type=Path, help="trained on ACDC with the default recipe")
    options = parser.parse_args()
    scans = [scan for _, scan in list_split_scans(options.data / "acdc", "test")]
    with tempfile.TemporaryDirectory() as name:
        scratch_directory = Path(name)
        nnunet.set_nnunet_directories(scratch_directory)
        nnunet.prepare_dataset(options.data / "acdc", 7, scratch_directory)
        nnunet.train_model(0, "cpu")
        segment_seconds = [
            time_segment(options.model, scans, scratch_directory / f"before{index}") for index in range(2)
        ]
        start_seconds = time.perf_counter()
        nnunet.predict_test_scans(scratch_directory, "cpu")
        nnunet_seconds = time.perf_counter() - start_seconds
        segment_seconds.append(time_segment(options.model, scans, scratch_directory / "after"))
    print(f"== {describe_platform()}, nnunetv2 {version('nnunetv2')}")
    segment_range = f"{min(segment_seconds):.1f} to {max(segment_seconds):.1f}"
    print(f"== segment {median(segment_seconds):.1f} s ({segment_range}); nnU-Net {nnunet_seconds:.1f} s")
    print(f"== ratio {nnunet_seconds / median(segment_seconds):.1f}")


if __name__ == "__main__":
    main()
