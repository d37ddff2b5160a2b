"""Detect sparse annotation: distinguish slices that were not annotated from slices that contain only background."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.bounding_box import BoundingBox, find_bounding_boxes_by_value
from dcclnet_core.geometry.orientation import Orientation

# Gaps are certainly unannotated if there are enough annotated slices, at a regular and short interval.
_MIN_REGULAR_SLICE_COUNT = 3
_MAX_REGULAR_INTERVAL = 10
# Otherwise they may be unannotated if the contours on both sides are similar and near their structure's maximum area.
_MIN_OVERLAP_FRACTION = 0.4
_MIN_END_AREA_FRACTION = 0.7
_MIN_AREA_PIXELS = 9
# The intersection with a slice annotated in another plane is a line, with a small fraction of the maximum area.
_MAX_LINE_AREA_FRACTION = 0.5
# Annotation on orthogonal planes: each has far more area than its neighbors, and they hold nearly all labeled voxels.
_ISOLATED_AREA_RATIO = 10
_MIN_FRACTION_ON_PLANES = 0.95
_MAX_SOLID_FRACTION = 0.4
# A label on one slice is suspect if it is large, and wide relative to the slice spacing.
_MIN_SINGLE_SLICE_ASPECT_RATIO = 5
_MIN_SINGLE_SLICE_PIXELS = 100


@dataclass(frozen=True)
class SparseAnnotation:
    """The slices of a label map that were not annotated."""

    axis: int
    """The array axis that is normal to the slices."""
    unannotated: NDArray[np.bool_]
    """Whether each slice along `axis` is unannotated."""
    is_certain: bool
    """False if the gaps could equally be the background between separate lesions."""
    is_partially_accepted: bool = False
    """True if the user accepted only some slices, which do not indicate the extent of the structures."""

    @property
    def slice_interval(self) -> float:
        """The median index difference between annotated slices that are not adjacent, or 1 if there are no gaps."""
        intervals = np.diff(np.flatnonzero(~self.unannotated))
        return float(np.median(intervals[intervals > 1])) if (intervals > 1).any() else 1.0

    @property
    def unannotated_mask(self) -> NDArray[np.bool_]:
        """`unannotated` as a 3D array that broadcasts over the volume."""
        return self.unannotated.reshape([-1 if axis == self.axis else 1 for axis in range(3)])


def detect_sparse_annotation(
    labels: NDArray[np.uint8], box: BoundingBox, spacing: tuple[float, ...]
) -> SparseAnnotation | None:
    """Detect skipped slices along any one axis, in the union of all structures and in each structure.

    Args:
        labels: The label map, as [Z, Y, X].
        box: The bounding box of its foreground.
        spacing: The voxel size along each array axis.

    Returns:
        The unannotated slices, or None if the annotation appears complete.
    """
    if not box:
        return None
    cropped = labels[box]
    for axis in range(3):
        if _is_single_wide_slice(cropped, axis, spacing) and labels.shape[axis] > 2:
            return SparseAnnotation(axis, np.arange(labels.shape[axis]) != box[axis].start, is_certain=False)
    candidates = []
    for mask, offsets in _iterate_structure_masks(cropped):
        for axis in range(3):
            if candidate := _detect_gaps_along_axis(mask, axis, box[axis].start + offsets[axis], labels.shape[axis]):
                candidates.append(candidate)
    if not candidates:
        return None
    axis = max(candidates, key=lambda candidate: candidate.is_certain).axis
    candidates = [candidate for candidate in candidates if candidate.axis == axis]
    unannotated = np.any([candidate.unannotated for candidate in candidates], axis=0)
    return SparseAnnotation(axis, unannotated, any(candidate.is_certain for candidate in candidates))


def find_orthogonal_annotated_planes(labels: NDArray[np.uint8], box: BoundingBox) -> NDArray[np.bool_] | None:
    """Detect a label map that consists of isolated slices along two or three axes.

    Args:
        labels: The label map, as [Z, Y, X].
        box: The bounding box of its foreground.

    Returns:
        A mask of all voxels on the annotated planes, with the shape of `labels`, or None for any other label map.
    """
    if not box:
        return None
    mask = labels[box] > 0
    is_solid = mask[1:, 1:, 1:] & mask[:-1, 1:, 1:] & mask[1:, :-1, 1:] & mask[1:, 1:, :-1]
    if np.count_nonzero(is_solid) > _MAX_SOLID_FRACTION * np.count_nonzero(mask):  # fast path for dense labels
        return None
    plane_indices = []
    for axis, extent in enumerate(box):
        areas = np.array([0, *(np.count_nonzero(_find_solid_pixels(plane)) for plane in np.moveaxis(mask, axis, 0)), 0])
        neighbor_areas = np.maximum(areas[:-2], areas[2:])
        is_isolated = areas[1:-1] > np.maximum(_MIN_AREA_PIXELS, _ISOLATED_AREA_RATIO * neighbor_areas)
        plane_indices.append(extent.start + np.flatnonzero(is_isolated))
    if sum(len(indices) > 0 for indices in plane_indices) < 2:
        return None
    is_annotated = np.zeros(labels.shape, bool)
    for axis, indices in enumerate(plane_indices):
        np.moveaxis(is_annotated, axis, 0)[indices] = True
    return is_annotated if np.mean(is_annotated[box][mask]) >= _MIN_FRACTION_ON_PLANES else None


def find_unaccepted_slices(
    labels: NDArray[np.uint8], orientation: Orientation, accepted_indices: set[int]
) -> SparseAnnotation | None:
    """Find the empty slices that the user has not accepted.

    Args:
        labels: The label map, as [Z, Y, X].
        orientation: The orientation that defines the slice indices.
        accepted_indices: The indices of the accepted slices.

    Returns:
        Those slices in stored order, or None if there are none.
    """
    axis = orientation.axis_order[0]
    slices = orientation.apply(labels)
    unannotated = ~(slices.any(axis=(1, 2)) | np.isin(range(len(slices)), list(accepted_indices)))
    if not unannotated.any():
        return None
    if axis in orientation.flipped_axes:
        unannotated = unannotated[::-1]
    return SparseAnnotation(axis, unannotated, is_certain=True, is_partially_accepted=True)


def fill_unannotated_slices(labels: NDArray[np.uint8], sparse_annotation: SparseAnnotation) -> NDArray[np.uint8]:
    """Approximate a dense label map, for measurement, by nearest-neighbor interpolation between slices.

    Args:
        labels: The label map, as [Z, Y, X].
        sparse_annotation: Its unannotated slices.

    Returns:
        A copy in which the background of each unannotated slice is filled from the nearest annotated slice. `labels`
        itself if only one slice is annotated or the label is partially accepted.
    """
    annotated_indices = np.flatnonzero(~sparse_annotation.unannotated)
    if len(annotated_indices) == 1 or sparse_annotation.is_partially_accepted:
        return labels
    distances = np.abs(np.arange(len(sparse_annotation.unannotated))[:, None] - annotated_indices)
    nearest_indices = annotated_indices[distances.argmin(axis=1)]
    return np.where(labels, labels, labels.take(nearest_indices, sparse_annotation.axis))


def _iterate_structure_masks(labels: NDArray[np.uint8]) -> Iterator[tuple[NDArray[np.bool_], list[int]]]:
    """Yield the foreground mask and, if there are several values, each value's cropped mask, with their offsets."""
    yield labels > 0, [0, 0, 0]
    boxes = find_bounding_boxes_by_value(labels)
    if len(boxes) > 1:
        for value, box in boxes.items():
            yield labels[box] == value, [extent.start for extent in box]


