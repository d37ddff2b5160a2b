"""Atomic file writes, append-only JSON Lines files, and file checksums and change tokens."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError

PARTIAL_FILE_PREFIX = ".partial-"
_RETRY_DELAYS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


def replace_with_retry(source: Path, target: Path) -> None:
    """Rename a file as `Path.replace` does, with retries, because virus scanners keep files open on Windows.

    Args:
        source: The file to rename.
        target: Its new path, which is overwritten if it exists.

    Raises:
        PermissionError: The rename still fails after about three seconds.
    """
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(delay_seconds)
    source.replace(target)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Write a file through a temporary one, so that a reader or a crash never leaves partial content visible.

    Args:
        target: The file to create or replace. Missing parent directories are created.

    Yields:
        The temporary path to write. It has the extension of `target`, and replaces it if the block succeeds.

    Raises:
        OSError: Writing failed. The error's `filename` is `target`, not the temporary path.
    """
    partial_path = target.with_name(PARTIAL_FILE_PREFIX + target.name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial_path
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        replace_with_retry(partial_path, target)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(target)
        raise
    finally:
        with suppress(OSError):
            partial_path.unlink()


def write_bytes_atomically(target: Path, content: bytes | memoryview) -> None:
    """Write `content` to `target` with `write_atomically`."""
    with write_atomically(target) as partial_path:
        partial_path.write_bytes(content)


def copy_file_atomically(source: Path, target: Path) -> None:
    """Copy the content of `source` to `target` with `write_atomically`."""
    with write_atomically(target) as partial_path:
        shutil.copyfile(source, partial_path)


def get_change_token(path: Path) -> tuple[int, ...]:
    """Return metadata that changes when `path` is modified, or is replaced by a copy with the same mtime."""
    file_stat = path.stat()
    return file_stat.st_mtime_ns, file_stat.st_ctime_ns, file_stat.st_size, file_stat.st_ino


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_nonexistent_path(path: Path) -> None:
    """Raise `InputError` if `path` exists."""
    if path.exists():
        raise InputError(
            "output-exists",
            "{path} exists, and will not be overwritten. Delete it, or specify another path.",
            path=path,
        )


def find_unused_path(preferred_path: Path, format_numbered_name: Callable[[int], str]) -> Path:
    """Find a path that does not exist yet.

    Args:
        preferred_path: The path to return if it is unused.
        format_numbered_name: Returns an alternative file name for a number, which counts from 2.

    Returns:
        `preferred_path`, or the first unused alternative in the same directory.
    """
    numbered_paths = (preferred_path.with_name(format_numbered_name(number)) for number in count(2))
    return next(path for path in numbered_paths if not path.exists()) if preferred_path.exists() else preferred_path


def write_json(target: Path, content: Any) -> None:
    """Write indented JSON atomically.

    Args:
        target: The file to create or replace.
        content: JSON data, in which paths are written as strings.

    Raises:
        ValueError: `content` contains NaN or infinity.
    """
    write_bytes_atomically(target, json.dumps(content, indent=1, default=os.fspath, allow_nan=False).encode() + b"\n")


def append_json_line(path: Path, content: Any, *, fsync: bool = False) -> None:
    """Append one record to a JSON Lines file, after terminating any partial line that a killed writer left.

    Args:
        path: The file, which is created if necessary.
        content: JSON data, in which paths are written as strings.
        fsync: Whether to flush the record to the disk before returning.
    """
    with path.open("ab+") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(separator + json.dumps(content, default=os.fspath).encode() + b"\n")
        if fsync:
            file.flush()
            os.fsync(file.fileno())


class JsonLinesReader:
    """Reads the JSON Lines file at `path` incrementally, while another process may be appending to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new_records(self) -> Iterator[Any]:
        """Yield each complete record that has not been read yet. Invalid lines and a missing file are ignored."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    if line.endswith(b"\n"):  # an unterminated last line may be incomplete, so it is read again
                        self._offset += len(line)
                    continue
                self._offset += len(line)
                yield record


def read_json_lines(path: Path) -> Iterator[Any]:
    """Iterate over the records in `path`. Invalid lines are skipped, and a missing file is empty."""
    return JsonLinesReader(path).read_new_records()
