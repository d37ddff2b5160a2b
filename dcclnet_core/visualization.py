"""Rendering of label overlays on slices."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass, get_class_colors

_DISPLAY_PERCENTILES = (0.5, 99.5)
_PANEL_SIZE_PIXELS = 280
_PANEL_GAP_PIXELS = 4
_PANEL_OPACITY = 0.35
_MIN_BOUNDING_BOX_PIXELS = 24
_CROP_MARGIN_FACTOR = 1.6


def create_label_overlay(
    brightness: NDArray, labels: NDArray[np.uint8], classes: Sequence[LabelClass], opacity: float = 0.6
) -> Image.Image:
    """Blend the class colors over a grayscale slice.

    Args:
        brightness: Gray levels of shape [rows, columns]. They are clipped to [0, 1].
        labels: Class indices of the same shape, where 0 is the background.
        classes: The foreground classes.
        opacity: The weight of the class color, from 0 to 1.

    Returns:
        An RGB image.
    """
    gray = brightness.clip(0, 1)[..., None]
    colors = np.array([(0, 0, 0), *get_class_colors(classes)])
    rgb = np.where(labels[..., None], (1 - opacity) * gray + opacity * colors[labels], gray)
    return Image.fromarray((255 * rgb).astype(np.uint8))


def normalize_brightness(pixels: NDArray) -> NDArray:
    """Map the 0.5th and 99.5th percentiles of `pixels` to 0 and 1, without clipping."""
    black_level, white_level = np.percentile(pixels, _DISPLAY_PERCENTILES)
    return (pixels - black_level) / ((white_level - black_level) or 1)


def transform_for_display(image: Image.Image, grid: Grid, max_size: int, *, is_resized: bool = False) -> Image.Image:
    """Resize a slice to its physical aspect ratio and, if it is coronal or sagittal, put the superior side on top.

    Args:
        image: A slice or a crop of one, in the layout of `Orientation.from_grid(grid)`.
        grid: The scan's grid.
        max_size: The length in pixels of the output's longer side.
        is_resized: Whether `image` is an entire slice that was resampled, and so no longer has the spacing of `grid`.

    Returns:
        The transformed image.
    """
    orientation = Orientation.from_grid(grid)
    _, row_axis, column_axis = orientation.axis_order
    _, row_spacing, column_spacing = orientation.get_spacing(grid)
    original_size = (grid.shape[column_axis], grid.shape[row_axis]) if is_resized else image.size
    extents_mm = np.multiply(original_size, (column_spacing, row_spacing))
    width, height = np.ceil(max_size * extents_mm / extents_mm.max()).astype(int).tolist()
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    # Array axes are in (z, y, x) order, and the columns of the direction matrix are in (x, y, z) order.
    is_row_axis_longitudinal = np.abs(grid.direction_matrix[:, 2 - row_axis]).argmax() == 2
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if is_row_axis_longitudinal else image


def create_comparison_image(
    voxels: NDArray,
    grid: Grid,
    reference: NDArray[np.uint8],
    prediction: NDArray[np.uint8],
    classes: Sequence[LabelClass],
) -> Image.Image:
    """Render a reference and a prediction side by side, on the slice where the most annotated pixels differ.

    Args:
        voxels: The scan's intensities on `grid`.
        grid: The scan's grid.
        reference: Class indices on `grid`, with `IGNORE_INDEX` for unannotated voxels.
        prediction: Class indices on `grid`.
        classes: The foreground classes.

    Returns:
        An RGB image with the reference on the left. Both panels are cropped around the foreground.
    """
    orientation = Orientation.from_grid(grid)
    slices = orientation.apply(voxels)
    reference = orientation.apply(reference)
    prediction = orientation.apply(prediction)
    slice_index = np.count_nonzero((reference != prediction) & (reference != IGNORE_INDEX), axis=(1, 2)).argmax()
    reference_slice = np.where(reference[slice_index] == IGNORE_INDEX, 0, reference[slice_index])
    label_slices = (reference_slice, prediction[slice_index])
    crop = _compute_square_crop(np.any(label_slices, axis=0), orientation.get_spacing(grid)[1:])
    brightness = normalize_brightness(slices[slice_index][crop])
    overlays = [create_label_overlay(brightness, labels[crop], classes, _PANEL_OPACITY) for labels in label_slices]
    left_panel, right_panel = (transform_for_display(overlay, grid, _PANEL_SIZE_PIXELS) for overlay in overlays)
    comparison = Image.new("RGB", (2 * left_panel.width + _PANEL_GAP_PIXELS, left_panel.height), "white")
    comparison.paste(left_panel, (0, 0))
    comparison.paste(right_panel, (left_panel.width + _PANEL_GAP_PIXELS, 0))
    return comparison


def _compute_square_crop(mask: NDArray[np.bool_], spacing: Sequence[float]) -> tuple[slice, ...]:
    """Return a crop around `mask` that is square in mm where the slice allows. An empty mask selects the slice."""
    coordinates = np.argwhere(mask)
    if not len(coordinates):
        return slice(None), slice(None)
    center = (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
    bounding_box_mm = np.ptp(coordinates, axis=0).clip(_MIN_BOUNDING_BOX_PIXELS) * spacing
    crop_shape = np.ceil(_CROP_MARGIN_FACTOR * bounding_box_mm.max() / spacing).clip(1, mask.shape)
    starts = (center - crop_shape / 2).clip(0, mask.shape - crop_shape)
    return tuple(slice(int(start), int(start + size)) for start, size in zip(starts, crop_shape, strict=True))
