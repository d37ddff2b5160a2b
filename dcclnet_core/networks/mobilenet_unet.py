"""The lightweight UNet's parts: a MobileNetV4 encoder that can load ImageNet weights, and a small decoder."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcclnet_core.networks.stored_keys import StoredKeyModule

_WIDTHS = (32, 32, 64, 96)  # at strides 2 to 16
_DECODER_WIDTHS = (64, 32, 16)
_BACKGROUND_LOGIT = 2.5


def _create_encoder_layer(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    *,
    groups: int = 1,
    has_relu: bool = True,
    norm_name: str = "bn",
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    nn.init.normal_(convolution.weight, std=(2 * groups / (out_channels * kernel_size**2)) ** 0.5)
    layers = {
        "conv": convolution,
        norm_name: nn.BatchNorm2d(out_channels),
        "act": nn.ReLU(inplace=True) if has_relu else nn.Identity(),
    }
    return nn.Sequential(OrderedDict(layers))


class _InvertedBottleneck(nn.Module):
    """Implements a universal inverted bottleneck. A kernel size of 0 omits that depthwise convolution."""

    def __init__(
        self, in_channels: int, start_kernel_size: int, expanded_channels: int, middle_kernel_size: int, stride: int = 1
    ) -> None:
        super().__init__()
        self.dw_start = (
            _create_encoder_layer(in_channels, in_channels, start_kernel_size, groups=in_channels, has_relu=False)
            if start_kernel_size
            else nn.Identity()
        )
        self.pw_exp = _create_encoder_layer(in_channels, expanded_channels, 1)
        self.dw_mid = (
            _create_encoder_layer(
                expanded_channels, expanded_channels, middle_kernel_size, stride, groups=expanded_channels
            )
            if middle_kernel_size
            else nn.Identity()
        )
        self.pw_proj = _create_encoder_layer(expanded_channels, _WIDTHS[-1], 1, has_relu=False)
        self.is_residual = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        output = self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(features))))
        return output + features if self.is_residual else output


class MobileNetEncoder(nn.Module):
    """Implements MobileNetV4-small without its last stages, which have most of its weights and too low a resolution.

    Its parameter names and outputs equal timm's. Importing timm would take longer than segmenting a scan.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.conv_stem, self.bn1, _ = _create_encoder_layer(channel_count, 32, 3, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _create_encoder_layer(32, expanded_channels, 3, 2, norm_name="bn1"),
                _create_encoder_layer(expanded_channels, width, 1, norm_name="bn1"),
            )
            for expanded_channels, width in ((32, 32), (96, 64))
        )
        middle_blocks = (_InvertedBottleneck(96, 0, 192, 3) for _ in range(4))
        self.blocks.append(
            nn.Sequential(
                _InvertedBottleneck(64, 5, 192, 5, stride=2), *middle_blocks, _InvertedBottleneck(96, 3, 384, 0)
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map `images` [B, C, H, W] to feature maps at strides 2, 4, 8 and 16."""
        features = [self.bn1(self.conv_stem(images)).relu_()]
        for block in self.blocks:
            features.append(block(features[-1]))
        return features


def _create_decoder_layer(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _UpStage(StoredKeyModule):
    def __init__(self, coarse_width: int, skip_width: int, width: int) -> None:
        super().__init__()
        self.channel_reduction = _create_decoder_layer(coarse_width, width, 1)
        self.skip = nn.Conv2d(skip_width, width, 1, bias=False)
        self.fusion = _create_decoder_layer(width, width, 3)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.fusion(nn.functional.interpolate(self.channel_reduction(coarse), skip.shape[2:]) + self.skip(skip))


class PixelShuffleDecoder(nn.Module):
    """Decodes to half resolution, where each position predicts the `class_count` logits of 2x2 pixels."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        widths = zip((_WIDTHS[-1], *_DECODER_WIDTHS), _WIDTHS[-2::-1], _DECODER_WIDTHS, strict=False)
        self.stages = nn.ModuleList(_UpStage(*stage) for stage in widths)
        self.head = nn.Conv2d(_DECODER_WIDTHS[-1], 4 * class_count, 3, padding=1)
        with torch.no_grad():  # initially predict the background, which is the most frequent class
            self.head.weight.mul_(0.1)
            self.head.get_parameter("bias").zero_()[:4] = _BACKGROUND_LOGIT

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Map the encoder's `features` to logits [B, K, H, W]."""
        *skips, decoded = features
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            decoded = stage(decoded, skip)
        return nn.functional.pixel_shuffle(self.head(decoded), 2)
