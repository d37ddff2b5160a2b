"""The UNet, which is the only network that is exported for inference, and the paper's 2D encoder and decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from dcclnet_core.networks.dropout import Dropout
from dcclnet_core.networks.stored_keys import StoredKeyModule


def _create_conv_layers(in_channels: int, out_channels: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    # Batch norm cancels this bias, so its gradient is zero and is not worth computing.
    convolution.get_parameter("bias").requires_grad_(False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.LeakyReLU(inplace=True)]


def _create_conv_block(in_channels: int, out_channels: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(
        *_create_conv_layers(in_channels, out_channels),
        Dropout(dropout),
        *_create_conv_layers(out_channels, out_channels),
    )


class Encoder(nn.Module):
    """Implements the paper's encoder for `channel_count` inputs, with one level per entry of `widths` and `dropout`."""

    def __init__(self, channel_count: int, widths: Sequence[int], dropout: Sequence[float]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            _create_conv_block(in_channels, out_channels, rate)
            for (in_channels, out_channels), rate in zip(pairwise([channel_count, *widths]), dropout, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map `images` [B, C, H, W] to one feature map per level, finest first."""
        features: list[Tensor] = []
        for level in self.levels:
            features.append(level(nn.functional.max_pool2d(features[-1], 2) if features else images))
        return features


class _UpStage(StoredKeyModule):
    def __init__(self, coarse_width: int, width: int) -> None:
        super().__init__()
        self.channel_reduction = nn.Conv2d(coarse_width, width, 1)
        self.block = _create_conv_block(2 * width, width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        upsampled = nn.functional.interpolate(
            self.channel_reduction(coarse), skip.shape[2:], mode="bilinear", align_corners=True
        )
        return self.block(torch.cat([skip, upsampled.to(skip.dtype)], dim=1))  # CUDA's autocast upsamples in float32


class Decoder(nn.Module):
    """Implements the paper's decoder for an encoder of `widths`, with `class_count` outputs."""

    def __init__(self, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_UpStage(coarse, width) for coarse, width in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], class_count, 3, padding=1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Map the encoder's `features` to logits [B, K, H, W]."""
        *skips, decoded = features
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            decoded = stage(decoded, skip)
        return self.head(decoded)


class UNet(nn.Module):
    """Combines an encoder and a decoder. `stride` is the encoder's in-plane downsampling factor."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, stride: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.stride = stride

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [B, C, ...] to logits [B, K, ...] of the same spatial size."""
        return self.decoder(self.encoder(images))
