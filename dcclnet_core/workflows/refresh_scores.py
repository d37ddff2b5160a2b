"""Recompute or invalidate a run's stored scores after its model, scans or labels have changed."""

from dataclasses import replace

from dcclnet_core.data.case_verification import compute_case_signature, read_case_summary, verify_cases
from dcclnet_core.data.draft_detection import has_draft_label
from dcclnet_core.data.run_config_loader import load_and_update_run_config
from dcclnet_core.errors import EngineError, translate_exceptions
from dcclnet_core.evaluation.label_discovery import update_test_labels
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Case, Dataset
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.change_detection.input_files import is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import (
    LEGACY_RECORD,
    CaseRecord,
    InputRecord,
    compute_model_signature,
)
from dcclnet_core.storage.change_detection.stale_scores import list_pending_changes
from dcclnet_core.storage.evaluation_summary import EvaluationSummary, select_scored_cases
from dcclnet_core.storage.run_directory import RunDirectory, ScoreKind
from dcclnet_core.storage.run_locator import read_lineage
from dcclnet_core.utils.atomic_io import replace_with_retry


def refresh_scores(
    run: RunDirectory, dataset: Dataset, device: str, on_event: EventCallback, *, is_finished: bool
) -> bool:
    """Rescore the held-out cases and invalidate the cross-validation, each only if its inputs have changed.

    Args:
        run: The run to update. The caller must hold its lock.
        dataset: The run's dataset.
        device: The device for inference.
        on_event: Receives progress events and warnings.
        is_finished: Whether training has finished. If not, the model may still change, and it is not scored.

    Returns:
        Whether any stored score changed.

    Raises:
        InputError: The model or a record of the run is unreadable.
    """
    has_changed = _verify_cross_validation(run, dataset)
    if is_finished:
        has_changed |= _refresh_held_out_scores(run, "test", dataset, device, on_event)
        if run.get_scores_path("validation").exists() or not run.get_scores_path("test").exists():
            has_changed |= _refresh_held_out_scores(run, "validation", dataset, device, on_event)
    return has_changed


def refresh_scores_if_modified(run: RunDirectory, device: str | None, on_event: EventCallback) -> None:
    """Refresh the scores and the report of a run that is about to be displayed.

    Nothing is locked or written unless an input was modified.

    Args:
        run: The run to update. The caller must not hold its lock.
        device: The device for inference. None means `auto`.
        on_event: Receives progress events and warnings. An `EngineError` becomes a warning and is not raised.
    """
    try:
        with translate_exceptions():
            update_test_labels(run)
            if not (run.model_path.exists() and list_pending_changes(run)):
                return
            with run.acquire_lock():
                dataset = load_and_update_run_config(run).dataset
                if refresh_scores(run, dataset, device or "auto", on_event, is_finished=run.result_path.exists()):
                    from dcclnet_core.reporting.html_report import write_report  # This imports torch.

                    write_report(run)
    except EngineError as error:
        message = Message("Warning: the scores of {path} could not be updated. {cause}", path=run.path, cause=error)
        on_event(Event("warning", message))


