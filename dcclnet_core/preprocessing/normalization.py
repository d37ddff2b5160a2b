"""Intensity normalization: min-max, percentile, robust z-score and CT window."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.config.recipe import IntensityNormalization

IntensityNormalizer = Callable[[NDArray], NDArray[np.float32]]
"""Maps raw intensities to network inputs, elementwise."""

AIR_HU = -1000.0
_SAMPLE_COUNT = 2_000_000
_ROBUST_SAMPLE_COUNT = 100_000
_RANGE_PERCENTILES = (0.5, 99.5)
# These limits preserve the contrast of a bright lesion, and bound the effect of an outlier voxel.
_LINEAR_OUTPUT_RANGE = (-1.0, 4.0)
_MAX_TAIL_MAGNITUDE = 8.0


def subsample_slices(slices: NDArray, max_sample_count: int = _SAMPLE_COUNT) -> NDArray[np.float32]:
    """Subsample the rows and columns of every slice with one stride.

    Args:
        slices: The intensities, of shape [slices, rows, columns].
        max_sample_count: The target voxel count. The stride is rounded down, so the result can have more voxels.

    Returns:
        A copy of the subsampled slices.
    """
    stride = max(int((slices.size / max_sample_count) ** 0.5), 1)
    return slices[:, ::stride, ::stride].astype(np.float32)


def create_normalizer(
    slices: NDArray, normalization: IntensityNormalization, ct_window: Sequence[float] | None
) -> IntensityNormalizer:
    """Create the intensity normalizer of one scan.

    Args:
        slices: The scan's intensities, of shape [slices, rows, columns].
        normalization: `minmax` and `percentile` map the full range or the 0.5th to 99.5th percentile to [0, 1].
            `robust` computes a z-score within those percentiles, and compresses the tails.
        ct_window: The center and width in HU, which override `normalization`. None if the scan is not CT.

    Returns:
        A function that normalizes any part of the scan.
    """
    if ct_window:
        return create_ct_normalizer(ct_window)
    if normalization == "minmax":
        return _create_linear_normalizer(float(slices.min()), float(slices.max()))
    sample = subsample_slices(slices, _ROBUST_SAMPLE_COUNT if normalization == "robust" else _SAMPLE_COUNT)
    lower_bound, upper_bound = np.percentile(sample, _RANGE_PERCENTILES).tolist()
    if not lower_bound < upper_bound:
        lower_bound, upper_bound = float(slices.min()), float(slices.max())
    if normalization == "robust":
        return _create_robust_normalizer(sample, lower_bound, upper_bound)
    return _create_linear_normalizer(lower_bound, upper_bound)


def create_ct_normalizer(ct_window: Sequence[float]) -> IntensityNormalizer:
    """Create a normalizer that is independent of the scan, and has its highest contrast at the window's center.

    Args:
        ct_window: The center and width of the labeled structures' intensities, in HU.

    Returns:
        A function that raises padding values to `AIR_HU`, and applies arcsinh((value - center) / width).
    """
    center, width = ct_window

    def normalize_ct(voxels: NDArray) -> NDArray[np.float32]:
        values = np.maximum(voxels.astype(np.float32), AIR_HU)
        return np.arcsinh((values - center) / width).clip(max=_MAX_TAIL_MAGNITUDE)

    return normalize_ct


def _create_linear_normalizer(lower_bound: float, upper_bound: float) -> IntensityNormalizer:
    def normalize_linear(voxels: NDArray) -> NDArray[np.float32]:
        values = (voxels.astype(np.float64) - lower_bound) / (upper_bound - lower_bound)
        return values.clip(*_LINEAR_OUTPUT_RANGE).astype(np.float32)

    return normalize_linear


def _create_robust_normalizer(
    sample: NDArray[np.float32], lower_bound: float, upper_bound: float
) -> IntensityNormalizer:
    clipped_sample = sample.clip(lower_bound, upper_bound)
    mean = float(clipped_sample.mean())
    standard_deviation = float(clipped_sample.std()) or upper_bound - lower_bound

    def normalize_robust(voxels: NDArray) -> NDArray[np.float32]:
        values = voxels.astype(np.float32)
        clipped_values = values.clip(lower_bound, upper_bound)
        # The tails are compressed rather than clipped, so that a lesion above `upper_bound` keeps its contrast.
        tails = np.arcsinh((values - clipped_values) / standard_deviation)
        return (clipped_values - mean) / standard_deviation + tails.clip(-_MAX_TAIL_MAGNITUDE, _MAX_TAIL_MAGNITUDE)

    return normalize_robust
