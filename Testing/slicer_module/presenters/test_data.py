"""The Scans panel, driven by simulated clicks, with the real engine in a subprocess."""

import re

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from dcclnet_core import api
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.schemas.error_hints import ErrorHint
from DCCLNetSlicerLib.app.messages import ERROR_HINT_TEXTS
from DCCLNetSlicerLib.scene import display, nodes

from harness import scenes
from harness.table import (
    LIVER_AND_SPLEEN_MASKS,
    add_labeled_scan,
    find_choice_button,
    get_message_text,
    get_row_statuses,
)
from support import (
    REAL_DATA_DIRECTORY,
    TINY_SETTINGS,
    create_box_labels,
    create_image,
    create_noise,
    permute_and_flip_axes,
    requires_real_data,
    save_image,
    snapshot_directory,
)


@pytest.fixture
def data_directory(tmp_path):
    """A directory with a left-handed labeled scan, a labeled HDF5 scan and an unlabeled scan."""
    root = tmp_path / "Zoë's scans"
    flip = ((0, 1, 2), (False, False, True))
    save_image(permute_and_flip_axes(create_image(create_noise(0)), *flip), root / "images" / "Doe Jane.nii.gz")
    save_image(permute_and_flip_axes(create_image(create_box_labels(1, 3)), *flip), root / "labels" / "Doe Jane.nii.gz")
    with h5py.File(root / "images" / "Poe.h5", "w") as file:
        file["image"], file["label"] = create_noise(1), create_box_labels(1, 3)
    tagged_image = create_image(create_noise(2))
    tagged_image.SetMetaData("PatientName", "Roe^Richard")
    save_image(tagged_image, root / "images" / "Roe.nrrd")
    return root


def confirm_headers(user):
    """Resolve the finding that a missing or default header causes in a dataset of oblique scans."""
    assert "Header lost?" in get_row_statuses(user)
    user.click(find_choice_button(user, "The headers are right"))
    user.wait_until_idle()


def test_add_from_scene_adds_only_new_nodes(user):
    add_labeled_scan("a")
    unlabeled_scan, _ = add_labeled_scan("b", None)
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    assert user.get_table_rows() == [("a", "a outline", "a", "Labelled", "OK"), ("b", "", "b", "Unlabelled", "OK")]
    assert "liver" in user.data.findings_view.legend_label.text

    scenes.add_segmentation(unlabeled_scan, LIVER_AND_SPLEEN_MASKS, "later")
    user.click(user.data.add_scene_button)
    assert [row[:4] for row in user.get_table_rows()] == [
        ("a", "a outline", "a", "Labelled"),
        ("b", "later", "b", "Labelled"),
    ]


def test_empty_scene_and_empty_directory_show_instructions(user, tmp_path):
    user.click(user.data.add_scene_button)
    assert "No scans are loaded" in get_message_text(user)
    user.click(user.data.add_directory_button, tmp_path / "bin")
    user.wait_until_idle()
    assert "holds no scans or saved scenes" in get_message_text(user) and user.get_table_rows() == []


def test_row_editor_changes_label_role_and_patient_and_click_displays_case(user):
    scan_a, segmentation_a = add_labeled_scan("a")
    scan_b, segmentation_b = add_labeled_scan("b")
    scenes.add_segmentation(scan_a, LIVER_AND_SPLEEN_MASKS, "second opinion")
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["No segmentation", "OK"]
    assert "Several segmentations fit a" in get_message_text(user)

    user.click_row("a")
    user.select_item(user.data.row_editor.segmentation_combo_box, "a outline")
    assert display.get_displayed_volume() is scan_a
    assert (segmentation_a.GetDisplayVisibility(), segmentation_b.GetDisplayVisibility()) == (1, 0)
    user.click_row("b")
    assert display.get_displayed_volume() is scan_b
    assert (segmentation_a.GetDisplayVisibility(), segmentation_b.GetDisplayVisibility()) == (0, 1)
    user.select_item(user.data.row_editor.role_combo_box, "Test")
    user.enter_text(user.data.row_editor.patient_edit, "A")
    assert get_row_statuses(user) == ["Patient in two roles"] * 2
    assert "--" not in get_message_text(user) and ".nrrd" not in get_message_text(user)

    user.click_row("a", extend_selection=True)
    user.select_item(user.data.row_editor.role_combo_box, "Labelled")
    assert get_row_statuses(user) == ["OK", "OK"]
    user.click(user.data.row_editor.remove_button)
    assert user.get_table_rows() == [] and len(nodes.list_volumes()) == 2


