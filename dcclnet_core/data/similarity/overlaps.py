"""Group scans that overlap, through an inverted index of their signatures."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from dcclnet_core.data.similarity.patch_hashes import SYMMETRIES
from dcclnet_core.data.similarity.signatures import DILATED_FLAG, KeypointSignature

_MIN_MATCH_COUNT = 4
_MIN_SUBSET_KEYPOINT_COUNT = 32
_MAX_PAIRS_PER_KEYPOINT = 4  # keeps the number of pairs linear when many scans share a hash
_MATCHES_PER_CHANCE_ALIGNMENT = 8
_SHIFT_KEY_WEIGHTS = (1 << 20, 1)  # packs a (row, column) shift into one integer

PairPredicate = Callable[[int, int], bool]


def find_overlap_groups(
    signatures: Sequence[KeypointSignature], is_rejected: PairPredicate = lambda first, second: False
) -> list[list[int]]:
    """Partition scans into the connected components of the overlap relation.

    Args:
        signatures: The signature of each scan.
        is_rejected: Called with the indices of two scans whose signatures overlap. True discards that overlap.

    Returns:
        The sorted groups of indices into `signatures`, including groups of one.
    """
    return merge_groups(
        [[index] for index in range(len(signatures))],
        _find_candidate_pairs(signatures),
        lambda first, second: (
            _confirm_overlap(signatures[first], signatures[second]) and not is_rejected(first, second)
        ),
    )


def merge_groups(
    partition: Iterable[Sequence[int]], pairs: Iterable[tuple[int, int]], is_linked: PairPredicate
) -> list[list[int]]:
    """Merge groups of indices that are connected by confirmed pairs.

    Args:
        partition: The initial disjoint groups.
        pairs: The candidate pairs of indices.
        is_linked: Confirms a pair. It is called only if the two indices are still in different groups.

    Returns:
        The merged groups, each sorted, in the order of their lowest index.
    """
    groups = {index: group for group in map(list, partition) for index in group}
    for first, second in pairs:
        if groups[first] is not groups[second] and is_linked(first, second):
            smaller, larger = sorted((groups[first], groups[second]), key=len)
            larger += smaller
            groups |= dict.fromkeys(smaller, larger)
    return sorted(sorted(group) for index, group in groups.items() if group[0] == index)


def _find_candidate_pairs(signatures: Sequence[KeypointSignature]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs that share at least `_MIN_MATCH_COUNT` hashes."""
    scan_count = len(signatures)
    if scan_count < 2:
        return
    hashes = np.concatenate([signature["hash"] for signature in signatures])
    order = hashes.argsort(kind="stable")
    hashes.sort()
    end_offsets = np.cumsum([len(signature) for signature in signatures])
    pair_keys = []
    for distance in range(1, _MAX_PAIRS_PER_KEYPOINT + 1):
        matches = np.flatnonzero(hashes[:-distance] == hashes[distance:])
        first, second = end_offsets.searchsorted([order[matches], order[matches + distance]], side="right")
        pair_keys.append(first * scan_count + second)
    keys, counts = np.unique(np.concatenate(pair_keys), return_counts=True)
    for key in keys[counts >= _MIN_MATCH_COUNT].tolist():
        yield divmod(key, scan_count)


def _confirm_overlap(first: KeypointSignature, second: KeypointSignature) -> bool:
    """Return whether the undilated keypoints align, or one signature is a subset of the other.

    Dilated keypoints also match on a smooth background that two phantoms share, so a partial match is not sufficient.
    """
    undilated = [signature[: signature["hash"].searchsorted(DILATED_FLAG)] for signature in (first, second)]
    return _has_aligned_matches(*undilated) or _is_either_subset(first, second)


def _is_either_subset(first: KeypointSignature, second: KeypointSignature) -> bool:
    """Return whether one signature has every hash of the other, up to the hash at which either was truncated."""
    max_hash = min(first["hash"][-1], second["hash"][-1])
    smaller, larger = sorted(
        (signature["hash"][signature["hash"] <= max_hash] for signature in (first, second)), key=len
    )
    return len(smaller) >= _MIN_SUBSET_KEYPOINT_COUNT and bool(np.isin(smaller, larger, assume_unique=True).all())


def _has_aligned_matches(first: KeypointSignature, second: KeypointSignature) -> bool:
    """Return whether enough shared hashes have positions that agree under one in-plane symmetry and shift."""
    _, first_indices, second_indices = np.intersect1d(
        first["hash"], second["hash"], assume_unique=True, return_indices=True
    )
    shifts = first["position"][first_indices] - second["position"][second_indices] @ SYMMETRIES  # [8, N, 2]
    aligned_count = max(
        int(np.unique(keys, return_counts=True)[1].max(initial=0)) for keys in shifts @ _SHIFT_KEY_WEIGHTS
    )
    return aligned_count >= _MIN_MATCH_COUNT + len(first_indices) // _MATCHES_PER_CHANCE_ALIGNMENT
