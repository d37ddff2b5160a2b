"""Group slices into stacks, and join the parts of a stack that is split over image types or series."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

import numpy as np

from dcclnet_core.io.dicom import geometry
from dcclnet_core.io.dicom.frame_order import get_b_value, get_echo_time
from dcclnet_core.io.dicom.records import Slice

Stack = tuple[Slice, ...]
"""Parallel slices of one size, in order of file name."""
_Item = TypeVar("_Item")

# The values of ImageType that identify a quantity other than the default, magnitude.
_CONTRAST_TYPES = frozenset(
    (
        "P",
        "PHASE",
        "PHASE MAP",
        "R",
        "REAL",
        "I",
        "IMAGINARY",
        "W",
        "WATER",
        "F",
        "FAT",
        "IP",
        "IN_PHASE",
        "OP",
        "OPP_PHASE",
        "OUT_PHASE",
        "ADC",
        "TRACEW",
        "FA",
        "T1",
        "T2",
        "MIP",
    )
)
# Matches the 3 of `sax_b3` or `part3`, but not the 1 of `t1`.
_SERIES_COUNTER_PATTERN = re.compile(r"(?<![t\d])\d+|(?<=[a-z]t)\d+")
_PARAMETER_TOLERANCE = 0.25  # Gated scans adapt their timing to the heart rate.
_THICKNESS_TOLERANCE = 0.01
_ECHO_TIME_TOLERANCE = 0.1
_UNTILTED_STEP_TOLERANCE = 0.005
# Limits on the slice spacing, in multiples of the slice thickness.
_MIN_ADJACENT_SPACING = 0.5
_MAX_ADJACENT_SPACING = 2.5
_MIN_INTERLEAVED_SPACING = 0.9
# A part is interleaved with others if its slice spacing exceeds that of the joined stack by this factor.
_INTERLEAVED_SPACING_RATIO = 1.5
_MIN_NORMAL_COSINE = math.cos(math.radians(35))  # Gantries tilt by up to 30 degrees.


@dataclass
class _DisjointSet:
    """Parts that share no slice position, and the indices of the positions that they occupy."""

    parts: list[Stack] = field(default_factory=list)
    position_indices: set[int] = field(default_factory=set)


def group_into_stacks(slices: Iterable[Slice]) -> list[Stack]:
    """Return `slices` without duplicates, grouped by series, plane, and their file's image type and echo number."""
    stacks = []
    for group in _group_items(slices, _get_stack_key):
        unique_slices: dict[Hashable, Slice] = {}
        for image_slice in group:
            unique_slices.setdefault(_get_instance_key(image_slice), image_slice)
        planes = _cluster_items(unique_slices.values(), geometry.has_same_plane)
        stacks += [tuple(stack) for plane in planes for stack in _split_by_stack_id(plane)]
    return stacks


def join_stacks(stacks: Sequence[Stack]) -> list[Stack]:
    """Return `stacks` with the parts of each evenly spaced stack joined, within a series and then across series."""
    series_stacks = _join_groups(
        stacks, _get_series_key, lambda first, second: geometry.has_same_plane(first[0], second[0])
    )
    study_stacks = _join_groups(
        series_stacks, _get_study_key, lambda first, second: has_same_protocol(first[0], second[0])
    )
    return sorted(study_stacks, key=lambda stack: (stack[0].path.parts, stack[0].index))


def has_same_protocol(first: Slice, second: Slice) -> bool:
    """Return whether two slices of different series could belong to one acquisition."""
    if _get_protocol_key(first) != _get_protocol_key(second) or not geometry.has_same_plane(first, second):
        return False
    keywords = "RepetitionTime", "InversionTime", "FlipAngle"
    pairs = ((first.attributes.get_number(keyword), second.attributes.get_number(keyword)) for keyword in keywords)
    return math.isclose(first.thickness or 0, second.thickness or 0, rel_tol=_THICKNESS_TOLERANCE) and all(
        math.isclose(first_value or 0, second_value or 0, rel_tol=_PARAMETER_TOLERANCE)
        for first_value, second_value in pairs
    )


def find_unjoined_parts(stacks: Sequence[Stack]) -> dict[Stack, Stack]:
    """Map each of `stacks` that appears to be part of a larger stack, but could not be joined, to another part."""
    single_slice_series_stacks = [
        stack for stack in stacks if len(geometry.group_by_position(stack)) <= _count_series(stack)
    ]
    unjoined_parts = {}
    for group in (*_group_items(stacks, _get_series_key), *_group_items(single_slice_series_stacks, _get_study_key)):
        for stack in group:
            parallel_stacks = (
                candidate
                for candidate in group
                if candidate is not stack and geometry.has_same_plane(stack[0], candidate[0])
            )
            if unjoined_part := next(
                (candidate for candidate in parallel_stacks if not _has_shared_position(stack, candidate)), None
            ):
                unjoined_parts[stack] = unjoined_part
    return unjoined_parts


