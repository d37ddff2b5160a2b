"""Configure the C runtime's locale so that ITK can open non-ASCII paths on Windows."""

import ctypes
import locale
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ENABLE_PER_THREAD_LOCALE = 1


def enable_utf8_paths() -> None:
    """Make the C runtime of this process decode narrow paths as UTF-8, which is how SimpleITK passes them.

    Only `LC_CTYPE` is set, since `LC_NUMERIC` could put decimal commas in headers.
    """
    if sys.platform == "win32":
        with suppress(locale.Error):  # Raised before Windows 10 version 1803, where ASCII paths still work.
            locale.setlocale(locale.LC_CTYPE, ".UTF-8")


@contextmanager
def preserve_utf8_paths() -> Iterator[None]:
    """Keep UTF-8 paths working during and after a call to ITK's DICOM reader.

    That reader resets the locale to "C" while other threads may be opening files, so the calling thread gets a
    thread-local locale for the duration of the context.
    """
    if sys.platform == "win32":
        previous_mode = ctypes.cdll.ucrtbase._configthreadlocale(_ENABLE_PER_THREAD_LOCALE)
    try:
        yield
    finally:
        if sys.platform == "win32":
            ctypes.cdll.ucrtbase._configthreadlocale(previous_mode)
        enable_utf8_paths()
