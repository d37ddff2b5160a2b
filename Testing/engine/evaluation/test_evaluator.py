"""Scores of label files: pairing, grids, class names and units."""

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import assume, given
from hypothesis import strategies as st
from medpy.metric import binary as medpy
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.metrics import compute_dice_from_counts, compute_hd95_and_asd, count_overlap_voxels

from support import (
    AXIS_ORDERS,
    REAL_DATA_DIRECTORY,
    create_box_labels,
    create_image,
    create_noise,
    permute_and_flip_axes,
    requires_real_data,
    save_image,
    save_segmentation,
)

SPACING_ZYX = (3.0, 1.1, 0.8)
SHIFTED_LABELS = np.roll(create_box_labels(), (1, 2), axis=(1, 2))


def compute_expected_metrics(predicted, reference, spacing):
    scores = medpy.dc(predicted, reference), medpy.hd95(predicted, reference, spacing)
    return pytest.approx((*scores, medpy.assd(predicted, reference, spacing)))


def get_metrics(score):
    return score.dice, score.hd95, score.asd


@given(
    seed=st.integers(0, 2**32),
    shape=st.lists(st.integers(1, 24), min_size=2, max_size=3),
    spacing=st.tuples(*[st.floats(0.2, 10)] * 3),
    sigma=st.floats(0, 3),
)
def test_metrics_equal_medpy_on_anisotropic_grids(seed, shape, spacing, sigma):
    rng = np.random.default_rng(seed)
    spacing = spacing[: len(shape)]
    predicted, reference = (ndimage.gaussian_filter(rng.normal(size=shape), sigma) > 0.02 for _ in range(2))
    assume(predicted.any() and reference.any())
    (dice,) = compute_dice_from_counts(count_overlap_voxels(predicted.astype(np.uint8), reference.astype(np.uint8), 1))
    assert (dice, *compute_hd95_and_asd(predicted, reference, spacing)) == compute_expected_metrics(
        predicted, reference, spacing
    )


@requires_real_data
def test_evaluate_equals_medpy_on_real_labels():
    paths = sorted((REAL_DATA_DIRECTORY / "acdc" / "labels").glob("patient002_*"))
    images = [sitk.ReadImage(str(path)) for path in paths]
    predicted, reference = map(sitk.GetArrayFromImage, images)
    for value, physical_score, voxel_score in zip(
        (1, 2, 3), api.evaluate(*paths).scores, api.evaluate(*paths, voxels=True).scores, strict=True
    ):
        masks = predicted == value, reference == value
        assert get_metrics(physical_score) == compute_expected_metrics(*masks, images[0].GetSpacing()[::-1])
        assert (voxel_score.hd95, voxel_score.asd) == pytest.approx((medpy.hd95(*masks), medpy.asd(*masks)))


def test_missed_structure_counts_in_mean_dice_but_not_in_mean_distances(tmp_path):
    for name, predicted, reference in [
        ("a", create_box_labels(), create_box_labels()),
        ("b", create_box_labels(1, 0), create_box_labels()),
        ("c", create_box_labels(1, 0), create_box_labels(1, 0)),
    ]:
        save_image(predicted, tmp_path / "out" / f"{name}.nrrd")
        save_image(reference, tmp_path / "truth" / f"{name}_gt.nii.gz")
    save_image(create_box_labels(), tmp_path / "truth" / "unpredicted_gt.nii.gz")
    evaluation = api.evaluate(tmp_path / "out", tmp_path / "truth")
    diagonal = np.hypot(5 * 3, np.hypot(11 * 1.1, 14 * 0.8))
    (missed_score,) = (score for score in evaluation.scores if score.empty_side)
    assert (missed_score.case, missed_score.empty_side, get_metrics(missed_score)) == (
        "b",
        "prediction",
        pytest.approx((0, diagonal, diagonal)),
    )
    assert len(evaluation.scores) == 5
    assert get_metrics(evaluation.class_means["Label 2"]) == (0.5, 0, 0)
    assert evaluation.mean.dice == 0.75
    assert "unpredicted" in str(evaluation)


