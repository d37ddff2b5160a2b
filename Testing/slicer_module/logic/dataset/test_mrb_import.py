"""Importing a directory of saved scenes (.mrb bundles)."""

import numpy as np
import slicer

from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.scan_reader import read_scan_source
from DCCLNetSlicerLib.scene import nodes

from harness import scenes
from harness.table import (
    LIVER_AND_SPLEEN_MASKS,
    add_labeled_scan,
    get_message_text,
    get_row_statuses,
    stage_table_cases,
)
from harness.user import process_events
from support import create_box_labels, create_noise, snapshot_directory


def save_and_close_scene(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert slicer.mrmlScene.WriteToMRB(str(path))
    slicer.mrmlScene.Clear()


def snapshot_scene():
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    scene_nodes = [node for node in slicer.mrmlScene.GetNodes() if not node.IsA("vtkMRMLScriptedModuleNode")]
    items = [(node, node.GetMTime(), hierarchy.GetItemByDataNode(node)) for node in scene_nodes]
    return items, slicer.mrmlScene.GetURL(), slicer.mrmlScene.GetRootDirectory()


def add_directory(user, directory):
    user.click(user.data.add_directory_button, directory)
    user.wait_until(lambda: not user.controller.data_presenter.task_runner.is_busy)
    process_events(0.25)


def test_scene_bundles_are_imported_once_without_modifying_open_scene(user, tmp_path):
    directory = tmp_path / "Zoë's scenes"
    scan, segmentation = add_labeled_scan("CT")
    scenes.add_parent_transform(scan, segmentation)
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    hierarchy.CreateItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Doe (123)"), scan)
    save_and_close_scene(directory / "anna.mrb")
    scenes.add_volume(create_noise(1), "CT")
    scenes.add_volume(create_box_labels(), "CT-label", node_class="vtkMRMLLabelMapVolumeNode")
    cine, browser = scenes.add_cine([create_noise(2), create_noise(3)])
    scenes.add_segmentation_sequence(cine, browser, {1: LIVER_AND_SPLEEN_MASKS})
    save_and_close_scene(directory / "2024" / "ben.MRB")
    bundle_bytes = (directory / "anna.mrb").read_bytes()
    (directory / "truncated.mrb").write_bytes(bundle_bytes[:-200])
    voxel_offset = bundle_bytes.index(b"CT.nrrd") + 600
    (directory / "corrupt.mrb").write_bytes(bundle_bytes[:voxel_offset] + bytes(8) + bundle_bytes[voxel_offset + 8 :])

    add_labeled_scan("open")
    user.wait_until_idle()
    before = snapshot_scene(), snapshot_directory(directory)
    add_directory(user, directory)
    user.wait_until_idle()
    user.enter_text(user.data.findings_view.class_name_edits[1], "liver")
    user.enter_text(user.data.findings_view.class_name_edits[2], "spleen")
    assert get_row_statuses(user) == ["OK"] * 4
    assert "truncated.mrb cannot be read" in get_message_text(user)
    assert "corrupt.mrb cannot be read" in get_message_text(user)
    assert [(row[0], *row[2:4]) for row in user.get_table_rows()] == [
        ("anna/CT", "Doe (123)", "Labelled"),
        ("2024/ben/CT", "2024/ben/CT", "Labelled"),
        ("2024/ben/cine_frame01", "2024/ben/cine", "Unlabelled"),
        ("2024/ben/cine_frame02", "2024/ben/cine", "Labelled"),
    ]
    assert (snapshot_scene(), snapshot_directory(directory)) == before
    cases = stage_table_cases(user)
    for name, seed in (("anna/CT", sum(b"CT")), ("2024/ben/CT", 1), ("2024/ben/cine_frame02", 3)):
        assert np.array_equal(read_scan_source(cases[name].source).voxels, create_noise(seed))
        assert np.array_equal(read_labels(cases[name].label_path).voxels, create_box_labels())
        assert cases[name].image_path.is_relative_to(user.controller.workspace.scenes_directory)
    add_directory(user, directory)
    assert len(user.get_table_rows()) == 4 and "nothing new" in get_message_text(user)


def test_saved_case_table_resolves_pairs_and_new_bundle_version_replaces_rows(user, tmp_path):
    bundle_path = tmp_path / "scenes" / "anna.mrb"
    updated_bundle = tmp_path / "later.mrb"
    scan, _ = add_labeled_scan("a")
    scenes.add_segmentation(scan, LIVER_AND_SPLEEN_MASKS, "second opinion")
    bundle_path.parent.mkdir()
    assert slicer.mrmlScene.WriteToMRB(str(bundle_path))
    user.click(user.data.add_scene_button)
    user.click_row("a")
    user.select_item(user.data.row_editor.segmentation_combo_box, "second opinion")
    user.select_item(user.data.row_editor.role_combo_box, "Test")
    save_and_close_scene(updated_bundle)

    add_directory(user, bundle_path.parent)
    assert [row[1:4:2] for row in user.get_table_rows()] == [("", "Labelled")]
    assert "Left unpaired in anna.mrb: a" in get_message_text(user)
    updated_bundle.replace(bundle_path)
    add_directory(user, bundle_path.parent)
    ((name, label, _, role, _),) = user.get_table_rows()
    assert (name, role) == ("anna/a", "Test")
    assert label
    assert "saved again" in get_message_text(user)
    assert nodes.list_volumes() == []
