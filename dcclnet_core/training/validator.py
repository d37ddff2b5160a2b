"""Dice scores on cached cases, for validation and for detecting an undertrained model."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.inference.base import Inferer
from dcclnet_core.inference.postprocessing import PostprocessingConfig
from dcclnet_core.metrics import compute_dice_from_counts, count_overlap_voxels
from dcclnet_core.networks.batch_norm_fusion import fuse_batch_norm
from dcclnet_core.networks.unet import UNet
from dcclnet_core.schemas.label_classes import IGNORE_INDEX

_SAMPLED_SLICE_COUNT = 64
_SAMPLED_SLICES_PER_CLASS = 4
_MIN_MEAN_TRAINING_DICE = 0.7
_MIN_CLASS_TRAINING_DICE = 0.5

SliceSelection = Sequence[tuple[CachedCase, Sequence[int]]]
"""Pairs of a case and slice indices in it."""


class Validator:
    """Scores a network at each scan's original resolution, so that the Dice equals that of `segment` and `evaluate`."""

    def __init__(self, cache: SliceCache, inferer: Inferer, postprocessing: PostprocessingConfig) -> None:
        self._cache = cache
        self._inferer = inferer
        self._postprocessing = postprocessing

    def compute_mean_dice(self, network: UNet, cases: Iterable[CachedCase]) -> float:
        """Return the Dice of `network` with TTA and post-processing, averaged over `cases` and then over classes."""
        fused_network = fuse_batch_norm(network)
        dice_by_case = [compute_dice_from_counts(self._count_overlap(fused_network, case)) for case in cases]
        dice_by_class = [[dice for dice in scores if dice is not None] for scores in zip(*dice_by_case, strict=True)]
        return fmean([fmean(scores) for scores in dice_by_class if scores] or [1.0])

    def compute_class_dice(self, network: UNet, selection: SliceSelection) -> list[float | None]:
        """Return each class's Dice for `network`, pooled over `selection`, without TTA or post-processing.

        A class that is in neither the prediction nor the reference gets None.
        """
        counts = [self._count_overlap(network, case, slice_indices) for case, slice_indices in selection]
        return compute_dice_from_counts(np.sum(counts, axis=0))

    def _count_overlap(
        self, network: UNet, case: CachedCase, slice_indices: Sequence[int] | None = None
    ) -> NDArray[np.int64]:
        prediction, confidence = self._inferer.predict_labels(
            network,
            self._cache.create_slice_source(case),
            case.shape[1:],
            slice_indices,
            disable_tta=slice_indices is not None,
        )
        if slice_indices is None:
            self._postprocessing.apply(prediction, confidence, case.volume_mm3 / math.prod(case.shape))
        reference = self._cache.read(case, "reference", slice(None) if slice_indices is None else list(slice_indices))
        is_unannotated = reference == IGNORE_INDEX
        prediction[is_unannotated] = reference[is_unannotated] = 0
        counts = count_overlap_voxels(prediction, reference, len(case.annotated_classes) - 1)
        return np.where(case.annotated_classes[1:], counts, 0)


def sample_slices(cases: Sequence[CachedCase]) -> SliceSelection:
    """Select a bounded number of evenly spaced slices from `cases`, including several slices of every class."""
    class_presence = np.concatenate([case.class_presence for case in cases])
    is_selected = np.zeros(len(class_presence), bool)
    is_selected[_select_evenly_spaced(np.arange(len(class_presence)), _SAMPLED_SLICE_COUNT)] = True
    for has_class in class_presence.T[1:]:
        is_selected[_select_evenly_spaced(np.flatnonzero(has_class), _SAMPLED_SLICES_PER_CLASS)] = True
    masks = np.split(is_selected, np.cumsum([case.slice_count for case in cases])[:-1])
    return [(case, np.flatnonzero(mask).tolist()) for case, mask in zip(cases, masks, strict=True) if mask.any()]


def is_undertrained(class_dice: Iterable[float | None]) -> bool:
    """Return whether the mean or the minimum of the training Dice `class_dice` is too low. None counts as 0."""
    scores = [dice or 0.0 for dice in class_dice]
    return fmean(scores) < _MIN_MEAN_TRAINING_DICE or min(scores) < _MIN_CLASS_TRAINING_DICE


def _select_evenly_spaced(indices: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    count = min(max_count, len(indices))
    return indices[((np.arange(count) + 0.5) * len(indices) / max(count, 1)).astype(int)]
