"""The presenter of the Scans panel: the case table, its selection and its findings."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import FourthAxis
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Finding
from dcclnet_core.utils.formatting import format_count, format_truncated_list
from DCCLNetSlicerLib.app.messages import ERROR_HINT_TEXTS, get_finding_title
from DCCLNetSlicerLib.app.task_runner import TaskGenerator, TaskRunner
from DCCLNetSlicerLib.logic.dataset import case_import, channel_merge, dataset_options, dicom_import
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.base import MessageLevel, Presenter, StatusMessage
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.scene.case_table_model import CaseRow
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.pairing import list_label_candidates

MAX_DISPLAYED_FINDINGS = 3


class DisplayRow(NamedTuple):
    """A row of the case table, formatted for display."""

    key: str
    cells: tuple[str, ...]
    level: MessageLevel
    tooltip: str


class ReimportRequest(NamedTuple):
    """The arguments that add the last directory again with the other interpretation of its 4D files."""

    scans_directory: Path
    labels_directory: Path | None
    fourth_axis: FourthAxis


class DataPresenter(Presenter):
    """Presents the case table.

    Attributes:
        summary_text: The number of rows with each role.
        options_summary: The user's choices for ambiguous findings, as a sentence.
        unlabeled_directory: The directory that was just added, if it contained no label.
        reimport_request: Set if the directory that was just added contained 4D files.
        viewer_task_runner: Loads cases for display, concurrently with the panel's main task.
    """

    def __init__(self, session: ModuleSession, setup_presenter: SetupPresenter) -> None:
        super().__init__()
        self.case_table = session.dataset.case_table
        self.checker = session.dataset.checker
        self.display_rows: list[DisplayRow] = []
        self.summary_text = ""
        self.options_summary = ""
        self.unlabeled_directory: Path | None = None
        self.reimport_request: ReimportRequest | None = None
        self.viewer_task_runner = TaskRunner(self.report_error)
        self._session = session
        self._dataset = session.dataset
        self._setup_presenter = setup_presenter
        self._selected_keys: list[str] = []
        self._change_token: Hashable = None

    @property
    def is_busy(self) -> bool:
        """Whether cases are being added, loaded or checked."""
        return self.task_runner.is_busy or self.viewer_task_runner.is_busy or self.checker.is_pending

    @property
    def selected_rows(self) -> list[CaseRow]:
        """The selected rows that are still in the table."""
        return self.case_table.get_rows(self._selected_keys)

    @property
    def findings(self) -> list[Finding]:
        """The findings to display: one per code, starting with those of the selected row."""
        if not self.checker.is_current:
            return []
        check_result = self.checker.check_result
        row_findings = []
        if len(self._selected_keys) == 1:
            row_findings = check_result.findings_by_row_key.get(self._selected_keys[0], [])
        findings_by_code: dict[str, Finding] = {}
        for finding in (*row_findings, *check_result.findings):
            findings_by_code.setdefault(finding.code, finding)
        return list(findings_by_code.values())[:MAX_DISPLAYED_FINDINGS]

    def update(self) -> None:
        """Advance the viewer and the checker, and format the rows again if the table or its findings changed."""
        checker = self.checker
        self.viewer_task_runner.advance_task()
        checker.process_tick(can_run=self._setup_presenter.is_ready)
        table_token = self.case_table.compute_change_token()
        change_token = (table_token, id(checker.check_result), checker.is_current, checker.is_pending)
        if change_token == self._change_token:
            return
        rows = self.case_table.rows
        self.display_rows = [self._create_display_row(row) for row in rows]
        self._change_token = change_token
        self.options_summary = dataset_options.format_options_summary(self.case_table, checker.check_result)
        role_counts = Counter(row.role for row in rows)
        self.summary_text = ", ".join(f"{role_counts[role]} {role}" for role in Role if role_counts[role]) + "."
        if any(row.is_sample for row in rows):
            self.summary_text += " These scans are made up, and one minute of training is enough for them."

    def close(self) -> None:
        """Cancel the panel's tasks."""
        super().close()
        self.viewer_task_runner.cancel()

    def add_from_scene(self) -> None:
        """Add the scene's scans, and report the nodes that were not paired."""
        self._clear_directory_actions()
        has_changes, unpaired = case_import.add_rows_from_nodes(self.case_table)
        notes = [] if has_changes else ["The scene has nothing new to add."]
        self._show_notes([*notes, *_describe_unpaired_nodes(unpaired)])

    def add_directory(
        self, scans_directory: Path, labels_directory: Path | None = None, fourth_axis: FourthAxis | None = None
    ) -> None:
        """Start adding `scans_directory`, with an optional `labels_directory` and `fourth_axis` interpretation."""
        task = self._import_directory(scans_directory, labels_directory, fourth_axis)
        self._start_engine_task(task, f"Looking through {scans_directory.name}.")

    def reimport_directory(self) -> None:
        """Start `reimport_request`, if there is one."""
        if self.reimport_request:
            self.add_directory(*self.reimport_request)

    def add_from_dicom(self) -> None:
        """Start adding one series from each new study in the DICOM database."""
        self._start_engine_task(self._import_dicom_studies(), "Looking through the DICOM database.")

    def load_samples(self) -> None:
        """Start replacing the table's rows by synthetic cases."""
        self._start_engine_task(self._load_samples(), "Making sample scans.")

    def export_dataset(self, parent_directory: Path) -> None:
        """Start exporting the table to a new directory in `parent_directory`."""
        self._start_engine_task(self._export_dataset(parent_directory), "Exporting.")

    def select_rows(self, keys: list[str]) -> None:
        """Select the rows that have `keys`."""
        self._selected_keys = keys

    def show_selected_case(self) -> None:
        """Display the selected case, if exactly one is selected."""
        if len(self._selected_keys) == 1:
            self.show_case(self._selected_keys[0])

    def show_case(self, key: str) -> None:
        """Display the row that has `key`. If it is already loaded, this takes effect immediately."""
        self.viewer_task_runner.start(self._dataset.viewer.show_case(key), "Loading the scan.")
        self.viewer_task_runner.advance_task()

    def remove_selected_rows(self) -> None:
        """Remove the selected rows from the table, keeping their files and the user's nodes."""
        self._dataset.remove_rows(self.selected_rows)
        self.message = None
        self._clear_directory_actions()

    def merge_selected_rows(self) -> None:
        """Merge the selected rows into one multi-channel case."""
        self._dataset.viewer.unload_cases(self.selected_rows)
        names = ", ".join(channel_merge.merge_rows_as_modalities(self.case_table, self.selected_rows))
        self.message = StatusMessage(
            f"Joined in the order of their names: {names}. Every case needs its sequences in the same order."
        )

    def set_role(self, role: Role) -> None:
        """Assign `role` to the selected rows."""
        self._dataset.update_rows(self.selected_rows, role=role)

    def set_patient(self, patient: str) -> None:
        """Assign `patient` to the selected rows, unless it is blank."""
        self._dataset.update_rows(self.selected_rows, patient=patient)

    def set_label(self, label: Node | Path | None) -> None:
        """Assign `label` to the one selected row, and display that row."""
        (row,) = self.selected_rows
        self._dataset.assign_label(row, label)
        self.show_case(row.key)

    def get_label_source(self, row: CaseRow) -> Node | Path | None:
        """Return the node or file that provides the label of `row`, if it has one."""
        return self.case_table.get_sources(row).label

    def list_label_choices(self, row: CaseRow) -> list[Node]:
        """Return the other nodes that could label `row`, starting with those whose reference volume is its scan."""
        scan = self.case_table.get_scan_node(row)
        current_label = self.case_table.get_label_node(row)
        choices = [node for node in list_label_candidates() if node is not current_label and node is not scan]
        return sorted(choices, key=lambda node: scan is None or nodes.get_reference_volume(node) is not scan)

    def set_class_name(self, value: int, name: str) -> None:
        """Give the label map value `value` the class name `name`."""
        dataset_options.set_class_name(self.case_table, value, name)

    def apply_choice(self, choice: str) -> None:
        """Resolve a finding with one of its choices, given as `key=value` in `choice`."""
        self._reload_if_selected(self._dataset.apply_choice(choice, self.selected_rows))

    def merge_segments(self, source_name: str, target_name: str) -> None:
        """Train on the class `source_name` as `target_name`, which may be `IGNORED_SEGMENT`."""
        dataset_options.merge_segments(self.case_table, self.checker.check_result, source_name, target_name)

    def reset_options(self) -> None:
        """Clear all of the user's choices."""
        self._reload_if_selected(self._dataset.reset_options())

    def _create_display_row(self, row: CaseRow) -> DisplayRow:
        checker = self.checker
        findings = checker.check_result.findings_by_row_key.get(row.key, []) if checker.is_current else []
        level: MessageLevel = "note"
        if row.role is Role.IGNORED:
            status = "Not used"
        elif not checker.is_current:
            status = "Checking" if checker.is_pending else "Not checked"
        elif findings:
            status = get_finding_title(findings[0])
            level = findings[0].severity
        else:
            status = "OK"
            level = "good"
        label = self.get_label_source(row)
        label_name = nodes.get_display_name(label) if label else ""
        if checker.is_current and row.key in checker.check_result.draft_row_keys:
            label_name = f"Unedited draft: {label_name}"
        cells = (self.case_table.get_case_name(row), label_name, row.patient, row.role.capitalize(), status)
        return DisplayRow(row.key, cells, level, "\n\n".join(finding.message for finding in findings))

    def _reload_if_selected(self, rows: list[CaseRow]) -> None:
        for row in rows:
            if self._selected_keys == [row.key]:
                self.show_case(row.key)

    def _clear_directory_actions(self) -> None:
        self.unlabeled_directory = None
        self.reimport_request = None

    def _start_engine_task(self, task: TaskGenerator[None], status_text: str) -> None:
        self._setup_presenter.require_ready()
        self._clear_directory_actions()
        self.start_task(task, status_text)

    def _show_notes(self, notes: list[str]) -> None:
        self.message = StatusMessage("\n".join(notes)) if notes else None

    def _import_directory(
        self, scans_directory: Path, labels_directory: Path | None, fourth_axis: FourthAxis | None
    ) -> TaskGenerator[None]:
        result = yield from self._dataset.add_directory(
            scans_directory, labels_directory, fourth_axis, self.task_runner
        )
        notes = [] if result.has_changes else ["This folder has nothing new to add."]
        self._show_notes([*notes, *case_import.summarize_findings(result.findings, scans_directory)])
        self.unlabeled_directory = scans_directory if result.lacks_labels else None
        if result.fourth_axis:
            alternative: FourthAxis = "frames" if result.fourth_axis == "sequences" else "sequences"
            self.reimport_request = ReimportRequest(scans_directory, labels_directory, alternative)

    def _import_dicom_studies(self) -> TaskGenerator[None]:
        dataset = yield from dicom_import.add_dicom_studies(
            self.case_table, self._session.workspace, self._session.engine, self.task_runner
        )
        if dataset is None:
            note = "The DICOM database has no study that is not listed yet. Import some in the DICOM module."
            self._show_notes([note])
            return
        note = "No series was added."
        if series_names := [case.name for case in dataset.cases if case.frame_number in (None, 1)]:
            note = (
                "From each study, the series most like the labelled scans was added: "
                f"{format_truncated_list(series_names)}. Click a row to check it."
            )
        self._show_notes([note, *case_import.summarize_findings(dataset.findings)])

    def _load_samples(self) -> TaskGenerator[None]:
        yield from self._dataset.load_samples()
        self.show_case(next(row.key for row in self.case_table.rows if row.role is Role.UNLABELED))

    def _export_dataset(self, parent_directory: Path) -> TaskGenerator[None]:
        output_directory, scan_count = yield from self._dataset.export_dataset(
            parent_directory, self.task_runner, self.display_names
        )
        text = f"Exported {format_count(scan_count, 'scan')} to {output_directory}, numbered in this order."
        self.message = StatusMessage(text, "good")


def _describe_unpaired_nodes(unpaired: case_import.UnpairedNodes) -> list[str]:
    notes = []
    if names := unpaired.ambiguous_scan_names:
        notes.append(f"Several segmentations fit {format_truncated_list(names)}. Click the row, and choose one.")
    if names := unpaired.unused_label_names:
        notes.append(f"Not used: {format_truncated_list(names)}. To use one, click its scan's row and choose it.")
    if names := unpaired.duplicate_frame_names:
        notes.append(
            f"Left unlabelled, as another frame has the very same outline: {format_truncated_list(names)}. "
            "Slicer copies outlines into the frames that it shows. "
            "Click the row of each that you drew, and choose its segmentation."
        )
    if names := unpaired.draft_names:
        hint = ERROR_HINT_TEXTS[ErrorHint.ACCEPT_PREDICTIONS_AS_LABELS]
        notes.append(f"Not used, as a model drew them: {format_truncated_list(names)}. {hint}")
    return notes
