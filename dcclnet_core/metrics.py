"""Segmentation metrics: Dice, 95th percentile Hausdorff distance (HD95) and average surface distance (ASD).

Dice is Eq. 8 of the DCCLNet paper, and ASD is Eq. 10.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.io.voxel_counts import count_voxels_by_value


def count_overlap_voxels(
    predicted: NDArray[np.uint8], reference: NDArray[np.uint8], class_count: int
) -> NDArray[np.int64]:
    """Count the voxels of each foreground class in a prediction, in its reference and in their intersection.

    Args:
        predicted: Class indices, with 0 for the background.
        reference: Class indices of the same shape.
        class_count: The number of foreground classes.

    Returns:
        Counts of shape [3, class_count]. The rows are the prediction, the reference and the intersection.
    """
    intersection = predicted * (predicted == reference)
    return np.stack([count_voxels_by_value(indices, class_count) for indices in (predicted, reference, intersection)])


def compute_dice_from_counts(counts: NDArray[np.int64]) -> list[float | None]:
    """Compute the Dice coefficient of each class.

    Args:
        counts: The result of `count_overlap_voxels`, or a sum of such results.

    Returns:
        One value per class. It is None if the class is in neither the prediction nor the reference.
    """
    return [
        2 * intersection_count / (predicted_count + reference_count) if predicted_count + reference_count else None
        for predicted_count, reference_count, intersection_count in counts.T.tolist()
    ]


def compute_surface_distances(
    predicted: NDArray[np.bool_], reference: NDArray[np.bool_], spacing: Sequence[float]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compute the distance from each surface voxel of a mask to the surface of the other mask.

    Args:
        predicted: A nonempty mask.
        reference: A nonempty mask of the same shape.
        spacing: The voxel size along each array axis.

    Returns:
        The prediction-to-reference distances and the reference-to-prediction distances, in the unit of `spacing`.
    """
    from scipy.spatial import KDTree  # It is slow to import, and training needs only Dice.

    predicted_points = _find_surface_voxels(predicted) * spacing
    reference_points = _find_surface_voxels(reference) * spacing
    distances_to_reference = KDTree(reference_points, balanced_tree=False).query(predicted_points)[0]
    distances_to_prediction = KDTree(predicted_points, balanced_tree=False).query(reference_points)[0]
    return distances_to_reference, distances_to_prediction


def compute_hd95_and_asd(
    predicted: NDArray[np.bool_], reference: NDArray[np.bool_], spacing: Sequence[float], *, one_way_asd: bool = False
) -> tuple[float, float]:
    """Compute HD95 and ASD between two masks.

    Args:
        predicted: The predicted mask.
        reference: The reference mask, of the same shape.
        spacing: The voxel size along each array axis.
        one_way_asd: Whether ASD averages only the prediction-to-reference distances. HD95 is always symmetric.

    Returns:
        HD95 and ASD, in the unit of `spacing`. If a mask is empty, both are the length of the image diagonal, which
        exceeds the score of any nonempty prediction.
    """
    if not (predicted.any() and reference.any()):
        diagonal = float(np.linalg.norm(np.multiply(reference.shape, spacing)))
        return diagonal, diagonal
    distances_to_reference, distances_to_prediction = compute_surface_distances(predicted, reference, spacing)
    symmetric_distances = np.concatenate([distances_to_reference, distances_to_prediction])
    asd_distances = distances_to_reference if one_way_asd else symmetric_distances
    return float(np.percentile(symmetric_distances, 95)), float(asd_distances.mean())


def _find_surface_voxels(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the indices of the foreground voxels that share a face with the background or the image border."""
    axes = range(mask.ndim)
    crop_origin = []
    for axis in axes:  # Cropping to the bounding box makes the erosion faster.
        occupied_indices = np.flatnonzero(mask.any(axis=tuple(index for index in axes if index != axis)))
        mask = mask[(slice(None),) * axis + (slice(occupied_indices[0], occupied_indices[-1] + 1),)]
        crop_origin.append(occupied_indices[0])
    padded_mask = np.pad(mask, 1)
    eroded_mask = mask.copy()
    for axis in axes:
        for neighbor_slice in (slice(None, -2), slice(2, None)):
            eroded_mask &= padded_mask[tuple(neighbor_slice if index == axis else slice(1, -1) for index in axes)]
    return np.argwhere(mask & ~eroded_mask) + crop_origin
