"""Evaluate a model on held-out cases: the test set, the validation set or a cross-validation fold."""

import base64
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dcclnet_core.data.case_summary import create_case_summary, read_case_labels
from dcclnet_core.data.case_verification import compute_case_signature
from dcclnet_core.data.checks.lineage import require_unseen_scan
from dcclnet_core.data.draft_detection import has_draft_label, require_reference_label
from dcclnet_core.errors import InputError
from dcclnet_core.evaluation.evaluator import compute_class_scores
from dcclnet_core.evaluation.label_errors import detect_label_error
from dcclnet_core.inference.model_file import Model
from dcclnet_core.inference.segmenter import Segmenter
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset, Role
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.schemas.label_classes import LabelClass, get_class_indices
from dcclnet_core.schemas.scores import CaseScore, Evaluation, format_assumed_classes_note
from dcclnet_core.storage.evaluation_summary import EvaluationSummary, ScoredCase
from dcclnet_core.storage.project import Lineage
from dcclnet_core.storage.run_directory import ScoreKind
from dcclnet_core.visualization import create_comparison_image

_JPEG_QUALITY = 85


@dataclass(frozen=True)
class CaseEvaluation:
    """The evaluation of one held-out case."""

    case: ScoredCase
    scores: list[CaseScore]
    has_physical_spacing: bool
    assumed_classes: Sequence[LabelClass]
    """The named classes that were matched to unnamed label values which the dataset does not declare."""
    signature: str = ""
    """The content signature of the scan and label that were scored."""


def select_held_out_cases(dataset: Dataset) -> tuple[ScoreKind, list[Case]]:
    """Select the cases on which the final model is scored.

    Args:
        dataset: The run's dataset.

    Returns:
        The kind of the cases, and the cases. Test cases are preferred if any has a label that is not a draft.
    """
    test_cases = [case for case in dataset.cases if case.role is Role.TEST]
    if any(case.label_path and not has_draft_label(case) for case in test_cases):
        return "test", test_cases
    validation_cases = [case for case in dataset.cases if case.role is Role.VALIDATION]
    if not validation_cases and any(case.label_path for case in test_cases):
        return "test", test_cases  # All test labels are drafts, and scoring emits a warning for each.
    return "validation", validation_cases


def extract_case_evaluations(summary: EvaluationSummary, case_names: Collection[str]) -> list[CaseEvaluation]:
    """Return the evaluations that `summary` stores for `case_names`, so that they can be combined with new ones."""
    scores = summary.evaluation.scores
    has_physical_spacing = summary.evaluation.unit == "mm"
    return [
        CaseEvaluation(case, [score for score in scores if score.case == case.name], has_physical_spacing, ())
        for case in summary.cases
        if case.name in case_names
    ]


def create_evaluation_summary(
    kind: ScoreKind, case_evaluations: Sequence[CaseEvaluation], fold_count: int = 0
) -> EvaluationSummary:
    """Combine the evaluations of single cases into a summary.

    Args:
        kind: How the cases were held out.
        case_evaluations: One evaluation per case.
        fold_count: The number of cross-validation folds, or 0 for the other kinds.

    Returns:
        The summary, without input records. Its unit is `mm` if any case has a physical spacing.
    """
    scores = tuple(score for result in case_evaluations for score in result.scores)
    has_spacing = [result.has_physical_spacing for result in case_evaluations]
    notes = []
    if any(has_spacing) and not all(has_spacing):
        notes.append("Some scans have no voxel size, and their distances are in voxels.")
    assumed_classes = [label_class for result in case_evaluations for label_class in result.assumed_classes]
    if assumed_classes:
        notes.append(format_assumed_classes_note(dict.fromkeys(assumed_classes)))
    evaluation = Evaluation(scores, unit="mm" if any(has_spacing) else "voxels", one_way_asd=False, notes=tuple(notes))
    return EvaluationSummary(kind, evaluation, tuple(result.case for result in case_evaluations), fold_count)


def evaluate_cases(
    model: Model,
    classes: Sequence[LabelClass],
    cases: Sequence[Case],
    dataset: Dataset,
    device: str,
    on_event: EventCallback,
    lineage: Lineage | None = None,
) -> list[CaseEvaluation]:
    """Segment cases with a model, and score each prediction against the case's label.

    Args:
        model: The model to evaluate.
        classes: The classes to score. They may include classes that the model lacks.
        cases: The held-out cases.
        dataset: The source of the declared classes and of the `missing_structures` option.
        device: The device for inference.
        on_event: Receives a warning for each case that cannot be scored.
        lineage: The model's lineage. If given, a scan that was replaced by one that the model has seen is not scored.

    Returns:
        The evaluations that have at least one score, in the order of `cases`.
    """
    segmenter = Segmenter(model, device)
    case_evaluations = []
    for case in cases:
        try:
            case_evaluations.append(_evaluate_case(case, segmenter, classes, dataset, lineage))
        except InputError as error:
            message = Message("Warning: {case_name} is not scored. {cause}", case_name=case.name, cause=error)
            on_event(Event("warning", message))
    return [result for result in case_evaluations if result.scores]


def _evaluate_case(
    case: Case, segmenter: Segmenter, classes: Sequence[LabelClass], dataset: Dataset, lineage: Lineage | None
) -> CaseEvaluation:
    require_reference_label(case)
    scan = segmenter.read_scan(case.source)
    labels = read_case_labels(case, scan)
    if not labels:
        raise InputError("case-without-label", "It has no label.")
    summary = create_case_summary(case, scan, labels)
    reference = labels.to_class_indices(classes)
    if lineage:
        require_unseen_scan(summary, scan, lineage)
    annotated_indices = get_class_indices(summary.annotated_segments, classes)
    if annotated_indices and not any(annotated_indices):
        raise InputError("no-matching-classes", "{path} has none of the model's classes.", path=case.label_path)

    # Map the model's outputs to `classes`. A class that is unannotated in this case becomes background.
    class_index_by_output = [0]
    for class_index in get_class_indices(segmenter.model.classes, classes):
        is_unannotated = dataset.missing_structures == "not-drawn" and class_index not in annotated_indices
        class_index_by_output.append(class_index if class_index and not is_unannotated else 0)
    predicted = np.array(class_index_by_output, np.uint8)[segmenter.predict(scan)]

    image_base64 = _encode_jpeg_base64(create_comparison_image(scan.voxels, scan.grid, reference, predicted, classes))
    label_error = detect_label_error(predicted, reference, classes, scan.grid)
    measurement_grid = segmenter.model.preprocessing.get_measurement_grid(scan.grid)
    scores = compute_class_scores(
        case.name, predicted, reference, classes, measurement_grid or scan.grid, labels.sparse_annotation
    )
    unnamed_values = {segment.value for segment in summary.annotated_segments if not segment.name}
    undeclared_values = unnamed_values - {label_class.value for label_class in dataset.classes}
    return CaseEvaluation(
        case=ScoredCase(case.name, case.patient, summary.case_hash, label_error, image_base64),
        scores=list(scores.values()),
        has_physical_spacing=measurement_grid is not None,
        assumed_classes=[
            label_class for label_class in classes if label_class.name and label_class.value in undeclared_values
        ],
        signature=compute_case_signature(summary),
    )


def _encode_jpeg_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()
