"""`segment`: output geometry, formats, overwrite protection and model files."""

import json
import shutil
from dataclasses import replace

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dcclnet_core import api
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.inference.model_file import Model, load_model, save_model
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.factory import build_network
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.preprocessing.reference_statistics import ReferenceStatistics
from dcclnet_core.schemas.label_classes import LabelClass

from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    load_voxel_array,
    permute_and_flip_axes,
    requires_real_data,
    resample_to_reference,
    save_dicom,
    save_image,
    snapshot_directory,
)

SCAN_VOXELS = create_box_labels(50, 100, np.int16)
EXPECTED_LABELS = create_box_labels(205, 500, np.uint16)


@pytest.fixture(scope="module")
def threshold_model(tmp_path_factory):
    """Save a U-Net whose fixed weights map intensity 50 to label 205 and intensity 100 to label 500."""
    architecture = Architecture(1, 3, (1, 1), (0, 0))
    network = build_network(architecture).requires_grad_(False)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.dirac_(module.weight)
            module.bias.zero_()
    network.decoder.head.weight[:, 0, 1, 1] = torch.tensor([0, 4, 8])
    network.decoder.head.bias[:] = torch.tensor([0, -1, -4])
    classes = (LabelClass(205, "Hjärta", (1, 0.5, 0), "SCT^80891009^Heart"), LabelClass(500))
    path = tmp_path_factory.mktemp("threshold_model") / "model.safetensors"
    save_model(path, Model(network, architecture, PreprocessingConfig(32, "minmax"), classes, {"finished": True}))
    return path


def has_same_grid(first_path, second_path):
    first_image = sitk.ReadImage(str(first_path))
    second_image = sitk.ReadImage(str(second_path))
    return all(
        np.allclose(getattr(first_image, name)(), getattr(second_image, name)(), rtol=0, atol=1e-9)
        for name in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection")
    )


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_segment_writes_label_values_on_scan_grid_for_every_axis_order(threshold_model, tmp_path, extension):
    for number, axis_order in enumerate(AXIS_ORDERS):
        save_image(
            permute_and_flip_axes(create_image(SCAN_VOXELS), *axis_order), tmp_path / "scans" / f"{number}{extension}"
        )
    results = api.segment(threshold_model, tmp_path / "scans", out=tmp_path / "out")
    assert len(results) == 48
    for scan, result in results.items():
        assert result.name == scan.name
        assert has_same_grid(scan, result)
        assert np.array_equal(
            load_voxel_array(result),
            np.select([load_voxel_array(scan) == 50, load_voxel_array(scan) == 100], [205, 500]),
        )


def test_trained_model_prediction_is_invariant_to_axis_order(trained_run, tmp_path):
    voxels, reference, grid = create_phantom(40)
    scan = grid.create_image(voxels)
    for number, axis_order in enumerate(AXIS_ORDERS):
        save_image(permute_and_flip_axes(scan, *axis_order), tmp_path / "scans" / f"{number}.nii.gz")
    results = api.segment(trained_run.model.parent, tmp_path / "scans", out=tmp_path / "out")
    first_prediction, *predictions = (
        resample_to_reference(sitk.ReadImage(str(result)), scan) for result in results.values()
    )
    assert all(np.array_equal(prediction, first_prediction) for prediction in predictions)
    assert (first_prediction == reference).mean() > 0.95


def test_segment_preserves_sheared_grid(threshold_model, tmp_path):
    scan = save_image(create_image(SCAN_VOXELS, direction=(1, 0, 0, 0, 1, 0.28, 0, 0, 0.96)), tmp_path / "tilted.nrrd")
    (result,) = api.segment(threshold_model, scan, out=tmp_path / "out").values()
    assert has_same_grid(scan, result)
    assert np.array_equal(load_voxel_array(result), EXPECTED_LABELS)


