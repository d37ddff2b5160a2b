"""Spatial augmentation. Affine transforms are drawn on the host and applied to a whole batch on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dcclnet_core.config.recipe import Recipe

_ROTATION_90 = np.array([[0, -1], [1, 0]])
_FLIPS = (np.diag([-1, 1]), np.diag([1, -1]))


@dataclass(frozen=True)
class AugmentationConfig:
    """Gives the ranges of the random affine transform of each patch. Each range is symmetric around zero."""

    max_rotation_degrees: float
    use_flips: bool
    """Whether half of the patches are flipped left to right."""
    max_log_scale: float = 0.25
    """The limit of the isotropic scaling, as a natural logarithm."""
    max_log_stretch: float = 0.08
    """The limit of the additional scaling of each axis, as a natural logarithm."""

    def compute_crop_width(self, patch_width: int) -> int:
        """Return the even width in pixels of a square that contains a `patch_width` patch at any angle and scale."""
        max_extent = math.exp(self.max_log_scale + self.max_log_stretch) * math.sqrt(2)
        return 2 * math.ceil(patch_width * max_extent / 2)


def sample_patch_transforms(
    config: AugmentationConfig, count: int, patch_width: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Draw a random rotation, scaling, flip and subpixel shift for each patch.

    Args:
        config: The ranges to draw from.
        count: The number of patches.
        patch_width: The side length of a patch in pixels.
        rng: The step's generator.

    Returns:
        [count, 3, 2] matrices that map a patch's row vector (x, y, 1) to (x, y) in its crop, whose width is
        `config.compute_crop_width(patch_width)`. Both coordinate systems range from -1 to 1.
    """
    angles = np.radians(rng.uniform(-1, 1, count) * config.max_rotation_degrees)
    rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)
    log_scales = rng.uniform(-config.max_log_scale, config.max_log_scale, (count, 1, 1))
    scales = np.exp(log_scales + rng.uniform(-config.max_log_stretch, config.max_log_stretch, (count, 2, 1)))
    if config.use_flips:
        scales[rng.random(count) < 0.5, 0] *= -1
    shifts = rng.uniform(-1, 1, (count, 1, 2))
    transforms = np.concatenate([rotations * scales * patch_width, shifts], axis=1)
    return (transforms / config.compute_crop_width(patch_width)).astype(np.float32)


def sample_slice_transform(recipe: Recipe, aspect_ratio: float, rng: np.random.Generator) -> NDArray[np.float32]:
    """Draw the paper's augmentation: a 90-degree rotation with a flip, a small rotation, or the identity.

    Args:
        recipe: Gives the probabilities and the maximum angle.
        aspect_ratio: The slice's width over its height, before it was resized to a square.
        rng: The step's generator.

    Returns:
        A [2, 3] matrix from output to input coordinates, as `affine_grid` takes it.
    """
    draw = rng.random()
    flip_probability = recipe.flip_probability or 0
    matrix = np.eye(2)
    if draw < flip_probability:
        matrix = np.linalg.matrix_power(_ROTATION_90, int(rng.integers(4))) @ _FLIPS[rng.integers(2)]
    elif draw < flip_probability + recipe.rotate_probability:
        angle = math.radians(rng.integers(-recipe.rotate_degrees, recipe.rotate_degrees))
        cosine, sine = math.cos(angle), math.sin(angle)
        # The cached slice is already square. The correction makes this equal to rotating before resizing.
        matrix = np.array([[cosine, -sine / aspect_ratio], [sine * aspect_ratio, cosine]])
    return np.hstack([matrix, np.zeros((2, 1))]).astype(np.float32)


def apply_affine_transforms(images: Tensor, labels: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """Resample a batch by nearest-neighbor interpolation, with zero padding.

    Args:
        images: [B, C, H, W].
        labels: [L, H, W], for the first L images.
        transforms: [B, 2, 3], from `sample_slice_transform`.

    Returns:
        The transformed images, and the transformed labels as int64.
    """
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)

    def resample(batch: Tensor) -> Tensor:
        return functional.grid_sample(batch, grid[: len(batch)], mode="nearest", align_corners=False)

    return resample(images), resample(labels[:, None].float())[:, 0].to(torch.int64)
