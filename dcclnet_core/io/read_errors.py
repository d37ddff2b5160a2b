"""Translate file reading failures into errors that name the file, the cause and the remedy."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel

from dcclnet_core.errors import EngineError, InputError, is_out_of_memory
from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames

ReaderWarnings = tuple[tuple[str, Message], ...]
"""A finding code and a message for each problem that does not prevent reading a file."""

_SIGNATURE_BYTES = 32
# The error code and the cause, by the first bytes of a file that is not an image.
_CAUSES_BY_SIGNATURE = {
    b"version https://git-lfs": (
        "git-lfs-pointer",
        "it is a Git LFS pointer. Run `git lfs pull` to download the data.",
    ),
    b"/annex/objects/": ("git-annex-pointer", "it is a git-annex pointer. Run `git annex get` to download the data."),
    b"PK\x03\x04": ("zip-archive", "it is a ZIP archive. Extract it."),
}
_GZIP_SIGNATURE = b"\x1f\x8b"
# An uncompressed NIfTI-1 file starts with the size of its header, in either byte order.
_NIFTI_HEADER_BYTES = 348
_NIFTI_SIGNATURES = _NIFTI_HEADER_BYTES.to_bytes(4, "little"), _NIFTI_HEADER_BYTES.to_bytes(4, "big")


class UnreadableFileError(ValueError):
    """A file's content is invalid. `translate_read_errors` converts this to an `InputError` that names the file.

    Args:
        code: The code of that `InputError`.
        template: A `str.format` template for the cause and the remedy, which follow `<path> cannot be read:`.
        **parameters: The value of each field of `template`.
    """

    def __init__(self, code: str, template: str, /, **parameters: Any) -> None:
        self.code = code
        super().__init__(Message(template, **parameters))

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes `args` to `__init__`, which would fail when the error is unpickled.
        return ValueError.__new__, (type(self), *self.args), vars(self)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception that is raised while reading a file to an `EngineError`.

    Args:
        path: The file that is read inside the context.

    Raises:
        InputError: The file cannot be opened or parsed.
        EngineError: Memory is exhausted. An `EngineError` from inside the context propagates unchanged.
    """
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # Parsing a corrupt file can raise any type of exception.
        if is_out_of_memory(error):  # This is not an InputError, since the file may be valid.
            raise EngineError(
                "out-of-memory",
                "Ran out of memory while reading {path}. Close other programs, or crop the file.",
                path=path,
            ) from error
        if not os.access(path, os.R_OK):
            raise InputError(
                "file-inaccessible", "{path} cannot be opened. Check its permissions.", path=path
            ) from error
        cause = _diagnose_signature(path) or _diagnose_exception(error)
        raise InputError(cause.code, "{path} cannot be read: {cause}", path=path, cause=cause) from error


def _diagnose_signature(path: Path) -> UnreadableFileError | None:
    """Return the cause if the first bytes of the file contradict its extension."""
    try:
        with path.open("rb") as file:
            prefix = file.read(_SIGNATURE_BYTES)
    except OSError:
        return None
    if not prefix:
        return UnreadableFileError("file-empty", "it is empty. Copy or export it again.")
    for signature, (code, cause) in _CAUSES_BY_SIGNATURE.items():
        if prefix.startswith(signature):
            return UnreadableFileError(code, cause)
    extension = filenames.get_extension(path)
    if extension == ".nii.gz" and prefix.startswith(_NIFTI_SIGNATURES):
        return UnreadableFileError("extension-mismatch", "it is not gzip-compressed. Change its extension to .nii.")
    if extension == ".nii" and prefix.startswith(_GZIP_SIGNATURE):
        return UnreadableFileError("extension-mismatch", "it is gzip-compressed. Change its extension to .nii.gz.")
    return None


def _diagnose_exception(error: Exception) -> UnreadableFileError:
    """Infer the cause from the type or the text of an exception from ITK, nibabel or h5py."""
    if isinstance(error, UnreadableFileError):
        return error
    if isinstance(error, OSError) and error.filename:
        return UnreadableFileError(
            "file-inaccessible",
            "{path}: {reason}. Check the file and its permissions.",
            path=error.filename,
            reason=error.strerror,
        )
    error_text = str(error)
    if "orthonormal" in error_text:
        return UnreadableFileError("invalid-orientation", "it has an invalid orientation. Export it again.")
    if isinstance(error, nibabel.spatialimages.HeaderDataError):
        return UnreadableFileError(
            "invalid-header", "its NIfTI header is invalid ({cause}). Export it again.", cause=error
        )
    if match := re.search(r"couldn't open \"(.*?)\"", error_text):
        return UnreadableFileError(
            "data-file-not-found",
            "its data file {path} does not exist or cannot be opened. Copy it together with the header.",
            path=match[1],
        )
    if re.search(r"(doesn't match|independent axes.*) dimension of space|dependent axis", error_text, re.DOTALL):
        return UnreadableFileError(
            "invalid-header",
            "its axes do not match its NRRD space, and `kinds` does not mark one as time or list. Save it as NIfTI.",
        )
    if "nrrdSpacingStatusScalarWithSpace" in error_text:
        return UnreadableFileError(
            "invalid-header",
            "its NRRD header has both `space` and `spacings`. Replace `spacings` with `space directions`.",
        )
    if "ReadImageInformation" in error_text and (details := re.findall(r"\[nrrd\] \w+: (.*)", error_text)):
        return UnreadableFileError(
            "invalid-header",
            "its NRRD header is invalid or incomplete ({detail}). Export it again.",
            detail=details[-1].strip(),
        )
    if re.search("plugin|required filter", error_text):
        return UnreadableFileError(
            "unsupported-encoding",
            "it is compressed with an HDF5 filter that is not installed. Save it with gzip compression.",
        )
    return UnreadableFileError(
        "file-corrupt", "it is damaged, truncated or not in the format of its extension. Copy or export it again."
    )
