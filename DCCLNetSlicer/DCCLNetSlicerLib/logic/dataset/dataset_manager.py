"""The case table with its checker and viewer, and the operations that add, edit and export cases."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.messages import join_messages
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.dataset_options import FourthAxis
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import SUPPORTED_SCANS_MESSAGE
from dcclnet_core.storage.external.dataset_json import find_dataset_json
from dcclnet_core.storage.external.monai_class_names import find_label_value_names
from dcclnet_core.storage.project import RELEASE_CHOICE_KEY
from DCCLNetSlicerLib.app.task_runner import TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace, create_timestamped_directory
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset import case_import, dataset_options, mrb_import
from DCCLNetSlicerLib.logic.dataset.case_viewer import CaseViewer
from DCCLNetSlicerLib.logic.dataset.dataset_checker import DatasetChecker
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager, StagedDataset
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel
from DCCLNetSlicerLib.scene.nodes import Node


@dataclass(frozen=True)
class DirectoryImport:
    """The result of adding a directory to the case table."""

    has_changes: bool
    findings: list[Finding]
    lacks_labels: bool
    """Whether the directory contains scans but no label."""
    fourth_axis: FourthAxis | None
    """How its 4D files are listed in the table, or None if it has no 4D file."""


class DatasetManager:
    """Owns the case table, its checker and its viewer, and implements the operations that involve several of them."""

    def __init__(self, workspace: Workspace, engine: EngineClient, case_table: CaseTableModel) -> None:
        self.case_table = case_table
        self.checker = DatasetChecker(workspace, engine, case_table)
        self.viewer = CaseViewer(workspace, engine, case_table)
        self._workspace = workspace
        self._engine = engine

    def find_rows(self, volume_node: Node) -> list[CaseRow]:
        """Return the rows that have `volume_node` as their scan or as one of their modalities."""
        case_table = self.case_table
        return [
            row
            for row in case_table.rows
            if volume_node in (case_table.get_scan_node(row), *case_table.get_modality_nodes(row))
        ]

    def add_directory(
        self,
        scans_directory: Path,
        labels_directory: Path | None,
        fourth_axis: FourthAxis | None,
        task_runner: TaskRunner,
    ) -> TaskGenerator[DirectoryImport]:
        """Add the scans and saved scenes in a directory, without loading them into the scene.

        Args:
            scans_directory: The directory to search.
            labels_directory: A separate directory of labels, or None.
            fourth_axis: How to interpret 4D files. Rows with the other interpretation are replaced. None keeps those
                rows and uses the engine's default for new files.
            task_runner: Receives the progress.

        Returns:
            What was added.

        Raises:
            InputError: The directory contains no scan, or its class names conflict with the table's.
            EngineError: The engine could not list the directory.
        """
        arguments = {"folder": scans_directory, "labels": labels_directory, "fourth_axis": fourth_axis}
        response = yield from self._engine.run_job("list_folder", arguments)
        case_table = self.case_table
        dataset = Dataset.from_json(response)
        bundle_paths = [Path(path) for path in response["scenes"]]
        if not (dataset.cases or bundle_paths):
            raise InputError(
                "no-scans-found",
                "{path} holds no scans or saved scenes. {details}",
                path=scans_directory,
                details=join_messages(
                    "\n", [SUPPORTED_SCANS_MESSAGE, *case_import.summarize_findings(dataset.findings, scans_directory)]
                ),
            )

        is_stacked_by_path: dict[str | None, bool] = {
            str(case.image_path): case.has_stacked_modalities
            for case in dataset.cases
            if case.frame_number or case.has_stacked_modalities
        }
        if fourth_axis:
            self.remove_rows(
                [
                    row
                    for row in case_table.rows
                    if is_stacked_by_path.get(row.scan_path, row.has_stacked_modalities) != row.has_stacked_modalities
                ]
            )
        previous_rows = case_table.rows
        case_import.add_rows_from_dataset(case_table, dataset)
        bundle_findings = yield from mrb_import.import_scene_bundles(
            case_table, bundle_paths, scans_directory, self._workspace, task_runner
        )

        listed_axis: FourthAxis | None = None
        if is_stacked_by_path:
            is_stacked = any(
                row.has_stacked_modalities for row in case_table.rows if row.scan_path in is_stacked_by_path
            )
            listed_axis = "sequences" if is_stacked else "frames"
        return DirectoryImport(
            has_changes=case_table.rows != previous_rows,
            findings=[*bundle_findings, *dataset.findings],
            lacks_labels=bool(dataset.cases) and not any(case.label_path for case in dataset.cases),
            fourth_axis=listed_axis,
        )

    def load_samples(self) -> TaskGenerator[None]:
        """Replace the table's rows by synthetic cases, which are loaded into the scene."""
        response = yield from self._engine.run_job(
            "make_samples", {"out": self._workspace.create_temporary_directory()}
        )
        self.viewer.unload_cases(self.case_table.rows)
        case_import.replace_rows_with_samples(self.case_table, Dataset.from_json(response))

    def remove_rows(self, rows: list[CaseRow]) -> None:
        """Remove `rows` from the table. Their files, and the nodes that the user loaded or edited, are kept."""
        self.viewer.unload_cases(rows)
        self.case_table.save(removed_rows=rows)

    def update_rows(self, rows: Sequence[CaseRow], *, role: Role | None = None, patient: str = "") -> None:
        """Set the `role` and the `patient` of `rows`. None and a blank name keep the present values."""
        self.case_table.save(
            replace(row, role=role or row.role, patient=patient.strip() or row.patient) for row in rows
        )

    def assign_label(self, row: CaseRow, label: Node | Path | None) -> None:
        """Set a row's label, and switch its role between labeled and unlabeled accordingly.

        Args:
            row: The row to change.
            label: A node, a file, or None to leave the row unpaired in later imports too. A node is removed from any
                other row, except from other frames of the same scan if the node is a segmentation sequence.
        """
        case_table = self.case_table
        scan_node = case_table.get_scan_node(row)
        label_node = None if isinstance(label, Path) else label
        is_label_per_frame = (
            row.sequence_index is not None
            and label_node is not None
            and nodes.find_sequence_node(label_node) is not None
        )
        changed_rows = []
        if label_node:
            case_table.mark_modified(label_node)
            for other_row in case_table.rows:
                if other_row.key == row.key or case_table.get_label_node(other_row) is not label_node:
                    continue
                other_scan = case_table.get_scan_node(other_row)
                if not (is_label_per_frame and other_scan is scan_node):
                    changed_rows.append(
                        case_table.set_node_references(replace(other_row, label_path=None), other_scan, None)
                    )

        role_changes = {Role.UNLABELED: Role.LABELED} if label else {Role.LABELED: Role.UNLABELED}
        value_names = _find_value_names(label) if isinstance(label, Path) else ()
        row = replace(
            row,
            role=role_changes.get(row.role, row.role),
            label_path=str(label) if isinstance(label, Path) else None,
            label_options=replace(row.label_options.keep_scan_options(), value_names=value_names),
            is_label_declined=label is None,
            is_label_pinned=bool(label) and row.sequence_index is not None and not is_label_per_frame,
        )
        table_options = case_table.table_options.reset_for_new_labels() if label else None
        self.viewer.unload_label(row)
        changed_rows.append(case_table.set_node_references(row, scan_node, label_node))
        case_table.save(changed_rows, table_options=table_options)

    def apply_choice(self, choice: str, selected_rows: Sequence[CaseRow] = ()) -> list[CaseRow]:
        """Resolve a finding of the last check with one of its choices.

        Args:
            choice: The choice, as `key=value`.
            selected_rows: Restricts a per-case choice, as in `dataset_options.apply_finding_choice`.

        Returns:
            The rows whose label geometry changed, and which must be loaded again for display.

        Raises:
            InputError: A per-case choice applies to no row.
        """
        key, _, value = choice.partition("=")
        if key == RELEASE_CHOICE_KEY:
            self._workspace.project.release_held_out_scans(value.split(","))
            self.checker.schedule_check()
            return []
        previous_rows = self.case_table.rows
        dataset_options.apply_finding_choice(self.case_table, self.checker.check_result, choice, selected_rows)
        return self._unload_outdated_labels(previous_rows)

    def reset_options(self) -> list[CaseRow]:
        """Clear all choices, and return the rows whose label geometry changed as a result."""
        previous_rows = self.case_table.rows
        dataset_options.reset_dataset_options(self.case_table)
        return self._unload_outdated_labels(previous_rows)

    def run_job(
        self, job_name: str, arguments: dict[str, Any], task_runner: TaskRunner, display_names: dict[Path, str]
    ) -> TaskGenerator[tuple[StagedDataset, Any]]:
        """Run an engine job on a temporary copy of the table's active rows.

        Args:
            job_name: A job that takes the arguments `dataset` and `project`.
            arguments: Its other arguments.
            task_runner: Receives the progress.
            display_names: Receives the names of the staged files, for formatting any error.

        Returns:
            The staged dataset, whose temporary files are deleted by then, and the job's result.

        Raises:
            InputError: A node could not be written.
            EngineError: The job failed.
        """
        temporary_directory = self._workspace.create_temporary_directory()
        try:
            stager = InputStager(temporary_directory / "scans", temporary_directory / "labels")
            staged = yield from stager.write_dataset(self.case_table, self.case_table.active_rows, task_runner)
            display_names.update(staged.display_names)
            staged.raise_if_incomplete()
            arguments = {"dataset": staged.to_json(), "project": self._workspace.project.path} | arguments
            result = yield from self._engine.run_job(job_name, arguments, task_runner.handle_event)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        return staged, result

    def export_dataset(
        self, parent_directory: Path, task_runner: TaskRunner, display_names: dict[Path, str]
    ) -> TaskGenerator[tuple[Path, int]]:
        """Export the active rows under neutral names. A failed or canceled export leaves no directory.

        Args:
            parent_directory: The directory in which to create the output directory.
            task_runner: Receives the progress.
            display_names: Receives the names of the staged files, for formatting any error.

        Returns:
            The output directory and the number of exported scans.

        Raises:
            EngineError: A case could not be exported.
        """
        output_directory = create_timestamped_directory(parent_directory, "DCCLNet-scans_")
        try:
            staged, _ = yield from self.run_job("export", {"out": output_directory}, task_runner, display_names)
        except BaseException:  # includes GeneratorExit, which signals cancellation
            shutil.rmtree(output_directory, ignore_errors=True)
            raise
        return output_directory, len(staged.rows_by_case_name)

    def _unload_outdated_labels(self, previous_rows: list[CaseRow]) -> list[CaseRow]:
        """Unload the labels whose `label_header` option changed, since that option changes their geometry."""
        previous_headers = {row.key: row.label_options.label_header for row in previous_rows}
        rows = [row for row in self.case_table.rows if row.label_options.label_header != previous_headers[row.key]]
        for row in rows:
            self.viewer.unload_label(row)
        return rows


def _find_value_names(label_path: Path) -> tuple[tuple[int, str], ...]:
    """Find the class names for a label file, whose dataset may number the classes differently from the table."""
    description = find_dataset_json(label_path.parent)
    return description.value_names if description else find_label_value_names(label_path)
