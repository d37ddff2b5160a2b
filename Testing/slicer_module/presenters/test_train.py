"""The Train panel, driven by simulated clicks, with the real engine in a subprocess."""

import json
import os
import re
import signal

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.utils.atomic_io import read_json_lines
from DCCLNetSlicerLib.logic.run_store import RunState, TrainingRun
from DCCLNetSlicerLib.scene import nodes

from harness import scenes
from harness.user import load_module, process_events
from support import TINY_SETTINGS, find_process_ids, run_python, save_image


@pytest.fixture
def phantom_volumes(tmp_path):
    return scenes.load_phantoms(tmp_path / "data", labeled_seeds=(0, 1, 2, 3), unlabeled_seeds=(4, 5))


@pytest.fixture
def recipe_path(tmp_path):
    settings = TINY_SETTINGS | {
        "aux_decoders": "false",
        "size": 64,
        "widths": "8,16",
        "labeled_batch": 4,
        "learning_rate": 0.02,
    }
    path = tmp_path / "small.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
    return path


def start_training(user, recipe_path):
    user.click(user.train.advanced_section.toggle_button)
    user.select_item(user.train.recipe_combo_box, "Choose a recipe file", recipe_path)
    user.click(user.train.train_button)
    user.wait_until(lambda: user.train.stop_button.visible and user.train.stop_button.enabled)
    return user.controller.train_presenter.selected_run


def wait_for_run_summary(user):
    user.wait_until_idle()
    return user.get_visible_text(user.train.run_summary_widget)


def test_train_stop_reopen_resume_and_segment_match_command_line(open_module, phantom_volumes, recipe_path, tmp_path):
    user = open_module()
    user.click(user.data.add_scene_button)
    for name, role in (("phantom02", "Validation"), ("phantom03", "Test")):
        user.click_row(name)
        user.select_item(user.data.row_editor.role_combo_box, role)
    user.train.minutes_spin_box.setValue(1)
    run = start_training(user, recipe_path)
    user.wait_until(lambda: len(run.history.loss_curve) > 2 and run.history.dice_curve)
    process_events(0.2)
    assert "seconds left" in user.train.run_progress_widget.text_label.text
    assert user.train.run_progress_widget.progress_bar.value > 0
    for image_label in (user.train.plot.curves_label, user.train.plot.preview_label):
        assert image_label.visible and not image_label.pixmap.isNull()
    user.click(user.train.stop_button)
    assert wait_for_run_summary(user).startswith("Stopped at") and not run.load_evaluation_summaries()
    assert "organ, lesion, vessel" in user.segment.model_combo_box.widget.currentText
    steps_at_stop = run.history.final_event["steps"]
    user.quit()
    slicer.mrmlScene.Clear()

    user = open_module()
    user.click(user.train.resume_button)
    user.wait_until(lambda: user.train.stop_button.enabled)
    user.quit()  # training continues

    user = open_module()
    run = user.controller.train_presenter.selected_run
    assert run.state is RunState.RUNNING and not user.train.train_button.enabled
    assert re.match(
        r"Finished. It learned from 2 labeled scans.* Dice (0.9|1.0)\d on 1 test scan", wait_for_run_summary(user)
    )
    assert run.history.final_event["steps"] > steps_at_stop
    assert [event["kind"] for event in read_json_lines(run.run_directory.events_path)].count("scoring") == 1

    scan_path = tmp_path / "data" / "scans" / "phantom05.nrrd"
    scan = scenes.load_volume(scan_path)
    process_events(0.3)
    user.click_count = 0
    user.click(user.segment.segment_button)
    user.wait_until_idle()
    assert user.click_count == 1
    status, output = run_python(
        "-m", "dcclnet_core.segment", run.run_directory.path, scan_path, "--out", tmp_path / "cli"
    )
    assert status == 0, output
    expected = scenes.resample_file_to_volume(tmp_path / "cli" / scan_path.name, scan)
    predicted_masks = scenes.sample_segment_masks(user.controller.segment_presenter.result_node, scan)
    for value, name in enumerate(("organ", "lesion", "vessel"), 1):
        assert predicted_masks[name].any() and np.array_equal(predicted_masks[name], expected == value)


