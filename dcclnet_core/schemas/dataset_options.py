"""Dataset options, with which the user resolves ambiguous data, and their validation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, get_args

from dcclnet_core.errors import InputError, format_suggestion
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import replace_by_keys, stored_keys, stored_options

MissingStructures = Literal["absent", "not-drawn"]
EmptySlices = Literal["background", "not-drawn", "complete"]
"""The meaning of empty slices. The first two apply to ambiguous gaps; with `complete`, every gap is background."""
LabelHeader = Literal["scan"]
ScanHeader = Literal["stated", "labelled"]
"""How to read a scan with a suspect header: as the header states, or with the geometry of the labeled scans."""
Modality = Literal["ct", "other"]
FourthAxis = Literal["frames", "sequences"]
OPTION_VALUES: dict[str, tuple[str, ...]] = {
    "missing_structures": get_args(MissingStructures),
    "empty_slices": get_args(EmptySlices),
    "label_header": get_args(LabelHeader),
    "scan_header": get_args(ScanHeader),
    "modality": get_args(Modality),
    "fourth_axis": get_args(FourthAxis),
}
CASE_OPTION_KEYS = "empty_slices", "label_header", "scan_header", "modality"
"""The keys of `OPTION_VALUES` that may be set for a single case."""
IGNORED_SEGMENT = "ignore"
_UNNAMED_SEGMENT_PATTERN = re.compile(r"Label (-?[1-9][0-9]*)")


class DatasetOptions(TypedDict, total=False):
    """The keyword arguments that `check` and `train` share."""

    missing_structures: MissingStructures | None
    empty_slices: EmptySlices | None
    label_header: LabelHeader | None
    scan_header: ScanHeader | None
    modality: Modality | None
    fourth_axis: FourthAxis | None
    segments: Mapping[str, str] | None
    ignore_label: int | None
    labeled_patients: int | None


@stored_options(type_name="LabelRules")
@stored_keys("empty_slices", "label_header", "segments", "scan_header", "modality", "ignore_label", "value_names")
@dataclass(frozen=True)
class LabelOptions:
    """The options that determine how one case's label and scan are read."""

    empty_slices: EmptySlices | None = None
    label_header: LabelHeader | None = None
    """With `scan`, a label with its scan's shape but a different position is given the scan's geometry."""
    segments: tuple[tuple[str, str], ...] = ()
    """Pairs of a segment name and its new name, which may be `ignore`."""
    scan_header: ScanHeader | None = None
    modality: Modality | None = None
    ignore_label: int | None = None
    """The label value of unannotated voxels, which are excluded from the loss and from scoring."""
    value_names: tuple[tuple[int, str], ...] = ()
    """Names for the label's unnamed values. `segments` applies to these names."""

    def with_overrides(self, overrides: Mapping[str, Any]) -> "LabelOptions":
        """Apply the per-case options of a mapping.

        Args:
            overrides: Values by stored key. Empty values and other keys are ignored, and `segments` is merged.

        Returns:
            The modified copy.
        """
        renames = dict(self.segments)
        for old_name, new_name in (overrides.get("segments") or {}).items():
            renames[str(old_name).strip()] = str(new_name).strip()
        keys = (*CASE_OPTION_KEYS, "ignore_label", "value_names")
        changes = {key: overrides[key] for key in keys if overrides.get(key)}
        return replace_by_keys(self, changes | {"segments": tuple(renames.items())})

    def keep_value_definitions(self) -> "LabelOptions":
        """Return only the options that define the label's values, which no prompt in Slicer could restore."""
        return LabelOptions(ignore_label=self.ignore_label, value_names=self.value_names)

    def keep_scan_options(self) -> "LabelOptions":
        """Return only the scan's options, which remain valid when the label is replaced."""
        return LabelOptions(scan_header=self.scan_header, modality=self.modality)

    def get_value_renames(self) -> dict[int, str | None]:
        """Return the result of `resolve_segment_name` for each unnamed label value that `segments` refers to."""
        renames = {}
        for old_name, _ in self.segments:
            segment_name = _expand_label_value(old_name)
            value = parse_bare_value(segment_name)
            if value is not None:
                renames[value] = self.resolve_segment_name(segment_name)
        return renames

    def with_default_empty_slices(self) -> "LabelOptions":
        """Return a copy in which ambiguous gaps are background, as between lesions, unless `empty_slices` is set."""
        return replace(self, empty_slices=self.empty_slices or "background")

    def resolve_segment_name(self, segment_name: str) -> str | None:
        """Apply `segments` to one name. In `segments`, the unnamed value 3 may be written as `3` or `Label 3`.

        Args:
            segment_name: The segment's display name.

        Returns:
            The new name, `segment_name` if it is not renamed, or None if the segment is ignored.
        """
        renames = {
            normalize_name(_expand_label_value(old_name)): _expand_label_value(new_name)
            for old_name, new_name in self.segments
        }
        resolved_name = renames.get(normalize_name(segment_name))
        if resolved_name is None:
            return segment_name
        return None if normalize_name(resolved_name) == IGNORED_SEGMENT else resolved_name


def list_option_choices(key: str) -> tuple[str, ...]:
    """Return `key=value` for each valid value of the option `key`."""
    return tuple(f"{key}={value}" for value in OPTION_VALUES[key])


def format_merge_choice(old_name: str, new_name: str) -> str:
    """Return the `segments=...` choice that merges the class `old_name` into the class `new_name`."""
    return f"segments={json.dumps({old_name: new_name}, ensure_ascii=False)}"


def validate_dataset_options(options: Mapping[str, Any]) -> None:
    """Validate the keys and values of dataset options.

    Args:
        options: Keyword arguments that should conform to `DatasetOptions`.

    Raises:
        TypeError: A key is unknown.
        InputError: A value is invalid.
    """
    for key, value in options.items():
        if key not in DatasetOptions.__annotations__:
            raise TypeError(
                f"Unexpected keyword argument '{key}'. {format_suggestion(key, DatasetOptions.__annotations__)}"
            )
        if key in OPTION_VALUES and value and value not in OPTION_VALUES[key]:
            raise InputError(
                "invalid-option",
                "{option} cannot be '{value}'. {suggestion}",
                option=key,
                value=value,
                suggestion=format_suggestion(str(value), OPTION_VALUES[key]),
            )
    ignore_label = options.get("ignore_label")
    if ignore_label is not None and (not isinstance(ignore_label, int) or ignore_label == 0):
        raise InputError(
            "invalid-option",
            "ignore_label cannot be {value}. Specify an integer other than 0, which is background.",
            value=repr(ignore_label),
        )
    for old_name, new_name in (options.get("segments") or {}).items():
        if not str(new_name).strip():
            raise InputError(
                "invalid-option",
                "The segment '{segment}' has no new name. Specify one, or '{ignore_keyword}'.",
                segment=old_name,
                ignore_keyword=IGNORED_SEGMENT,
            )


def parse_bare_value(segment_name: str) -> int | None:
    """Return the label value in a `segment_name` such as `Label 3`, or None for any other name."""
    match = _UNNAMED_SEGMENT_PATTERN.fullmatch(segment_name)
    return int(match[1]) if match else None


def _expand_label_value(name: str) -> str:
    """Convert a number such as `3` to its display name, `Label 3`. Other names are unchanged."""
    return LabelClass(int(name)).display_name if name.removeprefix("-").isdecimal() else name
