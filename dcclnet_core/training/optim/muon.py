"""The Muon optimizer (Jordan et al., 2024) for convolutions: Nesterov momentum with orthogonalized updates."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_ITERATION_COUNT = 4
_MAX_NORM_GROWTH = 4  # over hours, updates proportional to the norm would grow it without bound
_MAX_NORM_KEY = "longest"  # as stored in checkpoints


class Muon(torch.optim.Optimizer):
    """Scales each update to `lr` times its weight's norm, which suits pretrained layers of very different scales.

    Args:
        weights: The [out, in, ...] weights of dense convolutions.
        momentum: The decay of the gradients' moving average.
    """

    # With this flag, GradScaler sets `grad_scale` and `found_inf` around each step, without a host sync.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, weights: Iterable[Tensor], momentum: float) -> None:
        super().__init__(weights, {"lr": 0.0, "momentum": momentum})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {
                "momentum": torch.zeros_like(weight),
                _MAX_NORM_KEY: _MAX_NORM_GROWTH * weight.detach().norm(),
            }

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the weights from their gradients. `closure` is ignored."""
        (group,) = self.param_groups
        weights, momentum, learning_rate = group["params"], group["momentum"], group["lr"]
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["momentum"] for weight in weights]
        max_norms = [self.state[weight][_MAX_NORM_KEY] for weight in weights]
        if hasattr(self, "found_inf"):  # after an overflow, neither the weights nor their momentum may change
            is_finite = self.found_inf == 0
            pairs = zip(torch._foreach_div(gradients, self.grad_scale), velocities, strict=True)
            gradients = [gradient.where(is_finite, velocity) for gradient, velocity in pairs]
            learning_rate = learning_rate * is_finite  # a branch on this tensor would wait for the device
        torch._foreach_lerp_(velocities, gradients, 1 - momentum)
        nesterov_updates = [update.movedim(1, -1) for update in torch._foreach_lerp(gradients, velocities, momentum)]
        norms = torch.stack(torch._foreach_norm(weights))
        updates = _orthogonalize([update.flatten(1) for update in nesterov_updates], (learning_rate * norms).unbind())
        torch._foreach_sub_(
            weights,
            [
                matrix.view(update.shape).movedim(-1, 1)
                for matrix, update in zip(updates, nesterov_updates, strict=True)
            ],
        )
        torch._foreach_mul_(weights, (torch.stack(max_norms) / norms).clamp(max=1).unbind())


def _orthogonalize(matrices: Sequence[Tensor], norms: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalize each matrix to about its given norm. Gram matrices of equal size are iterated in one batch."""
    indices_by_rank = defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_rank[min(matrix.shape)].append(index)
    results = list(matrices)
    for rank, indices in indices_by_rank.items():
        grams = torch.stack(
            [
                matrix @ matrix.T if len(matrix) == rank else matrix.T @ matrix
                for matrix in (results[index] for index in indices)
            ]
        )
        scales = torch.stack([norms[index] for index in indices])[:, None, None] / rank**0.5
        for index, root in zip(indices, _compute_inverse_square_roots(grams) * scales, strict=True):
            matrix = matrices[index]
            results[index] = root @ matrix if len(matrix) == rank else matrix @ root
    return results


def _compute_inverse_square_roots(grams: Tensor) -> Tensor:
    """Approximate the inverse square roots of [N, R, R] Gram matrices by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    traces = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-14
    grams, roots = grams / traces, traces.rsqrt()
    for iteration in range(_ITERATION_COUNT):
        factors = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic)
        factors.diagonal(dim1=1, dim2=2).add_(linear)
        roots = factors @ roots if iteration else factors * roots
        if iteration < _ITERATION_COUNT - 1:
            grams = factors @ grams @ factors
    return roots
