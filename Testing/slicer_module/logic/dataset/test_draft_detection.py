"""Unedited drafts and results of Segment, in the case table and in volume measurements."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from dcclnet_core.data.draft_detection import is_unedited_draft
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.geometry.orientation import Orientation
from dcclnet_core.io.image_reader import read_header
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass
from DCCLNetSlicerLib.scene import node_reader, node_writer, sequences
from DCCLNetSlicerLib.scene.draft_session import DraftSession

from harness import mrml, scenes
from support import create_box_labels, create_noise, load_voxel_array, save_image

CLASSES = LabelClass(205, "liver"), LabelClass(500, "spleen")
VOXEL_MILLILITERS = 0.8 * 1.1 * 3 / 1000


def write_result(directory, name, image):
    """Write a scan and a prediction for it, and return both paths."""
    scan = save_image(image, directory / f"{name}.nrrd")
    result = directory / f"{name}.seg.nrrd"
    write_labels(result, create_box_labels(), CLASSES, read_header(scan, "image").grid, scan, is_draft=True)
    return scan, result


def load_scan_with_result(directory, name, image):
    scan_path, result_path = write_result(directory, name, image)
    scan = scenes.load_volume(scan_path)
    return scan, node_reader.load_result(result_path, scan, "")


def paint_liver(node, scan, mask):
    scenes.set_segment_mask(node, node.GetSegmentation().GetSegmentIdBySegmentName("liver"), mask, scan)


def save_volumes(user, path):
    user.click(user.scores.save_volumes_button, path)
    user.wait_until_idle()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["Case"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("checked_slices", "edited_slice", "expected"),
    [((), None, True), ((), 1, False), ((0, 2), None, True), ((2,), 1, True), ((1, 2), 1, False)],
)
def test_accepted_label_is_draft_unless_accepted_slice_was_edited(tmp_path, checked_slices, edited_slice, expected):
    scan, node = load_scan_with_result(tmp_path, "scan", create_noise(0))
    scenes.add_parent_transform(scan, node)
    if edited_slice is not None:
        mask = create_box_labels() == 1
        mask[edited_slice] = np.roll(mask[edited_slice], 1, axis=1)
        paint_liver(node, scan, mask)
    grid = read_header(tmp_path / "scan.nrrd", "image").grid
    entry = SimpleNamespace(scan_hash="hash", index_to_lps=Orientation.from_grid(grid).compute_affine(grid).tolist())
    accepted_path = tmp_path / "accepted.seg.nrrd"
    DraftSession(entry, None, scan, node, None, checked_slices).save(accepted_path, tmp_path / "as_edited.seg.nrrd")
    assert is_unedited_draft(accepted_path) == expected


@pytest.mark.parametrize("as_segmentation", [False, True])
def test_loaded_label_map_prediction_remains_draft_until_edited(app, tmp_path, as_segmentation):
    scan_path = save_image(create_noise(0), tmp_path / "scan.nii.gz")
    result_path = tmp_path / "result.nii.gz"
    write_labels(
        result_path, create_box_labels(), CLASSES, read_header(scan_path, "image").grid, scan_path, is_draft=True
    )
    scan = scenes.load_volume(scan_path)
    node = scenes.load_segmentation(result_path) if as_segmentation else scenes.load_volume(result_path, labelmap=True)
    app.log = mrml.capture_vtk_errors()  # Slicer logs that a NIfTI file has no segment fields
    copy_path = tmp_path / f"copy{node_writer.get_label_extension(node)}"
    node_writer.write_label(node, scan, copy_path)
    assert is_unedited_draft(copy_path)
    if as_segmentation:
        scenes.set_segment_mask(
            node, node.GetSegmentation().GetNthSegmentID(0), np.roll(create_box_labels() == 1, 1, axis=2), scan
        )
    else:
        slicer.util.arrayFromVolume(node)[0, 0, 0] = 205
    node_writer.write_label(node, scan, copy_path)
    assert not is_unedited_draft(copy_path)


def test_volumes_include_files_from_segment_all(user_with_model, tmp_path):
    user = user_with_model
    for seed in (7, 8):
        write_phantom(seed, tmp_path / "scans", None)
    user.click(user.data.add_directory_button, tmp_path / "scans")
    user.wait_until_idle()
    user.click(user.segment.segment_all_button)
    user.wait_until_idle()
    rows = save_volumes(user, tmp_path / "volumes.csv")
    assert list(rows) == ["phantom07", "phantom08"]
    for row in user.controller.data_presenter.case_table.rows:
        expected = (load_voxel_array(row.result_path) == 1).sum() * 1.5 * 1.5 * 5 / 1000
        assert float(rows[row.name]["organ (ml)"]) == pytest.approx(expected, abs=1e-3) != 0
        assert rows[row.name]["Note"] == "A model's draft, unedited and not checked."


def test_volumes_include_predictions_and_report_skipped_scans(user, tmp_path):
    names = "assigned", "unedited", "edited", "ignored"
    loaded = {name: load_scan_with_result(tmp_path, name, create_noise(seed)) for seed, name in enumerate(names)}
    paint_liver(
        loaded["edited"][1], loaded["edited"][0], (create_box_labels() == 1) & (np.arange(5) == 1)[:, None, None]
    )
    scenes.load_volume(save_image(create_noise(5), tmp_path / "unsegmented.nrrd"))
    user.click(user.data.add_scene_button)
    user.click_row("assigned")
    user.select_item(user.data.row_editor.segmentation_combo_box, loaded["assigned"][1].GetName())
    user.click_row("ignored")
    user.select_item(user.data.row_editor.role_combo_box, "Ignored")
    user.wait_until_idle()
    assert [row[0] for row in user.get_table_rows() if row[1].startswith("Unedited draft")] == ["assigned"]
    load_scan_with_result(tmp_path, "unlisted", create_noise(6))
    load_scan_with_result(tmp_path, "default", sitk.GetImageFromArray(create_noise(7)))
    cine, _ = scenes.add_cine(
        [create_noise(8), create_noise(9)], ijk_to_ras=scenes.get_ijk_to_ras(loaded["assigned"][0])
    )
    sequences.add_result_frame(node_reader.load_result(tmp_path / "assigned.seg.nrrd", cine, ""), cine, "40", None)

    rows = save_volumes(user, tmp_path / "volumes.csv")
    voxel_counts = {
        name: round(float(row["liver (ml)"]) / VOXEL_MILLILITERS) if row["liver (ml)"] else ""
        for name, row in rows.items()
    }
    expected_counts = {"assigned": 48, "unedited": 48, "edited": 24, "unlisted": 48, "cine_frame02": 48}
    assert voxel_counts == expected_counts | dict.fromkeys(("ignored", "unsegmented", "default", "cine_frame01"), "")
    assert [rows[name]["Note"] for name in names] == [
        "A model's draft, accepted unedited.",
        "A model's draft, unedited and not checked.",
        "A model's result, edited.",
        "Left out: Its role is Ignored.",
    ]
    assert "no result" in rows["unsegmented"]["Note"]
    assert "ignored, unsegmented" in user.get_visible_text(user.scores.message_widget)
    assert user.scores.confirm_headers_check_box.visible
    assert user.scores.confirm_headers_check_box.text in rows["default"]["Note"]
    user.scores.confirm_headers_check_box.setChecked(True)
    user.click(user.scores.volumes_button)
    user.wait_until_idle()
    table = user.controller.scores_presenter.volume_table_node
    row_index = list(rows).index("default")
    assert float(table.GetCellText(row_index, 1)) == 0.048 and "taken as stated" in table.GetCellText(row_index, 3)
