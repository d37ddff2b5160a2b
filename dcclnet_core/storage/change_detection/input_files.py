"""Change tokens and digests of a case's files. Only the standard library is used, so Slicer can compute them too."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Case
from dcclnet_core.utils.atomic_io import compute_sha256, get_change_token
from dcclnet_core.utils.codec import format_hash_input

_DETACHED_HEADER_EXTENSIONS = ".mhd", ".nhdr"
_DATA_FILE_FIELD = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.+?) *$", re.MULTILINE | re.IGNORECASE)
_MAX_SLICE_DIRECTORY_FILES = 3  # one slice and its sidecar files


class ChangeTokenCalculator:
    """Computes tokens from file metadata. Each instance lists a directory once, so use a new one for each pass."""

    def __init__(self) -> None:
        self._directory_tokens: dict[Path, str] = {}
        self._stack_directory_tokens: dict[Path, str] = {}
        self._file_counts: dict[Path, int] = {}

    def compute_token(self, case: Case) -> str:
        """Return a token that changes with the options and files of `case`, but not when their directory moves."""
        tokens = ", ".join(ascii(self._compute_path_token(path)) for path in list_case_files(case))
        return _hash_text(f"[{format_hash_input(case.options)}, {tokens}]")

    def _compute_path_token(self, path: Path) -> object:
        with suppress(OSError):
            if path.is_dir():
                return self._compute_directory_token(path)
            data_path = find_data_file(path)
            if filenames.get_file_format(path) and data_path.is_file():
                return get_change_token(path), get_change_token(data_path)
            # A DICOM series, or a detached header with several data files.
            token = self._compute_directory_token(path.parent)
            if not filenames.get_file_format(path) and self._file_counts[path.parent] <= _MAX_SLICE_DIRECTORY_FILES:
                return get_change_token(path), token, self._compute_stack_directory_token(path.parent.parent)
            return get_change_token(path), token
        return None

    def _compute_directory_token(self, directory: Path) -> str:
        if directory not in self._directory_tokens:
            file_tokens = sorted((path.name, get_change_token(path)) for path in directory.iterdir() if path.is_file())
            self._directory_tokens[directory] = _hash_repr(file_tokens)
            self._file_counts[directory] = len(file_tokens)
        return self._directory_tokens[directory]

    def _compute_stack_directory_token(self, directory: Path) -> str:
        """Hash each subdirectory that may contain one slice of a DICOM stack, since no header can be parsed here."""
        if directory not in self._stack_directory_tokens:
            tokens = []
            for subdirectory in directory.glob("[!.]*/"):
                with suppress(OSError):
                    token = self._compute_directory_token(subdirectory)
                    if 0 < self._file_counts[subdirectory] <= _MAX_SLICE_DIRECTORY_FILES:
                        tokens.append(token)
            self._stack_directory_tokens[directory] = _hash_repr(sorted(tokens))
        return self._stack_directory_tokens[directory]


def list_case_files(case: Case) -> tuple[Path, ...]:
    """Return the scan paths of `case`, followed by its label path if it has one."""
    return (*case.source.file_paths, case.label_path) if case.label_path else case.source.file_paths


def replace_case_paths(case: Case, new_paths: Mapping[Path, Path]) -> Case:
    """Return a copy of `case` in which each path that is a key of `new_paths` is replaced by its value."""
    image_path, *extra_modality_paths = (new_paths.get(path, path) for path in case.source.file_paths)
    label_path = new_paths.get(case.label_path, case.label_path) if case.label_path else None
    return replace(case, image_path=image_path, extra_modality_paths=tuple(extra_modality_paths), label_path=label_path)


def is_case_unavailable(case: Case) -> bool:
    """Return whether the scan of `case`, or its label's directory, is missing, as on an unmounted drive.

    A label that is missing from an existing directory has been removed, which is a change.
    """
    required_paths = (*case.source.file_paths, case.label_path.parent) if case.label_path else case.source.file_paths
    return not all(map(is_accessible, required_paths))


def is_accessible(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this does not raise for a disconnected or forbidden path."""
    return os.access(path, os.F_OK)


def find_data_file(path: Path) -> Path:
    """Return the file that a detached header names for its voxels, or `path` for any other format."""
    if filenames.get_extension(path) not in _DETACHED_HEADER_EXTENSIONS:
        return path
    match = _DATA_FILE_FIELD.search(path.read_text("utf-8", "replace"))
    return path.parent / match[1] if match else path


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of `path`, or of the data file that it names. Return None if it cannot be read."""
    with suppress(OSError):
        data_path = find_data_file(path)
        return _hash_file(data_path, get_change_token(data_path))
    return None


@lru_cache(maxsize=256)
def _hash_file(path: Path, change_token: tuple[int, ...]) -> str:
    return compute_sha256(path)


def _hash_repr(value: object) -> str:
    return _hash_text(ascii(value))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
