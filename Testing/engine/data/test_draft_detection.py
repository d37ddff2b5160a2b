"""Unedited drafts are detected in every format and location, and are never used as references."""

import json
import shutil
from dataclasses import replace

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.data.discovery.loader import load_dataset
from dcclnet_core.data.draft_detection import hold_out_validation_patients, is_unedited_draft
from dcclnet_core.data.export import copy_labels
from dcclnet_core.io.formats.seg_nrrd import create_segment_fields
from dcclnet_core.io.image_reader import read_header
from dcclnet_core.io.label_writer import write_labels
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.label_classes import LabelClass, Segment
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.storage.project import Lineage, Project, ReviewDecision
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.codec import encode
from dcclnet_core.workflows import cross_validate

from harness.layouts import save_datastore
from support import (
    AXIS_ORDERS,
    create_box_labels,
    create_image,
    create_noise,
    get_finding_codes,
    permute_and_flip_axes,
    save_dataset,
    save_image,
)

CLASSES = LabelClass(205, "liver"), LabelClass(500, "spleen")
LABEL_VALUES = np.array([0, 205, 500], np.uint16)
SHIFTED_LABELS = np.roll(create_box_labels(), 1, axis=2)
LABELS_WITH_MOVED_VOXEL = create_box_labels()
LABELS_WITH_MOVED_VOXEL[1, 2, 1] = 0
LABELS_WITH_MOVED_VOXEL[1, 6, 1] = 1


def write_draft(path, labels=None, seed=0):
    """Return the paths of the draft and its scan."""
    scan = path.parent / "scans" / f"scan{seed}{'.nii.gz' if '.nii' in path.name else '.nrrd'}"
    grid = read_header(save_image(create_noise(seed), scan), "image").grid
    write_labels(path, create_box_labels() if labels is None else labels, CLASSES, grid, scan, is_draft=True)
    return path, scan


def resave_label(source, target, transform=lambda image: image, **fields):
    """Save a transformed copy with the header fields of `source`, as an editor would."""
    original = sitk.ReadImage(str(source))
    image = transform(original)
    for key, value in ({key: original.GetMetaData(key) for key in original.GetMetaDataKeys()} | fields).items():
        if key.startswith(("Segment", "ITK_FileNotes")):
            image.SetMetaData(key, value)
    return save_image(image, target)


def save_legacy_segmentation(path, labels, *, accepted=None, counts=()):
    """Save a segmentation in the format of releases without fingerprints."""
    image = create_image(LABEL_VALUES[labels])
    segments = [Segment(label_class.value, label_class.name, accepted_tag=accepted) for label_class in CLASSES]
    grid = read_header(save_image(image, path), "label").grid
    for key, value in create_segment_fields(segments, grid, counts).items():
        image.SetMetaData(key, value)
    return save_image(image, path)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha", ".seg.nrrd"])
def test_is_unedited_draft_survives_resaving_and_detects_equal_size_edits(tmp_path, extension):
    draft, _ = write_draft(tmp_path / f"draft{extension}")
    target = tmp_path / "copies" / f"copy{extension}"
    assert is_unedited_draft(draft)
    for order, flips in AXIS_ORDERS[::7]:
        cropped = permute_and_flip_axes(create_image(LABEL_VALUES[create_box_labels()])[1:12, 2:10, 1:], order, flips)
        assert is_unedited_draft(resave_label(draft, target, lambda _, image=cropped: image))
    assert is_unedited_draft(resave_label(draft, tmp_path / "converted.nii"))
    copy_labels(draft, tmp_path / "exported.seg.nrrd")
    assert is_unedited_draft(tmp_path / "exported.seg.nrrd")
    for edited in (SHIFTED_LABELS, LABELS_WITH_MOVED_VOXEL, create_box_labels(2, 1), create_box_labels(1, 0)):
        assert not is_unedited_draft(
            resave_label(draft, target, lambda _, labels=edited: create_image(LABEL_VALUES[labels]))
        )
    copy_labels(target, tmp_path / "exported.seg.nrrd")
    assert not is_unedited_draft(tmp_path / "exported.seg.nrrd")


def test_is_unedited_draft_allows_renaming_and_renumbering_but_not_swapped_names(tmp_path):
    draft, _ = write_draft(tmp_path / "draft.seg.nrrd")
    target = tmp_path / "copy.seg.nrrd"
    value_fields = {"Segment0_LabelValue": "2", "Segment1_LabelValue": "1"}
    assert is_unedited_draft(
        resave_label(draft, target, lambda _: create_image(create_box_labels(2, 1)), **value_fields)
    )
    assert is_unedited_draft(resave_label(draft, target, Segment0_Name="hepar"))
    assert not is_unedited_draft(resave_label(draft, target, Segment0_Name="spleen", Segment1_Name="liver"))


