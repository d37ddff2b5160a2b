"""K-fold cross-validation of a run's recipe, split by patient."""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dcclnet_core.data.case_summary import CaseSummary
from dcclnet_core.data.case_verification import compute_case_signature, verify_cases
from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.report import InvalidDatasetError
from dcclnet_core.data.duplicate_detection import find_copy_groups
from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.evaluation.held_out import CaseEvaluation, create_evaluation_summary, evaluate_cases
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.messages import Message
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.schemas.cases import Case, Role
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.storage.change_detection.input_files import is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import InputRecord
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.workflows.train import start_run

MIN_FOLD_COUNT = 2
_MAX_FOLD_COUNT = 5
_TARGET_FOLD_SECONDS = 45
_MIN_TRAINING_MINUTES = 0.01
_MAX_UNLABELED_SCAN_COUNT = 48  # Every fold reads these scans again.
# The fraction of the first fold's time that is reserved for scoring. Later folds use the measured duration.
_INITIAL_SCORING_FRACTION = 0.1


def run_cross_validation(
    run: RunDirectory,
    device: str,
    minutes: float,
    steps: int | None,
    fold_count: int | None,
    timer: PausableTimer,
    on_event: EventCallback,
) -> EvaluationSummary:
    """Score each labeled patient with a model that was trained without that patient.

    No fold uses a warm start. The folds read the current scans and labels, so cross-validation can be repeated after a
    label is corrected.

    Args:
        run: The run whose recipe, seed and dataset are used. The caller must hold its lock.
        device: The device for training and inference.
        minutes: The total time budget for all folds.
        steps: The step budget for each fold, which replaces `minutes`. None selects the time budget.
        fold_count: The number of folds, limited to the number of patients. None derives it from the budget.
        timer: The timer whose elapsed time counts against `minutes`.
        on_event: Receives one event per fold, warnings and download progress.

    Returns:
        The scores of all folds. They are not saved.

    Raises:
        InputError: A labeled case is invalid, or fewer than two patients have a label that is not an unedited draft.
        EngineError: The training of a fold was stopped or failed.
    """
    run_config = load_run_config(run)
    if load_model(run.model_path).architecture.spatial_dims == 3:  # folds have no parent model to inherit this from
        run_config = replace(run_config, recipe=replace(run_config.recipe, spatial_dims=3))
    labeled_cases = [case for case in run_config.dataset.cases if case.role is Role.LABELED]
    unlabeled_cases = [case for case in run_config.dataset.cases if case.role is Role.UNLABELED]
    rng = random.Random(run_config.seed)
    unlabeled_cases = rng.sample(unlabeled_cases, min(len(unlabeled_cases), _MAX_UNLABELED_SCAN_COUNT))
    verification = verify_cases([*labeled_cases, *unlabeled_cases], {})
    cases = (*_skip_cases_with_deleted_labels(labeled_cases, on_event), *unlabeled_cases)
    report = check_dataset(replace(run_config.dataset, cases=cases))
    labeled_names = {case.name for case in labeled_cases}
    if any(finding.case in labeled_names for finding in report.errors):
        raise InvalidDatasetError(report)
    summaries = [summary for summary in report.cases if summary.grid]
    for summary in summaries:
        verification.set_signature(summary.case.name, compute_case_signature(summary))

    patients = _list_reference_patients(summaries)
    rng.shuffle(patients)
    fold_count = min(fold_count or _get_default_fold_count(minutes, steps), len(patients))
    copy_groups, _ = find_copy_groups(summaries)
    case_evaluations: list[CaseEvaluation] = []
    scoring_seconds = _INITIAL_SCORING_FRACTION * 60 * minutes / fold_count
    for fold_index in range(fold_count):
        training_cases, held_out_cases = split_fold_cases(summaries, copy_groups, patients[fold_index::fold_count])
        remaining_seconds = 60 * minutes - timer.get_elapsed_seconds()
        training_seconds = remaining_seconds / (fold_count - fold_index) - scoring_seconds
        training_minutes = None if steps else max(training_seconds / 60, _MIN_TRAINING_MINUTES)
        recipe = replace(run_config.recipe, steps=steps, minutes=training_minutes)
        dataset = replace(run_config.dataset, cases=training_cases, findings=())
        fold_config = RunConfig(recipe, run_config.seed, device, dataset)
        with _create_temporary_run(run) as fold_run:
            model_path = _train_fold(fold_run, fold_config, fold_index, fold_count, on_event)
            scoring_start_seconds = timer.get_elapsed_seconds()
            case_evaluations += evaluate_cases(
                load_model(model_path), report.classes, held_out_cases, run_config.dataset, device, on_event
            )
            scoring_seconds = timer.get_elapsed_seconds() - scoring_start_seconds
    evaluation_summary = create_evaluation_summary("cross-validation", case_evaluations, fold_count)
    return replace(evaluation_summary, inputs=InputRecord(cases=verification.records))


