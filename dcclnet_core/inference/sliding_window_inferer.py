"""Sliding-window inference with a 3D network, in slabs of slices that are split into tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dcclnet_core.config.recipe import MAX_SLICE_STRIDE
from dcclnet_core.inference.base import CONFIDENT_BACKGROUND_MARGIN, Inferer, compute_background_margins
from dcclnet_core.inference.tta import TTATransform
from dcclnet_core.networks.unet import UNet
from dcclnet_core.preprocessing.pipeline import SliceSource

# Each window has a margin of context, whose predictions are discarded.
_MARGIN_SLICES = 8
_MARGIN_PIXELS = 32
_MAX_TILE_WIDTH = 256
_MIN_PADDED_SIZE = 48
_MIN_PADDED_DEPTH = 2 * MAX_SLICE_STRIDE
_VOXELS_PER_SLAB = 2**22
_SLAB_DEPTH_RANGE = (16, 96)


class SlidingWindowInferer(Inferer):
    """Predicts overlapping windows with a 3D network.

    The scan is first resampled to the network's slice spacing by selecting the nearest slices, as in training. These
    are called planes here. The logits of each slice are interpolated between the two nearest planes.
    """

    context_slice_count = 2 * _MARGIN_SLICES

    def iterate_logits(
        self,
        network: UNet,
        source: SliceSource,
        slice_indices: Sequence[int],
        transforms: Sequence[TTATransform],
        batch_size: int,
    ) -> Iterator[Tensor]:
        """Hold the logits of one slab at a time. `Inferer.iterate_logits` documents the arguments."""
        plane_count = max(
            round(source.slice_count / self._preprocessing.compute_slice_step(source.slice_spacing_mm)), 1
        )
        plane_slice_indices = (2 * np.arange(plane_count) + 1) * source.slice_count // (2 * plane_count)
        positions = ((np.array(slice_indices) + 0.5) * plane_count / source.slice_count - 0.5).clip(0, plane_count - 1)
        max_depth = int(np.clip(_VOXELS_PER_SLAB // math.prod(source.resampled_shape), *_SLAB_DEPTH_RANGE))

        planes, slab_logits, batch = range(0), torch.empty(0), []
        for position in positions.tolist():
            lower, upper = math.floor(position), math.ceil(position)
            if upper not in planes:
                last_position = positions[positions <= lower + max_depth - 1][-1]
                planes = range(lower, math.ceil(last_position) + 1)
                slab_logits = torch.empty(0)  # release the previous slab first
                slab_logits = self._predict_slab(network, source, plane_slice_indices, planes, transforms)
            batch.append(
                torch.lerp(slab_logits[:, lower - planes.start], slab_logits[:, upper - planes.start], position - lower)
            )
            if len(batch) == batch_size:
                yield torch.stack(batch)
                batch = []
        if batch:
            yield torch.stack(batch)

    @torch.no_grad()
    def _predict_slab(
        self,
        network: UNet,
        source: SliceSource,
        plane_slice_indices: NDArray[np.int64],
        planes: range,
        transforms: Sequence[TTATransform],
    ) -> Tensor:
        """Return the [K, len(planes), H, W] logits of `planes`. Plane i is slice `plane_slice_indices[i]`."""
        depth = max(len(planes) + 2 * _MARGIN_SLICES, _MIN_PADDED_DEPTH)
        depth += -depth % MAX_SLICE_STRIDE
        start = max(min(planes.start - _MARGIN_SLICES, len(plane_slice_indices) - depth), 0)
        unique_indices, inverse = np.unique(plane_slice_indices[start : start + depth], return_inverse=True)
        images = self._runtime.copy_to_device(source.read_slices(unique_indices.tolist())[inverse])
        images, (rows, columns) = self._pad_in_plane(images, network.stride, _MIN_PADDED_SIZE)

        padding = max(-len(images) % MAX_SLICE_STRIDE, _MIN_PADDED_DEPTH - len(images))  # only for a scan in one slab
        volume = functional.pad(
            images.transpose(0, 1),
            (0, 0, 0, 0, padding // 2, padding - padding // 2),
            value=self._preprocessing.padding_value,
        )
        first_index = planes.start - start + padding // 2
        output_planes = slice(first_index, first_index + len(planes))

        logits = None
        for (tile_rows, core_rows), (tile_columns, core_columns) in product(
            *(_split_axis(size, network.stride) for size in volume.shape[2:])
        ):
            core = (
                ...,
                output_planes,
                _make_relative(core_rows, tile_rows),
                _make_relative(core_columns, tile_columns),
            )
            tile_logits = self._predict_tile(network, volume[None, ..., tile_rows, tile_columns], core, transforms)
            if logits is None:
                logits = tile_logits.new_empty(len(tile_logits), len(planes), *volume.shape[2:])
            logits[..., core_rows, core_columns] = tile_logits
        assert logits is not None
        return logits[..., rows, columns]

    def _predict_tile(self, network: UNet, tile: Tensor, core: tuple, transforms: Sequence[TTATransform]) -> Tensor:
        """Return the logits of the index `core` of `tile`, summed over `transforms`."""
        logits = self._predict_transformed(network, tile, transforms[0])[core]
        if len(transforms) > 1 and compute_background_margins(logits).min() >= CONFIDENT_BACKGROUND_MARGIN:
            return logits[0] * len(transforms)  # scaled like a sum, because it is interpolated with its neighbors
        for transform in transforms[1:]:
            logits += self._predict_transformed(network, tile, transform)[core]
        return logits[0]


def _split_axis(size: int, stride: int) -> list[tuple[slice, slice]]:
    """Return each tile's range with and without its margins. All bounds are multiples of `stride`, as `size` is."""
    core_size = stride * math.ceil(size / math.ceil(size / _MAX_TILE_WIDTH) / stride)
    return [
        (
            slice(max(start - _MARGIN_PIXELS, 0), min(start + core_size + _MARGIN_PIXELS, size)),
            slice(start, min(start + core_size, size)),
        )
        for start in range(0, size, core_size)
    ]


def _make_relative(core: slice, tile: slice) -> slice:
    """Express `core` relative to the start of `tile`."""
    return slice(core.start - tile.start, core.stop - tile.start)