def test_declined_label_is_not_paired_again(user):
    add_labeled_scan("a")
    user.click(user.data.add_scene_button)
    user.click_row("a")
    user.select_item(user.data.row_editor.segmentation_combo_box, "None")
    user.select_item(user.data.row_editor.role_combo_box, "Test")
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["No segmentation"] and "Not used: a outline" in get_message_text(user)


def test_label_file_assigned_to_loaded_scan_is_displayed(user, tmp_path):
    scan = scenes.load_volume(save_image(create_noise(0), tmp_path / "a.nrrd"))
    user.click(user.data.add_scene_button)
    user.click_row("a")
    user.select_item(
        user.data.row_editor.segmentation_combo_box,
        "Choose a file",
        save_image(create_box_labels(), tmp_path / "drawn.mha"),
    )
    assert get_row_statuses(user) == ["OK"]
    assert np.array_equal(
        scenes.sample_segment_masks(nodes.list_segmentations()[0], scan)["Label 2"], create_box_labels() == 2
    )


def test_sequence_frame_rejects_static_segmentation(user):
    scan, _ = add_labeled_scan("cine")
    frames, browser = map(slicer.mrmlScene.AddNewNodeByClass, ("vtkMRMLSequenceNode", "vtkMRMLSequenceBrowserNode"))
    frames.SetDataNodeAtValue(scan, "0")
    browser.AddProxyNode(scan, frames, False)
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["Unusable outline"] and "clone it" in get_message_text(user)


def test_findings_update_after_edits_and_offer_choices(user):
    add_labeled_scan("a")
    scan, segmentation = add_labeled_scan("b", {"liver": LIVER_AND_SPLEEN_MASKS["liver"]})
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["OK", "Segment missing"]
    assert "\N{LEFT DOUBLE QUOTATION MARK}b outline\N{RIGHT DOUBLE QUOTATION MARK} has no spleen" in get_message_text(
        user
    )
    user.click(find_choice_button(user, "There, but not drawn"))
    assert get_row_statuses(user) == ["OK", "OK"] and "were not drawn" in user.data.findings_view.options_label.text
    user.click(user.data.findings_view.reset_options_button)
    assert get_row_statuses(user) == ["OK", "Segment missing"]

    scenes.set_segment_mask(
        segmentation,
        segmentation.GetSegmentation().AddEmptySegment("", " Spleen"),
        LIVER_AND_SPLEEN_MASKS["spleen"],
        scan,
    )
    assert get_row_statuses(user) == ["OK", "OK"]
    slicer.mrmlScene.RemoveNode(scan)
    assert get_row_statuses(user) == ["OK"]


def test_missing_structures_choice_does_not_apply_to_later_scans(user):
    add_labeled_scan("a")
    add_labeled_scan("b", {"liver": LIVER_AND_SPLEEN_MASKS["liver"]})
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    user.click(find_choice_button(user, "Not in the scan"))
    add_labeled_scan("c", {"spleen": LIVER_AND_SPLEEN_MASKS["spleen"]})
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["OK", "Segment missing", "Segment missing"]


def test_default_names_and_unnamed_values_are_resolved_in_panel(user):
    default_name_masks = {"Segment_1": LIVER_AND_SPLEEN_MASKS["liver"], "Segment_2": LIVER_AND_SPLEEN_MASKS["spleen"]}
    add_labeled_scan("a", default_name_masks)
    add_labeled_scan("b", default_name_masks)
    user.click(user.data.add_scene_button)
    assert "Default names" in get_row_statuses(user)
    user.click(find_choice_button(user, "Equal names mean the same"))
    assert get_row_statuses(user) == ["OK", "OK"]
    add_labeled_scan("c", dict(zip(default_name_masks, reversed(default_name_masks.values()), strict=True)))
    user.click(user.data.add_scene_button)
    assert "Default names" in get_row_statuses(user), "the choice was applied to a later label"

    slicer.mrmlScene.Clear()
    add_labeled_scan("a")
    add_labeled_scan("b", None)
    scenes.add_volume(create_box_labels(7, 4), "b-label", node_class="vtkMRMLLabelMapVolumeNode")
    user.click(user.data.add_scene_button)
    assert get_row_statuses(user) == ["Unnamed labels"] * 2 and user.panel.width <= user.window.width
    user.enter_text(user.data.findings_view.class_name_edits[7], "Liver")
    user.enter_text(user.data.findings_view.class_name_edits[4], "spleen")
    assert get_row_statuses(user) == ["OK", "OK"]