def test_one_click_starts_training_and_cancel_kills_all_processes(user, phantom_volumes):
    user.click(user.train.train_button)
    user.wait_until(
        lambda: (
            user.controller.train_presenter.selected_run
            and user.controller.train_presenter.selected_run.history.phase in ("plan", "progress")
        )
    )
    run = user.controller.train_presenter.selected_run
    assert user.click_count == 1 and len(user.get_table_rows()) == 6 and len(find_process_ids(run.path)) == 2
    user.click(user.train.cancel_run_button)
    assert find_process_ids(run.path) == [] and wait_for_run_summary(user).startswith("Cancelled")


def test_run_can_be_canceled_after_launcher_and_slicer_exit(open_module, phantom_volumes, recipe_path):
    user = open_module()
    run = start_training(user, recipe_path)
    user.quit()
    os.kill(find_process_ids(run.path)[0], signal.SIGKILL)
    process_events(0.2)
    assert len(find_process_ids(run.path)) == 1

    user = open_module()
    user.click(user.train.cancel_run_button)
    assert find_process_ids(run.path) == [] and user.train.resume_button.enabled


def test_killed_run_is_reported_and_deletion_keeps_labels(user, phantom_volumes, recipe_path):
    reference_masks = scenes.sample_segment_masks(nodes.list_segmentations()[0], phantom_volumes[0])
    run = start_training(user, recipe_path)
    slicer.mrmlScene.Clear()
    os.kill(find_process_ids(run.path)[-1], signal.SIGKILL)
    assert "interrupted" in wait_for_run_summary(user) and user.train.resume_button.enabled
    (log,) = user.click(user.train.log_button, None)
    assert "Step 1 " in log

    (run.scans_directory / "my correction.seg.nrrd").write_text("mine")
    user.click(user.train.delete_button, False)
    assert run.run_directory.contains_run()
    (prompt,) = user.click(user.train.delete_button, True)
    assert str(run.labels_directory) in prompt and not user.train.run_combo_box.widget.visible
    assert [path.name for path in run.path.rglob("*") if path.is_file()] == ["my correction.seg.nrrd"]
    assert len(list(run.labels_directory.iterdir())) == 4
    assert np.array_equal(
        scenes.resample_file_to_volume(next(run.labels_directory.glob("phantom00*")), phantom_volumes[0]) == 1,
        reference_masks["organ"],
    )


def test_invalid_dataset_is_reported_and_leaves_no_run(user, phantom_volumes):
    nodes.list_segmentations()[1].GetSegmentation().RemoveSegment("Segment_3")
    user.click(user.train.train_button)
    user.wait_until_idle()
    message = user.get_visible_text(user.train.message_widget)
    assert "did not start" in message and "has no vessel" in message and "--" not in message and "/" not in message
    assert user.get_table_rows()[1][-1] == "Segment missing"
    assert not any(user.controller.workspace.runs_directory.iterdir())
    assert not any(user.controller.workspace.labels_directory.iterdir())


def test_training_failure_is_explained_and_log_is_available(user, phantom_volumes, recipe_path):
    recipe_path.write_text(recipe_path.read_text().replace("0.02", "1e30"))
    user.click(user.train.advanced_section.toggle_button)
    user.select_item(user.train.recipe_combo_box, "Choose a recipe file", recipe_path)
    user.click(user.train.train_button)
    assert wait_for_run_summary(user).startswith("Training failed. The loss or the weights were no longer finite")
    assert "--" not in wait_for_run_summary(user) and "Traceback" in user.click(user.train.log_button, None)[0]


