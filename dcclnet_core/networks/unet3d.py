"""The encoder and the decoder of the 3D UNet. Thick slices get 2D levels until the voxels are nearly isotropic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcclnet_core.networks.architecture import Architecture

_BACKGROUND_LOGIT = 2.5


class _PointwiseConv3d(nn.Conv3d):
    """Computes a 1x1x1 convolution as a matrix product. On a CPU, `Conv3d` would lose the channels-last format."""

    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)


def _add_norm_and_activation(convolution: nn.Conv3d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels), nn.ReLU(inplace=True))


def _create_layer(
    in_channels: int, out_channels: int, kernel_depth: int, stride: tuple[int, int, int] = (1, 1, 1)
) -> nn.Sequential:
    padding = (kernel_depth // 2, 1, 1)
    return _add_norm_and_activation(
        nn.Conv3d(in_channels, out_channels, (kernel_depth, 3, 3), stride, padding, bias=False)
    )


class Encoder3d(nn.Module):
    """Halves the in-plane resolution at every level of `architecture`, including the first."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        in_widths = (architecture.channel_count, *architecture.widths[:-1])
        self.stages = nn.ModuleList(
            nn.Sequential(
                _create_layer(in_width, width, kernel_depth, (slice_stride, 2, 2)),
                _create_layer(width, width, kernel_depth),
            )
            for in_width, width, kernel_depth, slice_stride in zip(
                in_widths, architecture.widths, architecture.kernel_depths, architecture.slice_strides, strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map `images` [B, C, D, H, W] to one feature map per level."""
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


class _UpStage3d(nn.Module):
    def __init__(self, coarse_width: int, width: int, kernel_depth: int) -> None:
        super().__init__()
        self.channel_reduction = _add_norm_and_activation(_PointwiseConv3d(coarse_width, width))
        self.skip = _PointwiseConv3d(width, width)
        self.fusion = _create_layer(width, width, kernel_depth)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.fusion(nn.functional.interpolate(self.channel_reduction(coarse), skip.shape[2:]) + self.skip(skip))


class VoxelShuffleDecoder(nn.Module):
    """Decodes to the first level of `architecture`, where each position predicts the logits of its block of voxels."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, kernel_depths = architecture.widths, architecture.kernel_depths
        self.stages = nn.ModuleList(
            _UpStage3d(widths[level + 1], widths[level], kernel_depths[level])
            for level in reversed(range(len(widths) - 1))
        )
        self._block_shape = (architecture.slice_strides[0], 2, 2)
        block_size = math.prod(self._block_shape)
        self.head = _PointwiseConv3d(widths[0], block_size * architecture.class_count, bias=True)
        with torch.no_grad():  # initially predict the background, which is the most frequent class
            self.head.weight.mul_(0.1)
            self.head.get_parameter("bias").zero_()[:block_size] = _BACKGROUND_LOGIT

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Map the encoder's `features` to logits [B, K, D, H, W]."""
        *skips, decoded = features
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            decoded = stage(decoded, skip)
        blocks = self.head(decoded).unflatten(1, (-1, *self._block_shape))  # [B, K, 3 block axes, 3 position axes]
        return blocks.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(6).flatten(4, 5).flatten(2, 3)
