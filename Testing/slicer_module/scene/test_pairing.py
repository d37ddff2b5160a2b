"""Pairing of label nodes with scans, and the inference of patient names."""

import numpy as np
import pytest
import slicer

from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.scene.pairing import infer_patient_names, pair_scene_nodes

from harness import scenes
from support import create_box_labels, create_image, create_noise, save_image

MASKS = {"liver": create_box_labels() == 1}


def get_pairing_names():
    pairing = pair_scene_nodes([])
    label_names_by_scan = {
        nodes.get_display_name(scan): [nodes.get_display_name(label) for label in pairing.labels_by_scan[scan]]
        for scan in pairing.scans
    }
    return label_names_by_scan, [nodes.get_display_name(label) for label in pairing.unmatched_labels]


def load_scan(path, origin_x=0):
    return scenes.load_volume(save_image(create_image(create_noise(origin_x), origin=(origin_x, 0, 0)), path))


def load_unreferenced_segmentation(path, origin_x=0):
    """Save a segmentation, remove it and its reference volume from the scene, and load it again."""
    scan = load_scan(path.with_name("closed.nrrd"), origin_x)
    segmentation_node = scenes.add_segmentation(scan, MASKS, "closed")
    storage_node = slicer.vtkMRMLSegmentationStorageNode()
    storage_node.SetFileName(str(path))
    assert storage_node.WriteData(segmentation_node)
    for node in (segmentation_node, scan):
        slicer.mrmlScene.RemoveNode(node)
    return scenes.load_segmentation(path)


def test_pairing_uses_reference_volume():
    scans = [scenes.add_volume(create_noise(seed), name) for seed, name in enumerate(("T1", "T2", "FLAIR"))]
    scenes.add_segmentation(scans[1], MASKS, "Segmentation")
    scenes.add_segmentation(scans[0], {}, "no segments")
    assert get_pairing_names() == ({"T1": [], "T2": ["Segmentation"], "FLAIR": []}, [])


def test_pairing_uses_file_names_on_shared_grid(tmp_path):
    for name in ("case1", "case10", "case2", "case3"):
        load_scan(tmp_path / "images" / f"{name}.nii.gz")
    scenes.load_volume(save_image(create_box_labels(), tmp_path / "labels" / "case1.nii.gz"))
    scenes.load_volume(save_image(create_box_labels(), tmp_path / "elsewhere" / "case10.nii.gz"), labelmap=True)
    scenes.load_volume(save_image(create_box_labels(), tmp_path / "images" / "case2_gt.nii.gz"))
    assert get_pairing_names() == (
        {"case1": ["case1_1"], "case10": ["case10_1"], "case2": ["case2_gt"], "case3": []},
        [],
    )


def test_pairing_uses_directories_for_identical_file_names(tmp_path):
    scans = [load_scan(tmp_path / patient / "image.nrrd") for patient in ("anna", "ben")]
    load_unreferenced_segmentation(tmp_path / "ben" / "label.seg.nrrd")
    assert get_pairing_names() == ({"image": [], "image_1": ["label"]}, [])
    assert len(set(infer_patient_names(scans).values())) == 2


def test_pairing_treats_volume_in_segmentations_directory_as_scan(tmp_path):
    load_scan(tmp_path / "Segmentations" / "liver CT.nrrd")
    load_unreferenced_segmentation(tmp_path / "Segmentations" / "liver CT.seg.nrrd")
    assert list(get_pairing_names()[0].values()) == [["liver CT_1"]]


def test_pairing_uses_unique_grid_for_generic_label_name(tmp_path):
    for name, origin_x in (("a", 2), ("b", 5), ("c", 5)):
        load_scan(tmp_path / f"{name}.nrrd", origin_x)
    load_unreferenced_segmentation(tmp_path / "Segmentation_3.seg.nrrd", 2)
    load_unreferenced_segmentation(tmp_path / "Segmentation_4.seg.nrrd", 5)
    load_unreferenced_segmentation(tmp_path / "Segmentation_5.seg.nrrd", 9)
    assert get_pairing_names() == ({"a": ["Segmentation_3"], "b": [], "c": []}, ["Segmentation_4", "Segmentation_5"])


@pytest.mark.parametrize(
    ("scan_name", "label_name"),
    [("patient001_frame12", "patient001_frame01_gt"), ("anna_ED", "anna ES"), ("anna", "ben_seg"), ("p1", "p10")],
)
def test_pairing_ignores_grid_if_label_names_another_scan(tmp_path, scan_name, label_name):
    load_scan(tmp_path / f"{scan_name}.nrrd", 3)
    load_unreferenced_segmentation(tmp_path / f"{label_name}.seg.nrrd", 3)
    assert get_pairing_names() == ({scan_name: []}, [label_name])


@pytest.mark.parametrize("name", ["ben_seg", "liver of Ben"])
def test_pairing_rejects_conflict_between_name_and_reference_volume(name):
    first_scan, _ = (scenes.add_volume(create_noise(0), name) for name in ("anna", "ben"))
    scenes.add_segmentation(first_scan, MASKS, name)
    assert get_pairing_names() == ({"anna": [], "ben": []}, [name])


def test_pairing_rejects_conflict_between_reference_and_editor_source_volume():
    first_scan, second_scan = (scenes.add_volume(create_noise(0), name) for name in ("a", "b"))
    editor = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentEditorNode")
    editor.SetAndObserveSegmentationNode(scenes.add_segmentation(first_scan, MASKS))
    editor.SetAndObserveSourceVolumeNode(second_scan)
    assert get_pairing_names() == ({"a": [], "b": []}, ["Segmentation"])


def test_pairing_uses_associated_volume_of_labelmap():
    _, second_scan = (scenes.add_volume(create_noise(0), name) for name in ("a", "b"))
    slicer.modules.volumes.logic().CreateAndAddLabelVolume(second_scan, "liver")
    assert get_pairing_names() == ({"a": [], "b": ["liver"]}, [])


def test_pairing_excludes_color_hidden_and_empty_volumes():
    scenes.add_volume(np.zeros((3, 4, 5, 3), np.uint8), "photo", node_class="vtkMRMLVectorVolumeNode")
    scenes.add_volume(create_noise(0), "internal").SetHideFromEditors(True)
    slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "no voxels")
    assert get_pairing_names() == ({}, [])


@pytest.mark.parametrize("is_in_hierarchy", [False, True])
def test_patient_name_comes_from_hierarchy_or_scan_name(is_in_hierarchy):
    scan = scenes.add_volume(create_noise(0), "patient007_frame12")
    if is_in_hierarchy:
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Doe (123)"), "MR")
        hierarchy.CreateItem(study, scan)
    assert infer_patient_names([scan]) == {scan: "Doe (123)" if is_in_hierarchy else "patient007"}
