"""Mining finds false positives, and the sampler trains on them."""

from contextlib import closing

import numpy as np
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.cache import SliceCache
from dcclnet_core.inference.slice_inferer import SliceInferer
from dcclnet_core.planning.plan import Plan
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.schemas.label_classes import IGNORE_INDEX
from dcclnet_core.training.callbacks.hard_negative_mining import HardNegativeMiner, compute_error_margins
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.sampling.patch_locations import PatchLocationSampler

from support import create_image, save_image


class BrightnessThreshold(torch.nn.Module):
    stride = 16

    def forward(self, images):
        return torch.cat([torch.zeros_like(images), 20 * (images - 0.6)], dim=1)


def test_patches_are_sampled_at_a_mined_false_positive(tmp_path):
    scan, label = np.zeros((5, 120, 120), np.int16), np.zeros((5, 120, 120), np.uint8)
    scan[:, 10:30, 10:30], label[:, 10:30, 10:30], scan[3, 90:98, 70:78] = 100, 1, 100
    for name, voxels in (("a.nrrd", scan), ("a_gt.nrrd", label)):
        save_image(create_image(voxels, (1, 1, 9), direction=np.eye(3).ravel()), tmp_path / name)
    report, runtime = api.check(tmp_path), Runtime(torch.device("cpu"))
    plan = Plan.from_report(load_recipe("auto", {"intensity": "minmax"}), 0, report, runtime, lambda: None)
    with closing(SliceCache(tmp_path / "cache", plan.preprocessing, plan.classes, None)) as cache:
        cases = [cache.add_case(report.cases[0].case, report.cases[0].case_hash)]
        miner = HardNegativeMiner(plan, cache, cases)
        inferer = SliceInferer(plan.preprocessing, plan.inference_config.tta, runtime)
        for step in range(200):
            miner.update_pool(BrightnessThreshold(), inferer, step)
        assert miner.pool and all(z == 3 and 90 <= y < 98 and 70 <= x < 78 for _, z, y, x in miner.pool)
        sampler = PatchLocationSampler(DeviceCache(cache, cases, runtime), 64)
        rng = np.random.default_rng(0)
        locations = [sampler.sample_labeled_location(cases, rng, miner.pool) for _ in range(300)]
    is_on_false_positive = [
        location.slice_index == 3 and np.abs(location.center - (94, 74)).max() <= 20 for location in locations
    ]
    assert 0.15 < np.mean(is_on_false_positive) < 0.35


def test_error_margins_exclude_unannotated_classes_ignored_pixels_and_boundaries():
    labels, logits = np.zeros((1, 20, 90), np.uint8), np.zeros((1, 4, 20, 90), np.float32)
    labels[..., 30:60], labels[..., 60:] = 1, IGNORE_INDEX
    logits[:, 2], logits[:, 3] = 2, 9
    margins = compute_error_margins(logits, labels, np.array([True, True, True, False]))[0, 10]
    assert margins[[5, 45]].tolist() == [2, 2] and np.isneginf(margins[[28, 31, 80]]).all()
