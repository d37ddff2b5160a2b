"""Read the class names that MONAI Label's `datastore_v2.json` records for each final label."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.schemas import filenames
from dcclnet_core.storage.file_index import DATASTORE_FILE_NAME, FINAL_TAG
from dcclnet_core.utils.atomic_io import get_change_token

TOOL_SEGMENT_NAMES = "background", "foreground_scribbles", "background_scribbles"


def find_datastore_file(label_path: Path) -> Path | None:
    """Return the datastore's index file if `label_path` is one of its final labels, and otherwise None."""
    datastore_path = label_path.parent.parent.parent / DATASTORE_FILE_NAME
    return datastore_path if label_path.parent.name == FINAL_TAG and datastore_path.is_file() else None


def find_label_value_names(label_path: Path, read_values: Callable[[], set[int]] = set) -> tuple[tuple[int, str], ...]:
    """Look up the class name of each value in a label map.

    Args:
        label_path: The label file.
        read_values: Returns the values in the label map. It is called only if the record allows two numberings.

    Returns:
        Sorted pairs of a nonzero value and its name. There are none for a `.seg.nrrd` file, which has its own names,
        or for a file that is not a final label of a datastore.

    Raises:
        InputError: The datastore's index file is corrupt.
    """
    datastore_path = find_datastore_file(label_path)
    if not datastore_path or filenames.get_extension(label_path) == filenames.SEGMENTATION_EXTENSION:
        return ()
    try:
        label_infos = _read_final_label_infos(datastore_path, get_change_token(datastore_path))
        names = _parse_value_names(label_infos.get(filenames.get_stem(label_path), {}), read_values)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            "corrupt-datastore",
            "{path} is damaged, so the class names of {label_path} are unknown. "
            "Restore it, or rename it to match the labels by value.",
            path=datastore_path,
            label_path=label_path,
        ) from error
    return tuple((value, name) for value, name in sorted(names.items()) if value and name)


@lru_cache(maxsize=4)  # it is looked up for each case
def _read_final_label_infos(path: Path, change_token: tuple[int, ...]) -> dict[str, Any]:
    objects = json.loads(path.read_bytes()).get("objects", {})
    return {key: record.get("labels", {}).get(FINAL_TAG, {}).get("info", {}) for key, record in objects.items()}


def _parse_value_names(info: Mapping[str, Any], read_values: Callable[[], set[int]]) -> dict[int, str]:
    entries = info.get("label_info")
    if not entries:
        names = info.get("params", info).get("label_names")
        return {int(value): name.strip() for name, value in names.items()} if isinstance(names, dict) else {}
    entries = [entry for entry in entries if entry["name"] not in TOOL_SEGMENT_NAMES]
    names_by_position = {position: entry["name"].strip() for position, entry in enumerate(entries, 1)}
    names_by_index = {
        int(entry.get("idx", position)): names_by_position[position] for position, entry in enumerate(entries, 1)
    }
    if names_by_index == names_by_position:
        return names_by_index
    # The Slicer client's `idx` counts omitted segments too, but Slicer numbers the exported segments from 1.
    values = read_values()
    matches_indices = values <= names_by_index.keys()
    matches_positions = values <= names_by_position.keys()
    is_from_slicer = "model" in info and list(names_by_index) == sorted(names_by_index)
    return names_by_position if matches_positions and (is_from_slicer or not matches_indices) else names_by_index
