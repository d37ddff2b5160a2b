"""Restore the true voxel size of a working copy that Slicer wrote, from the source header embedded in it.

`dcclnet_core.storage.external.source_header` embeds that header.
"""

import base64
import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import nibabel
import numpy as np

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.itk_headers import create_itk_reader, get_reader_grid
from dcclnet_core.io.formats.metaimage_header import MetaImageHeader
from dcclnet_core.io.formats.nifti_geometry import read_nifti_grid
from dcclnet_core.io.formats.nrrd_geometry import correct_nrrd_grid
from dcclnet_core.io.formats.nrrd_header import NrrdHeader
from dcclnet_core.io.read_errors import ReaderWarnings, translate_read_errors
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.storage.external.source_header import SOURCE_HEADER_KEY

_FILE_NAMES = {filenames.NIFTI: "header.nii", filenames.NRRD: "header.nrrd", filenames.METAIMAGE: "header.mha"}


def restore_source_geometry(grid: Grid, header: NrrdHeader) -> tuple[Grid, ReaderWarnings]:
    """Correct the grid of a copied scan, or of a label in that scan's coordinates.

    Args:
        grid: The grid that was read from the copy.
        header: The header of the copy.

    Returns:
        The corrected grid, and the warnings of the source header, which name the copy. `grid` is unchanged if no
        readable source header is embedded, or if the volume was resized, rescaled or rotated in Slicer.
    """
    if SOURCE_HEADER_KEY not in header.key_values:
        return grid, ()
    source = json.loads(header.key_values[SOURCE_HEADER_KEY])
    source_grid, warnings = _decode_grid(source["header"])
    if not (source_grid and _has_loaded_geometry(source_grid.get_display_grid(), source["size"], source["steps"])):
        return grid, ()
    if source_grid.itk_grid:
        grid = replace(grid.transform(source_grid.itk_grid, source_grid), itk_grid=grid)
    return grid, tuple((code, _replace_path(message, header.path)) for code, message in warnings)


def _replace_path(message: Message, path: Path) -> Message:
    return Message(message.template, **message.parameters | {"path": path})


def _has_loaded_geometry(loaded_grid: Grid, size: list[int], axis_vectors: list[list[float]]) -> bool:
    """Return whether the volume was at most translated or flipped since loading, and not, for example, rescaled."""
    relative_vectors = np.linalg.solve(loaded_grid.direction_matrix * loaded_grid.spacing, axis_vectors)
    return tuple(size) == loaded_grid.size and np.allclose(np.abs(relative_vectors), np.eye(3), atol=1e-3)


@lru_cache(maxsize=256)
def _decode_grid(encoded_header: str) -> tuple[Grid | None, ReaderWarnings]:
    """Return the grid of a source header, or None if it is invalid, and its warnings, which name a temporary file."""
    file_format, content = encoded_header.split(":")
    with TemporaryDirectory() as directory:
        path = Path(directory, _FILE_NAMES[file_format])
        path.write_bytes(base64.b64decode(content))
        try:
            with translate_read_errors(path):
                grid, warnings = _read_grid(path)
        except InputError:  # Slicer loads some files that the engine rejects. Slicer's geometry then applies.
            return None, ()
    return grid, warnings


def _read_grid(path: Path) -> tuple[Grid, ReaderWarnings]:
    if filenames.get_file_format(path) == filenames.NIFTI:
        return read_nifti_grid(path, cast(nibabel.Nifti1Image, nibabel.load(path)))
    if filenames.get_file_format(path) == filenames.NRRD:
        return correct_nrrd_grid(get_reader_grid(create_itk_reader(path)), NrrdHeader.from_file(path))
    return MetaImageHeader.from_file(path).correct_grid(get_reader_grid(create_itk_reader(path)))
