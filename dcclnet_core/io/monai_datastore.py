"""Find the class names and model predictions that belong to the final labels of a MONAI Label datastore."""

from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.io.image_reader import read_header
from dcclnet_core.io.label_reader import read_labels
from dcclnet_core.schemas import filenames
from dcclnet_core.schemas.dataset_options import IGNORED_SEGMENT, LabelOptions
from dcclnet_core.storage.external.monai_class_names import (
    TOOL_SEGMENT_NAMES,
    find_datastore_file,
    find_label_value_names,
)
from dcclnet_core.storage.file_index import FINAL_TAG, ORIGINAL_TAG, is_datastore_label_directory


def find_datastore_label_options(label_path: Path) -> LabelOptions:
    """Return the options for reading `label_path`, which are empty unless it is a final label of a datastore."""
    if find_datastore_file(label_path) and filenames.get_extension(label_path) == filenames.SEGMENTATION_EXTENSION:
        return _create_tool_segment_options(label_path)
    return LabelOptions(value_names=find_label_value_names(label_path, lambda: _read_label_values(label_path)))


def find_datastore_predictions(label_path: Path) -> list[Path]:
    """Return the model predictions for the scan of `label_path`, or an empty list unless it is a final label."""
    if label_path.parent.name != FINAL_TAG or not is_datastore_label_directory(label_path.parent.parent):
        return []
    stem = filenames.get_stem(label_path)
    prediction_directory = label_path.parent.with_name(ORIGINAL_TAG)
    candidates = (prediction_directory / f"{stem}{extension}" for extension in filenames.IMAGE_EXTENSIONS)
    return [path for path in candidates if path.is_file()]


def _create_tool_segment_options(label_path: Path) -> LabelOptions:
    """Ignore the tool segments, which MONAI Label's client omits from a label map but saves in a segmentation."""
    try:
        field_values = read_header(label_path, "label").segment_fields.values()
    except InputError:  # The error is reported later, when the case is read.
        return LabelOptions()
    return LabelOptions(segments=tuple((name, IGNORED_SEGMENT) for name in TOOL_SEGMENT_NAMES if name in field_values))


def _read_label_values(label_path: Path) -> set[int]:
    try:
        return {segment.value for segment in read_labels(label_path).segments}
    except InputError:  # The error is reported later, when the case is read.
        return set()
