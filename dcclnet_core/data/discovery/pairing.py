"""Pair label files with scans by file name, directory and grid."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dcclnet_core.data.discovery.channels import (
    are_channel_groups,
    find_missing_channels,
    get_declared_channel_count,
    group_channel_files,
)
from dcclnet_core.io.image_reader import ContentKind, count_frames, have_same_grid
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.file_index import DiscoveredFile, create_name_matcher, list_mask_paths
from dcclnet_core.utils.formatting import format_truncated_list


@dataclass
class ScanLabelPairing:
    """Holds scans, their labels, and the findings from pairing them."""

    scans: dict[DiscoveredFile, tuple[Path, ...]]
    """Maps the first channel of each scan to the paths of its other channels."""
    labels: dict[DiscoveredFile, dict[int | None, Path]] = field(default_factory=lambda: defaultdict(dict))
    """The label paths by scan and frame number. The frame number None denotes the entire file."""
    findings: list[Finding] = field(default_factory=list)


def pair_scans_with_labels(scans: Sequence[DiscoveredFile], labels: Sequence[DiscoveredFile]) -> ScanLabelPairing:
    """Merge channel files into scans, and assign each label to one scan or frame.

    Args:
        scans: The scan files. If a label matches several, those with the root of the first scan take precedence.
        labels: The label files and mask directories.

    Returns:
        The pairing, with an error for each missing channel and each unmatched, ambiguous or duplicate label.
    """
    pairing = _merge_channel_files(scans, labels)
    finder = ScanFinder(list(pairing.scans))
    label_paths_by_target: dict[tuple[DiscoveredFile, int | None], list[Path]] = defaultdict(list)
    for label in labels:
        matches, frame_number = finder.find_scans(label)
        # Scans in the data directory take precedence over those in the unlabeled directory.
        matches = [scan for scan in matches if scan.root == scans[0].root] or matches
        if frame_number == 0:
            message = Message(
                "{path} names frame 0, but frames count from 1. Add 1 to the number in each label's name.",
                path=label.path,
            )
            pairing.findings.append(Finding("label-frame", "error", message))
        elif len(matches) == 1:
            label_paths_by_target[matches[0], frame_number].append(label.path)
        elif matches:
            message = Message(
                "{path} matches several scans: {scan_paths}. {hint}",
                path=label.path,
                scan_paths=format_truncated_list([scan.path for scan in matches]),
                hint=ErrorHint.RESOLVE_AMBIGUOUS_PAIRING,
            )
            pairing.findings.append(Finding("ambiguous-label", "error", message))
        else:
            message = Message(
                "{path} has no scan of the same name. {hint}", path=label.path, hint=ErrorHint.RESOLVE_UNPAIRED_LABEL
            )
            pairing.findings.append(Finding("label-without-scan", "error", message))
    for (scan, frame_number), label_paths in label_paths_by_target.items():
        pairing.labels[scan][frame_number] = label_paths[0]
        if len(label_paths) > 1:
            message = Message(
                "{path} has several labels: {label_paths}. {hint}",
                path=scan.path,
                label_paths=format_truncated_list(label_paths),
                hint=ErrorHint.RESOLVE_AMBIGUOUS_PAIRING,
            )
            pairing.findings.append(Finding("several-labels", "error", message, scan.name))
    return pairing


def _merge_channel_files(scans: Sequence[DiscoveredFile], labels: Sequence[DiscoveredFile]) -> ScanLabelPairing:
    """Return a pairing without labels, in which the channel files of each scan are merged.

    `x_0000` and `x_0001` are two patients if a label is named `x_0001`, and two channels if a label is named `x`.
    """
    pairing = ScanLabelPairing(dict.fromkeys(scans, ()))
    channel_groups = group_channel_files(scans)
    find_labels = create_name_matcher(labels)
    if any(find_labels(scan) for group in channel_groups for index, scan in group.items() if index > 0):
        return pairing
    labeled_groups = [
        group for group in channel_groups if find_labels(next(iter(group.values())).without_channel_suffix)
    ]
    if are_channel_groups(channel_groups):  # labels may also be named after the first channel
        labeled_groups += [group for group in channel_groups if 0 in group and find_labels(group[0])]
    inferred_count = max((index for group in labeled_groups for index in group), default=0) + 1
    for group in channel_groups:
        declared_count = get_declared_channel_count(group)
        if not declared_count and inferred_count == 1:
            continue
        first_channel, *extra_channels = (group[index] for index in sorted(group))
        pairing.scans[first_channel] = tuple(channel.path for channel in extra_channels)
        for channel in extra_channels:
            del pairing.scans[channel]
        if missing_paths := find_missing_channels(group, declared_count or inferred_count):
            message = Message(
                "{path} lacks a sequence that {evidence}: {missing_paths}. {hint}",
                path=first_channel.path,
                evidence="dataset.json declares" if declared_count else "others have",
                missing_paths=format_truncated_list(missing_paths),
                hint=ErrorHint.ADD_MISSING_MODALITY,
            )
            pairing.findings.append(Finding("missing-sequence", "error", message, first_channel.name))
    return pairing


class ScanFinder:
    """Finds the scans that a label may belong to.

    Args:
        scans: The candidate scans, or predictions, which are named like their scans.
        content: Whether `scans` are read as images or as labels.
    """

    def __init__(self, scans: Sequence[DiscoveredFile], content: ContentKind = "image") -> None:
        self._content = content
        self._match_name = create_name_matcher(scans)
        self._scans_by_base_file = {scan.without_channel_suffix: scan for scan in scans}
        self._match_base_name = create_name_matcher(list(self._scans_by_base_file))
        self._scans_by_directory: dict[tuple[str, ...], list[DiscoveredFile]] = defaultdict(list)
        for scan in scans:
            directory_names = tuple(map(filenames.normalize_name, scan.case_directory_names))
            for depth in range(len(directory_names) + 1):
                self._scans_by_directory[directory_names[:depth]].append(scan)

    def find_scans(self, label: DiscoveredFile) -> tuple[list[DiscoveredFile], int | None]:
        """Match a label by name, then by name without channel or frame suffix, then by directory.

        Args:
            label: A label file or mask directory.

        Returns:
            The matching scans, and the frame number in the label's name if they are 4D scans, or else None.
        """
        matches = self._match_name(label) or [self._scans_by_base_file[file] for file in self._match_base_name(label)]
        if matches:
            return matches, None
        key = filenames.get_pairing_key(label.logical_path)
        stem, frame_number = filenames.split_frame_suffix(key)
        if frame_number is not None:
            matches = self._find_4d_scans(label, stem)
            if matches:
                return matches, frame_number
        return self._find_scans_by_directory(label, key), None

    def _find_4d_scans(self, label: DiscoveredFile, stem: str) -> list[DiscoveredFile]:
        parent = label.path.parent
        directories = [parent]
        # `segment` writes the frames of a result to a directory that is named after the scan.
        if filenames.normalize_name(parent.name) == stem and parent != label.root:
            directories.append(parent.parent)
        alias_paths = [directory / f"{name}.nii" for directory in directories for name in (stem, f"{stem}_4d")]
        matches = dict.fromkeys(
            scan for alias_path in alias_paths for scan in self._match_name(replace(label, alias_path=alias_path))
        )
        return [scan for scan in matches if count_frames(scan.path, self._content) > 1]

    def _find_scans_by_directory(self, label: DiscoveredFile, key: str) -> list[DiscoveredFile]:
        """Match a label whose `key` is empty or names a patient directory. Scans on its grid take precedence."""
        directory_names = tuple(map(filenames.normalize_name, label.case_directory_names))
        if key and directory_names[-1:] != (key,):
            directory_names += (key,)
        candidates = self._scans_by_directory.get(directory_names, [])
        if len(candidates) < 2:
            return candidates
        label_path = list_mask_paths(label.path)[0] if label.is_mask_directory else label.path
        matches = [scan for scan in candidates if have_same_grid((scan.path, self._content), (label_path, "label"))]
        return matches or candidates
