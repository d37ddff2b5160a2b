"""The base class of presenters: a task runner, error handling and a status message."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dcclnet_core.errors import EngineError, translate_exceptions
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TaskGenerator, TaskRunner
from DCCLNetSlicerLib.client.engine_process import JobFailedError

MessageLevel = Literal["note", "good", "warning", "error"]
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StatusMessage:
    """Text for a panel, with its severity and, for a failed job, the path of its log."""

    text: str
    level: MessageLevel = "note"
    log_path: Path | None = None

    @classmethod
    def from_exception(cls, error: Exception, display_names: Mapping[Path, str] | None = None) -> "StatusMessage":
        """Return the message for `error`, showing `display_names` in place of their paths."""
        if not isinstance(error, EngineError):
            return cls(f"An unexpected error occurred in DCCLNet ({error!r}). See Slicer's error log.", "error")
        log_path = error.log_path if isinstance(error, JobFailedError) else None
        return cls(format_engine_message(error.message, display_names), "error", log_path)


class Presenter:
    """The state of one panel.

    Attributes:
        message: The outcome of the panel's last action.
        is_module_active: Whether DCCLNet was Slicer's selected module at the last tick.
        display_names: The name to show in error messages in place of each path of the current task.
    """

    def __init__(self) -> None:
        self.message: StatusMessage | None = None
        self.task_runner = TaskRunner(self.report_error)
        self.is_module_active = True
        self.display_names: dict[Path, str] = {}

    @property
    def is_busy(self) -> bool:
        """Whether the panel has work in progress."""
        return self.task_runner.is_busy

    def process_tick(self, *, is_module_active: bool) -> None:
        """Advance the current task and, if `is_module_active`, update the panel's state."""
        self.is_module_active = is_module_active
        with self.catch_errors():
            self.task_runner.advance_task()
            if is_module_active:
                self.update()

    def update(self) -> None:
        """Update the panel's state from the scene and the workspace."""

    def close(self) -> None:
        """Cancel the panel's tasks."""
        self.task_runner.cancel()

    def start_task(self, task: TaskGenerator[None], status_text: str) -> None:
        """Clear the message, and replace the current task by `task`, showing `status_text`."""
        self.message = None
        self.display_names = {}
        self.task_runner.start(task, status_text)

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Report any exception as the panel's message, since Qt only prints exceptions that a slot raises."""
        try:
            with translate_exceptions():
                yield
        except Exception as error:
            self.report_error(error)

    def report_error(self, error: Exception) -> None:
        """Show `error` as the panel's message. An unexpected error is also logged, unless it is already shown."""
        message = StatusMessage.from_exception(error, self.display_names)
        if message != self.message and not isinstance(error, EngineError):
            _logger.error("DCCLNet failed", exc_info=error)
        self.message = message