def _detect_gaps_along_axis(
    mask: NDArray[np.bool_], axis: int, offset: int, slice_count: int
) -> SparseAnnotation | None:
    """Detect skipped slices in a cropped `mask` that starts at index `offset` of the volume's `slice_count` slices."""
    planes = np.moveaxis(mask, axis, 0)
    areas = np.count_nonzero(planes, axis=(1, 2))
    annotated_indices = np.flatnonzero(areas)
    max_line_area = _MAX_LINE_AREA_FRACTION * areas.max()
    line_indices = [index for index in annotated_indices if areas[index] < max_line_area and _is_line(planes[index])]
    if len(line_indices) >= len(annotated_indices) / 2:  # A contour in another plane leaves a line on every slice.
        annotated_indices = np.setdiff1d(annotated_indices, line_indices)
    intervals = np.diff(annotated_indices)
    if not len(intervals) or intervals.max() == 1:
        return None
    is_certain = (
        len(annotated_indices) >= _MIN_REGULAR_SLICE_COUNT
        and intervals.min() > 1
        and intervals.max() - intervals.min() <= 1
        and intervals.max() <= _MAX_REGULAR_INTERVAL
        and all((planes[index] & planes[next_index]).any() for index, next_index in pairwise(annotated_indices))
    )
    if not (is_certain or _has_abrupt_gap(planes, annotated_indices, areas)):
        return None
    # The structure ends at an unknown slice within one interval beyond each outermost annotated slice.
    margin = int(np.median(intervals[intervals > 1])) - 1
    volume_indices = offset + annotated_indices
    unannotated = np.zeros(slice_count, bool)
    unannotated[max(volume_indices[0] - margin, 0) : volume_indices[-1] + margin + 1] = True
    unannotated[volume_indices] = False
    return SparseAnnotation(axis, unannotated, bool(is_certain))


def _has_abrupt_gap(planes: NDArray[np.bool_], annotated_indices: NDArray[np.intp], areas: NDArray) -> bool:
    """Return whether similar, large contours border a gap. Separate structures would taper toward it."""
    runs = np.split(annotated_indices, np.flatnonzero(np.diff(annotated_indices) > 1) + 1)
    for previous_run, next_run in pairwise(runs):
        end_areas = areas[[previous_run[-1], next_run[0]]]
        max_areas = np.array([areas[previous_run].max(), areas[next_run].max()])
        is_abrupt = (end_areas >= _MIN_END_AREA_FRACTION * max_areas).all()
        overlap_area = np.count_nonzero(planes[previous_run[-1]] & planes[next_run[0]])
        # Relative to the mean area, the overlap is the Dice coefficient.
        reference_area = end_areas.min() if len(previous_run) == len(next_run) == 1 else end_areas.mean()
        if is_abrupt and overlap_area >= max(_MIN_AREA_PIXELS, _MIN_OVERLAP_FRACTION * reference_area):
            return True
    return False


def _is_line(plane: NDArray[np.bool_]) -> bool:
    return not _find_solid_pixels(plane).any()


def _find_solid_pixels(plane: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the fully labeled 2x2 blocks. The intersection with an orthogonal slice has none."""
    return plane[1:, 1:] & plane[:-1, 1:] & plane[1:, :-1] & plane[:-1, :-1]


def _is_single_wide_slice(cropped: NDArray[np.uint8], axis: int, spacing: tuple[float, ...]) -> bool:
    widths = np.delete(np.multiply(cropped.shape, spacing), axis)
    is_flat = cropped.shape[axis] == 1 and widths.min() >= _MIN_SINGLE_SLICE_ASPECT_RATIO * spacing[axis]
    return bool(is_flat and np.count_nonzero(cropped) >= _MIN_SINGLE_SLICE_PIXELS)
