"""The preview image: the current prediction on one slice, drawn over the scan."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.inference.base import Inferer
from dcclnet_core.networks.unet import UNet
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.training.callbacks.base import Callback, StepResult
from dcclnet_core.training.state import TrainingState
from dcclnet_core.utils.atomic_io import write_atomically
from dcclnet_core.visualization import create_label_overlay, normalize_brightness, transform_for_display

_IMAGE_SIZE_PIXELS = 256
_MIN_INTERVAL_SECONDS = 3
_MAX_TIME_FRACTION = 0.01
_CANDIDATE_DEPTH_OFFSETS = (0, -0.15, 0.15)  # as fractions of the slice count


class PreviewWriter(Callback):
    """Writes the preview periodically. It shows a validation or unlabeled scan if there is one, else a labeled scan.

    Args:
        path: The PNG file to write.
        cache: The preprocessed scans.
        cases: The cached cases by role, in the order of `report`.
        report: Gives the grid of the displayed scan.
        classes: Gives the overlay colors.
    """

    def __init__(
        self,
        path: Path,
        cache: SliceCache,
        cases: Mapping[Role, Sequence[CachedCase]],
        report: DatasetReport,
        classes: Sequence[LabelClass],
    ) -> None:
        role = next(role for role in (Role.VALIDATION, Role.UNLABELED, Role.LABELED) if cases.get(role))
        self._path = path
        self._cache = cache
        self._classes = classes
        self._case = cases[role][0]
        self._slice_indices = _select_candidate_slices(self._case, cases[Role.LABELED])
        self._grid = next(summary.grid for summary in report.cases if summary.grid and summary.case.role is role)
        self._next_write_seconds = -math.inf

    def after_step(self, state: TrainingState, inferer: Inferer, result: StepResult) -> None:
        """Write the preview if it is due. The interval grows with the time that a preview takes."""
        start_seconds = state.timer.get_elapsed_seconds()
        if start_seconds < self._next_write_seconds:
            return
        self._write_image(state.train_step.inference_network, inferer)
        duration_seconds = state.timer.get_elapsed_seconds() - start_seconds
        self._next_write_seconds = start_seconds + max(duration_seconds / _MAX_TIME_FRACTION, _MIN_INTERVAL_SECONDS)

    def before_export(self, state: TrainingState, inferer: Inferer) -> None:
        """Write the preview of the weights that are exported."""
        self._write_image(state.copy_selected_network(), inferer)

    def _write_image(self, network: UNet, inferer: Inferer) -> None:
        images = self._cache.read(self._case, "image", self._slice_indices)
        labels, _ = inferer.predict_labels(
            network,
            self._cache.create_slice_source(self._case),
            self._case.resampled_shape,
            self._slice_indices,
            disable_tta=True,
        )
        index = np.count_nonzero(labels, axis=(1, 2)).argmax()
        overlay = create_label_overlay(normalize_brightness(images[index, 0]), labels[index], self._classes)
        image = transform_for_display(overlay, self._grid, _IMAGE_SIZE_PIXELS, is_resized=True)
        with suppress(OSError), write_atomically(self._path) as temporary_path:  # a preview must not fail the run
            image.save(temporary_path, compress_level=1)


def _select_candidate_slices(case: CachedCase, labeled_cases: Sequence[CachedCase]) -> list[int]:
    """Select slices at the depth with the most classes: in `case` if it has labels, else in `labeled_cases`."""
    if case.class_presence.any():
        return [int(_find_depth_with_most_classes(case) * case.slice_count)]
    depth = np.median([_find_depth_with_most_classes(labeled_case) for labeled_case in labeled_cases])
    positions = (depth + np.array(_CANDIDATE_DEPTH_OFFSETS)) * case.slice_count
    return sorted({int(position) for position in positions.clip(0, case.slice_count - 1)})


def _find_depth_with_most_classes(case: CachedCase) -> float:
    """Return the depth as a fraction of the slice count."""
    class_counts = case.class_presence.sum(axis=1)
    slice_indices = np.flatnonzero(class_counts == class_counts.max())
    return (slice_indices[len(slice_indices) // 2] + 0.5) / case.slice_count