def test_directory_case_is_loaded_only_while_displayed(user, data_directory):
    before = snapshot_directory(data_directory)
    user.click(user.data.add_directory_button, data_directory)
    confirm_headers(user)
    assert get_row_statuses(user) == ["OK"] * 3 and nodes.list_volumes() == []
    for name in ("Doe Jane", "Poe"):
        user.click_row(name)
        user.wait_until_idle()
        (scan,) = nodes.list_volumes()
        (label,) = nodes.list_segmentations()
        assert display.get_displayed_volume() is scan and scan.GetName() == name
        expected = (
            create_box_labels(1, 3)
            if name == "Poe"
            else scenes.resample_file_to_volume(data_directory / "labels" / f"{name}.nii.gz", scan)
        )
        displayed_masks = scenes.sample_segment_masks(label, scan)
        assert np.array_equal(displayed_masks["Label 1"] + 3 * displayed_masks["Label 3"], expected)
    assert snapshot_directory(data_directory) == before


def test_edit_to_displayed_directory_case_is_kept_and_exported(user, data_directory, tmp_path):
    before = snapshot_directory(data_directory)
    user.click(user.data.add_directory_button, data_directory)
    confirm_headers(user)
    user.click_row("Doe Jane")
    user.wait_until_idle()
    (scan,) = nodes.list_volumes()
    (label,) = nodes.list_segmentations()
    corrected = np.zeros(create_box_labels().shape, bool)
    corrected[0, :3, :2] = True
    scenes.set_segment_mask(label, label.GetSegmentation().GetNthSegmentID(0), corrected, scan)
    user.click_row("Roe")
    assert get_row_statuses(user) == ["OK"] * 3 and nodes.is_in_scene(label)

    user.click(user.data.export_button, tmp_path / "bin")
    user.wait_until_idle()
    (exported,) = (tmp_path / "bin").glob("*/labels/case001.seg.nrrd")
    assert (
        read_labels(exported).to_class_indices(user.controller.data_presenter.checker.check_result.classes).tolist()
        == (corrected + 2 * scenes.sample_segment_masks(label, scan)["Label 3"]).tolist()
    )
    assert snapshot_directory(data_directory) == before


def test_labels_can_be_added_from_separate_directory(user, data_directory):
    (data_directory / "images" / "Poe.h5").unlink()
    (data_directory / "labels").rename(data_directory / "final")
    user.click(user.data.add_directory_button, data_directory / "images")
    user.wait_until_idle()
    user.click(user.data.add_labels_button, data_directory / "final")
    user.wait_until_idle()
    assert [row[1:4:2] for row in user.get_table_rows()] == [("Doe Jane.nii.gz", "Labelled"), ("", "Unlabelled")]


def test_ambiguous_label_files_are_not_paired(user, data_directory):
    save_image(create_box_labels(), data_directory / "labels" / "Roe.nrrd")
    label_path = save_image(create_box_labels(3, 1), data_directory / "labels" / "Roe_seg.nrrd")
    user.click(user.data.add_directory_button, data_directory)
    confirm_headers(user)
    assert get_row_statuses(user)[2] == "No segmentation"
    user.click_row("Roe")
    user.wait_until_idle()
    user.select_item(user.data.row_editor.segmentation_combo_box, "Choose a file", label_path)
    assert get_row_statuses(user) == ["OK"] * 3 and user.get_table_rows()[2][1] == label_path.name


