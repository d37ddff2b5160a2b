"""Measure each command's run time and peak memory at 1x and 10x the size of ACDC, and compare `evaluate` with MedPy.

It requires POSIX. Each command is forked from this process, so no reported peak is below its size of about 0.2 GiB.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import SimpleITK as sitk
from medpy.metric import binary as medpy

from benchmarks.public_data import (
    CLASSES_BY_DATASET,
    add_data_option,
    describe_platform,
    find_label_path,
    list_split_scans,
    write_dataset_yaml,
)
from dcclnet_core import api
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.schemas.label_classes import LabelClass

_LARGE_SCAN_SPACING_MM = 0.8, 0.8, 1.5
_KIB_PER_GIB = 2**20


def create_symlinked_dataset(
    scan_paths: list[Path], output_directory: Path, copy_count: int, labeled_count: int | None = None
) -> Path:
    """Replicate a dataset with symbolic links, in one subdirectory per copy.

    Args:
        scan_paths: The scans to link.
        output_directory: The directory to create.
        copy_count: The number of copies.
        labeled_count: The number of labels in the first copy, with none in the other copies. If None, the first tenth
            of every copy is labeled.

    Returns:
        `output_directory`.
    """
    for copy_index in range(copy_count):
        copy_directory = output_directory / str(copy_index)
        copy_directory.mkdir(parents=True)
        if labeled_count is None:
            label_count = len(scan_paths) // 10
        elif copy_index == 0:
            label_count = labeled_count
        else:
            label_count = 0
        label_paths = [find_label_path(scan_path) for scan_path in scan_paths[:label_count]]
        for path in (*scan_paths, *label_paths):
            (copy_directory / path.name).symlink_to(path)
    return output_directory


def write_large_scan(source_path: Path, output_path: Path, slice_count: int) -> Path:
    """Upsample `source_path` to 512 x 512 x `slice_count` voxels with a CT spacing, and return `output_path`."""
    scan = sitk.ReadImage(str(source_path))
    size = (512, 512, slice_count)
    spacing = [
        source_spacing * source_size / output_size
        for source_spacing, source_size, output_size in zip(scan.GetSpacing(), scan.GetSize(), size, strict=True)
    ]
    large_scan = sitk.Resample(
        scan, size, outputOrigin=scan.GetOrigin(), outputSpacing=spacing, outputDirection=scan.GetDirection()
    )
    large_scan.SetSpacing(_LARGE_SCAN_SPACING_MM)
    sitk.WriteImage(large_scan, str(output_path), useCompression=True, compressionLevel=1)
    return output_path


def _measure_command(title: str, command_name: str, *arguments: object) -> None:
    """Run a command in a subprocess, and print its wall-clock time and peak resident memory."""
    first_step_text = ""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", f"dcclnet_core.{command_name}", *map(str, arguments)], stdout=subprocess.PIPE
    )
    for line in process.stdout or ():
        if line.startswith(b"Step 1 (") and command_name == "train":
            first_step_text = f", first step done at {time.perf_counter() - start_time:.2f} s"
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"{title} failed")
    elapsed_seconds = time.perf_counter() - start_time
    peak_memory_gib = resource_usage.ru_maxrss / _KIB_PER_GIB
    print(f"{title}: {elapsed_seconds:.2f} s, {peak_memory_gib:.2f} GiB{first_step_text}", flush=True)


def _compute_medpy_means(path_pairs: list[tuple[Path, Path]]) -> list[float]:
    """Return MedPy's Dice, HD95 and ASSD, averaged over the (prediction, reference) pairs and ACDC's classes."""
    scores = []
    for path_pair in path_pairs:
        prediction, reference = (sitk.ReadImage(str(path)) for path in path_pair)
        spacing = reference.GetSpacing()[::-1]
        for label_value in CLASSES_BY_DATASET["acdc"]:
            masks = [sitk.GetArrayViewFromImage(image) == label_value for image in (prediction, reference)]
            scores.append((medpy.dc(*masks), medpy.hd95(*masks, spacing), medpy.assd(*masks, spacing)))
    return [sum(values) / len(values) for values in zip(*scores, strict=True)]


def _compare_with_medpy(scan_paths: list[Path], prediction_directory: Path) -> None:
    """Time `evaluate` and MedPy. Each patient's first label serves as the prediction of the second."""
    label_paths = [find_label_path(scan_path) for scan_path in scan_paths]
    path_pairs = list(zip(label_paths[::2], label_paths[1::2], strict=True))
    prediction_directory.mkdir()
    for prediction_path, reference_path in path_pairs:
        (prediction_directory / reference_path.name).symlink_to(prediction_path)
    api.evaluate(*path_pairs[0])  # This warm-up call excludes the imports from the timing.

    start_time = time.perf_counter()
    engine_mean = api.evaluate(prediction_directory, label_paths[0].parent).mean
    engine_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    medpy_means = _compute_medpy_means(path_pairs)
    medpy_seconds = time.perf_counter() - start_time

    assert engine_mean.hd95 is not None and engine_mean.asd is not None
    engine_means = (engine_mean.dice, engine_mean.hd95, engine_mean.asd)
    max_difference = max(abs(actual - expected) for actual, expected in zip(engine_means, medpy_means, strict=True))
    print(
        f"evaluate in Python, {len(path_pairs)} pairs: {engine_seconds:.2f} s; MedPy {medpy_seconds:.2f} s; "
        f"ratio {medpy_seconds / engine_seconds:.1f}; largest difference of the means {max_difference:.1e}"
    )


