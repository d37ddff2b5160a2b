"""Export of volume and label nodes to NRRD, the one format that can store a sheared grid. Nodes are not modified."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import vtk
import vtkTeem

from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.schemas.filenames import SEGMENTATION_EXTENSION
from dcclnet_core.schemas.label_classes import FINGERPRINT_TAG
from dcclnet_core.storage.draft_records import find_file_fingerprints
from dcclnet_core.storage.external.source_header import SOURCE_HEADER_KEY
from DCCLNetSlicerLib.scene import geometry, nodes
from DCCLNetSlicerLib.scene.nodes import BINARY_LABELMAP, Node
from DCCLNetSlicerLib.scene.source_files import describe_source


def write_volume(volume: Node, path: Path, source_description: str = "") -> None:
    """Write a volume as uncompressed NRRD, in its local coordinates.

    The parent transform is not applied, because the scan's labels and results are placed under the same transform.

    Args:
        volume: The volume node.
        path: The output file. Missing directories are created.
        source_description: The result of `describe_source`, which is stored in the header unless it is empty.

    Raises:
        EngineError: The file could not be written.
    """
    _write_image(_get_oriented_image(volume), path, {SOURCE_HEADER_KEY: source_description})


def get_label_extension(label: Node) -> str:
    """Return the file extension for `label`: `.seg.nrrd` if it has named segments, otherwise `.nrrd`."""
    return SEGMENTATION_EXTENSION if nodes.is_segmentation(label) or _find_custom_color_table(label) else ".nrrd"


def write_label(
    label: Node,
    scan: Node | None,
    path: Path,
    sequence_index: str | None = None,
    *,
    is_pinned: bool = False,
    before_write: Callable[[Any], None] = lambda segmentation: None,
) -> None:
    """Write a label in the local coordinates of its scan.

    A label under the scan's transform is written on its original grid, so that the engine can check the alignment.

    Args:
        label: A segmentation, labelmap or scalar volume node.
        scan: The volume that it labels, or None to write it in world coordinates.
        path: The output file, with the extension from `get_label_extension`. Missing directories are created.
        sequence_index: The index value of the scan's frame, or None for the displayed frame.
        is_pinned: The user assigned the label to this frame. A label that is not a sequence requires this if its
            scan is one.
        before_write: Called with the copied `vtkSegmentation`, which it may modify. Not called for a plain `.nrrd`.

    Raises:
        InputError: The label does not match the scan's frames or transform, has no segments, or cannot be converted.
        EngineError: The file could not be written.
    """
    is_static_pinned_label = is_pinned and not nodes.find_sequence_node(label)
    if scan and not is_static_pinned_label:
        _require_same_sequence_browser(label, scan)
    frame = nodes.get_frame(label, sequence_index)
    if not frame:
        raise InputError(
            "label-frame-missing",
            "{label_name} has nothing in this frame. Outline it, or choose another segmentation.",
            label_name=nodes.get_display_name(label),
        )
    label_to_scan = geometry.get_transform_between(label, scan)
    if label_to_scan and scan:
        _require_consistent_transforms(label, scan, label_to_scan)
    # Slicer drops a labelmap's header fields on loading, including the fingerprints that identify it as a prediction.
    source_path = nodes.get_storage_path(label)
    fingerprints = find_file_fingerprints(source_path) if source_path else ""
    source_description = describe_source(scan) if scan else ""
    if get_label_extension(label) != SEGMENTATION_EXTENSION:
        image = _transform_image(_get_oriented_image(frame), label_to_scan, scan)
        _write_image(image, path, {FINGERPRINT_TAG: fingerprints, SOURCE_HEADER_KEY: source_description})
        return
    copy_node = _copy_as_segmentation(label, frame, scan, label_to_scan)
    segments = nodes.list_segments(copy_node)
    if fingerprints and not any(segment.HasTag(FINGERPRINT_TAG) for segment in segments):
        segments[0].SetTag(FINGERPRINT_TAG, fingerprints)
    before_write(copy_node.GetSegmentation())
    _write_segmentation(copy_node, path, source_description)


def _require_same_sequence_browser(label: Node, scan: Node) -> None:
    if nodes.find_sequence_browser(scan) is not nodes.find_sequence_browser(label):
        raise InputError(
            "sequence-browser-mismatch",
            "{scan_name} and {label_name} do not change frames together, so they may not belong together. "
            "Show the frame that you outlined, clone it in the Data module, and list the clone instead.",
            scan_name=nodes.get_display_name(scan),
            label_name=nodes.get_display_name(label),
        )


def _require_consistent_transforms(label: Node, scan: Node, label_to_scan: Any) -> None:
    """Reject a label that has its scan's grid but is displaced from it, because only one of them was transformed."""
    label_grid = geometry.get_node_grid(label)
    # Under a nonlinear transform, Segment Editor gives a new segmentation the scan's untransformed grid, so equal
    # grids are no evidence.
    if label_grid is None or not slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(label_to_scan):
        return
    scan_corners = geometry.compute_grid_corners(geometry.get_node_grid(scan))
    has_scan_grid = geometry.are_corners_equal(geometry.compute_grid_corners(label_grid), scan_corners)
    is_aligned = geometry.are_corners_equal(geometry.compute_grid_corners(label_grid, label_to_scan), scan_corners)
    if has_scan_grid and not is_aligned:
        raise InputError(
            "transform-mismatch",
            "{label_name} and {scan_name} are under different transforms, and are no longer aligned. "
            "Put both under the same transform in the Data module.",
            label_name=nodes.get_display_name(label),
            scan_name=nodes.get_display_name(scan),
        )


