"""The scan header and modality options, set through the panels."""

import nibabel
import numpy as np
import SimpleITK as sitk
import slicer

from dcclnet_core.data.synthetic import create_phantom
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.scene.modality import get_dicom_modality

from harness import scenes
from support import create_noise, save_image


def test_segment_requires_confirmation_for_scan_with_default_header(user_with_model, tmp_path):
    user = user_with_model
    voxels, labels, _ = create_phantom(7)
    nibabel.Nifti1Image(voxels.T, np.eye(4)).to_filename(tmp_path / "headerless.nii")
    scan = scenes.load_volume(tmp_path / "headerless.nii")
    user.wait_until_idle()
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    user.click(user.segment.segment_button)
    user.wait_until_idle()
    message = user.get_visible_text(user.segment.message_widget)
    assert "may have been lost" in message and "--" not in message and not nodes.list_segmentations()
    user.click(user.segment.scan_header_buttons[1])
    user.wait_until_idle()
    predicted_mask = scenes.sample_segment_masks(nodes.find_latest_draft(scan), scan)["organ"]
    assert np.mean(predicted_mask[labels == 1]) > 0.8 and not user.segment.scan_header_buttons[1].visible
    case_table = user.controller.data_presenter.case_table
    assert [row.label_options.scan_header for row in case_table.rows if case_table.get_scan_node(row) is scan] == [
        "labelled"
    ]


def test_scan_header_choice_is_stored_in_its_row(user, tmp_path):
    scenes.load_phantoms(tmp_path, labeled_seeds=[0], unlabeled_seeds=[])
    scenes.load_volume(save_image(sitk.GetImageFromArray(create_phantom(7)[0]), tmp_path / "headerless.nrrd"))
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    assert "Header lost?" in user.get_table_rows()[1]
    user.click(user.data.findings_view.choice_buttons[0][1])
    user.wait_until_idle()
    assert "Header lost?" not in user.get_table_rows()[1]
    assert [row.label_options.scan_header for row in user.controller.data_presenter.case_table.rows] == [
        None,
        "labelled",
    ]


def test_dicom_modality_is_read_from_subject_hierarchy():
    volume = scenes.add_volume(create_noise(0))
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    assert get_dicom_modality(volume) is None
    item_id = hierarchy.CreateItem(hierarchy.GetSceneItemID(), volume)
    attribute = slicer.vtkMRMLSubjectHierarchyConstants.GetDICOMSeriesModalityAttributeName()
    hierarchy.SetItemAttribute(item_id, attribute, "CT")
    assert get_dicom_modality(volume) == "ct"
