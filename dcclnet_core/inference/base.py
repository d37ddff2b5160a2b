"""The base class of inferers, which apply a network to a whole scan in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from dcclnet_core.inference.postprocessing import CONFIDENCE_PER_LOGIT
from dcclnet_core.inference.tta import IDENTITY_TRANSFORM, TTAConfig, TTATransform
from dcclnet_core.networks.unet import UNet
from dcclnet_core.preprocessing.pipeline import PreprocessingConfig, SliceSource, resize_nearest
from dcclnet_core.runtime.device import Runtime

CONFIDENT_BACKGROUND_MARGIN = 4  # in logits, which is odds of 55 to 1
_PIXELS_PER_BATCH = 2 * 512**2


class Prediction(NamedTuple):
    """Holds the predicted labels of a scan, before post-processing unless stated otherwise."""

    labels: NDArray[np.uint8]
    """[Z, H, W] class indices."""
    confidence: NDArray[np.uint8]
    """[Z, H, W] margins over the background's logit, in units of 1 / `CONFIDENCE_PER_LOGIT`."""


def compute_slice_batch_size(output_shape: Sequence[int], resampled_shape: Sequence[int]) -> int:
    """Return the slices per batch of logits, which have `resampled_shape` and are then resized to `output_shape`."""
    return max(_PIXELS_PER_BATCH // max(math.prod(resampled_shape), math.prod(output_shape) // 2), 1)


class Inferer(ABC):
    """Runs networks that were trained with `preprocessing`, using `tta`. The caller moves them to `runtime`."""

    context_slice_count = 0
    """The additional slices that the network must process to predict a range of slices."""

    def __init__(self, preprocessing: PreprocessingConfig, tta: TTAConfig, runtime: Runtime) -> None:
        self._preprocessing = preprocessing
        self._tta = tta
        self._runtime = runtime

    @abstractmethod
    def iterate_logits(
        self,
        network: UNet,
        source: SliceSource,
        slice_indices: Sequence[int],
        transforms: Sequence[TTATransform],
        batch_size: int,
    ) -> Iterator[Tensor]:
        """Run a network with test-time augmentation.

        Args:
            network: The network, in evaluation mode.
            source: The preprocessed scan.
            slice_indices: The slices to predict, in ascending order.
            transforms: The transforms to apply. A region that is clearly background under the first gets only that.
            batch_size: The number of slices in each batch but the last.

        Yields:
            [N, K, *source.resampled_shape] float32 logits. At foreground voxels, they are summed over `transforms`.
        """

    def predict_labels(
        self,
        network: UNet,
        source: SliceSource,
        output_shape: Sequence[int],
        slice_indices: Sequence[int] | None = None,
        *,
        disable_tta: bool = False,
        logit_offsets: NDArray[np.float32] | None = None,
    ) -> Prediction:
        """Predict the labels of a scan.

        Args:
            network: The network. It is run in evaluation mode, and left unchanged.
            source: The preprocessed scan.
            output_shape: The rows and columns of the result.
            slice_indices: The slices to predict, in ascending order, or None for all.
            disable_tta: Whether to use only the identity transform.
            logit_offsets: [K] values to subtract from the logits before the argmax.

        Returns:
            The prediction, with one slice per index.
        """
        output_shape = tuple(output_shape)
        if slice_indices is None:
            slice_indices = range(source.slice_count)
        labels = np.empty((len(slice_indices), *output_shape), np.uint8)
        confidence = np.empty_like(labels)
        batch_size = compute_slice_batch_size(output_shape, source.resampled_shape)
        transforms = [IDENTITY_TRANSFORM] if disable_tta else self._tta.transforms
        with evaluation_mode(network):
            for index, logits in enumerate(self.iterate_logits(network, source, slice_indices, transforms, batch_size)):
                if logit_offsets is not None:
                    logits = logits - self._runtime.copy_to_device(logit_offsets)[:, None, None]
                # Slices of a fixed size are resized back after the argmax instead, as in the paper.
                if self._preprocessing.slice_size is None and logits.shape[2:] != output_shape:
                    logits = functional.interpolate(logits, output_shape, mode="bilinear")
                max_logits, class_indices = logits.max(dim=1)
                margins = max_logits.sub_(logits[:, 0]).mul_(CONFIDENCE_PER_LOGIT / len(transforms)).clamp_(max=255)
                batch = slice(index * batch_size, (index + 1) * batch_size)
                labels[batch] = resize_nearest(class_indices.to(torch.uint8).cpu().numpy(), output_shape)
                confidence[batch] = resize_nearest(margins.to(torch.uint8).cpu().numpy(), output_shape)
        return Prediction(labels, confidence)

    def _pad_in_plane(self, images: Tensor, stride: int, min_size: int) -> tuple[Tensor, tuple[slice, slice]]:
        """Pad [N, C, H, W] to multiples of `stride`, and return the result with the rows and columns of `images`."""
        height, width = images.shape[2:]
        row_padding, column_padding = (max(-size % stride, min_size - size) for size in (height, width))
        top, left = row_padding // 2, column_padding // 2
        padding = left, column_padding - left, top, row_padding - top
        if self._preprocessing.ct_window:  # padding a tight crop with air would be unlike any uncropped CT
            padded = functional.pad(images, padding, mode="replicate")
        else:
            padded = functional.pad(images, padding, value=self._preprocessing.padding_value)
        return padded, (slice(top, top + height), slice(left, left + width))

    def _predict_transformed(self, network: UNet, images: Tensor, transform: TTATransform) -> Tensor:
        """Transform the last two axes of `images`, run the network, and apply the inverse transform to the logits."""
        rotation_count, is_flipped = transform
        # The transform is reduced to one flip and a transposition, because each flip or rotation copies all logits.
        flip_axes = []
        if rotation_count in (2, 3):
            flip_axes.append(-2)
        if (rotation_count in (1, 2)) != is_flipped:
            flip_axes.append(-1)
        is_transposed = rotation_count % 2 == 1
        if flip_axes:
            images = images.flip(flip_axes)
        if is_transposed:
            images = images.mT
        with self._runtime.autocast():
            logits = network(self._runtime.convert_memory_format(images)).float()
        if is_transposed:
            logits = logits.mT
        return logits.flip(flip_axes) if flip_axes else logits


def compute_background_margins(logits: Tensor) -> Tensor:
    """Return by how much the background's logit exceeds all others, for `logits` [N, K, ...]."""
    return logits[:, 0] - logits[:, 1:].amax(dim=1)


def rescale_source(source: SliceSource, shape: Sequence[int]) -> SliceSource:
    """Return `source` with each slice resized to `shape` by bilinear interpolation."""
    if tuple(shape) == tuple(source.resampled_shape):
        return source

    def read_slices(slice_indices: list[int]) -> NDArray[np.float32]:
        images = torch.from_numpy(source.read_slices(slice_indices))
        return functional.interpolate(images, tuple(shape), mode="bilinear").numpy()

    return source._replace(read_slices=read_slices, resampled_shape=tuple(shape))


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode, and restore its previous mode on exit."""
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)
