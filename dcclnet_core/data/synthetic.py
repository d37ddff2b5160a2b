"""Generate synthetic phantom scans: a body that contains an organ, a lesion within the organ, and a vessel."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass

PHANTOM_CLASSES = (
    LabelClass(1, "organ", (0.95, 0.45, 0.3)),
    LabelClass(2, "lesion", (1.0, 0.9, 0.2)),
    LabelClass(3, "vessel", (0.3, 0.65, 1.0)),
)
_MEAN_INTENSITIES = np.array([300, 620, 130, 900])  # by class index, with the body at index 0
_NOISE_STANDARD_DEVIATION = 55


def create_phantom(seed: int) -> tuple[NDArray[np.int16], NDArray[np.uint8], Grid]:
    """Generate a random phantom.

    Args:
        seed: The seed that determines the geometry, the structures and the noise.

    Returns:
        The voxels [Z, Y, X], the class index of each voxel, and their grid, which is oblique and anisotropic.
    """
    rng = np.random.default_rng(seed)
    tilt_radians = rng.uniform(-0.3, 0.3)
    grid = Grid(
        size=(int(rng.integers(58, 70)), int(rng.integers(50, 60)), 10),
        spacing=(1.5, 1.5, 5.0),
        origin=tuple(rng.uniform(-80, 80, 3).tolist()),
        direction=sitk.VersorTransform((0.6, 0.0, 0.8), tilt_radians).GetMatrix(),
    )
    # Centers and radii are (z, y, x), in coordinates that span [-1, 1] along each axis.
    points = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in grid.shape), indexing="ij"), axis=-1)

    def create_ellipsoid_mask(center: NDArray[np.float64], radii: tuple[float, ...]) -> NDArray[np.bool_]:
        return np.square((points - center) / (radii * rng.uniform(0.85, 1.15, 3))).sum(axis=-1) < 1

    organ_center = np.array([0, -0.05, -0.25]) + rng.uniform(-0.1, 0.1, 3)
    labels = np.zeros(grid.shape, np.uint8)
    labels[create_ellipsoid_mask(organ_center, (1.0, 0.55, 0.42))] = 1
    labels[create_ellipsoid_mask(organ_center + rng.uniform(-0.12, 0.12, 3), (0.6, 0.24, 0.2))] = 2
    labels[create_ellipsoid_mask(np.array([0, 0.3, 0.5]) + rng.uniform(-0.08, 0.08, 3), (3.0, 0.17, 0.14))] = 3

    body_mask = create_ellipsoid_mask(np.zeros(3), (5.0, 0.95, 0.98)) | (labels > 0)
    bias_field = 1 + points @ rng.uniform(-0.12, 0.12, 3)
    intensities = _MEAN_INTENSITIES * rng.uniform(0.9, 1.1, len(_MEAN_INTENSITIES))
    noise = rng.normal(0, _NOISE_STANDARD_DEVIATION, grid.shape)
    scan = np.where(body_mask, intensities[labels] * bias_field, 0) + noise
    return np.abs(scan).astype(np.int16), labels, grid


def write_phantom(seed: int, scan_directory: Path, label_directory: Path | None) -> Path:
    """Write a phantom as NRRD, creating the directories if necessary.

    Args:
        seed: The seed for `create_phantom`, which also numbers the file names.
        scan_directory: The directory of the scan.
        label_directory: The directory of its Slicer segmentation, or None to write no label.

    Returns:
        The path of the scan.
    """
    voxels, class_indices, grid = create_phantom(seed)
    scan_path = scan_directory / f"phantom{seed:02}.nrrd"
    scan_directory.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(grid.create_image(voxels), str(scan_path))
    if label_directory:
        label_directory.mkdir(parents=True, exist_ok=True)
        write_labels(label_directory / f"{scan_path.stem}.seg.nrrd", class_indices, PHANTOM_CLASSES, grid, scan_path)
    return scan_path
