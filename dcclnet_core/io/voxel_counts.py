"""Count the voxels of each label value in bounded memory."""

import numpy as np
from numpy.typing import NDArray

_CHUNK_VOXEL_COUNT = 2**20


def count_voxels_by_value(values: NDArray, max_value: int) -> NDArray[np.int64]:
    """Return the number of occurrences in `values` of each value from 1 to `max_value`.

    The array is counted in chunks, because `np.bincount` would copy all of it at eight bytes per voxel.
    """
    counts = np.zeros(max_value + 1, np.int64)
    for buffer in np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK_VOXEL_COUNT):
        chunk = np.asarray(buffer)
        chunk_counts = np.bincount(chunk[chunk > 0])[: max_value + 1]
        counts[: len(chunk_counts)] += chunk_counts
    return counts[1:]
