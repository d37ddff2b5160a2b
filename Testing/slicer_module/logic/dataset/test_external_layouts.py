"""Other tools' dataset layouts are preserved by directory import, display and export."""

import json

import numpy as np

from dcclnet_core import api
from dcclnet_core.io.label_reader import IGNORE_SEGMENT_NAME, read_labels
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass
from DCCLNetSlicerLib.scene import display, nodes

from harness import scenes
from harness.layouts import create_partial_label, save_datastore, save_masks, save_nnunet_dataset
from harness.table import add_labeled_scan, get_row_statuses, stage_table_cases
from support import create_box_labels, create_noise, save_image

CLASSES = LabelClass(1, "liver"), LabelClass(2, "spleen")


def view_segments(user, name):
    user.click_row(name)
    user.wait_until_idle()
    return scenes.sample_segment_masks(nodes.list_segmentations()[0], display.get_displayed_volume())


def export_cases(user, directory):
    user.click(user.data.export_button, directory)
    user.wait_until_idle()
    (path,) = directory.glob("*/dataset.yaml")
    report = api.check(path)
    assert report.can_train, str(report)
    return [summary.case for summary in report.cases]


def read_targets(case):
    return read_labels(case.label_path, options=case.options).to_class_indices(CLASSES)


def test_ignore_label_survives_display_edit_export_and_option_reset(user, tmp_path):
    user.click(user.data.add_directory_button, save_nnunet_dataset(tmp_path / "data"))
    assert get_row_statuses(user) == ["OK"] * 2
    stored = create_partial_label()
    segments = view_segments(user, "a_0000")
    assert list(segments) == ["liver", "spleen", IGNORE_SEGMENT_NAME]
    assert np.array_equal(segments[IGNORE_SEGMENT_NAME], stored == 3)

    (label,) = nodes.list_segmentations()
    edited = stored.copy()
    edited[0, 1, 2] = 1
    scenes.set_segment_mask(
        label, label.GetSegmentation().GetNthSegmentID(0), edited == 1, display.get_displayed_volume()
    )
    assert get_row_statuses(user) == ["OK"] * 2
    for case, voxels in zip(export_cases(user, tmp_path / "bin"), (edited, stored), strict=True):
        assert np.array_equal(read_targets(case), np.where(voxels == 3, IGNORE_INDEX, voxels))
        assert case.options.modality == "ct"
    user.click(user.data.findings_view.reset_options_button)
    assert np.array_equal(read_targets(stage_table_cases(user)["b_0000"]), np.where(stored == 3, IGNORE_INDEX, stored))


def test_datastore_labels_keep_their_class_names(user, tmp_path):
    user.click(user.data.add_directory_button, save_datastore(tmp_path / "data"))
    assert get_row_statuses(user) == ["OK"] * 3
    assert np.array_equal(view_segments(user, "b")["liver"], create_box_labels() == 1)
    user.select_item(
        user.data.row_editor.segmentation_combo_box,
        "Choose a file",
        tmp_path / "data" / "labels" / "final" / "b.nii.gz",
    )
    first, second, third = export_cases(user, tmp_path / "bin")
    assert np.array_equal([read_targets(first), read_targets(second)], [create_box_labels()] * 2)
    assert third.label_path is None


def test_classes_with_different_values_are_matched_by_name(user, tmp_path):
    user.click(user.data.add_directory_button, save_nnunet_dataset(tmp_path / "first"))
    user.wait_until_idle()
    second = save_nnunet_dataset(tmp_path / "second", labels={"background": 0, "spleen": 1, "liver": 2})
    for seed, name in enumerate("ab", 5):
        save_image(create_noise(seed), second / "imagesTr" / f"{name}_0000.nii.gz")
        save_image(create_box_labels(2, 1), second / "labelsTr" / f"{name}.nii.gz")
    user.click(user.data.add_directory_button, second)
    assert get_row_statuses(user) == ["OK"] * 4
    user.click(user.data.findings_view.reset_options_button)
    assert get_row_statuses(user) == ["OK"] * 4
    assert np.array_equal(read_targets(list(stage_table_cases(user).values())[-1]), create_box_labels())
    user.click_row("b_0000")
    user.wait_until_idle()
    user.select_item(user.data.row_editor.segmentation_combo_box, "Choose a file", second / "labelsTr" / "b.nii.gz")
    assert np.array_equal(read_targets(stage_table_cases(user)["b_0000"]), create_box_labels())


def test_overlapping_masks_are_displayed_and_exported(user, tmp_path):
    lesion = create_box_labels(1, 0)
    lesion[:, :, 3:] = 0
    for seed, voxels in enumerate((create_box_labels(), create_box_labels(1, 0))):
        save_image(create_noise(seed), tmp_path / "data" / f"s{seed}" / "ct.nii.gz")
        directory = save_masks(tmp_path / "data" / f"s{seed}" / "segmentations", voxels, ("liver", "spleen"))
        save_image(lesion, directory / "lesion.nii.gz")
    user.click(user.data.add_directory_button, tmp_path / "data")
    assert get_row_statuses(user) == ["Overlap"] * 2
    segments = view_segments(user, "s0/ct")
    assert np.array_equal([segments[name] for name in ("lesion", "liver")], [lesion, create_box_labels() == 1])
    exported = export_cases(user, tmp_path / "bin")
    assert np.array_equal(read_targets(exported[1]), create_box_labels(1, 0) - lesion)


def test_case_table_format_2_is_readable(user):
    add_labeled_scan("a")
    user.click(user.data.add_scene_button)
    parameter_node = user.widget.logic.getParameterNode()
    stored = json.loads(parameter_node.GetParameter("Cases"))
    stored["rows"][0]["rules"] = {"empty_slices": None, "label_header": None, "segments": [["spleen", "ignore"]]}
    parameter_node.SetParameter("Cases", json.dumps(stored | {"format_version": 2}))
    assert get_row_statuses(user) == ["OK"]
    assert np.array_equal(read_targets(stage_table_cases(user)["a"]), create_box_labels(1, 0))
