"""Read a directory with one binary mask per structure, as TotalSegmentator writes it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import Grid, GridMismatchError, resample_labels_to_grid
from dcclnet_core.io.image_reader import MAX_VOXEL_COUNT, read_header, read_volume
from dcclnet_core.schemas.filenames import SUPPORTED_FORMATS_TEXT, get_structure_name, normalize_name
from dcclnet_core.schemas.label_classes import ALL_SLICES, MAX_CLASS_COUNT, Segment
from dcclnet_core.storage.file_index import list_mask_paths

_INDEX_TOLERANCE = 0.01


def list_mask_segments(directory: Path) -> dict[Segment, Path]:
    """Create a segment for each mask in a directory.

    Args:
        directory: A directory with one binary mask per structure.

    Returns:
        The path of each segment's mask. Segments are named after their files and numbered from 1 in name order. They
        are accepted on all slices, so an empty mask means that the structure is absent.

    Raises:
        InputError: There are no masks or too many, or two masks have the same structure name.
    """
    paths = list_mask_paths(directory)
    if not 0 < len(paths) <= MAX_CLASS_COUNT:
        raise InputError(
            "invalid-mask-count",
            "{directory} contains {mask_count} masks. A directory that is a label needs 1 to {max_count} {formats} "
            "files, one for each structure.",
            directory=directory,
            mask_count=len(paths),
            max_count=MAX_CLASS_COUNT,
            formats=SUPPORTED_FORMATS_TEXT,
        )
    paths_by_name: dict[str, Path] = {}
    for path in paths:
        first_path = paths_by_name.setdefault(normalize_name(get_structure_name(path)), path)
        if first_path != path:
            raise InputError(
                "duplicate-mask",
                "{first_path} and {path} are masks of the same structure. Keep one.",
                first_path=first_path,
                path=path,
            )
    return {
        Segment(value, get_structure_name(path), accepted_tag=ALL_SLICES): path
        for value, (_, path) in enumerate(sorted(paths_by_name.items()), 1)
    }


def find_common_grid(paths: Sequence[Path]) -> Grid:
    """Find a grid that contains all masks.

    Args:
        paths: The mask files.

    Returns:
        The finest grid of the masks, extended to cover all of them if they are cropped differently.

    Raises:
        InputError: A header cannot be read, or the extended grid exceeds `MAX_VOXEL_COUNT`.
    """
    grids = [read_header(path, "label").grid for path in paths]
    finest_grid = min(grids, key=lambda grid: grid.voxel_volume_ml)
    # Masks of one size with different headers are not crops, and `read_masks` rejects them.
    if len({grid.size for grid in grids}) == 1 or not all(grid.has_geometry for grid in grids):
        return finest_grid
    corners = [
        np.array(list(product(*((-0.5, length - 0.5) for length in grid.size))))
        @ (grid.direction_matrix * grid.spacing).T
        + grid.origin
        for grid in grids
    ]
    index_to_physical = finest_grid.direction_matrix * finest_grid.spacing
    indices = np.linalg.solve(index_to_physical, (np.concatenate(corners) - finest_grid.origin).T) + 0.5
    start_index = np.floor(indices.min(axis=1) + _INDEX_TOLERANCE)
    size = tuple(int(length) for length in np.ceil(indices.max(axis=1) - _INDEX_TOLERANCE) - start_index)
    if math.prod(size) > MAX_VOXEL_COUNT:
        raise InputError(
            "mask-extent-too-large",
            "The masks in {directory} lie far apart. Save each on the grid of its scan.",
            directory=paths[0].parent,
        )
    origin = index_to_physical @ start_index + finest_grid.origin
    return replace(finest_grid, size=size, origin=tuple(origin.tolist()), itk_grid=None)


def read_mask(path: Path) -> tuple[NDArray[np.bool_], Grid]:
    """Read a binary mask.

    Args:
        path: A file with at most one nonzero value, which must be an integer.

    Returns:
        The mask as [Z, Y, X], and its grid.

    Raises:
        InputError: The file cannot be read, is not binary, or has several layers.
    """
    volume = read_volume(path, "label")
    voxels = volume.voxels.reshape(*volume.grid.shape, -1)
    mask = voxels[..., 0] != 0
    values = voxels[..., 0][mask]
    is_binary = not values.size or (values.min() == values.max() and float(values[0]).is_integer())
    if voxels.shape[-1] > 1 or not is_binary:
        raise InputError(
            "mask-not-binary",
            "{path} is in a directory of one mask per structure, but is not a binary mask. Move it out of that "
            "directory or, if it is the complete label, name it like its scan.",
            path=path,
        )
    return mask, volume.grid


def read_masks(paths: Iterable[Path], grid: Grid) -> Iterator[NDArray[np.bool_]]:
    """Read binary masks lazily, so that only one is in memory at a time.

    Args:
        paths: The mask files.
        grid: The grid to resample them to.

    Yields:
        Each mask as [Z, Y, X].

    Raises:
        InputError: A file is not a readable binary mask, or is not aligned with `grid`.
    """
    for path in paths:
        mask, stored_grid = read_mask(path)
        try:
            yield resample_labels_to_grid(mask.view(np.uint8), stored_grid, grid)[0].view(bool)
        except GridMismatchError as error:
            raise InputError(
                "mask-grid-mismatch",
                "{path} is not aligned with the other masks in its directory: {cause}. Save each on its scan's grid.",
                path=path,
                cause=error,
            ) from error


def flatten_masks(masks: Iterable[NDArray[np.bool_]], shape: tuple[int, ...]) -> tuple[NDArray[np.uint8], bool]:
    """Combine binary masks into one label map. Where masks overlap, the smaller takes precedence.

    Args:
        masks: At most `MAX_CLASS_COUNT` masks.
        shape: The shape of every mask.

    Returns:
        The label map, in which the masks are numbered from 1, and whether any masks overlap.
    """
    voxels = np.zeros(shape, np.uint8)
    voxel_counts = np.full(MAX_CLASS_COUNT + 1, np.inf)
    has_overlaps = False
    for value, mask in enumerate(masks, 1):
        masked_values = voxels[mask]
        voxel_counts[value] = masked_values.size
        has_overlaps |= bool(masked_values.any())
        is_replaceable = voxel_counts >= masked_values.size  # indexed by value; the background's count is infinite
        masked_values[is_replaceable[masked_values]] = value
        voxels[mask] = masked_values
    return voxels, has_overlaps


def read_masks_as_layers(directory: Path) -> tuple[NDArray[np.uint8], Grid, list[Segment]]:
    """Pack a directory of masks into layers, as a Slicer segmentation stores overlapping segments.

    Args:
        directory: A directory with one binary mask per structure.

    Returns:
        The label values as [Z, Y, X, layer], their grid, and the segments with their layer indices.

    Raises:
        InputError: A mask is invalid, or the layers exceed `MAX_VOXEL_COUNT`.
    """
    paths = list_mask_segments(directory)
    grid = find_common_grid(list(paths.values()))
    layers: list[NDArray[np.uint8]] = []
    segments = []
    for segment, mask in zip(paths, read_masks(paths.values(), grid), strict=True):
        layer_index = next((index for index, layer in enumerate(layers) if not layer[mask].any()), len(layers))
        if layer_index == len(layers):
            if (len(layers) + 1) * mask.size > MAX_VOXEL_COUNT:
                raise InputError(
                    "too-many-mask-layers",
                    "Too many masks in {directory} overlap to be copied into one file. Remove masks.",
                    directory=directory,
                )
            layers.append(np.zeros(grid.shape, np.uint8))
        layers[layer_index][mask] = segment.value
        segments.append(replace(segment, layer_index=layer_index))
    return np.stack(layers, axis=-1), grid, segments
