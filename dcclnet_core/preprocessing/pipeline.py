"""The preprocessing pipeline of both training and inference: reorientation, normalization and resampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dcclnet_core.config.recipe import MAX_IMAGE_SIZE, IntensityNormalization
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.preprocessing.normalization import (
    AIR_HU,
    IntensityNormalizer,
    create_ct_normalizer,
    create_normalizer,
)
from dcclnet_core.preprocessing.storage_convention import StorageConvention
from dcclnet_core.preprocessing.zero_padding import replace_zero_padding
from dcclnet_core.utils.codec import stored_keys, stored_options

SliceReader = Callable[[list[int]], NDArray[np.float32]]
"""Returns preprocessed slices of shape [N, modalities, H, W] for N slice indices in ascending order."""
_MAX_UNRESAMPLED_SLICE_RATIO = 1.15
_MIN_SLICE_STEP = 1 / 16  # bounds the work for a scan with an implausible slice spacing


class SliceSource(NamedTuple):
    """Gives an inferer access to the preprocessed slices of one scan."""

    read_slices: SliceReader
    slice_count: int
    resampled_shape: tuple[int, ...]
    """The rows and columns of the slices that `read_slices` returns."""
    slice_spacing_mm: float


@stored_options(type_name="Preprocessing", keys_omitted_at_default=("anisotropy",))
@stored_keys(
    "ct_window",
    "anisotropy",
    slice_size="size",
    normalization="intensity",
    target_spacing_mm="pixel",
    neighbor_count="neighbours",
    median_spacing_mm="usual_spacing",
    has_physical_spacing="physical",
    modality_count="sequences",
    has_stacked_modalities="stacked",
    storage_convention="storage",
    extra_ct_windows="further_ct_windows",
)
@dataclass(frozen=True)
class PreprocessingConfig:
    """Specifies how a scan is converted to network inputs. It is stored in the model file.

    Attributes:
        slice_size: The side in pixels of the square to which each slice is stretched. If None, slices are resampled to
            `target_spacing_mm`.
        normalization: The intensity normalization of each modality that has no CT window.
        target_spacing_mm: The in-plane pixel spacing after resampling.
        neighbor_count: The number of adjacent slices on each side that are additional input channels.
        ct_window: The center and width of the labeled structures' intensities in HU, or None if the first modality is
            not CT.
        median_spacing_mm: The median spacing of the labeled scans, in (slice, row, column) order.
        has_physical_spacing: Whether the labeled scans had a spacing. If not, every scan's spacing is ignored.
        modality_count: The number of modalities, such as MR sequences, in each scan.
        has_stacked_modalities: Whether the labeled scans stored their modalities along a fourth axis.
        storage_convention: The geometry of the labeled scans, which resolves a header that may have been lost.
        extra_ct_windows: The `ct_window` of each modality after the first. It is empty if none of them is CT.
        anisotropy: The slice spacing of a 3D network's input, divided by `target_spacing_mm`. None for a 2D network.
    """

    slice_size: int | None
    normalization: IntensityNormalization
    target_spacing_mm: float = 1.0
    neighbor_count: int = 0
    ct_window: tuple[float, ...] | None = None
    median_spacing_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    has_physical_spacing: bool = True
    modality_count: int = 1
    has_stacked_modalities: bool = False
    storage_convention: StorageConvention = field(default_factory=StorageConvention)
    extra_ct_windows: tuple[tuple[float, ...] | None, ...] = ()
    anisotropy: float | None = None

    @property
    def channel_count(self) -> int:
        """The number of input channels of the network."""
        return (2 * self.neighbor_count + 1) * self.modality_count

    @property
    def uses_spacing(self) -> bool:
        """Whether a scan's spacing determines the shape of its resampled slices."""
        return self.has_physical_spacing and self.slice_size is None

    @property
    def padding_value(self) -> float:
        """The normalized intensity outside a scan. For CT it is that of air, because 0 is the window's center."""
        return float(create_ct_normalizer(self.ct_window)(np.array(AIR_HU))) if self.ct_window else 0.0

    def get_orientation(self, grid: Grid) -> Orientation:
        """Return the axis permutation and flips that convert an array on `grid` to (slice, row, column) order."""
        return Orientation.from_grid(self.storage_convention.resolve_grid(grid), self.storage_convention.plane)

    def get_measurement_grid(self, grid: Grid) -> Grid | None:
        """Return the grid for volumes and distances of a scan on `grid`, or None if its spacing is unknown."""
        if grid.has_spacing:
            return grid
        # If spacing is used, a default header without `scan_header` passes `require_unambiguous` only when the labeled
        # scans confirm it.
        is_resolved = grid.scan_header == "labelled" or (self.uses_spacing and not grid.scan_header)
        if is_resolved and self.storage_convention.has_spacing:
            return self.storage_convention.resolve_grid(grid)
        return None

    def get_spacing(self, grid: Grid) -> tuple[float, ...]:
        """Return the spacing in mm that is assumed for a scan on `grid`, in (slice, row, column) order."""
        # Without `scan_header`, a default header gets here only if its spacing is irrelevant, or in a run of format 4.
        is_unresolved = not (grid.has_spacing or grid.scan_header)
        uses_median_spacing = is_unresolved and (self.slice_size or self.storage_convention.direction is None)
        if uses_median_spacing or not self.has_physical_spacing:
            return self.median_spacing_mm
        return self.get_orientation(grid).get_spacing(self.storage_convention.resolve_grid(grid))

    def compute_resampled_shape(self, grid: Grid) -> tuple[int, ...]:
        """Return the (rows, columns) of each slice of a scan on `grid` after resampling."""
        if self.slice_size:
            return self.slice_size, self.slice_size
        extent_mm = np.multiply(self.get_orientation(grid).get_shape(grid), self.get_spacing(grid))[1:]
        pixel_counts = np.rint(extent_mm / self.target_spacing_mm).clip(1, MAX_IMAGE_SIZE)
        return tuple(int(pixel_count) for pixel_count in pixel_counts)

    def compute_slice_step(self, slice_spacing_mm: float) -> float:
        """Return the slices of a scan with `slice_spacing_mm` per slice of a 3D network's input.

        A step near 1 is rounded to 1, because dropping or repeating an occasional slice costs more than it corrects.
        """
        assert self.anisotropy
        step = max(self.anisotropy * self.target_spacing_mm / slice_spacing_mm, _MIN_SLICE_STEP)
        return 1.0 if max(step, 1 / step) <= _MAX_UNRESAMPLED_SLICE_RATIO else step

    def get_neighbor_indices(self, slice_index: int, slice_count: int) -> list[int]:
        """Return the indices of the slices that form the channels of `slice_index`, clamped to [0, `slice_count`)."""
        return [
            min(max(slice_index + offset, 0), slice_count - 1)
            for offset in range(-self.neighbor_count, self.neighbor_count + 1)
        ]

    def read_with_neighbors(
        self, read_slices: SliceReader, slice_indices: Sequence[int], slice_count: int
    ) -> NDArray[np.float32]:
        """Read a batch of slices, with their neighbors as additional channels.

        Args:
            read_slices: The reader of the scan's preprocessed slices. It is called once.
            slice_indices: The indices of the N center slices, in ascending order.
            slice_count: The number of slices in the scan.

        Returns:
            Network inputs of shape [N, `channel_count`, H, W]. The channels are ordered by slice, then by modality.
        """
        if not self.neighbor_count:
            return read_slices(list(slice_indices))
        neighbor_indices = np.array([self.get_neighbor_indices(index, slice_count) for index in slice_indices])
        unique_indices = np.unique(neighbor_indices)
        slices = read_slices(unique_indices.tolist())[np.searchsorted(unique_indices, neighbor_indices)]
        return slices.reshape(len(slices), -1, *slices.shape[-2:])