def _count_series(slices: Iterable[Slice]) -> int:
    return len({image_slice.attributes.get_text("SeriesInstanceUID") for image_slice in slices})


def _has_shared_position(first: Stack, second: Stack) -> bool:
    separate_count = len(geometry.group_by_position(first)) + len(geometry.group_by_position(second))
    return len(geometry.group_by_position(first + second)) < separate_count


def _get_stack_key(image_slice: Slice) -> Hashable:
    """Use file-level attributes: a path identifies one series, so the components in one file become its frames."""
    attributes = image_slice.file.attributes
    texts = map(attributes.get_text, ("ImageType", "ComplexImageComponent"))
    return *_get_series_identity(image_slice), *texts, attributes.numbers.get("EchoNumbers")


def _get_series_identity(image_slice: Slice) -> tuple[str, str]:
    """Return the series UID and patient ID. The study UID is only a fallback, as GDCM generates one for each file."""
    get_text = image_slice.attributes.get_text
    return get_text("SeriesInstanceUID") or get_text("StudyInstanceUID"), get_text("PatientID")


def _get_instance_key(image_slice: Slice) -> Hashable:
    """Return a key that copies of a file share. The instance UID is insufficient, as some exporters reuse it."""
    instance_uid = image_slice.attributes.get_text("SOPInstanceUID") or image_slice.path
    return (
        instance_uid,
        image_slice.index,
        image_slice.attributes.get_text("AcquisitionTime"),
        *image_slice.attributes.numbers.items(),
    )


def _get_contrast_key(stack: Stack) -> Hashable:
    attributes = stack[0].file.attributes
    return (
        _CONTRAST_TYPES.intersection(attributes.get_text("ImageType").split("\\")),
        attributes.get_text("ComplexImageComponent") or "MAGNITUDE",
        attributes.numbers.get("EchoNumbers", (1,)),
    )


def _get_protocol_key(image_slice: Slice) -> Hashable:
    keywords = (
        "PatientID",
        "PatientName",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
        "Modality",
        "ScanningSequence",
        "ConvolutionKernel",
        "ContrastBolusAgent",
    )
    description = _SERIES_COUNTER_PATTERN.sub("", image_slice.attributes.get_text("SeriesDescription").lower())
    return *map(image_slice.attributes.get_text, keywords), description, image_slice.attributes.get_number("KVP")


def _get_series_key(stack: Stack) -> Hashable:
    """Return a key that the parts of one series share if they measure the same quantity."""
    return *_get_series_identity(stack[0]), _get_contrast_key(stack)


def _get_study_key(stack: Stack) -> Hashable:
    if not stack[0].attributes.get_text("StudyInstanceUID"):
        return stack  # Without a study UID, the stack is grouped with no other.
    b_values = frozenset(round(get_b_value(image_slice.attributes), -1) for image_slice in stack)
    return _get_protocol_key(stack[0]), _get_contrast_key(stack), b_values


def _split_by_stack_id(slices: list[Slice]) -> list[list[Slice]]:
    """Separate the parallel stacks of a multi-frame file unless they form one regular stack."""
    parts = _group_items(slices, lambda image_slice: image_slice.attributes.get_text("StackID"))
    return [slices] if len(parts) == 1 or _is_regular_stack(geometry.group_by_position(slices)) else parts


def _is_regular_stack(positions: geometry.SlicesByPosition) -> bool:
    has_aligned_frames = len(set(map(len, positions))) == 1 and not geometry.find_shifted_pair(positions)
    return has_aligned_frames and geometry.is_evenly_spaced(geometry.get_origins(positions))


def _join_groups(
    stacks: Sequence[Stack], get_key: Callable[[Stack], Hashable], is_compatible: Callable[[Stack, Stack], bool]
) -> list[Stack]:
    def can_join(first: Stack, second: Stack) -> bool:
        return is_compatible(first, second) and _has_same_echo_time(first, second)

    joined_stacks: list[Stack] = []
    for group in _group_items(stacks, get_key):
        for compatible_stacks in _cluster_items(group, can_join):
            for disjoint_parts in _split_repeated_parts(compatible_stacks):
                joined_stacks.extend(_join_adjacent_parts(disjoint_parts))
    return joined_stacks


