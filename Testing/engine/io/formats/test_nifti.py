"""NIfTI's conflicting voxel sizes, scaled labels and data types."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.data.export import copy_labels, copy_scan, export_dataset
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource
from dcclnet_core.schemas.label_classes import LabelClass

from support import OBLIQUE_DIRECTION, create_box_labels, create_noise, resample_to_reference, save_image

SPACING = (0.8, 1.1, 3.0)
UNIT_SPACING = (1, 1, 1)
COARSE_SPACING = (2, 2, 2.5)


def create_affine(spacing):
    return nibabel.affines.from_matvec(np.reshape(OBLIQUE_DIRECTION, (3, 3)) * spacing, (12.5, -30.25, 7))


def save_nifti(path, voxels, pixdim, sform, sform_code=2, qform=None):
    image = nibabel.Nifti1Image(voxels.T, None)
    image.header.set_qform(qform, int(qform is not None))
    image.header.set_sform(sform, sform_code)
    image.header.set_zooms(pixdim)
    image.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("pixdim", "sform_spacing", "sform_code", "qform", "expected"),
    [
        (UNIT_SPACING, SPACING, 2, None, SPACING),
        (UNIT_SPACING, SPACING, 4, None, SPACING),
        (COARSE_SPACING, SPACING, 1, None, SPACING),
        (COARSE_SPACING, SPACING, 2, None, SPACING),
        (COARSE_SPACING, SPACING, 4, None, COARSE_SPACING),
        (SPACING, UNIT_SPACING, 2, None, SPACING),
        (SPACING, (0.8, 1.1, 1), 1, None, SPACING),
        (UNIT_SPACING, SPACING, 1, create_affine(UNIT_SPACING), SPACING),
        ((0.8, 1.1, 1), SPACING, 1, create_affine(UNIT_SPACING), SPACING),
        (UNIT_SPACING, SPACING, 2, np.eye(4), SPACING),
        (UNIT_SPACING, SPACING, 2, create_affine(UNIT_SPACING), SPACING),
        (UNIT_SPACING, SPACING, 4, create_affine(UNIT_SPACING), UNIT_SPACING),
        (SPACING, COARSE_SPACING, 2, create_affine(SPACING), SPACING),
    ],
)
def test_conflicting_voxel_sizes_are_resolved_and_reported(
    tmp_path, pixdim, sform_spacing, sform_code, qform, expected
):
    path = save_nifti(
        tmp_path / "scan.nii.gz", create_noise(0), pixdim, create_affine(sform_spacing), sform_code, qform
    )
    scan = read_scan(path)
    assert np.diag([-1, -1, 1]) @ scan.grid.direction_matrix * scan.grid.spacing == pytest.approx(
        create_affine(expected)[:3, :3], abs=1e-5
    )
    [(code, message)] = scan.warnings
    assert code == "spacing-conflict" and ("The sform is used" in message) == (expected != pixdim)
    for name in ("result.nii.gz", "result.seg.nrrd"):
        write_labels(tmp_path / name, create_box_labels(), [LabelClass(1), LabelClass(2)], scan.grid, path)
        assert np.array_equal(
            resample_to_reference(sitk.ReadImage(tmp_path / name), sitk.ReadImage(path)), create_box_labels()
        )
        assert read_labels(tmp_path / name).grid.spacing == pytest.approx(expected)


def test_registration_sform_does_not_rescale_one_millimeter_scan(tmp_path):
    registered_affine = nibabel.affines.from_matvec(1.1 * np.eye(3), (3, 4, 5)) @ create_affine(UNIT_SPACING)
    path = save_nifti(
        tmp_path / "scan.nii", create_noise(0), UNIT_SPACING, registered_affine, 2, create_affine(UNIT_SPACING)
    )
    assert read_scan(path).grid.spacing == pytest.approx(UNIT_SPACING)


@pytest.mark.parametrize("sform", [np.diag([-1, -1, 1, 1]), create_affine((0.801, 1.1, 3))], ids=["ACDC", "rounding"])
def test_placeholder_or_rounded_sform_uses_pixdim_without_warning(tmp_path, sform):
    scan = read_scan(save_nifti(tmp_path / "scan.nii", create_noise(0), SPACING, sform))
    assert scan.grid.spacing == pytest.approx(SPACING) and not scan.warnings


@pytest.mark.parametrize("program", ["itk", "itk_cropped", "nibabel"])
def test_itk_or_nibabel_label_is_aligned_when_resampled_copied_and_exported(tmp_path, program):
    scan_path = save_nifti(tmp_path / "scan.nii", create_noise(0), UNIT_SPACING, create_affine(SPACING))
    label_path = tmp_path / "label.nii"
    if program == "nibabel":
        save_nifti(label_path, create_box_labels(), SPACING, create_affine(SPACING))
    else:
        label_image = sitk.GetImageFromArray(create_box_labels())
        label_image.CopyInformation(sitk.ReadImage(scan_path))
        save_image(label_image[1:13, 2:, 1:] if program == "itk_cropped" else label_image, label_path)
    scan_grid = read_scan(scan_path).grid
    labels = read_labels(label_path)
    assert np.array_equal(labels.resample_to_grid(scan_grid, scan_path).voxels, create_box_labels())

    copy_scan(ScanSource(scan_path), [tmp_path / "copy.nrrd"], compressed=False)
    copy_labels(label_path, tmp_path / "copy.seg.nrrd", scan_grid=scan_grid)
    for display_path in (scan_path, tmp_path / "copy.nrrd"):
        assert np.array_equal(
            resample_to_reference(sitk.ReadImage(tmp_path / "copy.seg.nrrd"), sitk.ReadImage(display_path)),
            create_box_labels(),
        )

    export_dataset(Dataset((Case("a", scan_path, label_path, "a", Role.LABELED),)), tmp_path / "out", lambda _: None)
    exported = sitk.ReadImage(tmp_path / "out/scans/case001.nrrd")
    assert exported.GetSpacing() == pytest.approx(SPACING)
    assert np.array_equal(
        resample_to_reference(sitk.ReadImage(tmp_path / "out/labels/case001.seg.nrrd"), exported), create_box_labels()
    )


def test_export_preserves_absent_orientation(tmp_path):
    scan_path = save_nifti(tmp_path / "scan.nii", create_noise(0), SPACING, None, 0)
    export_dataset(Dataset((Case("a", scan_path, None, "a", Role.UNLABELED),)), tmp_path / "out", lambda _: None)
    exported = read_scan(tmp_path / "out/scans/case001.nrrd")
    assert exported.grid == read_scan(scan_path).grid and not exported.grid.has_stored_direction


@pytest.mark.parametrize(
    ("values", "dtype"), [((1, 2), np.uint8), ((3, 200), np.uint8), ((1, 7), np.int8), ((205, 500), np.int16)]
)
def test_scaled_label_values_are_recovered(tmp_path, values, dtype):
    nibabel.Nifti1Image(create_box_labels(*values, float).T, np.eye(4), dtype=dtype).to_filename(
        tmp_path / "label.nii.gz"
    )
    assert nibabel.load(tmp_path / "label.nii.gz").dataobj.slope != 1
    labels = read_labels(tmp_path / "label.nii.gz")
    assert tuple(segment.value for segment in labels.segments) == values
    assert np.array_equal(labels.voxels, create_box_labels())


@pytest.mark.parametrize(
    ("voxels", "expected_message"),
    [
        (create_noise(0) / 999, "probability map"),
        (create_box_labels(0.5, 1, float), "fractions"),
        (create_box_labels(205, 500, float), "scl_slope"),
    ],
)
def test_scaled_fractions_are_rejected(tmp_path, voxels, expected_message):
    nibabel.Nifti1Image(voxels.T, np.eye(4), dtype=np.uint8).to_filename(tmp_path / "label.nii")
    with pytest.raises(InputError, match=expected_message):
        read_labels(tmp_path / "label.nii")


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
def test_nan_is_background_and_infinity_is_rejected(tmp_path, extension):
    labels = read_labels(
        save_image(np.where(create_box_labels(), create_box_labels(), np.nan), tmp_path / f"label{extension}")
    )
    assert np.array_equal(labels.voxels, create_box_labels())
    with pytest.raises(InputError, match="infinite values"):
        read_labels(save_image(create_box_labels(1, np.inf, float), tmp_path / f"label{extension}"))


@pytest.mark.parametrize(
    ("dtype", "expected_message"), [([(name, "u1") for name in "RGB"], "RGB"), (np.complex64, "complex")]
)
def test_rgb_and_complex_voxel_errors_name_type(tmp_path, dtype, expected_message):
    nibabel.Nifti1Image(np.zeros((4, 5, 6), dtype), np.eye(4)).to_filename(tmp_path / "scan.nii")
    with pytest.raises(InputError, match=expected_message):
        read_scan(tmp_path / "scan.nii")


@pytest.mark.parametrize(
    ("name", "convert", "expected_message"),
    [
        ("x.nii.gz", bytes, "not gzip-compressed"),
        ("x.nii", gzip.compress, "is gzip-compressed"),
        ("x.nii", lambda _: b"", "is empty"),
        ("x.nii.gz", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("x.nrrd", bytes, "does not start with a NRRD header"),
        ("x.mha", bytes, "no complete MetaImage header"),
    ],
)
def test_extension_mismatch_error_names_cause(tmp_path, name, convert, expected_message):
    (tmp_path / name).write_bytes(convert(save_image(create_noise(0), tmp_path / "scan.nii").read_bytes()))
    with pytest.raises(InputError, match=expected_message):
        read_scan(tmp_path / name)
