"""Pseudo-labeling of unlabeled scans by the EMA network. Whole scans are labeled, so that outliers can be rejected."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.inference.base import Inferer, rescale_source
from dcclnet_core.inference.postprocessing import remove_low_confidence_components
from dcclnet_core.networks.unet import UNet
from dcclnet_core.planning.plan import Plan
from dcclnet_core.runtime.seeding import RandomStream, create_rng
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.teacher.base import NullTeacher
from dcclnet_core.training.teacher.logit_adjustment import LogitAdjuster

_START_PROGRESS = 0.3
_MAX_PSEUDO_LABEL_COUNT = 24
_MAX_ROUND_COUNT = 2
_BATCH_FRACTION_PER_SCAN = 1 / 16
_PREDICTED_PER_TRAINED_PIXEL = 0.8  # about an eighth of the computation
_UNRELIABLE_RATE_FACTOR = 0.3  # slows pseudo-labeling while the teacher is unreliable

# The agreement of a pseudo-label is the Dice between the predictions at scale 1 and at `_SECOND_SCALE`.
_SECOND_SCALE = 0.8
_MIN_SCAN_AGREEMENT = 0.5
_MIN_MEDIAN_AGREEMENT = 0.8
_MIN_AGREEMENT_COUNT = 4
_AGREEMENT_HISTORY_LENGTH = 12

_VOLUME_TOLERANCE_FACTOR = 4
_MIN_RETAINED_FRACTION = 0.5  # of the predicted foreground, after post-processing


@dataclass(frozen=True)
class PseudoLabel:
    """Stores the predicted foreground of one scan sparsely. Voxels that post-processing removed have class 0."""

    case_index: int
    case: CachedCase
    voxel_indices: NDArray[np.int64]
    """Ascending flat indices into the resampled volume."""
    class_indices: NDArray[np.uint8]
    """The class of each voxel in `voxel_indices`."""

    @cached_property
    def foreground_slice_indices(self) -> list[int]:
        """The slices that contain a foreground class."""
        return self._list_slice_indices(self.class_indices > 0)

    @cached_property
    def removed_slice_indices(self) -> list[int]:
        """The slices that contain voxels that post-processing removed."""
        return self._list_slice_indices(self.class_indices == 0)

    def get_slice_voxels(self, slice_index: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Return the flat in-slice indices and the classes of the stored voxels of slice `slice_index`."""
        pixel_count = math.prod(self.case.resampled_shape)
        offset = slice_index * pixel_count
        start, stop = np.searchsorted(self.voxel_indices, (offset, offset + pixel_count))
        return self.voxel_indices[start:stop] - offset, self.class_indices[start:stop]

    def create_dense_label(self, slices: slice, rows: slice, columns: slice) -> NDArray[np.uint8]:
        """Return the [D, H, W] label map of a range of `slices`, `rows` and `columns`."""
        slice_indices = range(self.case.slice_count)[slices]
        labels = np.zeros((len(slice_indices), *self.case.resampled_shape), np.uint8)
        for slice_labels, slice_index in zip(labels, slice_indices, strict=True):
            slice_labels.put(*self.get_slice_voxels(slice_index))
        return labels[:, rows, columns]

    def _list_slice_indices(self, mask: NDArray[np.bool_]) -> list[int]:
        return np.unique(self.voxel_indices[mask] // math.prod(self.case.resampled_shape)).tolist()


class PseudoLabeler(NullTeacher):
    """Pseudo-labels one unlabeled scan at a time between steps, for the patch sampler.

    Its work is scheduled by pixel counts and not by time, so that a budget of steps gives a reproducible result.

    Args:
        plan: The run's plan.
        cache: The preprocessed scans.
        cases: The unlabeled cases.
        network: The EMA of the student, which `TrainStep` updates.
    """

    def __init__(self, plan: Plan, cache: SliceCache, cases: Sequence[CachedCase], network: UNet) -> None:
        self.pseudo_labels: list[PseudoLabel] = []
        self._plan = plan
        self._cache = cache
        self._cases = cases
        self._network = network
        self._case_order = create_rng(plan.seed, RandomStream.PSEUDO_LABELING).permutation(len(cases)).tolist()
        self._attempt_count = 0
        self._pixel_credit = 0.0  # each step adds to it, and each pseudo-label subtracts its predicted pixels
        self._agreements: list[float] = []
        self._logit_adjuster = LogitAdjuster(plan.architecture.class_count)

    @property
    def is_reliable(self) -> bool:
        """Whether the recent median agreement is high. If not, the student would learn the teacher's errors."""
        return len(self._agreements) >= _MIN_AGREEMENT_COUNT and median(self._agreements) >= _MIN_MEDIAN_AGREEMENT

    @property
    def batch_fraction(self) -> float:
        """The fraction of the labeled patches to take from pseudo-labels. It is small per scan, to limit errors."""
        return len(self.pseudo_labels) * _BATCH_FRACTION_PER_SCAN if self.is_reliable else 0.0

    def before_step(self, budget: Budget, inferer: Inferer) -> None:
        """Pseudo-label the next scan with `inferer`, if it is due and `budget` has time for it."""
        if budget.progress < _START_PROGRESS or self._attempt_count >= self._compute_attempt_limit(budget.progress):
            return
        setup = self._plan.setup
        is_full_rate = self.is_reliable or self._attempt_count < 2 * _MIN_AGREEMENT_COUNT
        rate_factor = 1 if is_full_rate else _UNRELIABLE_RATE_FACTOR
        self._pixel_credit += (
            rate_factor * _PREDICTED_PER_TRAINED_PIXEL * setup.labeled_patch_count * setup.patch_pixel_count
        )
        if self._pixel_credit <= 0:
            return
        case_index = self._case_order[self._attempt_count % len(self._case_order)]
        case = self._cases[case_index]
        prediction_seconds = 2 * case.slice_count * budget.estimates.slice_seconds  # one pass per scale
        if budget.has_time_for(prediction_seconds + budget.step_seconds):
            self._attempt_count += 1
            self._pixel_credit -= case.pixel_count * (1 + _SECOND_SCALE**2)
            self._update_pseudo_label(inferer, case_index)

    def state_dict(self) -> dict[str, Any]:
        """Return the pseudo-labels and the schedule's position under their checkpoint keys."""
        return {
            "visits": self._attempt_count,
            "credit": self._pixel_credit,
            "taught": [
                (label.case_index, torch.from_numpy(label.voxel_indices), torch.from_numpy(label.class_indices))
                for label in self.pseudo_labels
            ],
            "agreements": self._agreements,
            "restraint": self._logit_adjuster.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._attempt_count = state["visits"]
        self._pixel_credit = state["credit"]
        self._agreements = state["agreements"]
        if "restraint" in state:  # stored since format 3
            self._logit_adjuster.load_state_dict(state["restraint"])
        self.pseudo_labels = [
            PseudoLabel(case_index, self._cases[case_index], voxel_indices.numpy(), class_indices.numpy())
            for case_index, voxel_indices, class_indices in state["taught"]
        ]

    def _compute_attempt_limit(self, progress: float) -> float:
        """Spread a small number of rounds over the run, because errors accumulate from round to round."""
        return len(self._cases) * (1 + (_MAX_ROUND_COUNT - 1) * (progress - _START_PROGRESS) / (1 - _START_PROGRESS))

    def _update_pseudo_label(self, inferer: Inferer, case_index: int) -> None:
        pseudo_label, agreement = self._create_pseudo_label(inferer, case_index)
        self.pseudo_labels = [label for label in self.pseudo_labels if label.case_index != case_index]
        if agreement is None:
            return
        is_accepted = agreement >= _MIN_SCAN_AGREEMENT
        voxel_counts = np.bincount(pseudo_label.class_indices, minlength=self._plan.architecture.class_count)
        self._logit_adjuster.update_offsets(case_index, voxel_counts, is_accepted=is_accepted)
        if is_accepted:
            self.pseudo_labels = [*self.pseudo_labels, pseudo_label][-_MAX_PSEUDO_LABEL_COUNT:]
        self._agreements = [*self._agreements, agreement][-_AGREEMENT_HISTORY_LENGTH:]

    def _create_pseudo_label(self, inferer: Inferer, case_index: int) -> tuple[PseudoLabel, float | None]:
        """Return a pseudo-label and its agreement, which is 0 if it is implausible and None if plausibly empty."""
        case = self._cases[case_index]
        labels, voxel_indices = self._predict_at_scale(inferer, case, 1)
        class_indices = labels.ravel()[voxel_indices]
        pseudo_label = PseudoLabel(case_index, case, voxel_indices, class_indices)
        if not self._is_plausible(pseudo_label):
            return pseudo_label, 0.0
        if not len(voxel_indices):
            return pseudo_label, None
        second_labels, _ = self._predict_at_scale(inferer, case, _SECOND_SCALE)
        intersection = np.count_nonzero(class_indices[second_labels.ravel()[voxel_indices] == class_indices])
        dice = 2 * intersection / (np.count_nonzero(class_indices) + np.count_nonzero(second_labels))
        return pseudo_label, float(dice)

    def _predict_at_scale(
        self, inferer: Inferer, case: CachedCase, scale: float
    ) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Return the post-processed labels, and the flat indices of the foreground before post-processing."""
        scaled_shape = [math.ceil(scale * size) for size in case.resampled_shape]
        labels, confidence = inferer.predict_labels(
            self._network,
            rescale_source(self._cache.create_slice_source(case), scaled_shape),
            case.resampled_shape,
            disable_tta=True,
            logit_offsets=self._logit_adjuster.logit_offsets,
        )
        voxel_indices = np.flatnonzero(labels)
        min_volume_mm3 = self._plan.inference_config.postprocessing.min_component_volumes[0]
        if min_volume_mm3 is not None:
            remove_low_confidence_components(labels, confidence, [min_volume_mm3 * case.pixel_count / case.volume_mm3])
        return labels, voxel_indices

    def _is_plausible(self, pseudo_label: PseudoLabel) -> bool:
        """Compare the volumes with those of the labeled scans, which rejects most scans of other anatomy."""
        voxel_counts = np.bincount(pseudo_label.class_indices, minlength=len(self._plan.volume_ranges))
        voxel_counts[0] = np.count_nonzero(pseudo_label.class_indices)  # index 0 is the union of all classes
        min_volumes, max_volumes = np.array(self._plan.volume_ranges).T
        volumes = voxel_counts * pseudo_label.case.volume_mm3 / pseudo_label.case.pixel_count
        is_large_enough = volumes >= min_volumes / _VOLUME_TOLERANCE_FACTOR
        is_small_enough = volumes < max_volumes * _VOLUME_TOLERANCE_FACTOR
        is_mostly_retained = voxel_counts[0] >= _MIN_RETAINED_FRACTION * len(pseudo_label.voxel_indices)
        return bool(is_large_enough.all() and is_small_enough.all() and is_mostly_retained)
