"""Queries on MRML volume, segmentation and sequence nodes, and the detection of changes to them."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import slicer
import vtk

from dcclnet_core.schemas.label_classes import DRAFT_TAG

Node = Any
"""An MRML node. The MRML classes exist only inside Slicer, so they cannot be used in annotations."""
BINARY_LABELMAP = "Binary labelmap"
UNDER_REVIEW_ATTRIBUTE = "DCCLNet.UnderReview"
"""The attribute that marks a segmentation as awaiting acceptance. Its value is the hash of the scan."""


def _list_nodes(class_name: str, scene: Any) -> list[Node]:
    # `slicer.util.getNodesByClass` is not used, because it ignores its `scene` argument.
    collection = (scene or slicer.mrmlScene).GetNodesByClass(class_name)
    collection.UnRegister(None)  # The caller owns the collection.
    return list(collection)


def _list_selectable_nodes(class_name: str, scene: Any) -> list[Node]:
    return [node for node in _list_nodes(class_name, scene) if not node.GetHideFromEditors()]


def list_volumes(scene: Any = None) -> list[Node]:
    """List the non-hidden scalar volumes with image data in `scene`, by default the main scene.

    Subclasses of the scalar volume node, such as labelmap, color and diffusion volumes, are excluded.
    """
    class_name = "vtkMRMLScalarVolumeNode"
    volumes = _list_selectable_nodes(class_name, scene)
    return [volume for volume in volumes if volume.GetClassName() == class_name and volume.GetImageData()]


def list_labelmaps(scene: Any = None) -> list[Node]:
    """List the non-hidden labelmap volumes with image data in `scene`, by default the main scene."""
    return [node for node in _list_selectable_nodes("vtkMRMLLabelMapVolumeNode", scene) if node.GetImageData()]


def list_segmentations(scene: Any = None) -> list[Node]:
    """List the non-hidden segmentation nodes in `scene`, by default the main scene."""
    return _list_selectable_nodes("vtkMRMLSegmentationNode", scene)


def is_segmentation(node: Node) -> bool:
    """Return whether `node` is a segmentation node."""
    return bool(node.IsA("vtkMRMLSegmentationNode"))


def is_in_scene(node: Node) -> bool:
    """Return whether `node` belongs to a scene."""
    return node.GetScene() is not None


def get_display_name(source: Node | Path) -> str:
    """Return the name to show for `source`: a path's file name, or a node's name or else its ID."""
    if isinstance(source, Path):
        return source.name
    browser = find_sequence_browser(source) if source.GetAttribute("Sequences.BaseName") else None
    if browser:
        sequence = browser.GetSequenceNode(source)
        if browser.GetOverwriteProxyName(sequence):  # The proxy node is renamed for every frame.
            return get_display_name(sequence)
    return source.GetName() or source.GetID()


def get_storage_path(node: Node) -> Path | None:
    """Return the file that `node` was loaded from or saved to, or None if it has none."""
    storage_node = node.GetStorageNode()
    return Path(storage_node.GetFileName()) if storage_node and storage_node.GetFileName() else None


def list_segments(node: Node) -> list[Any]:
    """List the `vtkSegment` objects of the segmentation `node`, in order."""
    segmentation = node.GetSegmentation()
    return [segmentation.GetNthSegment(index) for index in range(segmentation.GetNumberOfSegments())]


def get_reference_volume(label: Node) -> Node | None:
    """Return the volume that Slicer has associated with the segmentation or labelmap `label`, or None."""
    if is_segmentation(label):
        return label.GetNodeReference(label.GetReferenceImageGeometryReferenceRole())
    return label.GetNodeReference("AssociatedNodeID")


def find_editor_source_volumes(label: Node) -> list[Node]:
    """Return the source volume of each Segment Editor in which `label` is selected.

    These can differ from the reference volume, which remains the first source volume even if that was a mistake.
    """
    editor_nodes = _list_nodes("vtkMRMLSegmentEditorNode", label.GetScene())
    volumes = [editor.GetSourceVolumeNode() for editor in editor_nodes if editor.GetSegmentationNode() is label]
    return [volume for volume in volumes if volume]


def find_scan_segmentations(scan: Node) -> list[Node]:
    """Return the segmentation nodes whose reference volume is `scan`, oldest first."""
    return [node for node in list_segmentations() if get_reference_volume(node) is scan]


def is_draft(node: Node) -> bool:
    """Return whether `node` is under review or contains a predicted segment."""
    return bool(node.GetAttribute(UNDER_REVIEW_ATTRIBUTE)) or has_draft_tag(node)


def has_draft_tag(node: Node) -> bool:
    """Return whether a model predicted any segment in any frame of `node`, even if it was edited afterward."""
    return is_segmentation(node) and any(
        segment.HasTag(DRAFT_TAG) for frame in get_frames(node).values() for segment in list_segments(frame)
    )


def find_latest_draft(scan: Node) -> Node | None:
    """Return the most recently added draft of `scan`, or None if it has none."""
    return next((node for node in reversed(find_scan_segmentations(scan)) if is_draft(node)), None)


def find_sequence_browser(node: Node) -> Node | None:
    """Return the sequence browser that uses `node` as a proxy node, or None."""
    browsers = _list_nodes("vtkMRMLSequenceBrowserNode", node.GetScene())
    return next((browser for browser in browsers if browser.IsProxyNodeID(node.GetID())), None)


def find_sequence_node(node: Node) -> Node | None:
    """Return the sequence whose proxy node is `node`, or None."""
    browser = find_sequence_browser(node)
    return browser.GetSequenceNode(node) if browser else None


def get_frames(node: Node) -> dict[str | None, Node]:
    """Return the data nodes of the sequence of `node` by index value, or `{None: node}` if it is not a proxy node."""
    sequence = find_sequence_node(node)
    if not sequence:
        return {None: node}
    item_numbers = range(sequence.GetNumberOfDataNodes())
    return {sequence.GetNthIndexValue(number): sequence.GetNthDataNode(number) for number in item_numbers}


def get_frame(node: Node, sequence_index: str | None) -> Node | None:
    """Return the node that holds one frame's data, regardless of the frame that is displayed.

    Args:
        node: A proxy node, or a node that is not part of a sequence.
        sequence_index: The index value of the frame, or None for `node` itself.

    Returns:
        The sequence's data node, which has no parent transform, or None if the sequence lacks that frame. If there
        is no sequence, `node`.
    """
    sequence = None if sequence_index is None else find_sequence_node(node)
    return sequence.GetDataNodeAtValue(sequence_index, True) if sequence else node


def find_patient_name(node: Node) -> str | None:
    """Return the name of the patient above `node` in the subject hierarchy, or None if there is none."""
    hierarchy = node.GetScene().GetSubjectHierarchyNode()
    item_id = hierarchy.GetItemByDataNode(node)
    if not item_id:
        return None
    patient_item_id = hierarchy.GetItemAncestorAtLevel(item_id, "Patient")
    return hierarchy.GetItemName(patient_item_id) if patient_item_id else None


def compute_change_token(node: Node, scan: Node | None = None, sequence_index: str | None = None) -> Hashable:
    """Compute a value that changes when a node is modified, without reading its voxels.

    Args:
        node: A volume or segmentation node.
        scan: The volume that `node` labels. If the two have different parent transforms, the token also covers the
            scan and both transforms.
        sequence_index: The index value of the frame, or None for the displayed frame.

    Returns:
        A token that can be compared within this Slicer session.
    """
    content_token = _compute_content_token(get_frame(node, sequence_index))
    if scan is None or scan.GetParentTransformNode() is node.GetParentTransformNode():
        return node.GetID(), content_token
    return (
        node.GetID(),
        content_token,
        compute_change_token(scan, None, sequence_index),
        _compute_transform_token(node),
        _compute_transform_token(scan),
    )


def _compute_content_token(frame: Node | None) -> Hashable:
    if frame is None:
        return None
    if is_segmentation(frame):
        representation_name = frame.GetSegmentation().GetSourceRepresentationName()
        return tuple(
            (
                segment.GetName(),
                segment.GetColor(),
                segment.GetTerminology(),
                _get_modified_time(segment.GetRepresentation(representation_name)),
            )
            for segment in list_segments(frame)
        )
    ijk_to_ras = vtk.vtkMatrix4x4()
    frame.GetIJKToRASMatrix(ijk_to_ras)
    return _get_modified_time(frame.GetImageData()), tuple(slicer.util.arrayFromVTKMatrix(ijk_to_ras).flat)


def _get_modified_time(data_object: Any) -> int:
    return data_object.GetMTime() if data_object else 0


def _compute_transform_token(node: Node) -> Hashable:
    transform_node = node.GetParentTransformNode()
    return (transform_node.GetID(), transform_node.GetTransformToWorldMTime()) if transform_node else None
