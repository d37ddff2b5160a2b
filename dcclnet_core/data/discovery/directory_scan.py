"""List the scans and labels below a directory, with each DICOM series as one scan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dcclnet_core.io.dicom import reader as dicom
from dcclnet_core.io.dicom.records import UnsupportedReason
from dcclnet_core.io.image_reader import list_hdf5_datasets
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import infer_patient_id
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.file_index import DiscoveredFile, list_files
from dcclnet_core.utils.formatting import format_truncated_list

_FINDING_CODES = {
    UnsupportedReason.NO_IMAGE: "passed-over",
    UnsupportedReason.LOCALIZER: "localisers",
    UnsupportedReason.SEGMENTATION: "dicom-outlines",
}


@dataclass
class DirectoryContents:
    """Classifies the files below a directory as readable images, unsupported DICOM files or other files."""

    files: list[DiscoveredFile]
    """The scans and labels, with one entry per DICOM series."""
    skipped_paths: list[Path]
    """Files that are neither DICOM nor in a supported image format."""
    unsupported_files: dict[Path, UnsupportedReason] = field(default_factory=dict)
    """Intact DICOM files that are not read."""


def list_directory_contents(root: Path, *, excluded_paths: Sequence[Path] = ()) -> DirectoryContents:
    """List a directory recursively, grouping DICOM files into series.

    Args:
        root: The directory, or a single file.
        excluded_paths: Subdirectories that are not entered.

    Returns:
        The classified files.

    Raises:
        InputError: `root` does not exist, a directory cannot be opened, or `root` is an unreadable DICOM file.
    """
    if root.is_file() and dicom.is_dicom(root):
        return DirectoryContents([discover_series(root, root.parent)], [])
    listing = list_files(root, excluded_paths=excluded_paths)
    result = DirectoryContents(listing.files, [])
    dicom_paths: set[Path] = set()
    for directory in dict.fromkeys(path.parent for path in listing.skipped_paths if dicom.is_dicom(path)):
        dicom_directory = dicom.read_dicom_directory(directory)
        # A corrupt file that belongs to a series is reported when that series is read.
        corrupt_series_paths = {path for series in dicom_directory.series for path in series.corrupt_files}
        for series, discovered_file in _assign_series_names(dicom_directory, directory, root):
            if series.path not in dicom_paths:  # a series that spans directories is listed only once
                result.files.append(discovered_file)
                dicom_paths.update(series.file_paths)
        result.files += [
            DiscoveredFile(path, root) for path in dicom_directory.corrupt_files if path not in corrupt_series_paths
        ]
        result.unsupported_files |= dicom_directory.unsupported_files
        dicom_paths |= {*dicom_directory.unsupported_files, *dicom_directory.corrupt_files}
    result.skipped_paths = [path for path in listing.skipped_paths if path not in dicom_paths]
    return result


def discover_series(path: Path, root: Path) -> DiscoveredFile:
    """Find the DICOM series that contains a file.

    Args:
        path: Any file of the series.
        root: The directory that the series is named relative to.

    Returns:
        The series as a `DiscoveredFile`, with its alias path and patient.

    Raises:
        InputError: `path` does not belong to a readable series.
    """
    series_path = dicom.get_dicom_series(path).path
    directory = series_path.parent if series_path.is_relative_to(root) else path.parent
    named_series = _assign_series_names(dicom.read_dicom_directory(directory), directory, root)
    return next(file for _, file in named_series if file.path == series_path)


def create_skipped_file_findings(directory_contents: Sequence[DirectoryContents]) -> list[Finding]:
    """Return one note for each reason that files in `directory_contents` were skipped."""
    skipped_paths = [path for contents in directory_contents for path in contents.skipped_paths]
    scene_paths = [path for path in skipped_paths if _is_slicer_scene(path)]
    non_image_paths = [path for path in skipped_paths if not _is_slicer_scene(path)]
    categories = [
        ("passed-over", "not scans or labels", non_image_paths, ""),
        ("saved-scenes", "Slicer scenes", scene_paths, ErrorHint.IMPORT_SLICER_SCENES),
    ]
    for reason in UnsupportedReason:
        description, remedy = reason.value
        paths = [
            path
            for contents in directory_contents
            for path, file_reason in contents.unsupported_files.items()
            if file_reason is reason
        ]
        categories.append((_FINDING_CODES.get(reason, "dicom-unsupported"), description, paths, remedy))
    findings = []
    for code, description, paths, remedy in categories:
        if not paths:
            continue
        message = Message(
            "Skipped, as {description}: {paths}.", description=description, paths=format_truncated_list(paths)
        )
        if remedy:
            message = join_messages(" ", [message, remedy])
        findings.append(Finding(code, "note", message))
    return findings


def is_scan(file: DiscoveredFile) -> bool:
    """Return whether `file` is a scan rather than a label, from its HDF5 dataset names or else from its path."""
    if datasets := list_hdf5_datasets(file.path):
        return "image" in datasets or "label" not in datasets
    return not file.is_label_candidate


def _is_slicer_scene(path: Path) -> bool:
    return path.suffix.lower() == filenames.SCENE_EXTENSION


def _assign_series_names(
    dicom_directory: dicom.DicomDirectory, directory: Path, root: Path
) -> list[tuple[dicom.DicomSeries, DiscoveredFile]]:
    """Give each series an alias path: the name of `directory` if it is the only series, or else its display name."""
    has_multiple_series = len(dicom_directory.series) > 1
    name_counts: Counter[str] = Counter()
    named_series = []
    for series in map(dicom.join_sibling_directories, dicom_directory.series):
        if has_multiple_series:
            name = series.display_name
            name_counts[name] += 1
            stem = f"{name}_{name_counts[name]}" if name_counts[name] > 1 else name
            alias_path = directory / f"{stem}.nrrd"
        else:
            alias_directory = root if directory == root else directory.parent
            alias_path = alias_directory / f"{directory.name}.nrrd"
        # Without a patient ID in the header, the series of one subdirectory belong to one patient.
        patient_path = alias_path.parent if has_multiple_series and directory != root else alias_path
        patient = series.patient or infer_patient_id(DiscoveredFile(series.path, root, patient_path).name)
        named_series.append((series, DiscoveredFile(series.path, root, alias_path, patient)))
    return named_series
