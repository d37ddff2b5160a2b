"""The presenter of the Segment panel: the selected model and volume, and the outcome of segmentation."""

from dataclasses import replace
from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import ScanHeader
from dcclnet_core.utils.atomic_io import copy_file_atomically
from dcclnet_core.utils.formatting import format_count, format_truncated_list
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic.model_store import ModelEntry, require_model
from DCCLNetSlicerLib.logic.segmentation_task import (
    SegmentationTarget,
    SegmentationTask,
    create_row_target,
    create_volume_targets,
)
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.scene import display, node_reader, nodes
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.scene_scan import SceneScan

_MAX_DISPLAYED_WARNINGS = 5


class SegmentPresenter(Presenter):
    """Presents the models and the segmentation of scans.

    Attributes:
        results_directory: The last job's output directory for scans that are files, if it had any.
        unconfirmed_targets: The scans that the last job skipped because their geometry may be missing.
    """

    def __init__(self, session: ModuleSession, setup_presenter: SetupPresenter, data_presenter: DataPresenter) -> None:
        super().__init__()
        self.model_store = session.model_store
        self.selected_model: ModelEntry | None = None
        self.selected_volume: Node | None = None
        self.results_directory: Path | None = None
        self.unconfirmed_targets: list[SegmentationTarget] = []
        self._session = session
        self._case_table = session.dataset.case_table
        self._setup_presenter = setup_presenter
        self._data_presenter = data_presenter
        self._newest_model: ModelEntry | None = None
        self._displayed_volume: Node | None = None
        self._summary: StatusMessage | None = None
        self._summarized_warning_texts: set[str] = set()

    @property
    def result_node(self) -> Node | None:
        """The newest prediction for the selected volume."""
        return nodes.find_latest_draft(self.selected_volume) if self.selected_volume else None

    @property
    def result_warning(self) -> str:
        """The warnings stored with `result_node`, or an empty string if the panel's message already shows them."""
        result_node = self.result_node
        warning = node_reader.get_result_warning(result_node) if result_node else ""
        is_displayed = self.message is self._summary and warning in self._summarized_warning_texts
        return "" if is_displayed else warning

    def update(self) -> None:
        """Select a newly available model and a newly displayed volume, and replace any selection that was removed."""
        self.model_store.refresh()
        newest_model = next(iter(self.model_store.entries), None)
        if newest_model != self._newest_model or self.selected_model not in self.model_store.entries:
            self.selected_model = newest_model
            self._newest_model = newest_model

        volumes = nodes.list_volumes()
        displayed_volume = display.get_displayed_volume()
        is_selection_valid = self.selected_volume in volumes
        if displayed_volume in volumes and (displayed_volume is not self._displayed_volume or not is_selection_valid):
            self.selected_volume = displayed_volume
        elif not is_selection_valid:
            self.selected_volume = volumes[-1] if volumes else None
        self._displayed_volume = displayed_volume

    def select_volume(self, volume: Node) -> None:
        """Select `volume`, and display it with its newest prediction."""
        self.selected_volume = volume
        display.show_case(volume, self.result_node)

    def import_model(self, source_path: Path) -> None:
        """Copy the model at `source_path` into the workspace."""
        imported_path = self.model_store.import_model(source_path)
        self.message = StatusMessage(f"Imported {imported_path.stem}.", "good")

    def export_model(self, output_path: Path) -> None:
        """Copy the selected model to `output_path`."""
        copy_file_atomically(require_model(self.selected_model).path, output_path)
        self.message = StatusMessage(f"Exported to {output_path}. It holds no scans and no patient's name.", "good")

    def remove_imported_model(self, model: ModelEntry) -> None:
        """Delete the workspace's copy of `model`, if it was imported."""
        if model.is_imported:
            model.path.unlink()

    def segment_selected_volume(self) -> None:
        """Start segmenting the selected volume, or every frame of its sequence."""
        if not self.selected_volume:
            raise InputError("no-scans-loaded", "No scan is loaded. Load one with Add Data or DICOM.")
        self._start_segmentation(create_volume_targets(self._session.dataset, self.selected_volume))

    def segment_unlabeled_scans(self) -> None:
        """Start segmenting every unlabeled row of the case table."""
        rows = [row for row in self._case_table.rows if row.role is Role.UNLABELED]
        if not rows:
            raise InputError("no-unlabelled-scans", "The list has no unlabeled scans. Add some under Scans.")
        self._start_segmentation([create_row_target(self._case_table, row) for row in rows])

    def confirm_scan_header(self, scan_header: ScanHeader) -> None:
        """Segment `unconfirmed_targets` with the option `scan_header`, and store it in their rows for training."""
        targets = self.unconfirmed_targets
        rows = self._case_table.get_rows(target.row_key for target in targets)
        for volume in {target.scan.node for target in targets if isinstance(target.scan, SceneScan)}:
            rows += self._session.dataset.find_rows(volume)
        if rows:
            self._case_table.save(
                replace(row, label_options=replace(row.label_options, scan_header=scan_header)) for row in rows
            )
        self._start_segmentation(
            [replace(target, scan_header=scan_header, needs_header_confirmation=False) for target in targets]
        )

    def show_result_in_3d(self) -> None:
        """Display `result_node` in the 3D view."""
        if result_node := self.result_node:
            display.show_in_3d(result_node)

    def edit_result(self) -> None:
        """Open `result_node` in Segment Editor."""
        if result_node := self.result_node:
            result_node.SetDisplayVisibility(True)
            slicer_api.open_in_segment_editor(result_node, self.selected_volume)

    def _start_segmentation(self, targets: list[SegmentationTarget]) -> None:
        self._setup_presenter.require_ready()
        self.results_directory = None
        self.unconfirmed_targets = []
        task = SegmentationTask(self._session, targets)
        self.start_task(self._run_segmentation(task, require_model(self.selected_model)), "Segmenting.")
        self.display_names = task.display_names
        self.task_runner.advance_task()

    def _run_segmentation(self, task: SegmentationTask, model: ModelEntry) -> TaskGenerator[None]:
        initial_volume = display.get_displayed_volume()
        try:
            yield from task.run(model.path, self._setup_presenter.device, self.task_runner)
        finally:  # results from before a failure or cancellation are kept
            self._summary = _create_summary(task)
            self._summarized_warning_texts = _find_summarized_warning_texts(task)
            self.message = self._summary
            self.results_directory = task.results_directory
            self.unconfirmed_targets = [target for target in task.targets if target.needs_header_confirmation]
        # Leave the views unchanged if the user has switched to another module or volume in the meantime.
        if not self.is_module_active or display.get_displayed_volume() is not initial_volume:
            return
        first_target = next((target for target in task.targets if target.has_result), None)
        if first_target and first_target.row_key:
            self._data_presenter.show_case(first_target.row_key)
        elif first_target and isinstance(first_target.scan, SceneScan):
            self.select_volume(first_target.scan.node)


