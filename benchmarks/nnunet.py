"""Train nnU-Net v2's 2D network on the first ACDC patients with a time budget, and score it on the test volumes.

It requires the `peers` extra. The learning rate schedule follows the elapsed time, and the budget excludes validation,
planning and startup. All other settings are nnU-Net's defaults. A restart skips completed preprocessing and training.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import SimpleITK as sitk
import torch

from benchmarks.accuracy import print_scores
from benchmarks.public_data import (
    CLASSES_BY_DATASET,
    add_data_option,
    describe_platform,
    find_label_path,
    list_first_patients,
    list_split_scans,
)
from dcclnet_core.schemas.filenames import get_stem

_DATASET_NAME = "Dataset001_ACDC"
_DATASET_ID = "1"
_FILE_SUFFIX = ".nii.gz"


def set_nnunet_directories(output_directory: Path) -> None:
    """Set nnU-Net's three directory environment variables to subdirectories of `output_directory`."""
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(output_directory.resolve() / name)


def prepare_dataset(acdc_directory: Path, patient_count: int, output_directory: Path) -> None:
    """Copy ACDC into nnU-Net's layout, and run its planning and preprocessing.

    Args:
        acdc_directory: The ACDC dataset.
        patient_count: The number of labeled patients, taken from the start of the training split.
        output_directory: The directory that was passed to `set_nnunet_directories`.

    Raises:
        CalledProcessError: The nnU-Net command failed.
    """
    raw_directory = output_directory / "raw" / _DATASET_NAME
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (raw_directory / name).mkdir(parents=True, exist_ok=True)
    labeled_patients = list_first_patients(acdc_directory, patient_count)
    training_paths = [
        path for patient, path in list_split_scans(acdc_directory, "train") if patient in labeled_patients
    ]
    for scan_path in training_paths:
        shutil.copyfile(scan_path, raw_directory / "imagesTr" / f"{get_stem(scan_path)}_0000{_FILE_SUFFIX}")
        shutil.copyfile(find_label_path(scan_path), raw_directory / "labelsTr" / f"{get_stem(scan_path)}{_FILE_SUFFIX}")
    for _, scan_path in list_split_scans(acdc_directory, "test"):
        shutil.copyfile(scan_path, raw_directory / "imagesTs" / f"{get_stem(scan_path)}_0000{_FILE_SUFFIX}")
    description = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0} | {name: value for value, name in CLASSES_BY_DATASET["acdc"].items()},
        "numTraining": len(training_paths),
        "file_ending": _FILE_SUFFIX,
    }
    (raw_directory / "dataset.json").write_text(json.dumps(description), encoding="utf-8")
    _run_console_script("nnUNetv2_plan_and_preprocess", "-d", _DATASET_ID, "-c", "2d", "-np", 2, "-npfp", 2)


def train_model(minutes: float, device: str) -> int:
    """Train on the prepared dataset, and save the final checkpoint.

    Args:
        minutes: The time budget. It excludes the first step, which compiles and tunes the kernels. With 0, the initial
            weights are saved.
        device: `cuda` or `cpu`.

    Returns:
        The number of training steps.
    """
    # nnU-Net reads its directory environment variables at import time.
    from nnunetv2.run.run_training import get_trainer_from_args

    if device == "cuda":  # nnUNetv2_train applies the same settings.
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(1)
        torch.set_num_interop_threads(1)
    trainer = get_trainer_from_args(_DATASET_ID, "2d", "all", device=torch.device(device))
    trainer.on_train_start()
    trainer.network.train()
    step_count = 0
    start_time = None
    progress = 0.0 if minutes else 1.0
    while progress < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
        if start_time is None:
            start_time = time.perf_counter()
        progress = (time.perf_counter() - start_time) / (60 * minutes)
    trainer.on_train_end()
    return step_count


def predict_test_scans(output_directory: Path, device: str) -> Path:
    """Segment the test volumes with the single trained network.

    Args:
        output_directory: The directory that was passed to `set_nnunet_directories`.
        device: `cuda` or `cpu`.

    Returns:
        The directory of the predictions.

    Raises:
        CalledProcessError: The nnU-Net command failed.
    """
    scan_directory = output_directory / "raw" / _DATASET_NAME / "imagesTs"
    prediction_directory = output_directory / "predictions"
    model_options = ["-d", _DATASET_ID, "-c", "2d", "-f", "all", "-device", device]
    _run_console_script("nnUNetv2_predict", "-i", scan_directory, "-o", prediction_directory, *model_options)
    return prediction_directory


def _run_console_script(script_name: str, *arguments: object) -> None:
    subprocess.run([Path(sysconfig.get_path("scripts"), script_name), *map(str, arguments)], check=True)


def _call_with_cache(cache_path: Path, function: Callable[[], object]) -> str:
    """Return the result of `function` as text, calling it only if `cache_path` does not exist."""
    if not cache_path.exists():
        cache_path.write_text(str(function()))
    return cache_path.read_text()


def main() -> None:
    """Prepare the dataset, train nnU-Net, and print its test scores."""
    parser = ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument("--patients", type=int, default=7, help="the number of labeled patients")
    parser.add_argument("--minutes", type=float, default=8, help="the time budget for training")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    print(describe_platform(), flush=True)
    acdc_directory = arguments.data / "acdc"
    output_directory = arguments.out / f"{arguments.patients} patients, {arguments.minutes:g} min"
    set_nnunet_directories(output_directory)
    _call_with_cache(
        output_directory / "prepared", lambda: prepare_dataset(acdc_directory, arguments.patients, output_directory)
    )
    step_count = _call_with_cache(output_directory / "steps", lambda: train_model(arguments.minutes, arguments.device))
    print(f"== {step_count} steps in {arguments.minutes:g} min", flush=True)
    prediction_directory = predict_test_scans(output_directory, arguments.device)
    predictions = {
        scan_path: prediction_directory / f"{get_stem(scan_path)}{_FILE_SUFFIX}"
        for _, scan_path in list_split_scans(acdc_directory, "test")
    }
    print_scores("test", predictions)


if __name__ == "__main__":
    main()
