"""Shared test helpers. They compute geometry with SimpleITK only, independently of the engine."""

import os
import subprocess
import sys
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import yaml

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
REAL_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
requires_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason=f"the real scans are not in {REAL_DATA_DIRECTORY}"
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

# Enables every component except the ViT. One training step takes a few milliseconds.
TINY_SETTINGS = {
    "aux_decoders": "true",
    "teacher": "true",
    "vit": "false",
    "size": "32",
    "widths": "4,8",
    "dropout": "0.1,0.2",
    "labeled_batch": "2",
    "unlabeled_batch": "2",
    "precision": "float32",
}
# The network converges on the phantoms within 200 steps.
SMALL_SETTINGS = TINY_SETTINGS | {
    "aux_decoders": False,
    "size": 64,
    "widths": "8,16",
    "labeled_batch": 4,
    "learning_rate": 0.02,
}
TINY_CLI_OPTIONS = ["--device", "cpu", "--set", *(f"{key}={value}" for key, value in TINY_SETTINGS.items())]
AXIS_ORDERS = list(product(permutations(range(3)), product((False, True), repeat=3)))
OBLIQUE_DIRECTION = sitk.VersorTransform((0.48, 0.6, 0.64), 0.4).GetMatrix()


def create_image(voxels, spacing=(0.8, 1.1, 3.0), origin=(-12.5, 30.25, 7.0), direction=OBLIQUE_DIRECTION):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction)
    return image


def permute_and_flip_axes(image, order, flips):
    """Change the storage order of `image`, preserving the physical position of each voxel."""
    return sitk.Flip(sitk.PermuteAxes(image, order), flips)


def resample_to_reference(image, reference):
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, interpolator=sitk.sitkNearestNeighbor))


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(create_image(image) if isinstance(image, np.ndarray) else image, str(path))
    return path


def save_dicom(
    image,
    directory,
    series_number=1,
    description="t2",
    patient="P1",
    frame=0,
    study_uid="1.2.3",
    image_type="ORIGINAL\\PRIMARY",
):
    """Write an int16 image as a series with shuffled file names and instance numbers. Return paths in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    direction_matrix = np.reshape(image.GetDirection(), (3, 3))
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    instance_numbers = np.random.default_rng(series_number).permutation(image.GetDepth())
    for index, instance_number in enumerate(instance_numbers):
        slice_image = sitk.GetImageFromArray(sitk.GetArrayFromImage(image)[index])
        slice_image.SetSpacing(image.GetSpacing()[:2])
        tags = {
            "0008|0008": image_type,
            "0008|0018": f"{study_uid}.{series_number}.{frame}.{index}",
            "0008|0060": "MR",
            "0008|103e": description,
            "0010|0020": patient,
            "0018|1060": 40 * frame,
            "0020|000d": study_uid,
            "0020|000e": f"{study_uid}.{series_number}",
            "0020|0011": series_number,
            "0020|0013": instance_number,
            "0020|0032": "\\".join(f"{value:.6f}" for value in image.TransformIndexToPhysicalPoint((0, 0, index))),
            "0020|0037": "\\".join(f"{value:.8f}" for value in direction_matrix.T[:2].ravel()),
        }
        for tag, value in tags.items():
            slice_image.SetMetaData(tag, str(value))
        paths.append(directory / f"IM{instance_number}{9 - frame}{series_number}")
        writer.SetFileName(str(paths[-1]))
        writer.Execute(slice_image)
    return paths


def load_voxel_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def create_box_labels(first_value=1, second_value=2, dtype=np.uint8):
    """Return a label map of two asymmetric boxes, so that any flip or shift is detectable."""
    labels = np.zeros((5, 11, 14), dtype)
    labels[1:3, 2:6, 1:7] = first_value
    labels[2:5, 7:10, 9:12] = second_value
    return labels


def create_noise(seed, shape=(5, 11, 14)):
    return np.random.default_rng(seed).integers(0, 1000, shape).astype(np.int16)


def save_segmentation(path, image, segments):
    """Write a .seg.nrrd file. Each of `segments` is (name, label value) or (name, label value, layer)."""
    image = create_image(image) if isinstance(image, np.ndarray) else image
    for index, (name, value, *layer) in enumerate(segments):
        fields = {"ID": f"id{index}", "Name": name, "LabelValue": value, "Layer": layer[0] if layer else 0}
        for key, text in (fields | {"Color": "0.2 0.4 0.6"}).items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    return save_image(image, path)


def save_dataset(path, cases, **dataset_keys):
    case_entries = [{key: str(value) for key, value in case.items()} for case in cases]
    path.write_text(yaml.safe_dump({"cases": case_entries, **dataset_keys}), encoding="utf-8")
    return path


def get_finding_codes(report, severity="error"):
    return sorted(finding.code for finding in report.findings if finding.severity == severity)


def snapshot_directory(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def run_python(*arguments, **environment):
    process = start_python(*arguments, **environment)
    output = process.communicate()[0]
    return process.returncode, output


def find_process_ids(directory):
    """Return the IDs of the running processes whose command line names `directory`, oldest first."""
    process_table = subprocess.run(["ps", "-eww", "-o", "pid=,args="], capture_output=True, check=True).stdout
    # The last path component is insufficient: run directories that are created in the same second have the same name.
    # Non-ASCII components are skipped, because ps may escape them.
    parts = [part.encode() for part in directory.parts if part.isascii()]
    return [int(line.split()[0]) for line in process_table.splitlines() if all(part in line for part in parts)]
