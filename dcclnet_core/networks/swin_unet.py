"""The Swin-UNet for cross teaching with the UNet, built from timm's Swin Transformer blocks."""

from typing import cast

import torch
from timm.models.swin_transformer import SwinTransformer, SwinTransformerStage, WindowAttention
from torch import Tensor, nn

from dcclnet_core.networks.stored_keys import StoredKeyModule

INPUT_SIZE = 224
_PATCH_SIZE = 4
_WIDTHS = (96, 192, 384, 768)
_HEAD_COUNTS = (3, 6, 12, 24)
_DEPTH = 2
_MAX_DROP_PATH = 0.2


class _DecoderStage(StoredKeyModule):
    """Upsamples to the resolution of encoder stage `level`, fuses its skip connection, and applies Swin blocks."""

    def __init__(self, level: int) -> None:
        super().__init__()
        width = _WIDTHS[level]
        resolution = INPUT_SIZE // _PATCH_SIZE // 2**level
        drop_path_rates = torch.linspace(0, _MAX_DROP_PATH, _DEPTH * len(_WIDTHS), device="cpu").view(-1, _DEPTH)[level]
        self.expand = nn.Linear(2 * width, 4 * width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.skip_fusion = nn.Linear(2 * width, width)
        self.blocks = SwinTransformerStage(
            width,
            width,
            (resolution, resolution),
            _DEPTH,
            downsample=False,
            num_heads=_HEAD_COUNTS[level],
            drop_path=drop_path_rates.tolist(),
        ).blocks

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        upsampled = self.norm(pixel_shuffle_tokens(self.expand(coarse), 2))
        return self.blocks(self.skip_fusion(torch.cat([upsampled, skip], dim=-1)))


class _PixelHead(StoredKeyModule):
    """Expands each token to 4x4 pixels of the same width, applies layer norm, and classifies each pixel."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, _PATCH_SIZE**2 * width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, class_count, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Compute `classifier(norm(expand(tokens)))` without materializing the normalized features.

        The per-pixel features are the step's largest tensor. Only their variance is nonlinear, so the other operations
        are folded into the weights.
        """
        expand = self.expand.weight.unflatten(0, (_PATCH_SIZE**2, -1))  # [16, C, C]
        centered_weights = expand - expand.mean(dim=1, keepdim=True)

        def project_to_pixels(weights: Tensor) -> Tensor:
            return nn.functional.linear(tokens, weights.flatten(0, 1)).unflatten(-1, (_PATCH_SIZE**2, -1))

        norms = torch.linalg.vector_norm(project_to_pixels(centered_weights), dim=-1, keepdim=True, dtype=torch.float32)
        scales = (norms.square() / tokens.shape[-1] + self.norm.eps).rsqrt()  # [B, H, W, 16, 1]
        logits = project_to_pixels((self.classifier.weight * self.norm.weight) @ centered_weights) * scales
        return pixel_shuffle_tokens(logits + self.classifier(self.norm.bias), _PATCH_SIZE)


class SwinUNet(nn.Module):
    """Implements Swin-UNet with a Swin-T encoder, for `channel_count` inputs and `class_count` outputs."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.encoder = SwinTransformer(
            img_size=INPUT_SIZE,
            in_chans=3 * channel_count,
            num_classes=0,
            depths=(_DEPTH,) * len(_WIDTHS),
            num_heads=_HEAD_COUNTS,
            drop_path_rate=_MAX_DROP_PATH,
        )
        self.decoder = nn.ModuleList(_DecoderStage(level) for level in range(len(_WIDTHS) - 1))  # finest first
        self.norm = nn.LayerNorm(_WIDTHS[0])
        self.head = _PixelHead(_WIDTHS[0], class_count)
        for module in (*self.decoder.modules(), self.head.expand):
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def set_fused_attention(self, fused: bool) -> None:
        """Enable fused attention if `fused` is true. Only CUDA's kernel gives the position biases their gradients."""
        for module in self.modules():
            if isinstance(module, WindowAttention):
                module.fused_attn = fused  # type: ignore[misc]  # final only for TorchScript

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [B, C, H, W] to logits [B, K, H, W], resizing to and from `INPUT_SIZE`."""
        rgb_images = _resize_images(images, (INPUT_SIZE, INPUT_SIZE)).repeat_interleave(3, dim=1)
        return _resize_images(self._compute_logits(rgb_images).permute(0, 3, 1, 2), (images.shape[2], images.shape[3]))

    def _compute_logits(self, rgb_images: Tensor) -> Tensor:
        tokens = self.encoder.patch_embed(rgb_images)  # [B, 56, 56, 96]
        skips = []
        for layer in self.encoder.layers:
            stage = cast(SwinTransformerStage, layer)
            skips.append(stage.downsample(tokens))
            tokens = stage.blocks(skips[-1])
        tokens = self.encoder.norm(tokens)
        for level in reversed(range(len(self.decoder))):
            tokens = self.decoder[level](tokens, skips[level])
        return self.head(self.norm(tokens))


def pixel_shuffle_tokens(tokens: Tensor, factor: int) -> Tensor:
    """Rearrange `tokens` [B, H, W, f*f*C] or [B, H, W, f*f, C] to [B, f*H, f*W, C], where f is `factor`."""
    batch, height, width = tokens.shape[:3]
    pixels = tokens.reshape(batch, height, width, factor, factor, -1).transpose(2, 3)
    return pixels.reshape(batch, height * factor, width * factor, -1)


def _resize_images(images: Tensor, shape: tuple[int, int]) -> Tensor:
    return images if images.shape[2:] == shape else nn.functional.interpolate(images, shape, mode="bilinear")
