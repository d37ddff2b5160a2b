"""Recursive listing of image files, and matching of scans to labels by file name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from dcclnet_core.errors import InputError
from dcclnet_core.schemas import filenames
from dcclnet_core.storage.run_directory import RunDirectory

_LABEL_DIRECTORY_PATTERN = re.compile(r"(labels?|labelmaps?|masks?|segs?|segmentations?|gt|annotations?)_?(tr|ts|va)?")
_SCAN_DIRECTORY_PATTERN = re.compile(r"(images?|imgs?|scans?|volumes?|dicoms?)_?(tr|ts|va)?")
_SCAN_STEM_PATTERN = re.compile(
    r"(cb)?ct|cta|mri?|pet|suv|t[12](w|c|ce|gd)?|flair|adc|dwi|image|img|imaging|scan|volume"
)
# The index file and the label tags of a MONAI Label datastore.
DATASTORE_FILE_NAME = "datastore_v2.json"
FINAL_TAG = "final"
ORIGINAL_TAG = "original"
_DETACHED_DATA_EXTENSIONS = (".raw", ".zraw", ".raw.gz")


@dataclass(frozen=True)
class DiscoveredFile:
    """A scan or label at `path`, which was discovered by searching the directory `root`."""

    path: Path
    root: Path
    alias_path: Path | None = None
    """The path to use for naming and pairing instead of `path`, as for a DICOM series, which has no single file."""
    patient: str = ""
    """The patient ID in the file's header, if there is one."""
    is_mask_directory: bool = False
    """Whether `path` is a directory with one mask per structure."""

    @property
    def logical_path(self) -> Path:
        """Return the path that is used for naming and pairing."""
        return self.alias_path or self.path

    @property
    def without_channel_suffix(self) -> "DiscoveredFile":
        """Return a copy whose logical path has no nnU-Net channel suffix."""
        return replace(self, alias_path=filenames.remove_channel_suffix(self.logical_path))

    @cached_property
    def directory_names(self) -> tuple[str, ...]:
        """Return the names of the directories between `root` and the logical path."""
        return self.logical_path.relative_to(self.root).parts[:-1]

    @property
    def name(self) -> str:
        """Return the case name: `case_directory_names` and the file's stem, joined with slashes."""
        return "/".join((*self.case_directory_names, filenames.get_stem(self.logical_path)))

    @cached_property
    def case_directory_names(self) -> tuple[str, ...]:
        """Return `directory_names` without generic names such as `scans` and `labels`."""
        return tuple(
            directory
            for directory in self.directory_names
            if not (is_label_directory_name(directory) or _SCAN_DIRECTORY_PATTERN.fullmatch(directory.lower()))
        )

    @property
    def is_label_candidate(self) -> bool:
        """Return whether the file's name or directory indicates a label."""
        if self.is_mask_directory:
            return True
        if not filenames.get_file_format(self.path):  # DICOM is read only as scans
            return False
        if filenames.has_label_suffix(self.path) or filenames.has_label_suffix(self.logical_path):
            return True
        return any(map(is_label_directory_name, self.directory_names))


@dataclass
class FileListing:
    """The image files in a directory tree, and the paths of the files in other formats, including DICOM."""

    files: list[DiscoveredFile] = field(default_factory=list)
    skipped_paths: list[Path] = field(default_factory=list)


def list_files(root: Path, *, excluded_paths: Sequence[Path] = ()) -> FileListing:
    """List the files in a directory tree, in sorted order and following symbolic links.

    Hidden entries, run directories and the non-final labels of a MONAI Label datastore are skipped.

    Args:
        root: The directory to search, or a single file, which is listed whatever its format.
        excluded_paths: Subdirectories to skip.

    Returns:
        The listing. The data files of detached headers are omitted from it.

    Raises:
        InputError: `root` does not exist, or a directory cannot be read.
    """
    if root.is_file():
        return FileListing([DiscoveredFile(root, root.parent)])
    if not root.is_dir():
        raise InputError("path-not-found", "{path} does not exist. Check the path.", path=root)
    listing = FileListing()
    visited_directories = {path.resolve() for path in excluded_paths if path.resolve() != root.resolve()}
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True, onerror=_raise_access_error):
        directory = Path(directory_name)
        if directory.resolve() in visited_directories or RunDirectory(directory).contains_run():
            subdirectory_names.clear()
            continue
        visited_directories.add(directory.resolve())
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not name.startswith((".", "__MACOSX")))
        if is_datastore_label_directory(directory):
            subdirectory_names[:] = [name for name in subdirectory_names if name == FINAL_TAG]
        is_final = directory != root and directory.name == FINAL_TAG and is_datastore_label_directory(directory.parent)
        for path in (directory / name for name in sorted(file_names) if not name.startswith(".")):
            if filenames.get_file_format(path):
                alias_path = directory.parent / path.name if is_final else None
                listing.files.append(DiscoveredFile(path, root, alias_path))
            elif not path.name.lower().endswith(_DETACHED_DATA_EXTENSIONS):
                listing.skipped_paths.append(path)
    return listing


