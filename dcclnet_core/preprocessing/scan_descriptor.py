"""A compact descriptor of a scan: modality, slice plane, field of view and thumbnail."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dcclnet_core.geometry.orientation import ANATOMICAL_PLANES, Orientation, get_slice_plane, is_isotropic
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.preprocessing.modality_detection import ModalityEvidence, find_modality_evidence
from dcclnet_core.preprocessing.normalization import subsample_slices

_THUMBNAIL_SIZE = 24
_THUMBNAIL_SAMPLE_COUNT = 60_000
_THUMBNAIL_CLIP_PERCENTILES = (1, 95)
_NORM_EPSILON = 1e-9


@dataclass(frozen=True)
class ScanDescriptor:
    """Describes the global appearance of a scan, for comparison with other scans.

    Attributes:
        modality: The evidence on whether the scan is CT.
        thumbnail: A square mean projection of the central slices, with zero mean and unit L2 norm.
        plane: The anatomical plane of the slices, or None if it is oblique or the header does not determine it.
        field_of_view_mm: The extent in (slice, row, column) order, or None if the header does not determine it.
        is_isotropic: Whether the scan can be sliced in any plane.
    """

    modality: ModalityEvidence
    thumbnail: NDArray[np.float32]
    plane: str | None
    field_of_view_mm: tuple[float, ...] | None
    is_isotropic: bool = False

    @classmethod
    def from_scan(cls, scan: Volume) -> "ScanDescriptor":
        """Compute the descriptor of the first modality of `scan`."""
        orientation = Orientation.from_grid(scan.grid)
        slices = orientation.apply(scan.voxels)
        field_of_view_mm = np.multiply(slices.shape, orientation.get_spacing(scan.grid))
        is_header_overridden = scan.grid.scan_header == "labelled" and scan.grid.has_default_placement
        has_usable_header = scan.grid.has_spacing and not is_header_overridden
        return cls(
            modality=find_modality_evidence(slices, scan.modality),
            thumbnail=_create_thumbnail(slices, field_of_view_mm),
            plane=get_slice_plane(scan.grid) if has_usable_header else None,
            field_of_view_mm=tuple(field_of_view_mm.tolist()) if has_usable_header else None,
            is_isotropic=is_isotropic(scan.grid),
        )

    def reslice(self, plane: str | None) -> "ScanDescriptor":
        """Describe an isotropic scan as it is sliced for a model of another plane.

        Args:
            plane: The model's slice plane, or None if it has none.

        Returns:
            A copy with `plane`, a permuted `field_of_view_mm` and the same thumbnail; or this descriptor, if the scan
            is anisotropic or either plane is None.
        """
        if not (self.is_isotropic and plane and self.plane and self.field_of_view_mm):
            return self
        extents_mm = list(self.field_of_view_mm[1:])
        extents_mm.insert(ANATOMICAL_PLANES.index(self.plane), self.field_of_view_mm[0])  # Now in (z, y, x) order.
        through_plane_extent_mm = extents_mm.pop(ANATOMICAL_PLANES.index(plane))
        return replace(self, plane=plane, field_of_view_mm=(through_plane_extent_mm, *extents_mm))


def _create_thumbnail(slices: NDArray, field_of_view_mm: NDArray[np.float64]) -> NDArray[np.float32]:
    """Average the central half of the slices, downsample with the physical aspect ratio, and pad to a square."""
    margin = len(slices) // 4
    central_slices = subsample_slices(slices[margin : len(slices) - margin], _THUMBNAIL_SAMPLE_COUNT)
    intensity_range = np.percentile(central_slices, _THUMBNAIL_CLIP_PERCENTILES)
    projection = central_slices.clip(*intensity_range).mean(axis=0, dtype=np.float32)
    in_plane_extents_mm = field_of_view_mm[1:]
    pixel_counts = np.ceil(_THUMBNAIL_SIZE * in_plane_extents_mm / in_plane_extents_mm.max())
    height, width = pixel_counts.clip(1, _THUMBNAIL_SIZE).astype(int).tolist()
    image = Image.fromarray(projection - projection.min()).resize((width, height), Image.Resampling.BOX)
    paddings = (_THUMBNAIL_SIZE - height, _THUMBNAIL_SIZE - width)
    thumbnail = np.pad(np.asarray(image), [(padding // 2, padding - padding // 2) for padding in paddings])
    thumbnail -= thumbnail.mean()
    return thumbnail / (np.linalg.norm(thumbnail) + _NORM_EPSILON)
