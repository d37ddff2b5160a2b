"""Classify the DICOM files of one directory into series, corrupt files and unsupported files, and cache the result."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from dcclnet_core.io.dicom.parser import SCAN_STORAGE_CLASSES, get_storage_class, parse_file
from dcclnet_core.io.dicom.records import TRUNCATED_MESSAGE, ParsedFile, UnsupportedReason
from dcclnet_core.io.dicom.series import DicomSeries
from dcclnet_core.io.dicom.stacks import Stack, find_unjoined_parts, group_into_stacks, join_stacks
from dcclnet_core.io.read_errors import ReaderWarnings
from dcclnet_core.messages import Message
from dcclnet_core.schemas.filenames import get_file_format
from dcclnet_core.utils.atomic_io import get_change_token

_EXTENSIONS = ".dcm", ".dicom", ".ima"
# A DICOM file starts with a preamble of arbitrary content, followed by the signature.
_PREAMBLE_BYTES = 128
_SIGNATURE = b"DICM"
_PREFIX_BYTES = _PREAMBLE_BYTES + len(_SIGNATURE)
_LOCALIZER_PATTERN = re.compile(r"locali[sz]er|scout|topogram|surview|\bsurvey\b", re.IGNORECASE)
_MAX_LOCALIZER_SLICES = 30


@dataclass
class DicomDirectory:
    """The DICOM files of one directory."""

    series: list[DicomSeries] = field(default_factory=list)
    unsupported_files: dict[Path, UnsupportedReason] = field(default_factory=dict)
    corrupt_files: dict[Path, str] = field(default_factory=dict)
    """The cause of each file's failure, by path."""
    change_tokens: Mapping[Path, Hashable] = field(default_factory=dict)

    @cached_property
    def series_by_path(self) -> dict[Path, DicomSeries]:
        """The series that each image file belongs to."""
        return {path: series for series in self.series for path in series.file_paths}

    def is_current_for(self, path: Path) -> bool:
        """Return whether `path` is in a series, and neither its files nor any corrupt file changed since parsing."""
        if not (series := self.series_by_path.get(path)):
            return False
        return all(
            get_change_token(file) == self.change_tokens[file]
            for file in (*series.file_paths, *series.corrupt_files, *self.corrupt_files)
        )


def is_dicom(path: Path) -> bool:
    """Return whether `path` has a DICOM extension or signature, and not the extension of another image format."""
    if get_file_format(path):
        return False
    return path.suffix.lower() in _EXTENSIONS or _read_prefix(path)[_PREAMBLE_BYTES:] == _SIGNATURE


def list_visible_files(directory: Path) -> list[Path]:
    """Return the sorted files in `directory` whose names do not start with a dot."""
    with os.scandir(directory) as entries:
        return sorted(directory / entry.name for entry in entries if not entry.name.startswith(".") and entry.is_file())


def read_dicom_directory(directory: Path, path: Path | None = None) -> DicomDirectory:
    """Index the DICOM files of a directory. They are parsed again only if a file has changed.

    Args:
        directory: The directory, which is not searched recursively.
        path: A file whose series alone is checked for changes, or None to check every file.

    Returns:
        The cached index, which callers must not modify.

    Raises:
        OSError: The directory cannot be listed.
    """
    cache_slot = _get_cache_slot(directory, frozenset(os.listdir(directory)))  # noqa: PTH208
    if cache_slot and path and cache_slot[0].is_current_for(path):
        return cache_slot[0]
    change_tokens = {file: get_change_token(file) for file in list_visible_files(directory)}
    if not (cache_slot and cache_slot[0].change_tokens == change_tokens):
        cache_slot[:] = [_parse_directory(change_tokens)]
    return cache_slot[0]


@lru_cache(maxsize=32)  # Large enough for a stack that has one directory per slice.
def _get_cache_slot(directory: Path, names: frozenset[str]) -> list[DicomDirectory]:
    """Return a mutable list that holds the directory's cached index, and is empty until the first parse."""
    return []


