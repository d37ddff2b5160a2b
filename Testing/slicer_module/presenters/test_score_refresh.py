"""The Scores and Review panels update when a run's inputs change."""

import shutil

import numpy as np
import SimpleITK as sitk

from dcclnet_core.data.synthetic import write_phantom
from DCCLNetSlicerLib.logic.run_store import TrainingRun

from harness import scenes
from support import SMALL_SETTINGS, save_image


def test_panels_update_after_file_changes_scene_edits_and_deleted_drafts(user, trained_run, tmp_path, monkeypatch):
    original_start = TrainingRun.start
    options = {
        "minutes": None,
        "settings": SMALL_SETTINGS | {"steps": 1, "learning_rate": 1e-5},
        "start_from": trained_run.model,
    }
    monkeypatch.setattr(
        TrainingRun, "start", lambda run, engine, job, arguments: original_start(run, engine, job, arguments | options)
    )
    monkeypatch.setattr("DCCLNetSlicerLib.logic.score_tracker._POLL_INTERVAL_SECONDS", 0)
    data_directory = tmp_path / "data"
    for seed in (0, 12, 14):
        write_phantom(seed, data_directory, None if seed == 12 else data_directory)
    user.click(user.data.add_directory_button, data_directory)
    user.wait_until_idle()
    user.click_row("phantom14")
    user.select_item(user.data.row_editor.role_combo_box, "Test")
    user.click(user.train.train_button)
    user.wait_until_idle()
    run = user.controller.train_presenter.selected_run
    scores = user.controller.scores_presenter
    assert float(scores.table_rows_by_run[run][2][:4]) > 0.8 and "not verified" not in scores.table_rows_by_run[run][2]

    label_path = data_directory / "phantom14.seg.nrrd"
    label = sitk.ReadImage(str(label_path))
    label[:, :, :] = sitk.GetImageFromArray(np.roll(sitk.GetArrayFromImage(label), 9, axis=2))
    save_image(label, label_path)
    user.wait_until_idle()
    user.wait_until_idle()
    dice_text = scores.table_rows_by_run[run][2]
    assert float(dice_text[:4]) < 0.6
    assert "not verified" not in dice_text
    assert "may be mislabeled" in scores.score_summary.text
    assert dice_text in user.controller.train_presenter.run_summary.text

    user.click_row("phantom14")
    user.wait_until_idle()
    case_table = user.controller.data_presenter.case_table
    (row,) = (row for row in case_table.rows if row.name == "phantom14")
    node = case_table.get_label_node(row)
    scan = case_table.get_scan_node(row)
    scenes.set_segment_mask(
        node, node.GetSegmentation().GetNthSegmentID(0), scenes.resample_file_to_volume(label_path, scan) > 0, scan
    )
    user.wait_until_idle()
    assert "earlier segmentations of phantom14" in scores.score_summary.text
    assert "mislabeled" not in scores.score_summary.text
    assert "(not verified)" in scores.table_rows_by_run[run][2]

    shutil.rmtree(run.run_directory.drafts_directory)
    user.click(user.review.next_button)
    user.wait_until(lambda: user.controller.review_presenter.draft_session)
    assert user.controller.review_presenter.draft_session.entry.name == "phantom12"
