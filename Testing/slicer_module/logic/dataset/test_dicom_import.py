"""Add from DICOM, with a fake database and the real engine's series selection."""

import numpy as np
import pydicom
import slicer

from dcclnet_core.data.discovery.directory_scan import list_directory_contents
from dcclnet_core.data.series_selection import DicomStudy, select_similar_series
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.events import ignore_event
from DCCLNetSlicerLib.scene import nodes

from harness import scenes
from harness.table import LIVER_AND_SPLEEN_MASKS, get_message_text, stage_table_cases
from support import (
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    requires_real_data,
    save_dicom,
    save_image,
)


def create_bright_box_scan(seed):
    return create_noise(seed) + 3000 * (create_box_labels() > 0).astype(np.int16)


def test_add_from_dicom_selects_most_similar_series_per_study(user, tmp_path):
    def insert_series(voxels, study, number, description, patient, modality="MR"):
        image = create_image(voxels)
        directory = tmp_path / "database" / study
        for path in save_dicom(image, directory, number, description, patient, study_uid=study):
            dataset = pydicom.dcmread(path)
            dataset.Modality = modality
            dataset.save_as(path)
            slicer.dicomDatabase.insert(path)

    scan = scenes.load_volume(save_image(create_bright_box_scan(0), tmp_path / "drawn.nrrd"))
    scan.SetAttribute("DICOM.instanceUIDs", "1.1.1.0.0 1.1.1.0.1")
    scenes.add_segmentation(scan, LIVER_AND_SPLEEN_MASKS)
    insert_series(create_bright_box_scan(0), "1.1", 1, "t2", "P1")
    insert_series(create_bright_box_scan(1), "1.2", 1, "t2 again", "P1")
    insert_series(create_bright_box_scan(0), "2.1", 1, "localizer", "P2")
    insert_series(4000 - create_bright_box_scan(2), "2.1", 2, "t1", "P2")
    insert_series(create_bright_box_scan(3), "2.1", 3, "t2", "P2")
    insert_series(create_bright_box_scan(0), "3.1", 1, "scout", "P3")
    insert_series(
        np.where(create_box_labels() > 0, create_bright_box_scan(4), -1000).astype(np.int16), "4.1", 1, "ct", "P4", "CT"
    )
    user.click(user.data.add_scene_button)
    user.click(user.data.add_dicom_button)
    user.wait_until_idle()
    assert [(row[0], *row[2:]) for row in user.get_table_rows()[1:]] == [
        ("drawn/series1_t2_again", "drawn", "Unlabelled", "OK"),
        ("P2/series3_t2", "P2", "Unlabelled", "OK"),
    ]
    assert "P2/series3_t2" in get_message_text(user) and "P4/series1_ct, looks like CT" in get_message_text(user)
    assert np.array_equal(
        read_scan_source(stage_table_cases(user)["P2/series3_t2"].source).voxels, create_bright_box_scan(3)
    )
    assert nodes.list_volumes() == [scan] and user.panel.width <= user.window.width


@requires_real_data
def test_select_similar_series_skips_real_dicom_seg_object():
    directories = [REAL_DATA_DIRECTORY / "formats" / name for name in ("dicom_seg", "dicom_ct")]
    paths = [path for directory in directories for path in directory.rglob("*.dcm")]
    study = DicomStudy(
        "", [[path for path in paths if path.parent == parent] for parent in {path.parent for path in paths}]
    )
    scan = list_directory_contents(directories[1]).files[0].path
    selection = select_similar_series([ScanSource(scan)], [study], ignore_event)
    assert [case.image_path for case in selection.cases] == [scan], selection.findings