def test_export_is_deidentified_and_trainable(user, data_directory, tmp_path):
    scan = scenes.add_volume(create_noise(5), "Moe Mary")
    scenes.add_segmentation(
        scan, {"liver": create_box_labels() > 0, "lesion": create_box_labels() == 2}, "Moe Mary outline"
    )
    user.click(user.data.add_scene_button)
    user.click(user.data.add_directory_button, data_directory)
    confirm_headers(user)
    user.enter_text(user.data.findings_view.class_name_edits[1], "liver")
    user.enter_text(user.data.findings_view.class_name_edits[3], "lesion")
    user.click_row("Poe")
    user.select_item(user.data.row_editor.role_combo_box, "Validation")
    user.click(user.data.export_button, tmp_path / "bin")
    user.wait_until_idle()

    (exported,) = (tmp_path / "bin").glob("DCCLNet*")
    moved_directory = exported.rename(tmp_path / "elsewhere")
    for path, (content, _) in snapshot_directory(moved_directory).items():
        assert not re.search(rb"[DPRM]oe", path.name.encode() + content.partition(b"\n\n")[0]), path
    assert sitk.ReadImage(str(moved_directory / "labels" / "case001.seg.nrrd")).GetNumberOfComponentsPerPixel() == 2
    reloaded = scenes.sample_segment_masks(
        scenes.load_segmentation(moved_directory / "labels" / "case001.seg.nrrd"), scan
    )
    assert np.array_equal(reloaded["liver"], create_box_labels() > 0)
    assert np.array_equal(reloaded["lesion"], create_box_labels() == 2)
    result = api.train(
        moved_directory / "dataset.yaml", out=tmp_path / "run", steps=2, settings=TINY_SETTINGS, device="cpu"
    )
    assert list(result.training_dice) == ["liver", "lesion"] and result.validation_dice is not None

    slicer.mrmlScene.Clear()
    user.click(user.data.add_directory_button, moved_directory)
    user.wait_until_idle()
    assert [row[3] for row in user.get_table_rows()] == ["Labelled", "Labelled", "Validation", "Unlabelled"]


def test_case_table_is_saved_and_cleared_with_scene(user, data_directory, tmp_path):
    add_labeled_scan("a", {"Label 1": LIVER_AND_SPLEEN_MASKS["liver"], "Label 3": LIVER_AND_SPLEEN_MASKS["spleen"]})
    user.click(user.data.add_scene_button)
    user.click(user.data.add_directory_button, data_directory)
    user.wait_until_idle()
    user.click_row("a")
    user.enter_text(user.data.row_editor.patient_edit, """<b>O'Neil & "Zoë"; 100%""")
    user.click_row("Roe")
    user.select_item(user.data.row_editor.role_combo_box, "Ignored")
    user.wait_until_idle()
    table = [row[:4] for row in user.get_table_rows()]
    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    slicer.mrmlScene.Clear()
    user.wait_until_idle()
    assert user.get_table_rows() == []

    add_labeled_scan("conflicting")  # uses the same node IDs as the saved scene
    assert slicer.mrmlScene.ReadFromMRB(str(tmp_path / "scene.mrb"), False)
    user.wait_until_idle()
    assert [row[:4] for row in user.get_table_rows()] == table


def test_real_scans_replace_sample_rows(user):
    user.click(user.data.samples_button)
    assert get_row_statuses(user) == ["OK"] * 12 and display.get_displayed_volume().GetName() == "phantom06"
    add_labeled_scan("a")
    user.click(user.data.add_scene_button)
    assert [row[0] for row in user.get_table_rows()] == ["a"] and "Not used" not in get_message_text(user)


def test_long_path_in_message_does_not_widen_panel(user, tmp_path):
    long_directory = tmp_path / ("x" * 200)
    long_directory.mkdir()
    user.click(user.data.add_directory_button, long_directory)
    user.wait_until_idle()
    assert long_directory.name in get_message_text(user) and user.panel.width <= user.window.width


def test_every_error_hint_has_slicer_text():
    assert set(ERROR_HINT_TEXTS) == set(ErrorHint)
    assert not re.search("--|YAML", " ".join(ERROR_HINT_TEXTS.values()))


@requires_real_data
def test_real_scans_loaded_with_default_options_are_paired(user):
    for name in ("patient001_frame01", "patient001_frame12", "patient002_frame01"):
        scenes.load_volume(REAL_DATA_DIRECTORY / "acdc" / "images" / f"{name}.nii.gz")
    (label,) = (REAL_DATA_DIRECTORY / "acdc" / "labels").glob("patient001_frame12*")
    scenes.load_volume(label)
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    assert [row[2:] for row in user.get_table_rows()] == [
        ("patient001", "Unlabelled", "OK"),
        ("patient001", "Labelled", "OK"),
        ("patient002", "Unlabelled", "OK"),
    ]
