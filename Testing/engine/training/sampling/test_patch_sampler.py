from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.cache import SliceCache
from dcclnet_core.planning.plan import Plan
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.training.sampling import patch_sampler
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.sampling.patch_locations import PatchLocationSampler
from dcclnet_core.training.teacher.pseudo_labeler import PseudoLabel
from dcclnet_core.transforms.spatial import AugmentationConfig

from support import DEVICES, create_image, save_image


@pytest.mark.parametrize("use_flips", [False, True])
def test_labels_stay_aligned_and_are_flipped_only_if_enabled(tmp_path, monkeypatch, use_flips):
    labels = np.zeros((3, 150, 300), np.uint8)
    labels[1, 120:130, 140:150], labels[1, 120:130, 152:162], labels[1, 132:142, 140:150] = 1, 2, 3
    save_image(100 * (labels > 0).astype(np.int16), tmp_path / "a.nrrd")
    save_image(labels, tmp_path / "a_gt.nrrd")
    report, runtime = api.check(tmp_path, empty_slices="background"), Runtime(torch.device("cpu"))
    plan = Plan.from_report(load_recipe("auto", {"intensity": "minmax"}), 0, report, runtime, lambda: None)
    monkeypatch.setattr(patch_sampler, "augment_intensity", lambda images, *_: images)
    with closing(SliceCache(tmp_path / "cache", plan.preprocessing, plan.classes, None)) as cache:
        case = cache.add_case(report.cases[0].case, report.cases[0].case_hash)
        cached_labels = cache.read(case, "label", slice(None))
        pseudo_labeler = SimpleNamespace(
            pseudo_labels=[PseudoLabel(0, case, np.flatnonzero(cached_labels), cached_labels[cached_labels > 0])],
            batch_fraction=1,
        )
        sampler = patch_sampler.PatchSampler(
            DeviceCache(cache, [case], runtime),
            [case],
            [],
            plan,
            AugmentationConfig(180, use_flips),
            get_hard_negatives=list,
            pseudo_labeler=pseudo_labeler,
        )
        batches = [sampler.sample_batch(step) for step in range(6)]
    images, patch_labels = (
        torch.cat([batch.images[:, 0] for batch in batches]),
        torch.cat([batch.labels for batch in batches]),
    )
    assert ((images > 0.5) != (patch_labels > 0)).sum() < 0.05 * (patch_labels > 0).sum()
    assert patch_labels.flatten(1).any(dim=1).float().mean() > 0.55

    def is_flipped(patch):
        first, second, third = (np.argwhere(patch == index).mean(axis=0) for index in (1, 2, 3))
        return bool(np.linalg.det([second - first, third - first]) > 0)

    assert {is_flipped(patch.numpy()) for patch in patch_labels if len(patch.unique()) == 4} == {False, use_flips}


def test_boundary_negatives_lie_just_beyond_a_structure(tmp_path):
    labels = np.zeros((20, 100, 100), np.uint8)
    labels[1:9, 70:80, 20:30] = 1
    save_image(100 * labels.astype(np.int16), tmp_path / "a.nrrd")
    save_image(labels, tmp_path / "a_gt.nrrd")
    report, rng = api.check(tmp_path), np.random.default_rng(0)
    with closing(SliceCache(tmp_path / "cache", PreprocessingConfig(100, "minmax"), report.classes, None)) as cache:
        case = cache.add_case(report.cases[0].case, report.cases[0].case_hash)
        locations = [
            PatchLocationSampler(DeviceCache(cache, [], Runtime(torch.device("cpu"))), 32).sample_boundary_negative(
                [case], rng
            )
            for _ in range(40)
        ]
    assert {location.slice_index for location in locations} == {0, 9, 10}
    assert np.mean([location.center for location in locations], axis=0) == pytest.approx((75, 25), abs=3)


