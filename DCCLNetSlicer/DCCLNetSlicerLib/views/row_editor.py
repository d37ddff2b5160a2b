"""The editor for the segmentation, patient and role of the case table's selected rows."""

from dcclnet_core.schemas.cases import Role
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.scene import nodes
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.widgets import ComboBox, LineEdit, Panel, create_form, create_hbox, create_label

_SELECT_FILE_OPTION = object()
_LABEL_NAME_FILTER = "Segmentations (*.nrrd *.nhdr *.nii *.nii.gz *.mha *.mhd *.h5 *.hdf5)"
_PATIENT_EDIT_WIDTH_CHARACTERS = 14
_TITLE_BY_ROLE = {
    Role.LABELED: "Labelled: learn outlines",
    Role.UNLABELED: "Unlabelled: no outlines",
    Role.VALIDATION: "Validation: pick the model",
    Role.TEST: "Test: measure accuracy",
    Role.IGNORED: "Ignored",
}


class RowEditor:
    """Edits the selected rows. It is hidden while no row is selected.

    Args:
        panel: The panel that contains this editor and reports the errors of its actions.
        presenter: The source of the selection.
    """

    def __init__(self, panel: Panel, presenter: DataPresenter) -> None:
        self._presenter = presenter
        self.segmentation_combo_box = ComboBox(panel.create_slot(self._set_label))
        self.patient_edit = LineEdit(panel.create_slot(presenter.set_patient), "Several")
        self.role_combo_box = ComboBox(panel.create_slot(lambda: presenter.set_role(self.role_combo_box.value)))
        self.remove_button = panel.create_button(
            "Remove", presenter.remove_selected_rows, "Take the rows off the list. Nothing is deleted."
        )
        self.join_button = panel.create_button(
            "Join", presenter.merge_selected_rows, "Make these scans the MR sequences of one case."
        )
        self.widget = create_form(
            (
                "Segmentation",
                create_hbox(
                    self.segmentation_combo_box.widget,
                    self.join_button,
                    self.remove_button,
                    stretch_widget=self.segmentation_combo_box.widget,
                ),
            ),
            (
                "Role",
                create_hbox(
                    self.role_combo_box.widget,
                    create_label("Patient", word_wrap=False),
                    self.patient_edit.widget,
                    stretch_widget=self.role_combo_box.widget,
                ),
            ),
        )
        self.patient_edit.widget.setMaximumWidth(
            _PATIENT_EDIT_WIDTH_CHARACTERS * self.widget.fontMetrics().averageCharWidth()
        )

    def render(self) -> None:
        """Update the widgets from the selected rows. A field is blank if the rows have different values."""
        rows = self._presenter.selected_rows
        self.widget.setVisible(bool(rows))
        if not rows:
            return
        roles = {row.role for row in rows}
        patients = {row.patient for row in rows}
        self.role_combo_box.set_options(list(_TITLE_BY_ROLE.items()), roles.pop() if len(roles) == 1 else None)
        self.patient_edit.set_text(patients.pop() if len(patients) == 1 else "")
        self.segmentation_combo_box.widget.setEnabled(len(rows) == 1)
        self.join_button.setVisible(len(rows) > 1)
        if len(rows) > 1:
            self.segmentation_combo_box.set_options([], None)
            return
        current_label = self._presenter.get_label_source(rows[0])
        labels = list(self._presenter.list_label_choices(rows[0]))
        if current_label:
            labels.insert(0, current_label)
        options = [
            (None, "None"),
            *((label, nodes.get_display_name(label)) for label in dict.fromkeys(labels)),
            (_SELECT_FILE_OPTION, "Choose a file..."),
        ]
        self.segmentation_combo_box.set_options(options, current_label)

    def _set_label(self) -> None:
        label = self.segmentation_combo_box.value
        if label is _SELECT_FILE_OPTION:
            label = dialogs.select_open_path(self.widget, "Choose a segmentation", _LABEL_NAME_FILTER)
            if not label:
                return
        self._presenter.set_label(label)
