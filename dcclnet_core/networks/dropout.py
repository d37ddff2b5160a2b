"""Element-wise dropout that is also fast on a CPU."""

import torch
from torch import Tensor, nn

_INT16_VALUE_COUNT = 2**16


class Dropout(nn.Module):
    """Behaves like `nn.Dropout(rate)`. On a CPU, where sampling dominates, one 64-bit draw masks four elements."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return features
        if features.device.type != "cpu":
            return nn.functional.dropout(features, self.rate)
        element_count = features.numel()
        bits = torch.empty((element_count + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        mask = torch.empty_like(features)
        draws = bits.as_strided(mask.shape, mask.stride())  # in the memory order of `features`
        mask.copy_(draws.ge_(round(self.rate * _INT16_VALUE_COUNT) - _INT16_VALUE_COUNT // 2))
        return features * mask.div_(1 - self.rate)
