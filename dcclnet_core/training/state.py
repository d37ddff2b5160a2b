"""The mutable state that the trainer shares with its callbacks."""

import copy
from dataclasses import dataclass

from dcclnet_core.networks.unet import UNet
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.train_step import TrainStep
from dcclnet_core.training.validation_state import ValidationState


@dataclass
class TrainingState:
    """Holds a run's networks and optimizers, its position in the budget, and its validation results."""

    train_step: TrainStep
    budget: Budget
    timer: PausableTimer
    validation: ValidationState

    @property
    def selected_step(self) -> int:
        """The step whose weights are exported: the best validated step, or else the current one."""
        return self.validation.best_step or self.budget.step

    def copy_selected_network(self) -> UNet:
        """Return a copy of the inference network with the weights of `selected_step`."""
        network = copy.deepcopy(self.train_step.inference_network)
        if self.validation.best_weights:
            network.load_state_dict(self.validation.best_weights)
        return network
