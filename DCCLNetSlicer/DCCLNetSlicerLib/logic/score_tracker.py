"""Detect scores that are outdated because their input files or the labels in the case table changed."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import replace

from dcclnet_core.storage.change_detection.stale_scores import list_pending_changes
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.utils.formatting import format_truncated_list

_POLL_INTERVAL_SECONDS = 3

CaseHashesByScan = Mapping[str, frozenset[str]]
"""The case hashes of the table's labeled rows, by scan hash."""


class InputChangeMonitor:
    """Polls the metadata of one run's input files at a time."""

    def __init__(self) -> None:
        self._run_directory: RunDirectory | None = None
        self._next_poll_time = 0.0
        self._reported_changes: dict[RunDirectory, Hashable] = {}

    def poll_changes(self, run_directory: RunDirectory) -> bool:
        """Return True once per change to the inputs of `run_directory`, so that a failed update is not repeated."""
        if run_directory == self._run_directory and time.monotonic() < self._next_poll_time:
            return False
        self._run_directory = run_directory
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        changes = list_pending_changes(run_directory)
        is_new = changes != self._reported_changes.get(run_directory)
        self._reported_changes[run_directory] = changes
        return bool(changes) and is_new


def mark_edited_labels(
    summary: EvaluationSummary, run_directory: RunDirectory, table_case_hashes: CaseHashesByScan
) -> EvaluationSummary:
    """Mark an evaluation as outdated if the table has a different label for a scan than the one that was scored.

    Args:
        summary: The evaluation.
        run_directory: The run that it belongs to.
        table_case_hashes: The table's present labels.

    Returns:
        `summary`, or an unverified copy of it with a note that names the edited cases.
    """
    case_summaries = run_directory.read_case_summaries() if table_case_hashes else {}
    edited_names = []
    for case in summary.cases:
        scan_hash = case_summaries.get(case.name, {}).get("identity", "")
        case_hashes = table_case_hashes.get(scan_hash)
        if case_hashes and case.case_hash not in case_hashes:
            edited_names.append(case.name)
    if not edited_names:
        return summary
    note = (
        f"These scores are for earlier segmentations of {format_truncated_list(edited_names)}. "
        "Train again to score against the current ones."
    )
    return replace(
        summary,
        evaluation=replace(summary.evaluation, notes=(*summary.evaluation.notes, note)),
        is_verified=False,
        outdated_case_names=(*summary.outdated_case_names, *edited_names),
    )
