"""The Scores panel: Dice per training round, cross-validation, the HTML report and volumetry."""

from pathlib import Path

import qt

from DCCLNetSlicerLib.presenters.scores import ScoresPresenter
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.tables import ReadOnlyTable
from DCCLNetSlicerLib.views.widgets import (
    MAX_TIME_BUDGET_MINUTES,
    MessageWidget,
    Panel,
    create_hbox,
    create_label,
    create_vbox,
)

_WIDTH_FRACTION_BY_COLUMN = {"Round": 0.28, "Labels": 0.11, "Dice": 0.4, "Change": 0.21}


class ScoresView(Panel):
    """Shows the scores of a `ScoresPresenter`, with buttons to evaluate a run and to measure volumes."""

    def __init__(self, presenter: ScoresPresenter) -> None:
        super().__init__("5. Scores", presenter)
        self._scores_presenter = presenter
        self.table = ReadOnlyTable(_WIDTH_FRACTION_BY_COLUMN, self.create_slot(self._select_run))
        self.summary_widget = MessageWidget()
        self.minutes_spin_box = qt.QSpinBox()
        self.minutes_spin_box.setRange(1, MAX_TIME_BUDGET_MINUTES)
        self.minutes_spin_box.setValue(round(presenter.cross_validation_minutes))
        self.include_names_check_box = qt.QCheckBox("with names")
        self.include_names_check_box.setToolTip("Without them, the report can be shared.")
        self.cross_validate_button = self.create_button(
            "Cross-validate",
            self._cross_validate,
            "Score each outlined patient with a model that never saw them, and find outlines that may be wrong.",
        )
        self.report_button = self.create_button(
            "Report", self._open_report, "Open this round's report in your browser."
        )
        self.volumes_button = self.create_button(
            "Volumes", self._measure_volumes, "Millilitres for each label, result and draft."
        )
        self.save_volumes_button = self.create_button("Save volumes...", self._save_volumes, "The same, as CSV.")
        self.confirm_headers_check_box = qt.QCheckBox("Headers are right as stated")
        self.confirm_headers_check_box.setToolTip(
            "Also measure scans whose header is the default: 1 mm voxels at the origin."
        )
        self._run_section = create_vbox(
            self.summary_widget.widget,
            create_hbox(
                create_label("Minutes", word_wrap=False),
                self.minutes_spin_box,
                self.cross_validate_button,
                self.report_button,
                self.include_names_check_box,
                stretch_widget=self.cross_validate_button,
            ),
        )
        self.add_widgets(
            self.table.widget,
            self._run_section,
            create_hbox(self.volumes_button, self.save_volumes_button),
            self.confirm_headers_check_box,
            self.progress_widget.widget,
            self.message_widget.widget,
        )

    def render(self) -> None:
        """Update the widgets from the presenter's state."""
        presenter = self._scores_presenter
        rows_by_run = presenter.table_rows_by_run
        selected_index = list(rows_by_run).index(presenter.selected_run) if presenter.selected_run else None
        self.table.set_rows(list(rows_by_run.values()), selected_index)
        self._run_section.setVisible(presenter.selected_run is not None)
        self.summary_widget.set_message(presenter.score_summary)
        self.confirm_headers_check_box.setVisible(
            presenter.has_unconfirmed_header or self.confirm_headers_check_box.checked
        )
        for button in (self.cross_validate_button, self.report_button, self.volumes_button, self.save_volumes_button):
            button.setEnabled(not presenter.is_busy)

    def _select_run(self, row_index: int) -> None:
        runs = list(self._scores_presenter.table_rows_by_run)
        self._scores_presenter.select_run(runs[row_index])

    def _cross_validate(self) -> None:
        self.minutes_spin_box.interpretText()
        self._scores_presenter.cross_validation_minutes = self.minutes_spin_box.value
        self._scores_presenter.cross_validate()

    def _open_report(self) -> None:
        self._scores_presenter.open_report(
            dialogs.open_in_default_application, include_names=self.include_names_check_box.checked
        )

    def _measure_volumes(self, csv_path: Path | None = None) -> None:
        self._scores_presenter.are_headers_confirmed = self.confirm_headers_check_box.checked
        self._scores_presenter.measure_volumes(csv_path)

    def _save_volumes(self) -> None:
        if csv_path := dialogs.select_save_path(self.group_box, "Save the volumes", "Tables (*.csv)", "volumes.csv"):
            self._measure_volumes(csv_path)
