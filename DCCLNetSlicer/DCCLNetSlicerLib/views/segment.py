"""The Segment panel, which applies a model to scans and imports and exports models."""

from functools import partial
from typing import get_args

from dcclnet_core.schemas.dataset_options import ScanHeader
from DCCLNetSlicerLib.app.messages import get_choice_title
from DCCLNetSlicerLib.logic.model_store import MODEL_EXTENSION
from DCCLNetSlicerLib.presenters.base import StatusMessage
from DCCLNetSlicerLib.presenters.segment import SegmentPresenter
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.widgets import ComboBox, MessageWidget, Panel, create_form, create_hbox

_MODEL_NAME_FILTER = f"DCCLNet models (*{MODEL_EXTENSION})"


class SegmentView(Panel):
    """Shows the model and scan selection of a `SegmentPresenter`, and the actions on its result."""

    def __init__(self, presenter: SegmentPresenter) -> None:
        super().__init__("3. Segment", presenter)
        self._segment_presenter = presenter
        self.model_combo_box = ComboBox(self.create_slot(self._select_model))
        self.volume_combo_box = ComboBox(self.create_slot(lambda: presenter.select_volume(self.volume_combo_box.value)))
        self.import_model_button = self.create_button(
            "Import...", self._import_model, "Add a model from another computer."
        )
        self.export_model_button = self.create_button(
            "Export...", self._export_model, "Save this model as one file, to share it."
        )
        self.remove_model_button = self.create_button("Remove...", self._remove_model, "Remove this imported model.")
        self.segment_button = self.create_button(
            "Segment", presenter.segment_selected_volume, "Outline this scan in a new segmentation.", is_primary=True
        )
        self.segment_all_button = self.create_button(
            "Segment all", presenter.segment_unlabeled_scans, "Outline every unlabelled scan in the list."
        )
        self.show_3d_button = self.create_button("Show 3D", presenter.show_result_in_3d)
        self.edit_button = self.create_button("Edit", presenter.edit_result, "Correct the result in Segment Editor.")
        self.open_results_button = self.create_button("Open folder of results", self._open_results_directory)
        self.warning_widget = MessageWidget()
        self.scan_header_buttons = [
            self.create_button(
                get_choice_title(f"scan_header={scan_header}"), partial(presenter.confirm_scan_header, scan_header)
            )
            for scan_header in get_args(ScanHeader)
        ]
        self._scan_header_row = create_hbox(*self.scan_header_buttons)
        self._result_row = create_hbox(self.show_3d_button, self.edit_button, self.open_results_button)
        model_row = create_hbox(
            self.model_combo_box.widget,
            self.import_model_button,
            self.export_model_button,
            self.remove_model_button,
            stretch_widget=self.model_combo_box.widget,
        )
        self.add_widgets(
            create_form(("Model", model_row), ("Scan", self.volume_combo_box.widget)),
            create_hbox(self.segment_button, self.segment_all_button, stretch_widget=self.segment_button),
            self.progress_widget.widget,
            self.message_widget.widget,
            self._scan_header_row,
            self.warning_widget.widget,
            self._result_row,
        )

    def render(self) -> None:
        """Update the widgets from the presenter's state."""
        presenter = self._segment_presenter
        model = presenter.selected_model
        model_options = [(entry, entry.display_name) for entry in presenter.model_store.entries]
        self.model_combo_box.set_options(model_options or [(None, "None yet")], model)
        volume_options = [(volume, nodes.get_display_name(volume)) for volume in nodes.list_volumes()]
        self.volume_combo_box.set_options(volume_options or [(None, "None loaded")], presenter.selected_volume)
        self.export_model_button.setEnabled(model is not None)
        self.remove_model_button.setVisible(bool(model and model.is_imported))
        for button in (self.segment_button, self.segment_all_button):
            button.setEnabled(model is not None and not presenter.is_busy)
        self._scan_header_row.setVisible(bool(presenter.unconfirmed_targets))
        has_result_node = presenter.result_node is not None
        has_results_directory = presenter.results_directory is not None
        self._result_row.setVisible(has_result_node or has_results_directory)
        warning_text = presenter.result_warning
        self.warning_widget.set_message(StatusMessage(warning_text, "warning") if warning_text else None)
        self.show_3d_button.setEnabled(has_result_node)
        self.edit_button.setEnabled(has_result_node)
        self.open_results_button.setVisible(has_results_directory)

    def _select_model(self) -> None:
        self._segment_presenter.selected_model = self.model_combo_box.value

    def _import_model(self) -> None:
        if source_path := dialogs.select_open_path(self.group_box, "Import a model", _MODEL_NAME_FILTER):
            self._segment_presenter.import_model(source_path)

    def _export_model(self) -> None:
        default_name = f"dcclnet-model{MODEL_EXTENSION}"
        output_path = dialogs.select_save_path(self.group_box, "Export the model", _MODEL_NAME_FILTER, default_name)
        if output_path:
            self._segment_presenter.export_model(output_path)

    def _remove_model(self) -> None:
        model = self._segment_presenter.selected_model
        question = "Remove this model? The file that you imported stays."
        if model and dialogs.show_confirmation(self.group_box, question, "Remove"):
            self._segment_presenter.remove_imported_model(model)

    def _open_results_directory(self) -> None:
        if results_directory := self._segment_presenter.results_directory:
            dialogs.open_in_default_application(results_directory)