def _find_summarized_warning_texts(task: SegmentationTask) -> set[str]:
    """Return the `warning_text` of each target for which the summary omits nothing."""
    displayed_warnings = set(list(dict.fromkeys(task.warnings))[:_MAX_DISPLAYED_WARNINGS])
    return {
        target.warning_text
        for target in task.targets
        if displayed_warnings.issuperset(target.warnings) and not target.removal_note
    }


def _create_summary(task: SegmentationTask) -> StatusMessage:
    segmented_count = sum(target.has_result for target in task.targets)
    total_count = len(task.targets)
    if segmented_count == total_count == 1:
        headline = f"Segmented {task.targets[0].name}."
        advice = "Check the result before you rely on it."
    elif total_count > 1 and not task.targets[0].row_key:
        headline = f"Segmented {segmented_count} of {total_count} frames."
        advice = "Play the sequence to check them."
    else:
        headline = f"Segmented {segmented_count} of {format_count(total_count, 'scan')}."
        advice = "Click a row to see its result."
    if segmented_count:
        headline = f"{headline} {advice}"

    warnings = list(dict.fromkeys(task.warnings))
    omitted_count = len(warnings) - _MAX_DISPLAYED_WARNINGS
    if omitted_count > 0:
        warnings[_MAX_DISPLAYED_WARNINGS:] = [f"{format_count(omitted_count, 'more warning')} like these."]
    if names := task.empty_result_names:
        warnings.append(f"Nothing was found in {format_truncated_list(names)}.")
    if names := task.outdated_scan_names:
        warnings.append(f"Closed or changed meanwhile, so there is no result: {format_truncated_list(names)}.")
    if warnings:
        return StatusMessage("\n".join((headline, *warnings)), "warning")
    return StatusMessage(headline, "good" if segmented_count == total_count else "note")
