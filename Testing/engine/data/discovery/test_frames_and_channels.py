"""Discovery of the time frames of a 4D scan, and of the channels (MR sequences) of one scan."""

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.io.scan_reader import read_scan_source

from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    load_voxel_array,
    permute_and_flip_axes,
    requires_real_data,
    save_dicom,
    save_image,
)


def create_4d_image(volumes):
    return sitk.JoinSeries([create_image(voxels) for voxels in volumes])


def get_roles_by_frame(report):
    return {summary.case.frame_number: summary.case.role.value for summary in report.cases}


@pytest.mark.parametrize("name", ["anna.nii.gz", "anna_4d.nrrd", "anna"])
def test_frames_become_cases_of_one_patient_and_label_name_selects_frame(tmp_path, name):
    if name == "anna":
        for frame in range(3):
            save_dicom(create_image(create_noise(frame)), tmp_path / name, frame=frame)
    else:
        save_image(create_4d_image(map(create_noise, range(3))), tmp_path / name)
    save_image(create_box_labels(), tmp_path / "anna_frame02_gt.nii")
    report = api.check(tmp_path, yaml=tmp_path / "set.yaml")
    assert report.can_train
    assert get_roles_by_frame(report) == {1: "unlabelled", 2: "labelled", 3: "unlabelled"}
    assert len({summary.case.patient for summary in report.cases}) == 1
    assert all(
        np.array_equal(read_scan_source(summary.case.source).voxels, create_noise(summary.case.frame_number - 1))
        for summary in report.cases
    )
    assert [summary.case for summary in api.check(tmp_path / "set.yaml").cases] == [
        summary.case for summary in report.cases
    ]


def test_empty_frames_of_4d_label_are_unlabeled(tmp_path):
    save_image(create_4d_image(map(create_noise, range(3))), tmp_path / "a.nii.gz")
    save_image(
        create_4d_image([create_box_labels(), np.zeros_like(create_box_labels()), create_box_labels(2, 1)]),
        tmp_path / "a_gt.nii.gz",
    )
    report = api.check(tmp_path)
    assert get_roles_by_frame(report) == {1: "labelled", 2: "unlabelled", 3: "labelled"}
    assert [summary.segment_voxel_counts for summary in report.cases] == [(48, 27), (), (27, 48)]


def test_3d_label_for_4d_scan_requires_fourth_axis_option_or_dataset_json(tmp_path):
    save_image(create_4d_image(map(create_noise, range(2))), tmp_path / "imagesTr" / "a.nii.gz")
    save_image(create_box_labels(), tmp_path / "labelsTr" / "a.nii.gz")
    assert "label-frame" in get_finding_codes(api.check(tmp_path))
    explicit_report = api.check(tmp_path, fourth_axis="sequences")
    (tmp_path / "dataset.json").write_text('{"modality": {"0": "T2", "1": "ADC"}}')
    for report in (explicit_report, api.check(tmp_path)):
        (summary,) = report.cases
        assert report.can_train
        assert np.array_equal(read_scan_source(summary.case.source).extra_modalities, [create_noise(1)])


@requires_real_data
def test_real_4d_file_matches_itk():
    path = REAL_DATA_DIRECTORY / "formats" / "nifti" / "example4d.nii.gz"
    assert np.array_equal(
        [read_scan_source(summary.case.source).voxels for summary in api.check(path).cases], load_voxel_array(path)
    )


def test_channels_are_resampled_to_first_and_missing_or_misaligned_ones_are_reported(tmp_path):
    upsampled_image = permute_and_flip_axes(
        sitk.Expand(create_image(create_noise(1)), (3, 3, 1), sitk.sitkNearestNeighbor), *AXIS_ORDERS[29]
    )
    files = {"a_0000": create_noise(0), "a_0001": upsampled_image, "b_0000": create_noise(2), "c_0000": create_noise(3)}
    for name, image in (files | {"c_0001": create_image(create_noise(4), origin=(500, 0, 0))}).items():
        save_image(image, tmp_path / "imagesTr" / f"{name}.nrrd")
    save_image(create_box_labels(), tmp_path / "labelsTr" / "a.nrrd")
    report = api.check(tmp_path)
    assert read_scan_source(report.cases[0].case.source).extra_modalities[0] == pytest.approx(create_noise(1), abs=0.01)
    missing_finding, misaligned_finding = report.errors
    assert "b_0001.nrrd" in missing_finding.message
    assert "c_0001.nrrd is not aligned" in misaligned_finding.message

    (tmp_path / "set.yaml").write_text(
        "cases:\n- {image: [imagesTr/a_0000.nrrd, imagesTr/a_0001.nrrd], label: labelsTr/a.nrrd}\n"
        "- imagesTr/b_0000.nrrd"
    )
    assert get_finding_codes(api.check(tmp_path / "set.yaml")) == ["missing-sequence"]


def test_label_named_after_first_channel_keeps_channels_grouped(tmp_path):
    for seed, name in enumerate(("anna_0000", "anna_0001", "ben_0000", "ben_0001")):
        save_image(create_noise(seed), tmp_path / f"{name}.nrrd")
    save_image(create_box_labels(), tmp_path / "anna_0000_gt.nrrd")
    assert [(summary.modality_count, summary.case.role.value) for summary in api.check(tmp_path).cases] == [
        (2, "labelled"),
        (2, "unlabelled"),
    ]


def test_frame_label_in_scan_subdirectory_pairs_and_scores_4d_result(tmp_path):
    save_image(create_4d_image(map(create_noise, range(2))), tmp_path / "data" / "s" / "a.nii")
    save_image(create_box_labels(), tmp_path / "data" / "s" / "a" / "a_frame02_gt.nii")
    assert get_roles_by_frame(api.check(tmp_path / "data")) == {1: "unlabelled", 2: "labelled"}
    save_image(create_4d_image([create_box_labels(2, 1), create_box_labels()]), tmp_path / "out" / "s" / "a.nii")
    assert api.evaluate(tmp_path / "out", tmp_path / "data").mean.dice == 1
    save_image(create_box_labels(), tmp_path / "data" / "s" / "a_frame0_gt.nii")
    assert "count from 1" in api.check(tmp_path / "data").errors[0].message


def test_model_learns_structure_visible_only_in_second_channel(tmp_path):
    for seed, directory_name in enumerate(["imagesTr", "imagesTr", "imagesTr", "new"]):
        voxels, labels, grid = create_phantom(seed)
        save_image(grid.create_image(create_noise(seed, grid.shape)), tmp_path / directory_name / f"p{seed}_0000.nii")
        save_image(
            permute_and_flip_axes(grid.create_image(voxels), *AXIS_ORDERS[13]),
            tmp_path / directory_name / f"p{seed}_0001.nii",
        )
        save_image(
            grid.create_image((labels == 1).astype(np.uint8)),
            tmp_path / ("references" if seed == 3 else "labelsTr") / f"p{seed}.nii",
        )
    settings = {"encoder_weights": "random", "labeled_batch": 4}
    run = api.train(
        tmp_path / "imagesTr", labels=tmp_path / "labelsTr", out=tmp_path / "run", steps=70, settings=settings
    )
    api.segment(run.model, tmp_path / "new", out=tmp_path / "out")
    assert api.evaluate(tmp_path / "out", tmp_path / "references").mean.dice > 0.8
    with pytest.raises(api.InputError, match=r"takes 2 sequences per scan, and .*p3_0000.nii has 1"):
        api.segment(run.model, tmp_path / "new" / "p3_0000.nii", out=tmp_path / "single")
