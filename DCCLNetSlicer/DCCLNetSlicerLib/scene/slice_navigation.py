"""Mapping between the engine's slice indices and Slicer's slice views and segmentation voxels."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import NDArray
from vtk.util.numpy_support import vtk_to_numpy

from DCCLNetSlicerLib.scene import geometry
from DCCLNetSlicerLib.scene.nodes import Node

_LPS_TO_RAS = np.diag([-1, -1, 1, 1])
_SUPERIOR_AXIS = 2
# A view is parallel to the slices if points this far apart in its plane differ by less than the tolerance in index.
_PROBE_DISTANCE_MM = 30
_PARALLEL_TOLERANCE_SLICES = 0.2
_CORNER_TOLERANCE_MM = 0.2


class SliceNavigator:
    """Locates the slices of a scan, as the engine indexes them, in the red slice view and in segmentations.

    Args:
        scan: The volume node.
        index_to_lps: The 3x4 matrix from the engine's (slice, row, column, 1) to the scan's local LPS millimeters.
    """

    def __init__(self, scan: Node, index_to_lps: Sequence[Sequence[float]]) -> None:
        self._scan = scan
        self._index_to_ras = _LPS_TO_RAS @ np.array([*index_to_lps, (0, 0, 0, 1)])
        self._ras_to_slice_index = np.linalg.inv(self._index_to_ras)[0]

    def matches_scan_geometry(self, slice_count: int) -> bool:
        """Return whether both ends of a stack of `slice_count` slices still coincide with corners of the scan."""
        end_points = [(self._index_to_ras @ (index - 0.5, -0.5, -0.5, 1))[:3] for index in (0, slice_count)]
        corners = geometry.compute_grid_corners(geometry.get_node_grid(self._scan))
        return all(np.abs(corners - point).max(axis=1).min() < _CORNER_TOLERANCE_MM for point in end_points)

    def get_displayed_slice_index(self) -> int | None:
        """Return the red view's slice index, possibly out of range, or None if it is not parallel to the slices."""
        return self._compute_slice_index(_get_red_slice_node())

    def jump_to_voxel(self, voxel_index: Sequence[int]) -> None:
        """Make the red view parallel to the slices, and center all views on `voxel_index` (slice, row, column)."""
        red_slice_node = _get_red_slice_node()
        if red_slice_node and self.get_displayed_slice_index() is None:
            # A view that is already parallel to the slices receives the red view's current orientation.
            for slice_node in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
                if self._compute_slice_index(slice_node) is not None:
                    _set_slice_to_ras(slice_node, slicer.util.arrayFromVTKMatrix(red_slice_node.GetSliceToRAS()))
            _set_slice_to_ras(red_slice_node, self._compute_slice_to_ras(voxel_index))
        center = self._convert_index_to_world(voxel_index)
        slicer.vtkMRMLSliceNode.JumpAllSlices(slicer.mrmlScene, *center, slicer.vtkMRMLSliceNode.CenteredJumpSlice)

    def erase_other_slices(self, segmentation: Any, slice_indices: Collection[int]) -> None:
        """Erase, in place, every voxel of a segmentation that is outside the specified slices.

        Args:
            segmentation: A `vtkSegmentation` of binary labelmaps, on any grid in the scan's local coordinates.
            slice_indices: The engine's indices of the slices to preserve.
        """
        for layer_index in range(segmentation.GetNumberOfLayers()):
            layer = segmentation.GetLayerDataObject(layer_index)
            if not layer.GetNumberOfPoints():
                continue
            ijk_to_ras = vtk.vtkMatrix4x4()
            layer.GetImageToWorldMatrix(ijk_to_ras)
            # The slice index is an affine function of the layer's IJK index.
            i_step, j_step, k_step, offset = self._ras_to_slice_index @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)
            min_i, max_i, min_j, max_j, min_k, _ = layer.GetExtent()
            j, i = np.ogrid[min_j : max_j + 1, min_i : max_i + 1]
            voxels = vtk_to_numpy(layer.GetPointData().GetScalars()).reshape(layer.GetDimensions()[::-1])
            for k, plane in enumerate(voxels, min_k):
                if plane.any():
                    voxel_slice_indices = np.rint(offset + i_step * i + j_step * j + k_step * k)
                    plane *= np.isin(voxel_slice_indices, list(slice_indices))
            layer.Modified()

    def _convert_index_to_world(self, voxel_index: Sequence[int] | NDArray) -> NDArray[np.float64]:
        point = (self._index_to_ras @ (*voxel_index, 1))[:3]
        scan_to_world = geometry.get_transform_between(self._scan, None)
        return np.array(scan_to_world.TransformPoint(point)) if scan_to_world else point

    def _compute_slice_to_ras(self, voxel_index: Sequence[int]) -> NDArray[np.float64]:
        """Compute the 4x4 matrix of a view that shows the voxel's slice."""
        center = self._convert_index_to_world(voxel_index)
        row_step = self._convert_index_to_world(np.add(voxel_index, (0, 1, 0))) - center
        column_step = self._convert_index_to_world(np.add(voxel_index, (0, 0, 1))) - center
        # In coronal and sagittal slices the row index increases toward the head, which belongs at the top of the view.
        view_up = row_step if np.abs(row_step).argmax() == _SUPERIOR_AXIS else -row_step
        normal = np.cross(column_step, view_up)
        axes = [axis / np.linalg.norm(axis) for axis in (column_step, np.cross(normal, column_step), normal)]
        return np.vstack([np.column_stack([*axes, center]), (0, 0, 0, 1)])

    def _compute_slice_index(self, slice_node: Node | None) -> int | None:
        """Return the slice index of a view's plane, or None if the view is missing or not parallel to the slices."""
        if not slice_node:
            return None
        probe_offsets = ((0, 0), (_PROBE_DISTANCE_MM, 0), (0, _PROBE_DISTANCE_MM))
        points = [slice_node.GetSliceToRAS().MultiplyPoint((x, y, 0, 1))[:3] for x, y in probe_offsets]
        if scan_to_world := geometry.get_transform_between(self._scan, None):
            points = [scan_to_world.GetInverse().TransformPoint(point) for point in points]
        continuous_indices = [self._ras_to_slice_index @ (*point, 1) for point in points]
        return round(continuous_indices[0]) if np.ptp(continuous_indices) < _PARALLEL_TOLERANCE_SLICES else None


def _get_red_slice_node() -> Node | None:
    return slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceNode")


def _set_slice_to_ras(slice_node: Node, slice_to_ras: NDArray[np.float64]) -> None:
    slicer.util.updateVTKMatrixFromArray(slice_node.GetSliceToRAS(), slice_to_ras)
    slice_node.UpdateMatrices()
