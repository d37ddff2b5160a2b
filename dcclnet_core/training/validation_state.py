"""The validation schedule, and the record of the best validated weights."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dcclnet_core.data.cache import CachedCase
from dcclnet_core.messages import Message
from dcclnet_core.networks.unet import UNet
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.training.optim.schedules import compute_stage_index
from dcclnet_core.utils.codec import stored_keys

_MAX_VALIDATION_COUNT = 150  # one every 200 of the paper's 30,000 steps
# Training on a patch costs about three forward passes, so this limits validation to a tenth of the computation.
_TRAINED_PER_VALIDATED_PATCH = 10 / 3
_MAX_TIME_FRACTION = 0.15  # of the remaining budget, for one validation


@stored_keys("last_step", "last_progress", "last_dice", "best_step", "best_dice", "best_weights", case_count="cases")
@dataclass(frozen=True)
class ValidationState:
    """Records the latest and the best validation of a run. It is part of each checkpoint."""

    case_count: int
    """The number of validation cases in use, counted from the first."""
    last_step: int = 0
    last_progress: float = 0.0
    last_dice: float | None = None
    best_step: int = 0
    best_dice: float | None = None
    best_weights: dict[str, Tensor] | None = None

    def is_due(self, step: int, progress: float, *, batch_size: int, validation_patch_count: int) -> bool:
        """Decide whether to validate. Time is not an input, so a budget of steps always validates at the same steps.

        Args:
            step: The number of completed steps.
            progress: The completed fraction of the run.
            batch_size: The number of patches per step.
            validation_patch_count: The pixels of one validation, in patches. If it is 0, validation is never due.

        Returns:
            Whether a new stage of the schedule has begun and enough patches were trained since the last validation.
        """
        trained_patch_count = (step - self.last_step) * batch_size
        if validation_patch_count == 0 or trained_patch_count < _TRAINED_PER_VALIDATED_PATCH * validation_patch_count:
            return False
        last_stage_index = compute_stage_index(self.last_progress, _MAX_VALIDATION_COUNT)
        return compute_stage_index(progress, _MAX_VALIDATION_COUNT) > last_stage_index

    def add_result(self, step: int, progress: float, dice: float, network: UNet) -> "ValidationState":
        """Return the state after `network` scored `dice` at `step` and `progress`. A tie selects the later weights."""
        state = replace(self, last_step=step, last_progress=progress, last_dice=dice)
        if dice < (self.best_dice or 0.0):
            return state
        return replace(state, best_step=step, best_dice=dice, best_weights=copy.deepcopy(network.state_dict()))


def compute_validation_case_count(
    cases: Sequence[CachedCase], slice_seconds: float, remaining_seconds: float, on_event: EventCallback
) -> int:
    """Limit the number of validation cases, so that most of the time is spent on training.

    Args:
        cases: All validation cases.
        slice_seconds: The duration of full inference on one slice.
        remaining_seconds: The remaining budget, or infinity for a budget of steps.
        on_event: Receives a warning if some cases are excluded.

    Returns:
        The number of cases to use.
    """
    required_seconds = sum(case.slice_count for case in cases) * slice_seconds
    available_seconds = _MAX_TIME_FRACTION * remaining_seconds
    if required_seconds <= available_seconds:
        return len(cases)
    case_count = int(len(cases) * available_seconds / required_seconds)
    message = Message(
        "Warning: the budget leaves time for only {case_count} of {total_count} validation cases.",
        case_count=case_count,
        total_count=len(cases),
    )
    on_event(Event("warning", message))
    return case_count
