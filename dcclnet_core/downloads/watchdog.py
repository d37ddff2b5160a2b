"""Stall timeout and error messages for downloads. A firewall may drop packets, and libraries retry for minutes."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from dcclnet_core.errors import EngineError
from dcclnet_core.schemas.events import Event

_Result = TypeVar("_Result")
_POLL_INTERVAL_SECONDS = 0.2
STALL_TIMEOUT_SECONDS = 16.0
CONNECTION_FAILURE_MESSAGE = "this computer is offline, or a firewall or proxy blocks the connection"
CERTIFICATE_FAILURE_MESSAGE = (
    "the server's TLS certificate could not be verified; if a proxy inspects TLS, add its CA certificate to the "
    "system's certificate store, or name that file in SSL_CERT_FILE"
)


class DownloadError(EngineError):
    """A download failed. The message is a clause that states only the cause; callers add the subject and the remedy."""


def is_certificate_failure(log: str) -> bool:
    """Detect a failed TLS certificate verification by its identifiers, because Windows and macOS localize the text.

    Args:
        log: A traceback, or pip's output.

    Returns:
        Whether `log` reports such a failure.
    """
    return "SSLCertVerificationError" in log or "CERTIFICATE_VERIFY_FAILED" in log


def create_download_error(resource_name: str, cause: str = CONNECTION_FAILURE_MESSAGE) -> EngineError:
    """Return the error for a failed download of `resource_name`, which starts the sentence, with the clause `cause`."""
    return EngineError(
        "download-failed",
        "{resource} could not be downloaded: {cause}. "
        "Check the system's proxy settings and try again, or install from a directory prepared on another computer.",
        resource=resource_name,
        cause=cause,
    )


def create_download_progress_event(resource_name: str, received_bytes: int, total_bytes: int) -> Event:
    """Create a `progress` event for a download.

    Args:
        resource_name: The name to display.
        received_bytes: The number of bytes received so far.
        total_bytes: The size of the download, or 0 if it is unknown.

    Returns:
        An event whose `progress` detail is the completed fraction, or None if the size is unknown.
    """
    if total_bytes:
        amount = f"{received_bytes / 1e6:.0f} of {total_bytes / 1e6:.0f} MB"
        progress = received_bytes / total_bytes
    else:
        amount = f"{received_bytes / 1e6:.0f} MB"
        progress = None
    return Event("progress", f"Downloading {resource_name}: {amount}", {"progress": progress})


class DownloadWatchdog:
    """Fails a download that does not report progress, by calling `reset_timeout`, within the stall timeout."""

    def __init__(self) -> None:
        self.reset_timeout()

    def reset_timeout(self, timeout_seconds: float | None = None) -> None:
        """Move the deadline to `timeout_seconds` from now. None means `STALL_TIMEOUT_SECONDS`."""
        self._deadline = time.monotonic() + (timeout_seconds or STALL_TIMEOUT_SECONDS)

    def run_with_timeout(self, resource_name: str, download: Callable[[], _Result]) -> _Result:
        """Run a download on a daemon thread. A timeout does not stop the thread, so the process must exit soon after.

        Args:
            resource_name: The name of the download, for the error message.
            download: The function to run. Its exceptions propagate.

        Returns:
            The result of `download`.

        Raises:
            EngineError: The deadline passed. Its `__cause__` is a `DownloadError`.
        """
        future: Future[_Result] = Future()

        def run_download() -> None:
            try:
                future.set_result(download())
            except Exception as error:
                future.set_exception(error)

        self.reset_timeout()
        threading.Thread(target=run_download, daemon=True).start()
        while not wait([future], timeout=_POLL_INTERVAL_SECONDS).done:
            if time.monotonic() > self._deadline:
                cause = DownloadError("connection-failed", CONNECTION_FAILURE_MESSAGE)
                raise create_download_error(resource_name) from cause
        return future.result()