def _parse_directory(change_tokens: Mapping[Path, Hashable]) -> DicomDirectory:
    files = {path: parse_file(path) for path in change_tokens if is_dicom(path)}
    index = DicomDirectory(change_tokens=change_tokens)
    scan_classes = {
        "",  # The file ends before its storage class.
        *SCAN_STORAGE_CLASSES,
        *(get_storage_class(file.attributes) for file in files.values() if file.slices),
    }
    for path, file in files.items():
        if (
            file.corruption_reason
            and get_storage_class(file.attributes) in scan_classes
            and path.name.upper() != "DICOMDIR"
        ):
            index.corrupt_files[path] = file.corruption_reason
        elif not file.slices:
            index.unsupported_files[path] = file.unsupported_reason or UnsupportedReason.NO_IMAGE
    stacks = []
    localizer_paths = []
    for stack in group_into_stacks(image_slice for file in files.values() for image_slice in file.slices):
        if _is_localizer(stack):
            localizer_paths += [image_slice.path for image_slice in stack]
        else:
            stacks.append(stack)
    short_paths = [path for path in change_tokens if path not in files and len(_read_prefix(path)) < _PREFIX_BYTES]
    instance_numbers = _collect_instance_numbers(files)
    for stack, warnings in _select_stacks(join_stacks(stacks)):
        series_uids = {image_slice.attributes.get_text("SeriesInstanceUID") for image_slice in stack}
        # A file that ends before its series UID may belong to any series. One without a signature is matched by name.
        corrupt_files = {
            path: cause
            for path, cause in index.corrupt_files.items()
            if files[path].attributes.get_text("SeriesInstanceUID") in ("", *series_uids)
        }
        corrupt_files |= {
            path: TRUNCATED_MESSAGE for path in short_paths if _strip_digits(path) == _strip_digits(stack[0].path)
        }
        numbers = frozenset().union(*(instance_numbers[series_uid] for series_uid in series_uids))
        index.series.append(DicomSeries(stack, corrupt_files, numbers, warnings))
    index.unsupported_files |= {
        path: UnsupportedReason.LOCALIZER for path in localizer_paths if path not in index.series_by_path
    }
    return index


def _collect_instance_numbers(files: Mapping[Path, ParsedFile]) -> dict[str, set[int]]:
    """Return the instance numbers of the intact files, by series UID."""
    numbers = defaultdict(set)
    for file in files.values():
        if not file.corruption_reason and (number := file.attributes.get_number("InstanceNumber")) is not None:
            numbers[file.attributes.get_text("SeriesInstanceUID")].add(int(number))
    return numbers


def _select_stacks(stacks: Sequence[Stack]) -> Iterator[tuple[Stack, ReaderWarnings]]:
    """Yield the stacks to read, with their warnings.

    A path identifies one series, so only the largest stack of a multi-frame file is selected.
    """
    stacks_by_path: dict[Path, Stack] = {}
    omitted_counts: dict[Stack, int] = defaultdict(int)
    for stack in sorted(stacks, key=len, reverse=True):
        if larger_stack := next(
            (stacks_by_path[image_slice.path] for image_slice in stack if image_slice.path in stacks_by_path), None
        ):
            omitted_counts[larger_stack] += 1
        else:
            stacks_by_path |= {image_slice.path: stack for image_slice in stack}
    selected = [stack for stack in stacks if stacks_by_path.get(stack[0].path) is stack]
    unjoined_parts = find_unjoined_parts(selected)
    for stack in selected:
        warnings = []
        if omitted_count := omitted_counts.get(stack):
            message = Message(
                "{path} contains {stack_count} stacks on different grids, and only the largest, of {image_count} "
                "images, is read. To use the others, load the file in Slicer and save each as NRRD.",
                path=stack[0].path,
                stack_count=omitted_count + 1,
                image_count=len(stack),
            )
            warnings.append(("dicom-stacks", message))
        if unjoined_part := unjoined_parts.get(stack):
            message = Message(
                "The DICOM series of {path} and that of {part_name} look like parts of one stack, "
                "split by series, ImageType or StackID. They are separate scans, since together they would have uneven "
                "slice spacing, shifted slices or unequal frame counts.",
                path=stack[0].path,
                part_name=unjoined_part[0].name,
            )
            warnings.append(("dicom-split", message))
        yield stack, tuple(warnings)


def _is_localizer(stack: Stack) -> bool:
    keywords = ["ImageType", "FrameType"]
    if len(stack) <= _MAX_LOCALIZER_SLICES:
        keywords.append("SeriesDescription")
    return any(
        _LOCALIZER_PATTERN.search(stack[0].attributes.get_text(keyword).replace("_", " ")) for keyword in keywords
    )


def _strip_digits(path: Path) -> str:
    return re.sub(r"\d+", "", path.name)


def _read_prefix(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_PREFIX_BYTES)
    except OSError:
        return b""