def test_evaluate_compares_in_physical_space_and_by_class_name(tmp_path):
    """The reference is cropped to its extent, stored in another axis order, and has swapped label values."""
    predicted = save_segmentation(tmp_path / "p.seg.nrrd", SHIFTED_LABELS, [("liver", 1), ("spleen", 2)])
    cropped_image = permute_and_flip_axes(create_image(create_box_labels(2, 1))[1:12, 2:10, 1:], *AXIS_ORDERS[37])
    reference = save_segmentation(tmp_path / "r.seg.nrrd", cropped_image, [("Spleen", 1), ("Liver", 2)])
    means = api.evaluate(predicted, reference).class_means
    for value, name in enumerate(("Liver", "Spleen"), 1):
        assert get_metrics(means[name]) == compute_expected_metrics(
            value == SHIFTED_LABELS, create_box_labels() == value, SPACING_ZYX
        )


def test_evaluate_rejects_inconsistent_values_of_named_segments(tmp_path):
    for name in "ab":
        save_image(create_box_labels(), tmp_path / "out" / f"{name}.nrrd")
        save_segmentation(tmp_path / "truth" / f"{name}.seg.nrrd", create_box_labels(), [("liver", 1), ("spleen", 2)])
    assert list(api.evaluate(tmp_path / "out", tmp_path / "truth").class_means) == ["liver", "spleen"]
    save_segmentation(tmp_path / "truth" / "b.seg.nrrd", create_box_labels(2, 1), [("spleen", 1), ("liver", 2)])
    with pytest.raises(api.InputError, match="no unique label value"):
        api.evaluate(tmp_path / "out", tmp_path / "truth")


def test_evaluate_skips_scans_among_references_and_notes_self_comparison(tmp_path):
    for name in ("out/a", "out/b", "data/a_gt"):
        save_image(create_box_labels(), tmp_path / f"{name}.nrrd")
    for name in "ab":
        save_image(create_noise(0), tmp_path / "data" / f"{name}.nrrd")
    evaluation = api.evaluate(tmp_path / "out", tmp_path / "data")
    assert {score.case for score in evaluation.scores} == {"a"}
    assert "b.nrrd" in evaluation.notes[0]
    assert "Compared with themselves" in str(api.evaluate(tmp_path / "out", tmp_path / "out"))


def test_evaluate_uses_voxel_units_for_files_without_spacing(tmp_path):
    for name, labels in (("p", SHIFTED_LABELS), ("r", create_box_labels())):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["label"] = labels
    evaluation = api.evaluate(tmp_path / "p.h5", tmp_path / "r.h5")
    default_header_path = save_image(sitk.GetImageFromArray(SHIFTED_LABELS), tmp_path / "p.nrrd")
    assert evaluation.unit == api.evaluate(default_header_path, tmp_path / "r.h5").unit == "voxels"
    assert get_metrics(evaluation.scores[0]) == compute_expected_metrics(
        SHIFTED_LABELS == 1, create_box_labels() == 1, None
    )


def test_evaluate_rejects_mismatched_grid_and_unpaired_prediction(tmp_path):
    save_image(create_image(create_box_labels(), origin=(0, 0, 0)), tmp_path / "out" / "a.nrrd")
    save_image(create_box_labels(), tmp_path / "truth" / "a.nrrd")
    save_image(create_box_labels(), tmp_path / "unpaired" / "b.nrrd")
    with pytest.raises(api.InputError, match=r"is not aligned.*Save both with the scan's geometry") as failure:
        api.evaluate(tmp_path / "out", tmp_path / "truth")
    assert failure.value.code == "label-header"
    assert failure.value.parameters["mismatch"].parameters["path"] == tmp_path / "out" / "a.nrrd"
    assert "--label-header" not in str(failure.value)
    with pytest.raises(api.InputError, match="is named like"):
        api.evaluate(tmp_path / "out", tmp_path / "unpaired")
