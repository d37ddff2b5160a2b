"""Slicer sequences: import of frames as cases, and per-frame segmentation results."""

import numpy as np
import pytest
import slicer

from dcclnet_core import api
from dcclnet_core.data.synthetic import PHANTOM_CLASSES, create_phantom
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.label_classes import LabelClass
from DCCLNetSlicerLib.scene import nodes, sequences
from DCCLNetSlicerLib.scene.scene_scan import SceneScan

from harness import scenes
from harness.table import LIVER_AND_SPLEEN_MASKS, get_message_text, get_row_statuses, stage_table_cases
from support import create_box_labels, create_image, create_noise, permute_and_flip_axes, save_dicom, save_image

SHIFTED_MASKS = {name: np.roll(mask, 1, axis=2) for name, mask in LIVER_AND_SPLEEN_MASKS.items()}


def test_sequence_frames_become_cases_labeled_where_annotated(user):
    scan, browser = scenes.add_cine([create_noise(seed) for seed in range(4)])
    scenes.add_segmentation_sequence(scan, browser, {1: LIVER_AND_SPLEEN_MASKS, 2: {"liver": create_box_labels() < 0}})
    scenes.add_segmentation(scan, SHIFTED_MASKS, "fixed")
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["OK"] * 4 and "Not used: fixed" in get_message_text(user)
    assert [row[:3] for row in user.get_table_rows()] == [
        (f"cine_frame0{number}", "outline" if number == 2 else "", "cine") for number in (1, 2, 3, 4)
    ]
    user.click_row("cine_frame04")
    assert browser.GetSelectedItemNumber() == 3 and not user.controller.data_presenter.checker.is_pending
    user.select_item(user.data.row_editor.segmentation_combo_box, "fixed")
    cases = list(stage_table_cases(user).values())
    assert all(
        np.array_equal(read_scan_source(case.source).voxels, create_noise(seed)) for seed, case in enumerate(cases)
    )
    assert np.array_equal(read_labels(cases[1].label_path).voxels, create_box_labels())
    assert np.array_equal(read_labels(cases[3].label_path).voxels, np.roll(create_box_labels(), 1, axis=2))


def test_duplicated_label_frames_are_not_paired(user):
    scan, browser = scenes.add_cine([create_noise(seed) for seed in range(3)])
    label = scenes.add_segmentation_sequence(scan, browser, {0: SHIFTED_MASKS, 1: LIVER_AND_SPLEEN_MASKS})
    browser.SetSaveChanges(nodes.find_sequence_node(label), True)
    browser.SetSelectedItemNumber(2)
    user.click(user.data.add_scene_button)
    assert [row[1] for row in user.get_table_rows()] == ["outline", "", ""]
    assert "cine_frame02, cine_frame03" in get_message_text(user)
    user.click_row("cine_frame02")
    user.select_item(user.data.row_editor.segmentation_combo_box, "outline")
    assert [row[1] for row in user.get_table_rows()] == ["outline", "outline", ""]


def test_result_frames_are_independent_and_retain_edits():
    scan, browser = scenes.add_cine([create_noise(seed) for seed in range(3)])
    browser.SetSaveChanges(nodes.find_sequence_node(scan), True)
    frames = [SceneScan(scan, index) for index in nodes.get_frames(scan)]
    initial_tokens = [frame.compute_change_token() for frame in frames]
    result = None
    for index, masks in (("40", LIVER_AND_SPLEEN_MASKS), ("80", SHIFTED_MASKS)):
        result = sequences.add_result_frame(scenes.add_segmentation(scan, masks), scan, index, result)
    assert nodes.list_segmentations() == [result] and nodes.list_segments(result) == []

    browser.SetSelectedItemNumber(1)
    edited_mask = LIVER_AND_SPLEEN_MASKS["liver"][:, :, ::-1]
    scenes.set_segment_mask(result, result.GetSegmentation().GetNthSegmentID(0), edited_mask, scan)
    for number, expected in ((2, SHIFTED_MASKS["liver"]), (1, edited_mask)):
        browser.SetSelectedItemNumber(number)
        assert np.array_equal(scenes.sample_segment_masks(result, scan)["liver"], expected)
    assert [frame.compute_change_token() for frame in frames] == initial_tokens


def create_sequence_storage_node(path):
    storage_node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLVolumeSequenceStorageNode")
    storage_node.SetFileName(str(path))
    return storage_node


def load_sequence(path):
    sequence = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSequenceNode")
    assert create_sequence_storage_node(path).ReadData(sequence)
    return sequence


