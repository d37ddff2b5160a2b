"""Tests of CT detection, which uses the evidence of all scans in a dataset, and of CT normalization."""

import numpy as np
import pytest
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.image_reader import Volume, read_scan
from dcclnet_core.planning.planner import derive_settings
from dcclnet_core.preprocessing.modality_detection import find_modality_evidence, is_ct_dataset
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, PreprocessingConfig
from dcclnet_core.runtime.device import Runtime

from support import REAL_DATA_DIRECTORY, create_image, get_finding_codes, requires_real_data, save_dicom, save_image

CROP = np.s_[:, 16:48, 16:48]


def create_ct(seed):
    scan = np.full((6, 64, 64), -1000.0)  # Air
    scan[:, 6:58, 6:58] = -90  # Fat
    scan[:, 12:52, 12:52] = 50  # Muscle
    scan[:, 42:45, 18:21] = 700  # Bone
    label = np.zeros(scan.shape, np.uint8)
    label[1:5, 25:35, 27:38] = 1
    scan[label == 1] = 90  # Lesion
    return (scan + np.random.default_rng(seed).normal(0, 12, scan.shape)).astype(np.int16), label


def write_cases(directory, pairs):
    for index, (scan, label) in enumerate(pairs):
        save_image(scan, directory / f"{index}.nrrd")
        save_image(label, directory / f"{index}_gt.nrrd")


def derive_preprocessing(directory, **dataset_options):
    report = api.check(directory, **dataset_options)
    return derive_settings(load_recipe("auto"), report, Runtime(torch.device("cpu"))).preprocessing


@pytest.mark.parametrize("crop_count", [1, 3])
def test_ct_normalization_is_independent_of_air_bone_and_padding_in_crop(tmp_path, crop_count):
    pairs = [create_ct(seed) for seed in range(3)]
    write_cases(tmp_path, [(scan[CROP], label[CROP]) for scan, label in pairs[:crop_count]] + pairs[crop_count:])
    assert get_finding_codes(api.check(tmp_path), "warning") == []
    preprocessing = derive_preprocessing(tmp_path)
    assert preprocessing.ct_window[0] == pytest.approx(90, abs=3)

    scan = create_ct(9)[0]
    grid = read_scan(tmp_path / "0.nrrd").grid
    with_gas, with_bone, padded = (scan[CROP].copy() for _ in range(3))
    with_gas[:, :6] = -1000
    with_bone[:, :6] = 1200
    padded[:, :6] = -3024
    lesions = [
        PreprocessedScan(Volume(voxels, grid), preprocessing).get_slices([2])[0, 0, 40:]
        for voxels in (scan[CROP], with_gas, with_bone, padded)
    ]
    assert lesions[0].size and all(np.array_equal(lesion, lesions[0]) for lesion in lesions)


def test_conflicting_labeled_scans_require_modality_option(tmp_path):
    pairs = [create_ct(seed) for seed in range(3)]
    write_cases(tmp_path, [*pairs[:2], (pairs[2][0].clip(-1000) + 1000, pairs[2][1])])
    (error,) = api.check(tmp_path).errors
    assert (error.code, error.case, error.choices) == ("modality", "2", ("modality=ct", "modality=other"))
    assert api.check(tmp_path, modality="ct").can_train and derive_preprocessing(tmp_path, modality="ct").ct_window
    assert derive_preprocessing(tmp_path, modality="other").ct_window is None


def test_ct_as_second_modality_gets_a_ct_window(tmp_path):
    for seed in range(2):
        scan, label = create_ct(seed)
        save_image(np.abs(scan.clip(-200) * 9), tmp_path / f"case{seed}_0000.nrrd")
        save_image(scan, tmp_path / f"case{seed}_0001.nrrd")
        save_image(label, tmp_path / f"case{seed}_gt.nrrd")
    preprocessing = derive_preprocessing(tmp_path)
    assert preprocessing.ct_window is None and preprocessing.extra_ct_windows[0][0] == pytest.approx(90, abs=3)


def test_dicom_modality_overrides_intensity_evidence(tmp_path):
    scan, label = create_ct(0)
    save_dicom(create_image(scan), tmp_path / "a")  # This writes the Modality code MR.
    save_image(label, tmp_path / "a_gt.nrrd")
    assert derive_preprocessing(tmp_path).ct_window is None
    assert find_modality_evidence(scan + 2000, "CT").is_ct


