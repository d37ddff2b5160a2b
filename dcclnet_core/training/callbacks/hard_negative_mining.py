"""Hard negative mining: the search for false positives and near false positives in the labeled scans."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch.nn import functional

from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.inference.base import Inferer, evaluation_mode, rescale_source
from dcclnet_core.networks.unet import UNet
from dcclnet_core.planning.plan import Plan
from dcclnet_core.runtime.seeding import RandomStream, create_rng
from dcclnet_core.schemas.label_classes import IGNORE_INDEX
from dcclnet_core.training.callbacks.base import Callback
from dcclnet_core.training.sampling.patch_locations import HardNegative
from dcclnet_core.training.state import TrainingState

_START_PROGRESS = 0.15
_PREDICTED_PER_TRAINED_PIXEL = 0.2  # about 5% of the computation
_PIXELS_PER_SEARCH = 400_000
_MAX_SLICES_PER_SEARCH = 16
_MAX_LOG_SCALE = 0.25
_MIN_ERROR_MARGIN = -3.0  # in logits
_BOUNDARY_PIXELS = 6  # errors closer to a boundary are contour errors, which foreground patches already cover
_POOL_SIZE = 96


class HardNegativeMiner(Callback):
    """Maintains a pool of recent hard negatives for the patch sampler.

    Its work is scheduled by pixel counts and not by time, so that a budget of steps gives a reproducible result.

    Args:
        plan: The run's plan. The pool stays empty unless the plan enables hard negative mining.
        cache: The preprocessed scans.
        cases: The labeled cases.
    """

    def __init__(self, plan: Plan, cache: SliceCache, cases: Sequence[CachedCase]) -> None:
        self.pool: list[HardNegative] = []
        self._plan = plan
        self._cache = cache
        self._cases = cases
        trained_pixel_count = plan.setup.labeled_patch_count * plan.setup.patch_pixel_count
        slice_pixel_count = int(np.median([math.prod(case.resampled_shape) for case in cases]))
        if plan.architecture.spatial_dims == 3:
            self._slice_count = _MAX_SLICES_PER_SEARCH
            predicted_slice_count = 2 * self._slice_count  # the window's margins are as deep again
        else:
            self._slice_count = min(max(_PIXELS_PER_SEARCH // slice_pixel_count, 1), _MAX_SLICES_PER_SEARCH)
            predicted_slice_count = self._slice_count
        self._step_interval = math.ceil(
            predicted_slice_count * slice_pixel_count / (_PREDICTED_PER_TRAINED_PIXEL * trained_pixel_count)
        )

    def before_step(self, state: TrainingState, inferer: Inferer) -> None:
        """Update the pool with the inference network, if mining is enabled and has started."""
        if self._plan.setup.uses_hard_negative_mining and state.budget.progress >= _START_PROGRESS:
            self.update_pool(state.train_step.inference_network, inferer, state.budget.step)

    def update_pool(self, network: UNet, inferer: Inferer, step: int) -> None:
        """Search one random case with `network` and `inferer` if a search is due at `step`."""
        if step % self._step_interval:
            return
        rng = create_rng(self._plan.seed, RandomStream.HARD_NEGATIVES, step)
        case_index = int(rng.integers(len(self._cases)))
        self.pool = (self.pool + self._search_case(network, inferer, case_index, rng))[-_POOL_SIZE:]

    def state_dict(self) -> dict[str, Any]:
        """Return the pool as a checkpoint entry."""
        return {"hard_negatives": [tuple(hard_negative) for hard_negative in self.pool]}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore the pool from `checkpoint`."""
        self.pool = [HardNegative(*values) for values in checkpoint["hard_negatives"]]

    def _search_case(
        self, network: UNet, inferer: Inferer, case_index: int, rng: np.random.Generator
    ) -> list[HardNegative]:
        """Find the pixel with the largest error margin in each of several random slices.

        The slices get a random scale and TTA transform, because the network soon fits the unaugmented ones.
        """
        case = self._cases[case_index]
        if not case.annotated_slice_indices:
            return []
        slice_indices = self._sample_slice_indices(case, rng)
        scale = math.exp(rng.uniform(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        scaled_shape = [math.ceil(scale * size) for size in case.resampled_shape]
        source = rescale_source(self._cache.create_slice_source(case), scaled_shape)
        transforms = self._plan.inference_config.tta.transforms
        transform = transforms[int(rng.integers(len(transforms)))]
        with evaluation_mode(network):
            (logits,) = inferer.iterate_logits(network, source, slice_indices, [transform], len(slice_indices))
        logits = functional.interpolate(logits, case.resampled_shape, mode="bilinear")
        labels = self._cache.read(case, "label", slice_indices)
        margins = compute_error_margins(logits.cpu().numpy(), labels, case.annotated_classes)
        return [
            HardNegative(case_index, slice_index, *divmod(int(slice_margins.argmax()), slice_margins.shape[1]))
            for slice_index, slice_margins in zip(slice_indices, margins, strict=True)
            if slice_margins.max() > _MIN_ERROR_MARGIN
        ]

    def _sample_slice_indices(self, case: CachedCase, rng: np.random.Generator) -> list[int]:
        indices = case.annotated_slice_indices
        if self._plan.architecture.spatial_dims == 2:
            return sorted(rng.permutation(indices)[: self._slice_count].tolist())
        # A 3D network predicts adjacent slices in one window.
        start = indices[int(rng.integers(len(indices)))] - int(rng.integers(self._slice_count))
        return [index for index in indices if start <= index < start + self._slice_count]


def compute_error_margins(logits: NDArray, labels: NDArray[np.uint8], annotated_classes: NDArray[np.bool_]) -> NDArray:
    """Compute by how much the highest wrong foreground logit exceeds the logit of the true class.

    Args:
        logits: [N, K, H, W].
        labels: [N, H, W] class indices, or `IGNORE_INDEX`.
        annotated_classes: [K]. A class that was not annotated does not count as wrong.

    Returns:
        [N, H, W] margins in logits. They are -inf at ignored pixels and near label boundaries.
    """
    class_indices = np.arange(len(annotated_classes))[:, None, None]
    is_true_class = labels[:, None] == class_indices
    is_wrong_class = ~is_true_class & (class_indices > 0) & annotated_classes[:, None, None]
    margins = np.where(is_wrong_class, logits, -np.inf).max(axis=1) - (logits * is_true_class).sum(axis=1)
    filter_size = (1, 2 * _BOUNDARY_PIXELS + 1, 2 * _BOUNDARY_PIXELS + 1)
    is_near_boundary = ndimage.maximum_filter(labels, filter_size) != ndimage.minimum_filter(labels, filter_size)
    margins[is_near_boundary | (labels == IGNORE_INDEX)] = -np.inf
    return margins