def _call_in_subprocess(function: Callable[..., Path], *arguments: object) -> Path:
    """Call `function` without increasing this process's memory, which each measured command inherits."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_worst_case_model(path: Path, class_count: int) -> Path:
    """Write a model with four TTA transforms and five input slices at full resolution.

    Its random weights predict every class in every slice, which maximizes the cost of post-processing.
    """
    import torch

    from dcclnet_core.inference.model_file import Model, save_model
    from dcclnet_core.inference.tta import InferenceConfig
    from dcclnet_core.networks.architecture import Architecture
    from dcclnet_core.networks.factory import build_network

    preprocessing = PreprocessingConfig(
        None, "robust", target_spacing_mm=_LARGE_SCAN_SPACING_MM[0], neighbor_count=2, ct_window=(40, 60)
    )
    architecture = Architecture.create_mobilenet_unet(preprocessing.channel_count, class_count + 1)
    torch.manual_seed(0)
    network = build_network(architecture)
    for weight in network.decoder.get_submodule("head").parameters():
        torch.nn.init.normal_(weight, std=0.1)
    for _ in range(30):  # These forward passes estimate the batch normalization statistics.
        network(torch.randn(2, preprocessing.channel_count, 64, 64))
    inference_config = InferenceConfig(
        use_flips=True, use_rotations=True, min_component_volumes=(1000.0,) * (class_count + 1)
    )
    classes = tuple(LabelClass(label_value) for label_value in range(1, class_count + 1))
    save_model(path, Model(network, architecture, preprocessing, classes, {"finished": True}, inference_config))
    return path


def _measure_training_startup(scan_paths: list[Path], working_directory: Path) -> None:
    for description, labeled_count in (("a tenth", None), ("4", 4)):
        for copy_count in (1, 10):
            dataset_directory = working_directory / f"{description} of {copy_count}"
            create_symlinked_dataset(scan_paths, dataset_directory, copy_count, labeled_count)
            options = ["--out", dataset_directory.with_suffix(".run"), "--steps", 1]
            if labeled_count is not None:
                options += ["--set", "teacher=true"]  # The EMA teacher makes training cache every scan.
            title = f"train --steps 1, {copy_count * len(scan_paths)} volumes, {description} labeled"
            _measure_command(title, "train", dataset_directory, *options)


def _measure_large_scans(data_directory: Path, working_directory: Path) -> None:
    dataset_path = write_dataset_yaml(working_directory / "ct" / "dataset.yaml", data_directory / "sarcoma_ct", 5)
    run_path = working_directory / "ct" / "run"
    _measure_command("train on CT", "train", dataset_path, "--out", run_path, "--steps", 500)
    model_paths = {"tumor model": run_path}
    for class_count in (1, 20):
        model_paths[f"worst-case {class_count}-class model"] = _call_in_subprocess(
            _write_worst_case_model, working_directory / f"{class_count}.safetensors", class_count
        )
    _, source_path = list_split_scans(data_directory / "sarcoma_ct", "val")[0]
    for slice_count in (30, 300):
        scan_path = working_directory / f"ct{slice_count}.nii.gz"
        _call_in_subprocess(write_large_scan, source_path, scan_path, slice_count)
        for model_name, model_path in model_paths.items():
            title = f"segment, CT of 512x512x{slice_count}, {model_name}"
            _measure_command(title, "segment", model_path, scan_path, "--out", working_directory / model_name)


def main() -> None:
    """Measure every command, and print one line for each measurement."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("run", type=Path, help="a run directory, trained on ACDC with the default recipe")
    arguments = parser.parse_args()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    training_paths, validation_paths, test_paths = (
        [scan_path for _, scan_path in list_split_scans(arguments.data / "acdc", split)]
        for split in ("train", "val", "test")
    )
    all_paths = training_paths + validation_paths + test_paths
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        _measure_command("--help", "train", "--help")
        _measure_command("demo", "demo", "--out", working_directory / "demo")
        _measure_training_startup(training_paths, working_directory)
        for copy_count in (1, 10):
            dataset_directory = create_symlinked_dataset(all_paths, working_directory / f"all{copy_count}", copy_count)
            _measure_command(f"check, {copy_count * len(all_paths)} volumes", "check", dataset_directory)
        _measure_command("measure, 200 labels", "measure", find_label_path(training_paths[0]).parent)
        run_copy_path = shutil.copytree(arguments.run, working_directory / "reviewed")
        _measure_command("review, 126 volumes", "review", run_copy_path)
        for scan_count in (1, 14, 140):
            segment_arguments = [*training_paths[:scan_count], "--out", working_directory / str(scan_count)]
            _measure_command(f"segment, {scan_count} volumes", "segment", arguments.run, *segment_arguments)
        _measure_large_scans(arguments.data, working_directory)
        _compare_with_medpy(training_paths, working_directory / "predictions")
        for scan_path, ordinal in zip(training_paths, ("first", "second"), strict=False):
            start_time = time.perf_counter()
            api.segment(arguments.run, scan_path, out=working_directory / "python")
            print(f"segment in Python, one volume, {ordinal} call: {time.perf_counter() - start_time:.2f} s")
    print(describe_platform())


if __name__ == "__main__":
    main()
