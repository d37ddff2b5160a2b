"""Match the rows of the case table with the review queue of the newest applicable run."""

import secrets
from dataclasses import replace
from pathlib import Path

from dcclnet_core.schemas.cases import Role
from dcclnet_core.storage.project import ReviewDecision
from dcclnet_core.storage.review_queue import QueueEntry, ReviewQueue
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.logic.run_store import RunStore, TrainingRun
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel


class ReviewQueueModel:
    """Tracks which of the listed scans await review.

    Attributes:
        run: The newest run that has a model and shares a scan with the table.
        queue: That run's queue or, if there is no such run, the suggested queue. None if it is missing or outdated.
        pending_entries: The queue's entries whose scan is unlabeled and has not been skipped.
        scan_hash_by_row_key: The scan hash of each row for which it is known.
        rows_by_scan_hash: The unlabeled rows.
    """

    def __init__(self, workspace: Workspace, case_table: CaseTableModel, run_store: RunStore) -> None:
        self.run: TrainingRun | None = None
        self.queue: ReviewQueue | None = None
        self.pending_entries: list[QueueEntry] = []
        self.scan_hash_by_row_key: dict[str, str] = {}
        self.rows_by_scan_hash: dict[str, CaseRow] = {}
        self._workspace = workspace
        self._case_table = case_table
        self._run_store = run_store
        self._suggested_queue: ReviewQueue | None = None
        self._draft_paths_by_scan_hash: dict[str, Path] = {}

    @property
    def queue_id(self) -> str:
        """The identifier that ties a skip decision to the current queue. Empty if there is no queue."""
        return self.queue.weights_sha256 if self.queue else ""

    @property
    def last_decision(self) -> ReviewDecision | None:
        """The most recent decision that is in effect for a listed scan."""
        decision_ids = {row.decision_id for row in self._case_table.rows}
        for decision in reversed(self._workspace.project.read_decisions()):
            if decision.decision_id in decision_ids or self._is_current_skip(decision):
                return decision
        return None

    def get_draft_path(self, row: CaseRow) -> Path | None:
        """Return the queue's draft for the scan of `row`, or None if it has none."""
        return self._draft_paths_by_scan_hash.get(self.scan_hash_by_row_key.get(row.key, ""))

    def update_scan_hashes(self, scan_hash_by_row_key: dict[str, str]) -> None:
        """Merge in `scan_hash_by_row_key`. A row that it omits, such as an ignored one, keeps its earlier hash."""
        scan_hashes = self.scan_hash_by_row_key | scan_hash_by_row_key
        self.scan_hash_by_row_key = {
            row.key: scan_hashes[row.key] for row in self._case_table.rows if row.key in scan_hashes
        }

    def set_suggested_queue(self, queue: ReviewQueue) -> None:
        """Use `queue` until a model exists. It gets a random identifier, so that its skips apply to no later queue."""
        self._suggested_queue = replace(queue, weights_sha256=secrets.token_hex(4))

    def refresh(self) -> None:
        """Recompute the attributes from the runs, the table and the stored decisions."""
        scan_hashes = set(self.scan_hash_by_row_key.values())
        self.run = next(
            (run for run in self._run_store.entries if run.has_model and not scan_hashes.isdisjoint(run.scan_hashes)),
            None,
        )
        self.queue = self.run.load_review_queue() if self.run else self._suggested_queue
        self.rows_by_scan_hash = {
            self.scan_hash_by_row_key[row.key]: row
            for row in self._case_table.rows
            if row.role is Role.UNLABELED and row.key in self.scan_hash_by_row_key
        }
        entries = {entry.scan_hash: entry for entry in self.queue.entries} if self.queue else {}
        self._draft_paths_by_scan_hash = {}
        if self.queue and self.queue.folder:
            for scan_hash, entry in entries.items():
                self._draft_paths_by_scan_hash[scan_hash] = self.queue.folder / entry.draft
        decisions = self._workspace.project.read_decisions()
        skipped_hashes = {decision.scan_hash for decision in decisions if self._is_current_skip(decision)}
        self.pending_entries = [
            entry
            for scan_hash, entry in entries.items()
            if scan_hash in self.rows_by_scan_hash and scan_hash not in skipped_hashes
        ]

    def _is_current_skip(self, decision: ReviewDecision) -> bool:
        return (
            decision.status == "skipped"
            and decision.queue_id == self.queue_id
            and decision.scan_hash in self.rows_by_scan_hash
        )
