"""The file-based protocol between Slicer and one engine subprocess. Either may exit without affecting the other."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message, attach_templates, restore_messages
from dcclnet_core.schemas import events
from dcclnet_core.utils.atomic_io import write_bytes_atomically, write_json
from dcclnet_core.utils.file_lock import acquire_file_lock, is_lock_held

IDLE_TIMEOUT_SECONDS = 300
"""The time for which a persistent worker waits for its next request."""


@dataclass(frozen=True)
class JobDirectory:
    """The directory of one engine subprocess, with its request, events, response and locks."""

    path: Path

    @property
    def request_path(self) -> Path:
        """Return the path of the request, which the client writes."""
        return self.path / "request.json"

    @property
    def events_path(self) -> Path:
        """Return the path of the current request's events, in JSON Lines format."""
        return self.path / "events.jsonl"

    @property
    def response_path(self) -> Path:
        """Return the path of the response, which exists once the job has ended."""
        return self.path / "answer.json"

    @property
    def log_path(self) -> Path:
        """Return the path of the subprocess's standard output and standard error."""
        return self.path / "output.log"

    @property
    def pid_path(self) -> Path:
        """Return the file with the ID to kill: the process ID on Windows, and the process group ID elsewhere."""
        return self.path / "process"

    @property
    def worker_lock_path(self) -> Path:
        """Return the path of the lock that the subprocess holds for its lifetime."""
        return self.path / "worker.lock"

    @property
    def keepalive_lock_path(self) -> Path:
        """Return the path of the lock that the client holds to make the subprocess wait for further requests."""
        return self.path / "keeper.lock"

    @property
    def file_paths(self) -> tuple[Path, ...]:
        """Return the paths of all protocol files except the keepalive lock."""
        return (
            self.request_path,
            self.events_path,
            self.response_path,
            self.log_path,
            self.pid_path,
            self.worker_lock_path,
        )

    def write_request(self, job: str, arguments: dict[str, Any]) -> None:
        """Delete the previous response and events, and write a request for `job` with its `arguments`."""
        for stale_path in (self.response_path, self.events_path):
            stale_path.unlink(missing_ok=True)
        request = {"version": events.PROTOCOL_VERSION, "job": job, "arguments": arguments}
        write_json(self.request_path, attach_templates(request))

    def read_request(self) -> tuple[str, dict[str, Any]]:
        """Read the current request.

        Returns:
            The job name and its arguments.

        Raises:
            InputError: The request has a newer protocol version.
        """
        request = restore_messages(json.loads(self.request_path.read_bytes()))
        if request["version"] > events.PROTOCOL_VERSION:
            raise InputError(
                "newer-format", "{path} was made by a newer DCCLNet. Update DCCLNet.", path=self.request_path
            )
        return request["job"], request["arguments"]

    def write_response(self, content: dict[str, Any]) -> None:
        """Write `content`, which has either `result` or `error` and `code`, as the response."""
        write_json(self.response_path, attach_templates({"version": events.PROTOCOL_VERSION} | content))

    def read_response(self) -> dict[str, Any] | None:
        """Return the response with its messages restored, or None if there is none yet."""
        return restore_messages(json.loads(self.response_path.read_bytes())) if self.response_path.exists() else None

    @contextmanager
    def acquire_worker_lock(self) -> Iterator[None]:
        """Hold the worker lock and record this process's ID. Raise `InputError` if the lock is already held."""
        error_message = Message("Another process is working in {path}.", path=self.path)
        with acquire_file_lock(self.worker_lock_path, error_message=error_message):
            process_id = os.getpid() if sys.platform == "win32" else os.getpgrp()
            write_bytes_atomically(self.pid_path, str(process_id).encode())
            yield

    def has_worker(self) -> bool:
        """Return whether the subprocess is alive, according to its lock, because process IDs are reused."""
        return is_lock_held(self.worker_lock_path)
