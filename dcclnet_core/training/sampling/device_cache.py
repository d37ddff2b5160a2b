"""An in-memory cache of preprocessed cases, with images on the training device and labels on the host."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcclnet_core.data.cache import CachedCase, SliceCache
from dcclnet_core.runtime.device import Runtime

_HOST_CAPACITY_BYTES = 2**27
_MAX_GPU_CAPACITY_BYTES = 2**30
_FREE_GPU_MEMORY_FRACTION = 1 / 8


def get_cache_capacity_bytes(device: torch.device) -> int:
    """Return the size of the image cache on `device`. It affects only the speed, never the batches."""
    if device.type != "cuda":
        return _HOST_CAPACITY_BYTES
    return min(_MAX_GPU_CAPACITY_BYTES, int(_FREE_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]))


class DeviceCache:
    """Keeps as many cases in memory as fit, loading each on first use. The rest are read from disk for each patch.

    Args:
        cache: The on-disk cache.
        cases: The candidates for caching, in order of priority.
        runtime: The device that holds the images.
    """

    def __init__(self, cache: SliceCache, cases: Iterable[CachedCase], runtime: Runtime) -> None:
        self.runtime = runtime
        self._cache = cache
        self._resident_cases: set[CachedCase] = set()
        self._images: dict[CachedCase, Tensor] = {}
        self._labels: dict[CachedCase, NDArray[np.uint8]] = {}
        free_bytes = get_cache_capacity_bytes(runtime.device)
        for case in cases:
            if case.image_bytes <= free_bytes:
                free_bytes -= case.image_bytes
                self._resident_cases.add(case)

    def get_image(self, case: CachedCase, region: Any) -> Tensor:
        """Return the image of `case` at the index `region`, on the device. It may be a view: do not modify it."""
        if case not in self._resident_cases:
            return self.runtime.copy_to_device(self._cache.read(case, "image", region))
        if case not in self._images:
            self._images[case] = torch.from_numpy(self._cache.read(case, "image", ())).to(self.runtime.device)
        return self._images[case][region]

    def get_label(self, case: CachedCase, region: Any) -> NDArray[np.uint8]:
        """Return the label of `case` at the index `region`, on the host. It may be a view: do not modify it."""
        if case not in self._resident_cases:
            return self._cache.read(case, "label", region)
        if case not in self._labels:
            self._labels[case] = self._cache.read(case, "label", ())
        return self._labels[case][region]
