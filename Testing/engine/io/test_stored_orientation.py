"""`Grid.has_stored_direction` is False exactly if a file stores no orientation. Results still overlay the scan."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.io.image_reader import read_header, read_scan
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.label_classes import LabelClass

from support import create_box_labels, create_image, create_noise, resample_to_reference, save_image

NRRD_DIRECTIONS = "space directions: (0,0.8,0) (-1.1,0,0) (0,0,3)\nspace origin: (4,5,6)"


def assert_result_overlays_scan(scan_path):
    result_path = scan_path.with_stem("result")
    write_labels(result_path, create_box_labels(), [LabelClass(1), LabelClass(2)], read_scan(scan_path).grid, scan_path)
    assert np.array_equal(
        resample_to_reference(sitk.ReadImage(result_path), sitk.ReadImage(scan_path)), create_box_labels()
    )


@pytest.mark.parametrize(("qform_code", "sform_code"), [(0, 0), (1, 0), (0, 2)])
def test_nifti_has_stored_direction_with_qform_or_sform(tmp_path, qform_code, sform_code):
    image = nibabel.load(save_image(create_noise(0), tmp_path / "source.nii"))
    image.set_qform(image.affine, qform_code)
    image.set_sform(image.affine, sform_code)
    nibabel.Nifti1Image(create_noise(0).T, None, image.header).to_filename(tmp_path / "scan.nii")
    assert read_scan(tmp_path / "scan.nii").grid.has_stored_direction == bool(qform_code or sform_code)
    assert_result_overlays_scan(tmp_path / "scan.nii")


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        ("spacings: 0.8 1.1 3", False),
        (f"space dimension: 3\n{NRRD_DIRECTIONS}", False),
        (f"space: scanner-xyz\n{NRRD_DIRECTIONS}", False),
        (f"space: 3D-right-handed\n{NRRD_DIRECTIONS}", False),
        (f"space: RAS\n{NRRD_DIRECTIONS}", True),
        (f"space: left-posterior-superior\n{NRRD_DIRECTIONS}", True),
    ],
)
def test_nrrd_has_stored_direction_only_in_anatomical_space(tmp_path, geometry, expected):
    sizes = " ".join(map(str, create_box_labels().shape[::-1]))
    header = f"NRRD0005\ntype: uchar\ndimension: 3\nsizes: {sizes}\nencoding: raw\n{geometry}\n\n"
    (tmp_path / "scan.nrrd").write_bytes(header.encode() + create_box_labels().tobytes())
    assert read_scan(tmp_path / "scan.nrrd").grid.has_stored_direction == expected
    assert_result_overlays_scan(tmp_path / "scan.nrrd")


def test_4d_nrrd_written_by_itk_has_stored_direction(tmp_path):
    path = save_image(sitk.JoinSeries([create_image(create_noise(0))] * 2), tmp_path / "cine.nrrd")
    assert read_header(path, "image").grid.has_stored_direction


@pytest.mark.parametrize("key", ["TransformMatrix", "Orientation", "Rotation", "Comment"])
def test_metaimage_has_stored_direction_with_direction_matrix(tmp_path, key):
    path = save_image(create_noise(0), tmp_path / "scan.mha")
    path.write_bytes(path.read_bytes().replace(b"TransformMatrix", key.encode()))
    assert read_scan(path).grid.has_stored_direction == (key != "Comment")
    assert_result_overlays_scan(path)
