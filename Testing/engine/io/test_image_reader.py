"""Reading scans and labels: validation, label values, segmentations and agreement with ITK."""

import pickle

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.io.read_errors import UnreadableFileError
from dcclnet_core.messages import render_message
from dcclnet_core.schemas.label_classes import LabelClass

from support import (
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    load_voxel_array,
    requires_real_data,
    resample_to_reference,
    save_image,
    save_segmentation,
)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".h5"])
def test_truncated_file_error_names_file(tmp_path, extension):
    path = tmp_path / f"scan{extension}"
    voxels = create_noise(0, (9, 40, 40))
    if extension == ".h5":
        with h5py.File(path, "w") as file:
            file["image"] = voxels
    else:
        save_image(voxels, path)
    assert np.array_equal(read_scan(path).voxels, voxels)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=f"scan{extension} cannot be read"):
        read_scan(path)


@pytest.mark.parametrize(("shear", "qform_code"), [(3e-4, 0), (0.3, 0), (0.3, 1)])
def test_sheared_nifti_grid_is_preserved_or_rejected(tmp_path, shear, qform_code):
    affine = np.array([[-0.8, 0, 0, 5], [0, -1.1, 3 * shear, 6], [0, 0, 3, 7], [0, 0, 0, 1]])
    scan = nibabel.Nifti1Image(create_noise(0).T, None)
    scan.set_qform(affine, qform_code)
    scan.set_sform(affine, 1)
    scan.to_filename(tmp_path / "scan.nii")
    if qform_code:
        with pytest.raises(InputError, match="is sheared"):
            read_scan(tmp_path / "scan.nii")
        return
    grid = read_scan(tmp_path / "scan.nii").grid
    assert np.column_stack([grid.direction_matrix * grid.spacing, grid.origin]) == pytest.approx(
        np.diag([-1, -1, 1]) @ affine[:3]
    )


def set_nifti_fields(path, **fields):
    header = nibabel.Nifti1Header(path.read_bytes()[:348])
    for key, value in fields.items():
        header[key] = value
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    return path


def test_nifti_with_zero_vox_offset_is_rejected(tmp_path):
    with pytest.raises(InputError, match="vox_offset"):
        read_scan(set_nifti_fields(save_image(create_noise(0), tmp_path / "scan.nii"), vox_offset=0))


def test_write_labels_preserves_negative_nifti_spacing(tmp_path):
    scan = set_nifti_fields(save_image(create_noise(0), tmp_path / "scan.nii"), pixdim=[1, -0.8, 1.1, 3, 0, 0, 0, 0])
    write_labels(
        tmp_path / "result.nii", create_box_labels(), [LabelClass(1), LabelClass(2)], read_scan(scan).grid, scan
    )
    assert np.array_equal(
        resample_to_reference(sitk.ReadImage(tmp_path / "result.nii"), sitk.ReadImage(scan)), create_box_labels()
    )


def test_read_labels_decodes_latin_1_segment_names(tmp_path):
    path = save_segmentation(tmp_path / "x.seg.nrrd", create_box_labels(), [("Läsion", 1), ("肝臓", 2)])
    path.write_bytes(path.read_bytes().replace("Läsion".encode(), "Läsion".encode("latin-1")))
    assert [segment.name for segment in read_labels(path).segments] == ["Läsion", "肝臓"]


def test_header_over_voxel_limit_is_rejected_before_loading(tmp_path):
    (tmp_path / "huge.nrrd").write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n")
    with pytest.raises(InputError, match="over the limit"):
        read_scan(tmp_path / "huge.nrrd")


def test_read_scan_accepts_single_frame_and_rejects_multiple_frames_or_components(tmp_path):
    scan = create_image(create_noise(0))
    assert np.array_equal(read_scan(save_image(sitk.JoinSeries([scan]), tmp_path / "one.nii")).voxels, create_noise(0))
    with pytest.raises(InputError, match="contains 2 frames"):
        read_scan(save_image(sitk.JoinSeries([scan, scan]), tmp_path / "cine.nii"))
    with pytest.raises(InputError, match="3 values per voxel"):
        read_scan(save_image(sitk.Compose([scan] * 3), tmp_path / "color.nrrd"))


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.float32, np.float64])
def test_read_labels_preserves_nonconsecutive_values_of_any_dtype(tmp_path, dtype):
    labels = read_labels(save_image(create_box_labels(205, 500, dtype), tmp_path / "label.nii.gz"))
    assert [segment.value for segment in labels.segments] == [205, 500]
    assert np.array_equal(labels.voxels, create_box_labels())


