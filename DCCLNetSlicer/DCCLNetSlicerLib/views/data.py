"""The Scans panel, which imports cases and shows the case table with its findings."""

from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.case_table import CaseTableView
from DCCLNetSlicerLib.views.findings import FindingsView
from DCCLNetSlicerLib.views.row_editor import RowEditor
from DCCLNetSlicerLib.views.widgets import Panel, create_hbox, create_label, set_text_or_hide

_EMPTY_TABLE_TEXT = (
    "Load your scans, and outline a few in Segment Editor. "
    "With up to four labelled patients, the other scans are also used for training."
)
_REIMPORT_TEXT_BY_FOURTH_AXIS = {
    "sequences": "The frames are MR sequences",
    "frames": "The MR sequences are frames in time",
}


class DataView(Panel):
    """Shows the case table of a `DataPresenter`, with buttons to add, edit and export cases."""

    def __init__(self, presenter: DataPresenter) -> None:
        super().__init__("1. Scans", presenter)
        self._data_presenter = presenter
        self.add_scene_button = self.create_button(
            "Add from scene", presenter.add_from_scene, "List every loaded scan with its segmentation.", is_primary=True
        )
        self.add_directory_button = self.create_button(
            "Add folder...", self._add_directory, "List a folder's scans and saved scenes without loading them."
        )
        self.add_dicom_button = self.create_button(
            "Add from DICOM",
            presenter.add_from_dicom,
            "From each study in the DICOM database, list the series most like your labelled scans.",
        )
        self.reimport_button = self.create_button("", presenter.reimport_directory)
        self.samples_button = self.create_button(
            "Try it on sample data", presenter.load_samples, "Load twelve made-up scans."
        )
        self.export_button = self.create_button(
            "Export...",
            self._export_dataset,
            "Copy the listed scans and segmentations into one folder, with neutral names and no DICOM tags, "
            "to train on another computer.",
        )
        self.add_labels_button = self.create_button(
            "The segmentations are in another folder...", self._add_labels_directory
        )
        self.summary_label = create_label()
        self.table = CaseTableView(self._select_rows)
        self.table.widget.cellClicked.connect(lambda: self.create_slot(presenter.show_selected_case)())
        self.row_editor = RowEditor(self, presenter)
        self.findings_view = FindingsView(self, presenter)
        self._action_buttons = (
            self.add_scene_button,
            self.add_directory_button,
            self.add_dicom_button,
            self.samples_button,
            self.export_button,
        )
        self.add_widgets(
            create_hbox(*self._action_buttons),
            self.progress_widget.widget,
            self.message_widget.widget,
            self.add_labels_button,
            self.reimport_button,
            self.table.widget,
            self.row_editor.widget,
            self.summary_label,
            self.findings_view.widget,
        )

    def render(self) -> None:
        """Update the widgets from the presenter's state."""
        presenter = self._data_presenter
        has_rows = bool(presenter.display_rows)
        self.table.set_rows(presenter.display_rows)
        for widget in (self.table.widget, self.add_dicom_button, self.export_button, self.findings_view.widget):
            widget.setVisible(has_rows)
        self.samples_button.setVisible(not has_rows)
        for button in self._action_buttons:
            button.setEnabled(not presenter.task_runner.is_busy)
        self.add_labels_button.setVisible(presenter.unlabeled_directory is not None)
        request = presenter.reimport_request
        set_text_or_hide(self.reimport_button, _REIMPORT_TEXT_BY_FOURTH_AXIS[request.fourth_axis] if request else "")
        self.summary_label.setText(self._format_summary() if has_rows else _EMPTY_TABLE_TEXT)
        self.row_editor.render()
        self.findings_view.render()

    def _format_summary(self) -> str:
        presenter = self._data_presenter
        if presenter.viewer_task_runner.is_busy:
            return f"{presenter.summary_text} Loading the scan."
        if not presenter.selected_rows:
            return f"{presenter.summary_text} Click a row to check or change it."
        return presenter.summary_text

    def _select_rows(self, keys: list[str]) -> None:
        self.row_editor.patient_edit.commit_text()  # Uncommitted text applies to the previous selection.
        self._data_presenter.select_rows(keys)

    def _add_directory(self) -> None:
        if directory := dialogs.select_directory(self.group_box, "Choose a folder of scans"):
            self._data_presenter.add_directory(directory)

    def _add_labels_directory(self) -> None:
        scans_directory = self._data_presenter.unlabeled_directory
        if not scans_directory:
            return
        if labels_directory := dialogs.select_directory(self.group_box, "Choose the folder of segmentations"):
            self._data_presenter.add_directory(scans_directory, labels_directory)

    def _export_dataset(self) -> None:
        if parent_directory := dialogs.select_directory(self.group_box, "Choose where to put the exported folder"):
            self._data_presenter.export_dataset(parent_directory)
