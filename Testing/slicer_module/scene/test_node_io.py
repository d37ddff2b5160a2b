"""Round trips between MRML nodes and the engine's files, using Slicer's MRML libraries."""

from itertools import product

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
import vtk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass
from DCCLNetSlicerLib.scene import node_reader, node_writer, nodes

from harness import scenes
from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    permute_and_flip_axes,
    requires_real_data,
    save_image,
)

OBLIQUE = np.array([[0.7, -0.4, 0.9, 12], [0.3, 0.9, -1.2, -40], [-0.2, 0.4, 2.6, 7], [0, 0, 0, 1]])
OBLIQUE[:3, :3] = np.linalg.qr(OBLIQUE[:3, :3])[0] * (0.8, 1.1, 3)
OBLIQUE[:3, 2] *= np.sign(np.linalg.det(OBLIQUE))
GEOMETRIES = {
    "oblique": OBLIQUE,
    "left-handed": OBLIQUE @ np.diag([1, 1, -1, 1]),
    "sheared": OBLIQUE @ np.array([[1, 0, 0.3, 0], [0, 1, 1.4, 0], [0, 0, 1, 0], [0, 0, 0, 1]]),
}
MASKS = {"liver": create_box_labels() == 1, "Tumor ä": create_box_labels() == 2}
TERMINOLOGY = "Segmentation category and type - DICOM master list~SCT^123037004^Anatomical Structure~SCT^10200004^Liver~^^~Anatomic codes - DICOM master list~^^~^^"  # noqa: E501


@pytest.fixture(params=list(product(GEOMETRIES, (None, "linear", "nonlinear"))), ids=str)
def volume(request):
    geometry_name, transform_kind = request.param
    node = scenes.add_volume(create_noise(0), ijk_to_ras=GEOMETRIES[geometry_name])
    if transform_kind:
        scenes.add_parent_transform(node, nonlinear=transform_kind == "nonlinear")
    return node


@pytest.fixture
def untransformed_volume():
    return scenes.add_volume(create_noise(0), ijk_to_ras=OBLIQUE)


def export_and_read_labels(scan, label, directory):
    scan_path = directory / "scän.nrrd"
    label_path = directory / f"läbel{node_writer.get_label_extension(label)}"
    node_writer.write_volume(scan, scan_path)
    node_writer.write_label(label, scan, label_path)
    exported_scan = read_scan(scan_path)
    assert np.array_equal(exported_scan.voxels, slicer.util.arrayFromVolume(scan))
    return read_labels(label_path).resample_to_grid(exported_scan.grid, scan_path)


def get_masks_by_name(labels):
    return {segment.name or segment.value: labels.voxels == index for index, segment in enumerate(labels.segments, 1)}


def list_segment_metadata(labels):
    return [(segment.name, segment.color, segment.terminology) for segment in labels.segments]


def assert_masks_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not np.array_equal(actual[name], expected[name])] == []


def test_write_label_preserves_segment_voxels(volume, tmp_path):
    assert_masks_equal(
        get_masks_by_name(export_and_read_labels(volume, scenes.add_segmentation(volume, MASKS), tmp_path)), MASKS
    )


def test_load_segmentation_preserves_voxels_color_and_terminology(volume, tmp_path):
    node_writer.write_volume(volume, tmp_path / "scan.nrrd")
    classes = [
        LabelClass(205, "liver", (0.2, 0.4, 0.6), TERMINOLOGY),
        LabelClass(420, "Tumor ä"),
        LabelClass(3, "none"),
    ]
    grid = read_scan(tmp_path / "scan.nrrd").grid
    write_labels(
        tmp_path / "result.seg.nrrd", create_box_labels(), classes, grid, tmp_path / "scan.nrrd", is_draft=True
    )

    result = node_reader.load_segmentation(tmp_path / "result.seg.nrrd", "result", volume)
    expected = MASKS | {"none": create_box_labels() == 3}
    assert_masks_equal(scenes.sample_segment_masks(result, volume), expected)
    liver_segment = nodes.list_segments(result)[0]
    assert (liver_segment.GetColor(), liver_segment.GetTerminology()) == ((0.2, 0.4, 0.6), TERMINOLOGY)
    assert nodes.find_latest_draft(volume) is result and result.GetStorageNode() is None
    assert_masks_equal(get_masks_by_name(export_and_read_labels(volume, result, tmp_path)), expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=16)