def test_is_unedited_draft_evaluates_each_frame_separately(tmp_path):
    scan = save_image(
        sitk.JoinSeries([create_image(create_noise(seed)) for seed in range(2)]), tmp_path / "cine.nii.gz"
    )
    grid = read_header(scan, "image").grid
    draft = tmp_path / "draft.nii.gz"
    write_labels(draft, np.stack([create_box_labels(), SHIFTED_LABELS]), CLASSES, grid, scan, is_draft=True)
    stored_image = nibabel.load(draft)
    voxels = np.asarray(stored_image.dataobj).copy()
    voxels[0, 0, 0, 0] = 205
    edited = tmp_path / "edited.nii.gz"
    nibabel.Nifti1Image(voxels, None, stored_image.header).to_filename(edited)
    assert [is_unedited_draft(edited, frame) for frame in (1, 2)] == [False, True]


@pytest.mark.parametrize("extension", [".nrrd", ".seg.nrrd"])
def test_is_unedited_draft_supports_micron_spacing(tmp_path, extension):
    scan = save_image(create_noise(0), tmp_path / "scan.nrrd")
    scan.write_bytes(scan.read_bytes().replace(b"kinds:", b'space units: "um" "um" "um"\nkinds:', 1))
    grid = read_header(scan, "image").grid
    draft = tmp_path / f"draft{extension}"
    assert grid.spacing == pytest.approx((0.0008, 0.0011, 0.003))
    write_labels(draft, create_box_labels(), CLASSES, grid, scan, is_draft=True)
    exported = tmp_path / "exported.seg.nrrd"
    copy_labels(draft, exported)
    assert all(map(is_unedited_draft, (draft, exported, resave_label(draft, tmp_path / f"copy{extension}"))))


def test_is_unedited_draft_matches_monai_label_prediction(tmp_path):
    labels = save_datastore(tmp_path) / "labels"
    assert not is_unedited_draft(labels / "final" / "a.nii.gz")
    (labels / "original" / "a.nii.gz").unlink()
    save_image(create_box_labels(dtype=np.float32), labels / "original" / "a.nrrd")
    assert [case["unedited_draft"] for case in api.check(tmp_path).to_json()["cases"]] == [True, False, False]
    save_image(LABELS_WITH_MOVED_VOXEL, labels / "final" / "a.nii.gz")
    assert not is_unedited_draft(labels / "final" / "a.nii.gz")


def test_is_unedited_draft_supports_hdf5(tmp_path):
    scan = tmp_path / "scan.h5"
    draft = tmp_path / "draft.h5"
    with h5py.File(scan, "w") as file:
        file["image"] = create_noise(0)
    write_labels(draft, create_box_labels(), CLASSES, read_header(scan, "image").grid, scan, is_draft=True)
    assert is_unedited_draft(draft)
    with h5py.File(draft, "r+") as file:
        file["label"][...] = LABEL_VALUES[SHIFTED_LABELS]
    assert not is_unedited_draft(draft)


@pytest.mark.parametrize(
    ("accepted", "counts", "labels", "has_original", "expected"),
    [
        ("all", (48, 27), create_box_labels(), False, True),
        ("all", (47, 27), create_box_labels(), False, False),
        ("all", (48, 27), create_box_labels(), True, True),
        ("all", (48, 27), SHIFTED_LABELS, True, False),
        ("1", (48, 27), create_box_labels(), False, True),
        ("2", (48, 27), LABELS_WITH_MOVED_VOXEL, True, True),
        ("1", (48, 27), LABELS_WITH_MOVED_VOXEL, True, False),
    ],
)
def test_is_unedited_draft_supports_labels_accepted_in_project_format_1(
    tmp_path, accepted, counts, labels, has_original, expected
):
    project = Project(tmp_path / "project")
    run = RunDirectory(tmp_path / "run")
    lineage = Lineage(str(run.path), {}, {}, {})
    project.add_round(lineage)
    decision = ReviewDecision("accepted", "identity", "scan", "weights")
    project.record_decision(decision)
    save_legacy_segmentation(project.get_label_path(decision, as_edited=True), labels, counts=counts)
    accepted_labels = labels
    if accepted != "all":
        accepted_labels = np.zeros_like(labels)
        accepted_labels[int(accepted)] = labels[int(accepted)]
    label = save_legacy_segmentation(project.get_label_path(decision), accepted_labels, accepted=accepted)
    if has_original:
        original = save_legacy_segmentation(
            run.drafts_directory / "scan.seg.nrrd", create_box_labels(), counts=(48, 27)
        )
        OutputManifest().record_output(original, content_path=original, scan_path=original, classes=[])
        run.write_record(run.lineage_path, encode(lineage))
        for path in (run.config_path, run.events_path):
            path.touch()
        entry = {"identity": "identity", "draft": original.name}
        run.queue_path.write_text(json.dumps({"model": "weights", "entries": [entry]}))
    assert is_unedited_draft(label) == expected


