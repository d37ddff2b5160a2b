"""The planner's rules for 3D networks: the patch size, and each level's kernel and stride."""

import math

import numpy as np

from dcclnet_core.config.recipe import MAX_SLICE_STRIDE
from dcclnet_core.networks.architecture import Architecture, ArchitectureName

_WIDTHS = (16, 32, 64, 96)
_VOXELS_PER_PATCH = 32 * 48 * 48
_DEPTH_RANGE = (2 * MAX_SLICE_STRIDE, 64)
_WIDTH_RANGE = (48, 128)
# A level strides across slices, and convolves across them, up to these ratios of slice spacing to pixel spacing.
_MAX_ANISOTROPY_FOR_STRIDE = 1 / 1.4
_MAX_ANISOTROPY_FOR_KERNEL = 2.1


def select_patch_size_3d(depth: float, width: float, network_stride: int) -> tuple[int, int]:
    """Fit a patch to the voxel budget, keeping its proportions.

    Args:
        depth: The number of slices that would contain the foreground and some context.
        width: The same for rows and columns, in pixels.
        network_stride: The in-plane downsampling factor of the network.

    Returns:
        The depth and the width, each divisible by the network's stride along that axis.
    """
    scale = min((_VOXELS_PER_PATCH / (depth * width**2)) ** (1 / 3), 1)
    patch_depth = int(np.clip(MAX_SLICE_STRIDE * round(scale * depth / MAX_SLICE_STRIDE), *_DEPTH_RANGE))
    patch_width = network_stride * round(min(math.sqrt(_VOXELS_PER_PATCH / patch_depth), width) / network_stride)
    return patch_depth, int(np.clip(patch_width, *_WIDTH_RANGE))


def create_architecture_3d(channel_count: int, class_count: int, anisotropy: float) -> Architecture:
    """Describe a 3D UNet whose levels are 2D until their voxels are nearly isotropic.

    Args:
        channel_count: The number of input channels.
        class_count: The number of classes, including the background.
        anisotropy: The slice spacing divided by the pixel spacing of the network's input.

    Returns:
        The architecture. Every level halves the in-plane resolution.
    """
    strides: list[int] = []
    kernel_depths = []
    for _ in _WIDTHS:
        anisotropy /= 2
        is_strided = anisotropy <= _MAX_ANISOTROPY_FOR_STRIDE and math.prod(strides) < MAX_SLICE_STRIDE
        strides.append(2 if is_strided else 1)
        anisotropy *= strides[-1]
        kernel_depths.append(3 if anisotropy <= _MAX_ANISOTROPY_FOR_KERNEL else 1)
    return Architecture(
        channel_count,
        class_count,
        _WIDTHS,
        dropout=(),
        name=ArchitectureName.UNET_3D,
        spatial_dims=3,
        slice_strides=tuple(strides),
        kernel_depths=tuple(kernel_depths),
    )
