"""Recover the integer values of a label map that is stored with a scale factor or a NaN background."""

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.io.read_errors import UnreadableFileError

INTEGER_TOLERANCE = 1e-3
"""The maximum distance from an integer at which a floating-point value is accepted as a label value."""
MAX_TYPICAL_VALUE_COUNT = 16
"""A volume with more distinct values may be a scan or a probability map and not a label map."""


def scale_label(unscaled: NDArray, slope: float, intercept: float) -> NDArray:
    """Apply NIfTI's scaling to a label map, and remove the quantization error if it encodes integers.

    Args:
        unscaled: The integers that the file stores.
        slope: The header's `scl_slope`.
        intercept: The header's `scl_inter`.

    Returns:
        The label values as int64, or the scaled floating-point values if there are many and they are not integers.

    Raises:
        UnreadableFileError: The scaling turns a small number of distinct values into fractions.
    """
    unscaled_values = np.unique(unscaled)
    values = unscaled_values * slope + intercept
    rounded_values = np.rint(values)
    # With a slope of 1 or more, a stored value could represent either of two integers.
    tolerance = INTEGER_TOLERANCE + (abs(slope) / 2 if abs(slope) < 1 else 0)
    is_collapsed = len(values) > 1 and np.ptp(rounded_values) == 0
    if np.abs(values - rounded_values).max() <= tolerance and not is_collapsed:
        return rounded_values.astype(np.int64)[np.searchsorted(unscaled_values, unscaled)]
    if len(values) <= MAX_TYPICAL_VALUE_COUNT:
        raise UnreadableFileError(
            "label-scaled-to-fractions",
            "its scl_slope of {slope:g} and scl_inter of {intercept:g} turn its values into fractions ({values}). "
            "Save the label as unscaled integers.",
            slope=slope,
            intercept=intercept,
            values=", ".join(f"{value:.4g}" for value in values),
        )
    return unscaled * slope + intercept


def replace_nan_background(voxels: NDArray) -> NDArray:
    """Replace NaN by the background value, 0.

    Args:
        voxels: A label map of any numeric type.

    Returns:
        A copy without NaN, or `voxels` itself if it contains none.

    Raises:
        UnreadableFileError: `voxels` contains an infinite value.
    """
    if voxels.dtype.kind != "f":
        return voxels
    is_finite = np.isfinite(voxels)
    if is_finite.all():
        return voxels
    if np.isinf(voxels).any():
        raise UnreadableFileError(
            "label-infinite-values", "it contains infinite values, which are not label values. Replace them with 0."
        )
    return np.where(is_finite, voxels, 0)
