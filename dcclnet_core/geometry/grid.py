"""Voxel grids in physical space, and resampling of labels and images from one grid to another."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from dcclnet_core.messages import Message
from dcclnet_core.schemas.dataset_options import ScanHeader
from dcclnet_core.utils.codec import stored_keys, stored_options

# Headers are rounded when saved, so grids whose corners agree to this fraction of a voxel are considered equal.
_TOLERANCE_VOXELS = 0.05
_MAX_OUTSIDE_FRACTION = 0.5
_MIN_OVERLAP_FRACTION = 0.5
_BACKGROUND_PERCENTILE = 0.5
_BACKGROUND_SAMPLE_COUNT = 100_000
# The directions that ITK and nibabel write for an array without geometry: the identity in LPS and in RAS.
_DEFAULT_DIRECTIONS = (1, 0, 0, 0, 1, 0, 0, 0, 1), (-1, 0, 0, 0, -1, 0, 0, 0, 1)


@stored_options(type_name="Grid")
@stored_keys(
    "size",
    "spacing",
    "origin",
    "direction",
    "scan_header",
    "itk_grid",
    spatial_dims="dimensions",
    has_geometry="physical",
    has_stored_direction="oriented",
)
@dataclass(frozen=True)
class Grid:
    """The size, spacing, origin and direction of a volume.

    As in ITK, axes are in x, y, z order and physical space is LPS in millimeters. Arrays are indexed [Z, Y, X].
    """

    size: tuple[int, ...]
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
    spatial_dims: int = 3
    """2 for a file that holds a single 2D image, which is handled as a volume of one slice."""
    has_geometry: bool = True
    """False when the file stores no geometry, as in HDF5."""
    has_stored_direction: bool = True
    """False when the file stores a spacing but no orientation, so that `direction` is only the reader's default."""
    scan_header: ScanHeader | None = None
    """The user's `scan_header` option for this file, or None if it is not set."""
    itk_grid: "Grid | None" = None
    """The grid that ITK, and therefore Slicer, reads from the file. None unless ITK misreads the voxel size."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array shape, in z, y, x order."""
        return self.size[::-1]

    @property
    def direction_matrix(self) -> NDArray[np.float64]:
        """The 3x3 matrix whose columns are the directions of the voxel axes."""
        return np.reshape(self.direction, (3, 3))

    @property
    def affine(self) -> NDArray[np.float64]:
        """The 3x4 matrix that maps the voxel index (x, y, z, 1) to physical space."""
        return np.column_stack([self.direction_matrix * self.spacing, self.origin])

    @property
    def voxel_volume_ml(self) -> float:
        """The volume of one voxel in milliliters, which accounts for any shear."""
        return abs(float(np.linalg.det(self.direction_matrix * self.spacing))) / 1000

    @property
    def has_default_geometry(self) -> bool:
        """Whether this is the header that a program writes for an array without geometry."""
        return self.spacing == (1, 1, 1) and not any(self.origin) and self.has_default_placement

    @property
    def has_default_placement(self) -> bool:
        """Whether the origin and direction are absent, or are the defaults that replace discarded values."""
        return not self.has_stored_direction or (not any(self.origin) and self.direction in _DEFAULT_DIRECTIONS)

    @property
    def has_spacing(self) -> bool:
        """Whether `spacing` is a physical voxel size and not a default."""
        return self.has_geometry and (self.scan_header == "stated" or not self.has_default_geometry)

    @property
    def has_orientation(self) -> bool:
        """Whether `direction` is an anatomical orientation and not a default."""
        return self.scan_header == "stated" or (self.has_spacing and self.has_stored_direction)

    def matches(self, other_grid: "Grid") -> bool:
        """Return whether each voxel index has the same physical position on this grid and on `other_grid`.

        If either grid has no geometry, only the sizes are compared.
        """
        if self.size != other_grid.size or not (self.has_geometry and other_grid.has_geometry):
            return self.size == other_grid.size
        offsets = self._compute_corner_indices(other_grid) - self._compute_corner_indices(self)
        return bool(np.abs(offsets).max() < _TOLERANCE_VOXELS)

    def has_same_extent(self, other_grid: "Grid") -> bool:
        """Return whether this grid and `other_grid` span the same physical region, in any axis order."""
        offsets = self._compute_corner_indices(other_grid)[:, None] - other_grid._compute_corner_indices(other_grid)
        corner_distances = np.abs(offsets).max(axis=2)
        return bool(corner_distances.min(axis=1).max() < _TOLERANCE_VOXELS)

    def get_display_grid(self) -> "Grid":
        """Return the grid on which a file must be written to overlay this grid's file in Slicer."""
        return self.itk_grid or self

    def transform(self, source: "Grid", target: "Grid") -> "Grid":
        """Return this grid under the affine map that takes each voxel of `source` to the same voxel of `target`."""
        matrix = (target.direction_matrix * target.spacing) @ np.linalg.inv(source.direction_matrix * source.spacing)
        origin = matrix @ np.subtract(self.origin, source.origin) + target.origin
        return self.replace_affine(np.column_stack([matrix @ (self.direction_matrix * self.spacing), origin]))

    def replace_affine(self, affine: NDArray[np.float64]) -> "Grid":
        """Return a copy with the geometry of the 3x4 matrix `affine`, and without an `itk_grid`."""
        spacing = np.linalg.norm(affine[:, :3], axis=0)
        return replace(
            self,
            spacing=tuple(spacing.tolist()),
            origin=tuple(affine[:, 3].tolist()),
            direction=tuple((affine[:, :3] / spacing).ravel().tolist()),
            itk_grid=None,
        )

    def to_scan_space(self, scan_grid: "Grid") -> "Grid":
        """Return this grid in the physical space of `scan_grid`.

        The result differs from this grid if ITK misreads a voxel size, and the label was annotated in ITK's space.
        """
        if not (self.itk_grid or scan_grid.itk_grid):
            return self
        volume_ratio = self.voxel_volume_ml / scan_grid.voxel_volume_ml
        if self._is_region_of(scan_grid) and np.isclose(volume_ratio, 1, rtol=1e-3):
            return self
        display_grid = self.get_display_grid()
        scan_display_grid = scan_grid.get_display_grid()
        if display_grid._is_region_of(scan_display_grid):
            return display_grid.transform(scan_display_grid, scan_grid)
        return self

    def _is_region_of(self, other_grid: "Grid") -> bool:
        """Return whether every corner of this grid is a corner of a voxel of `other_grid`."""
        corners = self._compute_corner_indices(other_grid) + 0.5
        return bool(np.abs(corners - np.clip(np.rint(corners), 0, other_grid.size)).max() < _TOLERANCE_VOXELS)

    def create_image(self, voxels: NDArray, *, spatial_dims: int = 3) -> sitk.Image:
        """Return `voxels` ([Z, Y, X]) as a SimpleITK image on this grid, with `spatial_dims` axes (2 or 3)."""
        image = sitk.GetImageFromArray(voxels.reshape(self.shape[-spatial_dims:]), isVector=False)
        image.SetSpacing(self.spacing[:spatial_dims])
        image.SetOrigin(self.origin[:spatial_dims])
        image.SetDirection(self.direction_matrix[:spatial_dims, :spatial_dims].ravel().tolist())
        return image

    def _compute_corner_indices(self, reference_grid: "Grid") -> NDArray[np.float64]:
        """Return the eight outer corners of this grid as continuous indices of `reference_grid`."""
        indices = np.array(list(product(*((-0.5, length - 0.5) for length in self.size))))
        points = indices @ (self.direction_matrix * self.spacing).T + self.origin
        index_to_physical = reference_grid.direction_matrix * reference_grid.spacing
        return np.linalg.solve(index_to_physical, (points - reference_grid.origin).T).T


