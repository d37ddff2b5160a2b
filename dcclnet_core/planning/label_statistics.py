"""Per-scan statistics for the planner: the size, shape and symmetry of each labeled structure."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dcclnet_core.data.case_summary import read_case_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.planning.symmetry import compute_mirror_correlation, is_mask_on_midline
from dcclnet_core.preprocessing.modality_detection import ModalityEvidence, find_modality_evidence
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.label_classes import LabelClass

_MAX_THICKNESS_SLICE_COUNT = 8
_MAX_INTENSITY_SAMPLE_COUNT = 2000
_MAX_DETACHED_FRACTION = 0.01  # a few accidentally painted voxels do not count as a second component


@dataclass(frozen=True)
class StructureStatistics:
    """Describes one class in one scan. Axes are ordered slice, row, column."""

    volume_mm3: float
    is_single_component: bool
    extent_mm: tuple[float, ...]
    """The bounding box size of the largest connected component."""
    thickness_mm: float
    """The in-plane thickness."""
    is_on_midline: bool
    mirror_correlation: tuple[float, ...]
    """The result of `compute_mirror_correlation`: for a vertical flip, then for a horizontal one."""


@dataclass(frozen=True)
class LabelStatistics:
    """Describes the labels of one scan."""

    field_of_view_mm: tuple[float, ...]
    structures: dict[int, StructureStatistics]
    """The statistics of each class that is present, by class index. Index 0 is the union of all classes."""
    foreground_intensities: NDArray[np.float32]
    """[modalities, N]: a sample of the foreground intensities."""
    is_partially_annotated: bool
    extra_modality_evidence: Sequence[ModalityEvidence]
    """The evidence of CT for each modality after the first."""


def compute_label_statistics(
    case: Case, classes: Sequence[LabelClass], preprocessing: PreprocessingConfig
) -> LabelStatistics:
    """Read `case`, orient it as `preprocessing` does, and measure each of `classes` that its label contains."""
    scan = read_scan_source(case.source)
    orientation = preprocessing.get_orientation(scan.grid)
    spacing = np.array(preprocessing.get_spacing(scan.grid))
    image = orientation.apply(scan.voxels)
    annotation = read_case_labels(case, scan)
    structures = {}
    intensities = np.empty((1 + len(scan.extra_modalities), 0), np.float32)
    labels = orientation.apply(annotation.fill_unannotated_voxels().to_class_indices(classes)) if annotation else None
    if labels is not None and labels.any():
        for class_index in (0, *np.unique(labels[labels > 0]).tolist()):
            class_labels = np.where(labels == class_index, labels, 0) if class_index else labels
            structures[class_index] = _compute_structure_statistics(image, class_labels, spacing)
        foreground_values = [orientation.apply(voxels)[labels > 0] for voxels in (scan.voxels, *scan.extra_modalities)]
        intensities = np.array(
            [values[:: len(values) // _MAX_INTENSITY_SAMPLE_COUNT + 1] for values in foreground_values], np.float32
        )
    sparse_annotation = annotation.sparse_annotation if annotation else None
    is_partially_annotated = bool(
        (sparse_annotation and sparse_annotation.is_partially_accepted)
        or (annotation and annotation.has_ignored_voxels)
    )
    modality_evidence = [find_modality_evidence(orientation.apply(voxels)) for voxels in scan.extra_modalities]
    return LabelStatistics(
        tuple((spacing * image.shape).tolist()), structures, intensities, is_partially_annotated, modality_evidence
    )


def _compute_structure_statistics(
    image: NDArray, labels: NDArray[np.uint8], spacing: NDArray[np.float64]
) -> StructureStatistics:
    mask = labels > 0
    bounds = ndimage.find_objects(mask.view(np.uint8))[0]
    cropped_mask, cropped_labels = mask[bounds], labels[bounds]
    components, _ = ndimage.label(cropped_mask)
    sizes = np.bincount(components[cropped_mask])[1:]
    box = ndimage.find_objects(components)[sizes.argmax()]
    detached_counts = np.bincount(cropped_labels[cropped_mask & (components != sizes.argmax() + 1)], minlength=256)
    slice_masks = [slice_mask for slice_mask in cropped_mask if slice_mask.any()]
    sampled_masks = [
        np.pad(slice_mask, 1) for slice_mask in slice_masks[:: len(slice_masks) // _MAX_THICKNESS_SLICE_COUNT + 1]
    ]
    distances = [ndimage.distance_transform_edt(slice_mask, spacing[1:])[slice_mask] for slice_mask in sampled_masks]
    return StructureStatistics(
        volume_mm3=float(sizes.sum() * spacing.prod()),
        is_single_component=bool(
            (detached_counts <= _MAX_DETACHED_FRACTION * np.bincount(cropped_labels[cropped_mask], minlength=256)).all()
        ),
        extent_mm=tuple(
            float((axis_range.stop - axis_range.start) * axis_spacing)
            for axis_range, axis_spacing in zip(box, spacing, strict=True)
        ),
        thickness_mm=float(4 * (np.concatenate(distances).mean() - spacing[1:].min() / 2)),  # exact for a sheet
        is_on_midline=is_mask_on_midline(mask),
        mirror_correlation=compute_mirror_correlation(image, mask),
    )
