"""Read label maps, Slicer segmentations and mask directories into one representation: segments on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import AmbiguousInputError, InputError
from dcclnet_core.geometry.bounding_box import find_bounding_box
from dcclnet_core.geometry.grid import Grid, GridMismatchError, resample_labels_to_grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.formats.nifti_label_table import read_label_table
from dcclnet_core.io.formats.seg_nrrd import parse_segment_fields
from dcclnet_core.io.image_reader import Volume, read_volume
from dcclnet_core.io.label_values import INTEGER_TOLERANCE, MAX_TYPICAL_VALUE_COUNT
from dcclnet_core.io.mask_reader import (
    find_common_grid,
    flatten_masks,
    list_mask_segments,
    read_masks,
    read_masks_as_layers,
)
from dcclnet_core.io.read_errors import ReaderWarnings
from dcclnet_core.io.sparse_annotation import (
    SparseAnnotation,
    detect_sparse_annotation,
    fill_unannotated_slices,
    find_orthogonal_annotated_planes,
    find_unaccepted_slices,
)
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.messages import Message
from dcclnet_core.schemas.dataset_options import LabelOptions, list_option_choices, parse_bare_value
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.label_classes import (
    ALL_SLICES,
    IGNORE_INDEX,
    MAX_CLASS_COUNT,
    LabelClass,
    Segment,
    get_accepted_slices,
    get_class_indices,
)

IGNORE_SEGMENT_NAME = "Not drawn (ignore label)"
"""The name of the segment that holds the voxels of an ignore label in a copy for Slicer."""
_DEFAULT_OPTIONS = LabelOptions()


@dataclass(frozen=True)
class LabelMap:
    """The segments of one label, flattened into a single volume on a grid."""

    path: Path
    segments: tuple[Segment, ...]
    voxels: NDArray[np.uint8]
    """As [Z, Y, X]: 0 for background, the 1-based index of a segment in `segments`, or `IGNORE_INDEX`."""
    grid: Grid
    has_overlaps: bool = False
    """True if segments overlapped. The shared voxels were assigned to the smaller segment."""
    outside_fraction: float = 0.0
    """The fraction of labeled voxels that `resample_to_grid` discarded because they lie outside the target grid."""
    uses_scan_header: bool = False
    """True if the label's grid was replaced by the scan's, as `label_header=scan` requests."""
    sparse_annotation: SparseAnnotation | None = None
    warnings: ReaderWarnings = ()

    @property
    def has_named_segments(self) -> bool:
        """Whether any segment has a name and not only a label value."""
        return any(segment.name for segment in self.segments)

    @property
    def has_ignored_voxels(self) -> bool:
        """Whether any voxel is `IGNORE_INDEX`."""
        return bool(self.voxels.max() == IGNORE_INDEX)

    @property
    def voxel_counts(self) -> list[int]:
        """The number of voxels in each segment."""
        return count_voxels_by_value(self.voxels, len(self.segments)).tolist()

    def resample_to_grid(
        self, grid: Grid, reference_path: Path, options: LabelOptions = _DEFAULT_OPTIONS
    ) -> "LabelMap":
        """Resample the label to the grid of a scan or of another label.

        Args:
            grid: The target grid.
            reference_path: The file that `grid` was read from, for error messages.
            options: With `label_header=scan`, a label of the same size takes `grid` if its own header disagrees.

        Returns:
            The label on `grid`.

        Raises:
            AmbiguousInputError: The sizes are equal but the headers disagree, and `label_header` is not set.
            InputError: The sizes differ and the label is not aligned with `grid`.
        """
        try:
            voxels, outside_fraction = resample_labels_to_grid(self.voxels, self.grid, grid)
        except GridMismatchError as error:
            mismatch = Message(
                "{path} is not aligned with {reference_path}: {cause}.",
                path=self.path,
                reference_path=reference_path,
                cause=error,
            )
            if self.grid.size != grid.size:
                raise InputError(
                    "label-grid-mismatch",
                    "{mismatch} Check that they belong together, and save the label with the scan's geometry.",
                    mismatch=mismatch,
                ) from error
            if options.label_header != "scan":
                raise AmbiguousInputError(
                    "label-header",
                    "{mismatch} {hint}",
                    list_option_choices("label_header"),
                    mismatch=mismatch,
                    hint=ErrorHint.USE_SCAN_HEADER,
                ) from error
            return replace(self, grid=grid, uses_scan_header=True)
        return replace(self, voxels=voxels, grid=grid, outside_fraction=outside_fraction)

    def mark_unannotated_slices(self, options: LabelOptions) -> "LabelMap":
        """Detect and mark the slices that were not annotated.

        Args:
            options: Its `empty_slices` is `not-drawn` to treat all detected gaps as unannotated, `background` to do so
                only for regular gaps, `complete` to do so for none, or None if the user has not chosen.

        Returns:
            The label with `sparse_annotation` set if slices were skipped along one axis, or with `IGNORE_INDEX`
            between the annotated planes if those are orthogonal.

        Raises:
            AmbiguousInputError: Empty slices may be either background or unannotated, and `empty_slices` is None.
        """
        if self.has_ignored_voxels:  # An ignore label already marks the unannotated voxels.
            return self
        empty_slices = options.empty_slices
        accepted_indices = get_accepted_slices(self.segments)
        if accepted_indices and empty_slices != "complete":
            unaccepted_slices = find_unaccepted_slices(self.voxels, Orientation.from_grid(self.grid), accepted_indices)
            return replace(self, sparse_annotation=unaccepted_slices)

        box = find_bounding_box(self.voxels)
        sparse_annotation = detect_sparse_annotation(self.voxels, box, self.grid.spacing[::-1])
        is_certain = sparse_annotation is not None and sparse_annotation.is_certain
        plane_mask = None
        if not is_certain and empty_slices in (None, "not-drawn"):
            plane_mask = find_orthogonal_annotated_planes(self.voxels, box)
        if plane_mask is not None and empty_slices:
            return replace(self, voxels=np.where(plane_mask | (self.voxels > 0), self.voxels, np.uint8(IGNORE_INDEX)))
        if plane_mask is not None or (sparse_annotation and not is_certain and not empty_slices):
            raise AmbiguousInputError(
                "empty-slices",
                "{path} has empty slices next to fully annotated slices, so they may have been skipped. {hint}",
                list_option_choices("empty_slices")[:2],  # `complete` differs from `background` only for regular gaps.
                path=self.path,
                hint=ErrorHint.SPECIFY_EMPTY_SLICES,
            )
        has_skipped_slices = empty_slices == "not-drawn" or (is_certain and empty_slices != "complete")
        return replace(self, sparse_annotation=sparse_annotation if has_skipped_slices else None)

    def fill_unannotated_voxels(self) -> "LabelMap":
        """Return a dense approximation: ignored voxels become background, and skipped slices are interpolated."""
        if self.has_ignored_voxels:
            return replace(self, voxels=np.where(self.voxels == IGNORE_INDEX, np.uint8(0), self.voxels))
        if not self.sparse_annotation:
            return self
        voxels = fill_unannotated_slices(self.voxels, self.sparse_annotation)
        return replace(self, voxels=voxels, sparse_annotation=None)

    def to_class_indices(self, classes: Sequence[LabelClass]) -> NDArray[np.uint8]:
        """Convert the segment indices to class indices.

        Args:
            classes: The classes of the dataset. A segment that matches none of them becomes background.

        Returns:
            The 1-based index in `classes` of each voxel, 0 for background, and `IGNORE_INDEX` where unannotated.
        """
        indices = _remap_values(self.voxels, [index or 0 for index in get_class_indices(self.segments, classes)])
        if self.sparse_annotation:
            indices[self.sparse_annotation.unannotated_mask & (indices == 0)] = IGNORE_INDEX
        return indices


def read_labels(path: Path, frame_number: int | None = None, options: LabelOptions = _DEFAULT_OPTIONS) -> LabelMap:
    """Read a label map, a Slicer segmentation, or a directory with one mask per structure.

    Args:
        path: The file or directory.
        frame_number: The 1-based frame of a 4D file, or None for a single volume.
        options: The segments to rename or ignore, and the names of label values.

    Returns:
        The label on its stored grid.

    Raises:
        InputError: The label cannot be read, has too many segments, or has values that are not labels.
    """
    if path.is_dir():
        return _apply_label_options(_read_mask_directory(path, options), options)
    volume = read_volume(path, "label", frame_number)
    if segments := _parse_segments(path, volume):
        included_segments = [segment for segment in segments if options.resolve_segment_name(segment.display_name)]
        labels = _convert_segmentation(path, volume, included_segments)
    else:
        labels = _apply_label_table(_convert_label_map(path, volume), options)
    return replace(_apply_label_options(labels, options), warnings=volume.warnings)


def read_stored_labels(
    path: Path, frame_number: int | None = None, options: LabelOptions = _DEFAULT_OPTIONS
) -> tuple[Volume, Sequence[Segment]]:
    """Read a label with its layers and stored values intact, for writing a copy.

    Args:
        path: The file or mask directory.
        frame_number: The 1-based frame of a 4D file, or None for a single volume.
        options: Only the names of unnamed values are applied, so the copy has the same meaning under these options.

    Returns:
        The stored voxels and the segments.

    Raises:
        InputError: The label cannot be read, or has values that are not labels.
    """
    if path.is_dir():
        voxels, grid, segments = read_masks_as_layers(path)
        return Volume(voxels, grid), segments
    volume = read_volume(path, "label", frame_number)
    stored_segments = (
        _parse_segments(path, volume) or _apply_label_table(_convert_label_map(path, volume), options).segments
    )
    return volume, [segment if segment.name else _apply_value_name(segment, options) for segment in stored_segments]


def _parse_segments(path: Path, volume: Volume) -> list[Segment]:
    try:
        return parse_segment_fields(volume.segment_fields)
    except (ValueError, KeyError) as error:
        raise InputError(
            "invalid-segment-fields", "{path} has damaged segment fields. Save it again from Slicer.", path=path
        ) from error


def _apply_value_name(segment: Segment, options: LabelOptions) -> Segment:
    """Name an unnamed segment after its label value, unless the `segments` option renames that value."""
    if segment.name or segment.value in options.get_value_renames():
        return segment
    if segment.value == options.ignore_label:
        return replace(segment, name=IGNORE_SEGMENT_NAME)
    return replace(segment, name=dict(options.value_names).get(segment.value))


def _apply_label_options(labels: LabelMap, options: LabelOptions) -> LabelMap:
    """Rename segments, and convert excluded segments to background and the ignore label to `IGNORE_INDEX`."""
    segments: list[Segment] = []
    new_values = []
    for stored_segment in labels.segments:
        name = options.resolve_segment_name(_apply_value_name(stored_segment, options).display_name)
        if name and name != IGNORE_SEGMENT_NAME:
            segments.append(_resolve_unnamed_segment(replace(stored_segment, name=name)))
            new_values.append(len(segments))
        else:
            new_values.append(IGNORE_INDEX if name else 0)
    voxels = labels.voxels if len(segments) == len(new_values) else _remap_values(labels.voxels, new_values)
    return replace(labels, segments=tuple(segments), voxels=voxels)


def _remap_values(voxels: NDArray[np.uint8], new_values: Sequence[int]) -> NDArray[np.uint8]:
    """Replace each value `n` from 1 by `new_values[n - 1]`, and preserve 0 and `IGNORE_INDEX`."""
    lookup_table = np.zeros(IGNORE_INDEX + 1, np.uint8)
    lookup_table[1 : len(new_values) + 1] = new_values
    lookup_table[IGNORE_INDEX] = IGNORE_INDEX
    return lookup_table[voxels]


def _read_mask_directory(directory: Path, options: LabelOptions) -> LabelMap:
    paths = list_mask_segments(directory)
    grid = find_common_grid(list(paths.values()))
    included_paths = {
        segment: path for segment, path in paths.items() if options.resolve_segment_name(segment.display_name)
    }
    voxels, has_overlaps = flatten_masks(read_masks(included_paths.values(), grid), grid.shape)
    return LabelMap(directory, tuple(map(_resolve_unnamed_segment, included_paths)), voxels, grid, has_overlaps)


def _apply_label_table(labels: LabelMap, options: LabelOptions) -> LabelMap:
    """Name the values that no option mentions from the NIfTI label table. A listed class without voxels is absent."""
    if options.value_names:  # A converted label may still carry the table of its source file.
        return labels
    overridden_values = {*options.get_value_renames(), options.ignore_label}
    names = {value: name for value, name in read_label_table(labels.path).items() if value not in overridden_values}
    present_values = [segment.value for segment in labels.segments]
    values = [*present_values, *(value for value in names if value not in present_values)][:MAX_CLASS_COUNT]
    segments = (
        Segment(value, names.get(value), accepted_tag=ALL_SLICES if value in names else None) for value in values
    )
    return replace(labels, segments=tuple(segments))


def _convert_segmentation(path: Path, volume: Volume, segments: list[Segment]) -> LabelMap:
    if len(segments) > MAX_CLASS_COUNT:
        raise InputError(
            "too-many-segments",
            "{path} has {segment_count} segments, over the limit of {max_count}. Remove segments.",
            path=path,
            segment_count=len(segments),
            max_count=MAX_CLASS_COUNT,
        )

    def extract_mask(segment: Segment) -> NDArray[np.bool_]:
        if segment.layer_index >= volume.voxels.shape[-1]:  # Slicer saves no layers if every segment is empty.
            return np.zeros(volume.grid.shape, bool)
        return volume.voxels[..., segment.layer_index] == segment.value

    voxels, has_overlaps = flatten_masks(map(extract_mask, segments), volume.grid.shape)
    return LabelMap(path, tuple(map(_resolve_unnamed_segment, segments)), voxels, volume.grid, has_overlaps)


def _resolve_unnamed_segment(segment: Segment) -> Segment:
    """Convert a segment named like `Label 3` to the unnamed value 3. Slicer may have renumbered its stored value."""
    value = parse_bare_value(segment.name or "")
    return segment if value is None else replace(segment, name=None, value=value)


def _convert_label_map(path: Path, volume: Volume) -> LabelMap:
    stored_voxels = volume.voxels.reshape(*volume.grid.shape, -1)[..., 0]
    is_foreground = stored_voxels != 0
    foreground = stored_voxels[is_foreground]
    if foreground.dtype.kind == "f":
        if not (np.isfinite(foreground).all() and (np.abs(foreground - np.rint(foreground)) < INTEGER_TOLERANCE).all()):
            raise InputError(
                "label-not-integer",
                "{path} contains fractions, so it is a scan, a probability map or an interpolated mask. Use a label "
                "map of integers.",
                path=path,
            )
        stored_voxels = np.rint(stored_voxels)
        is_foreground = stored_voxels != 0
        foreground = stored_voxels[is_foreground]
    values = np.unique(foreground)
    # Along a row, label values form long runs, whereas intensities change at most voxels.
    is_noisy = (
        len(values) > MAX_TYPICAL_VALUE_COUNT
        and np.count_nonzero(foreground[1:] != foreground[:-1]) > len(foreground) / 2
    )
    if len(values) > MAX_CLASS_COUNT or is_noisy:
        raise InputError(
            "label-resembles-scan",
            "{path} contains {value_count} different values and looks like a scan, not a label map (at most "
            "{max_count} classes). Check that scans and labels are not swapped.",
            path=path,
            value_count=len(values),
            max_count=MAX_CLASS_COUNT,
        )
    voxels = np.zeros(volume.grid.shape, np.uint8)
    voxels[is_foreground] = np.searchsorted(values, foreground) + 1
    return LabelMap(path, tuple(Segment(int(value)) for value in values), voxels, volume.grid)
