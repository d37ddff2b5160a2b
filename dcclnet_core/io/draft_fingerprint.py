"""Fingerprints that are stored in the header of a prediction, so that later edits to it can be detected.

A fingerprint does not depend on the file format, the voxel type, the axis order or the cropping of the background.
"""

import hashlib
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.bounding_box import find_bounding_box
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass, Segment

ITK_FILE_NOTES_KEY = "ITK_FileNotes"
"""ITK maps this metadata key to NIfTI's `descrip` field, so it survives a conversion between formats."""
_EMPTY_DIGEST = "0" * 16
_NUMBER_PATTERN = r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"
_FINGERPRINT_PATTERN = re.compile(
    rf"DCCLNet\.Result ([0-9a-f]{{16}}) {_NUMBER_PATTERN} {_NUMBER_PATTERN} {_NUMBER_PATTERN};"
)
_SEGMENT_FIELDS_PATTERN = re.compile(r";(-?\d+) ([0-9a-f]{8});((?: ?\d+=[0-9a-f]{8})*)$")
_TOLERANCE_VOXELS = 0.25


@dataclass(frozen=True)
class Fingerprint:
    """The identity of a label map's content and position."""

    digest: str
    """The hash of the label values in the foreground's bounding box, in LPS axis order."""
    corner_mm: tuple[float, ...]
    """The position of that box's first voxel in LPS millimeters. It is not hashed, as saving a header rounds it."""

    @property
    def is_empty(self) -> bool:
        """Whether the label map has no foreground."""
        return self.digest == _EMPTY_DIGEST

    def matches(self, candidate: "Fingerprint", grid: Grid) -> bool:
        """Return whether `candidate` has the same digest, and the same corner to a quarter voxel of `grid`."""
        tolerance = _TOLERANCE_VOXELS * min(grid.get_display_grid().spacing)
        return self.digest == candidate.digest and math.dist(self.corner_mm, candidate.corner_mm) < tolerance

    def __str__(self) -> str:
        """Serialize to at most 79 characters, the capacity of NIfTI's `descrip` field."""
        return f"DCCLNet.Result {self.digest} {' '.join(f'{coordinate:.7g}' for coordinate in self.corner_mm)};"


@dataclass(frozen=True)
class SegmentTag:
    """The record that a segment of a Slicer segmentation keeps of the prediction that it belongs to."""

    fingerprint: Fingerprint
    value: int
    """The segment's label value in the prediction. Slicer may renumber it."""
    name_digest: str
    slice_digests: Mapping[int, str]
    """The hash of each slice that contains the segment, by slice index, for comparing a partially accepted label."""

    def __str__(self) -> str:
        slices = " ".join(f"{index}={digest}" for index, digest in self.slice_digests.items())
        return f"{self.fingerprint}{self.value} {self.name_digest};{slices}"


def parse_fingerprints(text: str) -> list[Fingerprint]:
    """Return every serialized fingerprint in `text`, in order."""
    return [Fingerprint(digest, tuple(map(float, corner))) for digest, *corner in _FINGERPRINT_PATTERN.findall(text)]


def parse_segment_tag(text: str) -> SegmentTag | None:
    """Return the `SegmentTag` that `text` serializes, or None if `text` is malformed."""
    fingerprints = parse_fingerprints(text)
    match = _SEGMENT_FIELDS_PATTERN.search(text)
    if not (fingerprints and match):
        return None
    value, name_digest, slice_entries = match.groups()
    slice_digests = {int(index): digest for index, digest in (entry.split("=") for entry in slice_entries.split())}
    return SegmentTag(fingerprints[0], int(value), name_digest, slice_digests)


