"""Post-processing: removal of small connected components that the network predicts with low confidence."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

CONFIDENCE_PER_LOGIT = 16
"""A voxel's confidence is this factor times its class's logit minus the background's, stored as one byte."""
_CONFIDENT_LOGIT_MARGIN = 5.0
_CONFIDENT_FRACTION_OF_LARGEST = 0.5


@dataclass(frozen=True)
class RemovedComponents:
    """Counts the components and voxels that post-processing removed."""

    component_count: int = 0
    voxel_count: int = 0

    def __add__(self, other: "RemovedComponents") -> "RemovedComponents":
        return RemovedComponents(self.component_count + other.component_count, self.voxel_count + other.voxel_count)


@dataclass(frozen=True)
class PostprocessingConfig:
    """Specifies which connected components post-processing may remove."""

    min_component_volumes: tuple[float | None, ...] = ()
    """The volume in mm³ below which a low-confidence component is removed: for the union of all classes, then for each
    class. None disables that pass."""

    @property
    def pass_count(self) -> int:
        """The number of enabled connected-component passes."""
        return sum(volume is not None for volume in self.min_component_volumes)

    def apply(
        self, labels: NDArray[np.uint8], confidence: NDArray[np.uint8], voxel_volume_mm3: float
    ) -> RemovedComponents:
        """Filter `labels` in place by `confidence`, for voxels of `voxel_volume_mm3`, and return what was removed."""
        voxel_counts = [None if volume is None else volume / voxel_volume_mm3 for volume in self.min_component_volumes]
        return remove_low_confidence_components(labels, confidence, voxel_counts)


def remove_low_confidence_components(
    labels: NDArray[np.uint8], confidence: NDArray[np.uint8], max_voxel_counts: Sequence[float | None]
) -> RemovedComponents:
    """Remove components that are both small and of low confidence. The largest component is always kept.

    Size alone removes nothing, because a few labeled scans cannot show that a structure always has one component.

    Args:
        labels: [Z, H, W] class indices, which are modified in place.
        confidence: [Z, H, W], as in `Prediction`.
        max_voxel_counts: The size below which a component may be removed: for the union of all classes, then for each
            class. None disables that pass.

    Returns:
        What was removed.
    """
    union_limit, *class_limits = max_voxel_counts or (None,)
    removed = RemovedComponents()
    if union_limit is not None:
        mask = labels > 0
        for box in ndimage.find_objects(mask.view(np.uint8)):
            removed = _filter_components(labels[box], confidence[box], mask[box], union_limit)
        del mask
    boxes = ndimage.find_objects(labels) if any(limit is not None for limit in class_limits) else []

    def filter_class(index: int) -> RemovedComponents:
        box, limit = boxes[index], class_limits[index]
        if limit is None or box is None:
            return RemovedComponents()
        return _filter_components(labels[box], confidence[box], labels[box] == index + 1, limit)

    indices = range(min(len(boxes), len(class_limits)))
    # This thread reuses the network's freed memory. Each worker needs five more bytes per voxel, so there is one.
    with ThreadPoolExecutor(1) as worker:
        worker_results = worker.map(filter_class, indices[1::2])
        return sum((*map(filter_class, indices[::2]), *worker_results), removed)


def _filter_components(
    labels: NDArray[np.uint8], confidence: NDArray[np.uint8], mask: NDArray[np.bool_], max_voxel_count: float
) -> RemovedComponents:
    """Filter the components of `mask`. Nothing outside it is written, so threads can filter different classes."""
    components, component_count = ndimage.label(mask)
    if component_count < 2:
        return RemovedComponents()
    sizes, peaks = np.zeros(component_count + 1, np.int64), np.zeros(component_count + 1, np.uint8)
    for slice_mask, indices, values in zip(mask, components, confidence, strict=True):  # by slice, to bound memory
        component_indices = indices[slice_mask]
        np.add.at(sizes, component_indices, 1)
        np.maximum.at(peaks, component_indices, values[slice_mask])
    # The largest component is assumed to be correct, so a low confidence in it lowers the threshold for the others.
    threshold = min(
        _CONFIDENT_LOGIT_MARGIN * CONFIDENCE_PER_LOGIT, _CONFIDENT_FRACTION_OF_LARGEST * float(peaks[sizes.argmax()])
    )
    is_kept = (peaks >= threshold) | (sizes >= min(max_voxel_count, sizes.max())) | (sizes == 0)
    for slice_labels, slice_mask, indices in zip(labels, mask, components, strict=True):
        slice_labels[slice_mask] *= is_kept[indices[slice_mask]]
    return RemovedComponents(int(np.count_nonzero(~is_kept)), int(sizes[~is_kept].sum()))
