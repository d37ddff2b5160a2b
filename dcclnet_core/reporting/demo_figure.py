"""Render the demo's comparison figure: scans, reference labels and predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.visualization import create_label_overlay

# All lengths are in pixels.
_TILE_SIZE = 220
_TILE_MARGIN = 2
_CAPTION_HEIGHT = 28
_CAPTION_PADDING = 6
_FONT_SIZE = 15
_ROW_TITLES = ("Scan", "Truth", "Prediction")


def save_comparison_figure(path: Path, cases: Sequence[tuple[Path, Path, Path]], classes: Sequence[LabelClass]) -> None:
    """Save a figure that shows the middle slice of each case in one column.

    Args:
        path: The image file to write.
        cases: The paths of the scan, the reference and the prediction of each case.
        classes: The classes to overlay.
    """
    row_height = _TILE_SIZE + _CAPTION_HEIGHT
    figure = Image.new("RGB", (_TILE_SIZE * len(cases), row_height * len(_ROW_TITLES)))
    font = ImageFont.load_default(_FONT_SIZE)
    for column_index, (scan_path, reference_path, prediction_path) in enumerate(cases):
        voxels = read_scan(scan_path).voxels
        slice_index = len(voxels) // 2
        image = voxels[slice_index] / voxels.max()
        reference = read_labels(reference_path).to_class_indices(classes)[slice_index]
        predicted = read_labels(prediction_path).to_class_indices(classes)[slice_index]
        row_labels = (np.zeros_like(reference), reference, predicted)
        for row_index, (title, labels) in enumerate(zip(_ROW_TITLES, row_labels, strict=True)):
            x = column_index * _TILE_SIZE
            y = row_index * row_height
            tile = create_label_overlay(image, labels, classes)
            tile = tile.resize((_TILE_SIZE - 2 * _TILE_MARGIN, _TILE_SIZE), Image.Resampling.NEAREST)
            figure.paste(tile, (x + _TILE_MARGIN, y + _CAPTION_HEIGHT))
            caption_position = (x + _CAPTION_PADDING, y + _CAPTION_PADDING)
            ImageDraw.Draw(figure).text(caption_position, f"{title}: {scan_path.stem}", font=font)
    figure.save(path)
