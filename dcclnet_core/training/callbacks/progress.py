"""Progress events and divergence detection."""

import math

import torch
from torch import Tensor

from dcclnet_core.errors import EngineError
from dcclnet_core.inference.base import Inferer
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.training_result import format_duration
from dcclnet_core.training.callbacks.base import Callback, StepResult
from dcclnet_core.training.state import TrainingState

_REPORTS_PER_RUN = 100
_MIN_INTERVAL_SECONDS = 2
_MAX_INTERVAL_SECONDS = 20


class ProgressReporter(Callback):
    """Accumulates losses on the device, and periodically sends their means to `on_event`."""

    def __init__(self, on_event: EventCallback) -> None:
        self._on_event = on_event
        self._pending_losses: list[dict[str, Tensor]] = []
        self._last_report_seconds = -math.inf

    def after_step(self, state: TrainingState, inferer: Inferer, result: StepResult) -> None:
        """Record the step's losses, and report if the interval has elapsed."""
        self._pending_losses.append(result.losses)
        interval_seconds = state.budget.total_seconds / _REPORTS_PER_RUN
        interval_seconds = min(max(interval_seconds, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        if state.timer.get_elapsed_seconds() - self._last_report_seconds >= interval_seconds:
            self._flush(state)

    def flush_and_check_divergence(self, state: TrainingState) -> None:
        """Report the pending losses, and check the weights of `state`. This synchronizes with the device.

        Raises:
            EngineError: The loss or the weights are not finite.
        """
        self._flush(state)
        if not state.train_step.has_finite_weights():
            raise _create_divergence_error(state.budget.step)

    def _flush(self, state: TrainingState) -> None:
        if not self._pending_losses:
            return
        losses = {
            name: torch.stack([step_losses[name] for step_losses in self._pending_losses]).mean().item()
            for name in self._pending_losses[0]
        }
        self._pending_losses.clear()
        self._last_report_seconds = state.timer.get_elapsed_seconds()
        budget, validation_dice = state.budget, state.validation.last_dice
        if not math.isfinite(losses["total"]):
            raise _create_divergence_error(budget.step)
        terms_text = ", ".join(f"{name} {loss:.3g}" for name, loss in losses.items() if name != "total")
        dice_text = "" if validation_dice is None else f"  validation Dice {validation_dice:.3f}"
        message = (
            f"Step {budget.step} ({budget.progress:.0%})  loss {losses['total']:.3f} ({terms_text}){dice_text}  "
            f"{format_duration(budget.remaining_seconds)} left"
        )
        details = {
            "step": budget.step,
            "progress": budget.progress,
            "losses": losses,
            "validation_dice": validation_dice,
            "seconds_left": round(budget.remaining_seconds, 1),
        }
        self._on_event(Event("progress", message, details))


def _create_divergence_error(step: int) -> EngineError:
    return EngineError(
        "training-diverged",
        "The loss or the weights were no longer finite at step {step}. Any checkpoint and model saved before that "
        "are intact. {hint}",
        step=step,
        hint=ErrorHint.STABILIZE_TRAINING,
    )