@given(st.sampled_from(AXIS_ORDERS), st.sampled_from(AXIS_ORDERS), st.sampled_from([".nii.gz", ".nrrd"]))
def test_write_label_preserves_alignment_for_any_axis_order(tmp_path, scan_order, label_order, extension):
    """Slicer reverses the slices of each left-handed file as it loads it."""
    scan_path = save_image(
        permute_and_flip_axes(create_image(create_noise(0)), *scan_order), tmp_path / f"a{extension}"
    )
    label_path = save_image(
        permute_and_flip_axes(create_image(create_box_labels(1, 3)), *label_order), tmp_path / f"b{extension}"
    )
    scan = scenes.load_volume(scan_path)
    labelmap = scenes.load_volume(label_path, labelmap=True)
    expected = scenes.resample_file_to_volume(label_path, scan)
    assert_masks_equal(
        get_masks_by_name(export_and_read_labels(scan, labelmap, tmp_path)), {1: expected == 1, 3: expected == 3}
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_write_label_maps_untransformed_segmentation_to_transformed_scan(geometry, tmp_path):
    """Segment Editor creates a segmentation without a parent transform."""
    scan = scenes.add_volume(create_noise(0), ijk_to_ras=GEOMETRIES[geometry])
    scenes.add_parent_transform(scan)
    label = scenes.add_segmentation(scan, MASKS, skip_parent_transform=True)
    assert_masks_equal(get_masks_by_name(export_and_read_labels(scan, label, tmp_path)), MASKS)


def test_write_label_matches_displayed_position_under_nonlinear_transform(untransformed_volume, tmp_path):
    label = scenes.add_segmentation(untransformed_volume, MASKS)
    transform_node = scenes.add_parent_transform(nonlinear=True)
    untransformed_volume.SetAndObserveTransformNodeID(transform_node.GetID())
    displayed_masks = scenes.sample_segment_masks(label, untransformed_volume)
    assert displayed_masks["liver"].any() and not np.array_equal(displayed_masks["liver"], MASKS["liver"])
    assert_masks_equal(
        get_masks_by_name(export_and_read_labels(untransformed_volume, label, tmp_path)), displayed_masks
    )


@pytest.mark.parametrize("transformed_index", [0, 1], ids=["scan", "label"])
def test_write_label_rejects_transform_on_only_scan_or_label(untransformed_volume, transformed_index, tmp_path):
    pair = untransformed_volume, scenes.add_segmentation(untransformed_volume, MASKS)
    scenes.add_parent_transform(pair[transformed_index])
    with pytest.raises(InputError, match="under different transforms"):
        export_and_read_labels(*pair, tmp_path)


def test_write_label_preserves_overlapping_and_empty_segments_without_modifying_scene(untransformed_volume, tmp_path):
    empty_mask = np.zeros_like(MASKS["liver"])
    lesion_mask = np.zeros_like(MASKS["liver"])
    lesion_mask[1, 3:5, 2:4] = True
    label = scenes.add_segmentation(
        untransformed_volume, {"lesion": lesion_mask, "empty": empty_mask, "liver": MASKS["liver"]}
    )

    def get_scene_state():
        layer_count = label.GetSegmentation().GetNumberOfLayers()
        return nodes.compute_change_token(label), layer_count, slicer.mrmlScene.GetNumberOfNodes()

    initial_state = get_scene_state()
    labels = export_and_read_labels(untransformed_volume, label, tmp_path)
    assert labels.has_overlaps
    assert_masks_equal(
        get_masks_by_name(labels), {"lesion": lesion_mask, "empty": empty_mask, "liver": MASKS["liver"] & ~lesion_mask}
    )
    assert get_scene_state() == initial_state


def test_write_label_rejects_no_segments_and_accepts_empty_segment(untransformed_volume, tmp_path):
    label = scenes.add_segmentation(untransformed_volume, {})
    with pytest.raises(InputError, match="has no segments"):
        export_and_read_labels(untransformed_volume, label, tmp_path)
    label.GetSegmentation().AddEmptySegment("", "liver")
    assert not export_and_read_labels(untransformed_volume, label, tmp_path).voxels.any()


def test_write_label_rasterizes_surface_on_scan_grid_without_modifying_node(tmp_path):
    scan = scenes.add_volume(create_noise(0, (20, 22, 24)), ijk_to_ras=np.diag([2.0, 2, 2, 1]))
    sphere = vtk.vtkSphereSource(center=(30, 16, 22), radius=9, theta_resolution=40, phi_resolution=40)
    sphere.Update()
    label = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    label.SetSourceRepresentationToClosedSurface()
    label.AddSegmentFromClosedSurfaceRepresentation(sphere.GetOutput(), "sphere", [1, 0, 0])
    mask = get_masks_by_name(export_and_read_labels(scan, label, tmp_path))["sphere"]
    assert np.argwhere(mask).mean(axis=0) == pytest.approx((11, 8, 15), abs=0.1)
    assert mask.sum() * 8 == pytest.approx(4 / 3 * np.pi * 9**3, rel=0.1)
    assert not label.GetSegmentation().ContainsRepresentation("Binary labelmap")


def test_write_label_preserves_color_table_names_of_labelmap(untransformed_volume, tmp_path):
    labelmap = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
    slicer.modules.segmentations.logic().ExportAllSegmentsToLabelmapNode(
        scenes.add_segmentation(untransformed_volume, MASKS), labelmap
    )
    assert_masks_equal(get_masks_by_name(export_and_read_labels(untransformed_volume, labelmap, tmp_path)), MASKS)


def test_write_volume_omits_node_name_and_attributes(untransformed_volume, tmp_path):
    untransformed_volume.SetName("Doe Jane")
    untransformed_volume.SetAttribute("DICOM.instanceUIDs", "1.2.840.99")
    node_writer.write_volume(untransformed_volume, tmp_path / "scan.nrrd")
    header = (tmp_path / "scan.nrrd").read_bytes().partition(b"\n\n")[0]
    assert b"Doe" not in header and b"840" not in header


def test_change_token_changes_on_edits_but_not_on_display_changes(untransformed_volume):
    label = scenes.add_segmentation(untransformed_volume, MASKS)
    segment_id = label.GetSegmentation().GetNthSegmentID(0)
    tokens = [nodes.compute_change_token(label, untransformed_volume)]
    label.CreateClosedSurfaceRepresentation()
    label.SetDisplayVisibility(False)
    assert nodes.compute_change_token(label, untransformed_volume) == tokens[0]
    label.RemoveClosedSurfaceRepresentation()
    for edit in (
        lambda: scenes.set_segment_mask(label, segment_id, np.roll(MASKS["liver"], 1), untransformed_volume),
        lambda: slicer.modules.segmentations.logic().ClearSegment(label, segment_id),
        lambda: nodes.list_segments(label)[0].SetName("spleen"),
        lambda: label.GetSegmentation().RemoveSegment(segment_id),
        lambda: scenes.add_parent_transform(untransformed_volume),
    ):
        edit()
        tokens.append(nodes.compute_change_token(label, untransformed_volume))
    assert len(set(tokens)) == len(tokens)


@requires_real_data
@pytest.mark.parametrize("name", ["Segmentation.seg.nrrd", "SegmentationOverlapping.seg.nrrd"])
def test_real_segmentation_matches_direct_read_after_scene_round_trip(name, tmp_path):
    directory = REAL_DATA_DIRECTORY / "formats" / "slicer_seg_nrrd"
    (scan_path,) = [path for path in directory.glob("*.nrrd") if ".seg." not in path.name]
    scan = scenes.load_volume(scan_path)
    exported_labels = export_and_read_labels(scan, scenes.load_segmentation(directory / name), tmp_path)
    original_labels = read_labels(directory / name).resample_to_grid(exported_labels.grid, scan_path)
    assert_masks_equal(get_masks_by_name(exported_labels), get_masks_by_name(original_labels))
    assert list_segment_metadata(exported_labels) == list_segment_metadata(original_labels)
    assert sitk.ReadImage(str(tmp_path / "scän.nrrd")).GetPixelID() == sitk.ReadImage(str(scan_path)).GetPixelID()
