"""Cross-validation and the detection of label errors."""

import re

import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api, assess
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.io.image_reader import read_scan
from dcclnet_core.workflows import cross_validate

from support import (
    REAL_DATA_DIRECTORY,
    load_voxel_array,
    requires_real_data,
    save_dataset,
    save_image,
)


def test_cross_validation_excludes_held_out_patients_and_scores_each_scan_once(train_tiny_model, tmp_path, monkeypatch):
    cases = []
    roles = ["labelled"] * 4 + ["unlabelled"] * 2 + ["test"]
    for seed, (patient, role) in enumerate(zip("aabcacd", roles, strict=True)):
        scan = write_phantom(seed, tmp_path, tmp_path)
        cases.append({"image": scan, "label": scan.with_suffix(".seg.nrrd"), "patient": patient, "role": role})
    copy_path = save_image(sitk.ReadImage(str(cases[2]["image"])), tmp_path / "copy.nrrd")
    run = train_tiny_model(
        data=save_dataset(tmp_path / "data.yaml", [*cases, {"image": copy_path, "patient": "e"}]), steps=1
    ).model.parent
    fold_configs = []
    start_run = cross_validate.start_run

    def record_and_start_run(fold_run, fold_config, *arguments):
        fold_configs.append(fold_config)
        return start_run(fold_run, fold_config, *arguments)

    monkeypatch.setattr(cross_validate, "start_run", record_and_start_run)
    test_summary, cross_validation_summary = api.assess(run, cross_validate=True, steps=2).sheets
    fold_patients = ["".join(sorted(case.patient for case in config.dataset.cases)) for config in fold_configs]
    assert sorted(fold_patients) == ["aaabe", "aaacc", "bcce"]
    assert sorted(cross_validation_summary.dice) == [f"phantom0{seed}" for seed in range(4)]
    assert not (run / "cache").exists()
    assert re.match(
        r"Dice \d\.\d\d ± \d\.\d\d on 4 cross-validated scans of 3 patients, from", cross_validation_summary.summary
    )
    assert "on 1 test scan of 1 patient, so its spread is unknown" in test_summary.summary


def test_single_patient_has_unknown_accuracy_and_cannot_be_cross_validated(train_tiny_model, tmp_path, capsys):
    write_phantom(0, tmp_path / "data", tmp_path / "data")
    result = train_tiny_model(data=tmp_path / "data", steps=1)
    assert "accuracy is unknown" in str(result)
    assert "accuracy is unknown" in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert assess.main([str(tmp_path / "run"), "--cross-validate"]) == 2
    assert "two labeled patients" in capsys.readouterr().err


@requires_real_data
def test_swapped_and_shifted_labels_are_top_suspects_on_acdc(tmp_path):
    cases = []
    for index, scan in enumerate(sorted((REAL_DATA_DIRECTORY / "acdc" / "images").iterdir())[:20]):
        (label,) = (REAL_DATA_DIRECTORY / "acdc" / "labels").glob(scan.name.replace(".nii", "*.nii"))
        grid = read_scan(scan).grid
        voxels = load_voxel_array(label).astype(np.uint8)
        if index == 4:
            voxels = np.array([0, 3, 2, 1], np.uint8)[voxels]
        elif index == 10:
            voxels = np.roll(voxels, round(10 / grid.spacing[0]), axis=2)
        cases.append({"image": scan, "label": save_image(grid.create_image(voxels), tmp_path / f"{index}.nrrd")})
    data = save_dataset(tmp_path / "data.yaml", cases, classes={1: "RV", 2: "myocardium", 3: "LV"})
    events = []
    api.train(
        data,
        out=tmp_path / "run",
        steps=1,
        settings={"labeled_batch": 6, "flip_probability": 0.5},
        on_event=events.append,
    )
    if any("could not be downloaded" in event.message for event in events):
        pytest.skip("the pretrained encoder cannot be downloaded")
    (summary,) = api.assess(tmp_path / "run", cross_validate=True, steps=400, folds=2).sheets
    label_errors = {case.patient: case.label_error for case in summary.suspects[:2]}
    assert label_errors.keys() == {"patient003", "patient006"}, summary.dice
    assert label_errors["patient003"] == "RV and LV look swapped", summary.dice
    assert re.fullmatch(r"it looks shifted by about (9|10|11) mm", label_errors["patient006"])
    assert not any(case.label_error for case in summary.suspects[2:])
