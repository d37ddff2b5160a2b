"""Intensity augmentation: gamma, bias field, contrast, brightness, blur or sharpening, and noise."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dcclnet_core.runtime.device import Runtime

_MAX_LOG_GAMMA = 0.4
_MAX_LOG_CONTRAST = 0.3
_MAX_BRIGHTNESS = 0.3
_MAX_BLUR = 0.8  # a negative draw sharpens
_MAX_NOISE_STD = 0.15  # a negative draw adds no noise
_LOG_BIAS_FIELD_STD = 0.15


def augment_intensity(images: Tensor, strength: float, rng: np.random.Generator, runtime: Runtime) -> Tensor:
    """Apply random intensity changes. Each patch has separate parameters, which its channels share.

    Args:
        images: [B, C, H, W], on the device of `runtime`.
        strength: Scales all changes. 1 gives the full ranges.
        rng: Draws the parameters. The noise itself comes from torch's generator on the device.
        runtime: The device.

    Returns:
        The augmented images.
    """

    def scale_and_upload(values: NDArray) -> Tensor:
        return runtime.copy_to_device((values * strength).astype(np.float32))

    limits = np.array([_MAX_LOG_GAMMA, _MAX_LOG_CONTRAST, _MAX_BRIGHTNESS, _MAX_BLUR, _MAX_NOISE_STD])
    draws = limits.reshape(-1, 1, 1, 1, 1) * rng.uniform(-1, 1, (len(limits), len(images), 1, 1, 1))
    log_gamma, log_contrast, brightness, blur, noise_std = scale_and_upload(draws)
    control_points = scale_and_upload(rng.normal(0, _LOG_BIAS_FIELD_STD, (len(images), 1, 3, 3)))
    noise = torch.randn_like(images)  # drawn on the device, because it is as large as the batch

    patch_axes = (1, 2, 3)
    minimum = images.amin(patch_axes, keepdim=True)
    mean = images.mean(patch_axes, keepdim=True)
    value_range = images.amax(patch_axes, keepdim=True) - minimum + 1e-3
    bias_field = functional.interpolate(control_points, images.shape[2:], mode="bilinear", align_corners=True).exp()
    images = ((images - minimum) / value_range) ** log_gamma.exp() * value_range * bias_field
    images = (images - images.mean(patch_axes, keepdim=True)) * log_contrast.exp() + mean + brightness
    return torch.addcmul(torch.lerp(images, _apply_box_filter(images), blur), noise, noise_std.clamp(min=0))


def _apply_box_filter(images: Tensor) -> Tensor:
    """Apply a 3x3 mean filter. On a CPU, this is several times as fast as `avg_pool2d`."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    column_sums = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (column_sums[..., :-2] + column_sums[..., 1:-1] + column_sums[..., 2:]) / 9
