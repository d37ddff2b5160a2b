"""An engine process that stays alive between requests, so that later requests skip the import time."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dcclnet_core.messages import Message
from dcclnet_core.storage.job_directory import IDLE_TIMEOUT_SECONDS
from dcclnet_core.utils.file_lock import acquire_file_lock
from DCCLNetSlicerLib.client.engine_process import EngineProcess

_IDLE_MARGIN_SECONDS = 10
"""A worker this close to its idle timeout is not reused, because it could exit as the request arrives."""


class PersistentWorker(EngineProcess):
    """Keeps an engine process alive by holding a file lock, so the process exits even if Slicer crashes.

    Args:
        path: The job directory.

    Raises:
        InputError: The directory's keepalive lock cannot be acquired.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._last_request_time = time.monotonic()
        self._keepalive_lock = ExitStack()
        error_message = Message("{directory} is in use.", directory=path)
        self._keepalive_lock.enter_context(
            acquire_file_lock(self.job_directory.keepalive_lock_path, error_message=error_message)
        )

    def submit_request(self, job_name: str, arguments: dict[str, Any]) -> bool:
        """Pass another request to the idle process.

        Args:
            job_name: A job that `dcclnet_core.service.dispatcher` knows.
            arguments: The job's arguments, which are stored as JSON.

        Returns:
            False if the request was not submitted, for example because the process may have exited.
        """
        if not self._is_accepting_requests():
            return False
        try:
            self.job_directory.write_request(job_name, arguments)
        except PermissionError:  # A virus scanner has the previous response open.
            return False
        # If the process dies now, this file keeps the previous job's last log line from being reported as the cause.
        self.job_directory.events_path.touch()
        self._last_request_time = time.monotonic()
        return True

    def release_keepalive_lock(self) -> None:
        """Let the process exit, without waiting for it."""
        self._keepalive_lock.close()

    def kill(self) -> None:
        """Release the keepalive lock and kill the process tree."""
        self.release_keepalive_lock()
        super().kill()

    def _is_accepting_requests(self) -> bool:
        return (
            time.monotonic() - self._last_request_time < IDLE_TIMEOUT_SECONDS - _IDLE_MARGIN_SECONDS
            and self.is_alive()
            and self.job_directory.keepalive_lock_path.exists()
            and not self.job_directory.request_path.exists()
        )
