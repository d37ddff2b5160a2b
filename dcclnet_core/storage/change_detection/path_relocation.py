"""Map the absolute paths that a run stored to where the files are after a rename, move or copy.

Data files are grouped by the top-level entry that contains them in their anchor, which is their nearest common ancestor
with the run. A group is searched for below the run's current ancestors, and is accepted only if its content matches.
That match also relocates its sibling groups, so that a copy uses its own labels even after they have been corrected.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeVar

from dcclnet_core.storage.change_detection.input_files import is_accessible

_MAX_SAMPLED_GROUPS = 8
_MAX_SAMPLED_FILES = 3
_Item = TypeVar("_Item")
_Parts = tuple[str, ...]


@dataclass(frozen=True)
class PathRebase:
    """Replaces the leading components `old_prefix` of a path with `new_directory`."""

    old_prefix: _Parts
    new_directory: Path

    def applies_to(self, path: Path) -> bool:
        """Return whether `path` starts with `old_prefix`."""
        return _split_path(path)[: len(self.old_prefix)] == self.old_prefix

    def apply(self, path: Path) -> Path:
        """Return `path` with its prefix replaced, or unchanged if it has another prefix."""
        if not self.applies_to(path):
            return path
        return self.new_directory.joinpath(*_split_path(path)[len(self.old_prefix) :])

    def strip_common_suffix(self) -> "PathRebase":
        """Return this rebase without the trailing components that both of its sides share."""
        if len(self.old_prefix) > 1 and self.old_prefix[-1] == self.new_directory.name:
            return PathRebase(self.old_prefix[:-1], self.new_directory.parent).strip_common_suffix()
        return self


ContentMatcher = Callable[[Sequence[Path], PathRebase], bool]
"""Returns whether a group's stored paths, once rebased, have the content that the run recorded."""


class PathRelocator:
    """Finds the current paths of a run's files.

    Args:
        old_location: The run's path when its paths were stored, or None for formats 1 and 2, which did not record it.
        run_directory: The run's current path.
    """

    def __init__(self, old_location: str | None, run_directory: Path) -> None:
        self._old_parts = _split_path(old_location) if old_location else ()
        self._run_directory = Path(os.path.normpath(run_directory))
        # The value is True for a copy, whose original files still exist, and False for a move.
        self._verified_rebases: dict[PathRebase, bool] = {}

    @property
    def has_moved(self) -> bool:
        """Return whether the run's path differs from the stored one, or none was stored."""
        return self._old_parts != self._run_directory.parts

    def locate_data_files(self, paths: Sequence[Path], matches_content: ContentMatcher) -> dict[Path, Path]:
        """Locate the scans and labels, and retain the verified rebases for the other methods.

        Args:
            paths: The stored paths of all scans and labels.
            matches_content: Verifies a candidate location of a group of files.

        Returns:
            The current path for each stored path. A file that cannot be located maps to its stored path.
        """
        groups = _group_files(paths, self._old_parts)
        for directory, files in groups.items():
            anchor = _find_common_prefix(directory, self._old_parts)
            if any(
                len(rebase.old_prefix) >= len(anchor) and rebase.applies_to(files[0])
                for rebase in self._verified_rebases
            ):
                continue
            original_exists = any(map(is_accessible, files))
            for rebase in self._list_candidates(directory, original_exists):
                if matches_content(files, rebase):
                    self._verified_rebases[rebase] = original_exists
                    break
        new_paths: dict[Path, Path] = {}
        for files in groups.values():
            selected_rebase = self._select_rebase(files, is_data=True)
            new_paths |= {path: selected_rebase.apply(path) if selected_rebase else path for path in files}
        return new_paths

    def relocate_with_data(self, path: Path) -> Path:
        """Return the current location of `path`, assuming it moved with the data. Call `locate_data_files` first."""
        rebase = self._select_rebase([path], is_data=False)
        return rebase.apply(path) if rebase else path

    def locate_file(self, path: Path, is_same_file: Callable[[Path], bool]) -> Path:
        """Locate a model, weights or project file. Call `locate_data_files` first.

        Args:
            path: The stored path.
            is_same_file: Returns whether an existing candidate is that file.

        Returns:
            The first matching candidate, or else the result of `relocate_with_data`.
        """
        original_exists = is_accessible(path)
        default_path = self.relocate_with_data(path)
        candidates: Iterable[Path] = (
            rebase.apply(path) for rebase in self._list_candidates(_split_path(path)[:-1], original_exists)
        )
        if not is_accessible(default_path) and is_accessible(default_path.parent.parent):
            # The file's directory may have been renamed.
            sibling_paths = (sibling / path.name for sibling in default_path.parent.parent.glob("*"))
            candidates = chain(candidates, sibling_paths)
        return next((match for match in candidates if is_accessible(match) and is_same_file(match)), default_path)

    def _select_rebase(self, files: Sequence[Path], *, is_data: bool) -> PathRebase | None:
        for rebase in sorted(self._verified_rebases, key=lambda candidate: -len(candidate.old_prefix)):
            if rebase.applies_to(files[0]) and (
                # A data file that was deleted from a copy does not fall back to the original.
                (is_data and self._verified_rebases[rebase])
                or any(is_accessible(rebase.apply(path)) for path in files)
                or not any(map(is_accessible, files))
            ):
                return rebase
        # Files outside the verified directory are rebased too if a common ancestor moved with the same layout.
        for verified_rebase, is_copy in self._verified_rebases.items():
            rebase = verified_rebase.strip_common_suffix()
            if (
                rebase.applies_to(files[0])
                and (is_copy or not any(map(is_accessible, files)))
                and any(is_accessible(rebase.apply(path)) for path in files)
            ):
                return rebase
        return None

    def _list_candidates(self, directory: _Parts, original_exists: bool) -> Iterator[PathRebase]:
        """Yield the rebases to try for `directory`, starting with the one that keeps its path relative to the run."""
        if not self.has_moved:
            return
        anchor = _find_common_prefix(directory, self._old_parts)
        run_paths = dict.fromkeys((self._run_directory, self._run_directory.resolve()))
        depth = len(self._old_parts) - len(anchor)
        ancestor_lists = [(path, *path.parents) for path in run_paths]
        candidates = [
            PathRebase(anchor, ancestors[depth]) for ancestors in ancestor_lists if anchor and depth < len(ancestors)
        ]
        # An existing original is superseded only by a directory that is nearer to the run.
        min_length = len(_find_common_prefix(directory, self._run_directory.parts)) + 1 if original_exists else 0
        lengths = [len(anchor)] if original_exists and self._old_parts else range(1, len(directory) + 1)
        candidates += [
            PathRebase(directory[:length], ancestor)
            for ancestor in chain(*ancestor_lists)
            if len(ancestor.parts) >= min_length
            for length in lengths
            if length
        ]
        yield from (rebase for rebase in dict.fromkeys(candidates) if rebase.new_directory.parts != rebase.old_prefix)


