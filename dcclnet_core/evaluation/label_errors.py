"""Detect label errors (swapped classes or a translation) by comparing a reference label with a prediction."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.geometry.grid import Grid
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass

# An error is reported only if correcting it gives at least this mean Dice, and at least this increase.
_MIN_DICE_AFTER_SWAP = 0.5
_MIN_DICE_GAIN_FROM_SWAP = 0.3
_MIN_DICE_AFTER_SHIFT = 0.65
_MIN_DICE_GAIN_FROM_SHIFT = 0.15


def detect_label_error(
    predicted: NDArray[np.uint8], reference: NDArray[np.uint8], classes: Sequence[LabelClass], grid: Grid
) -> str:
    """Test whether swapping two classes of a reference, or translating it, makes it agree with a prediction.

    Args:
        predicted: Class indices of shape [Z, Y, X].
        reference: Class indices of the same shape. Voxels with `IGNORE_INDEX` are excluded.
        classes: The foreground classes, in the order of their indices.
        grid: The grid of both arrays.

    Returns:
        A clause that describes the suspected error, or an empty string if there is none.
    """
    reference_points = np.argwhere((reference > 0) & (reference != IGNORE_INDEX))
    predicted_points = np.argwhere((predicted > 0) & (reference != IGNORE_INDEX))
    if not (len(reference_points) and len(predicted_points)):
        return ""
    class_count = len(classes) + 1  # This includes the background.
    reference_indices = reference[tuple(reference_points.T)]
    predicted_indices = predicted[tuple(predicted_points.T)]
    reference_counts = np.bincount(reference_indices, minlength=class_count)
    dice_denominators = reference_counts[:, None] + np.bincount(predicted_indices, minlength=class_count)

    def compute_dice_matrix(shift: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return Dice as [reference class, predicted class] after translating the reference by `shift` voxels."""
        shifted_points = reference_points + shift
        is_inside = ((shifted_points >= 0) & (shifted_points < reference.shape)).all(axis=1)
        rows = reference_indices[is_inside].astype(int)
        columns = predicted[tuple(shifted_points[is_inside].T)]
        confusion_matrix = np.bincount(class_count * rows + columns, minlength=class_count**2)
        return 2 * confusion_matrix.reshape(class_count, class_count) / dice_denominators.clip(1)

    dice = compute_dice_matrix(np.zeros(3, int))
    present_indices = np.flatnonzero(reference_counts)
    for first_index, second_index in combinations(present_indices.tolist(), 2):
        original_dice = (dice[first_index, first_index] + dice[second_index, second_index]) / 2
        swapped_dice = (dice[first_index, second_index] + dice[second_index, first_index]) / 2
        if swapped_dice >= max(_MIN_DICE_AFTER_SWAP, original_dice + _MIN_DICE_GAIN_FROM_SWAP):
            return f"{classes[first_index - 1].display_name} and {classes[second_index - 1].display_name} look swapped"

    centroid_offsets = [
        predicted_points[predicted_indices == index].mean(axis=0)
        - reference_points[reference_indices == index].mean(axis=0)
        for index in present_indices
        if index in predicted_indices
    ]
    shift = np.rint(np.median(centroid_offsets or [np.zeros(3)], axis=0)).astype(int)
    original_dice = dice[present_indices, present_indices].mean()
    shifted_dice = compute_dice_matrix(shift)[present_indices, present_indices].mean()
    if shifted_dice >= max(_MIN_DICE_AFTER_SHIFT, original_dice + _MIN_DICE_GAIN_FROM_SHIFT):
        distance = np.linalg.norm(grid.direction_matrix * grid.spacing @ shift[::-1])
        unit = "mm" if grid.has_geometry else "voxels"
        return f"it looks shifted by about {distance:.0f} {unit}"
    return ""
