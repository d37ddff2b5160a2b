"""Order the slices at each position so that every frame holds one time point, b-value, echo and component."""

import re
from collections.abc import Callable, Sequence
from datetime import date
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.errors import InputError
from dcclnet_core.io.dicom.geometry import SlicesByPosition
from dcclnet_core.io.dicom.records import Attributes

_SortKeys = dict[str, NDArray]
"""Sort keys by name, each indexed by position and then by slice at that position."""

_COMPONENT_RANKS = {"": 0, "MAGNITUDE": 0, "PHASE": 1, "REAL": 2, "IMAGINARY": 3}
_TIME_PATTERN = re.compile(r"(\d\d):?(\d\d)?:?(\d\d(?:\.\d+)?)?")
_DATE_LENGTH = len("YYYYMMDD")
_SECONDS_PER_DAY = 86_400
_GE_B_VALUE_OFFSET = 1e9  # Some GE software adds multiples of this to the b-value.
_MAX_B_VALUE_JITTER = 10
_B_VALUE_RELATIVE_TOLERANCE = 0.01
_ECHO_TIME_TOLERANCE_MS = 0.011
_GRADIENT_TOLERANCE = 1e-3
_MAX_TRIGGER_JITTER_MS = 15
# Both are fractions of the median trigger time.
_MAX_TRIGGER_JITTER_FRACTION = 0.1
_MAX_HEART_RATE_VARIATION = 0.5
_MIN_HEARTBEAT_SECONDS = 0.3

# The sort keys in order of precedence. A time key may vary between the slices of one frame; a categorical key may not.
_TIME_KEYS = (
    "frame type",
    "temporal position",
    "respiratory phase",
    "trigger time",
    "cardiac phase",
    "time offset",
    "acquisition time",
    "acquisition number",
)
_CATEGORICAL_KEYS = (
    "frame type",
    "temporal position",
    "echo time",
    "vendor index",
    "b-value",
    "gradient direction",
    "image component",
)
_TIE_BREAKERS = "inversion time", "flip angle", "dimension index"


def order_frames(positions: SlicesByPosition, series_description: str) -> tuple[SlicesByPosition, bool]:
    """Sort the slices at each position into frame order.

    Args:
        positions: The slices of one stack.
        series_description: The phrase that names the series at the start of an error message.

    Returns:
        The sorted slices by position, and whether instance numbers were needed to break ties.

    Raises:
        InputError: The positions have different sets of images, or the frame order is ambiguous.
    """
    smallest_group, largest_group = min(positions, key=len), max(positions, key=len)
    if len(smallest_group) != len(largest_group):
        raise InputError(
            "dicom-unequal-frame-counts",
            "{series} has {max_count} images at the position of {first_name}, but {min_count} at that of "
            "{second_name}. Some are missing or extra: export the series again.",
            series=series_description,
            max_count=len(largest_group),
            first_name=largest_group[0].name,
            min_count=len(smallest_group),
            second_name=smallest_group[0].name,
        )
    if len(largest_group) == 1:
        return positions, False
    keys = _compute_sort_keys(positions)
    instance_indices = _compute_instance_indices(positions)
    for names in _list_key_orders(keys):
        order = np.lexsort([instance_indices, *(keys[name] for name in reversed(names) if name in keys)])
        sorted_keys = {name: np.take_along_axis(values, order, 1) for name, values in keys.items()}
        inconsistent_key = _find_inconsistent_key(sorted_keys)
        if not inconsistent_key:
            break
    else:
        raise InputError(
            "dicom-inconsistent-frames",
            "{series} does not have the same set of values for {key} at every slice position. Some images are missing "
            "or extra: export the series again.",
            series=series_description,
            key=inconsistent_key,
        )
    ordered = [[group[index] for index in indices] for group, indices in zip(positions, order, strict=True)]
    is_tied = np.ones((len(positions), len(largest_group) - 1), bool)
    for values in sorted_keys.values():
        is_tied &= np.diff(values) == 0
    if not _has_regular_instance_numbers(np.take_along_axis(instance_indices, order, 1), is_tied):
        position_index, frame_index = np.argwhere(is_tied)[0]
        first_slice, second_slice = ordered[position_index][frame_index : frame_index + 2]
        raise InputError(
            "dicom-ambiguous-frame-order",
            "{series} has frames that cannot be distinguished: {first_name} and {second_name} have the same position, "
            "time, b-value and echo, and the instance numbers follow no pattern. Remove any duplicates, or export "
            "the series again with its acquisition tags.",
            series=series_description,
            first_name=first_slice.name,
            second_name=second_slice.name,
        )
    return ordered, bool(is_tied.any())


def get_b_value(attributes: Attributes) -> float:
    """Return the diffusion b-value in `attributes`, or 0 if it is absent, as vendors omit it from unweighted images."""
    keywords = "DiffusionBValue", "SiemensBValue", "PhilipsBValue", "GEBValue"
    for keyword in keywords:
        if b_value := attributes.get_number(keyword):
            return b_value % _GE_B_VALUE_OFFSET
    return 0.0


