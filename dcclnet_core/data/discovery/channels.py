"""Group the channel files (MR sequences) of a scan, as nnU-Net and the Medical Segmentation Decathlon store them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from dcclnet_core.io.image_reader import count_frames, have_same_grid
from dcclnet_core.schemas import filenames
from dcclnet_core.storage.external.dataset_json import find_dataset_json
from dcclnet_core.storage.file_index import DiscoveredFile

_MAX_COMPARED_GROUP_COUNT = 5


def group_channel_files(scans: Iterable[DiscoveredFile]) -> list[dict[int, DiscoveredFile]]:
    """Group the `scans` whose names differ only in the suffix `_0000`, `_0001` etc., keyed by that channel index."""
    channel_groups: dict[Path, dict[int, DiscoveredFile]] = defaultdict(dict)
    for scan in scans:
        channel_index = filenames.parse_channel_index(scan.logical_path)
        if channel_index is not None:
            channel_groups[scan.without_channel_suffix.logical_path][channel_index] = scan
    return list(channel_groups.values())


def are_channel_groups(channel_groups: Sequence[dict[int, DiscoveredFile]]) -> bool:
    """Return whether numeric suffixes denote channels rather than patients.

    Args:
        channel_groups: The result of `group_channel_files`.

    Returns:
        True if several groups have channels 0 and 1, and these share a grid in each of the first few such groups.
        A single group may be a series of numbered patients.
    """
    pairs = [
        [channel_files[0].path, channel_files[1].path]
        for channel_files in channel_groups
        if {0, 1} <= channel_files.keys()
    ]
    return len(pairs) > 1 and all(
        have_same_grid((first_path, "image"), (second_path, "image"))
        for first_path, second_path in pairs[:_MAX_COMPARED_GROUP_COUNT]
    )


def list_channel_paths(base_path: Path, channel_count: int) -> list[Path]:
    """Return `base_path` with each of the first `channel_count` channel suffixes, starting at `_0000`."""
    return [
        base_path.with_name(f"{filenames.get_stem(base_path)}_{channel_index:04}{filenames.get_extension(base_path)}")
        for channel_index in range(channel_count)
    ]


def find_missing_channels(channel_files: dict[int, DiscoveredFile], channel_count: int) -> list[Path]:
    """Return the expected path of each channel below `channel_count` that `channel_files` lacks."""
    paths = list_channel_paths(next(iter(channel_files.values())).without_channel_suffix.logical_path, channel_count)
    return [path for channel_index, path in enumerate(paths) if channel_index not in channel_files]


def get_declared_channel_count(channel_files: dict[int, DiscoveredFile]) -> int:
    """Return how many channels a `dataset.json` declares for `channel_files`, or 0 if none applies to them."""
    path = next(iter(channel_files.values())).path
    dataset_json = find_dataset_json(path.parent)
    if not dataset_json:
        return 0
    channel_count = len(dataset_json.channel_names)
    # The Decathlon has no `file_ending`, and its numeric suffixes may denote patients.
    if dataset_json.file_ending or (channel_count > 1 and count_frames(path, "image") == 1):
        return channel_count
    return 0


def declares_multiple_modalities(data_path: Path) -> bool:
    """Return whether the `dataset.json` of the file or directory `data_path` declares several channels.

    The Decathlon stores these along the fourth axis of one file.
    """
    dataset_json = find_dataset_json(data_path if data_path.is_dir() else data_path.parent)
    return bool(dataset_json and len(dataset_json.channel_names) > 1)
