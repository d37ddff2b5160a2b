"""Convert NRRD's named spaces and length units, which ITK ignores or, depending on its version, converts wrongly."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.formats.length_units import apply_true_affine, convert_to_millimeters
from dcclnet_core.io.formats.nrrd_header import NrrdHeader
from dcclnet_core.io.read_errors import ReaderWarnings
from dcclnet_core.storage.external.source_header import TRUE_AFFINE_KEY

# The sign by which each coordinate is converted to LPS.
_SPACE_SIGNS = {
    **dict.fromkeys(("lps", "lpst", "leftposteriorsuperior", "leftposteriorsuperiortime"), (1, 1, 1)),
    **dict.fromkeys(("las", "last", "leftanteriorsuperior", "leftanteriorsuperiortime"), (1, -1, 1)),
    **dict.fromkeys(("ras", "rast", "rightanteriorsuperior", "rightanteriorsuperiortime"), (-1, -1, 1)),
}
_SPACE_LINE_PATTERN = re.compile(rb"^space( dimension)?: .*$", re.MULTILINE)
_VECTOR_LINE_PATTERN = re.compile(rb"^space (directions|origin): .*$", re.MULTILINE)


def correct_nrrd_grid(grid: Grid, header: NrrdHeader) -> tuple[Grid, ReaderWarnings]:
    """Convert the grid of a NRRD file to LPS millimeters.

    Args:
        grid: The grid that ITK read from the file.
        header: The parsed header of the same file.

    Returns:
        The corrected grid, and a warning if a length unit is unknown.

    Raises:
        UnreadableFileError: The converted voxel size is zero or not finite.
    """
    grid = replace(_correct_signs(grid, header), has_stored_direction=_stores_orientation(header))
    if TRUE_AFFINE_KEY in header.key_values:
        display_affine, true_affine = np.array(json.loads(header.key_values[TRUE_AFFINE_KEY]), float)
        if np.allclose(display_affine, grid.affine):  # Another program may have changed the geometry but not the key.
            return apply_true_affine(grid, true_affine), ()
    return convert_to_millimeters(grid, _get_spatial_units(header), header.path)


def create_true_affine_metadata(grid: Grid) -> dict[str, str]:
    """Return the metadata from which `correct_nrrd_grid` restores `grid` in a file written on its display grid.

    The result is empty if the two grids are the same.
    """
    if not grid.itk_grid:
        return {}
    return {TRUE_AFFINE_KEY: json.dumps([grid.itk_grid.affine.tolist(), grid.affine.tolist()])}


def copy_nrrd_space(path: Path, scan_header: NrrdHeader, *, units_only: bool) -> None:
    """Rewrite a NRRD header in the space and units of a scan, so that every program interprets both files alike.

    Args:
        path: A NRRD file in LPS with an attached header, which is modified in place.
        scan_header: The header of the scan.
        units_only: Whether to copy only the units, and leave the file in LPS.
    """
    header = NrrdHeader.from_file(path)
    dimension = len(header.parse_vectors("spaceorigin")[0])
    directions = scan_header.parse_vectors("spacedirections")
    units = _get_spatial_units(scan_header)
    space_line = None
    signs: tuple[int, ...] = (1, 1, 1)
    if not units_only and dimension >= 3:
        if dimension == 3 and not _stores_orientation(scan_header):
            space_line = "space dimension: 3"
        elif directions and len(directions[0]) == dimension and _get_lps_signs(scan_header) not in (None, signs):
            space_line = f"space: {scan_header.fields['space']}"
            signs = _get_lps_signs(scan_header) or signs
    if any(units):
        unit_names = scan_header.parse_strings("spaceunits") or units
        padded_names = (unit_names + [""] * dimension)[:dimension]
        quoted_names = " ".join(f'"{unit}"' for unit in padded_names)
        _edit_header(path, space_line, signs, f"\nspace units: {quoted_names}")
    elif space_line:
        _edit_header(path, space_line, signs, "")


def remove_orientation(path: Path) -> None:
    """Remove the anatomical space, which ITK writes in every 3D NRRD file, from the file at `path`."""
    _edit_header(path, "space dimension: 3", (1, 1, 1), "")


def _edit_header(path: Path, space_line: str | None, signs: tuple[int, ...], suffix: str) -> None:
    """Multiply all vectors by `signs`, replace the space line by `space_line` if set, and append `suffix` to it."""

    def convert_vector(match: re.Match[bytes]) -> bytes:
        numbers = (float(number) * sign for number, sign in zip(match[1].split(b","), (*signs, 1), strict=False))
        return f"({','.join(map(repr, numbers))})".encode()

    header, separator, voxels = path.read_bytes().partition(b"\n\n")
    header = _VECTOR_LINE_PATTERN.sub(lambda line: re.sub(rb"\((.*?)\)", convert_vector, line[0]), header)
    header = _SPACE_LINE_PATTERN.sub(
        lambda line: (space_line.encode() if space_line else line[0]) + suffix.encode(), header
    )
    path.write_bytes(header + separator + voxels)


def _get_lps_signs(header: NrrdHeader) -> tuple[int, ...] | None:
    return _SPACE_SIGNS.get(re.sub("[ -]", "", header.fields.get("space", "")).lower())


def _stores_orientation(header: NrrdHeader) -> bool:
    # ITK names the space of 3D images only. It writes 2D and 4D images in LPS too.
    is_anatomical = _get_lps_signs(header) is not None or header.fields.get("spacedimension") in ("2", "4")
    return is_anatomical and bool(header.parse_vectors("spacedirections"))


def _correct_signs(grid: Grid, header: NrrdHeader) -> Grid:
    """Combine ITK's magnitudes with the header's signs, which gives the same result in every ITK version."""
    signs = _get_lps_signs(header)
    directions = header.parse_vectors("spacedirections")
    if not signs:
        return grid
    if len(directions) >= 3:
        header_directions = (np.array(directions)[:3, :3] * signs).T
        grid = replace(grid, direction=tuple(np.copysign(grid.direction_matrix, header_directions).ravel().tolist()))
    for origin in header.parse_vectors("spaceorigin"):
        grid = replace(grid, origin=tuple(np.copysign(grid.origin, np.multiply(origin[:3], signs)).tolist()))
    return grid


def _get_spatial_units(header: NrrdHeader) -> list[str]:
    """Return the unit of each coordinate. Without a space, the coordinates are the spatial axes."""
    if units := header.parse_strings("spaceunits"):
        return units[:3]
    if header.parse_vectors("spacedirections") or "spacings" not in header.fields:
        return []
    kinds = header.kinds or ["domain"] * len(header.sizes)
    axis_units = zip(header.parse_strings("units"), kinds, strict=False)
    return [unit for unit, kind in axis_units if kind in ("domain", "space", "???", "none")][:3]