def test_segment_copies_nifti_qform_and_sform_but_not_description(threshold_model, tmp_path):
    scan = nibabel.Nifti1Image(SCAN_VOXELS.T, None)
    scan.set_qform(np.diag([1.0, 1, 3, 1]), 1)
    scan.set_sform(np.array([[0, -1, 0, 5], [1, 0, 0, -9], [0, 0, 3, 2], [0, 0, 0, 1]]), 4)
    scan.header["descrip"] = "Jane Doe"
    scan.to_filename(tmp_path / "scan.nii")
    (path,) = api.segment(threshold_model, tmp_path / "scan.nii", out=tmp_path / "out").values()
    result = nibabel.load(path)
    assert np.array_equal(result.get_qform(), scan.get_qform())
    assert np.array_equal(result.affine, scan.get_sform())
    assert np.array_equal(np.asarray(result.dataobj).T, EXPECTED_LABELS)
    assert b"Jane" not in path.read_bytes()


@pytest.mark.parametrize("array_index", [np.s_[:], np.s_[2]])
def test_segment_writes_label_dataset_for_hdf5_volume_and_slice(threshold_model, tmp_path, array_index):
    with h5py.File(tmp_path / "case.h5", "w") as file:
        file["image"] = SCAN_VOXELS[array_index]
    (result,) = api.segment(threshold_model, tmp_path / "case.h5", out=tmp_path / "out").values()
    with h5py.File(result) as file:
        assert list(file) == ["label"]
        assert np.array_equal(file["label"], EXPECTED_LABELS[array_index])


@pytest.mark.parametrize("name", ["é 1.2.NII.GZ", "X.NRRD", "Y.MHA"])
def test_segment_preserves_unusual_filenames(threshold_model, tmp_path, name):
    scan = save_image(SCAN_VOXELS, tmp_path / name.lower()).rename(tmp_path / name)
    (result,) = api.segment(threshold_model, scan, out=tmp_path / "out").values()
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == [name]
    assert np.array_equal(read_labels(result).voxels, create_box_labels())


def test_seg_nrrd_output_has_names_colors_and_terminology(threshold_model, tmp_path):
    scan = save_image(SCAN_VOXELS, tmp_path / "scan.nii.gz")
    for _ in range(2):  # The output is beside the scan, and the second run must not treat it as an input.
        (result,) = api.segment(threshold_model, tmp_path, out=tmp_path, output_format="seg.nrrd").values()
    heart, unnamed_segment = read_labels(result).segments
    assert result.name == "scan.seg.nrrd"
    assert np.array_equal(resample_to_reference(sitk.ReadImage(result), sitk.ReadImage(scan)), EXPECTED_LABELS)
    assert (heart.value, heart.name, heart.color, heart.terminology) == (
        205,
        "Hjärta",
        (1, 0.5, 0),
        "SCT^80891009^Heart",
    )
    assert (unnamed_segment.value, unnamed_segment.display_name) == (500, "Label 500")
    assert [summary.case.label_path for summary in api.check(tmp_path).cases] == [None]


@requires_real_data
@pytest.mark.parametrize(
    "name",
    [
        "acdc/images/patient007_frame01.nii.gz",
        "formats/nifti/anatomical.nii",
        "formats/nifti/someones_epi.nii.gz",
        "formats/metaimage/fixed.mhd",
        "formats/slicer_seg_nrrd/CTChest4.nrrd",
    ],
)
def test_segment_preserves_grid_of_real_scans(threshold_model, tmp_path, name):
    (result,) = api.segment(threshold_model, REAL_DATA_DIRECTORY / name, out=tmp_path).values()
    assert has_same_grid(REAL_DATA_DIRECTORY / name, result)
    scan = load_voxel_array(REAL_DATA_DIRECTORY / name)
    labels = load_voxel_array(result)
    assert scan[labels > 0].mean() > scan[labels == 0].mean()


