"""A timer for the training budget, which excludes downloads, system sleep and the time between resumes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

_HEARTBEAT_SECONDS = 0.5
_SUSPEND_THRESHOLD_SECONDS = 10


class PausableTimer:
    """Accumulates elapsed time from `time_source`, which returns seconds.

    As a context manager, it reads the clock twice a second in a thread, so a long gap between readings is system sleep.
    """

    def __init__(self, time_source: Callable[[], float] = time.perf_counter) -> None:
        self._time_source = time_source
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._elapsed_seconds = 0.0
        self._last_reading = time_source()
        self._is_running = True

    def __enter__(self) -> Self:
        threading.Thread(target=self._run_heartbeat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()

    def get_elapsed_seconds(self) -> float:
        """Return the time since construction, excluding pauses and system sleep."""
        with self._lock:
            previous_reading, self._last_reading = self._last_reading, self._time_source()
            if self._is_running and self._last_reading - previous_reading < _SUSPEND_THRESHOLD_SECONDS:
                self._elapsed_seconds += self._last_reading - previous_reading
            return self._elapsed_seconds

    def add_elapsed_seconds(self, seconds: float) -> None:
        """Add `seconds` that were spent before the run was resumed."""
        with self._lock:
            self._elapsed_seconds += seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the duration of the context from the elapsed time."""
        self.get_elapsed_seconds()
        self._is_running = False
        try:
            yield
        finally:
            self.get_elapsed_seconds()
            self._is_running = True

    def _run_heartbeat(self) -> None:
        while not self._finished.wait(_HEARTBEAT_SECONDS):
            self.get_elapsed_seconds()
