"""Post-processing never removes a confident component, and reports what it does remove."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.inference.model_file import load_model, save_model
from dcclnet_core.inference.postprocessing import (
    CONFIDENCE_PER_LOGIT,
    PostprocessingConfig,
    remove_low_confidence_components,
)
from dcclnet_core.inference.slice_inferer import SliceInferer
from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.inference.uncertainty import Uncertainty

from support import load_voxel_array, save_image


@given(
    seed=st.integers(0, 999),
    fill_fraction=st.sampled_from([0, 0.05, 0.3, 1]),
    limits=st.lists(st.none() | st.integers(1, 40), max_size=6),
)
def test_only_small_low_confidence_components_are_removed_and_counted(seed, fill_fraction, limits):
    rng, shape = np.random.default_rng(seed), (5, 12, 14)
    original = (rng.choice([1, 2, 4], shape) * (rng.random(shape) < fill_fraction)).astype(np.uint8)
    confidence = rng.integers(0, 9 * CONFIDENCE_PER_LOGIT, shape).astype(np.uint8)
    labels = original.copy()
    removed = remove_low_confidence_components(labels, confidence, limits)
    is_removed = labels != original
    assert not labels[is_removed].any() and removed.voxel_count == is_removed.sum()
    assert bool(removed.component_count) == is_removed.any() and removed.component_count <= removed.voxel_count
    assert (confidence[is_removed] < 5 * CONFIDENCE_PER_LOGIT).all()
    components, count = ndimage.label(original == 1)
    sizes = np.bincount(components.ravel(), minlength=count + 1)[components[is_removed & (original == 1)]]
    assert (sizes < max(filter(None, limits), default=0)).all()


@pytest.mark.parametrize(
    ("largest_margin", "second_margin", "is_kept"), [(12, 12, True), (12, 5, True), (12, 2, False), (3, 2, True)]
)
def test_confidence_threshold_depends_on_the_largest_component(largest_margin, second_margin, is_kept):
    labels = np.zeros((4, 20, 20), np.uint8)
    labels[:, 2:10, 2:10] = labels[1, 15, 15:17] = 1
    confidence = labels * np.uint8(largest_margin * CONFIDENCE_PER_LOGIT)
    confidence[1, 15, 15:17] = second_margin * CONFIDENCE_PER_LOGIT
    removed = PostprocessingConfig((1000, 1000)).apply(labels, confidence, voxel_volume_mm3=2)
    assert labels[:, 2:10, 2:10].all() and labels[1, 15, 15:17].all() == is_kept
    assert (removed.component_count, removed.voxel_count) == ((0, 0) if is_kept else (1, 2))


def test_confident_second_vessel_is_retained(trained_run, tmp_path):
    model = load_model(trained_run.model)
    save_model(
        tmp_path / "model.safetensors",
        replace(model, inference_config=InferenceConfig(min_component_volumes=(1e9,) * 4)),
    )
    voxels, labels, grid = create_phantom(40)
    second_vessel = np.roll(labels == 3, -22, axis=1) & (labels == 0)
    second_vessel[:3] = second_vessel[7:] = False
    voxels[second_vessel] = np.roll(voxels, -22, axis=1)[second_vessel]
    scan = save_image(grid.create_image(voxels), tmp_path / "scan.nrrd")
    result = api.segment(tmp_path / "model.safetensors", scan, out=tmp_path / "out", device="cpu")[scan]
    assert (load_voxel_array(result)[second_vessel] == 3).mean() > 0.6


def test_removal_is_reported_and_raises_review_priority(train_tiny_model, phantom_dataset, tmp_path, monkeypatch):
    run = train_tiny_model(steps=1, settings={"clean_up": True})
    original_predict = SliceInferer.predict_labels
    has_false_positives = False

    def predict_boxes(*arguments, **options):
        labels, confidence = prediction = original_predict(*arguments, **options)
        labels[:] = confidence[:] = 0
        labels[:, 20:40, 20:40], confidence[:, 20:40, 20:40] = 1, 200
        if has_false_positives:
            labels[2, 2:4, 2:7] = labels[5, 45, 50] = 1
            confidence[2, 2:4, 2:7] = confidence[5, 45, 50] = 10
        return prediction

    monkeypatch.setattr(SliceInferer, "predict_labels", predict_boxes)
    monkeypatch.setattr("dcclnet_core.inference.segmenter.Segmenter.find_distribution_warnings", lambda *_: ())
    monkeypatch.setattr("dcclnet_core.active_learning.draft_generation.estimate_uncertainty", create_fixed_uncertainty)
    before = api.review(run.model.parent, device="cpu").entries[0]
    (run.model.parent / "queue.json").unlink()
    has_false_positives = True
    queue = api.review(run.model.parent, device="cpu")
    expected_note = "Post-processing removed 2 small components of low confidence (0.124 ml)."
    assert not before.note and queue.entries[0].note == expected_note
    assert queue.entries[0].expected_error > before.expected_error
    assert (
        np.count_nonzero(sitk.GetArrayFromImage(sitk.ReadImage(queue.folder / queue.entries[0].uncertainty_filename)))
        == 11
    )

    events = []
    api.segment(
        run.model, phantom_dataset.parent / "scans" / "phantom05.nrrd", out=tmp_path / "out", on_event=events.append
    )
    assert events[-1].message.endswith(expected_note) and events[-1].details["removed_components"] == 2
    assert events[-1].details["removed_ml"] == pytest.approx(11 * 1.5 * 1.5 * 5 / 1000)


def create_fixed_uncertainty(labels, *_):
    return Uncertainty(0.1, np.zeros_like(labels))
