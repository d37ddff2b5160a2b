"""Read the validation and test splits that a dataset's directory names or split files define."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from dcclnet_core.messages import Message
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.cases import Role, parse_split_directory_name
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.file_index import DiscoveredFile

SLICE_SUFFIX_PATTERN = re.compile(r"_slice_\d+$")
_ROLES_BY_SPLIT_NAME = {"val": Role.VALIDATION, "test": Role.TEST}


def get_role_from_directory(scan: DiscoveredFile) -> Role | None:
    """Return the validation or test role that the directory names of `scan` imply, or None."""
    splits = set(map(parse_split_directory_name, scan.directory_names))
    return next((role for role in _ROLES_BY_SPLIT_NAME.values() if role in splits), None)


def read_roles_from_split_files(
    data_directory: Path, scans: Sequence[DiscoveredFile]
) -> tuple[dict[DiscoveredFile, Role], list[Finding]]:
    """Read the split lists of SSL4MIS and the `meta.csv` of TotalSegmentator.

    Args:
        data_directory: The scan directory. SSL4MIS stores its `.list` files up to two levels above it.
        scans: The scans to match. Each line of a list names a volume or its directory.

    Returns:
        The role of each validation or test scan, and a finding for each split file that was used.
    """
    roles: dict[DiscoveredFile, Role] = {}
    findings = []
    for split_name, role in _ROLES_BY_SPLIT_NAME.items():
        for path, lines in _read_split_lists(data_directory, split_name):
            listed_names = set(lines)
            matched_scans = [scan for scan in scans if not listed_names.isdisjoint(_list_match_names(scan))]
            roles |= dict.fromkeys(matched_scans, role)
            message = Message(
                "{path} lists {listed_count} {role} cases, which holds out {matched_count} of these scans.",
                path=path,
                listed_count=len(listed_names),
                role=role.value,
                matched_count=len(matched_scans),
            )
            findings.append(Finding("split-list", "note" if matched_scans else "warning", message))
    table_path = data_directory / "meta.csv"
    if subject_roles := _read_split_table(table_path):
        matched_roles = {
            scan: subject_roles[scan.path.parent.name] for scan in scans if scan.path.parent.name in subject_roles
        }
        roles |= matched_roles
        message = Message(
            "{path} holds out {matched_count} of these scans for validation or testing.",
            path=table_path,
            matched_count=len(matched_roles),
        )
        findings.append(Finding("split-list", "note", message))
    return roles, findings


def sort_by_train_list(data_directory: Path, scans: Sequence[DiscoveredFile]) -> list[DiscoveredFile]:
    """Return `scans` in the order of the SSL4MIS training lists of `data_directory`, with unlisted scans last.

    Published results label the first patients of the slice list, which is not sorted by name.
    """
    lines = [
        SLICE_SUFFIX_PATTERN.sub("", line)
        for name in ("train_slices", "train")
        for _, list_lines in _read_split_lists(data_directory, name)
        for line in list_lines
    ]
    ranks = {line: rank for rank, line in enumerate(dict.fromkeys(lines))}
    return sorted(scans, key=lambda scan: min(ranks.get(name, len(ranks)) for name in _list_match_names(scan)))


def _read_split_lists(data_directory: Path, split_name: str) -> Iterator[tuple[Path, list[str]]]:
    """Yield the path of each list for `split_name`, with the normalized stem of each line."""
    list_paths = [directory / f"{split_name}.list" for directory in (data_directory, *data_directory.parents[:2])]
    for path in (data_directory / f"{split_name}.txt", *list_paths):
        if path.is_file():
            lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            stems = [filenames.get_stem(Path(line.strip())) for line in lines if line.strip()]
            yield path, [filenames.normalize_name(stem) for stem in stems]


def _read_split_table(path: Path) -> dict[str, Role]:
    """Return the role of each held-out subject directory in TotalSegmentator's `meta.csv`."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            header = file.readline()
            delimiter = max(";,\t", key=header.count)  # a spreadsheet program may have replaced the original `;`
            rows = csv.DictReader(chain([header], file), delimiter=delimiter)
            return {
                row["image_id"]: _ROLES_BY_SPLIT_NAME[row["split"]]
                for row in rows
                if row["split"] in _ROLES_BY_SPLIT_NAME
            }
    except (OSError, KeyError, csv.Error):  # the file is missing, or belongs to another program
        return {}


def _list_match_names(scan: DiscoveredFile) -> list[str]:
    """Return the normalized names by which a split list may refer to `scan`."""
    stem = filenames.get_stem(scan.logical_path)
    return [
        filenames.normalize_name(name)
        for name in (stem, SLICE_SUFFIX_PATTERN.sub("", stem), *scan.directory_names[-1:])
    ]
