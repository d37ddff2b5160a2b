"""Importing DICOM directories, 4D files and MR sequences, and resolving the findings about their labels."""

import json

import numpy as np
import SimpleITK as sitk
import slicer

from dcclnet_core import api
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.scan_reader import read_scan_source
from DCCLNetSlicerLib.scene import display, nodes

from harness import scenes
from harness.table import (
    LIVER_AND_SPLEEN_MASKS,
    add_labeled_scan,
    find_choice_button,
    get_message_text,
    get_row_statuses,
    stage_table_cases,
)
from support import create_box_labels, create_image, create_noise, save_dicom, save_image, snapshot_directory


def save_4d_image(volumes, path):
    return save_image(sitk.JoinSeries([create_image(voxels) for voxels in volumes]), path)


def display_case(user, name):
    user.click_row(name)
    user.wait_until_idle()
    return display.get_displayed_volume()


def test_add_directory_lists_displays_and_exports_dicom_series_and_frames(user, tmp_path):
    directory = tmp_path / "data"
    save_dicom(create_image(create_noise(0)), directory / "anna", patient="007")
    save_dicom(
        create_image(create_noise(9)), directory / "anna", series_number=2, description="localizer", patient="007"
    )
    save_image(create_box_labels(), directory / "anna_gt.nrrd")
    save_4d_image([create_noise(1), create_noise(2)], directory / "ben.nii.gz")
    save_4d_image([0 * create_box_labels(), create_box_labels(2, 1)], directory / "ben_gt.nii.gz")
    before = snapshot_directory(directory)
    user.click(user.data.add_directory_button, directory)
    assert get_row_statuses(user) == ["OK"] * 3 and "as localizers" in get_message_text(user)
    assert sorted((row[0], *row[2:4]) for row in user.get_table_rows()) == [
        ("anna", "007", "Labelled"),
        ("ben_frame01", "ben", "Unlabelled"),
        ("ben_frame02", "ben", "Labelled"),
    ]
    for name, voxels, labels in (
        ("anna", create_noise(0), create_box_labels()),
        ("ben_frame02", create_noise(2), create_box_labels(2, 1)),
    ):
        scan = display_case(user, name)
        assert np.array_equal(slicer.util.arrayFromVolume(scan), voxels)
        assert np.array_equal(scenes.sample_segment_masks(nodes.list_segmentations()[0], scan)["Label 2"], labels == 2)

    user.click(user.data.export_button, tmp_path / "bin")
    user.wait_until_idle()
    (exported,) = (tmp_path / "bin").glob("*/dataset.yaml")
    case_hashes = [[summary.case_hash for summary in api.check(data).cases] for data in (directory, exported)]
    assert case_hashes[0] == case_hashes[1] and snapshot_directory(directory) == before


def test_reimport_as_sequences_keeps_modalities_after_label_edit(user, tmp_path):
    save_4d_image([create_noise(1), create_noise(2)], tmp_path / "data" / "ben.nii.gz")
    save_image(create_box_labels(), tmp_path / "data" / "ben_gt.nii.gz")
    user.click(user.data.add_directory_button, tmp_path / "data")
    user.wait_until(user.get_table_rows)
    assert len(user.get_table_rows()) == 2
    assert "has 2 frames" in get_message_text(user)
    assert "--" not in get_message_text(user)
    user.click(user.data.reimport_button)
    user.wait_until(lambda: len(user.get_table_rows()) == 1)
    assert user.data.reimport_button.text == "The MR sequences are frames in time"

    scan = display_case(user, "ben")
    (label,) = nodes.list_segmentations()
    edited = np.roll(create_box_labels() == 1, 1, 2)
    scenes.set_segment_mask(label, label.GetSegmentation().GetNthSegmentID(0), edited, scan)
    assert get_row_statuses(user) == ["OK"]
    case = stage_table_cases(user)["ben"]
    assert np.array_equal(read_scan_source(case.source).extra_modalities[0], create_noise(2))
    assert np.array_equal(read_labels(case.label_path).voxels == 1, edited)


def test_numbered_modality_files_form_one_case_and_missing_one_is_reported(user, tmp_path):
    for seed, name in enumerate(("a_0000", "a_0001", "b_0000")):
        save_image(create_noise(seed), tmp_path / "data" / "imagesTr" / f"{name}.nrrd")
        save_image(create_box_labels(), tmp_path / "data" / "labelsTr" / f"{name[0]}.nrrd")
    user.click(user.data.add_directory_button, tmp_path / "data")
    assert get_row_statuses(user) == ["OK", "Sequence missing"] and "b_0001" in get_message_text(user)
    assert [len(case.extra_modality_paths) for case in stage_table_cases(user).values()] == [1, 0]


