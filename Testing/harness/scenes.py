"""Helpers that add nodes to the MRML scene, and sample them by physical position, independently of the module."""

from itertools import product

import numpy as np
import SimpleITK as sitk
import slicer
import vtk
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from dcclnet_core.data.synthetic import write_phantom

# Loading option flags of vtkSlicerVolumesLogic.
_LABEL_MAP_FLAG = 1
_SINGLE_FILE_FLAG = 4

_SEQUENCE_INDEX_STEP = 40


def load_volume(path, *, labelmap=False):
    name = path.name.partition(".")[0]
    flags = _SINGLE_FILE_FLAG
    if labelmap:
        flags |= _LABEL_MAP_FLAG
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, flags)


def load_segmentation(path):
    return slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(path))


def load_phantoms(directory, labeled_seeds, unlabeled_seeds=()):
    """Write and load phantoms, and return their volume nodes by seed."""
    volumes = {}
    for seed in (*labeled_seeds, *unlabeled_seeds):
        scan_path = write_phantom(seed, directory / "scans", directory / "labels" if seed in labeled_seeds else None)
        volumes[seed] = load_volume(scan_path)
        if seed in labeled_seeds:
            load_segmentation(directory / "labels" / f"{scan_path.stem}.seg.nrrd")
    return volumes


def add_volume(voxels, name="scan", ijk_to_ras=None, node_class="vtkMRMLScalarVolumeNode"):
    return slicer.util.addVolumeFromArray(voxels, ijk_to_ras, name, node_class)


def add_cine(frames, name="cine", ijk_to_ras=None):
    """Add a volume sequence, and return its proxy node and its browser node."""
    scan = add_volume(frames[0], name, ijk_to_ras)
    sequence = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode", name)
    for frame_index, voxels in enumerate(frames):
        slicer.util.updateVolumeFromArray(scan, voxels)
        sequence.SetDataNodeAtValue(scan, str(_SEQUENCE_INDEX_STEP * frame_index))
    browser = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceBrowserNode")
    browser.AddProxyNode(scan, sequence, False)
    browser.SetOverwriteProxyName(sequence, True)
    browser.SetSelectedItemNumber(0)
    return scan, browser


def add_segmentation_sequence(scan, browser, masks_by_frame, name="outline"):
    """Add a segmentation sequence to `browser`, and return its proxy node. Frame indices start at 0."""
    sequence = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode", name)
    for frame_index, masks in masks_by_frame.items():
        node = add_segmentation(scan, masks, name)
        sequence.SetDataNodeAtValue(node, str(_SEQUENCE_INDEX_STEP * frame_index))
        slicer.mrmlScene.RemoveNode(node)
    proxy_node = add_segmentation(scan, {}, name)
    browser.AddProxyNode(proxy_node, sequence, False)
    slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)
    return proxy_node


def add_segmentation(volume, masks, name="Segmentation", *, skip_parent_transform=False):
    """Add a segmentation from `masks` by segment name, under the volume's transform unless `skip_parent_transform`."""
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    node.CreateDefaultDisplayNodes()
    node.SetAndObserveTransformNodeID(None if skip_parent_transform else volume.GetTransformNodeID())
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    for segment_name, mask in masks.items():
        set_segment_mask(node, node.GetSegmentation().AddEmptySegment("", segment_name), mask, volume)
    return node


def set_segment_mask(node, segment_id, mask, volume):
    image = slicer.vtkOrientedImageData()
    image.SetDimensions(mask.shape[::-1])
    image.AllocateScalars(vtk.VTK_UNSIGNED_CHAR, 1)
    vtk_to_numpy(image.GetPointData().GetScalars())[:] = mask.ravel()
    image.SetImageToWorldMatrix(slicer.util.vtkMatrixFromArray(get_ijk_to_ras(volume)))
    if node.GetTransformNodeID() != volume.GetTransformNodeID():
        slicer.vtkOrientedImageDataResample.TransformOrientedImage(image, get_transform_to_world(volume))
    node.GetSegmentation().SeparateSegmentLabelmap(segment_id)
    slicer.modules.segmentations.logic().SetBinaryLabelmapToSegment(image, node, segment_id)