def _get_oriented_image(volume: Node) -> Any:
    """Return a `vtkOrientedImageData` that shares the volume's voxels."""
    image = geometry.get_node_grid(volume)
    assert image is not None
    image.GetPointData().ShallowCopy(volume.GetImageData().GetPointData())
    return image


def _write_image(image: Any, path: Path, metadata: dict[str, str]) -> None:
    # An NRRD image starts at index 0, so the origin moves to the first voxel of the extent.
    ijk_to_ras = vtk.vtkMatrix4x4()
    image.GetImageToWorldMatrix(ijk_to_ras)
    origin = ijk_to_ras.MultiplyPoint((*image.GetExtent()[::2], 1))
    for axis in range(3):
        ijk_to_ras.SetElement(axis, 3, origin[axis])
    voxels = vtk.vtkImageData()
    voxels.SetDimensions(image.GetDimensions())
    voxels.GetPointData().SetScalars(image.GetPointData().GetScalars())

    writer = vtkTeem.vtkTeemNRRDWriter()
    writer.SetInputData(voxels)
    writer.SetIJKToRASMatrix(ijk_to_ras)
    writer.vtkSetSpaceToLPS()
    writer.SetMeasurementFrameMatrix(None)
    for key, value in metadata.items():
        if value:
            writer.SetAttribute(key, value)
    writer.SetUseCompression(False)
    writer.SetFileName(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.Write()
    if writer.GetWriteError():
        raise _create_write_error(path)


def _write_segmentation(segmentation_node: Node, path: Path, source_description: str) -> None:
    storage_node = slicer.vtkMRMLSegmentationStorageNode()
    storage_node.SetFileName(str(path))
    # The engine would mistake the geometry of a cropped label at the origin for a default header.
    storage_node.SetCropToMinimumExtent(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not storage_node.WriteData(segmentation_node):
        raise _create_write_error(path)
    if source_description:
        # The storage node writes no custom keys, so insert this one before the blank line that ends the header.
        header_end = f"\n{SOURCE_HEADER_KEY}:={source_description}\n\n".encode()
        path.write_bytes(path.read_bytes().replace(b"\n\n", header_end, 1))


def _create_write_error(path: Path) -> EngineError:
    return EngineError(
        "write-failed",
        "A working copy could not be written in {directory}. Check that its drive has free space.",
        directory=path.parent,
    )


def _transform_image(image: Any, label_to_scan: Any | None, scan: Node | None) -> Any:
    """Apply a transform to a label image, resampling it onto the scan's grid if there is a scan.

    That grid is padded to contain the label, so that the engine can report voxels outside the scan.
    """
    if label_to_scan is None:
        return image
    resampler = slicer.vtkOrientedImageDataResample
    transformed_image = slicer.vtkOrientedImageData()
    if scan is None:
        transformed_image.DeepCopy(image)
        resampler.TransformOrientedImage(transformed_image, label_to_scan)
        return transformed_image
    use_linear_interpolation = False
    pad_image = True
    if not resampler.ResampleOrientedImageToReferenceOrientedImage(
        image, geometry.get_node_grid(scan), transformed_image, use_linear_interpolation, pad_image, label_to_scan
    ):
        raise InputError(
            "label-resampling-failed",
            "The segmentation of {scan_name} cannot be resampled through its transform. Harden the transform.",
            scan_name=nodes.get_display_name(scan),
        )
    return transformed_image


def _copy_as_segmentation(label: Node, frame: Node, scan: Node | None, label_to_scan: Any | None) -> Node:
    """Copy one frame of a label into a segmentation node outside the scene, as labelmaps in the scan's coordinates."""
    copy_node = slicer.vtkMRMLSegmentationNode()
    segmentation = copy_node.GetSegmentation()
    if nodes.is_segmentation(label):
        segmentation.DeepCopy(frame.GetSegmentation())
        _convert_to_binary_labelmap(segmentation, label, scan)
    else:
        _add_segments_from_labelmap(segmentation, label, frame)
    if not segmentation.GetNumberOfSegments():
        raise InputError(
            "label-without-segments",
            "{label_name} has no segments. Draw some, or choose another segmentation.",
            label_name=nodes.get_display_name(label),
        )
    if label_to_scan:
        for layer_index in range(segmentation.GetNumberOfLayers()):
            layer = segmentation.GetLayerDataObject(layer_index)
            layer.ShallowCopy(_transform_image(layer, label_to_scan, scan))
        _set_reference_grid(segmentation, segmentation.GetLayerDataObject(0))
    return copy_node


def _convert_to_binary_labelmap(segmentation: Any, label: Node, scan: Node | None) -> None:
    """Make binary labelmaps the only representation of `segmentation`, which is a copy of the content of `label`."""
    if not segmentation.GetNumberOfSegments():
        return
    if not segmentation.ContainsRepresentation(BINARY_LABELMAP):  # It holds RT structure set contours or surfaces.
        if scan:
            _set_reference_grid(segmentation, _get_scan_grid_in_label_coordinates(label, scan))
        if not segmentation.CreateRepresentation(BINARY_LABELMAP):
            raise InputError(
                "labelmap-conversion-failed",
                "{label_name} cannot be converted to a binary labelmap. Convert it in the Segmentations module.",
                label_name=nodes.get_display_name(label),
            )
    segmentation.SetSourceRepresentationName(BINARY_LABELMAP)
    segmentation.InvalidateNonSourceRepresentations()


def _get_scan_grid_in_label_coordinates(label: Node, scan: Node) -> Any:
    grid = geometry.get_node_grid(scan)
    if scan_to_label := geometry.get_transform_between(scan, label):
        geometry_only = True
        slicer.vtkOrientedImageDataResample.TransformOrientedImage(grid, scan_to_label, geometry_only)
    return grid


def _set_reference_grid(segmentation: Any, grid: Any) -> None:
    converter = slicer.vtkSegmentationConverter
    segmentation.SetConversionParameter(
        converter.GetReferenceImageGeometryParameterName(), converter.SerializeImageGeometry(grid)
    )


def _find_custom_color_table(labelmap: Node) -> Node | None:
    """Return a labelmap's color table unless it is built in: such a table names value 1 'tissue' in any labelmap."""
    display_node = labelmap.GetDisplayNode() if labelmap.IsA("vtkMRMLLabelMapVolumeNode") else None
    color_table = display_node.GetColorNode() if display_node else None
    return color_table if color_table and not color_table.GetSingletonTag() else None


def _add_segments_from_labelmap(segmentation: Any, labelmap: Node, frame: Node) -> None:
    """Add a segment for each nonzero value in `frame`, as the custom color table of `labelmap` describes it."""
    color_table = _find_custom_color_table(labelmap)
    assert color_table is not None
    voxels = slicer.util.arrayFromVolume(frame)
    values = np.unique(voxels[voxels != 0])
    for value in values:
        if value != int(value) or not color_table.GetColorDefined(int(value)):
            raise InputError(
                "value-not-in-color-table",
                "{label_name} holds the value {value}, which its color table, {table_name}, does not name. "
                "Convert it to a segmentation in the Data module, and name the segments.",
                label_name=nodes.get_display_name(labelmap),
                value=value.item(),
                table_name=color_table.GetName(),
            )
    image = slicer.vtkOrientedImageData()
    image.DeepCopy(_get_oriented_image(frame))
    slicer.vtkOrientedImageDataResample.CastSegmentationToSmallestIntegerType(image)
    _set_reference_grid(segmentation, image)
    for label_value in values.astype(int).tolist():
        rgba = [0.0] * 4
        color_table.GetColor(label_value, rgba)
        segment = slicer.vtkSegment()
        segment.SetName(color_table.GetColorName(label_value))
        segment.SetColor(rgba[:3])
        segment.SetLabelValue(label_value)
        if terminology := color_table.GetTerminologyAsString(label_value):
            segment.SetTerminology(terminology)
        segment.AddRepresentation(BINARY_LABELMAP, image)
        segmentation.AddSegment(segment)
