"""Compute Dice, HD95 and ASD between predicted label files and reference label files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dcclnet_core.data.discovery.loader import StrPath, to_absolute_path
from dcclnet_core.data.draft_detection import is_unedited_draft
from dcclnet_core.errors import AmbiguousInputError, InputError, translate_exceptions
from dcclnet_core.evaluation.class_matching import PairLabelOptions, infer_class_names, resolve_pair_label_options
from dcclnet_core.evaluation.pairing import EvaluationPair, pair_predictions_with_references
from dcclnet_core.geometry.grid import Grid
from dcclnet_core.io.label_reader import LabelMap, read_labels
from dcclnet_core.io.sparse_annotation import SparseAnnotation
from dcclnet_core.metrics import compute_dice_from_counts, compute_hd95_and_asd, count_overlap_voxels
from dcclnet_core.schemas.dataset_options import EmptySlices, LabelOptions, validate_dataset_options
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import IGNORE_INDEX, LabelClass, collect_classes
from dcclnet_core.schemas.scores import AGREEMENT_NOTE, CaseScore, Evaluation, format_assumed_classes_note
from dcclnet_core.storage.output_manifest import OutputManifest
from dcclnet_core.utils.formatting import format_truncated_list
from dcclnet_core.utils.parallel import map_in_parallel

# The prediction's grid is used only if its volume exceeds that of the reference's grid by more than rounding error.
_MIN_GRID_VOLUME_RATIO = 1.001


@dataclass(frozen=True)
class _ScoredPair:
    pair: EvaluationPair
    scores: dict[LabelClass, CaseScore]
    has_spacing: bool
    assumed_classes: Sequence[LabelClass]
    """The classes whose names were taken from one file and applied to the label values of the paired file."""
    paths_with_overlaps: Sequence[Path]
    is_partially_annotated: bool


def evaluate(
    predictions: StrPath,
    references: StrPath,
    *,
    voxels: bool = False,
    empty_slices: EmptySlices = "background",
    segments: Mapping[str, str] | None = None,
    ignore_label: int | None = None,
) -> Evaluation:
    """Compute Dice, HD95 and ASD for two label files, or for two directories whose files are paired by name.

    A reference that is a model's unedited draft is not scored. If all references are such drafts, all are scored, and
    the result measures agreement between models.

    Args:
        predictions: A label file or a directory of label files.
        references: The reference file or directory.
        voxels: Whether to report distances in voxels with one-way ASD, as papers based on SSL4MIS do.
        empty_slices: The interpretation of empty reference slices: `background`, `not-drawn` or `complete`.
        segments: Maps a class name or label value to a new name, or to `ignore`, in predictions and references.
        ignore_label: The reference value of voxels that are not scored.

    Returns:
        The scores of each case and class, and their means.

    Raises:
        InputError: An option is invalid; a file is unreadable; the files cannot be paired, or their grids or classes
            cannot be matched; or every file is empty.
        EngineError: Memory is exhausted.
    """
    with translate_exceptions():
        overrides = {"segments": segments, "ignore_label": ignore_label}
        validate_dataset_options(overrides | {"empty_slices": empty_slices})
        # The default of `empty_slices` must not override the metadata file beside a reference.
        explicit_empty_slices = None if empty_slices == "background" else empty_slices
        options = LabelOptions(empty_slices=explicit_empty_slices).with_overrides(overrides)
        pairs, notes = pair_predictions_with_references(to_absolute_path(predictions), to_absolute_path(references))
        return evaluate_pairs([replace(pair, label_options=options) for pair in pairs], notes, use_voxel_units=voxels)


def evaluate_pairs(
    pairs: Sequence[EvaluationPair], notes: Sequence[str], *, use_voxel_units: bool = False
) -> Evaluation:
    """Score predictions that are already paired with their references.

    Args:
        pairs: The files to compare.
        notes: Notes from pairing, to include in the result.
        use_voxel_units: Whether to report distances in voxels with one-way ASD.

    Returns:
        The scores of each pair and class.

    Raises:
        InputError: A file is unreadable, grids or classes cannot be matched, only some files have a voxel size, or
            every file is empty.
    """
    notes = list(notes)
    is_draft = list(map_in_parallel(lambda pair: is_unedited_draft(pair.reference_path, pair.frame_number), pairs))
    if all(is_draft):
        notes.insert(0, AGREEMENT_NOTE)
    elif any(is_draft):
        draft_names = ", ".join(pair.name for pair in compress(pairs, is_draft))
        notes.append(f"Not scored, as the reference is a model's unedited draft: {draft_names}.")
        pairs = [pair for pair, is_excluded in zip(pairs, is_draft, strict=True) if not is_excluded]

    manifest = OutputManifest()
    options = {pair: resolve_pair_label_options(pair, manifest) for pair in pairs}
    scored_pairs = list(
        map_in_parallel(lambda pair: _score_pair(pair, options[pair], use_voxel_units=use_voxel_units), pairs)
    )
    notes += _create_input_notes(scored_pairs)

    paths_without_spacing = [result.pair.reference_path for result in scored_pairs if not result.has_spacing]
    if paths_without_spacing and not use_voxel_units:
        if len(paths_without_spacing) < len(pairs):
            raise InputError(
                "mixed-distance-units",
                "{path} stores no voxel size, while others do. Score all with --voxels.",
                path=paths_without_spacing[0],
            )
        notes.append("These files store no voxel size, so distances are in voxels.")

    assumed_names = _collect_assumed_names(scored_pairs)
    if assumed_names:
        notes.append(format_assumed_classes_note(LabelClass(value, name) for value, name in assumed_names.items()))
    scores = _unify_class_names(scored_pairs, assumed_names)
    if not scores:
        raise InputError(
            "all-labels-empty",
            "Every prediction and every reference is empty. Check {paths}.",
            paths=format_truncated_list([pair.reference_path for pair in pairs]),
        )
    if any(score.empty_side for score in scores):
        notes.append("Mean distances cover the structures that were found. Mean Dice counts the others as 0.")
    return Evaluation(
        scores,
        unit="voxels" if use_voxel_units or paths_without_spacing else "mm",
        one_way_asd=use_voxel_units,
        notes=tuple(notes),
        measures="agreement" if all(is_draft) else "accuracy",
    )


def compute_class_scores(
    case_name: str,
    predicted: NDArray[np.uint8],
    reference: NDArray[np.uint8],
    classes: Sequence[LabelClass],
    grid: Grid,
    sparse_annotation: SparseAnnotation | None,
    *,
    use_voxel_units: bool = False,
) -> dict[LabelClass, CaseScore]:
    """Compute Dice, HD95 and ASD for each class of one case.

    Args:
        case_name: The name to store in each score.
        predicted: Class indices of shape [Z, Y, X].
        reference: Class indices of the same shape. Voxels with `IGNORE_INDEX` are not scored.
        classes: The foreground classes, in the order of their indices.
        grid: The grid of both arrays.
        sparse_annotation: The reference's unannotated slices, which are not scored. None if there are none.
        use_voxel_units: Whether to report distances in voxels with one-way ASD.

    Returns:
        The score of each class that occurs in the prediction or in the reference.
    """
    spacing = [1.0] * 3 if use_voxel_units else list(grid.spacing[::-1])
    if sparse_annotation:
        is_annotated = ~sparse_annotation.unannotated
        predicted = predicted.compress(is_annotated, sparse_annotation.axis)
        reference = reference.compress(is_annotated, sparse_annotation.axis)
        spacing[sparse_annotation.axis] *= sparse_annotation.slice_interval
    if grid.spatial_dims == 2:
        predicted = predicted[0]
        reference = reference[0]
        spacing = spacing[1:]
    predicted = np.where(reference == IGNORE_INDEX, np.uint8(0), predicted)
    counts = count_overlap_voxels(predicted, reference, len(classes))
    scores = {}
    for class_index, (label_class, dice) in enumerate(zip(classes, compute_dice_from_counts(counts), strict=True), 1):
        if dice is None:
            continue
        hd95, asd = compute_hd95_and_asd(
            predicted == class_index, reference == class_index, spacing, one_way_asd=use_voxel_units
        )
        predicted_count, reference_count, _ = counts[:, class_index - 1]
        empty_side = _get_empty_side(predicted_count, reference_count)
        scores[label_class] = CaseScore(dice, hd95, asd, case_name, label_class.display_name, empty_side)
    return scores


def _get_empty_side(predicted_count: int, reference_count: int) -> Literal["prediction", "reference"] | None:
    if not predicted_count:
        return "prediction"
    return None if reference_count else "reference"


def _score_pair(pair: EvaluationPair, options: PairLabelOptions, *, use_voxel_units: bool) -> _ScoredPair:
    predicted = read_labels(pair.prediction_path, pair.frame_number, options.prediction)
    reference = read_labels(pair.reference_path, pair.frame_number, options.reference)
    # A prediction made from an HDF5 scan has a default header, whose 1 mm spacing is not a measurement.
    grids = (predicted.grid, reference.grid)
    has_spacing = all(grid.has_geometry for grid in grids) or not all(grid.has_default_geometry for grid in grids)

    predicted, reference = _resample_to_common_grid(predicted, reference)
    reference = reference.mark_unannotated_slices(options.reference.with_default_empty_slices())
    sparse_annotation = reference.sparse_annotation
    reference = replace(reference, sparse_annotation=None)
    inferred_classes = () if options.has_declared_names else infer_class_names(predicted, reference)
    classes = collect_classes(reference.segments + predicted.segments, inferred_classes)

    predicted_indices = predicted.to_class_indices(classes)
    reference_indices = reference.to_class_indices(classes)
    # The prediction may be a second rater's label, and so may also contain an ignore label.
    reference_indices[predicted_indices == IGNORE_INDEX] = IGNORE_INDEX
    scores = compute_class_scores(
        pair.name,
        predicted_indices,
        reference_indices,
        classes,
        reference.grid,
        sparse_annotation,
        use_voxel_units=use_voxel_units,
    )
    return _ScoredPair(
        pair,
        scores,
        has_spacing,
        assumed_classes=(*options.renamed_classes, *inferred_classes),
        paths_with_overlaps=[labels.path for labels in (predicted, reference) if labels.has_overlaps],
        is_partially_annotated=bool(sparse_annotation) or reference.has_ignored_voxels,
    )


def _resample_to_common_grid(predicted: LabelMap, reference: LabelMap) -> tuple[LabelMap, LabelMap]:
    """Use the reference's grid unless the prediction's is larger, because a cropped grid hides false positives."""
    grid = reference.grid
    if _compute_grid_volume_ml(predicted.grid) > _MIN_GRID_VOLUME_RATIO * _compute_grid_volume_ml(reference.grid):
        grid = predicted.grid
    try:
        predicted = predicted.resample_to_grid(grid, reference.path)
        reference = reference.resample_to_grid(grid, predicted.path)
    except AmbiguousInputError as error:
        # `evaluate` has no --label-header option, so the label reader's hint does not apply.
        raise InputError(
            error.code, "{mismatch} Save both with the scan's geometry.", mismatch=error.parameters["mismatch"]
        ) from error
    if predicted.outside_fraction or reference.outside_fraction:
        raise InputError(
            "label-extent-mismatch",
            "{prediction_path} and {reference_path} cover different regions. Save both on the scan's grid.",
            prediction_path=predicted.path,
            reference_path=reference.path,
        )
    return predicted, reference


def _compute_grid_volume_ml(grid: Grid) -> float:
    return math.prod(grid.size) * grid.voxel_volume_ml if grid.has_geometry else 0


def _create_input_notes(scored_pairs: Sequence[_ScoredPair]) -> list[str]:
    """List the files that were compared with themselves, have overlapping segments or are partially annotated."""
    pairs = [result.pair for result in scored_pairs]
    paths_by_note = {
        "Compared with themselves": [
            pair.reference_path for pair in pairs if pair.reference_path.samefile(pair.prediction_path)
        ],
        "Where segments overlap, only the smaller one counts": [
            path for result in scored_pairs for path in result.paths_with_overlaps
        ],
        "Sparsely annotated, so unannotated slices and voxels with the ignore label are not scored": [
            result.pair.reference_path for result in scored_pairs if result.is_partially_annotated
        ],
    }
    return [f"{note}: {format_truncated_list(paths)}." for note, paths in paths_by_note.items() if paths]


def _collect_assumed_names(scored_pairs: Sequence[_ScoredPair]) -> dict[int, str]:
    """Return the assumed class name of each label value, and require this mapping to be one-to-one across all pairs."""
    name_by_value: dict[int, str] = {}
    value_by_name: dict[str, int] = {}
    for result in scored_pairs:
        for label_class in result.assumed_classes:
            normalized_name = normalize_name(label_class.display_name)
            first_name = name_by_value.setdefault(label_class.value, label_class.display_name)
            first_value = value_by_name.setdefault(normalized_name, label_class.value)
            if normalize_name(first_name) != normalized_name or first_value != label_class.value:
                raise InputError(
                    "inconsistent-label-values",
                    "Of {prediction_path} and {reference_path}, one names its segments and one only numbers them, "
                    "and '{class_name}' has no unique label value across the files. "
                    "Save both as .seg.nrrd, or both as label maps.",
                    prediction_path=result.pair.prediction_path,
                    reference_path=result.pair.reference_path,
                    class_name=label_class.display_name,
                )
    return dict(sorted(name_by_value.items()))


def _unify_class_names(scored_pairs: Sequence[_ScoredPair], assumed_names: dict[int, str]) -> tuple[CaseScore, ...]:
    """Return all scores, with each class under the first spelling of its name."""
    spellings: dict[str, str] = {}
    scores = []
    for result in scored_pairs:
        for label_class, score in result.scores.items():
            name = label_class.name or assumed_names.get(label_class.value, label_class.display_name)
            scores.append(replace(score, structure=spellings.setdefault(normalize_name(name), name)))
    return tuple(scores)
