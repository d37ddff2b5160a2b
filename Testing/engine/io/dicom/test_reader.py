"""Reading DICOM series that were written with GDCM, and discovering them in a dataset."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.scan_reader import read_scan_source

from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    permute_and_flip_axes,
    requires_real_data,
    resample_to_reference,
    save_dicom,
    save_image,
)


def is_equal_in_physical_space(scan, image):
    return np.array_equal(
        resample_to_reference(scan.grid.create_image(scan.voxels), image), sitk.GetArrayFromImage(image)
    )


@pytest.mark.parametrize("layout", AXIS_ORDERS[::7])
def test_slices_are_ordered_by_position(tmp_path, layout):
    image = create_image(create_noise(0))
    assert is_equal_in_physical_space(read_scan(save_dicom(permute_and_flip_axes(image, *layout), tmp_path)[1]), image)


def test_series_in_one_directory_are_separate_and_label_is_paired_by_grid(tmp_path):
    t1_image = create_image(create_noise(0))
    t2_image = create_image(create_noise(1), origin=(-10, 30, 9))
    save_dicom(t1_image, tmp_path / "anna", 2, "t1")
    files = save_dicom(t2_image, tmp_path / "anna", 3, "t2")
    shutil.copy(files[2], files[2].with_name("copy.dcm"))
    save_dicom(t1_image, tmp_path / "anna", 1, "AAHead_Scout")
    save_dicom(t1_image, tmp_path / "anna", 4, image_type="ORIGINAL\\PRIMARY\\LOCALIZER")
    save_image(create_image(create_box_labels(), origin=(-10, 30, 9)), tmp_path / "anna" / "Segmentation.nrrd")
    report = api.check(tmp_path, yaml=tmp_path / "set.yaml")
    cases = {summary.case.name: summary.case for summary in report.cases}
    assert {name: (case.patient, case.role.value) for name, case in cases.items()} == {
        "anna/series2_t1": ("P1", "unlabelled"),
        "anna/series3_t2": ("P1", "labelled"),
    }
    assert is_equal_in_physical_space(read_scan_source(cases["anna/series2_t1"].source), t1_image)
    assert is_equal_in_physical_space(read_scan_source(cases["anna/series3_t2"].source), t2_image)
    assert report.can_train and "localisers" in get_finding_codes(report, "note")
    assert [summary.case_hash for summary in api.check(tmp_path / "set.yaml").cases] == [
        summary.case_hash for summary in report.cases
    ]


@pytest.mark.parametrize("label", ["anna/ct_gt.nii", "anna/ct/mask.nii", "anna/label.nii", "labels/anna/ct.nii"])
def test_series_is_named_after_directory(tmp_path, label):
    save_dicom(create_image(create_noise(0)), tmp_path / "anna" / "ct")
    save_image(create_box_labels(), tmp_path / label)
    report = api.check(tmp_path)
    assert report.can_train and [summary.case.name for summary in report.cases] == ["anna/ct"]
    (tmp_path / "set.yaml").write_text(f"cases: [{{image: anna/ct, label: {label}}}]")
    assert api.check(tmp_path / "set.yaml").cases[0].case_hash == report.cases[0].case_hash


def test_patient_falls_back_to_directory_name(tmp_path):
    for number, (directory_name, patient) in enumerate(
        [("a", ""), ("a", ""), ("b", "Anonymous"), ("patient7_visit1", "88")]
    ):
        save_dicom(create_image(create_noise(number)), tmp_path / directory_name, number, patient=patient)
    assert [summary.case.patient for summary in api.check(tmp_path).cases] == ["a", "a", "b", "patient7"]


@pytest.mark.parametrize("defect", ["is missing 1 of its slices", "uneven spacing", "damaged or truncated"])
def test_check_reports_series_defect(tmp_path, defect):
    files = save_dicom(create_image(create_noise(0, (7, 11, 14))), tmp_path / "ct")
    if defect == "damaged or truncated":
        files[-1].write_bytes(files[-1].read_bytes()[:-100])
    else:
        files[3].unlink()
    if defect == "uneven spacing":
        shutil.copy(save_dicom(create_image(create_noise(0), (0.8, 1.1, 2.5)), tmp_path / ".other")[4], files[3])
    assert any(defect in finding.message for finding in api.check(tmp_path).errors)


def set_storage_class(files, storage_class):
    """Replace the last digit of the MR storage class UID, which preserves every element length."""
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"5.1.4.1.1.4\0", b"5.1.4.1.1.%b\0" % storage_class))


@pytest.mark.parametrize("storage_class", [b"4", b"7"], ids=["MR", "secondary capture"])
@pytest.mark.parametrize(("file_index", "end_offset"), [(0, -100), (-1, -100), (-1, 300), (0, 0)])
def test_series_with_truncated_first_or_last_file_is_rejected(tmp_path, file_index, end_offset, storage_class):
    files = save_dicom(create_image(create_noise(0)), tmp_path)
    set_storage_class(files, storage_class)
    files[file_index].write_bytes(files[file_index].read_bytes()[:end_offset])
    with pytest.raises(InputError, match=f"may be incomplete.*{files[file_index].name} cannot be read"):
        read_scan(files[2])
    assert (
        sum(f"{files[file_index].name} cannot be read" in finding.message for finding in api.check(tmp_path).errors)
        == 1
    )


def test_corrupt_file_does_not_affect_other_series(tmp_path):
    intact_path, truncated_path = (save_dicom(create_image(create_noise(0)), tmp_path, number)[0] for number in (1, 10))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    (tmp_path / "LOCKFILE").touch()
    assert is_equal_in_physical_space(read_scan(intact_path), create_image(create_noise(0)))


@pytest.mark.parametrize(("compressor", "syntax"), [("JPEG", b"10008.1.2.4.70"), ("JPEG2000", b"10008.1.2.4.90")])
def test_compressed_series_is_decoded_exactly(tmp_path, compressor, syntax):
    image = create_image(create_noise(0) - 500)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    writer.UseCompressionOn()
    writer.SetCompressor(compressor)
    files = save_dicom(image, tmp_path)
    for file in files:
        writer.SetFileName(str(file))
        writer.Execute(sitk.ReadImage(str(file)))
    assert syntax in files[0].read_bytes() and is_equal_in_physical_space(read_scan(files[0]), image)


@pytest.mark.parametrize("defect", ["no orientation", "skewed orientation", "no pixel spacing"])
def test_series_with_invalid_geometry_is_rejected(tmp_path, defect):
    original_bytes, replacement_bytes = {
        "no orientation": (b"\x20\0\x37\0", b"\x20\0\x36\0"),
        "skewed orientation": (b"\\.27", b"\\.37"),  # The backslash prevents a match in a timestamp.
        "no pixel spacing": (b"\x28\0\x30\0", b"\x28\0\x31\0"),
    }[defect]
    files = save_dicom(create_image(create_noise(0)), tmp_path)
    for file in files:
        assert file.read_bytes().count(original_bytes) == 1
        file.write_bytes(file.read_bytes().replace(original_bytes, replacement_bytes))
    with pytest.raises(InputError, match="without a valid ImagePositionPatient"):
        read_scan(files[0])


@requires_real_data
@pytest.mark.parametrize(("name", "directory_name"), [("dicom_ct", "series"), ("dicom_seg", "ct-3slice")])
def test_real_series_matches_itk_and_segmentation_files_are_skipped(name, directory_name):
    root = REAL_DATA_DIRECTORY / "formats" / name
    report = api.check(root)
    (case,) = (summary.case for summary in report.cases if summary.case.name == directory_name)
    scan = read_scan_source(case.source)
    itk_image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(root / directory_name)))
    assert np.array_equal(scan.voxels, sitk.GetArrayFromImage(itk_image))
    for key in ("spacing", "origin", "direction"):
        assert getattr(scan.grid, key) == pytest.approx(getattr(itk_image, f"Get{key.title()}")(), abs=1e-3)
    (note,) = (finding for finding in report.findings if finding.code == "dicom-outlines")
    assert ("RS.dcm" if name == "dicom_ct" else "liver.dcm") in note.message and "Slicer imports" in note.message


def test_overwritten_series_invalidates_cache(tmp_path):
    for origin in ((0, 0, 0), (5, 0, 0)):
        image = create_image(create_noise(0), origin=origin)
        files = save_dicom(image, tmp_path)
        assert read_scan(files[0]).grid.origin == pytest.approx(image.GetOrigin(), abs=1e-4)
    files[2].unlink()
    with pytest.raises(InputError, match="missing 1"):
        read_scan(files[0])