def get_ijk_to_ras(volume):
    matrix = vtk.vtkMatrix4x4()
    volume.GetIJKToRASMatrix(matrix)
    return slicer.util.arrayFromVTKMatrix(matrix)


def get_transform_to_world(node):
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(node.GetParentTransformNode(), None, transform)
    return transform


def add_parent_transform(*nodes, nonlinear=False):
    transform = vtk.vtkTransform()
    transform.RotateWXYZ(35, 1, 2, 3)
    transform.Translate(12, -30, 7)
    if nonlinear:
        # The corners of a cube are fixed, and its center is displaced.
        source_landmarks = vtk.vtkPoints()
        target_landmarks = vtk.vtkPoints()
        for corner in product((-150, 150), repeat=3):
            source_landmarks.InsertNextPoint(corner)
            target_landmarks.InsertNextPoint(corner)
        source_landmarks.InsertNextPoint((0, 0, 0))
        target_landmarks.InsertNextPoint((4, -3, 5))
        transform = vtk.vtkThinPlateSplineTransform()
        transform.SetSourceLandmarks(source_landmarks)
        transform.SetTargetLandmarks(target_landmarks)
        transform.SetBasisToR()
    parent = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    parent.SetAndObserveTransformToParent(transform)
    for node in nodes:
        node.SetAndObserveTransformNodeID(parent.GetID())
    return parent


def sample_segment_masks(node, volume):
    """Sample each segment at the voxels of `volume` through world coordinates, and return the masks by name."""
    shape = slicer.util.arrayFromVolume(volume).shape
    indices = np.indices(shape).reshape(3, -1)[::-1]
    points = vtk.vtkPoints()
    points.SetData(numpy_to_vtk(_apply_affine(get_ijk_to_ras(volume), indices).T.copy(), deep=True))
    for transform in (get_transform_to_world(volume), get_transform_to_world(node).GetInverse()):
        transformed_points = vtk.vtkPoints()
        transform.TransformPoints(points, transformed_points)
        points = transformed_points
    segmentation_points = vtk_to_numpy(points.GetData()).T

    masks = {}
    segmentation = node.GetSegmentation()
    for segment in map(segmentation.GetSegment, segmentation.GetSegmentIDs()):
        image = segment.GetRepresentation("Binary labelmap")
        mask = np.zeros(indices.shape[1], bool)
        if image.GetNumberOfPoints():
            matrix = vtk.vtkMatrix4x4()
            image.GetWorldToImageMatrix(matrix)
            ijk = np.rint(
                _apply_affine(slicer.util.arrayFromVTKMatrix(matrix), segmentation_points).T - image.GetExtent()[::2]
            )
            is_inside = ((ijk >= 0) & (ijk < image.GetDimensions())).all(axis=1)
            values = vtk_to_numpy(image.GetPointData().GetScalars())
            voxels = values.reshape(image.GetDimensions()[::-1])
            mask[is_inside] = voxels[tuple(ijk[is_inside].astype(int).T[::-1])] == segment.GetLabelValue()
        masks[segment.GetName()] = mask.reshape(shape)
    return masks


def resample_file_to_volume(path, volume):
    """Resample an image file to the grid of `volume` with SimpleITK, ignoring any parent transform."""
    ijk_to_lps = np.diag([-1, -1, 1]) @ get_ijk_to_ras(volume)[:3]
    spacing = np.linalg.norm(ijk_to_lps[:, :3], axis=0)
    resampled_image = sitk.Resample(
        sitk.ReadImage(str(path)),
        size=volume.GetImageData().GetDimensions(),
        interpolator=sitk.sitkNearestNeighbor,
        outputOrigin=ijk_to_lps[:, 3].tolist(),
        outputSpacing=spacing.tolist(),
        outputDirection=(ijk_to_lps[:, :3] / spacing).ravel().tolist(),
    )
    return sitk.GetArrayFromImage(resampled_image)


def _apply_affine(matrix, points):
    return matrix[:3, :3] @ points + matrix[:3, 3:]
