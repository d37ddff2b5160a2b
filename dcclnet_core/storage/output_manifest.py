"""The manifest of the files that `segment` wrote into a directory, which distinguishes them from the user's files."""

import hashlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from dcclnet_core.schemas import events
from dcclnet_core.utils.atomic_io import (
    PARTIAL_FILE_PREFIX,
    append_json_line,
    compute_sha256,
    get_change_token,
    read_json_lines,
)

MANIFEST_FILE_NAME = ".dcclnet-results.jsonl"


@lru_cache(maxsize=1)  # a scan may have a result for each frame, and an overlay
def _compute_scan_digest(scan_path: Path, change_token: tuple[int, ...]) -> str:
    return compute_sha256(scan_path)


def _iterate_scan_hashes(scan_path: Path) -> Iterator[str]:
    """Yield the hash of the scan's path, then the hash of its content, which is computed only if it is requested."""
    yield hashlib.sha256(bytes(scan_path.resolve())).hexdigest()  # hashed, since a path may name the patient
    yield _compute_scan_digest(scan_path, get_change_token(scan_path))


class OutputManifest:
    """Reads and extends manifests. Each output directory has one, read on first use, so it can be moved or copied."""

    def __init__(self) -> None:
        self._entries_by_directory: dict[Path, dict[str, list[dict[str, Any]]]] = {}

    def record_output(
        self,
        output_path: Path,
        *,
        content_path: Path,
        scan_path: Path,
        classes: list[dict[str, Any]],
        fingerprints: Sequence[str] = (),
    ) -> None:
        """Record an output before it is moved into place, so that a crash in between leaves no unrecorded file.

        Args:
            output_path: The final path of the output.
            content_path: The temporary file that has its content.
            scan_path: The scan that was segmented.
            classes: The model's encoded classes.
            fingerprints: The fingerprints of the predicted segments.
        """
        entry = {
            "version": events.PROTOCOL_VERSION,
            "file": output_path.name,
            "sha256": compute_sha256(content_path),
            "classes": classes,
            "scan": list(_iterate_scan_hashes(scan_path)),
            "fingerprints": list(fingerprints),
        }
        self._get_entries(output_path).append(entry)
        append_json_line(output_path.parent / MANIFEST_FILE_NAME, entry)

    def has_entry(self, path: Path) -> bool:
        """Return whether an output was ever recorded under the name of `path` in its directory."""
        return bool(self._get_entries(path))

    def is_unedited_output(self, path: Path) -> bool:
        """Return whether `path` has the checksum of an output that was recorded under its name."""
        return self.has_entry(path) and compute_sha256(path) in {entry["sha256"] for entry in self._get_entries(path)}

    def is_output_of_scan(self, path: Path, scan_path: Path) -> bool:
        """Return whether the recorded output `path` comes from a scan with the path or content of `scan_path`."""
        return any(scan_hash in self._get_entries(path)[-1]["scan"] for scan_hash in _iterate_scan_hashes(scan_path))

    def get_classes(self, path: Path) -> list[dict[str, Any]]:
        """Return the encoded classes of the model that wrote `path`, or an empty list for any other file."""
        return self._get_entries(path)[-1]["classes"] if self.has_entry(path) else []

    def delete_unedited_outputs(self, output_directory: Path, excluded_names: Collection[str] = ()) -> None:
        """Delete a directory's unedited outputs and temporary files, and the directory if only its manifest remains.

        Args:
            output_directory: The directory, which need not exist.
            excluded_names: The file names of outputs to retain.
        """
        candidates = [path for path in output_directory.glob("*") if path.name not in excluded_names]
        for path in [*filter(self.is_unedited_output, candidates), *output_directory.glob(f"{PARTIAL_FILE_PREFIX}*")]:
            path.unlink()
        if list(output_directory.glob("*")) == [output_directory / MANIFEST_FILE_NAME]:
            shutil.rmtree(output_directory)

    def _get_entries(self, path: Path) -> list[dict[str, Any]]:
        if path.parent not in self._entries_by_directory:
            entries_by_name = self._entries_by_directory[path.parent] = {}
            for entry in read_json_lines(path.parent / MANIFEST_FILE_NAME):
                entries_by_name.setdefault(entry["file"], []).append(entry)
        return self._entries_by_directory[path.parent].setdefault(path.name, [])
