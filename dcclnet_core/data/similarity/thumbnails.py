"""Find the pairs of scans of which one may be a resampled copy of the other, without reading either again."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import Volume

_THUMBNAIL_LENGTH = 8
_BATCH_SIZE = 128
_MIN_CORRELATION = 0.99
_MIN_SAME_BOX_CORRELATION = 0.8  # for scans with the same physical bounding box and different spacings
_BOX_TOLERANCE_VOXELS = 1.5  # of the coarser grid; resampling rounds the size, and may keep the origin
_MAX_PAIRS_PER_SCAN = 2  # keeps the number of confirmations linear


def get_anatomical_orientation(grid: Grid) -> Orientation:
    """Return the orientation of `grid` with axes nearest to the patient's z, y and x, regardless of its spacing."""
    isotropic_grid = Grid((2, 2, 2), direction=grid.direction)
    return Orientation.from_grid(isotropic_grid)


def compute_thumbnail(scan: Volume) -> NDArray[np.float32]:
    """Return Gaussian-weighted means on a fixed lattice over `scan`, as a vector of mean 0 and length 1."""
    slice_weights, row_weights, column_weights = map(_compute_gaussian_weights, scan.voxels.shape)
    planes = np.stack([row_weights @ plane.astype(np.float32) @ column_weights.T for plane in scan.voxels])
    means = get_anatomical_orientation(scan.grid).apply(np.tensordot(slice_weights, planes, 1)).ravel()
    centered = means.astype(np.float64) - means.mean()
    return (centered / (np.linalg.norm(centered) or 1)).astype(np.float32)


def find_similar_pairs(scans: Mapping[int, tuple[Grid, NDArray[np.float32]]]) -> list[tuple[int, int]]:
    """Find candidate pairs of resampled copies.

    Args:
        scans: The grid and thumbnail of each scan, by an arbitrary key.

    Returns:
        The sorted pairs of keys whose thumbnails correlate, and whose shapes differ or whose intensities are inverted.
    """
    if len(scans) < 2:
        return []
    keys = list(scans)
    grids, thumbnails = zip(*scans.values(), strict=True)
    matrix = np.stack(thumbnails)
    shapes = np.array([get_anatomical_orientation(grid).get_shape(grid) for grid in grids])
    spacings = np.array([get_anatomical_orientation(grid).get_spacing(grid) for grid in grids])
    centers = np.array([grid.affine @ (*(np.subtract(grid.size, 1) / 2), 1) for grid in grids])
    extents = shapes * spacings
    pairs = set()
    batches = (matrix[start : start + _BATCH_SIZE] @ matrix.T for start in range(0, len(matrix), _BATCH_SIZE))
    for index, correlations in enumerate(chain.from_iterable(batches)):
        candidates = np.flatnonzero(np.abs(correlations) > _MIN_SAME_BOX_CORRELATION)
        candidates = candidates[(shapes[candidates] != shapes[index]).any(axis=1) | (correlations[candidates] < 0)]
        tolerances = _BOX_TOLERANCE_VOXELS * np.maximum(spacings[candidates], spacings[index])
        is_same_box = (
            ~np.isclose(spacings[candidates], spacings[index], rtol=1e-3).all(axis=1)
            & (np.abs(extents[candidates] - extents[index]) < tolerances).all(axis=1)
            & (np.linalg.norm(centers[candidates] - centers[index], axis=1) < np.linalg.norm(tolerances, axis=1))
        )
        candidates = candidates[is_same_box | (np.abs(correlations[candidates]) > _MIN_CORRELATION)]
        nearest = candidates[np.abs(correlations[candidates]).argsort()[-_MAX_PAIRS_PER_SCAN:]]
        pairs |= {(keys[min(index, candidate)], keys[max(index, candidate)]) for candidate in nearest.tolist()}
    return sorted(pairs)


def _compute_gaussian_weights(length: int) -> NDArray[np.float32]:
    """Return the [`_THUMBNAIL_LENGTH`, `length`] matrix that reduces one axis."""
    positions = (np.arange(length) + 0.5) * _THUMBNAIL_LENGTH / length - 0.5
    weights = np.exp(-2 * np.square(positions - np.arange(_THUMBNAIL_LENGTH)[:, None]))
    weights[weights < 1e-6 * weights.max(axis=1, keepdims=True)] = 0  # subnormal numbers slow the product
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
