"""Select and pair files as the `dataset.json` of an nnU-Net or Decathlon dataset specifies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dcclnet_core.data.discovery.channels import list_channel_paths
from dcclnet_core.data.discovery.pairing import ScanLabelPairing
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import count_frames
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.external.dataset_json import DatasetJson, ListedCase, find_dataset_json, normalize_path
from dcclnet_core.storage.file_index import DiscoveredFile
from dcclnet_core.utils.formatting import format_truncated_list


@dataclass
class ListedFiles:
    """Holds the files that `dataset.json` files list explicitly, with their pairing and roles."""

    pairing: ScanLabelPairing = field(default_factory=lambda: ScanLabelPairing({}))
    """The cases that are listed with a label."""
    role_by_path: dict[Path, Role] = field(default_factory=dict)
    dataset_json_by_path: dict[Path, DatasetJson] = field(default_factory=dict)
    """The `dataset.json` that lists each file of `pairing`."""


def find_dataset_jsons(data_directory: Path, paths: Iterable[Path]) -> list[DatasetJson]:
    """Find the `dataset.json` files that apply to a directory tree.

    Args:
        data_directory: The root of the tree.
        paths: The files in the tree. The directory of each is looked up.

    Returns:
        Each applicable `dataset.json`, once.

    Raises:
        InputError: A `dataset.json` is invalid, or declares an unsupported `file_ending`.
    """
    dataset_jsons = {}
    for directory in dict.fromkeys([data_directory, *(path.parent for path in paths)]):
        if dataset_json := find_dataset_json(directory):
            dataset_jsons[dataset_json.path] = dataset_json
    for dataset_json in dataset_jsons.values():
        if dataset_json.file_ending and not filenames.get_file_format(Path(f"scan{dataset_json.file_ending}")):
            raise InputError(
                "dataset-json-unsupported-file-ending",
                "{path} declares that the scans are {file_ending} files, which cannot be read. "
                "Convert them to {formats}, and correct 'file_ending'.",
                path=dataset_json.path,
                file_ending=dataset_json.file_ending,
                formats=filenames.SUPPORTED_FORMATS_TEXT,
            )
    return list(dataset_jsons.values())


def find_extension_mismatches(files: Sequence[DiscoveredFile]) -> set[Path]:
    """Return the paths of the `files` that lack the declared `file_ending`, in directories where others have it."""
    endings_by_directory = {}
    for directory in {file.path.parent for file in files}:
        if dataset_json := find_dataset_json(directory):
            endings_by_directory[directory] = dataset_json.file_ending.lower()
    paths = [file.path for file in files if endings_by_directory.get(file.path.parent)]
    matching_paths = {path for path in paths if path.name.lower().endswith(endings_by_directory[path.parent])}
    matching_directories = {path.parent for path in matching_paths}
    return {path for path in paths if path.parent in matching_directories} - matching_paths


def find_listed_files(
    dataset_jsons: Sequence[DatasetJson], data_directory: Path, label_directory: Path | None
) -> ListedFiles:
    """Pair the scans and labels that `dataset.json` files list.

    Args:
        dataset_jsons: The result of `find_dataset_jsons`.
        data_directory: The scan directory. Unless it contains the `dataset.json`, only scans below it are used.
        label_directory: If not None, only labels below this directory are paired.

    Returns:
        The listed files, with a warning in `pairing.findings` for listed scans that do not exist.
    """
    listed_files = ListedFiles()
    for dataset_json in dataset_jsons:
        includes_dataset_root = dataset_json.path.is_relative_to(normalize_path(data_directory))
        missing_paths = []
        for entry in dataset_json.cases:
            image_path, *extra_modality_paths = (
                rebase_path(path, data_directory) for path in _resolve_image_paths(entry, dataset_json)
            )
            if not (includes_dataset_root or image_path.is_relative_to(data_directory)):
                continue
            if not image_path.exists():
                missing_paths.append(image_path)
                continue
            # A user who passes `imagesTs` itself as the data directory intends to train on it.
            if includes_dataset_root or entry.role is not Role.TEST:
                listed_files.role_by_path[image_path] = entry.role
            if not entry.label_path or (
                label_directory and not entry.label_path.is_relative_to(normalize_path(label_directory))
            ):
                continue
            if not (includes_dataset_root or label_directory):
                continue
            root = data_directory if image_path.is_relative_to(data_directory) else Path(image_path.anchor)
            scan = DiscoveredFile(image_path, root)
            label_path = rebase_path(entry.label_path, label_directory or data_directory)
            listed_files.pairing.scans[scan] = tuple(extra_modality_paths)
            listed_files.pairing.labels[scan][None] = label_path
            listed_files.dataset_json_by_path |= dict.fromkeys(
                (image_path, *extra_modality_paths, label_path), dataset_json
            )
        if missing_paths:
            message = Message(
                "{path} lists scans that do not exist: {missing_paths}.",
                path=dataset_json.path,
                missing_paths=format_truncated_list(missing_paths),
            )
            listed_files.pairing.findings.append(Finding("listed-scan-missing", "warning", message))
    return listed_files


def find_unlisted_labels(cases: Sequence[Case], listed_files: ListedFiles) -> list[Case]:
    """Return the labeled `cases` that are in the directories of `listed_files` but are not listed."""
    directories = {path.parent for path in listed_files.dataset_json_by_path}
    return [
        case
        for case in cases
        if case.label_path and case.role is Role.LABELED and case.image_path not in listed_files.role_by_path
        if {case.image_path.parent, case.label_path.parent} <= directories
    ]


def create_label_definition_findings(cases: Sequence[Case], listed_files: ListedFiles) -> Iterator[Finding]:
    """Report how the label definitions of each `dataset.json` are used.

    Args:
        cases: The discovered cases.
        listed_files: The result of `find_listed_files`.

    Yields:
        A warning if a `dataset.json` applies to scans but not to their labels, and notes on ignore labels and regions.
    """
    applied_dataset_jsons = {}
    uncovered_directories = {}
    for case in cases:
        if not case.label_path:
            continue
        if dataset_json := _find_applicable_dataset_json(case.label_path, listed_files):
            applied_dataset_jsons[dataset_json.path] = dataset_json
            continue
        dataset_json = find_dataset_json(case.image_path.parent)
        if dataset_json and dataset_json.classes:
            uncovered_directories[dataset_json.path] = case.label_path.parent
    for path, directory in uncovered_directories.items():
        message = Message(
            "The class names and ignore label of {path} are not used for {directory}, which it does not cover.",
            path=path,
            directory=directory,
        )
        yield Finding("labels-not-described", "warning", message)
    for path, dataset_json in applied_dataset_jsons.items():
        if dataset_json.ignore_label is not None:
            message = Message(
                "{path} declares {value} as the ignore label, which adds no loss and is not scored.",
                path=path,
                value=dataset_json.ignore_label,
            )
            yield Finding("ignore-label", "note", message)
        if dataset_json.has_regions:
            message = Message(
                "{path} defines overlapping regions. Each is learned and scored without the regions "
                "inside it, and results have the values of 'regions_class_order'.",
                path=path,
            )
            yield Finding("regions", "note", message)


def check_channel_counts(
    cases: Sequence[Case], listed_files: ListedFiles, reported_case_names: set[str | None]
) -> Iterator[Finding]:
    """Compare each case's number of channels with the number that its `dataset.json` declares.

    Args:
        cases: The discovered cases. Ignored cases are not checked.
        listed_files: The result of `find_listed_files`.
        reported_case_names: The cases that already have a finding, and are not checked.

    Yields:
        An error for each case with too few or too many channels.
    """
    for case in cases:
        dataset_json = _find_applicable_dataset_json(case.image_path, listed_files)
        if not (dataset_json and dataset_json.channel_names):
            continue
        if case.role is Role.IGNORED or case.name in reported_case_names:
            continue
        expected_count = len(dataset_json.channel_names)
        actual_count = len(case.source.file_paths)
        if actual_count == 1 and expected_count > 1:  # the channels may be stacked along the fourth axis
            actual_count = count_frames(case.image_path, "image")
        if actual_count != expected_count:
            is_incomplete = actual_count < expected_count
            message = Message(
                "{dataset_json_path} declares the channels {channel_names}, but {path} has {actual_count}. {hint}",
                dataset_json_path=dataset_json.path,
                channel_names=", ".join(dataset_json.channel_names),
                path=case.image_path,
                actual_count=actual_count,
                hint=ErrorHint.ADD_MISSING_MODALITY if is_incomplete else "Remove the extra one, or correct that file.",
            )
            yield Finding("missing-sequence", "error", message, case.name)


def _find_applicable_dataset_json(path: Path, listed_files: ListedFiles) -> DatasetJson | None:
    return listed_files.dataset_json_by_path.get(path) or find_dataset_json(path.parent)


def _resolve_image_paths(entry: ListedCase, dataset_json: DatasetJson) -> Sequence[Path]:
    """Return all channel files of `entry`. nnU-Net v1 omits the channel suffix; other tools list only `_0000`."""
    image_path = entry.image_paths[0]
    channel_count = max(len(dataset_json.channel_names), 1)
    if len(entry.image_paths) > 1:
        return entry.image_paths
    if not image_path.exists():
        channel_paths = list_channel_paths(image_path, channel_count)
        return channel_paths if channel_paths[0].exists() else entry.image_paths
    if filenames.parse_channel_index(image_path) == 0 and channel_count > 1 and count_frames(image_path, "image") == 1:
        return list_channel_paths(filenames.remove_channel_suffix(image_path), channel_count)
    return entry.image_paths


def rebase_path(path: Path, directory: Path) -> Path:
    """Return the normalized `path` as a listing of `directory`, which may contain `..`, would spell it."""
    normalized_directory = normalize_path(directory)
    return directory / path.relative_to(normalized_directory) if path.is_relative_to(normalized_directory) else path
