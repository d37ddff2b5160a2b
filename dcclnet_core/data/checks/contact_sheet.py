"""Render a contact sheet of label overlays, for visual detection of misaligned or incorrect labels."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dcclnet_core.data.case_summary import CaseSummary, read_case_labels
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.errors import InputError
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass, get_class_colors
from dcclnet_core.utils.atomic_io import require_nonexistent_path, write_atomically
from dcclnet_core.utils.parallel import map_in_parallel
from dcclnet_core.visualization import create_label_overlay, normalize_brightness, transform_for_display

_TILE_SIZE = 256  # this size and the following three are in pixels
_CAPTION_HEIGHT = 22
_TEXT_MARGIN = 4
_FONT_SIZE = 14
_MAX_CAPTION_LENGTH = 32
_COLUMN_COUNT = 6
_CASES_PER_PAGE = 60


def draw_contact_sheet(path: Path, report: DatasetReport) -> None:
    """Write PNG pages with one overlay for each case that has a usable label.

    Args:
        path: The file of the first page. Further pages add `-2`, `-3` and so on to its stem.
        report: The cases and their classes.

    Raises:
        InputError: No case has a usable label, or the file of a page already exists.
    """
    summaries = [summary for summary in report.cases if summary.label_digest]
    if not summaries:
        raise InputError(
            "no-usable-labels", "No scan has a usable label, so there is nothing to show in {path}.", path=path
        )
    start_indices = range(0, len(summaries), _CASES_PER_PAGE)
    page_paths = [path, *(path.with_stem(f"{path.stem}-{number}") for number in range(2, len(start_indices) + 1))]
    for page_path in page_paths:
        require_nonexistent_path(page_path)
    for page_path, start in zip(page_paths, start_indices, strict=True):
        with write_atomically(page_path) as temporary_path:
            page = _render_page(summaries[start : start + _CASES_PER_PAGE], report.classes)
            page.save(temporary_path, "PNG", compress_level=1)


def _render_page(summaries: Sequence[CaseSummary], classes: Sequence[LabelClass]) -> Image.Image:
    """Render a legend of the classes above a grid of captioned tiles."""
    legend_height = _CAPTION_HEIGHT * math.ceil(len(classes) / _COLUMN_COUNT)
    row_height = _TILE_SIZE + _CAPTION_HEIGHT
    row_count = math.ceil(len(summaries) / _COLUMN_COUNT)
    page = Image.new("RGB", (_COLUMN_COUNT * _TILE_SIZE, legend_height + row_count * row_height))
    canvas = ImageDraw.Draw(page)
    font = ImageFont.load_default(_FONT_SIZE)
    for index, (label_class, color) in enumerate(zip(classes, get_class_colors(classes), strict=True)):
        row, column = divmod(index, _COLUMN_COUNT)
        position = column * _TILE_SIZE + _TEXT_MARGIN, row * _CAPTION_HEIGHT + _TEXT_MARGIN - 1
        rgb = tuple(round(255 * component) for component in color)
        canvas.text(position, label_class.display_name[:_MAX_CAPTION_LENGTH], rgb, font)
    for index, tile in enumerate(map_in_parallel(lambda summary: _render_tile(summary, classes), summaries)):
        row, column = divmod(index, _COLUMN_COUNT)
        x, y = column * _TILE_SIZE, legend_height + row * row_height
        page.paste(tile, (x, y + _CAPTION_HEIGHT))
        caption = summaries[index].case.name[-_MAX_CAPTION_LENGTH:]
        canvas.text((x + _TEXT_MARGIN, y + _TEXT_MARGIN), caption, "white", font)
    return page


def _render_tile(summary: CaseSummary, classes: Sequence[LabelClass]) -> Image.Image:
    """Render the slice with the most classes. Ties are broken by the number of foreground pixels."""
    scan = read_scan_source(summary.case.source)
    labels = read_case_labels(summary.case, scan)
    assert labels
    orientation = Orientation.from_grid(scan.grid)
    class_indices = orientation.apply(labels.to_class_indices(classes))
    class_indices = np.where(class_indices == IGNORE_INDEX, 0, class_indices)

    def count_classes_and_pixels(slice_index: int) -> tuple[int, int]:
        plane = class_indices[slice_index]
        foreground = plane[plane > 0]
        return len(np.unique(foreground)), len(foreground)

    slice_index = max(range(len(class_indices)), key=count_classes_and_pixels)
    image = normalize_brightness(orientation.apply(scan.voxels)[slice_index])
    overlay = create_label_overlay(image, class_indices[slice_index], classes, opacity=0.4)
    return transform_for_display(overlay, scan.grid, _TILE_SIZE - 2)  # leaves a 2-pixel gap between tiles
