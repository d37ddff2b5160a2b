"""Volumetry and mean distances, including the notes on what they exclude."""

import csv
import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api, measure
from dcclnet_core.evaluation import volumetry
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.schemas.scores import CaseScore, Evaluation, MeanScore
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import encode

from support import create_box_labels, create_image, create_noise, save_image, save_segmentation

VOXEL_ML = 0.8 * 1.1 * 3 / 1000
DEFAULT_HEADER_NOTE = (
    "Its header is the default, 1 mm voxels at the origin, and may be lost. "
    "If that is correct, use --scan-header stated."
)


def test_mean_distances_exclude_and_count_misses_and_false_detections():
    scores = (
        CaseScore(0.8, 2, 1, "a", "liver", None),
        CaseScore(0.6, 4, 2, "b", "liver", None),
        CaseScore(0, 300, 300, "c", "liver", "prediction"),
        CaseScore(0, 300, 300, "d", "liver", "reference"),
        CaseScore(0, 300, 300, "a", "lesion", "prediction"),
    )
    evaluation = Evaluation(scores, "mm", False)
    assert evaluation.class_means == {
        "liver": MeanScore(0.35, 3, 1.5, 2, 1, 1),
        "lesion": MeanScore(0, None, None, 0, 1, 0),
    }
    assert evaluation.mean == MeanScore(0.175, 3, 1.5, 2, 2, 1)
    assert json.loads(json.dumps(evaluation.to_json(), allow_nan=False))["class_means"]["lesion"]["hd95"] is None
    assert "300" not in str(evaluation)
    assert "2 found, 2 missed, 1 false detection; cases: 4" in str(evaluation)
    assert evaluation.describe_distances().startswith("Mean HD95 3.0 mm and ASD 1.5 mm")
    missed_only_evaluation = replace(evaluation, scores=scores[-1:])
    assert missed_only_evaluation.describe_distances() == "No mean distances: 0 found, 1 missed, 0 false detections."
    assert str(missed_only_evaluation).splitlines()[-1].split()[:5] == ["Mean", "all", "0.0000", "-", "-"]


def test_measure_reports_skipped_files_and_measures_remaining_files(tmp_path, capsys):
    directory = tmp_path / "data"
    save_image(create_box_labels(), directory / "a_gt.nrrd")
    scan = save_image(create_noise(0), directory / "a.nrrd")
    result = save_image(create_box_labels(1, 0), directory / "results" / "a.nrrd")
    OutputManifest().record_output(result, content_path=result, scan_path=scan, classes=[encode(LabelClass(1))])
    (directory / "b_gt.nii.gz").write_bytes(b"truncated")
    (directory / "c_gt.png").write_bytes(b"")
    volumes_by_case = {case.case_name: case for case in api.measure([directory, tmp_path / "absent.nrrd"]).cases}
    assert volumes_by_case["a_gt"].volumes_ml["Label 2"] == pytest.approx(27 * VOXEL_ML)
    assert volumes_by_case["results/a"].is_unedited_draft
    assert volumes_by_case["results/a"].note == volumetry.DRAFT_NOTE
    assert "cannot be read" in volumes_by_case["b_gt"].note
    assert "does not exist" in volumes_by_case["absent.nrrd"].note
    assert measure.main([str(directory), "--csv", str(tmp_path / "volumes.csv")]) == 2
    output = capsys.readouterr()
    assert str(scan) in output.out
    assert "c_gt.png" in output.out
    assert "b_gt.nii.gz" in output.err
    assert len((tmp_path / "volumes.csv").read_text(encoding="utf-8-sig").splitlines()) == 4


def test_measure_requires_confirmation_of_default_header(tmp_path, capsys):
    label = save_image(sitk.GetImageFromArray(create_box_labels()), tmp_path / "a.nrrd")
    (case_volumes,) = api.measure(label).cases
    assert case_volumes.volumes_ml["Label 1"] is None
    assert "--scan-header stated" in case_volumes.note
    assert measure.main([str(label), "--scan-header", "stated"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["a", "0.048", "0.027"]


def test_measure_does_not_round_small_volume_to_zero(tmp_path):
    label = save_image(create_image(create_box_labels(), spacing=(0.01, 0.02, 0.03)), tmp_path / "a.nrrd")
    assert api.measure(label).table[1] == [["a", 2.88e-7, 1.62e-7, ""]]


def test_measure_includes_reader_warning_in_note(tmp_path):
    image = nibabel.Nifti1Image(create_box_labels().T, np.diag([0.8, 1.1, 3, 1]))
    image.header["pixdim"][1:4] = 2, 2, 2
    label = tmp_path / "a.nii.gz"
    image.to_filename(label)
    (case_volumes,) = api.measure(label).cases
    assert case_volumes.note.startswith("The file has two voxel sizes")
    assert "correct the header" not in case_volumes.note


def test_volume_csv_is_in_milliliters_and_escapes_names(tmp_path):
    labels = tmp_path / "labels"
    save_segmentation(labels / "=1+1.seg.nrrd", create_box_labels(), [("@organ", 1), ("lesión, left", 2)])
    save_segmentation(labels / "007.seg.nrrd", create_box_labels(2, 1), [("Lesión, left", 1), ("@organ", 2)])
    sparse_labels = np.zeros((9, 11, 14), np.uint8)
    sparse_labels[1::3, 2:8, 2:8] = 1
    save_segmentation(labels / "sparse.seg.nrrd", sparse_labels, [("@organ", 1)])
    save_segmentation(labels / "unsized.seg.nrrd", sitk.GetImageFromArray(create_box_labels()), [("@organ", 1)])
    csv_path = tmp_path / "volumes.csv"
    for _ in range(2):
        assert measure.main([str(labels), "--csv", str(csv_path)]) == 0
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    organ_ml, lesion_ml = (str(round(voxel_count * VOXEL_ML, 3)) for voxel_count in (48, 27))
    assert header == ["Case", "lesión, left (ml)", "'@organ (ml)", "Note"]
    assert rows == [
        ["'007", lesion_ml, organ_ml, ""],
        ["'=1+1", lesion_ml, organ_ml, ""],
        ["sparse", "", "", "Sparsely annotated."],
        ["unsized", "", "", DEFAULT_HEADER_NOTE],
    ]
    csv_path.write_text("Case,Age\n")
    assert measure.main([str(labels), "--csv", str(csv_path)]) == 2
    assert csv_path.read_text() == "Case,Age\n"
