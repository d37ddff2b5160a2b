"""Dataset checks: class matching, headers, leakage between splits, and the outputs of `check`."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from dcclnet_core import api
from dcclnet_core.data.case_summary import read_case_labels
from dcclnet_core.data.checks.report import InvalidDatasetError
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.messages import attach_templates, render_message, restore_messages

from support import (
    AXIS_ORDERS,
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    permute_and_flip_axes,
    save_dataset,
    save_image,
    save_segmentation,
)


@pytest.fixture
def scan_paths(tmp_path):
    return [save_image(create_noise(seed), tmp_path / f"{name}.nrrd") for seed, name in enumerate("ab")]


def test_check_matches_segments_by_name_ignoring_order_value_and_case(tmp_path, scan_paths):
    first = save_segmentation(tmp_path / "a.seg.nrrd", create_box_labels(1, 2), [("Liver", 1), ("Tumour", 2)])
    second = save_segmentation(
        tmp_path / "b.seg.nrrd", create_box_labels(7, 1), [(" tumour", 1), ("LIVER", 7), ("unused", 3)]
    )
    report = api.check(tmp_path)
    assert report.can_train
    assert [(label_class.value, label_class.name, label_class.color) for label_class in report.classes] == [
        (1, "Liver", (0.2, 0.4, 0.6)),
        (2, "Tumour", (0.2, 0.4, 0.6)),
    ]
    for path in (first, second):
        assert np.array_equal(read_labels(path).to_class_indices(report.classes), create_box_labels())


def test_check_keeps_distinct_names_with_one_value_as_separate_classes(tmp_path, scan_paths):
    save_segmentation(tmp_path / "a.seg.nrrd", create_box_labels(1, 0), [("liver", 1)])
    save_segmentation(tmp_path / "b.seg.nrrd", create_box_labels(1, 2), [("spleen", 1), ("kidney", 2)])
    report = api.check(tmp_path, missing_structures="not-drawn")
    assert {label_class.name: label_class.value for label_class in report.classes} == {
        "liver": 1,
        "kidney": 2,
        "spleen": 3,
    }


def test_check_requires_declared_classes_for_mixed_names_and_values(tmp_path, scan_paths):
    labels = [
        save_segmentation(tmp_path / "a.seg.nrrd", create_box_labels(1, 2), [("liver", 1), ("tumour", 2)]),
        save_image(create_box_labels(2, 1), tmp_path / "b_gt.nrrd"),
    ]
    assert "names-and-numbers" in get_finding_codes(api.check(tmp_path))
    cases = [{"image": image, "label": label} for image, label in zip(scan_paths, labels, strict=True)]
    report = api.check(save_dataset(tmp_path / "set.yaml", cases, classes={1: "tumour", 2: "liver"}))
    assert report.can_train
    for path in labels:
        assert np.array_equal(read_labels(path).to_class_indices(report.classes), create_box_labels(2, 1))


def test_check_rejects_multiple_default_segment_names(tmp_path, scan_paths):
    for name in "ab":
        save_segmentation(tmp_path / f"{name}.seg.nrrd", create_box_labels(), [("Segment_1", 1), ("Segment_2", 2)])
    assert get_finding_codes(api.check(tmp_path)) == ["default-segment-names"]


@pytest.mark.parametrize("names", [("Tumor", "Tumour"), ("Segment_1", "tumour"), (1, 255)])
def test_check_rejects_similar_classes_in_disjoint_cases(tmp_path, scan_paths, names):
    for case, name in zip("ab", names, strict=True):
        if isinstance(name, str):
            save_segmentation(tmp_path / f"{case}.seg.nrrd", create_box_labels(1, 0), [(name, 1)])
        else:
            save_image(create_box_labels(name, 0), tmp_path / f"{case}_gt.nrrd")
    assert get_finding_codes(api.check(tmp_path, missing_structures="absent")) == ["lookalike-classes"]


def test_segments_option_merges_renames_and_ignores_segments(tmp_path, scan_paths):
    save_segmentation(tmp_path / "a.seg.nrrd", create_box_labels(), [("Tumor", 1), ("Segment_2", 2)])
    save_segmentation(tmp_path / "b.seg.nrrd", create_box_labels(2, 1), [("scratch", 1), ("Tumour", 2)])
    choices = [choice for finding in api.check(tmp_path).errors for choice in finding.choices]
    assert any(choice.startswith("segments=") and "Tumour" in choice for choice in choices)
    report = api.check(tmp_path, segments={"tumour": "Tumor", "Segment_2": "ignore", "scratch": "Ignore"})
    assert report.can_train
    assert [label_class.name for label_class in report.classes] == ["Tumor"]
    for summary in report.cases:
        labels = read_labels(summary.case.label_path, options=summary.case.options)
        assert np.array_equal(labels.to_class_indices(report.classes), create_box_labels(1, 0))


def test_segments_option_merges_and_ignores_unnamed_values(tmp_path, scan_paths):
    save_image(create_box_labels(255, 0), tmp_path / "a_gt.nrrd")
    save_image(create_box_labels(7, 1), tmp_path / "b_gt.nrrd")
    report = api.check(tmp_path, segments={"255": "1", "Label 7": "ignore"})
    assert report.can_train
    assert [summary.segment_voxel_counts for summary in report.cases] == [(48,), (27,)]
    assert [(label_class.value, label_class.name) for label_class in report.classes] == [(1, None)]


@pytest.mark.parametrize(
    "misaligned_label",
    [sitk.GetImageFromArray(create_box_labels()), create_image(create_box_labels(), origin=(900, 0, 0))],
)
def test_check_offers_scan_header_for_misaligned_label(tmp_path, scan_paths, misaligned_label):
    save_image(misaligned_label, tmp_path / "a_gt.nrrd")
    (finding,) = api.check(tmp_path).errors
    assert finding.choices == ("label_header=scan",)
    assert "--label-header scan" in finding.message
    report = api.check(tmp_path, label_header="scan")
    assert report.can_train
    assert get_finding_codes(report, "warning") == ["borrowed-header"]
    assert np.array_equal(read_case_labels(report.cases[0].case, read_scan(scan_paths[0])).voxels, create_box_labels())


def test_label_header_option_does_not_affect_aligned_label(tmp_path, scan_paths):
    save_image(
        permute_and_flip_axes(create_image(create_box_labels()), (0, 1, 2), (True, False, True)), tmp_path / "a_gt.nrrd"
    )
    case = api.check(tmp_path, label_header="scan").cases[0].case
    assert np.array_equal(read_case_labels(case, read_scan(scan_paths[0])).voxels, create_box_labels())


def test_check_reports_label_header_warning(tmp_path):
    save_image(create_noise(0), tmp_path / "a.nii")
    label = nibabel.load(save_image(create_box_labels(), tmp_path / "a_gt.nii"), mmap=False)
    header = label.header.copy()
    voxels = np.asarray(label.dataobj)
    header["pixdim"][1:4] = 1
    header["qform_code"] = 0
    nibabel.Nifti1Image(voxels, None, header).to_filename(tmp_path / "a_gt.nii")
    (finding,) = [finding for finding in api.check(tmp_path).findings if finding.code == "spacing-conflict"]
    assert "a_gt.nii has two voxel sizes" in finding.message


def test_check_reports_outlier_scans(tmp_path):
    axis_aligned = {"direction": (1, 0, 0, 0, 1, 0, 0, 0, 1)}
    save_image(create_image(create_box_labels(), **axis_aligned), tmp_path / "a_gt.nrrd")
    for name, voxels, spacing in [
        ("a", create_noise(0), (0.8, 1.1, 3)),
        ("similar", create_noise(1), (1, 1, 4)),
        ("ct", np.where(create_noise(2) < 500, -1000, 40).astype(np.int16), (0.8, 1.1, 3)),
        ("sagittal", create_noise(3), (3, 1, 1)),
        ("wide", create_noise(4), (4, 4, 12)),
    ]:
        save_image(create_image(voxels, spacing, **axis_aligned), tmp_path / f"{name}.nrrd")
    messages_by_case = {
        finding.case: finding.message for finding in api.check(tmp_path).findings if finding.code == "unlike-scan"
    }
    assert messages_by_case.keys() == {"ct", "sagittal", "wide"}
    assert "like CT" in messages_by_case["ct"]
    assert "sagittal slices" in messages_by_case["sagittal"]
    assert "covers 56x44x60" in messages_by_case["wide"]


def test_check_writes_equivalent_yaml_and_contact_sheet(tmp_path, scan_paths):
    save_segmentation(tmp_path / "a.seg.nrrd", create_box_labels(), [("no", 1), ("x: y", 2)])
    save_image(create_box_labels(), tmp_path / "orphan_gt.nrrd")
    dataset_options = {"segments": {"x: y": "ignore"}, "missing_structures": "absent"}
    report = api.check(tmp_path, yaml=tmp_path / "set.yaml", sheet=tmp_path / "sheet.png", **dataset_options)
    assert [summary.case for summary in api.check(tmp_path / "set.yaml").cases] == [
        summary.case for summary in report.cases
    ]
    assert "orphan_gt.nrrd has no scan" in (tmp_path / "set.yaml").read_text().splitlines()[0]

    # The first tile starts below the legend and its caption (22 pixels each). The scan is 235 pixels wide in it.
    tile = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)[44:, :254]
    overlay_pixels = np.argwhere(tile[..., 2] - tile[..., 0] > 30)
    row_count = np.flatnonzero(tile.any(axis=(1, 2)))[-1] + 1
    assert overlay_pixels.mean(axis=0) / (row_count, 235) == pytest.approx((4 / 11, 4 / 14), abs=0.03)
    with pytest.raises(api.InputError, match="will not be overwritten"):
        api.check(tmp_path, yaml=tmp_path / "set.yaml")


def test_check_offers_choices_for_missing_structure(tmp_path, scan_paths):
    save_image(create_box_labels(), tmp_path / "a_gt.nrrd")
    save_image(create_box_labels(second_value=0), tmp_path / "b_gt.nrrd")
    (finding,) = api.check(tmp_path).errors
    assert (finding.code, finding.case) == ("missing-structure", "b")
    assert finding.choices == ("missing_structures=absent", "missing_structures=not-drawn")
    assert api.check(tmp_path, missing_structures="absent").can_train


def test_check_rejects_patient_or_duplicate_scan_in_multiple_splits(tmp_path, scan_paths):
    label = save_image(create_box_labels(), tmp_path / "label.nrrd")
    copy = save_image(
        permute_and_flip_axes(create_image(create_noise(0).astype(np.float32)), *AXIS_ORDERS[29]),
        tmp_path / "copy.nii.gz",
    )
    labeled_case = {"image": scan_paths[0], "label": label, "patient": "P1"}

    def get_error_codes(second_case):
        return get_finding_codes(api.check(save_dataset(tmp_path / "set.yaml", [labeled_case, second_case])))

    assert get_error_codes({"image": scan_paths[1], "role": "test", "patient": "p1"}) == ["patient-on-both-sides"]
    assert get_error_codes({"image": copy, "role": "test"}) == ["duplicate-scan"]
    assert get_error_codes({"image": scan_paths[1], "role": "unlabelled", "patient": "P1"}) == []


def test_check_collects_classes_only_from_labeled_cases(tmp_path, scan_paths):
    cases = [
        {"image": scan_paths[0], "label": save_image(create_box_labels(1, 0), tmp_path / "x.nrrd")},
        {"image": scan_paths[1], "label": save_image(create_box_labels(1, 2), tmp_path / "y.nrrd"), "role": "test"},
    ]
    report = api.check(save_dataset(tmp_path / "set.yaml", cases))
    assert [label_class.value for label_class in report.classes] == [1]
    assert get_finding_codes(report, "warning") == ["unknown-structure"]


def test_check_reports_all_problems_in_one_pass(tmp_path, scan_paths):
    save_image(create_box_labels(), tmp_path / "a_gt.nrrd")
    save_image(create_noise(5), tmp_path / "b_gt.nrrd")
    save_image(create_box_labels(), tmp_path / "orphan_gt.nrrd")
    save_image(np.zeros((3, 4, 5), np.int16), tmp_path / "blank.nrrd")
    (tmp_path / "broken.nii.gz").write_bytes(b"not an image")
    report = api.check(tmp_path)
    assert get_finding_codes(report) == ["label-without-scan", "unreadable-scan", "unusable-label"]
    assert get_finding_codes(report, "warning") == ["blank-scan"]
    assert all(name in str(report) for name in ("orphan_gt.nrrd", "broken.nii.gz", "b_gt.nrrd", "blank.nrrd"))


def test_check_rejects_dataset_without_scans_labels_or_classes(tmp_path, scan_paths):
    (tmp_path / "empty").mkdir()
    assert get_finding_codes(api.check(tmp_path / "empty")) == ["no-scans"]
    assert get_finding_codes(api.check(tmp_path)) == ["no-labelled-scans"]
    save_image(create_box_labels(0, 0), tmp_path / "a_gt.nrrd")
    assert get_finding_codes(api.check(tmp_path)) == ["no-classes"]


def test_check_treats_name_and_unnamed_value_in_one_label_as_distinct(tmp_path, scan_paths):
    for name in "ab":
        save_segmentation(tmp_path / f"{name}.seg.nrrd", create_box_labels(), [("liver", 1), ("Label 2", 2)])
    report = api.check(tmp_path)
    assert report.can_train
    assert [label_class.name for label_class in report.classes].count("liver") == 1
    assert len(report.classes) == 2


def test_invalid_dataset_error_keeps_finding_parameters_through_json(tmp_path, scan_paths):
    unpaired_label = save_image(create_box_labels(), tmp_path / "c_gt.nrrd")
    report = api.check(tmp_path)
    error = InvalidDatasetError(report)
    assert str(error).splitlines() == ["The data cannot be trained on yet.", *map(str, report.errors)]
    record = restore_messages(json.loads(json.dumps(attach_templates({"message": error.message}))))
    text = render_message(record["message"], {"RESOLVE_UNPAIRED_LABEL": "Select a scan."}, {unpaired_label: "Node"})
    assert "Error: Node has no scan of the same name. Select a scan." in text.splitlines()