def test_segment_writes_nrrd_on_grid_of_each_dicom_series(threshold_model, tmp_path):
    save_dicom(create_image(SCAN_VOXELS), tmp_path / "in" / "anna" / "DICOM")
    sheared_image = create_image(SCAN_VOXELS[::-1].copy(), direction=(1, 0, 0, 0, 1, 0.28, 0, 0, 0.96))
    for number, scan in enumerate((create_image(SCAN_VOXELS), sheared_image), 1):
        save_dicom(scan, tmp_path / "in" / "ben", number)
    results = list(api.segment(threshold_model, tmp_path / "in", out=tmp_path / "out").values())
    names = sorted(result.relative_to(tmp_path / "out").as_posix() for result in results)
    assert names == ["anna/DICOM.nrrd", "ben/series1_t2.nrrd", "ben/series2_t2.nrrd"]
    for name, scan, expected in zip(
        names,
        (create_image(SCAN_VOXELS), create_image(SCAN_VOXELS), sheared_image),
        (EXPECTED_LABELS, EXPECTED_LABELS, EXPECTED_LABELS[::-1]),
        strict=True,
    ):
        assert np.array_equal(resample_to_reference(sitk.ReadImage(str(tmp_path / "out" / name)), scan), expected)


@pytest.mark.parametrize("name", ["cine.nii.gz", "cine.nrrd", "cine.mha", "dicom"])
def test_segment_processes_every_frame(threshold_model, tmp_path, name):
    frames = [create_image(SCAN_VOXELS), create_image(SCAN_VOXELS[::-1].copy())]
    expected = np.stack([EXPECTED_LABELS, EXPECTED_LABELS[::-1]])
    if name == "dicom":
        for number, frame in enumerate(frames):
            save_dicom(frame, tmp_path / name, frame=number)
    else:
        save_image(sitk.JoinSeries(frames, 2, 0.04), tmp_path / name)
    (result,) = api.segment(threshold_model, tmp_path / name, out=tmp_path / "out").values()
    if name == "dicom":
        assert np.array_equal(
            np.moveaxis(resample_to_reference(sitk.ReadImage(str(result)), frames[0]), -1, 0), expected
        )
    else:
        assert np.array_equal(load_voxel_array(result), expected)
        assert has_same_grid(tmp_path / name, result)
    (output_directory,) = api.segment(
        threshold_model, tmp_path / name, out=tmp_path / "seg", output_format="seg.nrrd"
    ).values()
    assert np.array_equal(
        [load_voxel_array(path) for path in sorted(output_directory.glob("*_frame0?.seg.nrrd"))], expected
    )

    save_image(sitk.JoinSeries([create_image(0 * EXPECTED_LABELS), create_image(expected[1])]), tmp_path / "truth.nii")
    scores = api.evaluate(result, tmp_path / "truth.nii").scores
    assert {(score.case[-7:], score.dice) for score in scores} == {("frame02", 1)}


def test_segment_warns_of_different_modality_and_outlier_volume(threshold_model, tmp_path):
    reference_statistics = ReferenceStatistics(True, None, (15, 12, 11), (15, 12, 11), (120, 900), (130, 1000))
    save_model(tmp_path / "model", replace(load_model(threshold_model), reference_statistics=reference_statistics))
    events = []
    api.segment(
        tmp_path / "model",
        save_image(SCAN_VOXELS * 3, tmp_path / "scan.nrrd"),
        out=tmp_path / "out",
        on_event=events.append,
    )
    modality_warning, volume_warning = (event.message for event in events if event.kind == "warning")
    assert "Hounsfield" in modality_warning
    assert "Label 500 is 8% of the smallest" in volume_warning
    assert "Hjärta" not in volume_warning
    assert events[-1].message.startswith("[1/1] ")
    assert (events[-1].details["scan_number"], events[-1].details["scan_count"]) == (1, 1)


def test_single_modality_model_rejects_multiple_modalities(threshold_model, tmp_path):
    for name in ("a_0000", "a_0001", "b_0000", "b_0001"):
        save_image(SCAN_VOXELS, tmp_path / "in" / f"{name}.nii")
    with pytest.raises(api.InputError, match="the model takes one"):
        api.segment(threshold_model, tmp_path / "in", out=tmp_path / "out")


def test_segment_mirrors_subdirectories_and_skips_labels(threshold_model, tmp_path):
    for name in ("a/ct.nii", "a/ct_gt.nii", "b/ct.nii"):
        save_image(SCAN_VOXELS, tmp_path / name)
    for _ in range(2):
        results = api.segment(threshold_model, tmp_path, out=tmp_path / "out")
    assert list(results.values()) == [tmp_path / "out" / "a" / "ct.nii", tmp_path / "out" / "b" / "ct.nii"]


