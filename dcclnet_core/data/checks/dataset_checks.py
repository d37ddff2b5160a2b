"""Validate a dataset for training, and report all of its errors, warnings and notes in one pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

from dcclnet_core.data.case_summary import CaseSummary, summarize_case
from dcclnet_core.data.checks.class_checks import (
    check_class_coverage,
    check_segment_names,
    collect_annotated_classes,
    find_similar_classes,
)
from dcclnet_core.data.checks.contact_sheet import draw_contact_sheet
from dcclnet_core.data.checks.lineage import enforce_held_out_patients, find_warm_start_leakage
from dcclnet_core.data.checks.patient_leakage import find_data_leakage
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.data.checks.scan_checks import check_scan_consistency
from dcclnet_core.data.discovery.dataset_yaml import write_dataset_file
from dcclnet_core.data.discovery.loader import StrPath, load_dataset, to_absolute_path
from dcclnet_core.data.draft_detection import create_draft_findings
from dcclnet_core.errors import translate_exceptions
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.dataset_options import DatasetOptions
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import SUPPORTED_SCANS_MESSAGE
from dcclnet_core.schemas.label_classes import (
    MAX_CLASS_COUNT,
    LabelClass,
)
from dcclnet_core.storage.project import Lineage
from dcclnet_core.utils.atomic_io import require_nonexistent_path
from dcclnet_core.utils.parallel import map_in_parallel

_SMALL_DATASET_SCAN_COUNT = 2


def check(
    data: StrPath | Dataset,
    *,
    labels: StrPath | None = None,
    unlabeled: StrPath | None = None,
    yaml: StrPath | None = None,
    sheet: StrPath | None = None,
    **dataset_options: Unpack[DatasetOptions],
) -> DatasetReport:
    """Validate a dataset as `train` would. Problems with individual cases are returned as findings, not raised.

    Args:
        data: A directory of scans, a dataset YAML or a loaded `Dataset`.
        labels: The label directory. With None, labels are searched for in `data`.
        unlabeled: A directory of additional scans to use without labels, or None.
        yaml: A new file for the inferred dataset YAML, with any errors as comments. None writes no file.
        sheet: A new PNG file for the contact sheet of labels. None writes no file.
        **dataset_options: The options below, which resolve ambiguous data. None means unspecified.

    Keyword Args:
        missing_structures: Whether a class that a label lacks is `"absent"` from the scan or `"not-drawn"`.
        empty_slices: Whether ambiguous empty slices are `"background"` or `"not-drawn"`. With `"complete"`, regular
            gaps are also background.
        label_header: `"scan"` uses the scan's geometry for a label that has the same size but a different position.
        scan_header: For a scan with missing geometry, `"stated"` uses its header and `"labelled"` uses the geometry of
            the labeled scans.
        modality: `"ct"` or `"other"`, to override CT detection.
        fourth_axis: Whether the fourth axis of a file holds time `"frames"` or MR `"sequences"`.
        segments: Maps a class name or label value to a new name, or to `"ignore"` to treat it as background.
        ignore_label: The nonzero label value of voxels that are excluded from the loss and from scoring.
        labeled_patients: The number of labeled patients, counted from the first, that keep their labels.

    Returns:
        The report. `cases` has one summary per case, `classes` the foreground classes, and `findings` the errors,
        warnings and notes. `can_train` is True if no finding is an error, and `to_json()` returns the JSON report.

    Raises:
        InputError: An input path is missing or inaccessible; a dataset YAML, `dataset.json` or option is invalid;
            `labels` or `unlabeled` is combined with a dataset YAML; `yaml` or `sheet` already exists; or `sheet` is
            requested and no case has a usable label.
        EngineError: The disk is full, or memory is exhausted.
        TypeError: A keyword argument is unknown.
    """
    with translate_exceptions():
        for path in filter(None, (yaml, sheet)):
            require_nonexistent_path(to_absolute_path(path))
        dataset = load_dataset(data, labels, unlabeled, **dataset_options)
        report = check_dataset(dataset)
        if yaml:
            write_dataset_file(
                to_absolute_path(yaml), dataset, unresolved_errors=[finding.message for finding in report.errors]
            )
        if sheet:
            draw_contact_sheet(to_absolute_path(sheet), report)
        return report


def check_dataset(
    dataset: Dataset,
    raise_if_cancelled: Callable[[], None] = lambda: None,
    previous_rounds: Sequence[Lineage] = (),
    parent: Lineage | None = None,
) -> DatasetReport:
    """Read every case that is not ignored, and run all checks.

    Args:
        dataset: The cases, declared classes and discovery findings.
        raise_if_cancelled: Called after each case is read. Its exception aborts the check.
        previous_rounds: The lineage of each earlier round. Their test patients become test cases in the report.
        parent: The lineage of the warm-start model, or None without a warm start.

    Returns:
        The case summaries, the foreground classes and all findings.
    """
    summaries = []
    for summary in map_in_parallel(summarize_case, dataset.exclude_role(Role.IGNORED).cases):
        summaries.append(summary)
        raise_if_cancelled()
    summaries, held_out_findings = enforce_held_out_patients(summaries, previous_rounds, parent)
    usable_summaries = [summary for summary in summaries if summary.grid]
    summaries_with_labels = [summary for summary in usable_summaries if summary.label_digest]
    labeled_summaries = [summary for summary in summaries_with_labels if summary.case.role is Role.LABELED]
    classes = collect_annotated_classes(labeled_summaries, dataset.classes)
    findings = (
        *dataset.findings,
        *(finding for summary in summaries for finding in summary.findings),
        *_check_roles(summaries, classes),
        *find_data_leakage(usable_summaries),
        *held_out_findings,
        *create_draft_findings([summary.case for summary in usable_summaries if summary.is_unedited_draft]),
        *(find_warm_start_leakage(usable_summaries, parent) if parent else ()),
        *_check_modality_counts(usable_summaries, dataset),
        *check_scan_consistency(usable_summaries, labeled_summaries),
        *check_segment_names(summaries_with_labels, classes, dataset.classes),
        *find_similar_classes(labeled_summaries, classes, dataset.classes),
        *check_class_coverage(summaries_with_labels, classes, dataset),
    )
    return DatasetReport(tuple(summaries), classes, findings)


def _check_roles(summaries: Sequence[CaseSummary], classes: Sequence[LabelClass]) -> Iterator[Finding]:
    """Check that each role has the labels it requires, and that the numbers of cases and classes permit training."""
    for case in (summary.case for summary in summaries):
        if case.role in (Role.LABELED, Role.VALIDATION) and case.label_path is None:
            message = Message(
                "{path} is a {role} case but has no label. Add one, or change its role.",
                path=case.image_path,
                role=case.role.value,
            )
            yield Finding("role-without-label", "error", message, case.name)
    labeled_summaries = [summary for summary in summaries if summary.case.role is Role.LABELED]
    has_errors = any(finding.severity == "error" for summary in labeled_summaries for finding in summary.findings)
    if not summaries:
        yield Finding("no-scans", "error", Message("No scans were found. {formats}", formats=SUPPORTED_SCANS_MESSAGE))
    elif not labeled_summaries:
        message = Message("No scan has a label to train on. {hint}", hint=ErrorHint.ADD_LABELS)
        yield Finding("no-labelled-scans", "error", message)
    elif not classes and not has_errors:
        message = Message("Every labeled scan or its label is empty. Annotate at least one structure.")
        yield Finding("no-classes", "error", message)
    elif len(classes) > MAX_CLASS_COUNT:
        message = Message(
            "The labels contain {class_count} classes, over the limit of {max_class_count}. Merge or remove classes.",
            class_count=len(classes),
            max_class_count=MAX_CLASS_COUNT,
        )
        yield Finding("too-many-classes", "error", message)
    elif len(labeled_summaries) <= _SMALL_DATASET_SCAN_COUNT:
        message = Message(
            "Only {scan_count} labeled: expect the model to work only on very similar scans.",
            scan_count=len(labeled_summaries),
        )
        yield Finding("few-labelled-scans", "note", message)
    if labeled_summaries and not any(summary.case.role is Role.UNLABELED for summary in summaries):
        message = Message("With no unlabeled scans, the model learns from the labels alone.")
        yield Finding("no-unlabelled-scans", "note", message)


def _check_modality_counts(summaries: Sequence[CaseSummary], dataset: Dataset) -> Iterator[Finding]:
    """Yield an error for each case with fewer modalities than the maximum, unless discovery reported it."""
    if not summaries:
        return
    reference = max(summaries, key=lambda summary: summary.modality_count)
    reported_names = {finding.case for finding in dataset.findings if finding.code == "missing-sequence"}
    for summary in summaries:
        if summary.modality_count < reference.modality_count and summary.case.name not in reported_names:
            message = Message(
                "{reference_path} has {expected_count} sequences, but {path} has {actual_count}. {hint}",
                reference_path=reference.case.image_path,
                expected_count=reference.modality_count,
                path=summary.case.image_path,
                actual_count=summary.modality_count,
                hint=ErrorHint.ADD_MISSING_MODALITY,
            )
            yield Finding("missing-sequence", "error", message, summary.case.name)
