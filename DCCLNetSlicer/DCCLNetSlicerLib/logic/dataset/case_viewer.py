"""Show a case in the slice views. A case stored in files is loaded on demand, and unloaded again if unmodified."""

import shutil
from pathlib import Path

from dcclnet_core.schemas.cases import Role
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager
from DCCLNetSlicerLib.scene import display, node_reader, nodes, sequences
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel
from DCCLNetSlicerLib.scene.scene_scan import SceneScan


class CaseViewer:
    """Loads, displays and unloads the nodes of the case table's rows."""

    def __init__(self, workspace: Workspace, engine: EngineClient, case_table: CaseTableModel) -> None:
        self._workspace = workspace
        self._engine = engine
        self._case_table = case_table

    def show_case(self, row_key: str) -> TaskGenerator[None]:
        """Display the row that has `row_key`, loading its files if necessary, and unload the other rows."""
        case_table = self._case_table
        row = case_table.get_row(row_key)
        if row and (row.scan_path or row.label_path):
            yield from self._load_case(row)
            row = case_table.get_row(row_key)
        scan = case_table.get_scan_node(row) if row else None
        if not (row and scan):
            return
        if row.sequence_index is not None:
            sequences.show_frame(scan, row.sequence_index)
        label = case_table.get_label_node(row)
        draft = nodes.find_latest_draft(scan)
        display.show_case(scan, (draft or label) if row.role is Role.UNLABELED else (label or draft))
        self.unload_cases([other_row for other_row in case_table.rows if other_row.key != row_key])

    def unload_cases(self, rows: list[CaseRow]) -> None:
        """Remove the nodes that were loaded to display `rows`, unless a scan or one of its labels was modified."""
        case_table = self._case_table
        unloaded_rows = []
        for row in rows:
            scan = case_table.get_scan_node(row)
            if not (scan and case_table.is_unmodified(scan)):
                continue
            labels = {*nodes.find_scan_segmentations(scan), case_table.get_label_node(row)} - {None}
            if all(case_table.is_unmodified(label, scan) for label in labels):
                unloaded_rows.append(case_table.set_node_references(row, None, None))
                for node in (*labels, scan):
                    node_reader.remove_node(node)
        if unloaded_rows:
            case_table.save(unloaded_rows)

    def unload_label(self, row: CaseRow) -> None:
        """Remove the label node of `row` if it is an unmodified copy of the row's label file."""
        label = self._case_table.get_label_node(row)
        if label and self._case_table.is_unmodified(label, self._case_table.get_scan_node(row)):
            node_reader.remove_node(label)

    def _load_case(self, row: CaseRow) -> TaskGenerator[None]:
        """Load files converted by the engine, so that the views show what it reads, in any format that it supports."""
        case_table = self._case_table
        scan = case_table.get_scan_node(row)
        scan_path = None if scan else row.scan_path
        label_path = None if case_table.get_label_node(row) else row.label_path
        temporary_directory = self._workspace.create_temporary_directory()
        try:
            converted_paths = {}
            if scan_path or label_path:
                arguments = {
                    "source": encode(row.scan_source) if row.scan_path else None,
                    "wants_scan": bool(scan_path),
                    "label": label_path,
                    "rules": encode(row.label_options),
                    "classes": [encode(label_class) for label_class in case_table.table_options.classes],
                    "out": temporary_directory,
                }
                if scan and not row.scan_path and row.label_options.label_header:
                    stager = InputStager(temporary_directory, temporary_directory)
                    arguments["source"] = encode(stager.copy_scan(SceneScan(scan, row.sequence_index), "header"))
                converted_paths = yield from self._engine.run_job("convert", arguments)
            # The row may have been changed or removed while the engine was running.
            if current_row := case_table.get_row(row.key):
                converted_label_path = converted_paths.get("label") if current_row.label_path == label_path else None
                self._load_nodes(current_row, converted_paths.get("image"), converted_label_path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def _load_nodes(self, row: CaseRow, scan_path: str | None, label_path: str | None) -> None:
        case_table = self._case_table
        scan = case_table.get_scan_node(row)
        label = case_table.get_label_node(row)
        if not scan and scan_path:
            scan = node_reader.load_scan(Path(scan_path), row.name)
            case_table.mark_unmodified(scan)
        if not scan:
            return
        if not label and label_path:
            name = f"{nodes.get_display_name(scan)} segmentation"
            label = node_reader.load_segmentation(Path(label_path), name, scan)
            case_table.mark_unmodified(label, scan)
        if row.result_path and Path(row.result_path).exists() and not nodes.find_latest_draft(scan):
            case_table.mark_unmodified(node_reader.load_result(Path(row.result_path), scan, row.result_warning), scan)
        case_table.save([case_table.set_node_references(row, scan, label)])