class GridMismatchError(ValueError):
    """The correspondence between two grids cannot be determined. The message is a clause that states why."""


def resample_labels_to_grid(labels: NDArray[np.uint8], source: Grid, target: Grid) -> tuple[NDArray[np.uint8], float]:
    """Resample a label map in physical space, with nearest-neighbor interpolation.

    Args:
        labels: Label values on `source`, as [Z, Y, X].
        source: The grid of `labels`.
        target: The grid of the result.

    Returns:
        The labels on `target`, and the fraction of labeled voxels that lie outside `target`.

    Raises:
        GridMismatchError: A header is missing or suspect, or the labels lie mostly outside `target`.
    """
    source = source.to_scan_space(target)
    if source.matches(target):
        return labels, 0.0
    if not labels.any():
        return np.zeros(target.shape, np.uint8), 0.0
    if not (source.has_geometry and target.has_geometry):
        raise GridMismatchError(
            Message(
                "their sizes differ ({source_size} and {target_size}) and one has no geometry",
                source_size=source.size,
                target_size=target.size,
            )
        )
    if not source.has_same_extent(target):
        if source.size == target.size:
            raise GridMismatchError("they have the same size, but their headers differ in origin, spacing or direction")
        if source.has_default_geometry and not target.has_default_geometry:
            raise GridMismatchError("their sizes differ, and the label's header has lost its origin and spacing")
    is_inside_target = _resample_voxels(np.ones(target.shape, np.uint8), target, source)
    outside_fraction = 1 - np.count_nonzero(is_inside_target[labels > 0]) / np.count_nonzero(labels)
    resampled = _resample_voxels(labels, source, target)
    if outside_fraction > _MAX_OUTSIDE_FRACTION or not resampled.any():
        raise GridMismatchError(
            Message(
                "{outside_fraction:.0%} of the labeled voxels lie outside, or none remains after resampling",
                outside_fraction=outside_fraction,
            )
        )
    return resampled, float(outside_fraction)


