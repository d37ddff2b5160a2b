"""Uncertainty estimation, from the disagreement between a prediction and predictions at other scales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from dcclnet_core.inference.base import compute_slice_batch_size, rescale_source
from dcclnet_core.inference.segmenter import Segmenter
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.preprocessing.pipeline import PreprocessedScan, SliceSource, resize_nearest

_SCALES = 0.8, 1.25
_NEIGHBORHOOD_SHAPE = 3, 17, 17  # slices, rows and columns


@dataclass(frozen=True)
class Uncertainty:
    """Holds the estimated error of a prediction."""

    expected_error: float
    """One minus the soft Dice against the rescaled predictions, averaged over classes. It is 1 for an empty label."""
    error_percent_map: NDArray[np.uint8]
    """[Z, H, W] at the resampled size: the probability in percent that each voxel's label is wrong."""


def estimate_uncertainty(labels: NDArray[np.uint8], scan: PreprocessedScan, segmenter: Segmenter) -> Uncertainty:
    """Compare a prediction with the mean probabilities at two other scales.

    Args:
        labels: [Z, H, W] post-processed class indices, in the orientation of `scan`.
        scan: The scan that was segmented.
        segmenter: The segmenter that predicted `labels`.

    Returns:
        The expected error, and a map of where it lies.
    """
    model = segmenter.model
    class_count = model.architecture.class_count
    labels = resize_nearest(labels, scan.resampled_shape)
    if model.inference_config.postprocessing.pass_count and labels.any():
        # Post-processing would remove distant foreground anyway, so it does not count as uncertainty.
        region_mask = ndimage.maximum_filter(labels > 0, _NEIGHBORHOOD_SHAPE)
    else:
        region_mask = np.ones(labels.shape, bool)

    error_percent_map = np.zeros_like(labels)
    soft_counts, soft_intersections = np.zeros(class_count), np.zeros(class_count)
    slice_indices = np.flatnonzero(region_mask.any(axis=(1, 2)))
    batch_size = compute_slice_batch_size(scan.shape[1:], scan.resampled_shape)
    batches = _iterate_probabilities(scan.slice_source, slice_indices.tolist(), batch_size, segmenter)
    for index, batch_probabilities in enumerate(batches):
        batch = slice_indices[index * batch_size : (index + 1) * batch_size]
        probabilities = batch_probabilities.cpu().numpy()
        label_probabilities = np.take_along_axis(probabilities, labels[batch][:, None], axis=1)[:, 0]
        error_percent_map[batch] = np.where(region_mask[batch], np.rint(100 * (1 - label_probabilities)), 0)
        soft_counts += np.einsum("nkhw,nhw->k", probabilities, region_mask[batch].astype(np.float32))
        soft_intersections += np.bincount(labels[batch].ravel(), label_probabilities.ravel(), class_count)

    voxel_counts = np.append(0, count_voxels_by_value(labels, class_count - 1))
    # An absent class is not scored if it was also absent from a labeled scan.
    min_volumes = dict(enumerate(model.reference_statistics.min_volumes_mm3, 1))
    scored_classes = [index for index in range(1, class_count) if voxel_counts[index] or min_volumes.get(index) != 0]
    dice = (2 * soft_intersections / (soft_counts + voxel_counts).clip(1))[scored_classes]
    return Uncertainty(1 - float(dice.mean()) if labels.any() else 1.0, error_percent_map)


def _iterate_probabilities(
    source: SliceSource, slice_indices: Sequence[int], batch_size: int, segmenter: Segmenter
) -> Iterator[Tensor]:
    """Yield batches of probabilities that are averaged over `_SCALES`, with one TTA transform at each scale."""
    transforms = segmenter.model.inference_config.tta.transforms
    logits_by_scale = [
        segmenter.inferer.iterate_logits(
            segmenter.network,
            rescale_source(source, [max(round(scale * size), 1) for size in source.resampled_shape]),
            slice_indices,
            [transforms[index % len(transforms)]],
            batch_size,
        )
        for index, scale in enumerate(_SCALES, 1)
    ]
    for batches in zip(*logits_by_scale, strict=True):
        resized_batches = [
            functional.interpolate(logits, source.resampled_shape, mode="bilinear") for logits in batches
        ]
        yield torch.stack([logits.softmax(dim=1) for logits in resized_batches]).mean(dim=0)
