"""Parse the `dataset.json` of nnU-Net v1, nnU-Net v2 and the Medical Segmentation Decathlon."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import Modality
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.atomic_io import get_change_token

DATASET_JSON_NAME = "dataset.json"
_DATA_DIRECTORY_PATTERN = re.compile(r"(images|labels)(tr|ts|va|val)?([_-].*)?|gt_segmentations", re.IGNORECASE)
_MR_CHANNEL_PATTERN = re.compile(r"(mri?|t[12](w|c|n|f|ce|gd)?|flair|adc|dwi|swi|tof|mra|lge|cine_?mri?)([ _-].*)?")
_REPAIR_HINT = "It may declare class names, channels or an ignore label. Correct it, or rename it to do without."
_ROLE_BY_LIST_KEY = {"training": Role.LABELED, "validation": Role.VALIDATION, "test": Role.TEST}


@dataclass(frozen=True)
class ListedCase:
    """One case that `dataset.json` lists, with absolute paths."""

    image_paths: tuple[Path, ...]
    label_path: Path | None
    role: Role


@dataclass(frozen=True, eq=False)
class DatasetJson:
    """The classes, channels and cases that a `dataset.json` declares."""

    path: Path
    classes: tuple[LabelClass, ...]
    """The classes, with the label values that nnU-Net's predictions would have."""
    value_names: tuple[tuple[int, str], ...]
    """The class of each value in the label files. Regions may put several values in one class."""
    ignore_label: int | None
    channel_names: tuple[str, ...]
    file_ending: str
    cases: tuple[ListedCase, ...]
    has_regions: bool

    @property
    def modality(self) -> Modality | None:
        """Return the modality that the first channel's name indicates, or None if it is not recognized."""
        name = normalize_name(self.channel_names[0]) if self.channel_names else ""
        if name == "ct":
            return "ct"
        return "other" if _MR_CHANNEL_PATTERN.fullmatch(name) else None


def normalize_path(path: Path) -> Path:
    """Make `path` absolute and remove `..` without following symbolic links, which nnU-Net datasets often use."""
    return Path(os.path.normpath(path.absolute()))


def find_dataset_json(directory: Path) -> DatasetJson | None:
    """Find and parse the `dataset.json` that describes a directory.

    Args:
        directory: A dataset's root, or a data directory such as `imagesTr`, for which the parent is also searched.

    Returns:
        The parsed file, or None if there is none.

    Raises:
        InputError: The file belongs to an nnU-Net or Decathlon dataset, but is invalid.
    """
    if dataset_json := read_dataset_json(directory / DATASET_JSON_NAME):
        return dataset_json
    directory = normalize_path(directory)
    is_data_directory = _DATA_DIRECTORY_PATTERN.fullmatch(directory.name)
    return read_dataset_json(directory.parent / DATASET_JSON_NAME) if is_data_directory else None


def read_dataset_json(path: Path) -> DatasetJson | None:
    """Parse a `dataset.json`. The result is cached until the file changes.

    Args:
        path: The file, which need not exist.

    Returns:
        The parsed file, or None if it is missing or belongs to another program.

    Raises:
        InputError: The file belongs to an nnU-Net or Decathlon dataset, but is invalid.
    """
    return _read_with_cache(normalize_path(path), get_change_token(path)) if path.is_file() else None


@lru_cache(maxsize=32)  # it is looked up for each case
def _read_with_cache(path: Path, change_token: tuple[int, ...]) -> DatasetJson | None:
    has_layout = any((path.parent / name).is_dir() for name in ("imagesTr", "labelsTr"))
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if has_layout:
            raise InputError(
                "invalid-dataset-json",
                "{path} cannot be read as JSON: {cause}. {hint}",
                path=path,
                cause=error,
                hint=_REPAIR_HINT,
            ) from error
        return None
    if not isinstance(content, dict):
        return None
    has_channels = isinstance(content.get("channel_names", content.get("modality")), dict)
    labels = content.get("labels")
    has_background = isinstance(labels, dict) and ("background" in labels or "0" in labels)
    if not (has_channels or (has_layout and has_background)):
        return None
    try:
        return _parse_content(path, content)
    except ValueError as error:
        raise InputError(
            "invalid-dataset-json",
            "{path} cannot be understood: {cause}. {hint}",
            path=path,
            cause=error,
            hint=_REPAIR_HINT,
        ) from error


