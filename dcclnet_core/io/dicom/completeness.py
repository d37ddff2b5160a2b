"""Detect missing images by comparing a DICOM series with the counts and numbering in its attributes.

A file that is missing from either end of a stack leaves no gap in the positions, so these are the only evidence of it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from dcclnet_core.errors import InputError
from dcclnet_core.io.dicom.frame_order import get_temporal_position
from dcclnet_core.io.dicom.geometry import SlicesByPosition
from dcclnet_core.io.dicom.records import Slice


def require_complete_concatenations(slices: Collection[Slice], series_description: str) -> None:
    """Verify that all files of each concatenation (a multi-frame image split over several files) are present.

    Args:
        slices: The slices of the series.
        series_description: The phrase that names the series at the start of an error message.

    Raises:
        InputError: A concatenation has fewer files than its InConcatenationTotalNumber.
    """
    part_numbers = defaultdict(set)
    for attributes in (file.attributes for file in {image_slice.file for image_slice in slices}):
        if total_count := attributes.get_number("InConcatenationTotalNumber"):
            key = attributes.get_text("ConcatenationUID"), total_count
            part_numbers[key].add(attributes.get_number("InConcatenationNumber"))
    for (_, total_count), numbers in part_numbers.items():
        if len(numbers) < total_count:
            raise InputError(
                "dicom-concatenation-incomplete",
                "{series} is incomplete: its InConcatenationTotalNumber is {total_count:g}, but only {file_count} of "
                "those files are present. Copy or export the complete series again.",
                total_count=total_count,
                series=series_description,
                file_count=len(numbers),
            )


def find_missing_image_evidence(positions: SlicesByPosition, instance_numbers: Collection[int]) -> Iterator[str]:
    """Find indications that images are missing. None is conclusive, since the counts are planned or maximum values.

    Args:
        positions: The slices of the series.
        instance_numbers: The numbers of all files with the series' UID, including other echoes and image types.

    Yields:
        A clause that describes each indication.
    """
    first_slice = positions[0][0]
    slices = [image_slice for group in positions for image_slice in group]
    frame_count = len(positions[0])
    actual_counts = {
        "NumberOfSlices": (len(positions), "slices"),
        "NumberOfTemporalPositions": (frame_count, "frames"),
        "NumberOfTimeSlices": (frame_count, "frames"),
    }
    if frame_count > 1:  # A gated scan of one phase may state any number.
        actual_counts["CardiacNumberOfImages"] = frame_count, "frames"
    if first_slice.file.frame_count == 1:
        image_count = max(len(instance_numbers), len(slices))
        actual_counts["ImagesInAcquisition"] = image_count, "slice images"
        actual_counts["PhilipsSliceCount"] = image_count, "slice images"
        yield from _find_numbering_gaps("InstanceNumber", instance_numbers, "slice images")
    else:  # In single-frame files, GE also counts the slices that reconstruction discards.
        stack_positions = {
            int(image_slice.attributes.get_number("InStackPositionNumber") or 0) for image_slice in slices
        }
        yield from _find_numbering_gaps("InStackPositionNumber", stack_positions, "slices")
    for keyword, (actual_count, unit) in actual_counts.items():
        expected_count = first_slice.attributes.get_number(keyword) or 0
        if expected_count > actual_count:
            yield f"{keyword} is {expected_count:g}, but it has {actual_count} {unit}"
    if frame_count > 1:
        temporal_positions = {int(get_temporal_position(image_slice.attributes) or 0) for image_slice in slices}
        yield from _find_numbering_gaps("the temporal position", temporal_positions, "frames")


def _find_numbering_gaps(keyword: str, numbers: Collection[int], unit: str) -> Iterator[str]:
    if len(numbers) < 2:
        return
    min_number, max_number = min(numbers), max(numbers)
    step = math.gcd(*(number - min_number for number in numbers))
    gap_count = (max_number - min_number) // step + 1 - len(numbers)
    if gap_count > len(numbers) / 2:  # The numbers are not sequential.
        return
    # Exporters may start numbering at 11, 101 or 1000.
    has_numbering_offset = min_number > len(numbers) and min_number % 10 <= 1
    if min_number > step and not has_numbering_offset:
        yield f"{keyword} starts at {min_number}, so earlier {unit} may be missing"
    elif gap_count:
        yield f"{keyword} skips {gap_count} values between {min_number} and {max_number}, so {unit} may be missing"
