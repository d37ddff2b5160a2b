"""Convert a grid to millimeters from the units that a NRRD or MetaImage header states, which ITK ignores."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.read_errors import ReaderWarnings, UnreadableFileError
from dcclnet_core.messages import Message

_MILLIMETERS_PER_UNIT = {
    r"\??|mm|millimet(er|re)s?": 1.0,  # MetaImage writes an unspecified unit as a question mark.
    r"([uμ]|\\u00b5)m|microns?|micromet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
    r"å|angstroms?": 1e-7,
    r"cm|centimet(er|re)s?": 10.0,
    r"dm|decimet(er|re)s?": 100.0,
    r"m|met(er|re)s?": 1000.0,
    r"in|inch(es)?": 25.4,
}


def convert_to_millimeters(grid: Grid, units: Sequence[str], path: Path) -> tuple[Grid, ReaderWarnings]:
    """Scale a grid from the header's length units to millimeters.

    Args:
        grid: The grid that ITK read.
        units: The unit of each physical coordinate, from x. Coordinates without an entry are in millimeters.
        path: The file, for the warning.

    Returns:
        The scaled grid and no warnings or, if a unit is unknown, `grid` itself and a warning.

    Raises:
        UnreadableFileError: The scaled voxel size is zero or not finite.
    """
    factors = [_parse_unit(unit) for unit in units]
    if None in factors:
        message = Message(
            "{path} specifies its voxel size in the unknown unit '{unit}', which is read as millimeters. "
            "Check the voxel size before using volumes or distances.",
            path=path,
            unit=units[factors.index(None)],
        )
        return grid, (("unknown-units", message),)
    if all(factor == 1 for factor in factors):
        return grid, ()
    coordinate_factors = np.array([*factors, 1, 1, 1][:3])
    return apply_true_affine(grid, coordinate_factors[:, None] * grid.affine), ()


def apply_true_affine(grid: Grid, affine: NDArray[np.float64]) -> Grid:
    """Replace the geometry that ITK read by the true geometry.

    Args:
        grid: The grid that ITK read.
        affine: The true 3x4 matrix from voxel indices to LPS millimeters.

    Returns:
        A grid with `affine`, whose `itk_grid` is `grid`.

    Raises:
        UnreadableFileError: `affine` is not finite, or has a voxel size of zero.
    """
    if not (np.isfinite(affine).all() and np.linalg.norm(affine[:, :3], axis=0).all()):
        raise UnreadableFileError("degenerate-grid", "its voxel size is zero or not a number. Export it again.")
    return replace(grid.replace_affine(affine), itk_grid=grid)


def _parse_unit(unit: str) -> float | None:
    """Return the length of `unit` in millimeters, or None if it is unknown."""
    name = unit.strip().casefold()  # This also maps the micro sign to the Greek letter mu.
    return next((factor for pattern, factor in _MILLIMETERS_PER_UNIT.items() if re.fullmatch(pattern, name)), None)
