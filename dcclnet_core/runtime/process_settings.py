"""Process-wide settings for reproducibility and speed. They are restored on exit, for callers of the Python API."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# Setting any option disables glibc's dynamic thresholds. These are the values that they would have reached.
_STEADY_STATE_OPTIONS = {_M_TRIM_THRESHOLD: 64 * 2**20, _M_MMAP_THRESHOLD: 32 * 2**20, _M_MMAP_MAX: 65536}


@contextmanager
def enable_determinism(device: torch.device, thread_count: int) -> Iterator[None]:
    """Isolate torch's random state and, on a CPU, make its results reproducible.

    Args:
        device: The training device.
        thread_count: The number of CPU threads, which determines the order of floating-point sums.
    """
    previous_thread_count = torch.get_num_threads()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    filled_uninitialized_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if device.type == "cpu":
        torch.set_num_threads(thread_count)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.use_deterministic_algorithms(was_deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = filled_uninitialized_memory  # type: ignore[attr-defined]


@contextmanager
def enable_memory_reuse(device: torch.device) -> Iterator[None]:
    """Retain freed memory if `device` is a CPU. glibc would unmap each large tensor and page it in again."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in _STEADY_STATE_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
