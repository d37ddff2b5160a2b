"""Sort parallel slices by position, and derive the grid of their stack."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.dicom.records import Attributes, Slice
from dcclnet_core.messages import Message

SlicesByPosition = list[list[Slice]]
"""The slices at each position, with the positions sorted along the slice normal."""

_ORTHONORMAL_TOLERANCE = 0.02  # covers direction cosines with two decimals
_PLANE_TOLERANCE = 1e-3
_PLANE_RELATIVE_TOLERANCE = 1e-5
_SPACING_TOLERANCE = 0.1  # as a fraction of the slice spacing
_MIN_ROUNDING_MM = 0.01
_MAX_ROUNDING_MM = 0.15  # covers positions with one decimal


def has_valid_geometry(attributes: Attributes) -> bool:
    """Return whether `attributes` has a position, an orthonormal orientation and a nonzero pixel spacing."""
    origin, orientation, spacing = (
        attributes.numbers.get(keyword, ())
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    if (len(origin), len(orientation), len(spacing)) != (3, 6, 2) or not all(spacing):
        return False
    row, column = orientation[:3], orientation[3:]
    dot_product = sum(map(operator.mul, row, column))
    errors = math.hypot(*row) - 1, math.hypot(*column) - 1, dot_product
    return max(map(abs, errors)) <= _ORTHONORMAL_TOLERANCE


def has_same_plane(first_slice: Slice, second_slice: Slice) -> bool:
    """Return whether two slices agree in size, orientation and pixel spacing, allowing for rounding to 2 decimals."""
    pairs = zip(
        (*first_slice.orientation, *first_slice.pixel_spacing),
        (*second_slice.orientation, *second_slice.pixel_spacing),
        strict=True,
    )
    return first_slice.file.size == second_slice.file.size and all(
        abs(first_value - second_value) <= _PLANE_TOLERANCE + _PLANE_RELATIVE_TOLERANCE * abs(second_value)
        or round(first_value, 2) == second_value
        or round(second_value, 2) == first_value
        for first_value, second_value in pairs
    )


def compute_axes(image_slice: Slice) -> NDArray:
    """Return the row, column and normal directions of `image_slice` as matrix columns, orthonormalized as ITK does."""
    row, column = np.reshape(image_slice.orientation, (2, 3))
    normal = np.cross(row, column)
    axes = np.column_stack([np.cross(column, normal), column, normal])
    return axes / np.linalg.norm(axes, axis=0)


def group_by_position(slices: Sequence[Slice]) -> SlicesByPosition:
    """Return the parallel `slices` grouped by their position along the normal, allowing for rounding."""
    normal_offsets = np.array([image_slice.origin for image_slice in slices]) @ compute_axes(slices[0])[:, 2]
    order = np.argsort(normal_offsets, kind="stable")
    gaps = np.diff(normal_offsets[order])
    tolerance = min(_MAX_ROUNDING_MM, min(slices[0].pixel_spacing) / 4)
    if gaps.sum() > tolerance:
        tolerance = min(tolerance, gaps.max() / 4)
    group_starts = np.flatnonzero(gaps > max(tolerance, _MIN_ROUNDING_MM)) + 1
    return [[slices[index] for index in indices] for indices in np.split(order, group_starts)]


def get_origins(positions: SlicesByPosition) -> NDArray:
    """Return the origin of the first slice at each of `positions`, as [position, 3] in LPS millimeters."""
    return np.array([group[0].origin for group in positions])


def compute_step(origins: NDArray) -> NDArray:
    """Return the mean displacement between consecutive `origins`, or a zero vector if there is only one."""
    return (origins[-1] - origins[0]) / max(len(origins) - 1, 1)


def is_evenly_spaced(origins: NDArray) -> bool:
    """Return whether `origins` lie at equal intervals on a straight line, allowing for rounding."""
    step = compute_step(origins)
    spacing = float(np.linalg.norm(step))
    errors = np.linalg.norm(origins - origins[0] - np.outer(range(len(origins)), step), axis=1)
    return bool(errors.max() <= max(_SPACING_TOLERANCE * spacing, min(_MAX_ROUNDING_MM, spacing / 5)))


def count_missing_slices(origins: NDArray) -> int:
    """Return the number of slices that would make `origins` evenly spaced, or 0 if that cannot explain their gaps."""
    gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    multiples = gaps / gaps.min()
    missing_count = int(np.rint(multiples - 1).sum())
    has_missing_slices = (
        missing_count < len(gaps) / 2 and np.abs(multiples - np.rint(multiples)).max() < _SPACING_TOLERANCE
    )
    return missing_count if has_missing_slices else 0


def compute_grid(positions: SlicesByPosition, series_description: str) -> Grid:
    """Derive the grid of a stack from its slice positions, so that a tilted gantry gives a sheared grid.

    Args:
        positions: The slices of the stack.
        series_description: The phrase that names the series at the start of an error message.

    Returns:
        The grid. For a single position, the slice spacing is the slice thickness, or 1 mm if that is unknown.

    Raises:
        InputError: The slices are unevenly spaced, or the frames are shifted against each other.
    """
    first_slice = positions[0][0]
    origins = get_origins(positions)
    _require_aligned_frames(positions, series_description)
    axes = compute_axes(first_slice)
    spacing = first_slice.thickness or 1.0
    if len(origins) > 1:
        _require_even_spacing(positions, series_description)
        step = compute_step(origins)
        spacing = float(np.linalg.norm(step))
        axes[:, 2] = step / spacing
    size = *first_slice.file.size, len(origins)
    return Grid(size, (*first_slice.pixel_spacing, spacing), first_slice.origin, tuple(axes.ravel().tolist()))


def find_shifted_pair(positions: SlicesByPosition) -> tuple[Slice, Slice] | None:
    """Return two slices that share one of `positions` but have different origins, or None if there are none."""
    tolerance = max(_MAX_ROUNDING_MM, min(positions[0][0].pixel_spacing) / 2)
    pairs = ((first_slice, other_slice) for first_slice, *other_slices in positions for other_slice in other_slices)
    return next((pair for pair in pairs if math.dist(pair[0].origin, pair[1].origin) > tolerance), None)


def _require_aligned_frames(positions: SlicesByPosition, series_description: str) -> None:
    if pair := find_shifted_pair(positions):
        first_slice, other_slice = pair
        raise InputError(
            "dicom-frames-shifted",
            "{series} has frames on different grids: {first_name} and {second_name} lie in one plane, but "
            "{distance:.3g} mm apart. Export each frame to its own directory.",
            series=series_description,
            first_name=first_slice.name,
            second_name=other_slice.name,
            distance=math.dist(first_slice.origin, other_slice.origin),
        )


def _require_even_spacing(positions: SlicesByPosition, series_description: str) -> None:
    origins = get_origins(positions)
    if is_evenly_spaced(origins):
        return
    gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    missing_count = count_missing_slices(origins)
    gap_index = int(gaps.argmax())
    if missing_count:
        cause = Message("is missing {missing_count} of its slices", missing_count=missing_count)
    else:
        cause = Message("has uneven spacing between its slices")
    raise InputError(
        "dicom-uneven-spacing",
        "{series} {cause}: {first_name} and {second_name} are {max_gap:.3g} mm apart, and others {min_gap:.3g} mm. "
        "Export the complete series again, or resample it to even spacing in Slicer.",
        cause=cause,
        series=series_description,
        first_name=positions[gap_index][0].name,
        second_name=positions[gap_index + 1][0].name,
        max_gap=gaps.max(),
        min_gap=gaps.min(),
    )