def select_sample_files(paths: Sequence[Path], run_directory: Path) -> list[Path]:
    """Return the sample of `paths` whose digests the run in `run_directory` stores to recognize its moved data."""
    run_parts = _split_path(run_directory)
    groups_by_anchor = defaultdict(list)
    for directory, files in _group_files(paths, run_parts).items():
        groups_by_anchor[_find_common_prefix(directory, run_parts)].append(files)
    groups = (files for siblings in groups_by_anchor.values() for files in sample_evenly(siblings, _MAX_SAMPLED_GROUPS))
    return [path for files in groups for path in sample_evenly(files)]


def sample_evenly(items: Sequence[_Item], max_count: int = _MAX_SAMPLED_FILES) -> list[_Item]:
    """Return up to `max_count` of `items` at evenly spaced indices, starting with the first."""
    sample_count = min(len(items), max_count)
    return [items[index * len(items) // sample_count] for index in range(sample_count)]


def _group_files(paths: Sequence[Path], run_parts: _Parts) -> dict[_Parts, list[Path]]:
    directories = {path: _split_path(path)[:-1] for path in paths}
    # Without the run's old location, the files' common ancestor separates scans from labels.
    reference = run_parts or _find_common_prefix(*directories.values())
    groups = defaultdict(list)
    for path, directory in directories.items():
        groups[directory[: len(_find_common_prefix(directory, reference)) + 1]].append(path)
    return groups


def _split_path(path: str | Path) -> _Parts:
    """Split a path that may have been stored on another operating system."""
    windows_path = PureWindowsPath(path)
    if windows_path.drive:
        return PureWindowsPath(os.path.normpath(windows_path)).parts
    return PurePosixPath(Path(os.path.normpath(path)).as_posix()).parts


def _find_common_prefix(*paths: _Parts) -> _Parts:
    columns = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in columns)
