"""Slice-wise inference with a 2D network, in batches of slices."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dcclnet_core.inference.base import CONFIDENT_BACKGROUND_MARGIN, Inferer, compute_background_margins
from dcclnet_core.inference.tta import TTATransform
from dcclnet_core.networks.unet import UNet
from dcclnet_core.preprocessing.pipeline import SliceSource

_MIN_PADDED_SIZE = 64


class SliceInferer(Inferer):
    """Predicts whole slices with a 2D network."""

    def iterate_logits(
        self,
        network: UNet,
        source: SliceSource,
        slice_indices: Sequence[int],
        transforms: Sequence[TTATransform],
        batch_size: int,
    ) -> Iterator[Tensor]:
        """Run one forward pass per batch and transform. `Inferer.iterate_logits` documents the arguments."""
        for start in range(0, len(slice_indices), batch_size):
            batch_indices = slice_indices[start : start + batch_size]
            images = self._preprocessing.read_with_neighbors(source.read_slices, batch_indices, source.slice_count)
            yield self._compute_logits(network, self._runtime.copy_to_device(images), transforms)

    @torch.no_grad()
    def _compute_logits(self, network: UNet, images: Tensor, transforms: Sequence[TTATransform]) -> Tensor:
        min_size = 0 if self._preprocessing.slice_size else _MIN_PADDED_SIZE
        padded, (rows, columns) = self._pad_in_plane(images, network.stride, min_size)
        padded = self._runtime.convert_memory_format(padded)
        logits = self._predict_transformed(network, padded, transforms[0])
        if len(transforms) > 1:
            # Most slices of a long scan are clearly background, and need no TTA.
            may_be_foreground = compute_background_margins(logits) < CONFIDENT_BACKGROUND_MARGIN
            indices = may_be_foreground.flatten(1).any(dim=1).nonzero()[:, 0]
            if len(indices):
                selection = slice(None) if len(indices) == len(logits) else indices  # a slice avoids copies
                for transform in transforms[1:]:
                    logits[selection] += self._predict_transformed(network, padded[selection], transform)
        return logits[..., rows, columns]