def get_echo_time(attributes: Attributes) -> float | None:
    """Return the echo time in `attributes`, in milliseconds, or None if it is absent."""
    return attributes.get_number("EffectiveEchoTime", "EchoTime")


def get_temporal_position(attributes: Attributes) -> float | None:
    """Return the temporal position number in `attributes`, or None if it is absent."""
    return attributes.get_number("TemporalPositionIdentifier", "TemporalPositionIndex")


def _list_key_orders(keys: _SortKeys) -> list[tuple[str, ...]]:
    """Return the candidate orders of precedence of the sort keys, the preferred order first."""
    orders: list[tuple[str, ...]] = [
        (*_TIME_KEYS, *_CATEGORICAL_KEYS, *_TIE_BREAKERS),
        (*_CATEGORICAL_KEYS, *_TIME_KEYS, *_TIE_BREAKERS),
    ]
    # Directions have no natural order. Acquisition order is used if the categorical keys confirm it at every position.
    return [_TIME_KEYS, *orders] if "gradient direction" in keys else orders


def _is_trigger_jitter(keys: _SortKeys) -> bool:
    """Return whether trigger times vary only by noise and heart rate, as in a gated scan of one cardiac phase."""
    spread = np.median(np.ptp(keys["trigger time"], axis=1))
    trigger_time = np.median(keys["trigger time"])
    # The phases of a cine span much of the cardiac cycle, and lie less than a heartbeat apart.
    if "acquisition time" in keys and np.diff(np.sort(keys["acquisition time"])).min() >= _MIN_HEARTBEAT_SECONDS:
        return bool(spread < _MAX_HEART_RATE_VARIATION * trigger_time)
    return bool(spread < min(_MAX_TRIGGER_JITTER_MS, _MAX_TRIGGER_JITTER_FRACTION * trigger_time))


def _has_regular_instance_numbers(instance_indices: NDArray, is_tied: NDArray) -> bool:
    """Return whether tied frames differ by the same step at every position, or have disjoint instance number ranges."""
    tied_frames = np.flatnonzero(is_tied.any(axis=0))
    earlier, later = instance_indices[:, tied_frames], instance_indices[:, tied_frames + 1]
    steps = later - earlier
    return bool((steps.all() and (steps == steps[0]).all()) or (earlier.max(axis=0) < later.min(axis=0)).all())


def _find_inconsistent_key(keys: _SortKeys) -> str | None:
    """Return a categorical key that varies within a frame, or None. A key that is unique to every slice is exempt."""
    categorical_names = (
        name for name in _CATEGORICAL_KEYS if name in keys and len(np.unique(keys[name])) < keys[name].size
    )
    return next((name for name in categorical_names if (keys[name] != keys[name][0]).any()), None)


def _compute_sort_keys(positions: SlicesByPosition) -> _SortKeys:
    """Compute the keys that every slice has and that differ at some position."""
    slice_attributes = [image_slice.attributes for group in positions for image_slice in group]

    def collect_values(get_value: Callable[[Attributes], Any]) -> list[Any]:
        values = list(map(get_value, slice_attributes))
        return [] if None in values else values

    def collect_varying_numbers(*keywords: str) -> list[float]:
        """Return the values of the first keyword that varies, as a vendor may fill the standard one with a constant."""
        candidates = (collect_values(methodcaller("get_number", keyword)) for keyword in keywords)
        return next((values for values in candidates if len(set(values)) > 1), [])

    gradient_components = zip(*map(_get_gradient, slice_attributes), strict=True)
    columns: dict[str, Sequence[Any]] = {
        "frame type": _rank_values(collect_values(_get_frame_type)),
        "temporal position": collect_values(get_temporal_position),
        "respiratory phase": collect_varying_numbers("NominalPercentageOfRespiratoryPhase"),
        "trigger time": collect_varying_numbers("TriggerTime", "NominalCardiacTriggerDelayTime"),
        "cardiac phase": collect_varying_numbers("NominalPercentageOfCardiacPhase", "PhilipsPhaseNumber"),
        "time offset": collect_varying_numbers("TemporalPositionTimeOffset", "FrameReferenceTime"),
        "acquisition time": _unwrap_midnight(collect_values(_get_acquisition_seconds)),
        "acquisition number": collect_varying_numbers("FrameAcquisitionNumber", "AcquisitionNumber"),
        "echo time": _cluster_values(collect_values(get_echo_time), absolute=_ECHO_TIME_TOLERANCE_MS),
        "b-value": _cluster_b_values(np.reshape(collect_values(get_b_value), (len(positions), -1))),
        "gradient direction": _rank_values(
            list(
                zip(
                    *(_cluster_values(values, absolute=_GRADIENT_TOLERANCE) for values in gradient_components),
                    strict=True,
                )
            )
        ),
        "inversion time": collect_varying_numbers("InversionTime"),
        "flip angle": collect_varying_numbers("FlipAngle"),
        "image component": collect_varying_numbers("GEComponent"),
        "vendor index": _rank_values(collect_values(_get_vendor_index)),
        "dimension index": _rank_dimension_indices(slice_attributes, len(positions))
        or collect_varying_numbers("ImageIndex"),
    }
    keys = {name: np.reshape(values, (len(positions), -1)) for name, values in columns.items() if values}
    if "trigger time" in keys and _is_trigger_jitter(keys):
        del keys["trigger time"]
    return {name: values for name, values in keys.items() if np.diff(values).any()}


