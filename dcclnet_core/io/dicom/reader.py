"""The DICOM reader's entry point: find the series that a file belongs to.

A series is identified by the path of any of its files. `get_dicom_series` returns a `DicomSeries`, which provides the
grid and reads the voxels. To build it, `parser` parses each file into slices, `stacks` groups the slices, and
`directory_index` caches the series of each directory. This module also joins a stack that is stored with one directory
per slice. The series then uses `frame_order`, `geometry`, `completeness` and `pixels` on demand.
"""

import os
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.io.dicom.directory_index import DicomDirectory, is_dicom, list_visible_files, read_dicom_directory
from dcclnet_core.io.dicom.parser import parse_file
from dcclnet_core.io.dicom.records import Slice, create_corrupt_file_error
from dcclnet_core.io.dicom.series import DicomSeries
from dcclnet_core.io.dicom.stacks import has_same_protocol, join_stacks
from dcclnet_core.utils.atomic_io import get_change_token

__all__ = [
    "DicomDirectory",
    "DicomSeries",
    "get_dicom_series",
    "is_dicom",
    "join_sibling_directories",
    "read_dicom_directory",
]

# A directory with more subdirectories is a dataset and not one study. Searching it would take quadratic time.
_MAX_STUDY_DIRECTORIES = 200
_MAX_SAMPLED_FILES = 16


def get_dicom_series(path: Path) -> DicomSeries:
    """Find the series that a DICOM file belongs to.

    Args:
        path: Any file of the series.

    Returns:
        The series, including any slices in sibling directories. Its voxels are not yet read.

    Raises:
        InputError: The file is corrupt, unsupported, hidden, or a duplicate of another file.
    """
    directory_index = read_dicom_directory(path.parent, path)
    if series := directory_index.series_by_path.get(path):
        return join_sibling_directories(series)
    if cause := directory_index.corrupt_files.get(path):
        raise create_corrupt_file_error(path, cause)
    if unsupported_reason := directory_index.unsupported_files.get(path):
        description, remedy = unsupported_reason.value
        raise InputError(
            "dicom-unsupported",
            "{path} is not read, as it is among the {description}. {remedy}",
            path=path,
            description=description,
            remedy=remedy or "Specify a file of a scan.",
        )
    raise InputError(
        "dicom-duplicate-file",
        "{path} is a hidden file or a copy of another DICOM file in its directory. Specify the directory instead.",
        path=path,
    )


def join_sibling_directories(series: DicomSeries) -> DicomSeries:
    """Return the stack that a single-slice `series` forms with those in sibling directories, or else `series`."""
    if series.position_count > 1:
        return series
    series_directory = series.path.parent
    parts = []
    for directory in _list_sibling_directories(series_directory):
        if directory == series_directory:
            parts.append(series)
            continue
        with suppress(OSError):
            first_slice = _parse_first_slice(directory, get_change_token(directory))
            if first_slice and has_same_protocol(first_slice, series.slices[0]):
                parts += read_dicom_directory(directory).series
    # The result must not depend on the starting part, so each directory has to hold exactly one single-slice series.
    directories = [part.path.parent for part in parts]
    parts = [part for part in parts if part.position_count == 1 and directories.count(part.path.parent) == 1]
    if len(parts) < 2 or series not in parts or len(read_dicom_directory(series_directory, series.path).series) > 1:
        return series
    return next(joined for joined in _join_series(tuple(parts)) if series.slices[0] in joined.slices)


def _list_sibling_directories(directory: Path) -> list[Path]:
    """Return `directory` and its visible siblings, or an empty list if there are too many or they cannot be listed."""
    with suppress(OSError), os.scandir(directory.parent) as entries:
        names = [entry.name for entry in entries if not entry.name.startswith(".") and entry.is_dir()]
        if len(names) <= _MAX_STUDY_DIRECTORIES:
            return [directory.parent / name for name in sorted(names)]
    return []


@lru_cache(maxsize=2 * _MAX_STUDY_DIRECTORIES)
def _parse_first_slice(directory: Path, change_token: Hashable) -> Slice | None:
    files = map(parse_file, filter(is_dicom, list_visible_files(directory)[:_MAX_SAMPLED_FILES]))
    return next((file.slices[0] for file in files if file.slices), None)


@lru_cache(maxsize=8)
def _join_series(parts: tuple[DicomSeries, ...]) -> list[DicomSeries]:
    joined = []
    for stack in join_stacks([part.slices for part in parts]):
        members = [part for part in parts if part.slices[0] in stack]
        corrupt_files = {path: cause for part in members for path, cause in part.corrupt_files.items()}
        instance_numbers = frozenset().union(*(part.instance_numbers for part in members))
        warnings = tuple(warning for part in members for warning in part.grouping_warnings)
        joined.append(DicomSeries(stack, corrupt_files, instance_numbers, warnings))
    return joined
