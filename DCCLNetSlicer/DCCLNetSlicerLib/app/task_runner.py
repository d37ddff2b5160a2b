"""Cooperative multitasking: a long task is a generator that a Qt timer advances on the main thread.

Threads are not an option, because Slicer starves Python threads and only the main thread may access the MRML scene.
"""

import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from dcclnet_core.downloads.pip_output import INSTALLING_EVENT_KIND
from dcclnet_core.errors import translate_exceptions

_Result = TypeVar("_Result")
TaskGenerator = Generator[bool, None, _Result]
"""A task. It yields `TASK_READY` if it can continue immediately, and `TASK_WAITING` to pause until the next tick."""
TASK_READY = True
TASK_WAITING = False
_TIME_SLICE_SECONDS = 0.05


class TaskRunner:
    """Runs one task at a time and holds its progress.

    Args:
        on_failure: Called with the exception that ends a task.

    Attributes:
        status_text: A description of the task's current step.
        progress_fraction: The progress from 0 to 1, or None if it is unknown.
        can_cancel: Whether the user may cancel the current step.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.status_text = ""
        self.progress_fraction: float | None = None
        self.can_cancel = True
        self._on_failure = on_failure
        self._task: TaskGenerator[Any] | None = None
        self._is_advancing = False

    @property
    def is_busy(self) -> bool:
        """Whether a task has been started and has not ended."""
        return self._task is not None

    def start(self, task: TaskGenerator[Any], status_text: str) -> None:
        """Cancel the current task and schedule `task`, with `status_text` as its initial status."""
        self.cancel()
        self._task = task
        self.set_progress(status_text)

    def set_progress(
        self, status_text: str, progress_fraction: float | None = None, *, can_cancel: bool = True
    ) -> None:
        """Set the attributes `status_text`, `progress_fraction` and `can_cancel`."""
        self.status_text = status_text
        self.progress_fraction = progress_fraction
        self.can_cancel = can_cancel

    def handle_event(self, event: dict[str, Any]) -> None:
        """Show the engine's `event` as the progress. Canceling is disabled while pip modifies files."""
        self.set_progress(event["message"], event.get("progress"), can_cancel=event["kind"] != INSTALLING_EVENT_KIND)

    def advance_task(self) -> None:
        """Run the task until it waits, ends or exhausts its time slice. Pass an exception to `on_failure`."""
        # A step may run Qt's event loop, in which case the timer re-enters this method.
        if self._task is None or self._is_advancing:
            return
        self._is_advancing = True
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        try:
            with translate_exceptions():
                while next(self._task) is TASK_READY and time.monotonic() < deadline:
                    pass
        except StopIteration:
            self._task = None
        except Exception as error:
            self._task = None
            self._on_failure(error)
        finally:
            self._is_advancing = False

    def cancel(self) -> None:
        """Close the task's generator. This has no effect while one of its steps is executing."""
        if self._task is not None and not self._is_advancing:
            task = self._task
            self._task = None
            task.close()
