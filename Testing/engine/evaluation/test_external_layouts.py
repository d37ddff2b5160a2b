"""The dataset layouts of nnU-Net, MONAI Label and per-structure masks in `train`, `evaluate` and `measure`."""

import numpy as np
import pytest

from dcclnet_core import api
from dcclnet_core.errors import InputError
from dcclnet_core.inference.model_file import load_model

from harness.layouts import create_partial_label, save_datastore, save_masks, save_nnunet_dataset
from support import create_box_labels, create_noise, save_image

VOXEL_ML = 0.8 * 1.1 * 3.0 / 1000


def get_dice(evaluation):
    return {(score.case, score.structure): score.dice for score in evaluation.scores}


@pytest.mark.parametrize("references", [".", "labelsTr"])
def test_evaluate_excludes_voxels_with_ignore_label(tmp_path, references):
    root = save_nnunet_dataset(tmp_path / "data")
    save_image(np.where(create_partial_label() == 3, np.uint8(1), create_box_labels()), tmp_path / "out" / "a.nii.gz")
    evaluation = api.evaluate(tmp_path / "out", root / references)
    assert get_dice(evaluation) == {("a", "liver"): 1, ("a", "spleen"): 1}
    assert evaluation.mean.hd95 == 0


def test_measure_gives_no_volume_for_label_with_ignored_voxels(tmp_path):
    root = save_nnunet_dataset(tmp_path)
    save_image(create_box_labels(), root / "labelsTr" / "b.nii.gz")
    partial_case, complete_case = api.measure(root / "labelsTr").cases
    assert partial_case.volumes_ml == {"liver": None, "spleen": None}
    assert complete_case.volumes_ml == pytest.approx({"liver": 48 * VOXEL_ML, "spleen": 27 * VOXEL_ML})


def test_datastore_is_scored_on_final_labels(tmp_path):
    root = save_datastore(tmp_path)
    assert [case.case_name for case in api.measure(root).cases] == ["a", "b"]
    assert api.measure(root).cases[1].volumes_ml["liver"] == pytest.approx(48 * VOXEL_ML)
    with pytest.raises(InputError, match="no unique label value"):
        api.evaluate(root / "labels" / "original", root)
    (root / "labels" / "original" / "b.nii.gz").unlink()
    dice = get_dice(api.evaluate(root / "labels" / "original", root))
    assert dice["a", "liver"] == 0
    assert dice["a", "spleen"] == pytest.approx(2 * 27 / (75 + 27))


@pytest.mark.parametrize("names", [("liver", "spleen"), ("graft", "stent")])
def test_mask_directories_are_measured_and_scored(tmp_path, names):
    for seed, voxels in enumerate((create_box_labels(), create_box_labels(0, 2))):
        save_image(create_noise(seed), tmp_path / "data" / f"s{seed}" / "ct.nii.gz")
        save_masks(tmp_path / "data" / f"s{seed}" / "segmentations", voxels, names)
        save_masks(tmp_path / "masks" / f"s{seed}", create_box_labels(), names)
        save_image(create_box_labels(), tmp_path / "maps" / f"s{seed}.nii.gz")
    first_name, second_name = names
    volumes = api.measure(tmp_path / "data").cases
    assert [case.case_name for case in volumes] == ["s0", "s1"]
    assert volumes[1].volumes_ml == pytest.approx({first_name: 0, second_name: 27 * VOXEL_ML})
    expected = {("s0", first_name): 1, ("s0", second_name): 1, ("s1", first_name): 0, ("s1", second_name): 1}
    for predictions in ("masks", "maps"):
        assert get_dice(api.evaluate(tmp_path / predictions, tmp_path / "data")) == expected
    single_case_evaluation = api.evaluate(tmp_path / "maps" / "s0.nii.gz", tmp_path / "data" / "s0" / "segmentations")
    assert get_dice(single_case_evaluation) == {("s0", first_name): 1, ("s0", second_name): 1}


def test_train_reads_classes_from_masks_and_excludes_ignore_label(tmp_path, train_tiny_model):
    root = save_nnunet_dataset(tmp_path / "data", channel_names={"0": "MR"})
    for seed, split in enumerate(("train", "test"), 5):
        save_image(create_noise(seed), root / split / f"s{seed}" / "mri.nii.gz")
        save_masks(root / split / f"s{seed}" / "segmentations", create_box_labels(), ("liver", "spleen"))
    result = train_tiny_model(data=root)
    assert [(label_class.value, label_class.name) for label_class in load_model(result.model).classes] == [
        (1, "liver"),
        (2, "spleen"),
    ]
    assert (tmp_path / "run" / "test-scores.json").exists()
