"""Compute a scan's signature: hashes of small 2D patches that a copy of any part of the scan reproduces.

Keypoints are selected, and their patches hashed, only by comparing nearby voxels of one plane. Neither step depends on
position, header, axis order, storage type, an increasing intensity mapping or the adjacent slices.

Run directories and projects store signatures. Changing the selection or the hash invalidates stored signatures.
"""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.similarity.patch_hashes import KEYPOINT_DTYPE, PATCH_RADIUS, hash_patches
from dcclnet_core.io.image_reader import Volume

KeypointSignature = NDArray[np.void]
"""Keypoints with distinct hashes, in ascending order, so that a prefix is a sparser signature of the same scan."""

_CHUNK_VOXEL_COUNT = 1 << 18  # keeps the temporary arrays in the CPU cache
_BATCH_KEYPOINT_COUNT = 2048
_TARGET_KEYPOINT_COUNT = 512
_MAX_STORED_KEYPOINT_COUNT = 4096
_SIGNATURE_LENGTH_FACTOR = 4  # the maximum length is this factor times the square root of the voxel count
# A scan with fewer keypoints, such as PET or an upsampled MR scan, is also sampled at every third voxel.
_SMOOTH_SCAN_KEYPOINT_COUNT = 128
_SMOOTH_SCAN_DILATION = 3
# Fewer and sparser keypoints than this are junctions of noise-free shapes, which phantoms may share.
_MIN_KEYPOINT_COUNT = 16
_MAX_VOXELS_PER_KEYPOINT = 2000
_MAX_RECURRENCE = 32  # keypoints per hash
_MAX_MEAN_RECURRENCE = 2  # in-plane positions per distinct hash

_Selector = Sequence[tuple[int, int]]
"""Offsets (a, b) from a voxel. It is a keypoint if value[a] > value[b] for each, along both axes of a plane."""
_SPARSE_SELECTOR: _Selector = ((0, 1), (0, -1), (4, 0), (-4, 0))
_DENSE_SELECTOR: _Selector = ((0, 1), (0, -1), (4, 3), (-4, -3))

# The two highest bits of a hash identify its selector, so that sparse keypoints, computed for every scan, sort first.
_DENSE_FLAG = np.uint64(1 << 62)
DILATED_FLAG = np.uint64(1 << 63)


def compute_keypoint_signature(scan: Volume) -> KeypointSignature:
    """Return the keypoints of every modality of `scan`. A scan without texture has none."""
    return _sort_distinct_keypoints(
        [_compute_volume_signature(voxels) for voxels in (scan.voxels, *scan.extra_modalities)]
    )


def create_empty_signature() -> KeypointSignature:
    """Return a signature without keypoints, which overlaps no scan."""
    return np.empty(0, KEYPOINT_DTYPE)


def encode_signature(signature: KeypointSignature) -> str:
    """Return a prefix of `signature` as Base64 text."""
    return base64.b64encode(signature[:_MAX_STORED_KEYPOINT_COUNT].tobytes()).decode()


def decode_signature(text: str) -> KeypointSignature:
    """Return the signature that `encode_signature` encoded as `text`."""
    return np.frombuffer(base64.b64decode(text), KEYPOINT_DTYPE)


def _compute_volume_signature(voxels: NDArray) -> KeypointSignature:
    """Return the lowest hashes, so that a large scan and its crop retain the same keypoints in their shared region."""
    signature = _select_keypoints(voxels, _SPARSE_SELECTOR)
    if len(signature) < _TARGET_KEYPOINT_COUNT:
        dense = _select_keypoints(voxels, _DENSE_SELECTOR)
        dense = dense[np.isin(dense["hash"], signature["hash"], assume_unique=True, invert=True)]
        dense["hash"] |= _DENSE_FLAG
        signature = np.concatenate([signature, dense])
    if len(signature) < min(_MIN_KEYPOINT_COUNT, voxels.size / _MAX_VOXELS_PER_KEYPOINT):
        signature = create_empty_signature()
    if len(signature) < _SMOOTH_SCAN_KEYPOINT_COUNT:
        dilated = _select_keypoints(voxels, _DENSE_SELECTOR, _SMOOTH_SCAN_DILATION)
        dilated["hash"] |= DILATED_FLAG
        signature = np.concatenate([signature, dilated])
    return signature[: _SIGNATURE_LENGTH_FACTOR * math.isqrt(voxels.size)]


def _select_keypoints(voxels: NDArray, selector: _Selector, dilation: int = 1) -> KeypointSignature:
    """Return the keypoints for `selector`, or none if they come from a periodic pattern, which phantoms may share."""
    keypoints = np.concatenate([create_empty_signature(), *_extract_keypoints(voxels, selector, dilation)])
    signature = _sort_distinct_keypoints([keypoints])
    if len(signature) < _TARGET_KEYPOINT_COUNT and len(np.unique(keypoints)) > _MAX_MEAN_RECURRENCE * len(signature):
        return create_empty_signature()
    return signature


def _sort_distinct_keypoints(parts: Iterable[KeypointSignature]) -> KeypointSignature:
    """Return the first keypoint of each hash, except of hashes that recur too often to identify a scan."""
    keypoints = np.concatenate([create_empty_signature(), *parts])
    _, indices, counts = np.unique(keypoints["hash"], return_index=True, return_counts=True)
    return keypoints[indices[counts <= _MAX_RECURRENCE]]


def _extract_keypoints(voxels: NDArray, selector: _Selector, dilation: int) -> Iterator[KeypointSignature]:
    """Yield batches of keypoints from all three planes, since a copy's header may not identify the slice axis."""
    values = voxels.ravel()
    shape = np.array(voxels.shape)
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    axes = np.flatnonzero(shape > 2 * PATCH_RADIUS * dilation).tolist()
    indices_by_plane: dict[tuple[int, int], list[NDArray[np.intp]]] = {plane: [] for plane in combinations(axes, 2)}
    for start in range(0, values.size, _CHUNK_VOXEL_COUNT):
        stop = min(start + _CHUNK_VOXEL_COUNT, values.size)
        masks = {axis: _apply_selector(values, start, stop, int(strides[axis]) * dilation, selector) for axis in axes}
        for (row_axis, column_axis), parts in indices_by_plane.items():
            parts.append(start + np.flatnonzero(masks[row_axis] & masks[column_axis]))
    for plane, parts in indices_by_plane.items():
        indices = np.concatenate(parts)
        for start in range(0, len(indices), _BATCH_KEYPOINT_COUNT):
            batch = indices[start : start + _BATCH_KEYPOINT_COUNT]
            yield hash_patches(values, batch, shape.take(plane), strides.take(plane), dilation)


def _apply_selector(values: NDArray, start: int, stop: int, stride: int, selector: _Selector) -> NDArray[np.bool_]:
    """Return the mask of `values[start:stop]` that passes `selector` along the axis with `stride`."""
    mask = np.zeros(stop - start, bool)
    interior_start = max(start, PATCH_RADIUS * stride)
    interior_stop = min(stop, values.size - PATCH_RADIUS * stride)
    if interior_start < interior_stop:
        pairs = [
            [values[interior_start + offset * stride : interior_stop + offset * stride] for offset in offsets]
            for offsets in selector
        ]
        interior = np.greater(pairs[0][0], pairs[0][1], out=mask[interior_start - start : interior_stop - start])
        for greater, lesser in pairs[1:]:
            interior &= greater > lesser
    return mask