def _parse_content(path: Path, content: Mapping[str, Any]) -> DatasetJson:
    regions = _parse_labels(content.get("labels", {}))
    ignored_values = next((values for name, values in regions if name == "ignore"), None)
    regions = [(name, values) for name, values in regions if name != "ignore" and values != {0}]
    assigned_values = {0}.union(*(values for _, values in regions))
    if ignored_values and (len(ignored_values) > 1 or ignored_values & assigned_values):
        raise ValueError("the label 'ignore' must be one value that no other label has")
    has_regions = any(len(values) > 1 for _, values in regions)
    if has_regions:
        classes, value_names = _resolve_regions(regions, content.get("regions_class_order"))
        if path.with_name("plans.json").is_file():  # nnU-Net copies both files into each directory of its results
            value_names = {label_class.value: label_class.display_name for label_class in classes}
    else:
        if len({min(values) for _, values in regions}) < len(regions):
            raise ValueError("'labels' assigns one value several names")
        name_counts = Counter(normalize_name(name) for name, _ in regions)
        value_names = {
            min(values): name
            for name, values in regions
            if name and name_counts[normalize_name(name)] == 1 and not name.isdecimal()
        }
        classes = [LabelClass(value, name) for value, name in sorted(value_names.items())]
    channels = content.get("channel_names", content.get("modality"))
    channels = channels if isinstance(channels, dict) else {}
    if not all(key.isdecimal() and isinstance(name, str) for key, name in channels.items()):
        raise ValueError('its channels must be numbered names, as in "0": "CT"')
    file_ending = content.get("file_ending", "")
    if not isinstance(file_ending, str):
        raise ValueError("'file_ending' must be text, such as \".nii.gz\"")
    return DatasetJson(
        path=path,
        classes=tuple(classes),
        value_names=tuple(sorted(value_names.items())),
        ignore_label=min(ignored_values) if ignored_values else None,
        channel_names=tuple(channels[key] for key in sorted(channels, key=int)),
        file_ending=file_ending,
        cases=tuple(_parse_cases(path.parent, content)),
        has_regions=has_regions,
    )


def _parse_labels(labels: object) -> list[tuple[str, set[int]]]:
    """Return each name with its values. nnU-Net v2 maps names to values; v1 and the Decathlon map values to names."""
    if not isinstance(labels, dict):
        raise ValueError("'labels' must map names to values, or values to names")
    if all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):
        regions = [(name.strip(), {int(key)}) for key, name in labels.items()]
    else:
        regions = [(name.strip(), set(_parse_values(values, f"the label '{name}'"))) for name, values in labels.items()]
    if any(normalize_name(name) == "background" and values != {0} for name, values in regions):
        raise ValueError("the label 'background' must be 0")
    return regions


def _parse_values(stored: object, description: str) -> list[int]:
    values = [str(value).removesuffix(".0") for value in (stored if isinstance(stored, list) else [stored])]
    if not values or not all(map(str.isdecimal, values)):
        raise ValueError(f"{description} must be an integer or a list of them, and is {json.dumps(stored)}")
    return [int(value) for value in values]


def _resolve_regions(regions: list[tuple[str, set[int]]], order: object) -> tuple[list[LabelClass], dict[int, str]]:
    """Convert overlapping regions to classes. nnU-Net writes them in order, so each excludes all later regions."""
    output_values = _parse_values(order, "'regions_class_order'")
    if not len(regions) == len(output_values) == len(set(output_values) - {0}):
        raise ValueError(f"'regions_class_order' must assign each of the {len(regions)} regions its own nonzero value")
    classes: list[LabelClass] = []
    value_names: dict[int, str] = {}
    for index, (name, values) in enumerate(regions):
        if 0 in values:
            raise ValueError(f"the region '{name}' includes the background")
        remaining_values = set(values)
        subtracted_names = []
        for later_name, later_values in regions[index + 1 :]:
            if remaining_values & later_values:
                remaining_values -= later_values
                subtracted_names.append(later_name)
        if not remaining_values:
            raise ValueError(f"later regions cover all of '{name}', but enclosing regions must come first")
        class_name = f"{name} without {' and '.join(subtracted_names)}" if subtracted_names else name
        classes.append(LabelClass(output_values[index], class_name))
        value_names |= dict.fromkeys(remaining_values, class_name)
    return sorted(classes, key=lambda label_class: label_class.value), value_names


def _parse_cases(root: Path, content: Mapping[str, Any]) -> Iterator[ListedCase]:
    case_lists = [
        (key, role, content[key]) for key, role in _ROLE_BY_LIST_KEY.items() if isinstance(content.get(key), list)
    ]
    if "channel_names" in content and "file_ending" in content and (root / "labelsTr").is_dir():
        # nnU-Net v2 does not read this list, so one that is left over from v1 may be outdated.
        case_lists = [(key, role, entries) for key, role, entries in case_lists if key != "training"]
    if isinstance(content.get("dataset"), dict):
        case_lists.append(("dataset", Role.LABELED, list(content["dataset"].values())))
    for key, role, entries in case_lists:
        for entry in entries:
            fields = entry if isinstance(entry, dict) else {"image": entry}
            images = fields.get("images", fields.get("image"))
            label = fields.get("label") or ""
            images = images if isinstance(images, list) else [images]
            if not (images and all(isinstance(path, str) for path in (*images, label))):
                raise ValueError(f"the entry {json.dumps(entry)} of '{key}' does not name an image and its label")
            paths = tuple(_resolve_path(root, image) for image in images)
            yield ListedCase(paths, _resolve_path(root, label) if label else None, role)


def _resolve_path(root: Path, stored: str) -> Path:
    return normalize_path(root / os.path.expandvars(stored).replace("\\", "/"))
