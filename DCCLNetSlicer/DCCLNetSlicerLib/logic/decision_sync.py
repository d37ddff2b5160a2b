"""Synchronize the case table with the review decisions on disk, which persist across scenes and crashes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath

from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.storage.project import Project, ReviewDecision
from dcclnet_core.utils.atomic_io import copy_file_atomically, write_atomically
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic.dataset.dataset_manager import DatasetManager
from DCCLNetSlicerLib.scene import node_writer, nodes
from DCCLNetSlicerLib.scene.case_table_model import CaseRow


def apply_review_decisions(
    project: Project, dataset: DatasetManager, scan_hash_by_row_key: Mapping[str, str]
) -> list[ReviewDecision]:
    """Apply the stored decisions to the unlabeled rows, and revert the rows whose decision was undone.

    Args:
        project: Stores the decisions. A decision that the user has overridden in the table is undone here.
        dataset: The table to update.
        scan_hash_by_row_key: Identifies each row's scan. Rows that are not listed receive no new decision.

    Returns:
        The decisions that this call applied to a row.
    """
    case_table = dataset.case_table
    _undo_overridden_decisions(project, case_table.rows)
    decisions_by_scan_hash = {
        decision.scan_hash: decision for decision in project.read_decisions() if decision.status != "skipped"
    }
    decisions_by_id = {decision.decision_id: decision for decision in decisions_by_scan_hash.values()}
    changed_rows = []
    applied_decisions = []
    for original_row in case_table.rows:
        row = original_row
        if undone_decision := project.get_undone_decision(row.decision_id):
            row = _revert_decision(undone_decision, row, project, dataset)
        row_decision = decisions_by_id.get(row.decision_id)
        if row_decision and _uses_decision_label(row_decision, row, project):
            label_path = str(project.get_label_path(row_decision))  # differs if the workspace was moved
            if row.label_path != label_path:
                row = replace(row, label_path=label_path)
        decision = decisions_by_scan_hash.get(scan_hash_by_row_key.get(row.key, ""))
        if decision and decision.decision_id != row.decision_id and row.role is Role.UNLABELED:
            row = _apply_decision(decision, row, project, dataset)
            applied_decisions.append(decision)
        if row is not original_row:
            changed_rows.append(row)
    if changed_rows:
        # The `missing_structures` choice does not apply to a class that none of the earlier labels had.
        class_names = {normalize_name(label_class.display_name) for label_class in dataset.checker.check_result.classes}
        has_new_class = any(
            normalize_name(name) not in class_names for decision in applied_decisions for name in decision.segment_names
        )
        table_options = replace(case_table.table_options, missing_structures=None) if has_new_class else None
        case_table.save(changed_rows, table_options=table_options)
        dataset.checker.schedule_check()
    return applied_decisions


def save_accepted_label_edits(project: Project, dataset: DatasetManager) -> None:
    """Record a new decision in `project` for each accepted label in `dataset` that was edited and has been checked."""
    case_table = dataset.case_table
    accepted_decisions = {
        decision.decision_id: decision for decision in project.read_decisions() if decision.status == "accepted"
    }
    if not dataset.checker.is_current:
        return
    for row in case_table.rows:
        previous = accepted_decisions.get(row.decision_id)
        scan_hash = dataset.checker.check_result.scan_hash_by_row_key.get(row.key)
        if not (previous and scan_hash):
            continue
        label = case_table.get_label_node(row)
        scan = case_table.get_scan_node(row)
        if not (label and scan and _uses_decision_label(previous, row, project)):
            continue
        if case_table.is_unmodified(label, scan):
            continue
        segment_names = tuple(segment.GetName() for segment in nodes.list_segments(label))
        decision = ReviewDecision(
            "accepted", scan_hash, previous.case_name, previous.queue_id, segment_names, previous.accepted_slices
        )
        label_path = project.get_label_path(decision)
        with write_atomically(label_path) as temporary_path:
            node_writer.write_label(label, scan, temporary_path, is_pinned=True)
        copy_file_atomically(label_path, project.get_label_path(decision, as_edited=True))
        project.record_decision(decision)
        case_table.mark_unmodified(label, scan)
        case_table.save([replace(row, label_path=str(label_path), decision_id=decision.decision_id)])


def sync_review_decisions(project: Project, dataset: DatasetManager) -> TaskGenerator[None]:
    """Synchronize `dataset` with `project` after waiting for the check, which computes the hashes of new scans."""
    if project.read_decisions():
        yield from dataset.checker.wait_for_check()
        save_accepted_label_edits(project, dataset)
        apply_review_decisions(project, dataset, dataset.checker.check_result.scan_hash_by_row_key)


def _uses_decision_label(decision: ReviewDecision, row: CaseRow, project: Project) -> bool:
    """Compare paths relative to the project, which may have moved since the row was saved."""
    relative_path = project.get_label_path(decision).relative_to(project.path).as_posix()
    return PureWindowsPath(row.label_path or "").as_posix().endswith(relative_path)


def _undo_overridden_decisions(project: Project, rows: list[CaseRow]) -> None:
    """Undo each decision whose row has since been assigned another label or role."""
    decisions_by_id = {decision.decision_id: decision for decision in project.read_decisions()}
    for row in rows:
        if decision := decisions_by_id.get(row.decision_id):
            is_accepted = decision.status == "accepted"
            is_in_effect = _uses_decision_label(decision, row, project) if is_accepted else row.role is Role.IGNORED
            if not is_in_effect:
                project.undo_decision(decisions_by_id.pop(row.decision_id))


def _apply_decision(decision: ReviewDecision, row: CaseRow, project: Project, dataset: DatasetManager) -> CaseRow:
    if decision.status == "excluded":
        return replace(row, role=Role.IGNORED, decision_id=decision.decision_id)
    labeled_row = replace(
        row,
        role=Role.LABELED,
        label_path=str(project.get_label_path(decision)),
        label_options=row.label_options.keep_scan_options(),
        decision_id=decision.decision_id,
    )
    return _detach_label_node(labeled_row, dataset)


def _revert_decision(decision: ReviewDecision, row: CaseRow, project: Project, dataset: DatasetManager) -> CaseRow:
    if _uses_decision_label(decision, row, project):
        return _detach_label_node(replace(row, role=Role.UNLABELED, label_path=None, decision_id=""), dataset)
    is_excluded = decision.status == "excluded" and row.role is Role.IGNORED
    return replace(row, role=Role.UNLABELED if is_excluded else row.role, decision_id="")


def _detach_label_node(row: CaseRow, dataset: DatasetManager) -> CaseRow:
    dataset.viewer.unload_label(row)
    return dataset.case_table.set_node_references(row, dataset.case_table.get_scan_node(row), None)
