"""The axis order, flips and spacing of the labeled scans: the only evidence on a scan whose header may be lost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dcclnet_core.errors import AmbiguousInputError
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation, find_common_plane, get_nearest_direction
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.dataset_options import list_option_choices
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.utils.codec import stored_keys, stored_options

_SPACING_TOLERANCE = 0.05
_TYPICAL_FIELD_OF_VIEW_RATIO = 1.3
_IMPLAUSIBLE_FIELD_OF_VIEW_RATIO = 1.8


@stored_options(type_name="StorageConvention")
@stored_keys("direction", "spacing", "size", "has_orientation", "has_spacing", "has_mixed_directions", "plane")
@dataclass(frozen=True)
class StorageConvention:
    """Describes the geometry with which the labeled scans are stored. It is part of the model file.

    Attributes:
        direction: The most frequent axis order and flips, as a flattened signed permutation matrix. It is None in a
            model of format 3 or earlier.
        spacing: The median spacing in mm of the scans with that direction, in storage order (x, y, z).
        size: Their median size in voxels, in the same order.
        has_orientation: Whether any labeled scan's header has a reliable orientation.
        has_spacing: Whether any labeled scan's header has a reliable spacing.
        has_mixed_directions: Whether the labeled scans differ in axis order or flips.
        plane: The most frequent slice plane, in which every isotropic scan is sliced. If None, each scan's geometry
            determines its plane.
    """

    direction: tuple[float, ...] | None = None
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    size: tuple[int, ...] = ()
    has_orientation: bool = False
    has_spacing: bool = False
    has_mixed_directions: bool = False
    plane: str | None = None

    @classmethod
    def from_grids(cls, grids: Sequence[Grid]) -> "StorageConvention":
        """Derive the convention from those of the labeled scans' `grids` whose headers are the most reliable."""
        grids_with_orientation = [grid for grid in grids if grid.has_orientation]
        grids_with_placement = [grid for grid in grids_with_orientation if not grid.has_default_placement]
        grids_with_spacing = [grid for grid in grids if grid.has_spacing]
        reference_grids = grids_with_placement or grids_with_orientation or grids_with_spacing or grids
        direction = Counter(get_nearest_direction(grid) for grid in reference_grids).most_common(1)[0][0]
        matching_grids = [grid for grid in reference_grids if get_nearest_direction(grid) == direction]
        median_spacing = np.median([grid.spacing for grid in matching_grids], axis=0)
        median_size = np.median([grid.size for grid in matching_grids], axis=0)
        return cls(
            direction=direction,
            spacing=tuple(median_spacing.tolist()),
            size=tuple(median_size.astype(int).tolist()),
            has_orientation=bool(grids_with_orientation),
            has_spacing=bool(grids_with_spacing),
            has_mixed_directions=len(matching_grids) < len(reference_grids),
            plane=find_common_plane(reference_grids),
        )

    def resolve_grid(self, grid: Grid) -> Grid:
        """Return the grid from which a scan on `grid` is preprocessed. Its results are still written on `grid`."""
        return self._replace_unreliable_geometry(grid) if grid.scan_header == "labelled" else grid

    def is_direction_missing(self, grid: Grid) -> bool:
        """Return whether `grid` needs the labeled scans' direction, and the model's format does not record it."""
        return self.direction is None and self.has_orientation and not grid.has_orientation

    def require_unambiguous(self, grid: Grid, source: ScanSource, *, uses_spacing: bool = True) -> None:
        """Check that `scan_header` is set, or that its value would not affect the result.

        Args:
            grid: The scan's grid.
            source: The scan, for the error message.
            uses_spacing: Whether the scan's spacing determines how it is resampled.

        Raises:
            AmbiguousInputError: The stated header and this convention imply different flips or spacings.
        """
        if grid.scan_header:
            return
        assumed_grid = self._replace_unreliable_geometry(grid)
        may_be_flipped = (
            get_nearest_direction(assumed_grid) != get_nearest_direction(grid)
            or self.is_direction_missing(grid)
            or (self.has_mixed_directions and self.has_orientation and not grid.has_orientation)
        )
        may_be_resliced = Orientation.from_grid(assumed_grid, self.plane) != Orientation.from_grid(grid, self.plane)
        may_be_rescaled = (uses_spacing or may_be_resliced) and not np.allclose(
            assumed_grid.spacing, grid.spacing, rtol=_SPACING_TOLERANCE
        )
        if may_be_flipped or (may_be_rescaled and not self._is_spacing_confirmed(grid, assumed_grid)):
            message = self._describe_ambiguity(grid, source, may_be_flipped=may_be_flipped)
            raise AmbiguousInputError("scan-header", message, list_option_choices("scan_header"))

    def _describe_ambiguity(self, grid: Grid, source: ScanSource, *, may_be_flipped: bool) -> Message:
        if grid.has_default_placement:
            cause = Message(
                "The header of {scan} contains only a default position and orientation, and may have been lost.",
                scan=source.description,
            )
        else:
            cause = Message(
                "The labeled scans have no usable header, so it is unknown how {scan} relates to them.",
                scan=source.description,
            )
        risk = "swap left and right" if may_be_flipped else "give it the wrong voxel size"
        sentences = [cause, f"A guess could {risk}.", ErrorHint.SPECIFY_SCAN_HEADER]
        if self.is_direction_missing(grid):
            sentences.append("This model is too old to record the labeled scans' flips, so no option restores those.")
        return join_messages(" ", sentences)

    def _replace_unreliable_geometry(self, grid: Grid) -> Grid:
        """Substitute this convention's direction or spacing where that of `grid` or of the labeled scans is unknown."""
        if self.direction and (grid.has_default_placement or not self.has_orientation):
            grid = replace(grid, direction=self.direction, spacing=grid.spacing if grid.has_spacing else self.spacing)
        elif not grid.has_spacing:
            grid = replace(grid, spacing=self.spacing)
        if self.direction and not self.has_spacing:
            grid = replace(grid, spacing=self.spacing)
        return grid

    def _is_spacing_confirmed(self, grid: Grid, assumed_grid: Grid) -> bool:
        """Return whether the stated spacing gives the labeled scans' field of view, and the assumed spacing does not.

        No axis may match better with the assumed spacing.
        """
        if not (self.size and grid.has_geometry):
            return False
        reference_field_of_view = np.multiply(self.size, self.spacing)
        # Each ratio is the larger extent divided by the smaller, so it is at least 1.
        stated_ratios, assumed_ratios = (
            np.exp(np.abs(np.log(np.multiply(grid.size, spacing) / reference_field_of_view)))
            for spacing in (grid.spacing, assumed_grid.spacing)
        )
        max_ratios = np.minimum(_TYPICAL_FIELD_OF_VIEW_RATIO, assumed_ratios * (1 + _SPACING_TOLERANCE))
        return bool((stated_ratios <= max_ratios).all() and assumed_ratios.max() >= _IMPLAUSIBLE_FIELD_OF_VIEW_RATIO)
