"""The presenter of the Review panel and toolbar: the queue of drafts, the open draft and retraining."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.storage.project import ReviewDecision, ReviewStatus
from dcclnet_core.storage.review_queue import SUGGESTION_NOTE, QueueEntry, ReviewQueue
from dcclnet_core.utils.formatting import format_count
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic.decision_sync import apply_review_decisions, save_accepted_label_edits
from DCCLNetSlicerLib.logic.run_store import RunState, TrainingRun
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.presenters.run_jobs import execute_run_job
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.presenters.train import TrainPresenter
from DCCLNetSlicerLib.scene import node_reader
from DCCLNetSlicerLib.scene.case_table_model import CaseRow
from DCCLNetSlicerLib.scene.draft_session import DraftSession, find_unaccepted_draft
from DCCLNetSlicerLib.scene.nodes import Node

_RETRAINING_BUDGET_FRACTION = 1 / 3


class ReviewPresenter(Presenter):
    """Presents the review queue.

    Attributes:
        draft_session: The draft that is open in Segment Editor, if any.
    """

    def __init__(
        self,
        session: ModuleSession,
        setup_presenter: SetupPresenter,
        data_presenter: DataPresenter,
        train_presenter: TrainPresenter,
    ) -> None:
        super().__init__()
        self.queue_model = session.review_queue
        self.draft_session: DraftSession | None = None
        self.is_uncertainty_visible = False
        self._workspace = session.workspace
        self._dataset = session.dataset
        self._case_table = session.dataset.case_table
        self._training = session.training
        self._setup_presenter = setup_presenter
        self._data_presenter = data_presenter
        self._train_presenter = train_presenter
        self._last_accepted_classes: Sequence[LabelClass] = ()
        self._drafted_runs: set[TrainingRun] = set()
        self._change_token: object = None

    @property
    def retraining_minutes(self) -> int | None:
        """The time budget of a warm start, or None if the Train panel has no time budget."""
        minutes = self._train_presenter.options.minutes
        return math.ceil(_RETRAINING_BUDGET_FRACTION * minutes) if minutes else None

    @property
    def can_retrain(self) -> bool:
        """Whether there is a model to start from and no run is active."""
        return self.queue_model.run is not None and not self._train_presenter.is_busy

    @property
    def accept_confirmation_text(self) -> str:
        """The prompt to confirm before accepting an empty draft. An empty string for any other draft."""
        draft = self._require_displayed_draft()
        if not draft.is_empty:
            return ""
        return f"Nothing is drawn in {draft.entry.name}. Accept that it holds none of the structures?"

    def process_tick(self, *, is_module_active: bool) -> None:
        """Close the draft if its nodes were removed, whether or not `is_module_active`, and advance the task."""
        if self.draft_session and not self.draft_session.exists:
            self._close_draft()
        super().process_tick(is_module_active=is_module_active)

    def update(self) -> None:
        """Synchronize the decisions and the queue after a change, and generate the drafts of a finished run."""
        checker = self._dataset.checker
        run_states = [(run, run.state) for run in self._training.run_store.entries]
        change_token = (checker.check_result, checker.is_current, self._data_presenter.display_rows, run_states)
        if change_token == self._change_token:
            return
        self._change_token = change_token
        self.queue_model.update_scan_hashes(checker.check_result.scan_hash_by_row_key)
        save_accepted_label_edits(self._workspace.project, self._dataset)
        if applied_decisions := self._apply_decisions():
            scans = format_count(len(applied_decisions), "listed scan")
            self.message = StatusMessage(f"Your earlier review of {scans} has been restored.")
        run = self.queue_model.run
        if run and self._needs_drafts(run):
            self.task_runner.start(self._generate_drafts(run, should_open=False), "Drafting.")

    def suggest_scans(self) -> None:
        """Start ranking the unlabeled scans for annotation without a model."""
        self._setup_presenter.require_ready()
        if not self._case_table.rows:
            self._data_presenter.add_from_scene()
        self.start_task(self._suggest_scans(), "Comparing the scans.")

    def open_next_draft(self) -> None:
        """Open the next pending draft. The current one keeps its position in the queue and its corrections."""
        self.queue_model.refresh()  # a draft file may have been deleted, or its scan replaced
        run = self.queue_model.run
        entries = self.queue_model.pending_entries
        if run and not self.queue_model.queue:
            self._close_draft()
            self.start_task(self._generate_drafts(run, should_open=True), "Drafting.")
        elif entries:
            next_index = 0
            if self.draft_session and self.draft_session.entry in entries:
                next_index = entries.index(self.draft_session.entry) + 1
            self.open_draft(entries[next_index % len(entries)])

    def open_draft(self, entry: QueueEntry, undone_decision: ReviewDecision | None = None) -> None:
        """Start opening the draft of `entry` or, if given, the label that `undone_decision` had accepted."""
        self._close_draft()
        self.start_task(self._load_draft(entry, undone_decision), f"Opening {entry.name}.")

    def reopen_draft(self) -> None:
        """Display the current draft again."""
        if self.draft_session:
            self.open_draft(self.draft_session.entry)

    def toggle_uncertainty(self) -> None:
        """Show or hide the uncertainty overlay."""
        self.is_uncertainty_visible = not self.is_uncertainty_visible
        if self.draft_session:
            self.draft_session.set_uncertainty_visible(self.is_uncertainty_visible)

    def toggle_slice_checked(self) -> None:
        """Mark or unmark the displayed slice as correct."""
        self.message = None
        draft = self._require_displayed_draft()
        draft.toggle_slice_checked()
        self._case_table.mark_modified(draft.segmentation_node)

    def record_decision(self, status: ReviewStatus) -> None:
        """Store the decision `status` for the displayed draft, and open the next one."""
        draft = self._require_displayed_draft()
        project = self._workspace.project
        decision = ReviewDecision(status, draft.entry.scan_hash, draft.entry.name, self.queue_model.queue_id)
        self._workspace.create_root_directory()
        if status == "accepted":
            self._last_accepted_classes = draft.classes
            segment_names = tuple(label_class.display_name for label_class in draft.classes)
            decision = replace(decision, segment_names=segment_names, accepted_slices=draft.checked_slice_indices)
            draft.save(project.get_label_path(decision), project.get_label_path(decision, as_edited=True))
        project.record_decision(decision)

        previous_entries = self.queue_model.pending_entries
        index = previous_entries.index(draft.entry) if draft.entry in previous_entries else 0
        self._close_draft(is_saved=status == "accepted")
        self._apply_decisions()
        if entries := self.queue_model.pending_entries:
            self.open_draft(entries[index % len(entries)])
        else:
            self.finish_review()
        subject = decision.case_name
        if decision.accepted_slices:
            subject = f"{format_count(len(decision.accepted_slices), 'slice')} of {subject}"
        self.message = StatusMessage(f"{status.capitalize()} {subject}.", "good")

    def undo_decision(self) -> None:
        """Undo the last decision, and reopen its scan with the user's edits."""
        queue_model = self.queue_model
        decision = queue_model.last_decision
        if not decision:
            return
        project = self._workspace.project
        queue_model.update_scan_hashes(
            {row.key: decision.scan_hash for row in self._case_table.rows if row.decision_id == decision.decision_id}
        )
        project.undo_decision(decision)
        self._apply_decisions()
        text = f"{decision.case_name} is no longer {decision.status}."
        entry = next((entry for entry in queue_model.pending_entries if entry.scan_hash == decision.scan_hash), None)
        if entry:
            self.open_draft(entry, decision if decision.status == "accepted" else None)
        elif decision.segment_names:
            text += f" What you drew is kept in {project.get_label_path(decision, as_edited=True)}."
        self.message = StatusMessage(text)

    def finish_review(self) -> None:
        """Close the draft and return to the DCCLNet module."""
        self._close_draft()
        slicer_api.select_dcclnet_module()

    def retrain_model(self) -> None:
        """Start training from the model that produced the queue."""
        if run := self.queue_model.run:
            self._close_draft()
            self.message = None
            self._train_presenter.start_training(run, self.retraining_minutes)

    def close(self) -> None:
        """Cancel the panel's task and close the draft."""
        super().close()
        self._close_draft()

    def _require_displayed_draft(self) -> DraftSession:
        if not self.draft_session:
            raise InputError("no-open-draft", "No scan is under review. Press Next.")
        self.draft_session.require_displayed()
        return self.draft_session

    def _apply_decisions(self) -> list[ReviewDecision]:
        scan_hash_by_row_key = self.queue_model.scan_hash_by_row_key
        applied_decisions = apply_review_decisions(self._workspace.project, self._dataset, scan_hash_by_row_key)
        self.queue_model.refresh()
        return applied_decisions

    def _needs_drafts(self, run: TrainingRun) -> bool:
        if run.state is not RunState.FINISHED or self.queue_model.queue or run in self._drafted_runs or self.is_busy:
            return False
        return any(case.role is Role.UNLABELED for case in run.load_dataset().cases)

    def _generate_drafts(self, run: TrainingRun, *, should_open: bool) -> TaskGenerator[None]:
        self._drafted_runs.add(run)
        yield from execute_run_job(self._training, run, "review", {"device": self._setup_presenter.device}, self)
        self.queue_model.refresh()
        if should_open and self.queue_model.pending_entries:
            yield from self._load_draft(self.queue_model.pending_entries[0], None)

    def _suggest_scans(self) -> TaskGenerator[None]:
        staged, response = yield from self._dataset.run_job("suggest", {}, self.task_runner, self.display_names)
        queue = ReviewQueue.from_json(response)
        self.queue_model.set_suggested_queue(queue)
        self.queue_model.update_scan_hashes(
            {staged.rows_by_case_name[entry.name].key: entry.scan_hash for entry in queue.entries}
        )
        self.queue_model.refresh()
        self.message = StatusMessage(SUGGESTION_NOTE)

    def _load_draft(self, entry: QueueEntry, undone_decision: ReviewDecision | None) -> TaskGenerator[None]:
        queue = self.queue_model.queue
        row = self.queue_model.rows_by_scan_hash.get(entry.scan_hash)
        if row:
            yield from self._dataset.viewer.show_case(row.key)
            row = self._case_table.get_row(row.key)
        scan_node = self._case_table.get_scan_node(row) if row else None
        if not (row and scan_node):
            raise InputError(
                "draft-scan-unavailable",
                "{name} is no longer listed as unlabeled, or cannot be loaded.",
                name=entry.name,
            )
        if undone_decision:
            label_path = self._workspace.project.get_label_path(undone_decision, as_edited=True)
            draft_node = node_reader.load_segmentation(label_path, f"{entry.name} draft", scan_node)
        else:
            draft_node = find_unaccepted_draft(scan_node, entry) or self._create_draft_node(entry, row, scan_node)
        uncertainty_path = None
        if queue and queue.folder and entry in queue.entries:
            uncertainty_path = queue.folder / entry.uncertainty_filename
        checked_slice_indices = undone_decision.accepted_slices if undone_decision else None
        draft = DraftSession(entry, row.sequence_index, scan_node, draft_node, uncertainty_path, checked_slice_indices)
        draft.show_in_editor()
        self.draft_session = draft
        draft.set_uncertainty_visible(self.is_uncertainty_visible)

    def _create_draft_node(self, entry: QueueEntry, row: CaseRow, scan_node: Node) -> Node:
        """Load the model's draft or, for a suggested scan, create empty segments."""
        if draft_path := self.queue_model.get_draft_path(row):
            draft_node = node_reader.load_segmentation(draft_path, f"{entry.name} draft", scan_node)
        else:
            classes = self._last_accepted_classes or self._dataset.checker.check_result.classes
            draft_node = node_reader.create_segmentation(scan_node, classes)
        self._case_table.mark_unmodified(draft_node, scan_node)
        return draft_node

    def _close_draft(self, *, is_saved: bool = False) -> None:
        """End the draft session. The draft's node stays in the scene if it has unsaved edits or checked slices."""
        draft = self.draft_session
        self.draft_session = None
        if draft:
            draft.set_uncertainty_visible(False)
            if is_saved or self._case_table.is_unmodified(draft.segmentation_node, draft.scan_node):
                node_reader.remove_node(draft.segmentation_node)
