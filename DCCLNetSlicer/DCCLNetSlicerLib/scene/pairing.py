"""Pairing of the scene's label nodes with its scans. A label with conflicting evidence stays unpaired."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import infer_patient_id
from dcclnet_core.storage.file_index import DiscoveredFile, create_name_matcher
from DCCLNetSlicerLib.scene import geometry, nodes, sequences
from DCCLNetSlicerLib.scene.nodes import Node

_UNIQUE_SUFFIX_PATTERN = re.compile(r"_\d+$")  # Slicer appends this to make a node name unique.
_DEFAULT_LABEL_NAME_PATTERN = re.compile(r"(segmentation|seg|labels?|labelmap|mask)(_\d+)*(-\D*)?", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+")
# A number, or the cardiac phase ED or ES, in the result of `_tokenize_name`.
_SCAN_IDENTIFIER_PATTERN = re.compile(r"\d| e[ds] ")


@dataclass
class ScenePairing:
    """The result of `pair_scene_nodes`.

    Attributes:
        scans: The volumes that are not labels.
        labels_by_scan: The labels that match each scan. If there are several, the user must choose one.
        unmatched_labels: The labels that match no scan unambiguously.
        drafts: Predictions, which become labels only by the user's choice.
    """

    scans: list[Node]
    labels_by_scan: dict[Node, list[Node]] = field(default_factory=lambda: defaultdict(list))
    unmatched_labels: list[Node] = field(default_factory=list)
    drafts: list[Node] = field(default_factory=list)


def list_label_candidates(scene: Any = None) -> list[Node]:
    """List the nodes in `scene`, by default the main scene, that may be labels.

    Scalar volumes that are named like labels are included, because Slicer loads a label file as a scalar volume
    unless it recognizes the name or the user selects another type.
    """
    label_volumes = _find_label_volumes(nodes.list_volumes(scene))
    return [*nodes.list_segmentations(scene), *nodes.list_labelmaps(scene), *label_volumes]


def pair_scene_nodes(assigned_labels: Sequence[Node], scene: Any = None) -> ScenePairing:
    """Match each label in a scene to a scan.

    Args:
        assigned_labels: The labels that already belong to a row of the case table.
        scene: The MRML scene, or None for the main scene.

    Returns:
        The pairing. It omits `assigned_labels` and segmentations without segments.
    """
    label_candidates = list_label_candidates(scene)
    assigned_label_set = set(assigned_labels)
    all_labels = assigned_label_set.union(label_candidates)
    pairing = ScenePairing([volume for volume in nodes.list_volumes(scene) if volume not in all_labels])
    name_index = _NameIndex(pairing.scans)
    corners_by_scan = {scan: geometry.compute_world_corners(scan) for scan in pairing.scans}
    for label in label_candidates:
        if label in assigned_label_set or _is_segmentation_without_segments(label):
            continue
        if nodes.is_draft(label):
            pairing.drafts.append(label)
        elif scan := _find_matching_scan(label, name_index.find_scans(label), corners_by_scan):
            pairing.labels_by_scan[scan].append(label)
        else:
            pairing.unmatched_labels.append(label)
    return pairing


def infer_patient_names(scans: Sequence[Node], prefix: str = "") -> dict[Node, str]:
    """Infer each scan's patient from the subject hierarchy or, failing that, from the scan's name.

    Scans whose files have the same name, such as `p1/ct` and `p2/ct`, are distinguished by their directories.

    Args:
        scans: The volume nodes.
        prefix: Prepended to each scan's name, to distinguish it from scans of the same name in other scene bundles.

    Returns:
        The patient of each scan.
    """
    path_by_scan = {scan: _get_image_path(scan) for scan in scans}
    paths_by_filename = defaultdict(list)
    for path in path_by_scan.values():
        if path:
            paths_by_filename[path.anchor, path.name].append(path)  # Paths on different drives have no common parent.
    patient_by_scan = {}
    for scan, path in path_by_scan.items():
        name = nodes.get_display_name(scan)
        if path and len(paths_by_filename[path.anchor, path.name]) > 1:
            directories = [same_name_path.parent for same_name_path in paths_by_filename[path.anchor, path.name]]
            name = DiscoveredFile(path, Path(os.path.commonpath(directories))).name
        patient_by_scan[scan] = nodes.find_patient_name(scan) or infer_patient_id(prefix + name)
    return patient_by_scan


def _is_segmentation_without_segments(label: Node) -> bool:
    return nodes.is_segmentation(label) and not any(
        nodes.list_segments(frame) for frame in nodes.get_frames(label).values()
    )


def _find_matching_scan(label: Node, name_matches: list[Node], corners_by_scan: dict[Node, Any]) -> Node | None:
    """Find a label's scan by, in this order, reference volume, name, sequence browser and grid."""
    reference_volume = nodes.get_reference_volume(label)
    if reference_volume in corners_by_scan:
        named_scans = name_matches or [scan for scan in corners_by_scan if _contains_scan_name(label, scan)]
        for indicated_scans in (named_scans, nodes.find_editor_source_volumes(label)):
            if indicated_scans and reference_volume not in indicated_scans:
                return None
        return reference_volume
    if len(name_matches) == 1:
        return name_matches[0]
    candidate_scans = name_matches or list(corners_by_scan)
    browser_matches = [scan for scan in candidate_scans if sequences.has_same_sequence_browser(scan, label)]
    if len(browser_matches) == 1:
        return browser_matches[0]
    # A grid alone is weak evidence: different scans share one if their origin was lost, or if they are frames of one
    # series.
    label_grid = geometry.get_node_grid(label)
    if label_grid is None or not any(label_grid.GetOrigin()):
        return None
    label_corners = geometry.compute_world_corners(label)
    grid_matches = [
        scan for scan in candidate_scans if geometry.are_corners_equal(label_corners, corners_by_scan[scan])
    ]
    if len(grid_matches) != 1:
        return None
    scan = grid_matches[0]
    return scan if name_matches or _contains_scan_name(label, scan) or _has_generic_name(label) else None


