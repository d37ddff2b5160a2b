"""Detection of CT in Hounsfield units (HU), from a scan's header and its intensity histogram."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.preprocessing.normalization import subsample_slices
from dcclnet_core.schemas.modality_codes import MODALITY_BY_DICOM_CODE

_SAMPLE_COUNT = 20_000

# Histogram intervals, as (lower bound, upper bound).
_AIR_HU = (-1100, -900)
_LUNG_HU = (-900, -500)
_BETWEEN_LUNG_AND_FAT_HU = (-500, -200)
_FAT_HU = (-130, -70)
_BETWEEN_FAT_AND_WATER_HU = (-70, -10)
_TISSUE_HU = (-150, 400)
_UNENHANCED_TISSUE_HU = (20, 80)

_MAX_PADDING_HU = -1100
_MIN_BONE_HU = 400
_MIN_PEAK_FRACTION = 0.005
_MIN_PEAK_RATIO = 1.2
_NOISE_FLOOR_RATIO = 0.25
_MIN_RANGE_HU = 6
_MAX_TISSUE_RANGE_HU = 60
_TISSUE_TOLERANCE_HU = 30
_MIN_TISSUE_FRACTION = 0.7
_MIN_NEGATIVE_FRACTION = 0.02
_MAX_NOISE_ASYMMETRY = 1.5


@dataclass(frozen=True)
class ModalityEvidence:
    """Records what one scan indicates about its modality.

    Attributes:
        is_ct: Whether the scan is CT in HU. None means undecided: it may be a CT that is cropped to soft tissue.
        soft_tissue_median: The median of an undecided scan whose histogram has the narrow peak of soft tissue in CT.
        is_likely_mr: Whether an undecided scan has neither a narrow peak nor a negative value, as is typical of MR.
    """

    is_ct: bool | None
    soft_tissue_median: float | None = None
    is_likely_mr: bool = False


def find_modality_evidence(slices: NDArray, modality: str | None = None) -> ModalityEvidence:
    """Classify one scan as CT, not CT or undecided.

    Args:
        slices: The intensities, of shape [slices, rows, columns].
        modality: A DICOM Modality code or the value of the `modality` option, or None if there is neither. It overrides
            the histogram, except that a CT whose intensities are already normalized is classified as not CT.

    Returns:
        The classification, with the statistics that `is_ct_dataset` needs for an undecided scan.
    """
    stated_modality = MODALITY_BY_DICOM_CODE.get((modality or "").upper(), modality)
    if stated_modality == "other" or (stated_modality != "ct" and slices.dtype.itemsize == 1):
        return ModalityEvidence(is_ct=False)
    sample = subsample_slices(slices, _SAMPLE_COUNT).ravel()
    values = sample[(sample > _MAX_PADDING_HU) & (sample != 0)]
    if not values.size or np.abs(values).max() < _UNENHANCED_TISSUE_HU[0]:  # Z-scored, or scaled to [0, 1].
        return ModalityEvidence(is_ct=False)
    has_air = any(_has_peak(values, interval, _BETWEEN_LUNG_AND_FAT_HU) for interval in (_AIR_HU, _LUNG_HU))
    if stated_modality == "ct" or has_air:
        return ModalityEvidence(is_ct=True)
    if np.median(values) >= _TISSUE_HU[1]:
        return ModalityEvidence(is_ct=False)
    if _has_peak(values, _FAT_HU, _BETWEEN_FAT_AND_WATER_HU) or _is_clipped_below_water(values):
        return ModalityEvidence(is_ct=True)
    return _classify_soft_tissue(values)


def is_ct_dataset(
    labeled_evidence: Sequence[ModalityEvidence], unlabeled_evidence: Sequence[ModalityEvidence] = ()
) -> bool | None:
    """Classify a dataset as CT or not CT.

    Args:
        labeled_evidence: The evidence of each labeled scan.
        unlabeled_evidence: The evidence of the remaining scans. It is used only if every labeled scan is undecided. The
            dataset is then CT if a majority of all scans is.

    Returns:
        Whether the dataset is CT in HU, or None if the labeled scans conflict.
    """
    labeled_votes = [evidence.is_ct for evidence in labeled_evidence]
    if True in labeled_votes:
        likely_mr_count = sum(evidence.is_likely_mr for evidence in labeled_evidence)
        has_conflict = False in labeled_votes or likely_mr_count > labeled_votes.count(True)
        return None if has_conflict else True
    if False in labeled_votes:
        return False
    all_evidence = (*labeled_evidence, *unlabeled_evidence)
    ct_count = sum(evidence.is_ct is True for evidence in all_evidence)
    # Only a calibrated scale gives soft tissue the same intensity in every scan.
    medians = [evidence.soft_tissue_median for evidence in all_evidence if evidence.soft_tissue_median is not None]
    may_be_ct = ct_count > 0 or all(evidence.soft_tissue_median is not None for evidence in labeled_evidence)
    if may_be_ct and medians and max(medians) - min(medians) <= _TISSUE_TOLERANCE_HU:
        ct_count += len(medians)
    return 2 * ct_count > len(all_evidence)


def _classify_soft_tissue(values: NDArray[np.float32]) -> ModalityEvidence:
    """Classify a scan whose histogram has neither an air peak nor a fat peak."""
    low_tail, first_decile, median, ninth_decile, high_tail = np.percentile(values, (1, 10, 50, 90, 99.9)).tolist()
    is_nonnegative = bool(values.min() >= 0)
    # The noise of a magnitude image accumulates just above 0, whereas that of a CT extends to negative values.
    has_noise_floor = is_nonnegative and low_tail < _NOISE_FLOOR_RATIO * (median - low_tail)
    is_normalized = ninth_decile - first_decile < _MIN_RANGE_HU and abs(median) < _UNENHANCED_TISSUE_HU[0]
    if has_noise_floor or is_normalized or median <= _TISSUE_HU[0] or _has_zero_mean_noise(values):
        return ModalityEvidence(is_ct=False)

    tissue_values = values[values < _MIN_BONE_HU]
    tissue_first_decile, tissue_median, tissue_ninth_decile = np.percentile(tissue_values, (10, 50, 90)).tolist()
    has_narrow_peak = (
        tissue_ninth_decile - tissue_first_decile <= _MAX_TISSUE_RANGE_HU
        and tissue_values.size >= _MIN_TISSUE_FRACTION * values.size
    )
    min_median, max_median = _UNENHANCED_TISSUE_HU
    if ninth_decile < _MIN_BONE_HU < high_tail:  # A small amount of bone is evidence of CT, so allow for enhancement.
        max_median *= 2
    is_soft_tissue = has_narrow_peak and min_median <= tissue_median <= max_median
    return ModalityEvidence(
        is_ct=None,
        soft_tissue_median=tissue_median if is_soft_tissue else None,
        is_likely_mr=is_nonnegative and not has_narrow_peak,
    )


def _is_clipped_below_water(values: NDArray[np.float32]) -> bool:
    """Detect a CT window, which maps all air to a negative integer. Other modalities are clipped at 0."""
    min_value = float(values.min())
    if not (min_value.is_integer() and min_value < _BETWEEN_FAT_AND_WATER_HU[1]):
        return False
    return bool(np.count_nonzero(values == min_value) > _MIN_NEGATIVE_FRACTION * values.size)


def _has_zero_mean_noise(values: NDArray[np.float32]) -> bool:
    """Return whether the negative values are one half of a peak at 0, as in a background without signal."""
    negative_values = values[values < 0]
    if negative_values.size < _MIN_NEGATIVE_FRACTION * values.size:
        return False
    bin_width = -np.median(negative_values)
    negative_bin_count = np.count_nonzero(negative_values >= -bin_width)
    first_bin_count = np.count_nonzero((values > 0) & (values <= bin_width))
    second_bin_count = np.count_nonzero((values > bin_width) & (values <= 2 * bin_width))
    return bool(second_bin_count < first_bin_count < _MAX_NOISE_ASYMMETRY * negative_bin_count)


def _has_peak(values: NDArray[np.float32], peak_interval: tuple[int, int], valley_interval: tuple[int, int]) -> bool:
    """Return whether the histogram is denser in `peak_interval` than in `valley_interval`, which is closer to 0.

    Air and fat produce such peaks. Negative values from noise or interpolation become rarer with distance from 0.
    """
    peak_count, valley_count = (
        np.count_nonzero((lower_bound <= values) & (values < upper_bound))
        for lower_bound, upper_bound in (peak_interval, valley_interval)
    )
    expected_count = valley_count * (peak_interval[1] - peak_interval[0]) / (valley_interval[1] - valley_interval[0])
    return bool(peak_count > max(_MIN_PEAK_FRACTION * values.size, _MIN_PEAK_RATIO * expected_count))
