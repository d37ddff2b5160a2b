"""The EMA teacher (mean teacher): the weight update of Eq. 2, and the consistency targets of Eq. 3.

The default recipe's EMA teacher predicts pseudo-labels instead; see `pseudo_labeler.py`.
"""

import torch
from torch import Tensor

from dcclnet_core.networks.dcclnet import DCCLNet
from dcclnet_core.networks.perturbations import add_input_noise
from dcclnet_core.training.teacher.base import NullTeacher


@torch.no_grad()
def update_ema_weights(ema_weights: list[Tensor], student_weights: list[Tensor], decay: Tensor) -> None:
    """Apply Eq. 2 in place: `ema_weights` = `decay` * `ema_weights` + (1 - `decay`) * `student_weights`."""
    # torch's EMA helper takes the decay only as a number, which would make the host wait for the device.
    torch._foreach_add_(ema_weights, torch._foreach_mul(torch._foreach_sub(student_weights, ema_weights), 1 - decay))


class ConsistencyTeacher(NullTeacher):
    """Predicts noisy copies of the unlabeled patches with an exponential moving average of the student.

    The teacher network stays in training mode, so it applies dropout and keeps separate batch norm statistics.

    Args:
        networks: Holds the student as `unet`, and the teacher network as `teacher`.
        noise_std: The standard deviation of the input noise.
    """

    def __init__(self, networks: DCCLNet, noise_std: float) -> None:
        assert networks.teacher is not None, "the networks were created without a consistency teacher"
        self._network = networks.teacher
        self._student = networks.unet
        self._noise_std = noise_std

    @torch.no_grad()
    def compute_targets(self, unlabeled_images: Tensor) -> Tensor:
        """Return the teacher's logits [U, K, H, W] for `unlabeled_images` [U, C, H, W] with noise added."""
        return self._network(add_input_noise(unlabeled_images, self._noise_std))

    def after_step(self, decay: Tensor) -> None:
        """Move the teacher's parameters toward the student's by Eq. 2, with `decay` as lambda."""
        update_ema_weights(list(self._network.parameters()), list(self._student.parameters()), decay)
