"""Generate the draft segmentation, uncertainty map and expected error of an unlabeled scan."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.active_learning.queue_entries import create_queue_entry
from dcclnet_core.data.case_summary import create_case_summary
from dcclnet_core.data.export import write_image
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.inference.segmenter import Segmenter
from dcclnet_core.inference.uncertainty import estimate_uncertainty
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, resize_nearest
from dcclnet_core.preprocessing.scan_descriptor import ScanDescriptor
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.filenames import SEGMENTATION_EXTENSION
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.storage.review_queue import QueueEntry
from dcclnet_core.utils.atomic_io import find_unused_path

_UNCERTAIN_SLICE_COUNT = 3
_MAX_STEM_LENGTH = 100
# The minimum expected error of a scan that is out of distribution or whose prediction is empty.
_MIN_OUTLIER_ERROR = 0.5
# The increase in expected error if post-processing removes any component, however small.
_REMOVAL_ERROR_PENALTY = 0.01
# The value in the uncertainty map of voxels that post-processing removed.
_REMOVED_VOXEL_ERROR_PERCENT = 50


def generate_draft(
    case: Case, segmenter: Segmenter, output_directory: Path, manifest: OutputManifest
) -> tuple[QueueEntry, NDArray]:
    """Segment a scan, and write its draft and its uncertainty map.

    Args:
        case: The unlabeled case.
        segmenter: The model that makes the prediction.
        output_directory: The directory for both files. An existing draft is never overwritten.
        manifest: The manifest in which both files are recorded.

    Returns:
        The case's queue entry, and the thumbnail by which scans are compared for ranking.

    Raises:
        InputError: The scan is unreadable or incompatible with the model.
    """
    scan = segmenter.read_scan(case.source)
    preprocessed_scan = PreprocessedScan(scan, segmenter.model.preprocessing)
    (oriented_labels, confidence), removed_components = segmenter.predict_slices(preprocessed_scan)
    uncertainty = estimate_uncertainty(oriented_labels, preprocessed_scan, segmenter)
    labels = preprocessed_scan.orientation.apply_inverse(oriented_labels)
    error_percent_map = resize_nearest(uncertainty.error_percent_map, preprocessed_scan.shape[1:])
    error_percent_map[(oriented_labels == 0) & (confidence > 0)] = _REMOVED_VOXEL_ERROR_PERCENT
    error_percent_map = preprocessed_scan.orientation.apply_inverse(error_percent_map)

    draft_path = _find_unused_draft_path(output_directory, case.name)
    segmenter.write_prediction(draft_path, labels, scan.grid, case.image_path, manifest)
    uncertainty_path = draft_path.with_name(f"{draft_path.name.removesuffix(SEGMENTATION_EXTENSION)}.uncertainty.nrrd")
    write_image(scan.grid.get_display_grid().create_image(error_percent_map), uncertainty_path, compressed=True)
    manifest.record_output(uncertainty_path, content_path=uncertainty_path, scan_path=case.image_path, classes=[])

    warnings = [f"It {warning}." for warning in segmenter.find_distribution_warnings(scan, labels)]
    if not labels.any():
        warnings.append("Nothing was found.")
    expected_error = uncertainty.expected_error
    if removed_components.component_count:
        # This is the Dice that is lost if the removed components are true positives.
        removed_count = removed_components.voxel_count
        dice_loss = removed_count / (2 * np.count_nonzero(oriented_labels) + removed_count)
        expected_error += _REMOVAL_ERROR_PENALTY + dice_loss
    expected_error = min(max(float(expected_error), _MIN_OUTLIER_ERROR if warnings else 0.0), 1.0)

    # The queue indexes slices by the orientation in the file's header, which may differ from the model's.
    slice_indices, focus_voxel_index = _locate_uncertainty(Orientation.from_grid(scan.grid).apply(error_percent_map))
    removal_note = segmenter.format_removal_note(removed_components, scan.grid)
    entry = replace(
        create_queue_entry(create_case_summary(case, scan, None)),
        focus_voxel_index=focus_voxel_index,
        uncertain_slice_indices=slice_indices,
        expected_error=expected_error,
        note=" ".join((*warnings, removal_note)).strip(),
        draft=draft_path.name,
        uncertainty_filename=uncertainty_path.name,
    )
    return entry, ScanDescriptor.from_scan(scan).thumbnail


def _find_unused_draft_path(output_directory: Path, case_name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", case_name)[-_MAX_STEM_LENGTH:]
    return find_unused_path(
        output_directory / f"{stem}{SEGMENTATION_EXTENSION}",
        lambda number: f"{stem} ({number}){SEGMENTATION_EXTENSION}",
    )


def _locate_uncertainty(error_percent_map: NDArray[np.uint8]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the indices of the most uncertain slices, and the focus voxel (slice, row, column) in the first of them.

    The focus voxel is the median position of the pixels that have at least half of the slice's maximum uncertainty.
    """
    slice_totals = error_percent_map.sum(axis=(1, 2), dtype=np.int64)
    slice_indices = np.argsort(-slice_totals, kind="stable")[:_UNCERTAIN_SLICE_COUNT].tolist()
    focus_slice = error_percent_map[slice_indices[0]]
    row, column = np.median(np.argwhere(focus_slice >= focus_slice.max() / 2), axis=0).astype(int).tolist()
    return tuple(slice_indices), (slice_indices[0], row, column)