def test_segment_rejects_overwriting_user_files_and_writes_nothing(threshold_model, tmp_path):
    first_scan, second_scan, same_name_scan = (
        save_image(SCAN_VOXELS, tmp_path / name) for name in ("a/1.nii", "a/2.nii", "b/2.nii")
    )
    save_image(create_box_labels(), tmp_path / "user_labels" / "2.nii")
    (edited_result,) = api.segment(threshold_model, second_scan, out=tmp_path / "edited").values()
    save_image(create_box_labels(), edited_result)
    initial_snapshot = snapshot_directory(tmp_path)
    for inputs, output_name, expected_message in [
        ([first_scan, second_scan], "a", "would overwrite the input"),
        ([first_scan, second_scan], "user_labels", "was not written by this command"),
        ([first_scan, second_scan], "edited", "has been edited"),
        ([first_scan, second_scan, same_name_scan], "new", "would both be"),
    ]:
        with pytest.raises(api.InputError, match=expected_message):
            api.segment(threshold_model, inputs, out=tmp_path / output_name)
    assert snapshot_directory(tmp_path) == initial_snapshot


def test_segment_rejects_overwriting_result_of_different_scan(threshold_model, tmp_path):
    first_scan = save_image(SCAN_VOXELS, tmp_path / "p1" / "ct.nii")
    second_scan = save_image(SCAN_VOXELS[::-1].copy(), tmp_path / "p2" / "ct.nii")
    api.segment(threshold_model, first_scan, out=tmp_path / "out")
    with pytest.raises(api.InputError, match="result for another scan"):
        api.segment(threshold_model, second_scan, out=tmp_path / "out")
    assert api.segment(threshold_model, first_scan.parent.rename(tmp_path / "moved"), out=tmp_path / "out")


def test_segment_reports_unreadable_scan_after_processing_remaining_scans(threshold_model, tmp_path):
    save_image(SCAN_VOXELS, tmp_path / "in" / "good.nii")
    (tmp_path / "in" / "bad.nii").write_bytes((tmp_path / "in" / "good.nii").read_bytes()[:600])
    with pytest.raises(api.InputError, match=r"(?s)1 of 2 .*bad\.nii cannot be read"):
        api.segment(threshold_model, tmp_path / "in", out=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.nii")] == ["good.nii"]


def test_model_file_contains_no_case_name_or_path(trained_run, phantom_dataset):
    with safe_open(trained_run.model, "pt") as file:
        metadata = json.dumps(file.metadata())
        assert {name.split(".")[0] for name in file.keys()} == {"encoder", "decoder"}  # noqa: SIM118
    assert "lesion" in metadata
    assert "phantom" not in metadata
    assert "/" not in metadata


def test_load_model_rejects_foreign_corrupt_and_newer_files(threshold_model, tmp_path):
    content = threshold_model.read_bytes()
    save_file(load_file(threshold_model), tmp_path / "foreign")
    shutil.copy(__file__, tmp_path / "text")
    (tmp_path / "truncated").write_bytes(content[:-20])
    (tmp_path / "flipped").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    (tmp_path / "newer").write_bytes(content.replace(b'format_version\\": 4', b'format_version\\": 9'))
    expected_messages = {
        "foreign": "not a DCCLNet",
        "text": "not a DCCLNet",
        "truncated": "damaged",
        "flipped": "damaged",
    }
    for name, expected_message in (expected_messages | {"newer": "Update DCCLNet", "absent": "does not exist"}).items():
        with pytest.raises(api.InputError, match=f"{name} .*{expected_message}"):
            load_model(tmp_path / name)


def test_failed_write_raises_engine_error_not_input_error(threshold_model, tmp_path, monkeypatch):
    monkeypatch.setattr("dcclnet_core.io.label_writer._verify_written_labels", lambda *_: False)
    with pytest.raises(api.EngineError, match="could not be written") as failure:
        api.segment(threshold_model, save_image(SCAN_VOXELS, tmp_path / "scan.nrrd"), out=tmp_path / "out")
    assert failure.value.exit_status == 1
