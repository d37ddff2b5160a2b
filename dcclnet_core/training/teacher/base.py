"""The interface of a teacher, which provides training targets for unlabeled scans."""

from typing import Any, Protocol

from torch import Tensor

from dcclnet_core.inference.base import Inferer
from dcclnet_core.training.callbacks.budget import Budget


class Teacher(Protocol):
    """Provides targets for unlabeled scans, either within each step or between steps.

    `compute_targets` and `after_step` are part of the step and may be captured in a CUDA graph. They must use fixed
    shapes, must not synchronize with the host, and must keep all changing state in tensors.
    """

    def before_step(self, budget: Budget, inferer: Inferer) -> None:
        """Do host-side work that `budget` has time for, such as pseudo-labeling a scan with `inferer`."""

    def compute_targets(self, unlabeled_images: Tensor) -> Tensor | None:
        """Return the logits [U, K, H, W] for Eq. 3 on `unlabeled_images` [U, C, H, W], or None to omit that loss."""

    def after_step(self, decay: Tensor) -> None:
        """Update the teacher after the optimizer step. `decay` is the scheduled lambda of Eq. 2."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state for an exact resume, except for network weights, which `TrainStep` stores."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""


class NullTeacher:
    """Implements `Teacher` with methods that do nothing. Other teachers override the methods that they need."""

    def before_step(self, budget: Budget, inferer: Inferer) -> None:
        """Do nothing."""

    def compute_targets(self, unlabeled_images: Tensor) -> Tensor | None:
        """Return None, which omits the loss of Eq. 3."""
        return None

    def after_step(self, decay: Tensor) -> None:
        """Do nothing."""

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ignore `state`."""