class _NameIndex:
    """Applies the engine's file name matching to nodes: first to their storage paths, then to their names."""

    def __init__(self, scans: Sequence[Node]) -> None:
        self._matchers = []
        for describe_node in (_describe_by_storage_path, _describe_by_node_name):
            scans_by_file = defaultdict(list)
            for scan in scans:
                if scan_file := describe_node(scan):
                    scans_by_file[scan_file].append(scan)
            self._matchers.append((describe_node, create_name_matcher(list(scans_by_file)), scans_by_file))

    def find_scans(self, label: Node) -> list[Node]:
        """Return the scans whose name matches that of `label`, excluding `label` itself."""
        for describe_node, match_name, scans_by_file in self._matchers:
            label_file = describe_node(label)
            if label_file and (scan_files := match_name(label_file)):
                return [scan for scan_file in scan_files for scan in scans_by_file[scan_file] if scan is not label]
        return []


def _get_image_path(node: Node) -> Path | None:
    """Return the node's storage path if the engine recognizes its format."""
    path = nodes.get_storage_path(node)
    return path if path and filenames.get_file_format(path) else None


def _describe_by_storage_path(node: Node) -> DiscoveredFile | None:
    path = _get_image_path(node)
    return DiscoveredFile(path, Path(path.anchor)) if path else None


def _describe_by_node_name(node: Node) -> DiscoveredFile:
    """Represent the node's name as a file name, for the engine's name matching."""
    name = nodes.get_display_name(node)
    path = nodes.get_storage_path(node)
    # Slicer appends a number to the name of a label whose file is named like its scan's.
    if path and _UNIQUE_SUFFIX_PATTERN.sub("", name) == filenames.get_stem(path):
        name = filenames.get_stem(path)
    stem = re.sub(r"[/\\:]", "_", name.removesuffix(".seg"))
    return DiscoveredFile(Path(f"{stem}.nrrd"), Path())


def _find_label_volumes(volumes: Sequence[Node]) -> list[Node]:
    """Return the scalar volumes whose node name or storage path marks them as labels."""
    name_index = _NameIndex(volumes)

    def has_label_path(volume: Node) -> bool:
        path = nodes.get_storage_path(volume)
        if not path or not DiscoveredFile(path, path.parent.parent).is_label_candidate:
            return False
        if filenames.has_label_suffix(path):
            return True
        # A label directory is evidence only if a matching scan is stored in another directory.
        scan_paths = [nodes.get_storage_path(scan) for scan in name_index.find_scans(volume)]
        return any(scan_path and scan_path.parent != path.parent for scan_path in scan_paths)

    return [
        volume
        for volume in volumes
        if filenames.has_label_suffix(_describe_by_node_name(volume).path) or has_label_path(volume)
    ]


def _tokenize_name(node: Node) -> str:
    """Return the words and numbers of the node's name, each between spaces, so that `in` matches whole tokens."""
    name = filenames.normalize_name(_describe_by_node_name(node).path.stem)
    return "".join(f" {token} " for token in _TOKEN_PATTERN.findall(name))


def _contains_scan_name(label: Node, scan: Node) -> bool:
    scan_tokens = _tokenize_name(scan)
    return bool(scan_tokens) and scan_tokens in _tokenize_name(label)


def _has_generic_name(label: Node) -> bool:
    """Return whether the name refers to no particular scan, like `Segmentation_3` or `liver` and unlike `anna_gt`."""
    path = _describe_by_node_name(label).path
    if _DEFAULT_LABEL_NAME_PATTERN.fullmatch(path.stem):
        return True
    return not filenames.has_label_suffix(path) and not _SCAN_IDENTIFIER_PATTERN.search(_tokenize_name(label))
