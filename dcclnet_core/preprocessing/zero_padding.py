"""Replacement of zero padding in CT. Because 0 HU is water, the network would otherwise treat it as tissue."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dcclnet_core.preprocessing.normalization import AIR_HU

_MIN_BORDER_PIXEL_COUNT = 10


def replace_zero_padding(pixels: NDArray) -> NDArray:
    """Set to `AIR_HU` each connected component of exact zeros that has at least 10 pixels on the slice's border.

    Tissue is not affected, because its noise prevents such components.

    Args:
        pixels: One CT slice in HU, of shape [rows, columns]. It is not modified.

    Returns:
        The slice with its padding replaced. It may be `pixels` itself if there is no padding.
    """
    if np.count_nonzero(_get_border_pixels(pixels) == 0) < _MIN_BORDER_PIXEL_COUNT:
        return pixels
    components, component_count = ndimage.label(pixels == 0)
    border_pixel_counts = np.bincount(_get_border_pixels(components), minlength=component_count + 1)
    is_padding = border_pixel_counts >= _MIN_BORDER_PIXEL_COUNT
    is_padding[0] = False  # Component 0 holds the nonzero pixels.
    return np.where(is_padding[components], np.float32(AIR_HU), pixels)


def _get_border_pixels(pixels: NDArray) -> NDArray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