def create_dataset(directory, roles, draft_indices):
    cases = []
    for index, role in enumerate(roles):
        label, scan = write_draft(directory / f"label{index}.nii.gz", seed=index)
        if index not in draft_indices:
            save_image(LABEL_VALUES[create_box_labels()], label)
        cases.append({"image": scan, "label": label, "role": role})
    return save_dataset(directory / "dataset.yaml", cases)


def test_check_reports_drafts_and_rejects_draft_validation_label(tmp_path):
    report = api.check(create_dataset(tmp_path, ["labelled", "labelled", "test", "validation"], {1, 2, 3}))
    assert [case["unedited_draft"] for case in report.to_json()["cases"]] == [False, True, True, True]
    assert str(report).count("(unedited draft)") == 3
    assert get_finding_codes(report) == ["draft-as-reference"]
    assert "label3.nii.gz" in report.errors[0].message
    assert "draft-as-reference" in get_finding_codes(report, "warning")
    assert "unedited-draft" in get_finding_codes(report, "note")


def test_hold_out_validation_patients_never_selects_drafts(tmp_path):
    dataset = load_dataset(create_dataset(tmp_path, ["labelled"] * 5, {0, 1, 2}))
    for seed in range(5):
        cases = hold_out_validation_patients(dataset, 1, seed).cases
        assert cases[:3] == dataset.cases[:3]
        assert {case.role for case in cases[3:]} == {Role.LABELED, Role.VALIDATION}


def test_evaluate_skips_draft_references_or_reports_agreement(tmp_path):
    for name in "ab":
        save_image(LABEL_VALUES[create_box_labels()], tmp_path / "out" / f"{name}.nrrd")
    (tmp_path / "references").mkdir()
    draft = shutil.move(write_draft(tmp_path / "a.nii.gz")[0], tmp_path / "references")
    save_image(LABEL_VALUES[SHIFTED_LABELS], tmp_path / "references" / "b.nrrd")
    evaluation = api.evaluate(tmp_path / "out", tmp_path / "references")
    assert {score.case for score in evaluation.scores} == {"b"}
    assert evaluation.measures == "accuracy"
    assert evaluation.mean.dice == pytest.approx((5 / 6 + 2 / 3) / 2)
    assert "unedited draft: a." in str(evaluation)
    evaluation = api.evaluate(tmp_path / "out" / "a.nrrd", draft)
    assert evaluation.measures == evaluation.to_json()["mean"]["measures"] == "agreement"
    assert "Agreement (Dice)" in str(evaluation)
    assert "not accuracy" in evaluation.notes[0]


def test_run_trains_on_drafts_but_never_scores_against_them(
    trained_run, phantom_dataset, train_tiny_model, tmp_path, monkeypatch
):
    scans = sorted((phantom_dataset.parent / "scans").glob("*.nrrd"))
    results = api.segment(trained_run.model, scans[2:4], out=tmp_path / "results", device="cpu")
    # Remove the header fields, so that only the output manifest identifies the results.
    for result in results.values():
        stored_image = sitk.ReadImage(str(result))
        stripped_image = sitk.GetImageFromArray(sitk.GetArrayFromImage(stored_image).astype(np.int16))
        stripped_image.CopyInformation(stored_image)
        save_image(stripped_image, result)
    roles = "labelled", "labelled", "labelled", "test", "test"
    cases = [
        {
            "image": scan,
            "label": results.get(scan, phantom_dataset.parent / "labels" / f"{scan.stem}.seg.nrrd"),
            "role": role,
        }
        for scan, role in zip(scans, roles, strict=False)
    ]
    classes = {label_class.value: label_class.name for label_class in api.check(phantom_dataset).classes}
    dataset = save_dataset(tmp_path / "dataset.yaml", cases, classes=classes, missing_structures="absent")
    result = train_tiny_model(data=dataset, steps=2)
    monkeypatch.setattr(cross_validate, "start_run", lambda *arguments: replace(result, undertrained=False))
    run = RunDirectory(tmp_path / "run")
    api.assess(run.path, cross_validate=True, steps=1, device="cpu")
    case_names_by_kind = {summary.kind: sorted(summary.dice) for summary in EvaluationSummary.load_all(run)}
    assert case_names_by_kind == {"test": ["phantom04"], "cross-validation": ["phantom00", "phantom01"]}
    report_html = run.report_path.read_text(encoding="utf-8")
    assert report_html.count("Unedited draft") == 2
    assert "Of the training labels, 1 was" in report_html
    assert "unedited draft: Case 4." in report_html
    assert "False detections" in report_html
