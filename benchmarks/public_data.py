"""Access to the public benchmark datasets: splits, label paths and dataset YAML files."""

import os
import platform
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import yaml
from scipy import ndimage

from dcclnet_core.io.image_reader import read_scan, read_volume
from dcclnet_core.schemas.filenames import get_stem, parse_channel_index

DEFAULT_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
CLASSES_BY_DATASET = {
    "acdc": {1: "RV", 2: "myocardium", 3: "LV"},
    "hippocampus": {1: "anterior", 2: "posterior"},
    "promise12_lowres": {1: "prostate"},
    "sarcoma_ct": {1: "tumor"},
    "left_atrium": {1: "left atrium"},
    "chaos_t2": {1: "liver", 2: "right kidney", 3: "left kidney", 4: "spleen"},
    "glioma": {1: "FLAIR abnormality"},
}
_OUTLIER_SOURCE_DATASETS = "acdc", "hippocampus", "promise12_lowres", "sarcoma_ct"
# These ranges of the sorted patients apply to a dataset that has no splits.yaml.
_DEFAULT_SPLITS = {"train": slice(7), "val": slice(7, None), "test": slice(0)}


def add_data_option(parser: ArgumentParser) -> None:
    """Add `--data`, the directory of the datasets, to `parser`."""
    parser.add_argument(
        "--data", type=Path, default=DEFAULT_DATA_DIRECTORY, help="the directory that contains the datasets"
    )


def list_split_scans(dataset_directory: Path, split: str) -> list[tuple[str, Path]]:
    """List the scans of one split.

    Args:
        dataset_directory: The dataset. Its scans are in the subdirectory `images`, if that exists.
        split: `train`, `val` or `test`.

    Returns:
        The patient and the path of each scan. A scan with several modalities is listed by its first file.
    """
    image_directory = dataset_directory / "images"
    if not image_directory.is_dir():
        image_directory = dataset_directory
    image_directory = image_directory.resolve()
    splits_path = dataset_directory / "splits.yaml"
    if splits_path.exists():
        patients = yaml.safe_load(splits_path.read_bytes())[split]
    else:
        patients = sorted(path.name.partition(".")[0] for path in image_directory.iterdir())[_DEFAULT_SPLITS[split]]
    return [
        (patient, scan_path)
        for patient in patients
        for scan_path in sorted(image_directory.glob(f"{patient}[._]*"))
        if not parse_channel_index(scan_path)
    ]


def list_modality_files(scan_path: Path) -> list[Path]:
    """Return `scan_path` and, if its stem ends in `_0000`, the files of its other modalities."""
    if parse_channel_index(scan_path) is None:
        return [scan_path]
    return sorted(scan_path.parent.glob(scan_path.name.replace("_0000.", "_000?.")))


def list_first_patients(dataset_directory: Path, patient_count: int) -> list[str]:
    """Return the first `patient_count` patients in the training split of `dataset_directory`."""
    patients = dict.fromkeys(patient for patient, _ in list_split_scans(dataset_directory, "train"))
    return list(patients)[:patient_count]


def find_label_path(scan_path: Path) -> Path:
    """Return the label file of `scan_path`. An HDF5 file contains both the scan and its label."""
    if scan_path.suffix == ".h5":
        return scan_path
    pattern = scan_path.name.replace("_0000.", ".").replace(".nii", "*.nii")
    (label_path,) = (scan_path.parents[1] / "labels").glob(pattern)
    return label_path


def write_dataset_yaml(
    path: Path,
    dataset_directory: Path,
    labeled_patient_count: int,
    *,
    include_validation: bool = False,
    outlier_count: int = 0,
    slice_stride: int = 1,
    extra_labeled_patients: Sequence[str] = (),
) -> Path:
    """Write the training split as a semi-supervised dataset, without the label paths of the unlabeled patients.

    Args:
        path: The YAML file to write. Generated scans and labels are written to the same directory.
        dataset_directory: The dataset. Its name is a key of `CLASSES_BY_DATASET`.
        labeled_patient_count: The number of labeled patients, taken from the start of the training split.
        include_validation: Whether to add the `val` split with the role `validation`.
        outlier_count: The number of scans from other datasets to add as unlabeled scans.
        slice_stride: The stride of the annotated slices in each training label. With 1, all slices are annotated.
        extra_labeled_patients: Additional training patients whose labels are used.

    Returns:
        `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    training_scans = list_split_scans(dataset_directory, "train")
    labeled_patients = {*list_first_patients(dataset_directory, labeled_patient_count), *extra_labeled_patients}
    cases = []
    for patient, scan_path in training_scans:
        if patient in labeled_patients:
            label_path = _write_sparse_label(find_label_path(scan_path), slice_stride, path.parent)
            cases.append(_create_case_entry(patient, scan_path, "labelled", label_path))
        else:
            cases.append(_create_case_entry(patient, scan_path, "unlabelled"))
    if include_validation:
        for patient, scan_path in list_split_scans(dataset_directory, "val"):
            cases.append(_create_case_entry(patient, scan_path, "validation", find_label_path(scan_path)))
    source_names = [name for name in _OUTLIER_SOURCE_DATASETS if name != dataset_directory.name]
    for outlier_index in range(outlier_count):
        source_directory = dataset_directory.with_name(source_names[outlier_index % len(source_names)])
        _, source_path = list_split_scans(source_directory, "train")[outlier_index]
        _, reference_path = training_scans[0]
        outlier_path = _write_outlier_scan(source_path, reference_path, path.with_name(f"outlier{outlier_index}.nrrd"))
        cases.append(_create_case_entry(outlier_path.stem, outlier_path, "unlabelled"))

    dataset: dict[str, object] = {"classes": CLASSES_BY_DATASET[dataset_directory.name], "cases": cases}
    if slice_stride > 1:
        dataset["empty_slices"] = "not-drawn"
    path.write_text(yaml.safe_dump(dataset), encoding="utf-8")
    return path


def describe_platform() -> str:
    """Return the operating system, the CPU count and the torch version, as one line."""
    return f"{platform.platform()}, {os.cpu_count()} cores, torch {version('torch')}"


def _create_case_entry(patient: str, scan_path: Path, role: str, label_path: Path | None = None) -> dict[str, object]:
    image_paths = [str(path) for path in list_modality_files(scan_path)]
    entry: dict[str, object] = {"image": image_paths, "patient": patient, "role": role}
    if label_path:
        entry["label"] = str(label_path)
    return entry


def _write_sparse_label(label_path: Path, slice_stride: int, output_directory: Path) -> Path:
    """Write a copy that is annotated only at slice indices 1, 1 + `slice_stride`, ... Stride 1 returns the input."""
    if slice_stride == 1:
        return label_path
    volume = read_volume(label_path, "label")
    sparse_labels = np.zeros_like(volume.voxels)
    sparse_labels[1::slice_stride] = volume.voxels[1::slice_stride]
    output_path = output_directory.resolve() / f"{get_stem(label_path)}.nrrd"
    sitk.WriteImage(volume.grid.create_image(sparse_labels), str(output_path))
    return output_path


def _write_outlier_scan(source_path: Path, reference_path: Path, output_path: Path) -> Path:
    """Resize a scan to the grid of `reference_path`, so that only its intensities identify it as an outlier."""
    voxels = read_scan(source_path).voxels.astype("float32")
    grid = read_scan(reference_path).grid
    zoom_factors = [
        output_size / source_size for output_size, source_size in zip(grid.shape, voxels.shape, strict=True)
    ]
    sitk.WriteImage(grid.create_image(ndimage.zoom(voxels, zoom_factors, order=1)), str(output_path))
    return output_path.resolve()
