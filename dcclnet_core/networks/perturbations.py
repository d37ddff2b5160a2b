"""The feature and input perturbations of the paper's Sections 3.2.1 and 3.3, and the auxiliary decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcclnet_core.networks.architecture import Architecture
from dcclnet_core.networks.factory import build_decoder


class FeatureNoise(nn.Module):
    """Multiplies features by uniform noise from 1 - `amplitude` to 1 + `amplitude`, shared by the whole batch."""

    def __init__(self, amplitude: float) -> None:
        super().__init__()
        self.amplitude = amplitude

    def forward(self, features: Tensor) -> Tensor:
        return features * torch.empty_like(features[:1]).uniform_(1 - self.amplitude, 1 + self.amplitude)


class FeatureDrop(nn.Module):
    """Zeroes each position whose channel mean reaches gamma times its image's maximum, for a uniform random gamma."""

    def __init__(self, min_threshold: float, max_threshold: float) -> None:
        super().__init__()
        self.min_threshold = min_threshold
        self.max_threshold = max_threshold

    def forward(self, features: Tensor) -> Tensor:
        gamma = torch.empty((), device=features.device).uniform_(self.min_threshold, self.max_threshold)
        activity = features.detach().mean(dim=1, keepdim=True).float()  # [B, 1, ...]
        keep_mask = activity < gamma * activity.amax(dim=tuple(range(2, activity.ndim)), keepdim=True)
        return features * keep_mask.to(features.dtype)


class AuxiliaryDecoder(nn.Module):
    """Applies `perturbation` to each encoder feature map, followed by a separate decoder of `architecture`."""

    def __init__(self, perturbation: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.perturbation = perturbation
        self.decoder = build_decoder(architecture)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.decoder([self.perturbation(level) for level in features])


def add_input_noise(images: Tensor, noise_std: float) -> Tensor:
    """Add the teacher's input noise to `images`: Gaussian with `noise_std`, clipped at two standard deviations."""
    return images + noise_std * torch.randn_like(images).clamp_(-2, 2)