@pytest.mark.parametrize("flips", [(False, False, False), (True, False, False)], ids=["right-handed", "left-handed"])
def test_sequence_result_file_matches_scan_frames(tmp_path, flips):
    image = permute_and_flip_axes(create_image(create_noise(0)), (0, 1, 2), flips)
    grid = read_scan(save_image(image, tmp_path / "frame.nrrd")).grid
    ijk_to_ras = np.eye(4)
    ijk_to_ras[:3] = np.diag([-1, -1, 1]) @ np.column_stack([grid.direction_matrix * grid.spacing, grid.origin])
    scan, _ = scenes.add_cine(
        [np.roll(create_box_labels(), shift, axis=2) for shift in range(3)], ijk_to_ras=ijk_to_ras
    )
    sequence = nodes.find_sequence_node(scan)
    sequence.SetIndexName("trigger time")
    sequence.SetIndexUnit("ms")
    path = tmp_path / "cine.seq.nrrd"
    assert create_sequence_storage_node(path).WriteData(sequence)
    frames = [read_scan(path, number) for number in (1, 2, 3)]
    labels = np.stack([frame.voxels for frame in frames])
    classes = [LabelClass(205), LabelClass(420)]
    write_labels(tmp_path / "result.seq.nrrd", labels, classes, frames[0].grid, path)

    scans = load_sequence(path)
    results = load_sequence(tmp_path / "result.seq.nrrd")
    assert (results.GetIndexName(), results.GetIndexUnit()) == ("trigger time", "ms")
    assert [results.GetNthIndexValue(number) for number in range(results.GetNumberOfDataNodes())] == ["0", "40", "80"]
    for number in range(3):
        frame = scans.GetNthDataNode(number)
        result = results.GetNthDataNode(number)
        assert result.IsA("vtkMRMLLabelMapVolumeNode")
        assert scenes.get_ijk_to_ras(result) == pytest.approx(scenes.get_ijk_to_ras(frame))
        expected = np.array([0, 205, 420])[slicer.util.arrayFromVolume(frame)]
        assert expected.any() and np.array_equal(slicer.util.arrayFromVolume(result), expected)


def test_segment_creates_result_per_frame_and_retains_warnings(user_with_model, trained_run, tmp_path):
    user = user_with_model
    voxels, _, grid = create_phantom(7)
    frames = [voxels, np.roll(voxels, 5, axis=2)]
    frame_paths = [
        save_image(grid.create_image(frame), tmp_path / "in" / f"{number}.nrrd") for number, frame in enumerate(frames)
    ]
    first_frame_volume = scenes.load_volume(frame_paths[0])
    scan, browser = scenes.add_cine(frames, ijk_to_ras=scenes.get_ijk_to_ras(first_frame_volume))
    slicer.mrmlScene.RemoveNode(first_frame_volume)
    browser.SetSelectedItemNumber(1)
    user.click(user.segment.segment_button)
    user.wait_until_idle()
    assert user.get_visible_text(user.segment.message_widget).startswith("Segmented 2 of 2 frames")
    expected_paths = api.segment(trained_run.model, frame_paths, out=tmp_path / "cli", device="cpu")
    (result,) = nodes.list_segmentations()
    for number in (1, 0, 1):
        browser.SetSelectedItemNumber(number)
        expected = scenes.resample_file_to_volume(expected_paths[frame_paths[number]], scan)
        actual_masks = scenes.sample_segment_masks(result, scan)
        assert expected.any()
        for label_class in PHANTOM_CLASSES:
            assert np.array_equal(actual_masks[label_class.name], expected == label_class.value)

    slicer.mrmlScene.Clear()
    wide_image = grid.create_image(voxels.astype(np.int16))
    wide_image.SetSpacing([4 * spacing for spacing in grid.spacing])
    save_dicom(wide_image, tmp_path / "dicom" / "wide")
    user.click(user.data.add_directory_button, tmp_path / "dicom")
    user.wait_until(user.get_table_rows)
    user.click(user.segment.segment_all_button)
    user.wait_until_idle()
    message = user.get_visible_text(user.segment.message_widget)
    assert "wide\N{RIGHT DOUBLE QUOTATION MARK} covers" in message
    user.click(user.segment.export_model_button, tmp_path / "shared")
    user.wait_until_idle()
    assert "wide\N{RIGHT DOUBLE QUOTATION MARK} covers" in user.get_visible_text(user.segment.warning_widget)