def test_advanced_options_are_passed_to_engine(user, phantom_volumes):
    user.click(user.train.advanced_section.toggle_button)
    user.select_item(user.train.recipe_combo_box, "As in the paper")
    user.click(user.train.train_button)
    user.wait_until_idle()
    assert "needs the pretrained weights" in user.get_visible_text(user.train.message_widget)

    user.select_item(user.train.setting_combo_boxes["vit"], "Off")
    user.select_item(user.train.device_combo_box, "cpu")
    user.train.seed_spin_box.setValue(7)
    user.click(user.train.train_button)
    user.wait_until(
        lambda: (
            user.controller.train_presenter.selected_run
            and user.controller.train_presenter.selected_run.run_directory.contains_run()
        )
    )
    run_directory = user.controller.train_presenter.selected_run.run_directory
    with run_directory.open_record(run_directory.config_path) as run_config:
        recipe_values = [run_config["recipe"][key] for key in ("name", "minutes", "vit", "aux_decoders")]
        assert (recipe_values, run_config["seed"], run_config["device"]) == (["paper", 5, False, True], 7, "cpu")


def test_workspace_is_private_and_temporary_files_are_deleted(user, tmp_path):
    user.click(user.data.samples_button)
    user.wait_until_idle()
    root = user.controller.workspace.root_directory
    assert root == tmp_path / "Zoë's data" / "DCCLNetSlicer" and root.stat().st_mode & 0o077 == 0
    assert any(root.rglob("*.nrrd"))
    user.quit()
    assert not any(root.rglob("*.nrrd"))


def test_module_self_test_passes(capsys):
    test = load_module().DCCLNetSlicerTest("test_end_to_end")
    test.debug()
    assert "The test passed" in capsys.readouterr().out


def test_two_modality_model_segments_joined_scans_and_rejects_single_modality(user, recipe_path, tmp_path):
    voxels, labels, grid = create_phantom(0)
    save_image(
        sitk.JoinSeries([grid.create_image(voxels), grid.create_image(-voxels)]), tmp_path / "data" / "stacked.nrrd"
    )
    save_image(grid.create_image(labels), tmp_path / "data" / "stacked_gt.nrrd")
    user.controller.data_presenter.add_directory(tmp_path / "data", fourth_axis="sequences")
    user.wait_until(user.get_table_rows)
    ijk_to_ras = np.array([[-1.5, 0, 0, 20], [0, -1.5, 0, 30], [0, 0, 5, 10], [0, 0, 0, 1]])
    t1_scan, _ = (
        scenes.add_volume(sign * create_phantom(1)[0], name, ijk_to_ras) for sign, name in ((1, "t1"), (-1, "t2"))
    )
    user.click(user.data.add_scene_button)
    user.click_row("t1")
    user.click_row("t2", extend_selection=True)
    user.click(user.data.row_editor.join_button)
    start_training(user, recipe_path)
    user.click(user.train.stop_button)
    assert wait_for_run_summary(user).startswith("Stopped at")

    scenes.add_volume(voxels, "single")
    user.click(user.data.add_scene_button)
    user.click(user.segment.segment_all_button)
    user.wait_until_idle()
    message = user.get_visible_text(user.segment.message_widget)
    assert "Segmented 1 of 2" in message and nodes.find_latest_draft(t1_scan)
    assert "takes 2 sequences" in message and "press Join" in message and "YAML" not in message


def test_long_history_is_read_incrementally_before_summary(user, tmp_path):
    run = user.controller.train_presenter.run_store.create_run()
    run.run_directory.path.mkdir()
    progress = {"kind": "progress", "time": 0, "seconds_left": 0, "losses": {"total": 1}}
    events = [*(progress | {"progress": step / 10_000} for step in range(5001)), {"kind": "stopped", "undertrained": 0}]
    run.run_directory.events_path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    run.process.job_directory.write_response({"result": {"finished": False}})
    reloaded_run = TrainingRun(run.path, user.controller.workspace)
    user.controller.train_presenter.run_store.add_run(reloaded_run)
    user.controller.process_tick()
    assert 0 < len(reloaded_run.history.loss_curve) < 5001 and user.controller.train_presenter.run_summary is None
    user.wait_until(lambda: user.controller.train_presenter.run_summary)
    assert wait_for_run_summary(user).startswith("Stopped at 50%") and len(reloaded_run.history.loss_curve) == 5001
