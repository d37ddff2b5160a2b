"""Schedules of the learning rate, the loss weights and the EMA decays."""

import math
from typing import NamedTuple

from dcclnet_core.config.recipe import Recipe

_RAMP_STAGE_COUNT = 200  # one every 150 of the paper's 30,000 steps
_DECAY_POWER = 0.9
_INITIAL_WARMUP_FACTOR = 0.05
_EMA_HORIZON_FRACTION = 0.05  # of the steps so far


class ScheduleValues(NamedTuple):
    """Holds the scheduled values of one step.

    Attributes:
        learning_rate: The rate after linear warmup and polynomial decay.
        lambda_1: The weight of Eqs. 1 and 3.
        lambda_2: The weight of Eq. 6.
        teacher_decay: The lambda of Eq. 2, for the consistency teacher.
        ema_decay: The decay of the EMA network for weight averaging and pseudo-labeling.
    """

    learning_rate: float
    lambda_1: float
    lambda_2: float
    teacher_decay: float
    ema_decay: float


def compute_stage_index(progress: float, stage_count: int) -> int:
    """Return which of `stage_count` equal stages contains `progress`, a fraction from 0 to 1."""
    return math.floor(progress * stage_count + 1e-9)  # rounding must not move an exact boundary to the previous stage


def compute_schedule_values(recipe: Recipe, step: int, progress: float) -> ScheduleValues:
    """Evaluate the schedules of `recipe` at `step` and `progress`, the completed fraction of the steps or time."""
    ramp_up = math.exp(-5 * (1 - compute_stage_index(progress, _RAMP_STAGE_COUNT) / _RAMP_STAGE_COUNT) ** 2)
    warmup_factor = min(_INITIAL_WARMUP_FACTOR + progress / recipe.warm_up, 1) if recipe.warm_up else 1
    return ScheduleValues(
        learning_rate=recipe.learning_rate * (1 - progress) ** _DECAY_POWER * warmup_factor,
        lambda_1=recipe.consistency_weight * ramp_up,
        lambda_2=recipe.consistency_weight * ramp_up * recipe.cross_factor,
        teacher_decay=min(recipe.teacher_decay, 1 - 1 / (step + 1)),
        ema_decay=max(1 - 1 / (_EMA_HORIZON_FRACTION * (step + 1)), 0),
    )