class PreprocessedScan:
    """Provides the normalized, resampled slices of one scan. They are computed on demand, to avoid copying the scan.

    Args:
        scan: The scan, with all of its modalities.
        preprocessing: The model's preprocessing.

    Attributes:
        orientation: The conversion from the scan's storage order to (slice, row, column) order.
        spacing: The spacing in mm before resampling, in (slice, row, column) order.
        resampled_shape: The (rows, columns) of each slice after resampling.
    """

    def __init__(self, scan: Volume, preprocessing: PreprocessingConfig) -> None:
        self.orientation = preprocessing.get_orientation(scan.grid)
        self.spacing = preprocessing.get_spacing(scan.grid)
        self.resampled_shape = preprocessing.compute_resampled_shape(scan.grid)
        self._modalities = [self.orientation.apply(voxels) for voxels in (scan.voxels, *scan.extra_modalities)]
        self._uses_bilinear_interpolation = preprocessing.slice_size is None
        ct_windows = (preprocessing.ct_window, *preprocessing.extra_ct_windows)
        self._normalizers = [
            _create_slice_normalizer(voxels, preprocessing.normalization, ct_window)
            for voxels, ct_window in zip_longest(self._modalities, ct_windows)
        ]
        self._slice_cache: dict[int, list[NDArray[np.float32]]] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        """The (slices, rows, columns) of the scan before resampling."""
        return self._modalities[0].shape

    @property
    def slice_source(self) -> SliceSource:
        """The scan as an inferer reads it."""
        return SliceSource(self.get_slices, self.shape[0], self.resampled_shape, self.spacing[0])

    def get_slices(self, slice_indices: Sequence[int]) -> NDArray[np.float32]:
        """Return the preprocessed slices at the N `slice_indices`, with shape [N, modalities, *resampled_shape]."""
        # The previous call's slices are cached, because consecutive batches overlap by their neighbor slices.
        self._slice_cache = {
            index: self._slice_cache[index] if index in self._slice_cache else self._preprocess_slice(index)
            for index in slice_indices
        }
        return np.array([self._slice_cache[index] for index in slice_indices])

    def resample_labels(self, labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Resample a label map with the same interpolation as the scan.

        Args:
            labels: Class indices of shape `shape`. For bilinear interpolation, each class's mask is interpolated, and
                each pixel receives the class with the largest fraction.

        Returns:
            Class indices of shape [slices, *resampled_shape].
        """
        resampled_labels = resize_nearest(labels, self.resampled_shape)
        if not self._uses_bilinear_interpolation:
            return resampled_labels
        for slice_index in np.flatnonzero(labels.any(axis=(1, 2))):
            label_slice = labels[slice_index]
            class_indices = np.flatnonzero(np.bincount(label_slice.ravel()))
            fractions = [_resize_bilinear(label_slice == index, self.resampled_shape) for index in class_indices]
            resampled_labels[slice_index] = class_indices[np.argmax(fractions, axis=0)]
        return resampled_labels

    def _preprocess_slice(self, slice_index: int) -> list[NDArray[np.float32]]:
        channels = []
        for voxels, normalize in zip(self._modalities, self._normalizers, strict=True):
            if self._uses_bilinear_interpolation:
                channels.append(_resize_bilinear(normalize(voxels[slice_index]), self.resampled_shape))
            else:
                channels.append(normalize(resize_nearest(voxels[slice_index], self.resampled_shape)))
        return channels


def resize_nearest(slices: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Resize the last two axes by nearest-neighbor interpolation at pixel centers, which does not shift the image.

    Args:
        slices: An array of shape [..., rows, columns].
        shape: The output's (rows, columns).

    Returns:
        An array of shape [..., *shape], with the dtype of `slices`.
    """
    row_indices, column_indices = (
        (2 * np.arange(output_size) + 1) * input_size // (2 * output_size)
        for input_size, output_size in zip(slices.shape[-2:], shape, strict=True)
    )
    return slices[..., row_indices, :].take(column_indices, axis=-1)


def _resize_bilinear(pixels: NDArray, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Resize one slice by interpolation at pixel centers, with antialiasing when downsampling."""
    image = Image.fromarray(np.ascontiguousarray(pixels, np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _create_slice_normalizer(
    slices: NDArray, normalization: IntensityNormalization, ct_window: Sequence[float] | None
) -> IntensityNormalizer:
    """Create a normalizer for single slices which, for CT, first replaces zero padding with air."""
    normalize = create_normalizer(slices, normalization, ct_window)
    if not ct_window:
        return normalize
    return lambda pixels: normalize(replace_zero_padding(pixels))
