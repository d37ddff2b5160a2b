"""The Segment panel, driven by simulated clicks."""

import os
import shutil
import signal

import numpy as np
import SimpleITK as sitk
import slicer

from dcclnet_core import api
from dcclnet_core.data.synthetic import PHANTOM_CLASSES, create_phantom, write_phantom
from DCCLNetSlicerLib.scene import display, nodes

from harness import scenes
from harness.user import process_events
from support import create_noise, find_process_ids, permute_and_flip_axes, save_image, snapshot_directory


def wait_for_message(user):
    user.wait_until_idle()
    return user.get_visible_text(user.segment.message_widget)


def assert_result_equals(path, volume):
    expected = scenes.resample_file_to_volume(path, volume)
    predicted_masks = scenes.sample_segment_masks(nodes.find_latest_draft(volume), volume)
    for label_class in PHANTOM_CLASSES:
        assert predicted_masks[label_class.name].any() and np.array_equal(
            predicted_masks[label_class.name], expected == label_class.value
        ), path


def test_segment_all_matches_command_line_for_every_geometry(user_with_model, trained_run, tmp_path):
    user = user_with_model
    voxels, _, grid = create_phantom(7)
    sheared = grid.create_image(voxels)
    sheared.SetDirection((grid.direction_matrix @ [[1, 0, 0], [0, 1, 0.26], [0, 0, 0.9656]]).ravel().tolist())
    files = [
        save_image(grid.create_image(voxels), tmp_path / "in" / "oblique.nrrd"),
        save_image(
            permute_and_flip_axes(grid.create_image(voxels), (0, 1, 2), (True, False, False)),
            tmp_path / "in" / "left-händed.nii.gz",
        ),
        save_image(sheared, tmp_path / "in" / "sheared.nrrd"),
        *(write_phantom(seed, tmp_path / "in", None) for seed in (8, 9)),
    ]
    volumes = [scenes.load_volume(file) for file in files]
    assert np.linalg.det(np.reshape(sitk.ReadImage(str(files[1])).GetDirection(), (3, 3))) < 0
    scenes.add_parent_transform(volumes[3])
    scenes.add_parent_transform(volumes[4], nonlinear=True)
    unloaded_path = write_phantom(10, tmp_path / "unloaded", None)
    before = snapshot_directory(unloaded_path.parent)
    user.click(user.data.add_scene_button)
    user.click(user.data.add_directory_button, unloaded_path.parent)
    user.wait_until_idle()
    user.click(user.segment.segment_all_button)
    assert wait_for_message(user).startswith("Segmented 6 of 6 scans") and len(nodes.list_volumes()) == 5
    assert [node.GetDisplayVisibility() for node in nodes.list_segmentations()] == [1, 0, 0, 0, 0]

    results = api.segment(trained_run.model, [*files, unloaded_path], out=tmp_path / "cli", device="cpu")
    user.click_row("phantom10")
    user.wait_until_idle()
    for file, volume in zip([*files, unloaded_path], nodes.list_volumes(), strict=True):
        assert_result_equals(results[file], volume)
    assert user.segment.open_results_button.visible and snapshot_directory(unloaded_path.parent) == before


def test_result_is_new_visible_node_and_not_label_until_assigned(user_with_model, app, tmp_path):
    user = user_with_model
    volumes = scenes.load_phantoms(tmp_path, labeled_seeds=[0], unlabeled_seeds=[6])
    (existing_segmentation,) = nodes.list_segmentations()
    scan = volumes[0]
    before = nodes.compute_change_token(existing_segmentation)
    slicer.util.setSliceViewerLayers(background=scan)
    process_events(0.3)
    user.click(user.segment.segment_button)
    assert wait_for_message(user).startswith("Segmented phantom00")
    result = nodes.find_latest_draft(scan)
    assert nodes.compute_change_token(existing_segmentation) == before
    assert nodes.list_segmentations() == [existing_segmentation, result]
    assert result.GetDisplayVisibility()
    assert [(label_class.GetName(), label_class.GetColor()) for label_class in nodes.list_segments(result)] == [
        (label_class.name, label_class.color) for label_class in PHANTOM_CLASSES
    ]
    user.click(user.segment.show_3d_button)
    assert result.GetClosedSurfaceInternalRepresentation("Segment_1").GetNumberOfPoints()
    assert app.layout_manager.three_d_view.reset_count
    user.click(user.segment.edit_button)
    assert (app.selected_module, app.segment_editor.segmentation_node, app.segment_editor.source_volume_node) == (
        "SegmentEditor",
        result,
        scan,
    )

    user.select_item(user.segment.volume_combo_box, "phantom06")
    user.click(user.segment.segment_button)
    user.wait_until_idle()
    user.click(user.data.add_scene_button)
    assert [row[3] for row in user.get_table_rows()] == ["Labelled", "Unlabelled"]
    assert display.get_displayed_volume() is volumes[6]
    user.click_row("phantom06")
    user.select_item(user.data.row_editor.segmentation_combo_box, "phantom06 result")
    assert user.get_table_rows()[1][1:4:2] == ("phantom06 result", "Labelled")
    user.select_item(user.data.row_editor.segmentation_combo_box, "None")
    user.click(user.data.add_scene_button)
    assert user.get_table_rows()[1][1:4:2] == ("", "Unlabelled")
    assert "as a model drew them" in user.get_visible_text(user.data.message_widget)