@pytest.mark.parametrize("device", DEVICES)
def test_neighbor_slices_are_ordered_with_and_without_device_cache(tmp_path, monkeypatch, device):
    labels = np.zeros((5, 200, 200), np.uint8)
    labels[:, 90:110, 90:110] = 1
    save_image(np.arange(5, dtype=np.int16)[:, None, None] + 0 * labels, tmp_path / "a.nrrd")
    save_image(labels, tmp_path / "a_gt.nrrd")
    report, runtime = api.check(tmp_path), Runtime(torch.device(device))
    plan = Plan.from_report(load_recipe("auto", {"intensity": "minmax"}), 0, report, runtime, lambda: None)
    plan = replace(plan, preprocessing=replace(plan.preprocessing, neighbor_count=2))
    monkeypatch.setattr(patch_sampler, "augment_intensity", lambda images, *_: images)
    with closing(SliceCache(tmp_path / "cache", plan.preprocessing, plan.classes, None)) as cache:
        case = cache.add_case(report.cases[0].case, report.cases[0].case_hash)
        augmentation = AugmentationConfig(plan.recipe.rotate_degrees, use_flips=True)
        samplers = [
            patch_sampler.PatchSampler(
                DeviceCache(cache, resident_cases, runtime),
                [case],
                [],
                plan,
                augmentation,
                get_hard_negatives=list,
                pseudo_labeler=None,
            )
            for resident_cases in ([case], [])
        ]
        resident, streamed = (
            torch.cat([sampler.sample_batch(step).images for step in range(4)]) for sampler in samplers
        )
    assert torch.equal(resident, streamed)
    slices = {tuple(row) for row in (4 * resident.amax(dim=(2, 3))).round().int().tolist()}
    assert slices == {(0, 0, 0, 1, 2), (0, 0, 1, 2, 3), (0, 1, 2, 3, 4), (1, 2, 3, 4, 4), (2, 3, 4, 4, 4)}


@pytest.mark.parametrize("slice_spacing_mm", [0.4, 1, 2.5])
def test_3d_patches_keep_their_labels_slice_order_and_physical_depth(tmp_path, monkeypatch, slice_spacing_mm):
    labels = np.zeros((round(60 / slice_spacing_mm), 100, 100), np.uint8)
    for class_index, start_mm in ((1, 20), (2, 25)):
        labels[round(start_mm / slice_spacing_mm) : round((start_mm + 5) / slice_spacing_mm), 30:70, 30:70] = (
            class_index
        )
    for name, voxels in (("a.nrrd", 50 * labels.astype(np.int16)), ("a_gt.nrrd", labels)):
        save_image(create_image(voxels, (1, 1, slice_spacing_mm), direction=np.eye(3).ravel()), tmp_path / name)
    report, runtime = api.check(tmp_path), Runtime(torch.device("cpu"))
    recipe = load_recipe("auto", {"intensity": "minmax", "spatial_dims": 3, "window_depth": 32})
    plan = Plan.from_report(recipe, 0, report, runtime, lambda: None)
    storage_convention = replace(plan.preprocessing.storage_convention, plane=None)
    preprocessing = replace(
        plan.preprocessing, target_spacing_mm=1, anisotropy=1, storage_convention=storage_convention
    )
    plan = replace(plan, preprocessing=preprocessing)
    monkeypatch.setattr(patch_sampler, "augment_intensity", lambda images, *_: images)
    with closing(SliceCache(tmp_path / "cache", plan.preprocessing, plan.classes, None)) as cache:
        case = cache.add_case(report.cases[0].case, report.cases[0].case_hash)
        cached_labels = cache.read(case, "label", slice(None))
        pseudo_label = PseudoLabel(0, case, np.flatnonzero(cached_labels), cached_labels[cached_labels > 0])
        sampler = patch_sampler.PatchSampler(
            DeviceCache(cache, [], runtime),
            [case],
            [],
            plan,
            AugmentationConfig(20, use_flips=False),
            get_hard_negatives=list,
            pseudo_labeler=SimpleNamespace(pseudo_labels=[pseudo_label], batch_fraction=1),
        )
        batches = [sampler.sample_batch(step) for step in range(10)]
    images = torch.cat([batch.images[:, 0] for batch in batches])
    patch_labels = torch.cat([batch.labels for batch in batches])
    assert ((2 * images).round() != patch_labels).sum() < 0.05 * (patch_labels > 0).sum()
    profiles = [profile[profile > 0] for profile in patch_labels.amax(dim=(2, 3))]
    assert all((profile.diff() >= 0).all() for profile in profiles)
    assert np.median([len(profile) for profile in profiles]) == pytest.approx(10, abs=2)
