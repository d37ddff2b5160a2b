"""Training, resuming, warm starts, segmentation and review with the 3D UNet."""

import h5py
import numpy as np
import pytest
import SimpleITK as sitk

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.planning.plan import Plan
from dcclnet_core.runtime.device import select_runtime
from dcclnet_core.training.train_step import TrainStep

from support import DEVICES, create_image, save_image

SETTINGS_3D = {"spatial_dims": 3, "window": 48, "window_depth": 16, "precision": "float32"}


@pytest.fixture(scope="module")
def run_3d(phantom_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("3d") / "run"
    return api.train(phantom_dataset, out=run_directory, steps=120, settings=SETTINGS_3D, device="cpu")


def test_3d_model_segments_a_scan_with_reordered_axes_and_thinner_slices(run_3d, tmp_path):
    scan_path = write_phantom(30, tmp_path / "new", tmp_path / "labels")
    expected = sitk.ReadImage(api.segment(run_3d.model, scan_path, out=tmp_path / "results")[scan_path])
    assert api.evaluate(tmp_path / "results", tmp_path / "labels").mean.dice > 0.8

    scan = sitk.Expand(sitk.ReadImage(scan_path), (1, 1, 2), sitk.sitkNearestNeighbor)
    sitk.WriteImage(sitk.DICOMOrient(scan, "IRA"), thin_path := tmp_path / "thin.nrrd")
    result = sitk.ReadImage(api.segment(run_3d.model, thin_path, out=tmp_path / "thin")[thin_path])
    expected = sitk.GetArrayFromImage(sitk.Resample(expected, result, interpolator=sitk.sitkNearestNeighbor))
    assert np.mean(sitk.GetArrayFromImage(result)[expected > 0] == expected[expected > 0]) > 0.85


def test_review_and_report_work_with_a_3d_model(run_3d):
    entries = api.review(run_3d.model.parent, device="cpu").entries
    assert len(entries) == 2 and all(0 < entry.expected_error < 0.4 for entry in entries)
    assert "A 3D U-Net" in api.assess(run_3d.model.parent, device="cpu").report.read_text(encoding="utf-8")


def test_warm_start_inherits_the_3d_network_and_refuses_a_2d_one(run_3d, phantom_dataset, tmp_path):
    options = {"start_from": run_3d.model, "steps": 1, "device": "cpu"}
    result = api.train(phantom_dataset, out=tmp_path / "warm", settings={"learning_rate": 1e-4}, **options)
    assert load_model(result.model).architecture == load_model(run_3d.model).architecture
    assert result.validation_dice == pytest.approx(run_3d.validation_dice, abs=0.05)
    with pytest.raises(api.InputError) as raised:
        api.train(phantom_dataset, out=tmp_path / "2d", settings={"spatial_dims": 2}, **options)
    assert raised.value.code == "warm-start-architecture-mismatch"


def test_cross_validation_of_a_warm_start_trains_3d_folds(run_3d, phantom_dataset, tmp_path, monkeypatch):
    api.train(phantom_dataset, out=tmp_path / "warm", start_from=run_3d.model, steps=1, device="cpu")
    original_run, image_axis_counts = TrainStep.run, []

    def record_axis_count(train_step, batch, *arguments):
        image_axis_counts.append(batch.images.ndim)
        return original_run(train_step, batch, *arguments)

    monkeypatch.setattr(TrainStep, "run", record_axis_count)
    api.assess(tmp_path / "warm", cross_validate=True, steps=1, folds=2, device="cpu")
    assert image_axis_counts == [5, 5]


def test_no_slice_is_dropped_from_scans_without_spacing(tmp_path):
    labels = np.zeros((10, 256, 256), np.uint8)
    labels[2:8, 60:200, 60:200] = 1
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["image"], file["label"] = labels + np.random.default_rng(0).random(labels.shape), labels
    recipe, runtime = load_recipe("auto", SETTINGS_3D), select_runtime("cpu")
    preprocessing = Plan.from_report(recipe, 0, api.check(tmp_path), runtime, lambda: None).preprocessing
    assert preprocessing.target_spacing_mm > 2
    assert preprocessing.compute_slice_step(1) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_3d_run_with_two_modalities_and_sparse_labels_resumes_exactly(tmp_path, monkeypatch, device):
    rng = np.random.default_rng(0)
    for name in "abc":
        labels = np.zeros((20, 40, 40), np.uint8)
        labels[3:17, 10:30, 10:30] = 1
        for modality_index in range(2):
            voxels = (100 * labels + rng.normal(0, 9, labels.shape)).astype(np.float32)
            save_image(create_image(voxels), tmp_path / "data" / f"{name}_000{modality_index}.nrrd")
        if name != "c":
            labels[np.arange(20) % 3 > 0] = 0
            save_image(create_image(labels), tmp_path / "data" / f"{name}_gt.nrrd")
    settings = SETTINGS_3D | {"aux_decoders": True, "teacher": True, "teacher_labels": False, "unlabeled_batch": 1}
    options = {"steps": 6, "settings": settings, "device": device, "fourth_axis": "sequences"}
    uninterrupted = api.train(tmp_path / "data", out=tmp_path / "whole", **options)
    original_run = TrainStep.run

    def run_and_stop(train_step, batch, step, progress):
        assert batch.images.shape[1:] == (2, 16, 48, 48) and (batch.labels == 255).any()
        if step == 3:
            (tmp_path / "stopped" / "stop").touch()
        return original_run(train_step, batch, step, progress)

    monkeypatch.setattr(TrainStep, "run", run_and_stop)
    assert not api.train(tmp_path / "data", out=tmp_path / "stopped", **options).finished
    resumed = api.resume(tmp_path / "stopped")
    assert resumed.finished
    if device == "cpu":  # GPU sums are nondeterministic
        assert resumed.model.read_bytes() == uninterrupted.model.read_bytes()


@pytest.mark.parametrize("settings", [{"vit": True}, {"size": 64}, {"window_depth": 20}, {"spatial_dims": 2}])
def test_settings_that_conflict_with_3d_are_refused_by_name(phantom_dataset, tmp_path, settings):
    with pytest.raises(api.InputError, match=next(iter(settings))):
        api.train(phantom_dataset, out=tmp_path / "run", settings=SETTINGS_3D | settings)
