"""Detect from file metadata, in Slicer's process, whether the engine must verify a run's scores."""

from collections.abc import Hashable

from dcclnet_core.storage.change_detection.input_files import ChangeTokenCalculator, is_accessible, is_case_unavailable
from dcclnet_core.storage.change_detection.input_records import compute_model_signature
from dcclnet_core.storage.evaluation_summary import EvaluationSummary, select_scored_cases
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import SCORE_KINDS, RunDirectory


def list_pending_changes(run: RunDirectory) -> tuple[Hashable, ...]:
    """Return a token for each input of `run` that was modified since its scores were computed or verified."""
    dataset = RunConfig.load_metadata(run).dataset
    calculator = ChangeTokenCalculator()
    changes: list[Hashable] = []
    for kind in SCORE_KINDS:
        if run.get_scores_path(kind).exists():
            summary = EvaluationSummary.load(run, kind)
            modified_cases = summary.inputs.find_modified_cases(summary.select_input_cases(dataset))
            changes.extend(calculator.compute_token(case) for case in modified_cases)
            if summary.inputs.is_from_other_model(run.model_path):
                changes.append(compute_model_signature(run.model_path))
        elif kind != "cross-validation" and run.result_path.exists() and not run.get_scores_path("test").exists():
            # The run has no such scores yet, so every case that now has a label could be scored.
            cases = [
                case
                for case in select_scored_cases(dataset, kind)
                if case.label_path and is_accessible(case.label_path)
            ]
            changes.extend(calculator.compute_token(case) for case in cases if not is_case_unavailable(case))
    return tuple(changes)
