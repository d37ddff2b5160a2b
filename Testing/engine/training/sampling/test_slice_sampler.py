from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from scipy import ndimage

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.data.cache import SliceCache
from dcclnet_core.planning.training_setup import resolve_training_setup
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig, resize_nearest
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.seeding import RandomStream
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.sampling.slice_sampler import ShuffledSliceOrder, SliceSampler
from dcclnet_core.transforms.spatial import apply_affine_transforms, sample_slice_transform

from support import TINY_SETTINGS, create_box_labels, save_image


def apply_transform(image, transform):
    tensor = torch.from_numpy(image.copy())
    _, labels = apply_affine_transforms(tensor[None, None].float(), tensor[None], torch.from_numpy(transform[None]))
    return labels[0].numpy()


@pytest.fixture
def cache_and_cases(tmp_path):
    """Three scans whose intensity is their label. The last lacks class 2."""
    for index, labels in enumerate(
        [create_box_labels(), create_box_labels()[::-1].copy(), create_box_labels(second_value=0)]
    ):
        save_image(np.where(labels == 2, 200, 100 * labels.astype(np.int16)), tmp_path / f"{index}.nrrd")
        save_image(labels, tmp_path / f"{index}_gt.nrrd")
    report = api.check(tmp_path)
    with closing(
        SliceCache(tmp_path / "cache", PreprocessingConfig(32, "minmax"), report.classes, "not-drawn")
    ) as cache:
        yield cache, [cache.add_case(summary.case, summary.case_hash) for summary in report.cases]


def test_slice_transforms_have_the_papers_probabilities():
    image, rng = np.arange(224 * 224).reshape(224, 224), np.random.default_rng(0)
    flipped_images = [np.flip(np.rot90(image, rotation_count), 0) for rotation_count in range(4)]
    recipe, frequencies = load_recipe("paper"), Counter()
    for _ in range(800):
        result = apply_transform(image, sample_slice_transform(recipe, 1.0, rng))
        matches = [
            index for index, candidate in enumerate([*flipped_images, image]) if np.array_equal(result, candidate)
        ]
        frequencies[matches[0] if matches else "rotated"] += 1 / 800
    assert frequencies == pytest.approx({0: 0.125, 1: 0.125, 2: 0.125, 3: 0.125, 4: 0.25, "rotated": 0.25}, abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_rotation_after_resizing_equals_rotation_before(seed):
    image = np.zeros((120, 260), np.int64)
    image[30:70, 60:200] = 1
    recipe = load_recipe("paper", {"flip_probability": 0, "rotate_probability": 1})
    actual = apply_transform(
        resize_nearest(image, (224, 224)), sample_slice_transform(recipe, 260 / 120, np.random.default_rng(seed))
    )
    candidates = [
        resize_nearest(ndimage.rotate(image, angle, order=0, reshape=False), (224, 224)) for angle in range(-20, 21)
    ]
    assert min((actual != candidate).sum() for candidate in candidates) < 0.025 * actual.sum()


def test_each_epoch_visits_every_slice_once_in_a_new_order(cache_and_cases):
    order = ShuffledSliceOrder(cache_and_cases[1], 0, RandomStream.LABELED_ORDER)
    visits = [(case.path, index) for step in range(15) for case, index in order.get_slices(step, 2)]
    assert len(set(visits[:15])) == len(set(visits[15:])) == 15
    assert visits[:15] != visits[15:]


@pytest.mark.parametrize("patch_width", [None, 16])
def test_labels_stay_aligned_and_batch_depends_only_on_step(cache_and_cases, patch_width):
    cache, cases = cache_and_cases
    recipe = load_recipe("paper", TINY_SETTINGS | {"window": patch_width})
    first, second = (
        SliceSampler(
            DeviceCache(cache, resident_cases, Runtime(torch.device("cpu"))),
            cases[:2],
            cases[2:],
            recipe,
            resolve_training_setup(recipe, 1, 3),
            7,
        )
        for resident_cases in (cases, [])
    )
    batches = [first.sample_batch(step) for step in range(20)]
    assert {label for batch in batches for label in batch.labels.unique().tolist()} == {0, 1, 2}
    for batch in batches:
        assert batch.images.shape == (4, 1, patch_width or 32, patch_width or 32)
        assert torch.equal(batch.labels, (2 * batch.images[:2, 0]).long())
    assert torch.equal(second.sample_batch(13).images, batches[13].images)


def test_unannotated_class_is_marked_in_the_cache(cache_and_cases):
    assert [case.annotated_classes.tolist() for case in cache_and_cases[1]] == [
        [True] * 3,
        [True] * 3,
        [True, True, False],
    ]