def resample_channel_to_grid(voxels: NDArray, source: Grid, target: Grid) -> NDArray:
    """Resample an additional modality to the grid of the first, with linear interpolation.

    Args:
        voxels: Intensities on `source`, as [Z, Y, X].
        source: The grid of `voxels`.
        target: The grid of the result.

    Returns:
        `voxels` itself if the grids match. Otherwise a float32 array, in which voxels outside `source` have the
        background intensity of `voxels`.

    Raises:
        GridMismatchError: The grids differ and one has no geometry, or they overlap too little.
    """
    source = source.to_scan_space(target)
    if source.matches(target):
        return voxels
    if not (source.has_geometry and target.has_geometry) or source.has_default_geometry != target.has_default_geometry:
        raise GridMismatchError("their grids differ, and one has no geometry")
    if not (_covers_majority_of(source, target) or _covers_majority_of(target, source)):
        raise GridMismatchError("less than half of either lies within the other")
    samples = voxels.ravel()[:: voxels.size // _BACKGROUND_SAMPLE_COUNT + 1]
    background_value = float(np.percentile(samples, _BACKGROUND_PERCENTILE))
    return _resample_voxels(voxels.astype(np.float32), source, target, sitk.sitkLinear, background_value)


def _covers_majority_of(source: Grid, target: Grid) -> bool:
    return bool(_resample_voxels(np.ones(source.shape, np.uint8), source, target).mean() > _MIN_OVERLAP_FRACTION)


def _resample_voxels(
    voxels: NDArray, source: Grid, target: Grid, interpolator: int = sitk.sitkNearestNeighbor, fill_value: float = 0
) -> NDArray:
    resampled = sitk.Resample(
        source.create_image(voxels),
        size=target.size,
        interpolator=interpolator,
        defaultPixelValue=fill_value,
        outputOrigin=target.origin,
        outputSpacing=target.spacing,
        outputDirection=target.direction,
    )
    return sitk.GetArrayFromImage(resampled)
