"""Sampling of patch locations, with foreground oversampling and hard negatives."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.cache import CachedCase
from dcclnet_core.schemas.label_classes import IGNORE_INDEX
from dcclnet_core.training.sampling.device_cache import DeviceCache
from dcclnet_core.training.teacher.pseudo_labeler import PseudoLabel

_FOREGROUND_PROBABILITY = 0.67
# These three apply to the patches that are not centered on the foreground.
_REMOVED_COMPONENT_PROBABILITY = 0.7
_MAX_HARD_NEGATIVE_PROBABILITY = 0.7
_PROBABILITY_PER_HARD_NEGATIVE = 0.05

_CENTER_CACHE_SIZE = 20_000
_MAX_CENTERS_PER_SLICE = 64  # for each class


class HardNegative(NamedTuple):
    """Identifies a pixel of a labeled case where the network predicts, or nearly predicts, a wrong class."""

    case_index: int
    slice_index: int
    row: int
    column: int


class PatchLocation(NamedTuple):
    """Specifies where to extract a patch, and where its label comes from."""

    case: CachedCase
    slice_index: int
    center: NDArray
    """Row and column in resampled pixels."""
    read_label: Callable[[slice, slice, slice], NDArray[np.uint8]] | None = None
    """Returns a range of slices, rows and columns of the label or pseudo-label. None for an unlabeled patch."""
    annotated_classes: NDArray[np.bool_] | None = None


class PatchLocationSampler:
    """Samples the locations of patches that are `patch_width` pixels wide, using the labels in `device_cache`."""

    def __init__(self, device_cache: DeviceCache, patch_width: int) -> None:
        self._device_cache = device_cache
        self._max_shift = patch_width / 4
        self._get_class_centers = lru_cache(_CENTER_CACHE_SIZE)(self._find_class_centers)

    def sample_labeled_location(
        self, cases: Sequence[CachedCase], rng: np.random.Generator, hard_negatives: Sequence[HardNegative] = ()
    ) -> PatchLocation:
        """Sample a location on the foreground, on a hard negative, or uniformly.

        Args:
            cases: The labeled cases. Each class of a case is equally likely to be the target, whatever its size.
            rng: The step's generator.
            hard_negatives: Mined locations, whose case indices refer to `cases`.

        Returns:
            The location, with its label reader.
        """
        case, slice_index, center, *_ = sample_uniform_location(cases, rng)
        negative_probability = min(_MAX_HARD_NEGATIVE_PROBABILITY, _PROBABILITY_PER_HARD_NEGATIVE * len(hard_negatives))
        if case.slice_indices_by_class and rng.random() < _FOREGROUND_PROBABILITY:
            target_class, slice_indices = _choose_item(case.slice_indices_by_class, rng)
            slice_index = _choose_item(slice_indices, rng)
            centers = self._get_class_centers(case, slice_index, target_class)
            if len(centers):
                center = self._sample_jittered_center(centers, rng)
        elif hard_negatives and rng.random() < negative_probability:
            case_index, slice_index, row, column = _choose_item(hard_negatives, rng)
            case = cases[case_index]
            center = self._sample_jittered_center(np.array([[row, column]]), rng)
        return self._create_labeled_location(case, slice_index, center)

    def sample_boundary_negative(self, cases: Sequence[CachedCase], rng: np.random.Generator) -> PatchLocation:
        """Sample a location just beyond the first or last slice of a class.

        Without these negatives, pseudo-labels gradually extend into the adjacent slices.

        Args:
            cases: The labeled cases.
            rng: The step's generator.

        Returns:
            The location, or a regular labeled location if the sampled class has no such slice.
        """
        fallback = self.sample_labeled_location(cases, rng)
        case = fallback.case
        if not case.slice_indices_by_class:
            return fallback
        target_class, slice_indices = _choose_item(case.slice_indices_by_class, rng)
        max_distance = max(len(slice_indices) // 4, 2)
        candidates = [
            (end_index, end_index + direction * distance)
            for end_index, direction in ((slice_indices[0], -1), (slice_indices[-1], 1))
            for distance in range(1, max_distance + 1)
            if 0 <= end_index + direction * distance < case.slice_count
        ]
        if not candidates:
            return fallback
        end_index, slice_index = _choose_item(candidates, rng)
        centers = self._get_class_centers(case, end_index, target_class)
        if not len(centers):
            return fallback
        return self._create_labeled_location(case, slice_index, self._sample_jittered_center(centers, rng))

    def sample_pseudo_labeled_location(
        self, pseudo_labels: Sequence[PseudoLabel], rng: np.random.Generator
    ) -> PatchLocation:
        """Sample a location in one of `pseudo_labels` with `rng`: on foreground, on removed voxels, or uniformly."""
        pseudo_label: PseudoLabel = _choose_item(pseudo_labels, rng)
        case, slice_index, center, *_ = sample_uniform_location([pseudo_label.case], rng)
        is_foreground = rng.random() < _FOREGROUND_PROBABILITY
        slice_indices = pseudo_label.foreground_slice_indices if is_foreground else pseudo_label.removed_slice_indices
        if slice_indices and (is_foreground or rng.random() < _REMOVED_COMPONENT_PROBABILITY):
            slice_index = _choose_item(slice_indices, rng)
            pixel_indices, class_indices = pseudo_label.get_slice_voxels(slice_index)
            target_indices = pixel_indices[(class_indices > 0) == is_foreground]
            centers = np.column_stack(np.divmod(target_indices, case.resampled_shape[1]))
            if is_foreground:
                centers = self._shift_toward_centroid(centers, centers)
            center = self._sample_jittered_center(centers, rng)
        return PatchLocation(
            case,
            slice_index,
            center,
            pseudo_label.create_dense_label,
            np.ones_like(case.annotated_classes),
        )

    def _create_labeled_location(self, case: CachedCase, slice_index: int, center: NDArray) -> PatchLocation:
        def read_label(*region: slice) -> NDArray[np.uint8]:
            return self._device_cache.get_label(case, region)

        return PatchLocation(case, slice_index, center, read_label, case.annotated_classes)

    def _find_class_centers(self, case: CachedCase, slice_index: int, target_class: int) -> NDArray:
        """Return [N, 2] candidate patch centers for a class in a slice."""
        label = self._device_cache.get_label(case, slice_index)
        points = np.argwhere(label == target_class)
        if not len(points):  # resampling can erase a thin structure from a slice
            return points
        stride = math.ceil(len(points) / _MAX_CENTERS_PER_SLICE)
        return self._shift_toward_centroid(points[::stride], np.argwhere((label > 0) & (label != IGNORE_INDEX)))

    def _shift_toward_centroid(self, points: NDArray, foreground_points: NDArray) -> NDArray:
        """Move each point halfway to the foreground's centroid, limited so that it stays inside its patch."""
        return points + ((foreground_points.mean(axis=0) - points) / 2).clip(-self._max_shift, self._max_shift)

    def _sample_jittered_center(self, centers: NDArray, rng: np.random.Generator) -> NDArray:
        return _choose_item(centers, rng) + rng.uniform(-self._max_shift, self._max_shift, 2)


def sample_uniform_location(cases: Sequence[CachedCase], rng: np.random.Generator) -> PatchLocation:
    """Sample one of `cases`, a slice and a center uniformly with `rng`. The location has no label reader."""
    case = _choose_item(cases, rng)
    return PatchLocation(case, _choose_item(case.annotated_slice_indices, rng), rng.random(2) * case.resampled_shape)


def _choose_item(items: Sequence[Any] | NDArray, rng: np.random.Generator) -> Any:
    return items[int(rng.integers(len(items)))]
