"""Compare the voxels of two scans, to decide whether one is a copy of the other."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.similarity.thumbnails import get_anatomical_orientation
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import Volume

_SAMPLE_SHAPE = (4, 64, 64)  # slices, rows, columns
_SAMPLED_SLICE_RANGE = (0.2, 0.8)  # as fractions of the slice count
_MIN_TEXTURED_COUNT = 200
_MIN_TEXTURE_AGREEMENT = 0.6
_MIN_EDGE_COUNT = 16
_MIN_EDGE_CONTRAST = 1.5  # in units of the median absolute difference between adjacent voxels
_MAX_REVERSED_FRACTION = 0.1


def is_resampled_copy(first: Volume, second: Volume) -> bool:
    """Return whether resampling `first` onto `second`, or the reverse, reproduces the target's fine texture."""
    return any(agreement > _MIN_TEXTURE_AGREEMENT for agreement in _measure_agreements(first, second))


def has_different_structures(first: Volume, second: Volume) -> bool:
    """Return whether `first` and `second` agree voxelwise, except at edges that only one of them has.

    Clipping and rescaling never reverse the order of two adjacent voxels, and a shifted crop reverses it everywhere.
    """
    if first.voxels.shape[1:] != second.voxels.shape[1:]:
        return False
    edge_count = 0
    reversed_count = 0
    compared_count = 0
    for planes in zip(first.voxels, second.voxels, strict=False):
        values = np.array(planes, np.float32)
        gradients = np.diff(values)  # [2, rows, columns - 1]
        # A copy may be masked, so the border of a fill value or of a constant region does not count.
        is_fill_value = (values == 0) | (values == values.min(axis=(1, 2), keepdims=True))
        is_excluded = ((gradients == 0) | is_fill_value[..., 1:] | is_fill_value[..., :-1]).any(axis=0)
        gradients = gradients[:, ~(is_excluded | np.roll(is_excluded, 1, axis=1) | np.roll(is_excluded, -1, axis=1))]
        if gradients.size:
            gradients /= np.median(np.abs(gradients), axis=1, keepdims=True)
            contrasts = np.abs(gradients[0] - gradients[1])[gradients[0] * gradients[1] < 0]
            edge_count += int(np.count_nonzero(contrasts > _MIN_EDGE_CONTRAST))
            reversed_count += len(contrasts)
            compared_count += gradients.shape[1]
    return edge_count >= _MIN_EDGE_COUNT and reversed_count < _MAX_REVERSED_FRACTION * compared_count


def _measure_agreements(first: Volume, second: Volume) -> Iterator[float]:
    """Yield the absolute correlation of the residuals' signs, for each direction, alignment and interpolation."""
    from scipy import ndimage  # slow to import, and most datasets have no pair to compare

    for source, target in ((first, second), (second, first)):
        indices = _select_sample_indices(target)
        residuals = _compute_residual_signs(get_anatomical_orientation(target.grid).apply(target.voxels)[*indices])
        # Noise makes the sign alternate. A smooth background, which two phantoms may share, does not.
        is_textured = (residuals * np.roll(residuals, 1, 1) < 0) & (residuals * np.roll(residuals, 1, 2) < 0)
        if np.count_nonzero(is_textured) < _MIN_TEXTURED_COUNT:
            continue
        voxels = get_anatomical_orientation(source.grid).apply(source.voxels)
        for coordinates in _map_indices(indices, target, source):
            for spline_order in (1, 0):
                resampled = ndimage.map_coordinates(voxels, coordinates, np.float32, spline_order, mode="nearest")
                products = (residuals * _compute_residual_signs(resampled))[is_textured]
                textured_count = np.count_nonzero(products)
                if textured_count >= _MIN_TEXTURED_COUNT:
                    yield abs(float(products.sum())) / textured_count


def _select_sample_indices(scan: Volume) -> NDArray[np.intp]:
    """Return the [3, slices, rows, columns] anatomical indices of the centers of a few slices of `scan`."""
    anatomical_orientation = get_anatomical_orientation(scan.grid)
    slice_orientation = Orientation.from_grid(scan.grid)
    slice_count, *plane_shape = slice_orientation.get_shape(scan.grid)
    ranges = [np.unique((np.linspace(*_SAMPLED_SLICE_RANGE, _SAMPLE_SHAPE[0]) * slice_count).astype(np.intp))]
    for length, max_length in zip(plane_shape, _SAMPLE_SHAPE[1:], strict=True):
        start = max(length - max_length, 0) // 2
        ranges.append(np.arange(start, min(start + max_length, length)))
    return np.array(np.meshgrid(*ranges, indexing="ij"))[
        [slice_orientation.axis_order.index(axis) for axis in anatomical_orientation.axis_order]
    ]


def _map_indices(indices: NDArray[np.intp], target: Volume, source: Volume) -> Iterator[NDArray[np.float64]]:
    """Yield `indices` of `target` as coordinates of `source`, by each convention that resampling libraries use."""
    grids = source.grid, target.grid
    source_affine, target_affine = (get_anatomical_orientation(grid).compute_affine(grid) for grid in grids)
    source_shape, target_shape = (np.array(get_anatomical_orientation(grid).get_shape(grid)) for grid in grids)
    points = np.moveaxis(indices, 0, -1)
    positions = points @ target_affine[:, :3].T + target_affine[:, 3]
    for coordinates in (
        (positions - source_affine[:, 3]) @ np.linalg.inv(source_affine[:, :3]).T,  # the physical positions coincide
        (points + 0.5) * source_shape / target_shape - 0.5,  # the outer faces coincide
        points * (source_shape - 1) / np.maximum(target_shape - 1, 1),  # the corner voxels' centers coincide
        points * source_shape / target_shape,  # the first voxels' centers coincide
    ):
        yield np.moveaxis(coordinates, -1, 0)


def _compute_residual_signs(slices: NDArray) -> NDArray[np.float32]:
    """Return the sign of the second difference along both in-plane axes, or 0 where the image is locally constant."""
    values = slices.astype(np.float32)
    residuals = np.diff(np.diff(values, 2, axis=1), 2, axis=2)
    centers = values[:, 1:-1, 1:-1]
    neighbors = values[:, :-2, 1:-1], values[:, 2:, 1:-1], values[:, 1:-1, :-2], values[:, 1:-1, 2:]
    is_locally_constant = np.sum(np.equal(neighbors, centers), axis=0) >= 2
    return np.where(is_locally_constant, np.float32(0), np.sign(residuals))
