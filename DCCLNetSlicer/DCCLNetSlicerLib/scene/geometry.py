"""Voxel grids of MRML nodes, their corner points, and the transforms between nodes. Points are in RAS millimeters."""

from itertools import product
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import NDArray

from DCCLNetSlicerLib.scene.nodes import Node, is_segmentation

_CORNER_TOLERANCE_MM = 0.01


def get_node_grid(node: Node) -> Any | None:
    """Return the voxel grid of a node, without applying its parent transform.

    Args:
        node: A volume or segmentation node.

    Returns:
        A `vtkOrientedImageData` without scalars, or None for a segmentation that has no reference geometry.
    """
    grid = slicer.vtkOrientedImageData()
    if is_segmentation(node):
        converter = slicer.vtkSegmentationConverter
        parameter_name = converter.GetReferenceImageGeometryParameterName()
        serialized_grid = node.GetSegmentation().GetConversionParameter(parameter_name)
        return grid if serialized_grid and converter.DeserializeImageGeometry(serialized_grid, grid, False) else None
    ijk_to_ras = vtk.vtkMatrix4x4()
    node.GetIJKToRASMatrix(ijk_to_ras)
    grid.SetExtent(node.GetImageData().GetExtent())
    grid.SetImageToWorldMatrix(ijk_to_ras)
    return grid


def get_transform_between(source: Node, target: Node | None) -> Any | None:
    """Return the transform between the local coordinates of two nodes.

    Args:
        source: The node whose coordinates are the input.
        target: The node whose coordinates are the output, or None for world coordinates.

    Returns:
        A `vtkGeneralTransform`, or None if both have the same parent transform.
    """
    source_parent = source.GetParentTransformNode()
    target_parent = target.GetParentTransformNode() if target else None
    if source_parent is target_parent:
        return None
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source_parent, target_parent, transform)
    return transform


def compute_grid_corners(grid: Any, transform: Any | None = None) -> NDArray[np.float64]:
    """Compute the corners of a grid, which lie half a voxel beyond its outermost voxel centers.

    Args:
        grid: A `vtkOrientedImageData`.
        transform: A VTK transform to apply to the corners, or None.

    Returns:
        The points, with shape (8, 3).
    """
    extent = grid.GetExtent()
    ijk_to_ras = vtk.vtkMatrix4x4()
    grid.GetImageToWorldMatrix(ijk_to_ras)
    index_bounds = [(extent[2 * axis] - 0.5, extent[2 * axis + 1] + 0.5) for axis in range(3)]
    corners = [ijk_to_ras.MultiplyPoint((*ijk, 1))[:3] for ijk in product(*index_bounds)]
    if transform:
        corners = [transform.TransformPoint(corner) for corner in corners]
    return np.array(corners)


def compute_world_corners(node: Node) -> NDArray[np.float64]:
    """Compute the corners of the grid of `node` in world coordinates, with shape (8, 3)."""
    return compute_grid_corners(get_node_grid(node), get_transform_between(node, None))


def are_corners_equal(first_corners: NDArray[np.float64], second_corners: NDArray[np.float64]) -> bool:
    """Return whether each of `first_corners` coincides with one of `second_corners`.

    The order is ignored, because Slicer reverses the slices of a left-handed volume when it loads one.
    """
    pairwise_distances = np.abs(first_corners[:, None] - second_corners).max(axis=2)
    return bool(pairwise_distances.min(axis=1).max() < _CORNER_TOLERANCE_MM)
