"""The training budget in steps or minutes, and the time estimates that let a run end on schedule."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import nn

from dcclnet_core.config.recipe import Recipe
from dcclnet_core.data.cache import CachedCase
from dcclnet_core.inference.tta import InferenceConfig
from dcclnet_core.runtime.timer import PausableTimer

_PROCESS_OVERHEAD_SECONDS = 2.5  # Python starts before the timer does, and torch unloads after it stops
_MARGIN_FRACTION = 0.01
_MAX_MARGIN_SECONDS = 3
_SAFETY_FACTOR = 1.5  # applied to estimated durations
_STEP_HISTORY_LENGTH = 20

_MIN_CHECKPOINT_INTERVAL_SECONDS = 30
_MAX_CHECKPOINT_INTERVAL_SECONDS = 600
_CHECKPOINT_INTERVAL_FRACTION = 0.05  # of the budget
_CHECKPOINT_DUE_FRACTION = 0.9  # of the interval
_CHECKPOINT_BYTES_PER_SECOND = 100e6  # assumed until a checkpoint has been timed
_STORED_TENSORS_PER_PARAMETER = 3  # the weight and up to two optimizer moments

_TIMED_SLICE_COUNTS = {2: 4, 3: 32}  # by spatial_dims; in 3D, a few slices would mostly time their context
_POSTPROCESSING_SECONDS_PER_VOXEL = 1e-8  # for one pass
_MAX_EVALUATION_FRACTION = 0.15  # of the budget, for scoring the held-out cases after training


@dataclass
class TimeEstimates:
    """Holds the expected duration of the work other than steps. Callbacks replace estimates with measurements."""

    slice_seconds: float = 0.0
    """Inference on one slice, without test-time augmentation or post-processing."""
    validation_seconds: float = 0.0
    final_scoring_seconds: float = 0.0
    """The undertraining check, and the scoring of held-out cases after training."""
    checkpoint_seconds: float = 0.0

    @property
    def evaluation_seconds(self) -> float:
        """The duration of the last validation and the final scoring together."""
        return self.validation_seconds + self.final_scoring_seconds


class Budget:
    """Tracks the progress of a run through its budget, and decides what there is still time for.

    Args:
        recipe: Gives the budget, as `steps` or as `minutes`.
        timer: The run's timer, including the time of earlier starts.
        step: The number of completed steps.
        progress: The completed fraction of the schedules, from 0 to 1.
    """

    def __init__(self, recipe: Recipe, timer: PausableTimer, step: int = 0, progress: float = 0.0) -> None:
        self.step = step
        self.progress = progress
        self.estimates = TimeEstimates()
        self._recipe = recipe
        self._timer = timer
        self._last_step_end_seconds = timer.get_elapsed_seconds()
        self._recent_step_seconds: deque[float] = deque(maxlen=_STEP_HISTORY_LENGTH)

    @property
    def step_seconds(self) -> float:
        """The mean duration of the recent steps, or 0 before the first."""
        return fmean(self._recent_step_seconds or [0.0])

    @property
    def total_seconds(self) -> float:
        """The budget in seconds. For a budget of steps, it is a low estimate."""
        if self._recipe.minutes:
            return 60 * self._recipe.minutes
        return (self._recipe.steps or 0) * min(self._recent_step_seconds, default=0.0)

    @property
    def remaining_seconds(self) -> float:
        """The expected time until the run ends."""
        if self._recipe.steps:
            return (self._recipe.steps - self.step) * self.step_seconds + self.estimates.evaluation_seconds
        return max(self.total_seconds - self._timer.get_elapsed_seconds(), 0.0)

    def is_exhausted(self) -> bool:
        """Return whether training must end. It is false before the first step."""
        if self._recipe.steps:
            return self.step >= self._recipe.steps
        return self.step > 0 and (self.progress >= 1 or not self.has_time_for(self.step_seconds))

    def has_time_for(self, seconds: float) -> bool:
        """Return whether `seconds` of work end before the deadline.

        It is always true for a budget of steps, so that timing cannot affect the result of such a run.
        """
        if self._recipe.steps:
            return True
        return self._timer.get_elapsed_seconds() + _SAFETY_FACTOR * seconds < self._compute_deadline_seconds()

    def record_step(self, step_seconds: float) -> None:
        """Count a step that took `step_seconds`, and advance `progress`.

        For a budget of minutes, the remaining progress shrinks in proportion to the remaining time, so that the
        schedules end at the deadline even if the deadline moves.
        """
        self.step += 1
        self._recent_step_seconds.append(step_seconds)
        start_seconds = self._last_step_end_seconds
        end_seconds = self._last_step_end_seconds = self._timer.get_elapsed_seconds()
        if self._recipe.steps:
            self.progress = self.step / self._recipe.steps
            return
        deadline_seconds = self._compute_deadline_seconds()
        if end_seconds >= deadline_seconds:
            self.progress = 1.0
        else:
            self.progress += (1 - self.progress) * (end_seconds - start_seconds) / (deadline_seconds - start_seconds)

    def is_checkpoint_due(self, age_seconds: float, upcoming_seconds: float) -> bool:
        """Return whether a checkpoint `age_seconds` old would be too old after `upcoming_seconds` and a save."""
        checkpoint_seconds = self.estimates.checkpoint_seconds
        if age_seconds < 2 * checkpoint_seconds:  # on a very slow disk, training still gets half of the time
            return False
        interval_seconds = max(_MIN_CHECKPOINT_INTERVAL_SECONDS, _CHECKPOINT_INTERVAL_FRACTION * self.total_seconds)
        interval_seconds = min(interval_seconds, _MAX_CHECKPOINT_INTERVAL_SECONDS)
        expected_age_seconds = age_seconds + _SAFETY_FACTOR * (upcoming_seconds + checkpoint_seconds)
        return expected_age_seconds > _CHECKPOINT_DUE_FRACTION * interval_seconds

    def _compute_deadline_seconds(self) -> float:
        """Return the timer reading by which the last step must end."""
        margin_seconds = min(_MARGIN_FRACTION * self.total_seconds, _MAX_MARGIN_SECONDS)
        reserved_seconds = _SAFETY_FACTOR * (self.estimates.evaluation_seconds + self.estimates.checkpoint_seconds)
        return self.total_seconds - _PROCESS_OVERHEAD_SECONDS - margin_seconds - reserved_seconds


@dataclass(frozen=True)
class InferenceSpeed:
    """Holds the seconds per slice of a single forward pass, and of full inference with TTA and post-processing."""

    single_pass_seconds: float
    full_seconds: float


def measure_inference_speed(
    predict_slices: Callable[[Sequence[int]], object],
    case: CachedCase,
    spatial_dims: int,
    config: InferenceConfig,
    timer: PausableTimer,
) -> InferenceSpeed:
    """Time inference on the first slices of a case.

    Args:
        predict_slices: Runs a single forward pass on the slices of `case` with the given indices.
        case: A representative case.
        spatial_dims: The number of spatial axes of the network.
        config: Gives the number of TTA transforms and post-processing passes, whose cost is extrapolated.
        timer: The run's timer.

    Returns:
        The time per slice.
    """
    slice_indices = range(min(case.slice_count, _TIMED_SLICE_COUNTS[spatial_dims]))
    min_seconds = math.inf
    for _ in range(2):  # the first call also loads the device's kernels
        start_seconds = timer.get_elapsed_seconds()
        predict_slices(slice_indices)
        min_seconds = min(min_seconds, timer.get_elapsed_seconds() - start_seconds)
    slice_seconds = min_seconds / len(slice_indices)
    postprocessed_voxel_count = config.postprocessing.pass_count * math.prod(case.shape[1:])
    postprocessing_seconds = postprocessed_voxel_count * _POSTPROCESSING_SECONDS_PER_VOXEL
    return InferenceSpeed(slice_seconds, len(config.tta.transforms) * slice_seconds + postprocessing_seconds)


def estimate_durations(
    speed: InferenceSpeed,
    networks: nn.Module,
    budget_seconds: float,
    *,
    validation_slice_count: int,
    training_slice_count: int,
    evaluation_slice_count: int,
) -> TimeEstimates:
    """Estimate the duration of the work other than steps, before any of it has been timed.

    Args:
        speed: The measured inference speed.
        networks: The module whose parameters each checkpoint stores.
        budget_seconds: The total budget, which limits the time that is reserved for the held-out cases.
        validation_slice_count: The number of slices in one validation.
        training_slice_count: The number of slices in the undertraining check.
        evaluation_slice_count: The number of slices in the held-out cases that are scored after training.

    Returns:
        The initial estimates.
    """
    held_out_seconds = min(evaluation_slice_count * speed.full_seconds, _MAX_EVALUATION_FRACTION * budget_seconds)
    checkpoint_bytes = _STORED_TENSORS_PER_PARAMETER * sum(parameter.nbytes for parameter in networks.parameters())
    return TimeEstimates(
        slice_seconds=speed.single_pass_seconds,
        validation_seconds=validation_slice_count * speed.full_seconds,
        final_scoring_seconds=training_slice_count * speed.single_pass_seconds + held_out_seconds,
        checkpoint_seconds=checkpoint_bytes / _CHECKPOINT_BYTES_PER_SECOND,
    )