def create_mr(seed, noise_level):
    """Return a uniform box with zero-mean Gaussian noise, on a background without signal."""
    scan = np.zeros((6, 64, 64))
    scan[:, 20:44, 20:44] = 12 * noise_level
    return (scan + np.random.default_rng(seed).normal(0, noise_level, scan.shape)).astype(np.int16)


def classify_dataset(labeled_scans, unlabeled_scans=()):
    return is_ct_dataset(
        [find_modality_evidence(scan) for scan in labeled_scans],
        [find_modality_evidence(scan) for scan in unlabeled_scans],
    )


@pytest.mark.parametrize("noise_level", [5, 25, 300])
def test_zero_mean_noise_is_not_air_and_conflicts_with_ct(noise_level):
    scans = [create_mr(seed, noise_level) for seed in range(3)]
    ct = create_ct(0)[0]
    assert classify_dataset(scans) is False and classify_dataset(scans, [ct]) is False
    assert classify_dataset([scans[0], ct]) is None


def test_single_ct_does_not_override_undecided_scans():
    scans = [np.random.default_rng(seed).uniform(100, 500, (4, 32, 32)) for seed in range(3)]
    ct = create_ct(0)[0]
    assert classify_dataset(scans, [ct]) is False and classify_dataset([*scans, ct]) is None
    assert classify_dataset(scans, [ct] * 4) is True


@pytest.mark.parametrize("variant", ["noisy", "clipped", "thin zero padding", "large bone"])
def test_ct_without_fat_is_detected(variant):
    rng = np.random.default_rng(0)
    scan = rng.normal(55, 8, (6, 64, 64)).round()
    row_count, values = {
        "noisy": (40, rng.normal(-1000, 60, (6, 40, 64))),
        "clipped": (40, -200),
        "thin zero padding": (3, 0),
        "large bone": (13, 900),
    }[variant]
    scan[:, :row_count] = values
    assert classify_dataset([scan]) is True


def test_normalized_scan_is_not_ct_despite_stated_modality():
    assert find_modality_evidence((create_ct(0)[0] + 1100) / 2000, "ct").is_ct is False


def test_zero_padding_becomes_air_and_interior_zeros_are_preserved():
    water = np.random.default_rng(0).normal(0, 12, (1, 40, 48)).astype(np.int16)
    water[0, :, [0, -1]] = water[0, [0, -1]] = 30
    water[0, 10:25, 10:25] = 0
    preprocessing = PreprocessingConfig(None, "robust", ct_window=(10, 20))
    grid = Grid((55, 41, 1))
    with_zero, with_air = (
        PreprocessedScan(Volume(np.pad(water, ((0, 0), (1, 0), (5, 2)), constant_values=value), grid), preprocessing)
        for value in (0, -1024)
    )
    assert np.array_equal(with_zero.get_slices([0]), with_air.get_slices([0]))


def test_warm_start_on_undecided_crops_inherits_ct_window(tmp_path):
    write_cases(tmp_path, [(scan[CROP] + 200, label[CROP]) for scan, label in map(create_ct, range(2))])
    assert derive_preprocessing(tmp_path).ct_window is None
    parent_preprocessing = PreprocessingConfig(None, "robust", ct_window=(280, 20))
    runtime = Runtime(torch.device("cpu"))
    derived_settings = derive_settings(
        load_recipe("auto"), api.check(tmp_path), runtime, parent_preprocessing=parent_preprocessing
    )
    assert derived_settings.preprocessing.ct_window == (280, 20) and derived_settings.reference_statistics.is_ct


@requires_real_data
@pytest.mark.parametrize("name", ["acdc", "chaos_t2", "glioma", "hippocampus", "left_atrium", "sarcoma_ct"])
def test_modality_of_real_scans_is_detected_when_cropped_clipped_or_padded(name):
    scans = [
        read_scan(path).voxels.astype(np.float32)
        for path in sorted((REAL_DATA_DIRECTORY / name / "images").iterdir())[:3]
    ]
    variants = {
        "original": scans,
        "cropped": [scan[tuple(slice(side // 4, -side // 4) for side in scan.shape)] for scan in scans],
        "clipped": [scan.clip(-200) for scan in scans],
        "padded": [np.pad(scan, 8, constant_values=-3024 if name == "sarcoma_ct" else 0) for scan in scans],
    }
    is_ct_by_variant = {variant: classify_dataset(variant_scans) for variant, variant_scans in variants.items()}
    assert is_ct_by_variant == dict.fromkeys(variants, name == "sarcoma_ct")
