"""The output path of each prediction, and the checks that prevent overwriting any file of the user."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import count_frames
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.storage.file_index import DiscoveredFile
from dcclnet_core.storage.output_manifest import OutputManifest

OutputFormat = Literal["same", "seg.nrrd"]


class InferenceTask(NamedTuple):
    """Pairs a scan with the file to write its prediction to."""

    source: ScanSource
    output_path: Path


def create_inference_tasks(
    scans: Mapping[DiscoveredFile, ScanSource],
    output_directory: Path,
    output_format: OutputFormat,
    manifest: OutputManifest,
) -> list[InferenceTask]:
    """Assign an output path to each scan, and check all paths before anything is written.

    Args:
        scans: The result of `find_scans`. A scan that is listed twice is segmented once, under its first name.
        output_directory: The directory in which the input's subdirectories are reproduced.
        output_format: `same` for each scan's format, or `seg.nrrd` for Slicer segmentations.
        manifest: Identifies earlier results, which may be replaced.

    Returns:
        One task per scan, or per frame if a 4D scan is written as Slicer segmentations.

    Raises:
        InputError: An output would overwrite an input, another output, or a file that must not be replaced.
    """
    first_files: dict[ScanSource, DiscoveredFile] = {}
    for file, source in scans.items():
        first_files.setdefault(source, file)
    tasks = [
        task
        for source, file in first_files.items()
        for task in _create_scan_tasks(file, source, output_directory, output_format)
    ]
    _require_no_conflicts(tasks, manifest)
    return tasks


def _create_scan_tasks(
    file: DiscoveredFile, source: ScanSource, output_directory: Path, output_format: OutputFormat
) -> Iterator[InferenceTask]:
    directory = output_directory.joinpath(*file.directory_names)
    if output_format == "same":
        yield InferenceTask(source, directory / file.logical_path.name)
        return
    stem = filenames.get_stem(file.logical_path)
    frame_count = 1 if source.has_stacked_modalities else count_frames(source.image_path, "image")
    if frame_count == 1:
        yield InferenceTask(source, directory / f"{stem}{filenames.SEGMENTATION_EXTENSION}")
        return
    # A Slicer segmentation has one frame, so a 4D scan gets a directory with one file per frame.
    for frame_number in range(1, frame_count + 1):
        name = f"{filenames.append_frame_suffix(stem, frame_number)}{filenames.SEGMENTATION_EXTENSION}"
        yield InferenceTask(replace(source, frame_number=frame_number), directory / stem / name)


def require_replaceable(output_path: Path, scan_path: Path, manifest: OutputManifest) -> None:
    """Check that `output_path` does not exist, or is an unedited result for `scan_path` according to `manifest`.

    Raises:
        InputError: Writing `output_path` would lose a file.
    """
    if not output_path.exists():
        return
    if not manifest.has_entry(output_path):
        reason = "was not written by this command"
    elif not manifest.is_unedited_output(output_path):
        reason = "has been edited since it was written"
    elif not manifest.is_output_of_scan(output_path, scan_path):
        reason = Message("is the result for another scan than {scan_path}", scan_path=scan_path)
    else:
        return
    raise InputError(
        "output-exists",
        "{path} {reason}, and will not be overwritten. Move it, or specify another directory with --out.",
        path=output_path,
        reason=reason,
    )


def _require_no_conflicts(tasks: Sequence[InferenceTask], manifest: OutputManifest) -> None:
    input_paths = {path.resolve() for task in tasks for path in task.source.file_paths}
    scan_paths_by_output: dict[str, Path] = {}
    for source, output_path in tasks:
        scan_path = source.image_path
        if output_path.resolve() in input_paths:
            raise InputError(
                "output-overwrites-input",
                "The result for {scan_path} would overwrite the input {path}. Specify another directory with --out.",
                scan_path=scan_path,
                path=output_path,
            )
        # On Windows and macOS, names that differ only in case refer to the same file.
        first_scan_path = scan_paths_by_output.setdefault(filenames.normalize_name(str(output_path)), scan_path)
        if first_scan_path != scan_path:
            raise InputError(
                "duplicate-output-path",
                "The results for {first_scan_path} and {scan_path} would both be {path}. "
                "Pass the directory that contains both, rename one, or segment them into different directories.",
                first_scan_path=first_scan_path,
                scan_path=scan_path,
                path=output_path,
            )
        require_replaceable(output_path, scan_path, manifest)
