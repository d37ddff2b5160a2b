"""An exclusive file lock that the operating system releases when the owning process exits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dcclnet_core.errors import InputError

if sys.platform == "win32":
    import msvcrt

    def _lock_descriptor(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock_descriptor(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def acquire_file_lock(path: Path, *, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock for the duration of the block, without waiting for it.

    Args:
        path: The lock file, which is created if necessary and is not deleted.
        error_message: The text or `Message` to report if the lock is already held.

    Raises:
        InputError: The lock is already held, or the file system does not support locks.
    """
    with path.open("ab") as file:
        try:
            _lock_descriptor(file.fileno())
        except (BlockingIOError, PermissionError):
            raise InputError("lock-held", "{message}", message=error_message) from None
        except OSError as error:
            raise InputError(
                "lock-unsupported",
                "{path} is on a drive that cannot lock files. Use a local directory.",
                path=path.parent,
            ) from error
        yield


def is_lock_held(path: Path) -> bool:
    """Return whether any process, including this one, holds the lock on `path`."""
    if not path.exists():
        return False
    with path.open("ab") as file:
        try:
            _lock_descriptor(file.fileno())
        except (BlockingIOError, PermissionError):
            return True
    return False
