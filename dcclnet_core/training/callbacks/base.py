"""The interface between the trainer and its callbacks."""

from typing import Any, NamedTuple

from torch import Tensor

from dcclnet_core.inference.base import Inferer
from dcclnet_core.training.sampling.base import Batch
from dcclnet_core.training.state import TrainingState


class StepResult(NamedTuple):
    """Describes a completed step: its zero-based index, its batch, and its losses, which are still on the device."""

    step: int
    batch: Batch
    losses: dict[str, Tensor]


class Callback:
    """Performs periodic work in the training loop. Subclasses override only the hooks that they need."""

    def before_step(self, state: TrainingState, inferer: Inferer) -> None:
        """Run before the batch of step `state.budget.step` is sampled."""

    def after_step(self, state: TrainingState, inferer: Inferer, result: StepResult) -> None:
        """Run after a step has been counted in `state.budget`."""

    def after_last_step(self, state: TrainingState) -> None:
        """Run once the loop has finished or stopped. The last checkpoint is saved in this hook."""

    def before_export(self, state: TrainingState, inferer: Inferer) -> None:
        """Run between the last checkpoint and the export of the model. A resumed run does not see its changes."""

    def state_dict(self) -> dict[str, Any]:
        """Return the top-level checkpoint entries that this callback needs for an exact resume."""
        return {}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore the entries of `state_dict` from a complete checkpoint."""
