"""The Review panel, which lists the drafts that await correction."""

from dcclnet_core.utils.formatting import format_count
from DCCLNetSlicerLib.presenters.review import ReviewPresenter
from DCCLNetSlicerLib.views.review_toolbar import ReviewToolbar
from DCCLNetSlicerLib.views.tables import ReadOnlyTable
from DCCLNetSlicerLib.views.widgets import Panel, create_hbox, create_label

_WIDTH_FRACTION_BY_COLUMN = {"Scan": 0.33, "Expected error": 0.22, "Least certain": 0.2, "Note": 0.25}
_MAX_LISTED_ENTRIES = 100


class ReviewView(Panel):
    """Shows the review queue of a `ReviewPresenter`, and owns the review toolbar."""

    def __init__(self, presenter: ReviewPresenter) -> None:
        super().__init__("4. Review", presenter)
        self._review_presenter = presenter
        self.status_label = create_label()
        self.toolbar = ReviewToolbar(self, presenter)
        self.table = ReadOnlyTable(_WIDTH_FRACTION_BY_COLUMN, self.create_slot(self._open_draft))
        self.suggest_button = self.create_button(
            "Suggest scans to outline", presenter.suggest_scans, "Find the scans most like the others."
        )
        self.next_button = self.create_button(
            "Next", presenter.open_next_draft, "Correct the next scan in Segment Editor.", is_primary=True
        )
        self.undo_button = self.create_button("Undo", presenter.undo_decision)
        self.retrain_button = self.create_button(
            "Retrain", presenter.retrain_model, "Train on the list as it is now, from the last model."
        )
        self.add_widgets(
            self.status_label,
            self.table.widget,
            create_hbox(
                self.suggest_button,
                self.next_button,
                self.undo_button,
                self.retrain_button,
                stretch_widget=self.next_button,
            ),
            self.progress_widget.widget,
            self.message_widget.widget,
        )

    def render(self) -> None:
        """Update the widgets, including the toolbar, from the presenter's state."""
        presenter = self._review_presenter
        queue_model = presenter.queue_model
        is_idle = not presenter.is_busy
        entries = queue_model.pending_entries[:_MAX_LISTED_ENTRIES]
        self.status_label.setText(self._format_status())
        rows = [
            (
                entry.name,
                "" if entry.expected_error is None else f"{entry.expected_error:.2f}",
                entry.slice_numbers,
                entry.note,
            )
            for entry in entries
        ]
        session = presenter.draft_session
        selected_index = entries.index(session.entry) if session and session.entry in entries else None
        self.table.set_rows(rows, selected_index)
        self.table.widget.setEnabled(is_idle)
        self.suggest_button.setVisible(queue_model.run is None)
        self.suggest_button.setEnabled(is_idle)
        can_create_drafts = bool(queue_model.run and not queue_model.queue)
        self.next_button.setEnabled(is_idle and (bool(entries) or can_create_drafts))
        self.undo_button.setEnabled(is_idle and queue_model.last_decision is not None)
        self.retrain_button.setEnabled(presenter.can_retrain)
        minutes = presenter.retraining_minutes
        self.retrain_button.setText(f"Retrain ({minutes} min)" if minutes else "Retrain")
        self.toolbar.refresh()

    def _format_status(self) -> str:
        queue_model = self._review_presenter.queue_model
        if not queue_model.run:
            return "After training, each unlabelled scan gets a draft here, the least certain first."
        if not queue_model.queue:
            return f"The model of {queue_model.run.display_name} has no drafts yet."
        draft_count_text = format_count(len(queue_model.pending_entries), "draft")
        return f"{draft_count_text} to review, by the model of {queue_model.run.display_name}."

    def _open_draft(self, row_index: int) -> None:
        presenter = self._review_presenter
        presenter.open_draft(presenter.queue_model.pending_entries[row_index])
