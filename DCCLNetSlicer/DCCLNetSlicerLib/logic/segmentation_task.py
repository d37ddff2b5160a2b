"""Segment scene nodes and scan files in one engine job, loading each result as soon as it is written."""

import shutil
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dcclnet_core.schemas.cases import ScanSource
from dcclnet_core.schemas.dataset_options import ScanHeader
from dcclnet_core.schemas.filenames import SEGMENTATION_EXTENSION
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import create_timestamped_directory
from DCCLNetSlicerLib.logic.dataset.dataset_manager import DatasetManager
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager, create_file_stem, get_source_display_names
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.scene import display, node_reader, nodes, sequences
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.scene_scan import SceneScan


@dataclass
class SegmentationTarget:
    """One scan or frame to segment, and its result."""

    name: str
    scan: SceneScan | ScanSource
    row_key: str = ""
    scan_header: ScanHeader | None = None
    change_token: Hashable = None
    """The change token of the scan's nodes when they were staged."""
    result_path: Path | None = None
    """The result file, if `scan` is a file."""
    result_node: Node | None = None
    """The result's node, if the scan is loaded in the scene."""
    warnings: list[str] = field(default_factory=list)
    removal_note: str = ""
    """What post-processing removed from the result."""
    needs_header_confirmation: bool = False
    """Whether the scan was skipped because its geometry may be missing."""

    @property
    def warning_text(self) -> str:
        """The text that is stored with the result: the warnings and the removal note."""
        return "\n".join(line for line in (*self.warnings, self.removal_note) if line)

    @property
    def has_result(self) -> bool:
        """Whether the scan was segmented."""
        return bool(self.result_path or self.result_node)


def create_row_target(case_table: CaseTableModel, row: CaseRow) -> SegmentationTarget:
    """Return the target for a `row` of `case_table`."""
    scan = case_table.get_sources(row).scan
    return SegmentationTarget(case_table.get_case_name(row), scan, row.key, row.label_options.scan_header)


def create_volume_targets(dataset: DatasetManager, volume_node: Node) -> list[SegmentationTarget]:
    """Return one target per frame of `volume_node`, with the modalities and options of its row in `dataset`, if any."""
    row = next(iter(dataset.find_rows(volume_node)), None)
    # A case from a directory is read from its file, because its node is unloaded when another row is displayed.
    if row and (row.scan_path or dataset.case_table.get_modality_nodes(row)):
        return [create_row_target(dataset.case_table, row)]
    names_by_index = sequences.get_frame_names(volume_node) or {None: nodes.get_display_name(volume_node)}
    scan_header = row.label_options.scan_header if row else None
    return [
        SegmentationTarget(name, SceneScan(volume_node, index), scan_header=scan_header)
        for index, name in names_by_index.items()
    ]