def _refresh_held_out_scores(
    run: RunDirectory, kind: ScoreKind, dataset: Dataset, device: str, on_event: EventCallback
) -> bool:
    """Recompute the test or validation scores if their inputs have changed, and return whether the scores did."""
    cases = select_scored_cases(dataset, kind)
    if not any(case.label_path for case in cases):
        return False
    scores_path = run.get_scores_path(kind)
    has_stored_scores = scores_path.exists()
    summary = EvaluationSummary.load(run, kind) if has_stored_scores else None
    if summary and summary.inputs.is_from_other_model(run.model_path):
        summary = None
    verification = verify_cases(cases, summary.inputs.cases if summary else {})
    if summary and not verification.changed_cases:
        _update_input_records(run, summary, replace(summary.inputs, cases=verification.records))
        return False

    # These modules import torch, which current scores do not need.
    from dcclnet_core.evaluation.held_out import create_evaluation_summary, evaluate_cases, extract_case_evaluations
    from dcclnet_core.inference.model_file import load_model

    # Every available case is rescored, because comparison images are stored only for the current example cases.
    unverified_names = {case.name for case in verification.unverified_cases}
    case_evaluations = extract_case_evaluations(summary, unverified_names) if summary else []
    reused_names = {result.case.name for result in case_evaluations}
    pending_cases = [case for case in cases if case.name not in reused_names]
    on_event(Event("scoring", f"Scoring the {kind} scans."))
    model_signature = compute_model_signature(run.model_path)
    model = load_model(run.model_path)
    for result in evaluate_cases(model, model.classes, pending_cases, dataset, device, on_event, read_lineage(run)):
        verification.set_signature(result.case.name, result.signature)
        case_evaluations.append(result)
    if summary:
        # This version may reject as ambiguous a scan that an earlier version scored. That score remains, unverified.
        scored_names = {result.case.name for result in case_evaluations}
        unscored_cases = [case for case in cases if case.name not in scored_names]
        legacy_names = _match_legacy_cases(run, summary, unscored_cases).keys()
        case_evaluations += extract_case_evaluations(summary, legacy_names)
        verification.records |= dict.fromkeys(legacy_names, LEGACY_RECORD)
    if not case_evaluations:
        scores_path.unlink(missing_ok=True)
        return has_stored_scores
    index_by_name = {case.name: index for index, case in enumerate(cases)}
    case_evaluations.sort(key=lambda result: index_by_name[result.case.name])
    inputs = InputRecord(model_signature, verification.records)
    replace(create_evaluation_summary(kind, case_evaluations), inputs=inputs).save(run)
    return True


def _verify_cross_validation(run: RunDirectory, dataset: Dataset) -> bool:
    """Rename the cross-validation scores to the outdated path if their inputs changed, or back if they were restored.

    Returns:
        Whether the file was renamed.
    """
    current_path = run.get_scores_path("cross-validation")
    outdated_path = run.outdated_cross_validation_path
    path = current_path if current_path.exists() else outdated_path
    if not path.exists():
        return False
    was_outdated = path == outdated_path
    summary = EvaluationSummary.load(run, "cross-validation", path)
    cases = summary.select_input_cases(dataset)
    records = {**summary.inputs.cases, **_match_legacy_cases(run, summary, cases)}
    verification = verify_cases(cases, records)
    # A case that the folds skipped has no signature. It invalidates them only once it is readable.
    changed_cases = [case for case in verification.changed_cases if records[case.name].signature or _is_readable(case)]
    if was_outdated:
        if changed_cases or verification.unverified_cases:
            return False
        replace_with_retry(outdated_path, current_path)
    elif changed_cases:
        replace_with_retry(current_path, outdated_path)
        return True
    _update_input_records(run, summary, InputRecord(cases=verification.records))
    return was_outdated


def _is_readable(case: Case) -> bool:
    case_summary = read_case_summary(case)
    return case_summary is not None and (case.label_path is None or bool(case_summary.label_digest))


def _match_legacy_cases(run: RunDirectory, summary: EvaluationSummary, cases: list[Case]) -> dict[str, CaseRecord]:
    """Return a record for each of `cases` that still matches the hashes that run formats 3 and 4 stored."""
    stored_case_hashes = {case.name: case.case_hash for case in summary.cases}
    legacy_cases = [case for case in cases if summary.inputs.is_legacy(case.name)]
    stored_case_summaries = run.read_case_summaries() if legacy_cases else {}
    records = {}
    for case in legacy_cases:
        case_summary = None if is_case_unavailable(case) else read_case_summary(case)
        if not case_summary:
            continue
        stored_scan_hash = stored_case_summaries.get(case.name, {}).get("identity", case_summary.scan_hash)
        if (
            case_summary.case_hash == stored_case_hashes[case.name]
            and case_summary.scan_hash == stored_scan_hash
            and not has_draft_label(case)  # Those formats also scored against unedited drafts.
        ):
            records[case.name] = CaseRecord("", compute_case_signature(case_summary))
    return records


def _update_input_records(run: RunDirectory, summary: EvaluationSummary, inputs: InputRecord) -> None:
    """Store new change tokens, for example after the files were copied, so that the next verification reads no file."""
    if inputs != summary.inputs:
        replace(summary, inputs=inputs).save(run)
