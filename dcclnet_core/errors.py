"""Exception types with an error code and a parameterized message, which are shown to the user without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dcclnet_core.messages import Message

# The allocation failure messages of torch (CUDA, MPS, Linux, Windows), ITK, C++, the dynamic loader and Python.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|can't allocate memory|not enough memory|failed to allocate|bad.alloc|ALLOC_FAILED"
    "|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


class EngineError(Exception):
    """An operation failed. The message states the cause and the remedy.

    Args:
        code: A stable identifier of the cause, such as `disk-full`.
        template: A `str.format` template with named fields, or a `Message`.
        **parameters: The value of each field of `template`.
    """

    exit_status = 1

    def __init__(self, code: str, template: str, /, **parameters: Any) -> None:
        self.code = code
        self.message = template if isinstance(template, Message) else Message(template, **parameters)
        super().__init__(self.message)

    @property
    def parameters(self) -> dict[str, Any]:
        """Return the values of the message's fields, by name."""
        return self.message.parameters

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes `args` to `__init__`, so that an error raised in a worker process could not be unpickled.
        return Exception.__new__, (type(self), *self.args), vars(self)


class InputError(EngineError):
    """The user's files or settings are invalid."""

    exit_status = 2


class AmbiguousInputError(InputError):
    """The input has several interpretations, and the user must select one.

    Args:
        code: A stable identifier of the cause.
        template: A `str.format` template with named fields, or a `Message`.
        choices: One dataset option per interpretation, as `key=value`.
        **parameters: The value of each field of `template`.
    """

    def __init__(self, code: str, template: str, choices: tuple[str, ...], /, **parameters: Any) -> None:
        super().__init__(code, template, **parameters)
        self.choices = choices


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on the host or on the device."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def translate_exceptions(*, out_of_memory_hint: str = "Close other programs and try again.") -> Iterator[None]:
    """Convert disk, file access and memory errors to `EngineError`. Other exceptions propagate unchanged.

    Args:
        out_of_memory_hint: The remedy to state after a failed allocation. It may be a `Hint`.

    Raises:
        EngineError: The disk is full, or memory is exhausted.
        InputError: Any other `OSError` names a file.
    """
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            location = Message(" while writing {path}", path=error.filename) if error.filename else ""
            raise EngineError(
                "disk-full",
                "The disk is full{location}. What was saved earlier is intact. Free some space and try again.",
                location=location,
            ) from error
        if error.filename is None:
            raise
        raise InputError(
            "file-inaccessible",
            "Cannot use {path}: {cause}. Check the path and its permissions.",
            path=error.filename,
            cause=error.strerror,
        ) from error
    except (MemoryError, RuntimeError, ImportError) as error:
        if not is_out_of_memory(error):
            raise
        raise EngineError(
            "out-of-memory", "Ran out of memory. What was saved earlier is intact. {hint}", hint=out_of_memory_hint
        ) from error


def format_suggestion(invalid_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `invalid_name`, or else lists them all."""
    names = list(valid_names)
    close_matches = difflib.get_close_matches(invalid_name.lower(), names, n=1)
    return f"Did you mean '{close_matches[0]}'?" if close_matches else f"Use one of: {', '.join(names)}."