@pytest.mark.parametrize(
    ("voxels", "expected_message"),
    [
        (create_box_labels(0.5, 1, np.float32), "fractions"),
        (create_noise(0), "looks like a scan"),
        (create_noise(0) // 10, "looks like a scan"),
    ],
)
def test_read_labels_rejects_scan_or_interpolated_mask(tmp_path, voxels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_labels(save_image(voxels, tmp_path / "label.nrrd"))


def test_read_labels_assigns_overlap_to_smaller_segment(tmp_path):
    organ = create_box_labels(1, 0)
    tumor = np.zeros_like(create_box_labels())
    tumor[1, 3:5, 2:4] = 1
    layers = sitk.Compose([create_image(tumor), create_image(organ)])
    labels = read_labels(save_segmentation(tmp_path / "x.seg.nrrd", layers, [("tumor", 1, 0), ("organ", 1, 1)]))
    assert labels.has_overlaps
    assert np.array_equal(labels.voxels, np.where(tumor, 1, 2 * organ))


@requires_real_data
def test_read_labels_parses_real_slicer_segmentations():
    directory = REAL_DATA_DIRECTORY / "formats" / "slicer_seg_nrrd"
    single_layer, multi_layer = (
        read_labels(directory / f"Segmentation{kind}.seg.nrrd") for kind in ("", "Overlapping")
    )
    ribs = single_layer.segments[0]
    assert (ribs.name, ribs.color) == ("ribs", (0.992157, 0.909804, 0.619608))
    assert "SCT^113197003^Rib" in ribs.terminology
    assert np.array_equal(single_layer.voxels, load_voxel_array(directory / "Segmentation.seg.nrrd"))
    assert single_layer.grid.matches(read_scan(directory / "CTChest4.nrrd").grid)
    sphere = load_voxel_array(directory / "SegmentationOverlapping.seg.nrrd")[..., 1] == 1
    assert multi_layer.has_overlaps and multi_layer.segments[7].name == "overlapping sphere"
    assert (multi_layer.voxels == 8).any() and not (multi_layer.voxels == 8)[~sphere].any()


@requires_real_data
@pytest.mark.parametrize(
    "name",
    [
        "acdc/images/patient001_frame01.nii.gz",
        "formats/nifti/anatomical.nii",
        "formats/nifti/someones_epi.nii.gz",
        "formats/metaimage/3DCT_lung_baseline_small.mha",
    ],
)
def test_read_scan_matches_itk_on_real_scans(name):
    scan = read_scan(REAL_DATA_DIRECTORY / name)
    itk_image = sitk.ReadImage(str(REAL_DATA_DIRECTORY / name))
    np.testing.assert_allclose(scan.voxels, sitk.GetArrayFromImage(itk_image), rtol=1e-5)
    assert (scan.grid.spacing, scan.grid.origin) == (itk_image.GetSpacing(), itk_image.GetOrigin())
    assert scan.grid.direction == itk_image.GetDirection()


def test_read_scan_replaces_non_finite_values_by_minimum(tmp_path):
    voxels = create_noise(0).astype(np.float32)
    voxels[1, 2, 3] = np.nan
    voxels[0, 0, 0] = np.inf
    actual = read_scan(save_image(voxels, tmp_path / "scan.nrrd")).voxels
    assert actual[1, 2, 3] == actual[0, 0, 0] == actual.min() and actual.max() < 1000


def test_read_error_has_code_of_cause_and_paths_as_parameters(tmp_path):
    path = tmp_path / "{scan}.nhdr"
    data_path = tmp_path / "{voxels}.raw"
    path.write_text(f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndata file: {data_path.name}\n")
    with pytest.raises(InputError) as failure:
        read_scan(path)
    assert failure.value.code == "data-file-not-found"
    rendered = render_message(failure.value.message, {}, {path: "Scan", data_path: "Voxels"})
    assert rendered.startswith("Scan cannot be read: its data file Voxels does not exist")


def test_unreadable_file_error_is_picklable():
    error = pickle.loads(pickle.dumps(UnreadableFileError("file-truncated", "it has {count} bytes", count=3)))
    assert (error.code, str(error)) == ("file-truncated", "it has 3 bytes")
