"""Detect duplicate scans. Keypoint signatures and thumbnails select the few pairs whose voxels are compared."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.similarity.overlaps import find_overlap_groups, merge_groups
from dcclnet_core.data.similarity.signatures import DILATED_FLAG, KeypointSignature
from dcclnet_core.data.similarity.texture_comparison import has_different_structures, is_resampled_copy
from dcclnet_core.data.similarity.thumbnails import find_similar_pairs
from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import Volume
from dcclnet_core.io.scan_reader import read_scan_source
from dcclnet_core.schemas.cases import Case, ScanSource

_MIN_SHARED_HASH_FRACTION = 0.1  # cine frames of one acquisition share a smaller fraction of their hashes


def find_copy_groups(summaries: Sequence[CaseSummary]) -> tuple[list[list[CaseSummary]], list[Case]]:
    """Group scans that are identical, overlapping or resampled copies of one another.

    Args:
        summaries: The results of `summarize_case` for readable scans.

    Returns:
        A partition of `summaries`, and the cases that share only their noise with another scan and so are not copies.
    """
    summaries_by_digest = defaultdict(list)
    for summary in summaries:
        summaries_by_digest[summary.scan_digest].append(summary)
    identical_groups = list(summaries_by_digest.values())
    representatives = [group[0] for group in identical_groups]
    signatures = [summary.signature for summary in representatives]
    comparer = _ScanComparer(signatures, [summary.case.source for summary in representatives])
    groups = find_overlap_groups(signatures, comparer.shares_only_noise)
    thumbnails = {
        index: (summary.grid, summary.thumbnail)
        for index, summary in enumerate(representatives)
        if summary.grid and summary.thumbnail is not None
    }
    groups = merge_groups(groups, find_similar_pairs(thumbnails), comparer.is_resampled_pair)
    return (
        [[summary for index in group for summary in identical_groups[index]] for group in groups],
        [representatives[index].case for index in sorted(comparer.shared_noise_indices)],
    )


def group_overlapping_digests(
    signatures: Mapping[str, KeypointSignature], sources: Mapping[str, ScanSource]
) -> list[list[str]]:
    """Group overlapping scans, including scans that are known only by a stored signature.

    Args:
        signatures: The signature of each scan, by digest.
        sources: The source of each scan that can still be read, by digest.

    Returns:
        A partition of the keys of `signatures`.
    """
    digests = list(signatures)
    signature_list = list(signatures.values())
    comparer = _ScanComparer(signature_list, [sources.get(digest) for digest in digests])
    groups = find_overlap_groups(signature_list, comparer.shares_only_noise)
    return [[digests[index] for index in group] for group in groups]


class _ScanComparer:
    """Compares the voxels of two scans, given their indices. If either is unreadable, the comparison is False."""

    def __init__(self, signatures: Sequence[KeypointSignature], sources: Sequence[ScanSource | None]) -> None:
        self._signatures = signatures
        self._sources = sources
        self._read_source = lru_cache(maxsize=2)(read_scan_source)
        self.shared_noise_indices: set[int] = set()

    def shares_only_noise(self, first_index: int, second_index: int) -> bool:
        """Return whether the two scans have the same noise but different structures, and record them if so."""
        hashes = [self._signatures[index]["hash"] for index in (first_index, second_index)]
        shared_count = len(np.intersect1d(hashes[0], hashes[1], assume_unique=True))
        if shared_count < _MIN_SHARED_HASH_FRACTION * min(map(len, hashes)):
            return False
        is_different = self._compare_voxels(has_different_structures, first_index, second_index)
        if is_different:
            self.shared_noise_indices |= {first_index, second_index}
        return is_different

    def is_resampled_pair(self, first_index: int, second_index: int) -> bool:
        """Return whether one of the two scans is a resampled copy of the other."""
        has_texture = any(
            (self._signatures[index]["hash"] < DILATED_FLAG).any() for index in (first_index, second_index)
        )
        return has_texture and self._compare_voxels(_is_unedited_resampled_copy, first_index, second_index)

    def _compare_voxels(self, predicate: Callable[[Volume, Volume], bool], first_index: int, second_index: int) -> bool:
        first_source, second_source = self._sources[first_index], self._sources[second_index]
        if first_source and second_source:
            with suppress(InputError):
                return predicate(self._read_source(first_source), self._read_source(second_source))
        return False


def _is_unedited_resampled_copy(first: Volume, second: Volume) -> bool:
    return is_resampled_copy(first, second) and not has_different_structures(first, second)