def test_join_merges_loaded_scans_as_modalities_in_name_order(user):
    t2_scan, _ = add_labeled_scan("t2")
    t1_scan, _ = add_labeled_scan("t1", None)
    user.click(user.data.add_scene_button)
    user.click_row("t2")
    user.click_row("t1", extend_selection=True)
    user.click(user.data.row_editor.join_button)
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["OK"] and user.get_table_rows()[0][:2] == ("t1 + t2", "t2 outline")
    scan = read_scan_source(stage_table_cases(user)["t1 + t2"].source)
    expected = [slicer.util.arrayFromVolume(node) for node in (t1_scan, t2_scan)]
    assert np.array_equal([scan.voxels, *scan.extra_modalities], expected)


def test_finding_choice_is_summarized_excludes_later_labels_and_can_be_reset(user, tmp_path):
    sparse_labels = np.zeros_like(create_box_labels())
    sparse_labels[[0, 1, 4], 2:8, 1:7] = 1
    scene_geometry = {"spacing": (1, 1, 1), "direction": (-1, 0, 0, 0, -1, 0, 0, 0, 1)}
    save_image(create_image(create_noise(0), **scene_geometry), tmp_path / "data" / "a.nrrd")
    save_image(
        create_image(create_box_labels(1, 1), **scene_geometry, origin=(900, 0, 0)), tmp_path / "data" / "a_gt.nrrd"
    )
    add_labeled_scan("b", {"Label 1": sparse_labels > 0})
    user.click(user.data.add_scene_button)
    user.click(user.data.add_directory_button, tmp_path / "data")
    assert get_row_statuses(user) == ["Empty slices", "Misaligned"] and "--" not in get_message_text(user)
    scan = display_case(user, "a")
    user.click(find_choice_button(user, "Only the header is wrong"))
    user.wait_until_idle()
    assert np.array_equal(
        scenes.sample_segment_masks(*nodes.find_scan_segmentations(scan), scan)["Label 1"], create_box_labels() > 0
    )
    user.click(find_choice_button(user, "I skipped them"))
    add_labeled_scan("c", {"Label 1": sparse_labels > 0})
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["Partly drawn", "Header replaced", "Empty slices"]
    assert "slices of 1 scan were not drawn, and that only the header" in user.data.findings_view.options_label.text
    user.click_row("b")
    user.click(find_choice_button(user, "It is complete"))
    assert [row.label_options.empty_slices for row in user.controller.data_presenter.case_table.rows] == [
        "complete",
        None,
        None,
    ]
    user.click(user.data.findings_view.reset_options_button)
    assert get_row_statuses(user) == ["Empty slices", "Misaligned", "Empty slices"]


def test_segment_merge_and_ignore_do_not_modify_segmentations(user):
    _, segmentation = add_labeled_scan(
        "a", {"Tumor": LIVER_AND_SPLEEN_MASKS["liver"], "scratch": LIVER_AND_SPLEEN_MASKS["spleen"]}
    )
    add_labeled_scan("b", {"Tumour": LIVER_AND_SPLEEN_MASKS["liver"]})
    before = nodes.compute_change_token(segmentation)
    merge_view = user.data.findings_view.segment_merge_view
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    user.click(find_choice_button(user, "They are one structure"))
    user.wait_until_idle()
    user.click(merge_view.collapsible_section.toggle_button)
    user.select_item(merge_view.source_combo_box, "scratch")
    user.select_item(merge_view.target_combo_box, "is ignored")
    user.click(merge_view.apply_button)
    assert get_row_statuses(user) == ["OK", "OK"]
    assert len(user.controller.data_presenter.checker.check_result.classes) == 1
    assert (
        user.data.findings_view.options_label.text
        == "You said that Tumour counts as Tumor, and that scratch is ignored."
    )
    assert nodes.compute_change_token(segmentation) == before and user.panel.width <= user.window.width


def test_case_table_format_1_is_readable(user):
    scan, segmentation = add_labeled_scan("a")
    row = {"patient": "p", "role": "labelled", "name": "", "scan_file": None, "label_file": None, "result_file": None}
    row |= {"declined_label": False, "has_nodes": True, "is_sample": False, "key": "0123abcd"}
    stored = {"format_version": 1, "rows": [row], "answers": {"classes": [], "missing_structures": "absent"}}
    parameter_node = user.widget.logic.getParameterNode()
    parameter_node.SetNodeReferenceID("Scan0123abcd", scan.GetID())
    parameter_node.SetNodeReferenceID("Label0123abcd", segmentation.GetID())
    parameter_node.SetParameter("Cases", json.dumps(stored))
    assert get_row_statuses(user) == ["OK"] and user.get_table_rows()[0][:4] == ("a", "a outline", "p", "Labelled")
    user.click(user.data.findings_view.reset_options_button)
    assert json.loads(parameter_node.GetParameter("Cases"))["format_version"] == 3
