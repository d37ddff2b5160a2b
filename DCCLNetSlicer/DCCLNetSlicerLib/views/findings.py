"""The result of the dataset check: the class legend, the findings, and the controls that resolve them."""

import html
from functools import partial

import qt

from dcclnet_core.schemas.label_classes import LabelClass, get_class_colors
from DCCLNetSlicerLib.app.messages import get_choice_title
from DCCLNetSlicerLib.presenters.base import StatusMessage
from DCCLNetSlicerLib.presenters.data import MAX_DISPLAYED_FINDINGS, DataPresenter
from DCCLNetSlicerLib.views.segment_merge import SegmentMergeView
from DCCLNetSlicerLib.views.widgets import (
    LineEdit,
    MessageWidget,
    Panel,
    create_hbox,
    create_label,
    create_vbox,
    set_text_or_hide,
)

_MAX_CHOICES_PER_FINDING = 2
_MAX_LEGEND_CLASSES = 12
_CLASS_NAME_EDITS_PER_ROW = 3


class FindingsView:
    """Shows the dataset check's findings below the case table, each with a button per choice.

    Args:
        panel: The panel that contains this view and reports the errors of its actions.
        presenter: The source of the findings.
    """

    def __init__(self, panel: Panel, presenter: DataPresenter) -> None:
        self._panel = panel
        self._presenter = presenter
        self._displayed_choices: list[list[str]] = []
        self.legend_label = create_label()
        self.legend_label.setTextFormat(qt.Qt.RichText)
        self.error_widget = MessageWidget()
        self.finding_widgets = [MessageWidget() for _ in range(MAX_DISPLAYED_FINDINGS)]
        self.choice_buttons = [
            [
                panel.create_button("", partial(self._apply_choice, finding_index, choice_index))
                for choice_index in range(_MAX_CHOICES_PER_FINDING)
            ]
            for finding_index in range(MAX_DISPLAYED_FINDINGS)
        ]
        self._choice_rows = [create_hbox(*buttons) for buttons in self.choice_buttons]
        self.options_label = create_label()
        self.reset_options_button = panel.create_button("Ask again", presenter.reset_options)
        self._options_row = create_hbox(
            self.options_label, self.reset_options_button, stretch_widget=self.options_label
        )
        self.class_name_edits: dict[int, LineEdit] = {}
        self._class_name_cells: list[qt.QWidget] = []
        self._class_names_widget = qt.QWidget()
        self._class_names_layout = qt.QGridLayout(self._class_names_widget)
        self._class_names_layout.setContentsMargins(0, 0, 0, 0)
        self.segment_merge_view = SegmentMergeView(panel, presenter)
        finding_rows = []
        for finding_widget, choice_row in zip(self.finding_widgets, self._choice_rows, strict=True):
            finding_rows += [finding_widget.widget, choice_row]
        self.widget = create_vbox(
            self.legend_label,
            self.error_widget.widget,
            *finding_rows,
            self._class_names_widget,
            self._options_row,
            self.segment_merge_view.widget,
        )

    def render(self) -> None:
        """Update the widgets from the presenter's state."""
        set_text_or_hide(self.legend_label, self._format_legend())
        error = self._presenter.checker.error
        self.error_widget.set_message(StatusMessage.from_exception(error) if error else None)
        self._render_findings()
        self.options_label.setText(self._presenter.options_summary)
        self._options_row.setVisible(bool(self._presenter.options_summary))
        self._render_class_names()
        self.segment_merge_view.render()

    def _format_legend(self) -> str:
        """Return rich text with each class's color and name, or an empty string if there are no classes."""
        classes = self._presenter.checker.check_result.classes
        if not classes:
            return ""
        parts = ["Segments:"]
        for label_class, color in zip(classes[:_MAX_LEGEND_CLASSES], get_class_colors(classes), strict=False):
            swatch = f'<span style="color: {qt.QColor.fromRgbF(*color[:3]).name()}">&#9632;</span>'
            parts.append(f"{swatch}&nbsp;{html.escape(label_class.display_name)}")
        if len(classes) > _MAX_LEGEND_CLASSES:
            parts.append(f"and {len(classes) - _MAX_LEGEND_CLASSES} more")
        return "&nbsp; ".join(parts)

    def _render_findings(self) -> None:
        findings = self._presenter.findings
        self._displayed_choices = [list(finding.choices) for finding in findings]
        for finding_index, finding_widget in enumerate(self.finding_widgets):
            finding = findings[finding_index] if finding_index < len(findings) else None
            finding_widget.set_message(StatusMessage(finding.message, finding.severity) if finding else None)
            titles = [get_choice_title(choice, finding.code) for choice in finding.choices] if finding else []
            self._choice_rows[finding_index].setVisible(bool(titles))
            for choice_index, button in enumerate(self.choice_buttons[finding_index]):
                set_text_or_hide(button, titles[choice_index] if choice_index < len(titles) else "")

    def _render_class_names(self) -> None:
        """Show a name field for each label value that the label files do not name."""
        values = self._presenter.checker.check_result.unnamed_values
        self._class_names_widget.setVisible(bool(values))
        if values != tuple(self.class_name_edits):
            self._rebuild_class_name_edits(values)
        classes = self._presenter.case_table.table_options.classes
        name_by_value = {label_class.value: label_class.display_name for label_class in classes}
        for value, line_edit in self.class_name_edits.items():
            line_edit.set_text(name_by_value.get(value, ""))

    def _rebuild_class_name_edits(self, values: tuple[int, ...]) -> None:
        for cell in self._class_name_cells:
            cell.hide()
            cell.deleteLater()
        self.class_name_edits = {}
        self._class_name_cells = []
        for index, value in enumerate(values):
            line_edit = LineEdit(self._panel.create_slot(partial(self._presenter.set_class_name, value)), "name")
            line_edit.widget.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
            value_label = create_label(LabelClass(value).display_name, word_wrap=False)
            cell = create_hbox(value_label, line_edit.widget, stretch_widget=line_edit.widget)
            row, column = divmod(index, _CLASS_NAME_EDITS_PER_ROW)
            self._class_names_layout.addWidget(cell, row, column)
            self.class_name_edits[value] = line_edit
            self._class_name_cells.append(cell)

    def _apply_choice(self, finding_index: int, choice_index: int) -> None:
        self._presenter.apply_choice(self._displayed_choices[finding_index][choice_index])
