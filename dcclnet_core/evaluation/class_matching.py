"""Match the label values of a prediction and of its reference to common classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dcclnet_core.data.discovery.external_metadata import LabelConvention, find_label_convention
from dcclnet_core.errors import InputError
from dcclnet_core.evaluation.pairing import EvaluationPair
from dcclnet_core.io.formats.nifti_label_table import has_label_table
from dcclnet_core.io.label_reader import LabelMap
from dcclnet_core.io.voxel_counts import count_voxels_by_value
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.codec import encode

# Above this Dice, a mask and a label value are considered to be the same structure.
_MIN_MATCHING_DICE = 0.5


@dataclass(frozen=True)
class PairLabelOptions:
    """The options for reading a prediction and its reference with consistent class names."""

    prediction: LabelOptions
    reference: LabelOptions
    renamed_classes: tuple[LabelClass, ...]
    """The predicted classes that were matched by label value, because the reference has a different name for them."""
    has_declared_names: bool
    """Whether a metadata file or `segments` names the values. If so, no names are inferred from segments."""


def resolve_pair_label_options(pair: EvaluationPair, manifest: OutputManifest) -> PairLabelOptions:
    """Name each file's label values from its metadata, and any remaining values from the paired file's metadata.

    Args:
        pair: The prediction and its reference. Its `label_options` take precedence over the metadata.
        manifest: The source of the class names of files that `segment` wrote.

    Returns:
        The options for reading both files.
    """
    prediction_convention = find_label_convention(pair.prediction_path, manifest)
    reference_convention = find_label_convention(pair.reference_path, manifest)
    prediction_options = _add_value_names(
        prediction_convention.options, reference_convention.classes, pair.prediction_path
    )
    reference_options = _add_value_names(
        reference_convention.options, prediction_convention.classes, pair.reference_path
    )
    segments = dict(pair.label_options.segments)
    renames = {} if segments else _find_renames(prediction_convention, reference_convention)
    reference_segments = segments | {name: label_class.display_name for name, label_class in renames.items()}
    declared_classes = (*prediction_convention.classes, *reference_convention.classes)
    return PairLabelOptions(
        prediction=prediction_options.with_overrides({"segments": segments}),
        reference=reference_options.with_overrides(encode(pair.label_options) | {"segments": reference_segments}),
        renamed_classes=tuple(renames.values()),
        has_declared_names=bool(segments) or any(label_class.name for label_class in declared_classes),
    )


def infer_class_names(predicted: LabelMap, reference: LabelMap) -> tuple[LabelClass, ...]:
    """Infer the names of one label map's unnamed values from the named segments of the paired label map.

    Args:
        predicted: The prediction.
        reference: The reference, on the same grid.

    Returns:
        The named classes. The result is empty unless exactly one label map has named segments and both have segments.

    Raises:
        InputError: The names come from a directory of masks whose numbering contradicts the unnamed label map.
    """
    if predicted.has_named_segments == reference.has_named_segments:
        return ()
    named_labels, unnamed_labels = (predicted, reference) if predicted.has_named_segments else (reference, predicted)
    if not unnamed_labels.segments:
        return ()
    if named_labels.path.is_dir():
        _require_same_numbering(named_labels, unnamed_labels)
    return tuple(LabelClass(segment.value, segment.name) for segment in named_labels.segments if segment.name)


def _add_value_names(options: LabelOptions, classes: Sequence[LabelClass], label_path: Path) -> LabelOptions:
    """Add to `options` each named class whose value and name it does not use yet."""
    if not classes or (not options.value_names and has_label_table(label_path)):
        return options
    used_values = {value for value, _ in options.value_names}
    used_names = _get_normalized_names(options)
    new_value_names = [
        (label_class.value, label_class.name)
        for label_class in classes
        if label_class.name
        and label_class.value not in used_values
        and normalize_name(label_class.name) not in used_names
    ]
    return replace(options, value_names=(*options.value_names, *new_value_names))


def _find_renames(prediction: LabelConvention, reference: LabelConvention) -> dict[str, LabelClass]:
    """Map reference names to the predicted classes with the same label value, where neither name occurs in both files.

    Such a class was renamed, for example by training with `--segments`.
    """
    predicted_names = _get_normalized_names(prediction.options)
    reference_names = _get_normalized_names(reference.options)
    unmatched_classes = {
        label_class.value: label_class
        for label_class in prediction.classes
        if label_class.name and normalize_name(label_class.name) not in reference_names
    }
    return {
        name: unmatched_classes[value]
        for value, name in reference.options.value_names
        if value in unmatched_classes and normalize_name(name) not in predicted_names
    }


def _get_normalized_names(options: LabelOptions) -> set[str]:
    return {normalize_name(name) for _, name in options.value_names}


def _require_same_numbering(masks: LabelMap, label_map: LabelMap) -> None:
    """Raise an error if a value of `label_map` overlaps a mask with a different number.

    A directory of masks stores no label values, so its masks are numbered by name.
    """
    mask_voxel_counts = np.array(masks.voxel_counts)
    for index, (segment, voxel_count) in enumerate(zip(label_map.segments, label_map.voxel_counts, strict=True), 1):
        if not voxel_count:
            continue
        overlap_counts = count_voxels_by_value(masks.voxels[label_map.voxels == index], len(mask_voxel_counts))
        dice = 2 * overlap_counts / (mask_voxel_counts + voxel_count)
        best_mask = masks.segments[dice.argmax()]
        if dice.max() > _MIN_MATCHING_DICE and best_mask.value != segment.value:
            raise InputError(
                "mask-numbering-mismatch",
                "{label_path} has no class names, and {mask_directory} has no label values. "
                "Assign each value to a mask, as in --segments {value}={mask_name}.",
                label_path=label_map.path,
                mask_directory=masks.path,
                value=segment.value,
                mask_name=best_mask.display_name,
            )
