"""Read a complete scan: one frame of a file, or several modalities resampled to the grid of the first."""

from dataclasses import replace
from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.geometry.grid import GridMismatchError, resample_channel_to_grid
from dcclnet_core.io.image_reader import Volume, count_frames, has_constant_intensity, read_scan
from dcclnet_core.schemas.cases import ScanSource


def read_scan_source(source: ScanSource) -> Volume:
    """Read all modalities of a scan.

    Args:
        source: The files, the frame and the user's options that define the scan.

    Returns:
        The first modality, with the others in `extra_modalities` and the warnings of all files.

    Raises:
        InputError: A file cannot be read, or an additional modality is constant or not aligned with the first.
    """
    channel_sources: list[tuple[Path, int | None]]
    if source.has_stacked_modalities:
        frame_count = count_frames(source.image_path, "image")
        channel_sources = [(source.image_path, index + 1) for index in range(frame_count)]
    else:
        channel_sources = [(path, source.frame_number) for path in source.file_paths]
    reference = read_scan(*channel_sources[0])
    extra_modalities = []
    warnings = reference.warnings
    for path, frame_number in channel_sources[1:]:
        channel = read_scan(path, frame_number)
        warnings += channel.warnings
        if has_constant_intensity(channel):
            raise InputError(
                "constant-intensity",
                "The sequence {path} has the same value in every voxel. Export it again.",
                path=path,
            )
        try:
            extra_modalities.append(resample_channel_to_grid(channel.voxels, channel.grid, reference.grid))
        except GridMismatchError as error:
            raise InputError(
                "modality-grid-mismatch",
                "The sequence {path} is not aligned with {reference_path}: {cause}. Check that they are from the same "
                "examination, or register them.",
                path=path,
                reference_path=source.image_path,
                cause=error,
            ) from error
    grid = replace(reference.grid, scan_header=source.scan_header)
    modality = source.modality or reference.modality
    return replace(reference, grid=grid, extra_modalities=tuple(extra_modalities), modality=modality, warnings=warnings)
