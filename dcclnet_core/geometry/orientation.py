"""Canonical orientation: reorder and flip a volume into slices, independently of its stored axis order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid

_THICK_SLICE_RATIO = 1.25
_THIN_STACK_RATIO = 3
_MIN_NON_OBLIQUE_COSINE = 0.85
ANATOMICAL_PLANES = "axial", "coronal", "sagittal"
"""The planes that are normal to the patient's z, y and x axes."""


@dataclass(frozen=True)
class Orientation:
    """A permutation and flip of array axes that gives [slice, row, column] order, without resampling."""

    axis_order: tuple[int, ...]
    flipped_axes: tuple[int, ...]

    @classmethod
    def from_grid(cls, grid: Grid, plane: str | None = None) -> "Orientation":
        """Determine the canonical orientation of a grid.

        Args:
            grid: The grid of the volume.
            plane: The anatomical plane in which to slice an isotropic volume, so that cropping it does not change its
                slices. None, or an anisotropic volume, selects the acquisition plane.

        Returns:
            The orientation, which is equivalent for every stored axis order of the same volume.
        """
        directions = grid.direction_matrix.T[::-1, ::-1]  # [array axis, patient axis], both in z, y, x order
        array_axes = _match_patient_axes(directions)
        flipped_axes = tuple(axis for patient_axis, axis in enumerate(array_axes) if directions[axis, patient_axis] < 0)
        if plane and is_isotropic(grid):
            slice_axis = array_axes[ANATOMICAL_PLANES.index(plane)]
        else:
            slice_axis = _select_slice_axis(grid, axial_axis=array_axes[0])
        return cls((slice_axis, *(axis for axis in array_axes if axis != slice_axis)), flipped_axes)

    def apply(self, voxels: NDArray) -> NDArray:
        """Return a view of `voxels` ([Z, Y, X]) as [slice, row, column]."""
        return np.flip(voxels, self.flipped_axes).transpose(self.axis_order)

    def get_shape(self, grid: Grid) -> tuple[int, ...]:
        """Return the numbers of slices, rows and columns of `grid`."""
        return tuple(grid.shape[axis] for axis in self.axis_order)

    def get_spacing(self, grid: Grid) -> tuple[float, ...]:
        """Return the spacing of the slices, rows and columns of `grid`, in millimeters."""
        return tuple(grid.spacing[::-1][axis] for axis in self.axis_order)

    def compute_affine(self, grid: Grid) -> NDArray[np.float64]:
        """Return the 3x4 matrix that maps (slice, row, column, 1) on `grid` to LPS millimeters."""
        axis_vectors = (grid.direction_matrix * grid.spacing)[:, ::-1]
        is_flipped = np.isin(range(3), self.flipped_axes)
        origin = grid.origin + axis_vectors @ np.where(is_flipped, np.subtract(grid.shape, 1), 0)
        return np.column_stack([np.where(is_flipped, -axis_vectors, axis_vectors)[:, self.axis_order], origin])

    def apply_inverse(self, slices: NDArray) -> NDArray:
        """Return a view of `slices` ([slice, row, column]) in the stored axis order, [Z, Y, X]."""
        return np.flip(slices.transpose(np.argsort(self.axis_order)), self.flipped_axes)


def is_isotropic(grid: Grid) -> bool:
    """Return whether `grid` has several slices in every plane, and no axis with a clearly larger spacing."""
    return bool(min(grid.size) > 1 and max(grid.spacing) <= _THICK_SLICE_RATIO * np.median(grid.spacing))


def get_slice_plane(grid: Grid) -> str | None:
    """Return the anatomical plane of the slices of `grid`, or None if they are oblique."""
    normal = np.abs(grid.direction_matrix[::-1, 2 - Orientation.from_grid(grid).axis_order[0]])
    return ANATOMICAL_PLANES[normal.argmax()] if normal.max() > _MIN_NON_OBLIQUE_COSINE else None


def find_common_plane(grids: Sequence[Grid]) -> str | None:
    """Return the most frequent slice plane of `grids`, or None if that is oblique. Ties favor axial."""
    planes = ["axial" if is_isotropic(grid) and not _is_thin_stack(grid) else get_slice_plane(grid) for grid in grids]
    return max((*ANATOMICAL_PLANES, None), key=planes.count)


def get_nearest_direction(grid: Grid) -> tuple[float, ...]:
    """Return the signed permutation matrix that is nearest to `grid.direction`, in row-major order."""
    directions = grid.direction_matrix.T[::-1, ::-1]
    nearest = np.zeros((3, 3))
    for patient_axis, array_axis in enumerate(_match_patient_axes(directions)):
        nearest[array_axis, patient_axis] = np.sign(directions[array_axis, patient_axis])
    return tuple(nearest[::-1, ::-1].T.ravel().tolist())


def _match_patient_axes(directions: NDArray[np.float64]) -> tuple[int, ...]:
    """Return the array axis that is most nearly parallel to each patient axis."""
    cosines = np.abs(directions).round(4)

    def get_unsigned_direction(axis: int) -> list[float]:
        vector = directions[axis].round(4)
        return max(vector.tolist(), (-vector).tolist())

    # At 45 degrees two permutations tie. Sorting by direction breaks the tie identically for every storage order.
    candidates = permutations(sorted(range(3), key=get_unsigned_direction))
    return max(candidates, key=lambda axes: cosines[list(axes), range(3)].prod())


def _select_slice_axis(grid: Grid, *, axial_axis: int) -> int:
    """Return the array axis normal to the acquisition plane, or `axial_axis` if the grid does not reveal that plane."""
    if is_isotropic(grid):
        return int(np.argmin(grid.shape)) if _is_thin_stack(grid) else axial_axis
    return int(np.argmin(grid.shape) if min(grid.shape) == 1 else np.argmax(grid.spacing[::-1]))


def _is_thin_stack(grid: Grid) -> bool:
    return bool(grid.has_geometry and min(grid.size) * _THIN_STACK_RATIO < np.median(grid.size))
