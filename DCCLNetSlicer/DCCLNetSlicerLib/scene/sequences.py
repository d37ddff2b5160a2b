"""Slicer sequences (time series): frame names, annotated frames, and results that are synchronized with a scan."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import slicer
from vtk.util.numpy_support import vtk_to_numpy

from dcclnet_core.schemas.filenames import append_frame_suffix
from DCCLNetSlicerLib.scene import node_reader, nodes
from DCCLNetSlicerLib.scene.nodes import BINARY_LABELMAP, Node


def get_frame_names(scan: Node) -> dict[str | None, str]:
    """Return the case name of each frame of `scan` by index value, or an empty mapping if it has only one frame."""
    frames = nodes.get_frames(scan)
    if len(frames) <= 1:
        return {}
    scan_name = nodes.get_display_name(scan)
    return {
        sequence_index: append_frame_suffix(scan_name, frame_number)
        for frame_number, sequence_index in enumerate(frames, 1)
    }


def has_same_sequence_browser(scan: Node, label: Node) -> bool:
    """Return whether `scan` and `label` are proxy nodes of the same sequence browser."""
    browser = nodes.find_sequence_browser(scan)
    return browser is not None and browser is nodes.find_sequence_browser(label)


def group_annotated_frames(label: Node) -> list[list[str | None]]:
    """Group the non-empty frames of a label by identical content.

    Slicer copies a segmentation into each frame that is merely displayed, so only the user knows which frame of a
    group was annotated.

    Args:
        label: A segmentation or labelmap node.

    Returns:
        The index values of each group. The index value is None if `label` is not a sequence.
    """
    indices_by_content = defaultdict(list)
    for sequence_index, frame in nodes.get_frames(label).items():
        if content_key := _compute_content_key(frame):
            indices_by_content[content_key].append(sequence_index)
    return list(indices_by_content.values())


def get_displayed_frame_index(scan: Node) -> str | None:
    """Return the index value of the displayed frame of `scan`, or None if it is not a sequence."""
    browser = nodes.find_sequence_browser(scan)
    return browser.GetMasterSequenceNode().GetNthIndexValue(browser.GetSelectedItemNumber()) if browser else None


def show_frame(scan: Node, sequence_index: str) -> None:
    """Display the frame of `scan` with the index value `sequence_index`, if `scan` is a sequence."""
    if browser := nodes.find_sequence_browser(scan):
        item_number = browser.GetMasterSequenceNode().GetItemNumberFromIndexValue(sequence_index, False)
        browser.SetSelectedItemNumber(item_number)


def add_result_frame(result: Node, scan: Node, sequence_index: str, existing_result: Node | None) -> Node:
    """Store one frame's result in a segmentation sequence that is synchronized with the scan.

    Args:
        result: The frame's segmentation node. It becomes the proxy node of a new sequence, or is removed.
        scan: The proxy node of the scan's sequence.
        sequence_index: The index value of the frame.
        existing_result: The proxy node of the sequence to extend. If it is None or deleted, a sequence is created.

    Returns:
        The proxy node of the result sequence.
    """
    browser = nodes.find_sequence_browser(scan)
    assert browser is not None
    sequences_logic = slicer.modules.sequences.logic()
    result_sequence = None
    if existing_result and nodes.is_in_scene(existing_result):
        result_sequence = nodes.find_sequence_node(existing_result)
    if result_sequence:
        result_sequence.SetDataNodeAtValue(result, sequence_index)
        node_reader.remove_node(result)
        sequences_logic.UpdateProxyNodesFromSequences(browser)
        return existing_result

    master_sequence = browser.GetMasterSequenceNode()
    result_sequence = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode", result.GetName())
    result_sequence.SetIndexName(master_sequence.GetIndexName())
    result_sequence.SetIndexUnit(master_sequence.GetIndexUnit())
    result_sequence.SetIndexType(master_sequence.GetIndexType())
    result_sequence.SetDataNodeAtValue(result, sequence_index)
    browser.AddProxyNode(result, result_sequence, False)
    # A frame without a result must be empty, and not show the result of another frame.
    browser.SetMissingItemMode(result_sequence, browser.MissingItemSetToDefault)
    # Update the proxy node before enabling saving, or this result would be saved into the displayed frame.
    sequences_logic.UpdateProxyNodesFromSequences(browser)
    browser.SetSaveChanges(result_sequence, True)
    sequences_logic.UpdateProxyNodesFromSequences(browser)
    return result


def _compute_content_key(frame: Node) -> Hashable:
    """Return a tuple that is equal for frames with identical labelmaps, and empty if nothing is annotated."""
    if nodes.is_segmentation(frame):
        segmentation = frame.GetSegmentation()
        if not segmentation.ContainsRepresentation(BINARY_LABELMAP):  # Surfaces and contours are compared by identity.
            return tuple(nodes.list_segments(frame))
        layer_indices = range(segmentation.GetNumberOfLayers(BINARY_LABELMAP))
        images = [segmentation.GetLayerDataObject(layer_index, BINARY_LABELMAP) for layer_index in layer_indices]
    else:
        images = [frame.GetImageData()]
    image_keys = []
    for image in images:
        if image and image.GetNumberOfPoints():
            voxels = vtk_to_numpy(image.GetPointData().GetScalars())
            if voxels.any():
                image_keys.append((image.GetExtent(), hashlib.sha256(voxels).digest()))
    return tuple(image_keys)