class SegmentationTask:
    """One segmentation job. Its attributes also describe partial results after a failure or cancellation.

    Attributes:
        display_names: The name to show in messages in place of each input path.
        results_directory: The output directory for scans that are files, or None if there is no such scan.
        warnings: The engine's warnings, formatted for Slicer.
        empty_result_names: The scans whose result has no foreground.
        outdated_scan_names: The scans whose result was discarded because their node was removed or modified.
    """

    def __init__(self, session: ModuleSession, targets: list[SegmentationTarget]) -> None:
        self.targets = targets
        self.display_names: dict[Path, str] = {}
        self.results_directory: Path | None = None
        self.warnings: list[str] = []
        self.empty_result_names: list[str] = []
        self.outdated_scan_names: list[str] = []
        self._session = session
        self._case_table = session.dataset.case_table
        self._targets_by_output_path: dict[Path, SegmentationTarget] = {}
        self._completed_count = 0
        self._pending_warnings_by_scan_path: dict[str, list[str]] = {}
        self._result_sequences_by_scan: dict[Node, Node] = {}

    def run(self, model_path: Path, device: str, task_runner: TaskRunner) -> TaskGenerator[None]:
        """Segment the targets. A scan that the model cannot process gets a warning and no result.

        Args:
            model_path: The model file.
            device: `auto`, or a torch device name.
            task_runner: Receives the progress.

        Raises:
            EngineError: A node could not be written, or the job failed.
        """
        workspace = self._session.workspace
        temporary_directory = workspace.create_temporary_directory()
        job_items = []
        try:
            for index, target in enumerate(self.targets):
                if isinstance(target.scan, ScanSource):
                    if self.results_directory is None:
                        self.results_directory = create_timestamped_directory(workspace.results_directory)
                    source = target.scan
                    stem = create_file_stem(target.name, target.row_key)
                    output_path = self.results_directory / f"{stem}{SEGMENTATION_EXTENSION}"
                elif target.scan.exists:
                    task_runner.set_progress(f"Copying {target.name}.", index / len(self.targets))
                    source = InputStager(temporary_directory, temporary_directory).copy_scan(target.scan, str(index))
                    output_path = temporary_directory / f"{index}{SEGMENTATION_EXTENSION}"
                    target.change_token = target.scan.compute_change_token()
                    yield TASK_READY
                else:
                    self.outdated_scan_names.append(target.name)
                    continue
                job_items.append((encode(replace(source, scan_header=target.scan_header)), output_path))
                self._targets_by_output_path[output_path] = target
                self.display_names.update(get_source_display_names(source, target.name))
            task_runner.set_progress("Segmenting.")
            arguments = {"model": model_path, "results": job_items, "device": device}
            yield from self._session.engine.run_job(
                "segment", arguments, lambda event: self._handle_event(event, task_runner)
            )
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            self._save_result_paths()

    def _handle_event(self, event: dict[str, Any], task_runner: TaskRunner) -> None:
        if event["kind"] == "warning":
            warning = format_engine_message(event["message"], self.display_names)
            self.warnings.append(warning)
            self._pending_warnings_by_scan_path.setdefault(event.get("scan", ""), []).append(warning)
        elif event["kind"] == "question":
            self._targets_by_output_path[Path(event["result"])].needs_header_confirmation = True
        elif event["kind"] == "segmented":
            output_path = Path(event["result"])
            target = self._targets_by_output_path[output_path]
            target.warnings = self._pending_warnings_by_scan_path.pop(event["scan"], [])
            target.removal_note = event["removal_note"]
            self._import_result(target, output_path)
            if event["empty"]:
                self.empty_result_names.append(target.name)
            self._completed_count += 1
            total_count = len(self.targets)
            task_runner.set_progress(
                f"Segmented {self._completed_count} of {total_count}.", self._completed_count / total_count
            )

    def _import_result(self, target: SegmentationTarget, output_path: Path) -> None:
        """Load a result as a new node, so that no existing segmentation is overwritten."""
        scan = target.scan
        if isinstance(scan, ScanSource):
            target.result_path = output_path
            row = self._case_table.get_row(target.row_key)
            scan_node = self._case_table.get_scan_node(row) if row else None
            if scan_node and node_reader.has_original_geometry(scan_node):
                target.result_node = _load_result_node(output_path, scan_node, target.warning_text)
                self._case_table.mark_unmodified(target.result_node, scan_node)
        elif scan.exists and scan.compute_change_token() == target.change_token:
            result_node = _load_result_node(output_path, scan.node, target.warning_text)
            if scan.sequence_index is not None:
                result_node = sequences.add_result_frame(
                    result_node, scan.node, scan.sequence_index, self._result_sequences_by_scan.get(scan.node)
                )
                self._result_sequences_by_scan[scan.node] = result_node
            target.result_node = result_node
        else:
            self.outdated_scan_names.append(target.name)

    def _save_result_paths(self) -> None:
        targets_by_row_key = {target.row_key: target for target in self.targets if target.result_path}
        rows = []
        for row in self._case_table.get_rows(targets_by_row_key):
            target = targets_by_row_key[row.key]
            rows.append(replace(row, result_path=str(target.result_path), result_warning=target.warning_text))
        if rows:
            self._case_table.save(rows)


def _load_result_node(result_path: Path, scan_node: Node, warning_text: str) -> Node:
    result_node = node_reader.load_result(result_path, scan_node, warning_text)
    result_node.SetDisplayVisibility(scan_node is display.get_displayed_volume())
    return result_node
