"""Look up a label file in the output manifest and the project records, to recognize unedited predictions."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dcclnet_core.storage import output_manifest
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.run_locator import list_round_runs
from dcclnet_core.utils.atomic_io import compute_sha256, get_change_token, read_json_lines

_FINGERPRINT_PATTERN = re.compile(rb"DCCLNet\.Result [0-9a-f .+-]+;")
_HEADER_BYTE_COUNT = 65_536


class ResultRecords(NamedTuple):
    """The information about one file in its directory's output manifest."""

    has_matching_checksum: bool = False
    """Whether the file is identical to a result that was written into its directory, under any name."""
    file_fingerprints: str = ""
    """The concatenated fingerprints of the results that were written under the file's name."""
    directory_fingerprints: str = ""
    """The concatenated fingerprints of all results that were written into its directory."""


def read_result_records(path: Path) -> ResultRecords:
    """Return the manifest's records for `path`. They are empty if the file or the manifest cannot be read."""
    manifest_path = path.resolve().parent / output_manifest.MANIFEST_FILE_NAME
    with suppress(OSError):  # most directories have no manifest
        file_digests, fingerprints_by_name, all_fingerprints = _index_manifest(
            manifest_path, get_change_token(manifest_path)
        )
        has_matching_checksum = compute_sha256(path) in file_digests
        return ResultRecords(has_matching_checksum, fingerprints_by_name.get(path.resolve().name, ""), all_fingerprints)
    return ResultRecords()


def find_file_fingerprints(path: Path) -> str:
    """Return the fingerprints in the header and manifest entry of `path`. Slicer uses this without an image library."""
    header = b""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with suppress(OSError, EOFError, zlib.error), open_file(path, "rb") as file:  # it may have been deleted
        header = file.read(_HEADER_BYTE_COUNT)
    header_fingerprints = dict.fromkeys(_FINGERPRINT_PATTERN.findall(header))
    return b"".join(header_fingerprints).decode() + read_result_records(path).file_fingerprints


@lru_cache(maxsize=8)
def _index_manifest(manifest_path: Path, change_token: tuple[int, ...]) -> tuple[set[str], dict[str, str], str]:
    """Return the checksums, the fingerprints by file name, and all fingerprints. `change_token` keys the cache."""
    entries = list(read_json_lines(manifest_path))
    fingerprints_by_name: dict[str, str] = defaultdict(str)
    for entry in entries:
        fingerprints_by_name[entry["file"]] += "".join(entry.get("fingerprints", ()))
    return {entry["sha256"] for entry in entries}, fingerprints_by_name, "".join(fingerprints_by_name.values())


def find_original_drafts(accepted_path: Path) -> list[Path]:
    """Find the unedited drafts from which an accepted label was made.

    Args:
        accepted_path: A label in a project's `accepted` directory.

    Returns:
        The drafts that still exist with their original content. The list is empty for any other label.
    """
    project = Project(accepted_path.parent.parent.parent)
    decisions = project.read_decisions()
    decision = next((candidate for candidate in decisions if project.get_label_path(candidate) == accepted_path), None)
    if decision is None:
        return []
    draft_paths = []
    for run in list_round_runs(project):
        with suppress(OSError, ValueError):  # the run may have been deleted, or never reviewed
            queue = json.loads(run.queue_path.read_bytes())
            if queue["model"] == decision.queue_id:
                draft_paths += [
                    run.drafts_directory / entry["draft"]
                    for entry in queue["entries"]
                    if entry["identity"] == decision.scan_hash
                ]
    return [path for path in draft_paths if read_result_records(path).has_matching_checksum]
