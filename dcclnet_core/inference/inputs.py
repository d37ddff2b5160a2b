"""Discovery of the scans to segment, each with all modalities that the model takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dcclnet_core.data.discovery.channels import are_channel_groups, declares_multiple_modalities, group_channel_files
from dcclnet_core.data.discovery.dataset_yaml import read_dataset_file
from dcclnet_core.data.discovery.directory_scan import create_skipped_file_findings, is_scan, list_directory_contents
from dcclnet_core.data.discovery.mask_directories import find_unmarked_label_files
from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.file_index import DiscoveredFile
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.formatting import format_truncated_list


def find_scans(
    input_paths: Sequence[Path],
    output_directory: Path,
    modality_count: int,
    manifest: OutputManifest,
    on_event: EventCallback,
) -> dict[DiscoveredFile, ScanSource]:
    """List the scans to segment.

    Args:
        input_paths: Scan files, directories of scans, and dataset YAML files.
        output_directory: A directory that is not searched.
        modality_count: The number of modalities that the model takes.
        manifest: Identifies earlier results, which are skipped.
        on_event: Receives a `note` event for each group of skipped files.

    Returns:
        The source of each scan, by the file that its result is named after.

    Raises:
        InputError: There are no scans, or a directory has multimodal scans and `modality_count` is 1.
    """
    yaml_paths = [path for path in input_paths if path.suffix.lower() in filenames.YAML_EXTENSIONS]
    listed_scans = {file: source for path in yaml_paths for file, source in _list_dataset_scans(path)}
    contents_by_path = {
        path: list_directory_contents(path, excluded_paths=[output_directory])
        for path in input_paths
        if path not in yaml_paths
    }
    scan_files, skipped_paths = [], []
    for path, contents in contents_by_path.items():
        label_files = find_unmarked_label_files(contents.files)
        for file in contents.files:
            if path.is_file() or (is_scan(file) and file not in label_files and not manifest.has_entry(file.path)):
                scan_files.append(file)
            else:
                skipped_paths.append(file.path)
        if modality_count == 1 and path.is_dir():
            _require_single_modality(path, contents.files)
    if skipped_paths:
        paths = format_truncated_list(skipped_paths)
        on_event(Event("note", Message("Note: Skipped, as labels or earlier results: {paths}.", paths=paths)))
    for finding in create_skipped_file_findings(list(contents_by_path.values())):
        on_event(Event("note", Message("Note: {message}", message=finding.message)))

    scans = {file: ScanSource(file.path) for file in scan_files}
    if modality_count > 1:
        _merge_channel_files(scans, scan_files)
    if not (scans or listed_scans):
        raise InputError(
            "no-scans",
            "No scans were found in {paths}. {supported_formats}",
            paths=format_truncated_list(input_paths),
            supported_formats=filenames.SUPPORTED_SCANS_MESSAGE,
        )
    return listed_scans | scans


def _merge_channel_files(scans: dict[DiscoveredFile, ScanSource], files: Sequence[DiscoveredFile]) -> None:
    """Replace each complete group of channel files in `scans` by one multimodal scan."""
    for files_by_channel in group_channel_files(files):
        channels = sorted(files_by_channel)
        if channels != list(range(len(channels))):  # each file of an incomplete group is rejected when it is read
            continue
        first_file, *extra_files = (files_by_channel[channel] for channel in channels)
        extra_paths = tuple(scans.pop(file).image_path for file in extra_files)
        scans[first_file] = ScanSource(first_file.path, extra_modality_paths=extra_paths)


def _list_dataset_scans(yaml_path: Path) -> Iterator[tuple[DiscoveredFile, ScanSource]]:
    """Yield each case's scan with all of its frames, under an alias that names the result after the case."""
    for case in read_dataset_file(yaml_path).cases:
        name = filenames.remove_frame_suffix(case.name, case.frame_number)
        alias = yaml_path.parent / (name + (filenames.get_extension(case.image_path) or ".nrrd"))
        yield DiscoveredFile(case.image_path, yaml_path.parent, alias), replace(case.source, frame_number=None)


def _require_single_modality(directory: Path, files: Sequence[DiscoveredFile]) -> None:
    if are_channel_groups(group_channel_files(files)) or declares_multiple_modalities(directory):
        raise InputError(
            "modality-count-mismatch",
            "The scans in {directory} have several sequences each, but the model takes one. "
            "Pass the files of that sequence instead of their directory.",
            directory=directory,
        )
