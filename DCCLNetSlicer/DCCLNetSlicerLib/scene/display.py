"""Display of scans and segmentations in the slice views and the 3D view."""

import slicer

from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.scene import geometry, nodes
from DCCLNetSlicerLib.scene.nodes import BINARY_LABELMAP, Node

_LABEL_VOLUME_OPACITY = 0.5


def get_displayed_volume() -> Node | None:
    """Return the background volume of the first slice view, or None if there is none."""
    composite_node = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSliceCompositeNode")
    return slicer.mrmlScene.GetNodeByID(composite_node.GetBackgroundVolumeID() or "") if composite_node else None


def show_case(scan: Node, label: Node | None) -> None:
    """Show one case in the slice views. Other segmentations are hidden, because they would seem to belong to it.

    Args:
        scan: The volume to show as the background.
        label: A segmentation, labelmap or scalar volume to overlay, or None.
    """
    slicer_api.show_in_slice_views(scan)
    for node in nodes.list_segmentations():
        node.CreateDefaultDisplayNodes()
        node.SetDisplayVisibility(node is label)
    if not label:
        return
    if nodes.is_segmentation(label):
        _jump_to_segmentation_center(label)
    elif label.IsA("vtkMRMLLabelMapVolumeNode"):
        slicer.util.setSliceViewerLayers(label=label)
    else:
        slicer.util.setSliceViewerLayers(foreground=label, foregroundOpacity=_LABEL_VOLUME_OPACITY)


def show_in_3d(segmentation: Node) -> None:
    """Create the closed surfaces of `segmentation`, and show them centered in the 3D view."""
    segmentation.CreateClosedSurfaceRepresentation()
    segmentation.SetDisplayVisibility(True)
    segmentation.GetDisplayNode().SetVisibility3D(True)
    slicer_api.center_3d_view()


def _jump_to_segmentation_center(node: Node) -> None:
    """Move the slice views to the center of the bounding box of the first labelmap layer, unless it is empty."""
    segmentation = node.GetSegmentation()
    if not segmentation.ContainsRepresentation(BINARY_LABELMAP):
        return
    layer = segmentation.GetLayerDataObject(0, BINARY_LABELMAP)
    extent = [0] * 6
    if not layer or not slicer.vtkOrientedImageDataResample.CalculateEffectiveExtent(layer, extent):
        return
    i, j, k = ((extent[2 * axis] + extent[2 * axis + 1]) // 2 for axis in range(3))
    center_voxel = slicer.vtkOrientedImageData()
    center_voxel.CopyDirections(layer)
    center_voxel.SetSpacing(layer.GetSpacing())
    center_voxel.SetOrigin(layer.GetOrigin())
    center_voxel.SetExtent([i, i, j, j, k, k])
    center_ras = geometry.compute_grid_corners(center_voxel, geometry.get_transform_between(node, None)).mean(axis=0)
    slicer.vtkMRMLSliceNode.JumpAllSlices(slicer.mrmlScene, *center_ras, slicer.vtkMRMLSliceNode.OffsetJumpSlice)
