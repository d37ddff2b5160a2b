"""Label classes and Slicer segments, and the mapping from each file's segments to class indices."""

import colorsys
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.utils.codec import stored_keys, stored_options

MAX_CLASS_COUNT = 254
IGNORE_INDEX = 255
"""The class index of an unannotated voxel. Background is 0, and the classes follow in order."""
DRAFT_TAG = "DCCLNet.Draft"
"""The tag of a Slicer segment that a model predicted. Its value is the predicted voxel count."""
ACCEPTED_TAG = "DCCLNet.Accepted"
"""The tag of a segment that the user accepted, even where it is empty. Its value is `ALL_SLICES` or slice indices."""
ALL_SLICES = "all"
FINGERPRINT_TAG = "DCCLNet.Fingerprint"
"""The tag that identifies a segment's predicted voxels. Unlike `DRAFT_TAG`, it remains when the draft is accepted."""
Color = tuple[float, ...]
"""Red, green and blue, from 0 to 1."""
_GOLDEN_ANGLE_TURNS = 0.382
_DEFAULT_SATURATION = 0.7
_DEFAULT_BRIGHTNESS = 0.95


@stored_options(type_name="LabelClass", required_keys=("name", "colour", "terminology"), ignore_unknown_keys=True)
@stored_keys("value", "name", "terminology", color="colour")
@dataclass(frozen=True)
class LabelClass:
    """One structure to segment."""

    value: int
    """The voxel value in the user's label files, which may differ from the class index."""
    name: str | None = None
    color: Color | None = None
    terminology: str | None = None

    @property
    def display_name(self) -> str:
        """Return the name, or a name such as `Label 3` for an unnamed class."""
        return self.name or f"Label {self.value}"


@stored_options(type_name="Segment")
@stored_keys(
    "value",
    "name",
    "terminology",
    color="colour",
    layer_index="layer",
    draft_voxel_count="drafted_voxels",
    accepted_tag="accepted",
    fingerprint_tag="fingerprint",
)
@dataclass(frozen=True)
class Segment(LabelClass):
    """A structure as one label file stores it. It is matched by name if it has one, and otherwise by value."""

    layer_index: int = 0
    draft_voxel_count: int | None = None
    """The value of its `DRAFT_TAG`: the voxel count when a model predicted it."""
    accepted_tag: str | None = None
    """The value of its `ACCEPTED_TAG`."""
    fingerprint_tag: str | None = None
    """The value of its `FINGERPRINT_TAG`."""


def get_accepted_slices(segments: Iterable[Segment]) -> set[int]:
    """Return the slice indices in the `ACCEPTED_TAG` of `segments`. There are none if the entire label was accepted."""
    return {int(token) for segment in segments for token in (segment.accepted_tag or "").split() if token.isdecimal()}


def is_default_name(name: str) -> bool:
    """Return whether `name` is one that Segment Editor gives a new segment, such as `Segment_1`."""
    return bool(re.fullmatch(r"segment_\d+(_\d+)*", normalize_name(name)))


def get_class_colors(classes: Sequence[LabelClass]) -> list[Color]:
    """Return the color of each of `classes`. Default hues are a golden angle apart, so that adjacent ones differ."""
    colors: list[Color] = []
    for index, label_class in enumerate(classes):
        default_hue = index * _GOLDEN_ANGLE_TURNS % 1
        colors.append(label_class.color or colorsys.hsv_to_rgb(default_hue, _DEFAULT_SATURATION, _DEFAULT_BRIGHTNESS))
    return colors


def get_class_indices(segments: Sequence[LabelClass], classes: Sequence[LabelClass]) -> list[int | None]:
    """Return the index in `classes`, counted from 1, of each of `segments`, or None where no class matches."""
    index_by_name = {normalize_name(label_class.display_name): index for index, label_class in enumerate(classes, 1)}
    index_by_value = {label_class.value: index for index, label_class in enumerate(classes, 1)}
    return [
        index_by_name.get(normalize_name(segment.name)) if segment.name else index_by_value.get(segment.value)
        for segment in segments
    ]


def collect_classes(segments: Iterable[Segment], declared: Sequence[LabelClass] = ()) -> tuple[LabelClass, ...]:
    """Build a dataset's class list from the segments of its labels.

    Args:
        segments: The segments of all labels. A named one keeps the value that it first appears with, unless another
            class has that value.
        declared: The classes that the user declared.

    Returns:
        The declared classes and one class for each other structure, sorted by value.
    """
    classes = {label_class.value: label_class for label_class in declared}
    segments_by_name: dict[str, Segment] = {}
    for segment in segments:
        if segment.name:
            segments_by_name.setdefault(normalize_name(segment.name), segment)
        else:
            classes.setdefault(segment.value, LabelClass(segment.value))
    values_by_name = {normalize_name(label_class.display_name): label_class.value for label_class in classes.values()}
    # Segments whose value is unused are added first, so that a renumbered class cannot take that value.
    for name, segment in segments_by_name.items():
        if name not in values_by_name and segment.value not in classes:
            values_by_name[name] = segment.value
            classes[segment.value] = LabelClass(segment.value, segment.name)
    for name, segment in segments_by_name.items():
        value = values_by_name.get(name) or next(candidate for candidate in count(1) if candidate not in classes)
        existing_class = classes.get(value, LabelClass(value, segment.name))
        classes[value] = replace(existing_class, color=segment.color, terminology=segment.terminology)
    return tuple(classes[value] for value in sorted(classes))
