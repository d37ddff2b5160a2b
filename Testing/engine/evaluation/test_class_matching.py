"""`evaluate` and `measure` resolve each label value by the metadata of its file."""

import shutil

import numpy as np
import pytest

from dcclnet_core import api, evaluate, measure
from dcclnet_core.errors import InputError
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import encode

from harness.layouts import create_partial_label, save_datastore, save_masks, save_nnunet_dataset, write_json
from support import create_box_labels, create_noise, save_image, save_segmentation

PERFECT_DICE = {"liver": 1, "spleen": 1}


def save_result(path, voxels, names):
    classes = [encode(LabelClass(value, name)) for value, name in enumerate(names, 1)]
    OutputManifest().record_output(save_image(voxels, path), content_path=path, scan_path=path, classes=classes)
    return path


def compute_class_dice(predictions, references, **options):
    return {name: mean.dice for name, mean in api.evaluate(predictions, references, **options).class_means.items()}


@pytest.mark.parametrize(
    ("names", "voxels", "expected"),
    [
        (("spleen", "liver"), create_box_labels(2, 1), PERFECT_DICE),
        (("spleen", "liver"), create_box_labels(1, 2), {"liver": 0, "spleen": 0}),
        (("hepar", "spleen"), create_box_labels(), {"hepar": 1, "spleen": 1}),
        (("spleen",), create_box_labels(0, 1), {"liver": 0, "spleen": 1}),
        ((None, "spleen"), create_box_labels(), PERFECT_DICE),
        ((None, None), create_box_labels(), PERFECT_DICE),
    ],
)
def test_evaluate_matches_model_classes_to_dataset_json_by_name(tmp_path, names, voxels, expected):
    root = save_nnunet_dataset(tmp_path / "data")
    assert compute_class_dice(save_result(tmp_path / "out" / "a_0000.nii.gz", voxels, names).parent, root) == expected


def test_evaluate_matches_results_of_two_models_by_name(tmp_path):
    first_result = save_result(tmp_path / "first" / "a.nii.gz", create_box_labels(), ("liver", "spleen"))
    second_result = save_result(tmp_path / "second" / "a.nii.gz", create_box_labels(2, 1), ("spleen", "liver"))
    assert compute_class_dice(first_result, second_result) == PERFECT_DICE


def test_measure_prefers_model_classes_to_enclosing_dataset_json(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    result = save_result(root / "labelsTs_predicted" / "a.nii.gz", create_box_labels(3, 1), ("spleen", "cyst", "liver"))
    voxel_ml = 0.8 * 1.1 * 3.0 / 1000
    expected = {"spleen": 27 * voxel_ml, "cyst": 0, "liver": 48 * voxel_ml}
    assert api.measure(result).cases[0].volumes_ml == pytest.approx(expected)


def test_evaluate_names_nnunet_results_from_adjacent_dataset_json(tmp_path):
    regions = {"background": 0, "organ": [1, 2], "tumor": 2}
    root = save_nnunet_dataset(tmp_path / "data", labels=regions, regions_class_order=[2, 1])
    for name in "ab":
        save_image(create_box_labels(1, 2), root / "labelsTr" / f"{name}.nii.gz")
    prediction_directory = save_image(create_box_labels(2, 1), tmp_path / "out" / "a.nii.gz").parent
    shutil.copy(root / "dataset.json", prediction_directory)
    write_json(prediction_directory / "plans.json", {})
    segmentation = save_segmentation(
        tmp_path / "a.seg.nrrd", create_box_labels(), [("organ without tumor", 1), ("tumor", 2)]
    )
    expected = {"organ without tumor": 1, "tumor": 1}
    assert (
        compute_class_dice(prediction_directory, root)
        == compute_class_dice(prediction_directory / "a.nii.gz", segmentation)
        == expected
    )
    assert compute_class_dice(root / "labelsTr", root / "labelsTr") == expected


def test_evaluate_applies_names_and_ignore_label_to_predictions(tmp_path):
    masks = save_masks(tmp_path / "masks", create_box_labels(), ("liver", "spleen"))
    assert (
        compute_class_dice(save_datastore(tmp_path / "store") / "labels" / "final" / "b.nii.gz", masks) == PERFECT_DICE
    )
    assert compute_class_dice(save_nnunet_dataset(tmp_path / "data") / "labelsTr" / "a.nii.gz", masks) == PERFECT_DICE


def test_evaluate_requires_segments_if_values_contradict_mask_order(tmp_path):
    masks = save_masks(tmp_path / "masks", create_box_labels(), ("liver", "spleen"))
    prediction = save_image(create_box_labels(5, 1), tmp_path / "a.nii.gz")
    with pytest.raises(InputError, match="--segments 1=spleen"):
        api.evaluate(prediction, masks)
    assert compute_class_dice(prediction, masks, segments={"1": "spleen", "5": "liver"}) == PERFECT_DICE


def test_evaluate_and_measure_commands_accept_label_options(tmp_path, capsys):
    prediction = save_image(
        np.where(create_partial_label() == 3, np.uint8(1), create_box_labels()), tmp_path / "a.nii.gz"
    )
    reference = save_image(create_partial_label(), tmp_path / "a_gt.nii.gz")
    assert compute_class_dice(prediction, reference, ignore_label=3, segments={"2": "spleen"}) == {
        "Label 1": 1,
        "spleen": 1,
    }
    assert evaluate.main([str(prediction), str(reference), "--ignore-label", "3", "--segments", "1=x", "2=x"]) == 0
    assert "1 found, 0 missed, 0 false detections" in capsys.readouterr().out
    assert measure.main([str(reference), "--ignore-label", "3"]) == 0
    assert "Sparsely annotated" in capsys.readouterr().out


@pytest.mark.parametrize("names", [("heart_001", "heart_002"), ("liver_anna", "liver_ben"), ("lung_a", "lung_b")])
def test_cases_named_after_organ_are_not_read_as_masks(tmp_path, names):
    for directory in ("out", "labels"):
        save_masks(tmp_path / directory, create_box_labels(), names)
    assert [score.case for score in api.evaluate(tmp_path / "out", tmp_path / "labels").scores] == list(names)
    assert [case.case_name for case in api.measure(tmp_path / "labels").cases] == list(names)


def test_label_map_with_missing_class_is_not_read_as_mask(tmp_path):
    for directory in ("out", "truth"):
        save_image(create_box_labels(), tmp_path / directory / "p1" / "tumor.nii.gz")
        save_image(create_box_labels(0, 2), tmp_path / directory / "p2" / "tumor.nii.gz")
    assert compute_class_dice(tmp_path / "out", tmp_path / "truth") == {"Label 1": 1, "Label 2": 1}
    assert api.measure(tmp_path / "truth").table[0] == ["Case", "Label 1 (ml)", "Label 2 (ml)", "Note"]
    for seed, voxels in enumerate((create_box_labels(), create_box_labels(0, 2))):
        save_image(create_noise(seed), tmp_path / "data" / f"s{seed}" / "ct.nii.gz")
        save_image(voxels, tmp_path / "data" / f"s{seed}" / "labels" / "organs.nii.gz")
    assert api.measure(tmp_path / "data").table[0] == ["Case", "Label 1 (ml)", "Label 2 (ml)", "Note"]