def _has_same_echo_time(first: Stack, second: Stack) -> bool:
    first_time, second_time = (
        min(get_echo_time(image_slice.attributes) or 0 for image_slice in stack) for stack in (first, second)
    )
    return math.isclose(first_time, second_time, rel_tol=_ECHO_TIME_TOLERANCE)


def _split_repeated_parts(parts: list[Stack]) -> list[list[Stack]]:
    """Split `parts` into sets without a shared position. Parts with higher series numbers are assigned first."""
    if len(parts) == 1:
        return [parts]
    positions = geometry.group_by_position(list(chain(*parts)))
    position_indices = {image_slice: index for index, group in enumerate(positions) for image_slice in group}
    disjoint_sets: list[_DisjointSet] = []
    for part in sorted(parts, key=lambda part: -(part[0].attributes.get_number("SeriesNumber") or 0)):
        indices = {position_indices[image_slice] for image_slice in part}
        disjoint_set = next(
            (candidate for candidate in disjoint_sets if candidate.position_indices.isdisjoint(indices)), None
        )
        if disjoint_set is None:
            disjoint_set = _DisjointSet()
            disjoint_sets.append(disjoint_set)
        disjoint_set.position_indices.update(indices)
        disjoint_set.parts.append(part)
    return [disjoint_set.parts for disjoint_set in disjoint_sets]


def _join_adjacent_parts(parts: list[Stack]) -> Iterator[Stack]:
    """Join all of `parts` if they form one stack, or else each run of neighbors that does."""
    if len(parts) == 1 or _can_form_stack(parts):
        yield _merge_parts(parts)
        return
    normal = geometry.compute_axes(parts[0][0])[:, 2]
    first_part, *remaining_parts = sorted(
        parts, key=lambda part: min(normal @ image_slice.origin for image_slice in part)
    )
    run = [first_part]
    for part in remaining_parts:
        if not _can_form_stack([*run, part]):
            yield _merge_parts(run)
            run = []
        run.append(part)
    yield _merge_parts(run)


def _can_form_stack(parts: list[Stack]) -> bool:
    first_slice = parts[0][0]
    thickness = first_slice.thickness or math.inf
    positions = geometry.group_by_position(list(chain(*parts)))
    if len(positions) == 1:
        return False
    origins = geometry.get_origins(positions)
    step = geometry.compute_step(origins)
    spacing = float(np.linalg.norm(step))
    normal_step = abs(step @ geometry.compute_axes(first_slice)[:, 2])
    if normal_step < _MIN_NORMAL_COSINE * spacing:
        return False
    is_one_series = _count_series(part[0] for part in parts) == 1
    if len(positions) == len(parts):  # Each part has one position.
        if len(set(map(len, positions))) > 1:
            return False
        if len(parts) == 2:  # Any two positions are evenly spaced, and any in-plane shift looks like a tilt.
            is_adjacent = _MIN_ADJACENT_SPACING <= spacing / thickness <= _MAX_ADJACENT_SPACING
            return is_one_series or (
                is_adjacent and math.isclose(normal_step, spacing, rel_tol=_UNTILTED_STEP_TOLERANCE)
            )
        # A stack with a gap is joined too, so that reading it reports the missing slices.
        return geometry.is_evenly_spaced(origins) or geometry.count_missing_slices(origins) > 0
    if not _is_regular_stack(positions):
        return False
    # Interleaved series are one stack only if their slices do not overlap; otherwise they are shifted repeats.
    part_steps = (geometry.compute_step(geometry.get_origins(geometry.group_by_position(part))) for part in parts)
    is_interleaved = max(map(np.linalg.norm, part_steps)) > _INTERLEAVED_SPACING_RATIO * spacing
    return is_one_series or not is_interleaved or spacing >= _MIN_INTERLEAVED_SPACING * thickness


def _merge_parts(parts: list[Stack]) -> Stack:
    if len(parts) == 1:
        return parts[0]
    return tuple(sorted(chain(*parts), key=lambda image_slice: (image_slice.path.parts, image_slice.index)))


def _group_items(items: Iterable[_Item], get_key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def _cluster_items(items: Iterable[_Item], is_similar: Callable[[_Item, _Item], bool]) -> list[list[_Item]]:
    """Add each item to the first cluster whose first item is similar to it."""
    clusters: list[list[_Item]] = []
    for item in items:
        if cluster := next((cluster for cluster in clusters if is_similar(cluster[0], item)), None):
            cluster.append(item)
        else:
            clusters.append([item])
    return clusters
