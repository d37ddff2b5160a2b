"""Correction of the geometry of scans whose voxel size Slicer misreads."""

import base64
import csv

import nibabel
import numpy as np
import pytest

from dcclnet_core.data.export import copy_scan
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.external.source_header import read_source_header
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager
from DCCLNetSlicerLib.scene import node_reader, node_writer
from DCCLNetSlicerLib.scene.scene_scan import SceneScan

from harness import scenes
from support import OBLIQUE_DIRECTION, create_box_labels, create_image, create_noise, save_image

IJK_TO_LPS = np.reshape(OBLIQUE_DIRECTION, (3, 3)) * (0.8, 1.1, 3.0)
ORIGIN = np.array([-12.5, 30.25, 7.0])
VOXEL_MILLILITERS = 0.8 * 1.1 * 3 / 1000


def save_nrrd(directory, space="LPS", factors=(1000, 1000, 1000), unit="um", slice_sign=1):
    vectors = np.column_stack([IJK_TO_LPS * (1, 1, slice_sign), ORIGIN]).T * factors
    *directions, origin = (f"({','.join(map(repr, vector))})" for vector in vectors.tolist())
    header_lines = [
        "NRRD0005",
        "type: short",
        "dimension: 3",
        "endian: little",
        "encoding: raw",
        "PatientName:=Anna",
        f"sizes: {' '.join(map(str, create_box_labels().shape[::-1]))}",
        f"space: {space}",
        f"space origin: {origin}",
        f"space directions: {' '.join(directions)}",
        f'space units: "{unit}" "{unit}" "{unit}"',
    ]
    header = "\n".join(header_lines) + "\n\n"
    path = directory / "scan.nrrd"
    path.write_bytes(header.encode() + create_noise(0).astype("<i2").tobytes())
    return path


def save_nifti(directory, qform=None):
    image = nibabel.Nifti1Image(create_noise(0).T, None)
    image.header.set_qform(qform, int(qform is not None))
    image.header.set_sform(np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(IJK_TO_LPS, ORIGIN), 2)
    image.header["descrip"] = "Anna"
    path = directory / "scan.nii.gz"
    image.to_filename(path)
    return path


def save_metaimage(directory):
    path = save_image(create_image(create_noise(0), (0.08, 0.11, 0.3), ORIGIN / 10), directory / "scan.mha")
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nComment = Anna\nDimSize", 1))
    return path


WRITERS = {
    "MetaImage centimeters": save_metaimage,
    "microns": save_nrrd,
    "left-handed": lambda directory: save_nrrd(directory, slice_sign=-1),
    "LAS": lambda directory: save_nrrd(directory, "LAS", (1, -1, 1), "mm"),
    "LAS centimeters": lambda directory: save_nrrd(directory, "LAS", (0.1, -0.1, 0.1), "cm"),
    "placeholder pixdim": save_nifti,
    "placeholder qform": lambda directory: save_nifti(directory, np.eye(4)),
}


def stage_scan(node, directory):
    return InputStager(directory, directory).copy_scan(SceneScan(node), "copy").image_path


@pytest.mark.parametrize("is_converted", [False, True], ids=["loaded", "converted"])
@pytest.mark.parametrize("name", WRITERS)
def test_exported_scan_and_label_have_source_geometry(tmp_path, name, is_converted):
    path = WRITERS[name](tmp_path)
    expected = read_scan(path)
    if is_converted:
        copy_scan(ScanSource(path), [tmp_path / "converted.nrrd"], compressed=False)
        node = node_reader.load_scan(tmp_path / "converted.nrrd", "scan")
    else:
        node = scenes.load_volume(path)
    copy_path = stage_scan(node, tmp_path)
    mask = create_box_labels() == 1
    path.unlink()
    node_writer.write_label(scenes.add_segmentation(node, {"liver": mask}), node, tmp_path / "label.seg.nrrd")

    copy = read_scan(copy_path)
    labels = read_labels(tmp_path / "label.seg.nrrd")
    slice_step = -1 if name == "left-handed" else 1  # Slicer reverses the slices of such a volume.
    assert np.array_equal(copy.voxels[::slice_step], expected.voxels)
    assert copy.grid.has_same_extent(expected.grid) and labels.grid.matches(copy.grid)
    assert copy.grid.direction_matrix * (1, 1, slice_step) == pytest.approx(expected.grid.direction_matrix, abs=1e-5)
    assert labels.grid.voxel_volume_ml == pytest.approx(VOXEL_MILLILITERS, rel=1e-5)
    if not is_converted:
        assert copy.warnings == tuple((code, text.replace(path.name, "copy.nrrd")) for code, text in expected.warnings)

    write_labels(tmp_path / "result.seg.nrrd", mask.astype(np.uint8), [LabelClass(1, "liver")], copy.grid, copy_path)
    result = node_reader.load_result(tmp_path / "result.seg.nrrd", node, "")
    assert np.array_equal(scenes.sample_segment_masks(result, node)["liver"], mask)


def test_geometry_correction_survives_translation_and_saving_but_not_spacing_edit(tmp_path):
    node = scenes.load_volume(save_nrrd(tmp_path))
    stage_scan(node, tmp_path)
    node.SetOrigin(1, 2, 3)
    node.GetStorageNode().SetFileName(str(tmp_path / "saved.nrrd"))
    assert node.GetStorageNode().WriteData(node)
    assert read_scan(stage_scan(node, tmp_path)).grid.spacing == pytest.approx((0.8, 1.1, 3))
    node.SetSpacing(0.8, 1.1, 3)
    assert read_scan(stage_scan(node, tmp_path)).grid.spacing == pytest.approx((0.8, 1.1, 3))


@pytest.mark.parametrize("save_scan", [save_nrrd, save_nifti, save_metaimage])
def test_source_header_contains_no_free_text(tmp_path, save_scan):
    header = base64.b64decode(read_source_header(save_scan(tmp_path)).partition(":")[2])
    assert header and b"Anna" not in header


def test_volumetry_uses_corrected_voxel_size(user, tmp_path):
    node = scenes.load_volume(save_nrrd(tmp_path))
    scenes.add_segmentation(node, {"liver": create_box_labels() == 1})
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    user.click(user.scores.save_volumes_button, tmp_path / "volumes.csv")
    user.wait_until_idle()
    with (tmp_path / "volumes.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert float(row["liver (ml)"]) == pytest.approx((create_box_labels() == 1).sum() * VOXEL_MILLILITERS, abs=1e-3)
    assert node.GetSpacing() == pytest.approx((800, 1100, 3000))
