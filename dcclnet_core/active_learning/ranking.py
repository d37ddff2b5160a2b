"""Active learning query strategies: uncertainty sampling with diversity, and representative (core-set) sampling."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Diversity affects only this many ranks, which is more than a user corrects in one round.
_MAX_DIVERSIFIED_COUNT = 200
# Selecting a scan multiplies the priority of the same patient's scans by this factor.
_SAME_PATIENT_FACTOR = 0.4
# A scan loses this fraction of its priority if its thumbnail is identical to that of a selected scan.
_SIMILARITY_PENALTY = 0.3
# Coverage is estimated on at most this many scans, which bounds the size of the similarity matrix.
_MAX_COVERAGE_SAMPLE_COUNT = 500


def rank_by_expected_error(
    errors: Sequence[float], patients: Sequence[str], thumbnails: NDArray[np.float32]
) -> list[int]:
    """Rank scans by descending expected error, with a diversity penalty.

    Each greedy selection lowers the priority of the same patient's scans and of scans with similar thumbnails.

    Args:
        errors: The expected error (1 - Dice) of each scan.
        patients: The normalized patient ID of each scan.
        thumbnails: One thumbnail per scan, of unit norm, or all zeros if the scan is unreadable.

    Returns:
        The indices of all scans, in rank order.
    """
    scan_count = len(errors)
    descriptors = thumbnails.reshape(scan_count, -1)
    patient_ids = np.array(patients)
    priorities = np.array(errors, float)
    max_similarities = np.zeros(scan_count)
    is_candidate = np.ones(scan_count, bool)
    ranked_indices = []
    for _ in range(min(scan_count, _MAX_DIVERSIFIED_COUNT)):
        penalized_priorities = priorities * (1 - _SIMILARITY_PENALTY * max_similarities**2)
        selected_index = int(np.where(is_candidate, penalized_priorities, -1).argmax())
        ranked_indices.append(selected_index)
        is_candidate[selected_index] = False
        priorities[patient_ids == patient_ids[selected_index]] *= _SAME_PATIENT_FACTOR
        max_similarities = np.maximum(max_similarities, descriptors @ descriptors[selected_index])
    return ranked_indices + [index for index in np.argsort(-priorities, kind="stable").tolist() if is_candidate[index]]


def select_representative_scans(
    patients: Sequence[str], thumbnails: NDArray[np.float32], is_labeled: Sequence[bool], count: int
) -> list[int]:
    """Select the scans that best represent a dataset, by greedy facility location.

    Each step selects the scan that gives the largest increase in the total similarity between every scan and its
    nearest labeled or selected scan.

    Args:
        patients: The normalized patient ID of each scan.
        thumbnails: One thumbnail of unit norm per scan.
        is_labeled: Whether each scan has a label.
        count: The maximum number of scans to select.

    Returns:
        Scan indices in order of selection, with at most one per patient and none of a patient who has a labeled scan.
    """
    descriptors = thumbnails.reshape(len(patients), -1)
    patient_ids = np.array(patients)
    labeled_mask = np.array(is_labeled)
    sample_stride = len(descriptors) // _MAX_COVERAGE_SAMPLE_COUNT + 1
    similarities = descriptors @ descriptors[::sample_stride].T
    coverage = similarities[labeled_mask].max(axis=0, initial=-1)
    is_candidate = ~np.isin(patient_ids, patient_ids[labeled_mask])
    selected_indices: list[int] = []
    while is_candidate.any() and len(selected_indices) < count:
        gains = (similarities - coverage).clip(0).sum(axis=1)
        selected_index = int(np.where(is_candidate, gains, -1).argmax())
        selected_indices.append(selected_index)
        coverage = np.maximum(coverage, similarities[selected_index])
        is_candidate &= patient_ids != patient_ids[selected_index]
    return selected_indices