def _rank_values(values: Sequence[Any]) -> list[int]:
    ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
    return [ranks[value] for value in values]


def _cluster_values(values: Sequence[float], *, absolute: float = 0, relative: float = 0) -> list[int]:
    """Rank `values`, giving one rank to neighbors that differ only by rounding."""
    distinct_values, indices = np.unique(values, return_inverse=True)
    starts_cluster = np.diff(distinct_values) > absolute + relative * np.abs(distinct_values[1:])
    return np.cumsum([0, *starts_cluster])[indices].tolist()


def _cluster_b_values(b_values: NDArray) -> list[int]:
    """Rank b-values with a tolerance for the contribution of the imaging gradients, which varies between slices.

    That contribution is smaller than the difference between the b-values at one position.
    """
    gaps = np.diff(np.sort(b_values))
    tolerance = gaps[gaps > 0].min(initial=2 * _MAX_B_VALUE_JITTER) / 2
    return _cluster_values(b_values.ravel().tolist(), absolute=tolerance, relative=_B_VALUE_RELATIVE_TOLERANCE)


def _compute_instance_indices(positions: SlicesByPosition) -> NDArray:
    """Return the instance numbers as [position, slice], combined with the frame index if they are not distinct.

    The frames of an enhanced file share its instance number, whereas those of a legacy converted file have their own.
    """
    numbers = np.array(
        [[image_slice.attributes.get_number("InstanceNumber") or 0 for image_slice in group] for group in positions]
    )
    if np.diff(np.sort(numbers)).all():
        return numbers
    frame_count = max(image_slice.file.frame_count for group in positions for image_slice in group)
    return numbers * frame_count + [[image_slice.index for image_slice in group] for group in positions]


def _rank_dimension_indices(slice_attributes: Sequence[Attributes], position_count: int) -> list[int]:
    """Rank DimensionIndexValues, unless it is one sequential index over all slices, which does not identify frames."""
    indices = [attributes.numbers.get("DimensionIndexValues", ()) for attributes in slice_attributes]
    is_sequential = position_count > 1 and len(indices[0]) == 1 and len(set(indices)) == len(indices)
    return _rank_values(indices) if all(indices) and not is_sequential else []


def _get_frame_type(attributes: Attributes) -> tuple[bool, int, str]:
    frame_type = attributes.get_text("FrameType")
    component = _COMPONENT_RANKS.get(attributes.get_text("ComplexImageComponent"), len(_COMPONENT_RANKS))
    return frame_type.startswith("DERIVED"), component, frame_type


def _get_gradient(attributes: Attributes) -> tuple[float, ...]:
    for keyword in ("DiffusionGradientOrientation", "SiemensGradient"):
        if len(gradient := attributes.numbers.get(keyword, ())) == 3:
            return gradient
    return tuple(attributes.get_number(f"Gradient{axis}") or 0.0 for axis in "XYZ")


def _get_vendor_index(attributes: Attributes) -> tuple[object, ...]:
    numbers = (attributes.get_number(keyword) or 0 for keyword in ("PhilipsBValueNumber", "PhilipsGradientNumber"))
    return *numbers, attributes.get_text("PhilipsLabelType")


def _get_acquisition_seconds(attributes: Attributes) -> float | None:
    """Return the acquisition time in seconds since day 0, or since midnight if it has no date. None if it is absent."""
    candidates = (
        _split_date_time(attributes.get_text("FrameAcquisitionDateTime")),
        _split_date_time(attributes.get_text("FrameReferenceDateTime")),
        (attributes.get_text("AcquisitionDate"), attributes.get_text("AcquisitionTime")),
        _split_date_time(attributes.get_text("AcquisitionDateTime")),
    )
    for day, time in candidates:
        if match := _TIME_PATTERN.match(time):
            hours, minutes, seconds = (float(part or 0) for part in match.groups())
            return _parse_day(day) * _SECONDS_PER_DAY + hours * 3600 + minutes * 60 + seconds
    return None


def _split_date_time(text: str) -> tuple[str, str]:
    return text[:_DATE_LENGTH], text[_DATE_LENGTH:]


def _parse_day(text: str) -> int:
    try:
        return date.fromisoformat(text).toordinal()
    except ValueError:
        return 0


def _unwrap_midnight(seconds: list[float]) -> list[float]:
    """Use the time of day alone unless every slice has a date, and continue it past midnight."""
    if not seconds or min(seconds) >= _SECONDS_PER_DAY:
        return seconds
    times = [value % _SECONDS_PER_DAY for value in seconds]
    max_time = max(times)
    return [time + _SECONDS_PER_DAY if max_time - time > _SECONDS_PER_DAY / 2 else time for time in times]
