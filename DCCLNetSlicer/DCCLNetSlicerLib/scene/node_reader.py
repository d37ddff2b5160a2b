"""Loading of the engine's files as MRML nodes, and the creation and removal of nodes."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import slicer

from dcclnet_core.errors import EngineError
from dcclnet_core.schemas.label_classes import LabelClass, get_class_colors
from DCCLNetSlicerLib.scene import geometry
from DCCLNetSlicerLib.scene.nodes import Node, get_display_name
from DCCLNetSlicerLib.scene.source_files import store_source_header

# These two flags are from vtkSlicerVolumesLogic::LoadOptions.
_LOAD_SINGLE_FILE = 4
_LOAD_AUTO_WINDOW_LEVEL = 8
# The uncertainty overlay is transparent below the threshold and has full intensity from the saturation value.
_UNCERTAINTY_THRESHOLD_PERCENT = 25
_UNCERTAINTY_SATURATION_PERCENT = 60
_ORIGINAL_CORNERS_ATTRIBUTE = "DCCLNet.Box"
_WARNING_ATTRIBUTE = "DCCLNet.Caution"


def load_scan(path: Path, name: str) -> Node:
    """Load a file as a volume node that records its original geometry and has no storage node.

    Args:
        path: The image file. Other files in its directory are not read as further slices.
        name: The node name.

    Returns:
        The new volume node.

    Raises:
        EngineError: Slicer could not load the file.
    """
    load_options = _LOAD_SINGLE_FILE | _LOAD_AUTO_WINDOW_LEVEL
    volume = slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, load_options)
    _require_loaded(volume, name)
    _remove_storage_node(volume)
    corners = geometry.compute_grid_corners(geometry.get_node_grid(volume))
    volume.SetAttribute(_ORIGINAL_CORNERS_ATTRIBUTE, json.dumps(corners.tolist()))
    store_source_header(volume, path)
    return volume


def has_original_geometry(scan: Node) -> bool:
    """Return whether `scan` was loaded by `load_scan` and its grid still has the same corners."""
    corners_json = scan.GetAttribute(_ORIGINAL_CORNERS_ATTRIBUTE)
    if not corners_json:
        return False
    current_corners = geometry.compute_grid_corners(geometry.get_node_grid(scan))
    return geometry.are_corners_equal(np.array(json.loads(corners_json)), current_corners)


def load_result(path: Path, scan: Node, warning_text: str) -> Node:
    """Load a prediction as a segmentation node that is named after its scan.

    Args:
        path: The segmentation file.
        scan: The volume that was segmented.
        warning_text: The engine's warnings, if any. They are stored in the node, and so are saved with the scene.

    Returns:
        The new segmentation node.

    Raises:
        EngineError: Slicer could not load the file.
    """
    node = load_segmentation(path, f"{get_display_name(scan)} result", scan)
    node.SetAttribute(_WARNING_ATTRIBUTE, warning_text or None)
    return node


def get_result_warning(result: Node) -> str:
    """Return the warning text that `load_result` stored in `result`, or an empty string."""
    return result.GetAttribute(_WARNING_ATTRIBUTE) or ""


def load_segmentation(path: Path, name: str, scan: Node) -> Node:
    """Load a file as a segmentation node that has no storage node.

    Args:
        path: The segmentation file, in the local coordinates of `scan`.
        name: The node name. A number is appended if it is taken.
        scan: The reference volume, whose parent transform the segmentation receives.

    Returns:
        The new segmentation node.

    Raises:
        EngineError: Slicer could not load the file.
    """
    unique_name = slicer.mrmlScene.GenerateUniqueName(name)
    node = slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(path), True, unique_name)
    _require_loaded(node, name)
    _remove_storage_node(node)
    _attach_to_scan(node, scan)
    return node


def create_segmentation(scan: Node, classes: Sequence[LabelClass]) -> Node:
    """Create and return a segmentation node for `scan`, with an empty segment for each of `classes`."""
    name = slicer.mrmlScene.GenerateUniqueName(f"{get_display_name(scan)} outline")
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    _attach_to_scan(node, scan)
    segmentation = node.GetSegmentation()
    for label_class, color in zip(classes, get_class_colors(classes), strict=True):
        segment = segmentation.GetSegment(segmentation.AddEmptySegment("", label_class.display_name, color[:3]))
        if label_class.terminology:
            segment.SetTerminology(label_class.terminology)
    return node


def load_uncertainty_overlay(path: Path, scan: Node) -> Node:
    """Load an uncertainty map as a magenta overlay.

    Args:
        path: An image with values from 0 to 100, in the local coordinates of `scan`.
        scan: The volume whose parent transform the overlay receives.

    Returns:
        A volume node that is not saved with the scene. It is hidden from node lists, so it is not taken for a scan.

    Raises:
        EngineError: Slicer could not load the file.
    """
    overlay = load_scan(path, f"{get_display_name(scan)} uncertainty")
    overlay.SetHideFromEditors(True)
    overlay.SetAndObserveTransformNodeID(scan.GetTransformNodeID())
    overlay.SetSaveWithScene(False)
    display_node = overlay.GetDisplayNode()
    display_node.SetSaveWithScene(False)
    display_node.SetAndObserveColorNodeID("vtkMRMLColorTableNodeMagenta")
    display_node.SetAutoWindowLevel(False)
    display_node.SetWindowLevelMinMax(0, _UNCERTAINTY_SATURATION_PERCENT)
    display_node.SetThreshold(_UNCERTAINTY_THRESHOLD_PERCENT, 100)
    display_node.SetApplyThreshold(True)
    return overlay


def remove_node(node: Node) -> None:
    """Remove `node` and its display nodes from the scene, skipping those that are already removed."""
    display_nodes = [node.GetNthDisplayNode(index) for index in range(node.GetNumberOfDisplayNodes())]
    for node_to_remove in (node, *display_nodes):
        if node_to_remove and node_to_remove.GetScene():
            slicer.mrmlScene.RemoveNode(node_to_remove)


def _attach_to_scan(segmentation_node: Node, scan: Node) -> None:
    """Give a segmentation the scan's parent transform, reference geometry and subject hierarchy parent."""
    segmentation_node.CreateDefaultDisplayNodes()
    # The transform must be set first, or Slicer applies it to the reference geometry.
    segmentation_node.SetAndObserveTransformNodeID(scan.GetTransformNodeID())
    segmentation_node.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    segmentation_item_id = hierarchy.GetItemByDataNode(segmentation_node)
    scan_item_id = hierarchy.GetItemByDataNode(scan)
    if segmentation_item_id and scan_item_id:
        hierarchy.SetItemParent(segmentation_item_id, hierarchy.GetItemParent(scan_item_id))


def _require_loaded(node: Node | None, name: str) -> None:
    if node is None:
        raise EngineError("node-load-failed", "Slicer could not load {name}. Its error log has the reason.", name=name)


def _remove_storage_node(node: Node) -> None:
    """Detach a node from its file, so that Slicer's Save dialog never defaults to a path in the workspace."""
    storage_node = node.GetStorageNode()
    node.SetAndObserveStorageNodeID(None)
    slicer.mrmlScene.RemoveNode(storage_node)
