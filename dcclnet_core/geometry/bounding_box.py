"""Axis-aligned bounding boxes of the foreground of a label volume."""

import numpy as np
from numpy.typing import NDArray

BoundingBox = tuple[slice, ...]
"""The index range along each array axis. An empty tuple means that there is no foreground."""

_UINT8_VALUE_COUNT = 256


def find_bounding_box(labels: NDArray[np.uint8]) -> BoundingBox:
    """Return the bounding box of the nonzero voxels of the 3D array `labels`, or an empty tuple if it has none."""
    indices_by_axis = [np.flatnonzero(labels.any(axis=reduced_axes)) for reduced_axes in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(indices[0], indices[-1] + 1) for indices in indices_by_axis if len(indices))


def find_bounding_boxes_by_value(labels: NDArray[np.uint8]) -> dict[int, BoundingBox]:
    """Return the bounding box of each nonzero value of the 3D array `labels`, in one pass for all values.

    `scipy.ndimage.find_objects` gives the same boxes, but importing it takes longer than this function does on a small
    dataset, and checking or evaluating one does not otherwise import it.
    """
    occupancy = [np.zeros((_UINT8_VALUE_COUNT, length), bool) for length in labels.shape]  # [axis][value, index]
    for plane_index, plane in enumerate(labels):
        rows, columns = np.nonzero(plane > 0)
        values = plane[rows, columns]
        occupancy[0][values, plane_index] = True
        occupancy[1][values, rows] = True
        occupancy[2][values, columns] = True
    boxes = {}
    for value in np.flatnonzero(occupancy[0].any(axis=1)).tolist():
        indices_by_axis = (np.flatnonzero(is_occupied[value]) for is_occupied in occupancy)
        boxes[value] = tuple(slice(indices[0], indices[-1] + 1) for indices in indices_by_axis)
    return boxes