def _skip_cases_with_deleted_labels(labeled_cases: Sequence[Case], on_event: EventCallback) -> Iterator[Case]:
    for case in labeled_cases:
        if case.label_path and not (is_case_unavailable(case) or case.label_path.exists()):
            message = Message(
                "Warning: {case_name} is skipped, because {path} has been removed.",
                case_name=case.name,
                path=case.label_path,
            )
            on_event(Event("warning", message))
        else:
            yield case


def _has_reference_label(summary: CaseSummary) -> bool:
    return summary.case.role is Role.LABELED and not summary.is_unedited_draft


def _list_reference_patients(summaries: Sequence[CaseSummary]) -> list[str]:
    """Return the sorted IDs of the patients who can be scored, and require at least two."""
    patients = sorted({normalize_name(summary.case.patient) for summary in summaries if _has_reference_label(summary)})
    if len(patients) < MIN_FOLD_COUNT:
        has_drafts = any(summary.is_unedited_draft for summary in summaries)
        raise InputError(
            "too-few-labeled-patients",
            "Cross-validation needs two labeled patients, and this run has {patient_count}.{draft_note} {hint}",
            patient_count="one" if patients else "none",
            draft_note=" Unedited drafts do not count." if has_drafts else "",
            hint=ErrorHint.LABEL_MORE_PATIENTS,
        )
    return patients


def _get_default_fold_count(minutes: float, steps: int | None) -> int:
    if steps:
        return _MAX_FOLD_COUNT
    return min(max(int(60 * minutes / _TARGET_FOLD_SECONDS), MIN_FOLD_COUNT), _MAX_FOLD_COUNT)


def split_fold_cases(
    summaries: Sequence[CaseSummary], copy_groups: Sequence[Sequence[CaseSummary]], held_out_patients: Sequence[str]
) -> tuple[tuple[Case, ...], list[Case]]:
    """Split the cases of one fold into training cases and scored cases.

    Args:
        summaries: The readable cases of all folds.
        copy_groups: The groups that `find_copy_groups` returns for `summaries`.
        held_out_patients: The normalized IDs of the fold's patients.

    Returns:
        The training cases, which exclude every scan of `held_out_patients`, including unlabeled scans and copies under
        another name; and those patients' labeled cases, except unedited drafts.
    """

    def is_held_out(summary: CaseSummary) -> bool:
        return normalize_name(summary.case.patient) in held_out_patients

    held_out_groups = [group for group in copy_groups if any(map(is_held_out, group))]
    excluded_digests = {summary.scan_digest for group in held_out_groups for summary in group}
    training_cases = tuple(summary.case for summary in summaries if summary.scan_digest not in excluded_digests)
    scored_cases = [summary.case for summary in summaries if is_held_out(summary) and _has_reference_label(summary)]
    return training_cases, scored_cases


@contextmanager
def _create_temporary_run(run: RunDirectory) -> Iterator[RunDirectory]:
    """Yield a run directory for one fold inside the cache directory of `run`, and delete it afterward."""
    fold_run = RunDirectory(run.cache_directory / "fold")
    shutil.rmtree(fold_run.path, ignore_errors=True)  # A killed process may not have deleted it.
    try:
        yield fold_run
    finally:
        shutil.rmtree(fold_run.path, ignore_errors=True)
        with suppress(OSError):  # An unfinished run still has its slice cache there.
            run.cache_directory.rmdir()


def _train_fold(
    fold_run: RunDirectory, fold_config: RunConfig, fold_index: int, fold_count: int, on_event: EventCallback
) -> Path:
    """Train one fold, and return the path of its model."""

    def forward_event(event: Event) -> None:
        if event.kind == "reading":
            message = f"Cross-validating: fold {fold_index + 1} of {fold_count}."
            on_event(Event("fold", message, {"progress": fold_index / fold_count}))
        elif event.kind in ("warning", "download"):
            on_event(event)

    with PausableTimer() as fold_timer:
        result = start_run(fold_run, fold_config, fold_timer, forward_event)
    if not result.finished:
        raise EngineError("cross-validation-stopped", "Cross-validation was stopped, so there are no scores.")
    if result.undertrained:
        message = Message(
            "Warning: fold {fold_number} is undertrained, so its scores are low. {hint}",
            fold_number=fold_index + 1,
            hint=ErrorHint.INCREASE_TIME_BUDGET,
        )
        on_event(Event("warning", message))
    return result.model