def test_saved_result_is_label_only_after_correction(user_with_model, tmp_path):
    user = user_with_model
    (scan,) = scenes.load_phantoms(tmp_path / "data", labeled_seeds=[], unlabeled_seeds=[6]).values()
    user.click(user.segment.segment_button)
    user.widget.exit()
    other_scan = scenes.add_volume(create_noise(0))
    slicer.util.setSliceViewerLayers(background=other_scan)
    user.wait_until_idle()
    assert display.get_displayed_volume() is other_scan, "the views changed while the module was inactive"

    result = nodes.find_latest_draft(scan)
    storage = slicer.vtkMRMLSegmentationStorageNode()
    storage.SetFileName(str(tmp_path / "data" / "scans" / "phantom06.seg.nrrd"))
    for role in ("unlabelled", "labelled"):
        assert storage.WriteData(result)
        assert [summary.case.role for summary in api.check(tmp_path / "data").cases] == [role]
        scenes.set_segment_mask(
            result,
            "Segment_3",
            np.roll(scenes.sample_segment_masks(result, scan)["vessel"], 2, axis=1)[:5].repeat(2, 0),
            scan,
        )


def test_modified_or_removed_scan_gets_no_result(user_with_model, tmp_path):
    user = user_with_model
    volumes = scenes.load_phantoms(tmp_path, labeled_seeds=[], unlabeled_seeds=[0, 1, 2])
    scenes.add_volume(np.zeros((4, 5, 6), np.int16), "blank")
    user.click(user.data.add_scene_button)
    user.click(user.segment.segment_all_button)
    user.wait_until(lambda: user.segment.progress_widget.text_label.text == "Segmenting.")
    scenes.add_parent_transform(volumes[0])
    volumes[0].HardenTransform()
    slicer.mrmlScene.RemoveNode(volumes[1])
    message = wait_for_message(user)
    assert "blank\N{RIGHT DOUBLE QUOTATION MARK} has the same value" in message and "phantom00, phantom01" in message
    assert [nodes.get_reference_volume(node) for node in nodes.list_segmentations()] == [volumes[2]]


def test_cancel_kills_process_and_deletes_temporary_files(user_with_model, tmp_path):
    user = user_with_model
    root = user.controller.workspace.root_directory
    scenes.load_phantoms(tmp_path, labeled_seeds=[], unlabeled_seeds=[0])
    user.click(user.segment.segment_button)
    (temporary_directory,) = (root / "work").iterdir()
    user.wait_until(lambda: len(find_process_ids(temporary_directory)) == 2)
    user.click(user.segment.cancel_button)
    assert find_process_ids(temporary_directory) == []
    assert not any(root.rglob("*.nrrd"))
    assert nodes.list_segmentations() == []


def test_model_is_imported_and_exported_as_one_file(user_with_model, trained_run, tmp_path):
    user = user_with_model
    user.click(user.segment.import_model_button, shutil.copyfile(trained_run.model, tmp_path / "from Zoë.safetensors"))
    assert user.segment.model_combo_box.widget.currentText == "from Zoë: organ, lesion, vessel"
    user.click(user.segment.export_model_button, tmp_path / "shared")
    assert (tmp_path / "shared.safetensors").read_bytes() == trained_run.model.read_bytes()

    for content in (trained_run.model.read_bytes()[:-9], b"<html>Sign in</html>"):
        (tmp_path / "bad.safetensors").write_bytes(content)
        user.click(user.segment.import_model_button, tmp_path / "bad.safetensors")
        assert "is damaged, or is not a DCCLNet model" in wait_for_message(user)
        assert user.segment.model_combo_box.widget.count == 2
    user.click(user.segment.remove_model_button, True)
    assert user.segment.model_combo_box.widget.count == 1 and (tmp_path / "from Zoë.safetensors").exists()


def segment_and_find_worker(user):
    user.click(user.segment.segment_button)
    assert wait_for_message(user).startswith("Segmented phantom")
    return find_process_ids(*(user.controller.workspace.root_directory / "work").iterdir())


def test_worker_is_reused_and_replaced_after_it_dies(user_with_model, tmp_path):
    user = user_with_model
    volumes = scenes.load_phantoms(tmp_path, labeled_seeds=[], unlabeled_seeds=[0, 1])
    user.wait_until_idle()
    user.select_item(user.segment.volume_combo_box, "phantom00")
    process_ids = segment_and_find_worker(user)
    user.select_item(user.segment.volume_combo_box, "phantom01")
    assert segment_and_find_worker(user) == process_ids and len(process_ids) == 2
    os.killpg(process_ids[0], signal.SIGKILL)
    assert set(segment_and_find_worker(user)).isdisjoint(process_ids)
    other_scan_mask, warm_mask, cold_mask = (
        scenes.sample_segment_masks(node, volumes[1])["organ"] for node in nodes.list_segmentations()
    )
    assert np.array_equal(warm_mask, cold_mask) and not np.array_equal(warm_mask, other_scan_mask)
    (temporary_directory,) = (user.controller.workspace.root_directory / "work").iterdir()
    user.quit()
    assert find_process_ids(temporary_directory) == []


def test_worker_exits_when_training_starts(user_with_model, tmp_path):
    user = user_with_model
    scenes.load_phantoms(tmp_path, labeled_seeds=[0], unlabeled_seeds=[1])
    worker_process_ids = set(segment_and_find_worker(user))
    user.click(user.train.train_button)
    user.wait_until(
        lambda: worker_process_ids.isdisjoint(
            find_process_ids(*(user.controller.workspace.root_directory / "work").iterdir())
        ),
        10,
    )
    assert worker_process_ids and user.controller.train_presenter.is_busy
