"""Hash 2D patches by the rank order of their values, invariantly to rotation and reflection of the patch."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

KEYPOINT_DTYPE = np.dtype([("hash", "<u8"), ("position", "<u2", 2)])
SYMMETRIES = np.array([np.diag(signs)[::step] for signs in product((1, -1), repeat=2) for step in (1, -1)], np.int64)
"""[8, 2, 2]: the rotations and reflections of a plane."""
PATCH_RADIUS = 4

# [48, 2]: the (row, column) offsets that are sampled around a keypoint, as 6 points under each of the 8 symmetries.
_SAMPLE_OFFSETS = np.concatenate(
    [point @ SYMMETRIES for point in np.array([(2, 1), (3, 1), (3, 2), (4, 1), (4, 2), (4, 3)])]
)
# [6, 2, 2]: pairs of those offsets. Comparing each pair under the 8 symmetries gives 48 bits.
_COMPARED_OFFSETS = np.array(
    [
        [(2, 1), (-1, 2)],
        [(3, 1), (1, 3)],
        [(3, 2), (4, -1)],
        [(4, 2), (1, 2)],
        [(4, 3), (1, 4)],
        [(4, 1), (2, 3)],
    ]
)
# Edges, gradients and other noise-free patterns recur between unrelated scans. Their patches have few peaks along the
# border, or many equal samples.
_MIN_RING_PEAK_COUNT = 5
_MAX_TIE_COUNT = 20
_BIT_VALUES = (1 << np.arange(8, dtype=np.uint8))[:, None]
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing


def _build_compared_indices() -> NDArray[np.intp]:
    """Return the [2, 48] indices into `_SAMPLE_OFFSETS` of the two samples that each bit compares."""
    offsets = np.concatenate([pair @ SYMMETRIES for pair in _COMPARED_OFFSETS])
    return (offsets[:, :, None] == _SAMPLE_OFFSETS).all(axis=-1).argmax(axis=-1).T


def _build_symmetry_table() -> NDArray[np.uint64]:
    """Return the [256, 8] table of what one pair's byte of comparisons becomes under each symmetry of the patch."""
    products = SYMMETRIES[None, :] @ SYMMETRIES[:, None]
    bit_indices = (products[:, :, None] == SYMMETRIES).all(axis=(-2, -1)).argmax(axis=-1)
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return (bits @ (1 << bit_indices).T).astype(np.uint64)


def _build_ring_indices() -> NDArray[np.intp]:
    """Return the indices into `_SAMPLE_OFFSETS` of a patch's border, in cyclic order, wrapped by one at each end."""
    indices = np.flatnonzero(np.abs(_SAMPLE_OFFSETS).max(axis=1) == PATCH_RADIUS)
    return np.pad(indices[np.arctan2(*_SAMPLE_OFFSETS[indices].T).argsort()], 1, mode="wrap")


_COMPARED_INDICES = _build_compared_indices()
_SYMMETRY_TABLE = _build_symmetry_table()
_RING_INDICES = _build_ring_indices()


def hash_patches(
    values: NDArray, indices: NDArray, shape: NDArray, strides: NDArray, dilation: int
) -> NDArray[np.void]:
    """Hash the 2D patches around candidate keypoints.

    Args:
        values: The flattened voxels of a volume.
        indices: [N]: the index into `values` of each patch center.
        shape: [2]: the lengths of the two axes of the patch plane.
        strides: [2]: the strides of those axes in `values`, in elements.
        dilation: The factor by which the sample offsets are multiplied.

    Returns:
        The keypoints as `KEYPOINT_DTYPE`, omitting patches that cross the border of the plane or have no texture. The
        two highest bits of each hash are 0.
    """
    positions = indices // strides[:, None] % shape[:, None]  # [2, N]
    radius = PATCH_RADIUS * dilation
    is_inside = ((positions >= radius) & (positions < shape[:, None] - radius)).all(axis=0)
    samples = values.take(indices[is_inside] + (_SAMPLE_OFFSETS @ strides * dilation)[:, None])  # [48, N]
    ring = samples[_RING_INDICES]
    greater, lesser = samples[_COMPARED_INDICES]
    ring_peak_counts = ((ring[1:-1] > ring[:-2]) & (ring[1:-1] > ring[2:])).sum(axis=0, dtype=np.uint8)
    tie_counts = (greater == lesser).sum(axis=0, dtype=np.uint8)
    is_textured = (ring_peak_counts >= _MIN_RING_PEAK_COUNT) & (tie_counts <= _MAX_TIE_COUNT)
    codes = _compute_canonical_codes((greater > lesser).compress(is_textured, axis=1))
    keypoints = np.empty(len(codes), KEYPOINT_DTYPE)
    keypoints["hash"] = (codes * _HASH_MULTIPLIER) >> np.uint64(2)
    keypoints["position"] = positions.T[is_inside][is_textured]
    return keypoints


def _compute_canonical_codes(bits: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """Pack each column of the [48, N] `bits` into the lowest code that any symmetry of its patch gives."""
    codes = np.zeros((len(SYMMETRIES), bits.shape[1]), np.uint64)
    for pair_index, pair_bits in enumerate(np.split(bits, len(_COMPARED_OFFSETS))):
        pair_bytes = (pair_bits * _BIT_VALUES).sum(axis=0, dtype=np.uint8)
        codes |= (_SYMMETRY_TABLE.T << np.uint64(8 * pair_index)).take(pair_bytes, axis=1)
    return codes.min(axis=0)
