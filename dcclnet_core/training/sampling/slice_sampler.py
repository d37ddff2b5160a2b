"""The paper's batch sampler, which visits every slice once per epoch."""

from collections.abc import Sequence

import numpy as np
import torch

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.data.cache import CachedCase
from dcclnet_core.planning.training_setup import TrainingSetup
from dcclnet_core.runtime.seeding import RandomStream, create_rng
from dcclnet_core.training.sampling.base import Batch, are_all_classes_annotated
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.transforms.spatial import apply_affine_transforms, sample_slice_transform


class ShuffledSliceOrder:
    """Gives random access to all slices of `cases`, in an order that `seed` and `stream` reshuffle for each epoch."""

    def __init__(self, cases: Sequence[CachedCase], seed: int, stream: RandomStream) -> None:
        self._cases = cases
        self._seed = seed
        self._stream = stream
        self._case_offsets = np.cumsum([0, *(case.slice_count for case in cases)])
        self._epoch = -1
        self._permutation = np.arange(0)

    def get_slices(self, step: int, count: int) -> list[tuple[CachedCase, int]]:
        """Return the case and the slice index of each slice of `step`, if every step takes `count` slices."""
        return [self._get_slice(position) for position in range(step * count, (step + 1) * count)]

    def _get_slice(self, position: int) -> tuple[CachedCase, int]:
        epoch, epoch_position = divmod(position, int(self._case_offsets[-1]))
        if epoch != self._epoch:
            self._epoch = epoch
            self._permutation = create_rng(self._seed, self._stream, epoch).permutation(self._case_offsets[-1])
        flat_index = self._permutation[epoch_position]
        case_index = int(np.searchsorted(self._case_offsets, flat_index, side="right")) - 1
        return self._cases[case_index], int(flat_index - self._case_offsets[case_index])


class SliceSampler:
    """Samples resized slices in shuffled epochs, with the paper's flips and rotations.

    Args:
        device_cache: The preprocessed scans, resized to `recipe.size`.
        labeled_cases: The source of the labeled slices.
        unlabeled_cases: The source of the unlabeled slices.
        recipe: Gives the slice size and the augmentation probabilities.
        setup: Gives the patch size and the patch counts. A patch that is smaller than the slice is a random crop.
        seed: The run's seed.
    """

    def __init__(
        self,
        device_cache: DeviceCache,
        labeled_cases: Sequence[CachedCase],
        unlabeled_cases: Sequence[CachedCase],
        recipe: Recipe,
        setup: TrainingSetup,
        seed: int,
    ) -> None:
        assert recipe.size is not None, "the slice sampler requires resized slices"
        self._device_cache = device_cache
        self._recipe = recipe
        self._setup = setup
        self._seed = seed
        self._max_corner = recipe.size - setup.patch_size[0]
        self._are_all_classes_annotated = are_all_classes_annotated(labeled_cases)
        self._labeled_order = ShuffledSliceOrder(labeled_cases, seed, RandomStream.LABELED_ORDER)
        self._unlabeled_order = ShuffledSliceOrder(unlabeled_cases, seed, RandomStream.UNLABELED_ORDER)

    def sample_batch(self, step: int) -> Batch:
        """Return the batch of `step`, which depends only on the seed and `step`."""
        setup, cache, runtime = self._setup, self._device_cache, self._device_cache.runtime
        labeled_slices = self._labeled_order.get_slices(step, setup.labeled_patch_count)
        slices = labeled_slices + self._unlabeled_order.get_slices(step, setup.unlabeled_patch_count)
        height, width = setup.patch_size
        crop_rng = create_rng(self._seed, RandomStream.PATCHES, step)
        corners = crop_rng.integers(self._max_corner + 1, size=(len(slices), 2))
        crops = [
            (case, (slice_index, ..., slice(top, top + height), slice(left, left + width)))
            for (case, slice_index), (top, left) in zip(slices, corners, strict=True)
        ]
        augmentation_rng = create_rng(self._seed, RandomStream.AUGMENTATION, step)
        transforms = [sample_slice_transform(self._recipe, case.aspect_ratio, augmentation_rng) for case, _ in slices]
        label_crops = [cache.get_label(case, region) for case, region in crops[: len(labeled_slices)]]
        images, labels = apply_affine_transforms(
            torch.stack([cache.get_image(case, region) for case, region in crops]),
            runtime.copy_to_device(np.stack(label_crops)),
            runtime.copy_to_device(np.stack(transforms)),
        )
        annotated_classes = None
        if not self._are_all_classes_annotated:
            annotated_classes = runtime.copy_to_device(np.stack([case.annotated_classes for case, _ in labeled_slices]))
        images = runtime.convert_memory_format(images)
        return Batch(images, labels, annotated_classes, [case for case, _ in slices])
