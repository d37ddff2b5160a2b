"""A detached engine subprocess. It communicates only through files, so it can outlive Slicer and be reattached."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dcclnet_core.errors import EngineError
from dcclnet_core.messages import Message
from dcclnet_core.storage.job_directory import JobDirectory

_KILL_TIMEOUT_SECONDS = 5
_KILL_POLL_INTERVAL_SECONDS = 0.005
_MAX_LOG_EXCERPT_LENGTH = 300
_LAUNCHER_CRASH_TEXT = "exit abnormally"
"""What Slicer's launcher prints when its child process crashes or is killed."""
_DEFAULT_ERROR_CODE = "job-failed"
"""The code of a failed response that was stored before responses had a `code`."""

if sys.platform == "win32":
    _DETACH_OPTIONS: dict[str, Any] = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }

    def _kill_process_tree(process_id: int) -> None:
        command = ["taskkill", "/T", "/F", "/PID", str(process_id)]
        subprocess.run(command, capture_output=True, creationflags=subprocess.CREATE_NO_WINDOW)
else:
    _DETACH_OPTIONS: dict[str, Any] = {"start_new_session": True}

    def _kill_process_tree(process_id: int) -> None:
        # macOS raises PermissionError for a group whose processes have all exited.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process_id, signal.SIGKILL)


class JobFailedError(EngineError):
    """A job failed, and a log file has the details.

    Args:
        code: A stable identifier of the cause.
        message: A `Message`, which keeps its parameters, or plain text, which is not interpreted as a template.
        log_path: The file that holds the job's output.
    """

    def __init__(self, code: str, message: str, log_path: Path) -> None:
        super().__init__(code, message if isinstance(message, Message) else Message("{text}", text=message))
        self.log_path = log_path


class EngineProcess:
    """Starts, monitors and kills the engine process of one job directory.

    Args:
        path: The job directory. A process that an earlier Slicer session started there is also recognized.
    """

    def __init__(self, path: Path) -> None:
        self.job_directory = JobDirectory(path)
        self._launcher: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], environment: Mapping[str, str], working_directory: Path) -> None:
        """Start a detached process whose output is appended to the job's log.

        Args:
            command: The executable and its arguments. The path of the job directory is appended.
            environment: The complete environment of the process.
            working_directory: Its initial working directory.
        """
        self.job_directory.pid_path.unlink(missing_ok=True)
        with self.job_directory.log_path.open("ab") as log_file:
            self._launcher = subprocess.Popen(
                [*command, str(self.job_directory.path)],
                env=environment,
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                **_DETACH_OPTIONS,
            )

    def is_running(self) -> bool:
        """Return whether the process is alive and has not yet written its response."""
        return self.is_alive() and not self.job_directory.response_path.exists()

    def is_alive(self) -> bool:
        """Return whether the launcher is alive or a process holds the job directory's worker lock."""
        return self._is_launcher_alive() or self.job_directory.has_worker()

    def kill(self) -> None:
        """Kill the process tree and wait, up to a timeout, for it to exit.

        `PythonSlicer` is only a launcher, so killing that process alone would leave the interpreter running.
        """
        if self._launcher and self._is_launcher_alive():
            _kill_process_tree(self._launcher.pid)
        elif self.job_directory.has_worker() and self.job_directory.pid_path.exists():
            _kill_process_tree(int(self.job_directory.pid_path.read_bytes()))
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_KILL_POLL_INTERVAL_SECONDS)

    def read_result(self) -> Any:
        """Return the result of a job that is no longer running.

        Raises:
            JobFailedError: The response reports an error, or the process exited without a response.
        """
        response = self.job_directory.read_response()
        if response is None:
            raise self._create_exit_error()
        if "error" in response:
            code = response.get("code", _DEFAULT_ERROR_CODE)
            raise JobFailedError(code, response["error"], self.job_directory.log_path)
        return response["result"]

    def _create_exit_error(self) -> JobFailedError:
        """Diagnose a process that exited without a response. The log explains only a failure to start."""
        log_path = self.job_directory.log_path
        last_line = log_path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        was_killed = not last_line or _LAUNCHER_CRASH_TEXT in last_line or self.job_directory.events_path.exists()
        cause = "The computer may have run out of memory." if was_killed else last_line[:_MAX_LOG_EXCERPT_LENGTH]
        message = Message("Python ended before its work was done. {cause}", cause=cause)
        return JobFailedError("process-exited", message, log_path)

    def _is_launcher_alive(self) -> bool:
        return self._launcher is not None and self._launcher.poll() is None
