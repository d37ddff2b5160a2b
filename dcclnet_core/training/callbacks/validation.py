"""Periodic validation, which selects the weights to export."""

from collections.abc import Sequence

from dcclnet_core.data.cache import CachedCase
from dcclnet_core.inference.base import Inferer
from dcclnet_core.planning.plan import Plan
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.training.callbacks.base import Callback
from dcclnet_core.training.callbacks.checkpoint import Checkpointer
from dcclnet_core.training.callbacks.progress import ProgressReporter
from dcclnet_core.training.state import TrainingState
from dcclnet_core.training.validator import Validator


class ValidationCallback(Callback):
    """Scores the inference network on `cases` when validation is due, and once more before the export.

    Args:
        plan: Gives the sizes from which the validation interval is computed.
        cases: The validation cases. If it is empty, the callback does nothing.
        validator: Computes the Dice.
        checkpointer: Saves first if the last checkpoint would become too old during a validation.
        progress_reporter: Reports pending losses and checks for divergence before each validation.
        on_event: Receives a `validation` event for each result.
    """

    def __init__(
        self,
        plan: Plan,
        cases: Sequence[CachedCase],
        validator: Validator,
        checkpointer: Checkpointer,
        progress_reporter: ProgressReporter,
        on_event: EventCallback,
    ) -> None:
        self._cases = cases
        self._validator = validator
        self._checkpointer = checkpointer
        self._progress_reporter = progress_reporter
        self._on_event = on_event
        self._batch_size = plan.setup.batch_size
        pixel_count = len(plan.inference_config.tta.transforms) * sum(case.pixel_count for case in cases)
        self._validation_patch_count = pixel_count // plan.setup.patch_pixel_count

    def before_step(self, state: TrainingState, inferer: Inferer) -> None:
        """Validate if it is due and the budget has time for it and one more step."""
        budget = state.budget
        is_due = state.validation.is_due(
            budget.step,
            budget.progress,
            batch_size=self._batch_size,
            validation_patch_count=self._validation_patch_count,
        )
        if is_due and budget.has_time_for(budget.estimates.validation_seconds + budget.step_seconds):
            self._checkpointer.save_if_due(state, budget.estimates.validation_seconds)
            self._validate(state)

    def before_export(self, state: TrainingState, inferer: Inferer) -> None:
        """Validate the last weights. No checkpoint has this result, so a stop cannot change the final selection."""
        if self._cases:
            self._validate(state)

    def _validate(self, state: TrainingState) -> None:
        self._progress_reporter.flush_and_check_divergence(state)
        network, budget = state.train_step.inference_network, state.budget
        start_seconds = state.timer.get_elapsed_seconds()
        dice = self._validator.compute_mean_dice(network, self._cases)
        budget.estimates.validation_seconds = state.timer.get_elapsed_seconds() - start_seconds
        message = f"Step {budget.step}  validation Dice {dice:.3f}"
        self._on_event(Event("validation", message, {"step": budget.step, "dice": dice}))
        state.validation = state.validation.add_result(budget.step, budget.progress, dice, network)
