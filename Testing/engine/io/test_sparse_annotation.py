"""Detection of unannotated slices, and their exclusion from training and evaluation."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core import api
from dcclnet_core.data.cache import SliceCache
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.geometry.bounding_box import find_bounding_box
from dcclnet_core.io.sparse_annotation import detect_sparse_annotation
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.schemas.label_classes import IGNORE_INDEX

from support import create_noise, get_finding_codes, save_image

SHAPE = (30, 32, 34)


def create_sphere(center, radius):
    return (radius**2 > np.square(np.indices(SHAPE).T - center).sum(axis=-1).T).astype(np.uint8)


def select_slices(labels, slice_indices, axis=0):
    sparse_labels = np.zeros_like(labels)
    np.moveaxis(sparse_labels, axis, 0)[slice_indices] = np.moveaxis(labels, axis, 0)[slice_indices]
    return sparse_labels


def detect_gaps(labels):
    return detect_sparse_annotation(labels, find_bounding_box(labels), (1, 1, 1))


@given(st.integers(0, 2), st.integers(2, 4), st.integers(0, 3))
def test_regular_gaps_are_unannotated_and_distant_slices_are_background(axis, interval, start):
    dense_labels = create_sphere((14, 15, 17), 7.5)
    sparse_labels = select_slices(dense_labels, slice(start, None, interval), axis)
    annotation = detect_gaps(sparse_labels)
    assert annotation.is_certain and annotation.axis == axis
    assert np.array_equal(np.where(annotation.unannotated_mask, 0, dense_labels), sparse_labels)
    assert not annotation.unannotated[:3].any() and not annotation.unannotated[-2:].any()


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(create_sphere((14, 15, 17), 8), id="dense"),
        pytest.param(create_sphere((7, 15, 17), 5) + create_sphere((22, 15, 17), 5), id="two-lesions"),
        pytest.param(sum(create_sphere((3 * step, 5 * step, 9), 1) for step in (1, 2, 3)), id="isolated-voxels"),
        pytest.param(create_sphere((14, 15, 17), 6) + create_sphere((23, 15, 17), 1), id="outlier-voxel"),
    ],
)
def test_separate_components_are_not_sparse_annotation(labels):
    assert detect_gaps(labels) is None


def test_sparse_structure_is_detected_beside_dense_structure():
    second_structure = create_sphere((14, 15, 25), 6)
    annotation = detect_gaps(create_sphere((14, 15, 8), 7) + 2 * select_slices(second_structure, slice(0, None, 3)))
    assert annotation.is_certain and np.array_equal(
        np.where(annotation.unannotated_mask, 0, second_structure), select_slices(second_structure, slice(0, None, 3))
    )


def test_gaps_are_detected_despite_dense_tumor_or_orthogonal_slice():
    organ = create_sphere((14, 15, 17), 11)
    sparse_labels = select_slices(organ, slice(0, None, 3))
    for labels in (
        np.where(create_sphere((14, 15, 17), 5), 2, sparse_labels),
        sparse_labels | select_slices(organ, [17], 2),
    ):
        annotation = detect_gaps(labels.astype(np.uint8))
        assert annotation.axis == 0 and not (organ & (labels == 0) & ~annotation.unannotated_mask).any()


@pytest.mark.parametrize("indices_by_axis", [([14], [15], [17]), ([12], [], [13, 20])])
def test_orthogonal_planes_require_option_and_restrict_evaluation(tmp_path, indices_by_axis):
    dense_labels = create_sphere((14, 15, 17), 11)
    sparse_labels = np.any(
        [select_slices(dense_labels, slice_indices, axis) for axis, slice_indices in enumerate(indices_by_axis)], axis=0
    ).astype(np.uint8)
    save_image(create_noise(0, SHAPE), tmp_path / "data" / "a.nrrd")
    label_path = save_image(sparse_labels, tmp_path / "data" / "a_gt.nrrd")
    assert get_finding_codes(api.check(tmp_path / "data")) == ["empty-slices"]
    assert api.check(tmp_path / "data", empty_slices="not-drawn").can_train
    prediction = save_image(dense_labels, tmp_path / "prediction.nrrd")
    assert api.evaluate(prediction, label_path, empty_slices="not-drawn").mean.dice == 1
    assert api.evaluate(prediction, label_path).mean.dice < 0.5


def test_empty_slices_complete_overrides_regular_gaps(tmp_path):
    save_image(create_noise(0, SHAPE), tmp_path / "a.nrrd")
    save_image(select_slices(create_sphere((14, 15, 17), 11), slice(0, None, 3)), tmp_path / "a_gt.nrrd")
    for empty_slices, expected_count in ((None, 16), ("background", 16), ("complete", 0)):
        assert api.check(tmp_path, empty_slices=empty_slices).cases[0].unannotated_slice_count == expected_count


@pytest.mark.parametrize("slice_indices", [[6, 16], [8, 9, 13, 19], [11, 16], [14]])
def test_ambiguous_gaps_require_option_that_determines_cached_labels(tmp_path, slice_indices):
    labels = select_slices(create_sphere((14, 15, 17), 11), slice_indices)
    save_image(create_noise(0, SHAPE), tmp_path / "data" / "a.nrrd")
    save_image(labels, tmp_path / "data" / "a_gt.nrrd")
    (finding,) = api.check(tmp_path / "data").errors
    assert finding.choices == ("empty_slices=background", "empty_slices=not-drawn")
    for empty_slices, expected_gap_value in (("background", 0), ("not-drawn", IGNORE_INDEX)):
        report = api.check(tmp_path / "data", empty_slices=empty_slices)
        with closing(
            SliceCache(tmp_path / empty_slices, PreprocessingConfig(32, "minmax"), report.classes, None)
        ) as cache:
            case = cache.add_case(report.cases[0].case, report.cases[0].case_hash)
            assert (cache.read(case, "label", 15) == expected_gap_value).all()
            assert (15 in case.annotated_slice_indices) == (expected_gap_value != IGNORE_INDEX)
            assert np.array_equal(cache.read(case, "reference", slice_indices), labels[slice_indices])


def test_evaluate_excludes_unannotated_slices(tmp_path):
    dense_labels = create_sphere((14, 15, 17), 8)
    reference = save_image(select_slices(dense_labels, slice(0, None, 3)), tmp_path / "reference.nrrd")
    evaluation = api.evaluate(save_image(dense_labels, tmp_path / "correct.nrrd"), reference)
    assert (evaluation.mean.dice, evaluation.mean.hd95) == (1, 0) and "are not scored" in str(evaluation)
    assert (
        api.evaluate(
            save_image(dense_labels + create_sphere((1, 15, 17), 4), tmp_path / "false_positive.nrrd"), reference
        ).mean.dice
        < 0.95
    )


def test_model_trained_on_every_third_slice_segments_all_slices(tmp_path):
    for seed in range(4):
        voxels, labels, grid = create_phantom(seed)
        single_class_labels = np.where(labels == 1, labels, 0)
        save_image(grid.create_image(voxels), tmp_path / ("data" if seed else "new") / f"p{seed}.nrrd")
        if seed:
            save_image(
                grid.create_image(select_slices(single_class_labels, slice(1, None, 3))),
                tmp_path / "data" / f"p{seed}_gt.nrrd",
            )
        else:
            save_image(grid.create_image(single_class_labels), tmp_path / "reference" / "p0.nrrd")
    assert get_finding_codes(api.check(tmp_path / "data"), "note").count("partly-drawn") == 3
    run = api.train(
        tmp_path / "data", out=tmp_path / "run", steps=70, settings={"encoder_weights": "random", "labeled_batch": 4}
    )
    api.segment(run.model, tmp_path / "new", out=tmp_path / "out")
    assert not run.undertrained and api.evaluate(tmp_path / "out", tmp_path / "reference").mean.dice > 0.8