def compute_fingerprint(indices: NDArray[np.uint8], values: Sequence[int], grid: Grid) -> Fingerprint:
    """Compute the fingerprint of a label map.

    Args:
        indices: Class indices as [Z, Y, X], in which 0 is background and `n` represents `values[n - 1]`.
        values: The label value of each class.
        grid: The grid of `indices`.

    Returns:
        The fingerprint, whose `is_empty` is True if there is no foreground.
    """
    voxel_counts = count_voxels_by_value(indices, len(values))
    present_values = sorted({value for value, count in zip(values, voxel_counts, strict=True) if count})
    if not present_values:
        return Fingerprint(_EMPTY_DIGEST, (0.0, 0.0, 0.0))
    ranks = np.array([0, *(np.searchsorted(present_values, values) + 1)], np.uint8)
    grid = grid.get_display_grid()  # A program that saves the file again preserves this grid.
    orientation = Orientation.from_grid(Grid((2, 2, 2), direction=grid.direction))  # A cube is always sliced axially.
    canonical = orientation.apply(indices)
    box = find_bounding_box(canonical)
    cropped = canonical[box]
    digest = hashlib.sha256(f"{cropped.shape}{present_values}".encode())
    for plane in cropped:
        digest.update(ranks[plane].tobytes())
    corner = orientation.compute_affine(grid) @ (*(extent.start for extent in box), 1)
    return Fingerprint(digest.hexdigest()[:16], tuple(corner.tolist()))


def compute_slice_digests(indices: NDArray[np.uint8], values: Sequence[int], grid: Grid) -> dict[int, str]:
    """Hash each slice of a label map that is not empty.

    Args:
        indices: Class indices as [Z, Y, X], in which 0 is background and `n` represents `values[n - 1]`.
        values: The label value of each class.
        grid: The grid of `indices`.

    Returns:
        The CRC-32 of each slice's label values, by slice index. Slices are indexed as in `ACCEPTED_TAG`.
    """
    value_by_index = np.array([0, *values]).astype("<i4")
    planes = enumerate(Orientation.from_grid(grid).apply(indices))
    return {index: f"{zlib.crc32(value_by_index[plane].tobytes()):08x}" for index, plane in planes if plane.any()}


def compute_name_digest(label_class: LabelClass) -> str:
    """Return a hash of the display name of `label_class` that ignores case and the amount of whitespace."""
    return hashlib.sha256(ascii(normalize_name(label_class.display_name).split()).encode()).hexdigest()[:8]


def create_fingerprint_metadata(
    indices: NDArray[np.uint8], classes: Sequence[LabelClass], grid: Grid
) -> dict[str, str]:
    """Create the header fields that hold the fingerprints of a prediction.

    Args:
        indices: Class indices as [Z, Y, X] or [frame, Z, Y, X].
        classes: The classes that the indices from 1 refer to.
        grid: The grid of each frame.

    Returns:
        The serialized fingerprint of each frame, by metadata key, in frame order.
    """
    values = [label_class.value for label_class in classes]
    metadata = {}
    for frame_number, frame in enumerate(indices.reshape(-1, *grid.shape), 1):
        key = ITK_FILE_NOTES_KEY if frame_number == 1 else f"DCCLNet_Frame{frame_number}"
        metadata[key] = str(compute_fingerprint(frame, values, grid))
    return metadata


def tag_segments(indices: NDArray[np.uint8], classes: Sequence[LabelClass], grid: Grid) -> list[Segment]:
    """Convert classes to segments that carry the fingerprint of a prediction.

    Args:
        indices: The class indices of a single frame.
        classes: The classes that the indices from 1 refer to.
        grid: The grid of `indices`.

    Returns:
        One segment per class, with a serialized `SegmentTag` as its `fingerprint_tag`.
    """
    indices = indices.reshape(grid.shape)
    values = [label_class.value for label_class in classes]
    fingerprint = compute_fingerprint(indices, values, grid)
    digests = compute_slice_digests(indices, values, grid)
    planes = Orientation.from_grid(grid).apply(indices)
    counts_by_slice = {index: np.bincount(planes[index].ravel(), minlength=len(values) + 1) for index in digests}
    segments = []
    for class_index, label_class in enumerate(classes, 1):
        class_digests = {index: digest for index, digest in digests.items() if counts_by_slice[index][class_index]}
        tag = SegmentTag(fingerprint, label_class.value, compute_name_digest(label_class), class_digests)
        segments.append(replace(Segment(**vars(label_class)), fingerprint_tag=str(tag)))
    return segments