def is_label_directory_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a label directory, such as `masks` or `labelsTr`."""
    return bool(_LABEL_DIRECTORY_PATTERN.fullmatch(name.lower()))


def is_datastore_label_directory(directory: Path) -> bool:
    """Return whether `directory` has MONAI Label's tags: `final` for submitted labels, `original` for predictions."""
    return directory.name == "labels" and (
        (directory.parent / DATASTORE_FILE_NAME).is_file()
        or all((directory / tag).is_dir() for tag in (FINAL_TAG, ORIGINAL_TAG))
    )


def list_mask_paths(directory: Path) -> list[Path]:
    """List the masks of a label that is stored as one file per structure.

    Args:
        directory: The label's directory. It may also contain the scan, named as in `p1/ct` or `p1/p1`.

    Returns:
        The sorted image files, without the scan and hidden files.

    Raises:
        InputError: The directory cannot be read.
    """
    try:
        paths = sorted(path for path in directory.iterdir() if filenames.get_file_format(path) and path.name[0] != ".")
    except OSError as error:
        _raise_access_error(error)
    case_name = filenames.normalize_name(directory.name) if any(map(str.isdigit, directory.name)) else None
    stems = {path: filenames.normalize_name(filenames.get_stem(path)) for path in paths}
    return [path for path, stem in stems.items() if stem != case_name and not _SCAN_STEM_PATTERN.fullmatch(stem)]


def list_label_paths(label_path: Path) -> list[Path]:
    """Return the files that make up the label at `label_path`: the file itself, or the masks in a directory."""
    return list_mask_paths(label_path) if label_path.is_dir() else [label_path]


def _raise_access_error(error: OSError) -> NoReturn:
    raise InputError(
        "file-inaccessible",
        "Cannot open {path}: {cause}. Check its permissions.",
        path=error.filename,
        cause=error.strerror,
    ) from error


def create_name_matcher(candidates: Sequence[DiscoveredFile]) -> Callable[[DiscoveredFile], list[DiscoveredFile]]:
    """Index files for matching by name.

    Candidates in the same subdirectories take precedence. Without one, either side may have additional leading
    directories: `site/p1/ct` matches `p1/ct`, but `p2/ct` does not.

    Args:
        candidates: The files to match against.

    Returns:
        A function that returns the candidates that match a file.
    """
    candidates_by_name: dict[tuple[str, ...], list[DiscoveredFile]] = defaultdict(list)
    candidates_by_suffix: dict[tuple[str, ...], list[DiscoveredFile]] = defaultdict(list)
    for candidate in candidates:
        full_name, *suffixes = _list_name_suffixes(candidate)
        candidates_by_name[full_name].append(candidate)
        for suffix in suffixes:
            candidates_by_suffix[suffix].append(candidate)

    def find_matches(file: DiscoveredFile) -> list[DiscoveredFile]:
        full_name, *suffixes = _list_name_suffixes(file)
        if full_name in candidates_by_name:
            return candidates_by_name[full_name]
        longer_matches = candidates_by_suffix.get(full_name, [])
        shorter_matches = next((candidates_by_name[suffix] for suffix in suffixes if suffix in candidates_by_name), [])
        return longer_matches + shorter_matches

    return find_matches


def _list_name_suffixes(file: DiscoveredFile) -> list[tuple[str, ...]]:
    """Return all suffixes of the file's name components, longest first. `case7/label.nii` has only `case7`."""
    directory_names = [filenames.normalize_name(name) for name in file.case_directory_names]
    parts = tuple(part for part in (*directory_names, filenames.get_pairing_key(file.logical_path)) if part)
    return [parts[start:] for start in range(len(parts))] or [()]
