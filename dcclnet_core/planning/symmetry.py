"""Symmetry measurements that determine whether flips and rotations are safe augmentations."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

_MIN_CORRELATION_GAIN = 0.1
_MIN_ROTATED_FRACTION = 0.1
_MIN_ROTATED_COUNT = 2
_TOLERATED_OUTLIER_COUNT = 5  # an unlabeled scan of other anatomy appears rotated about half of the time


def is_mask_on_midline(mask: NDArray[np.bool_]) -> bool:
    """Return whether at least half of `mask` overlaps its left-right flip. One organ of a pair never does."""
    return bool(np.count_nonzero(mask & mask[..., ::-1]) >= 0.5 * np.count_nonzero(mask))


def compute_mirror_correlation(image: NDArray, mask: NDArray[np.bool_]) -> tuple[float, ...]:
    """Search a structure's largest slice for a mirrored counterpart of it, by template matching.

    Args:
        image: The [Z, H, W] scan.
        mask: The [Z, H, W] mask of the structure. It must not be empty.

    Returns:
        The highest normalized cross-correlation outside the structure, for a vertical and for a horizontal flip.
    """
    slice_index = np.count_nonzero(mask, axis=(1, 2)).argmax()
    components, _ = ndimage.label(mask[slice_index])
    box = ndimage.find_objects(components)[np.bincount(components[mask[slice_index]])[1:].argmax()]
    width = max(axis_range.stop - axis_range.start for axis_range in box)
    margin = max(3, width // 4)
    box = tuple(slice(max(axis_range.start - margin, 0), axis_range.stop + margin) for axis_range in box)
    plane = image[slice_index].astype(np.float64)
    plane = ndimage.gaussian_filter(plane.clip(*np.percentile(plane, (0.5, 99.5))), max(0.5, width / 24))
    plane -= plane.mean()
    template = plane[box] - plane[box].mean()
    energy = np.square(template).sum() + 1e-9
    box_kernel = np.ones_like(template)
    local_energy = (
        _compute_correlation(plane**2, box_kernel) - _compute_correlation(plane, box_kernel) ** 2 / box_kernel.size
    )
    normalizer = np.sqrt(np.maximum(local_energy, 0.1 * energy) * energy)
    is_distant = ndimage.distance_transform_edt(~mask[slice_index]) >= width / 4 + 1

    def find_max_correlation(axis: int) -> float:
        cross_range = box[1 - axis]
        is_aligned = (
            np.abs(np.arange(plane.shape[1 - axis]) - (cross_range.start + cross_range.stop) // 2) <= width // 2
        )
        correlation = _compute_correlation(plane, np.flip(template, axis)) / normalizer * is_distant
        return float(np.compress(is_aligned, correlation, 1 - axis).max(initial=0))

    return find_max_correlation(0), find_max_correlation(1)


def has_rotated_scans(labeled_thumbnails: Sequence[NDArray], unlabeled_thumbnails: Sequence[NDArray]) -> bool:
    """Detect scans that match the mean labeled thumbnail clearly better after a rotation by a multiple of 90 degrees.

    Args:
        labeled_thumbnails: Square thumbnails of the labeled scans. There must be at least one.
        unlabeled_thumbnails: The thumbnails of the unlabeled scans.

    Returns:
        Whether at least two scans, and at least a tenth of the labeled scans or of all scans, are rotated.
    """
    mean_thumbnail = np.mean(labeled_thumbnails, axis=0)
    mean_thumbnail /= np.linalg.norm(mean_thumbnail) + 1e-9

    def is_rotated(thumbnail: NDArray) -> bool:
        correlations = [
            max(
                (np.rot90(variant, rotation_count) * mean_thumbnail).sum()
                for variant in (thumbnail, thumbnail[:, ::-1])
            )
            for rotation_count in range(4)
        ]
        return bool(max(correlations[1:]) > correlations[0] + _MIN_CORRELATION_GAIN)

    labeled_count = sum(map(is_rotated, labeled_thumbnails))
    unlabeled_count = max(sum(map(is_rotated, unlabeled_thumbnails)) - _TOLERATED_OUTLIER_COUNT, 0)
    counts = (
        (labeled_count, len(labeled_thumbnails)),
        (labeled_count + unlabeled_count, len(labeled_thumbnails) + len(unlabeled_thumbnails)),
    )
    return any(
        rotated_count >= max(_MIN_ROTATED_COUNT, _MIN_ROTATED_FRACTION * scan_count)
        for rotated_count, scan_count in counts
    )


def _compute_correlation(plane: NDArray, template: NDArray) -> NDArray:
    """Compute `scipy.signal.correlate` in mode `same`, without the second that importing that module takes."""
    shape = [fft.next_fast_len(int(size)) for size in np.add(plane.shape, template.shape) - 1]
    full_correlation = fft.irfft2(fft.rfft2(plane, shape) * fft.rfft2(template[::-1, ::-1], shape), shape)
    top, left = ((size - 1) // 2 for size in template.shape)
    return full_correlation[top : top + plane.shape[0], left : left + plane.shape[1]]
