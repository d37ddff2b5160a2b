"""The review's buttons and shortcuts. They are in a toolbar, because Segment Editor replaces the module's panel."""

from functools import partial

import qt

from dcclnet_core.utils.formatting import format_count
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.presenters.review import ReviewPresenter
from DCCLNetSlicerLib.scene.draft_session import DraftSession
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.widgets import Action, MessageWidget, Panel, Widget, create_hbox, create_label, create_vbox


class ReviewToolbar:
    """Adds a toolbar to the main window, which is visible while a draft is open.

    Args:
        panel: The panel that reports the errors of the toolbar's actions.
        presenter: The source of the open draft.
    """

    def __init__(self, panel: Panel, presenter: ReviewPresenter) -> None:
        self._panel = panel
        self._presenter = presenter
        self._shortcuts: list[Widget] = []
        self._toolbar: Widget | None = None
        self.status_label = create_label()
        self.message_widget = MessageWidget()
        # Segment Editor, its Draw effect and the slice views use none of these keys.
        self.check_slice_button = self._create_shortcut_button(
            "C", presenter.toggle_slice_checked, "Mark the red view's slice as right, to accept it alone."
        )
        self.accept_button = self._create_shortcut_button("K", self._accept_draft, "Save it as a label, and go on.")
        self.skip_button = self._create_shortcut_button(
            "L", partial(presenter.record_decision, "skipped"), "Leave it until the next round.", "Skip"
        )
        self.exclude_button = self._create_shortcut_button(
            "E", partial(presenter.record_decision, "excluded"), "Never use this scan.", "Exclude"
        )
        self.next_button = self._create_shortcut_button(
            "N", presenter.open_next_draft, "Go on, and come back to this one.", "Next"
        )
        self.uncertainty_button = self._create_shortcut_button(
            "U", presenter.toggle_uncertainty, "Magenta is where the model is unsure."
        )
        self.undo_button = panel.create_button(
            "Undo decision", presenter.undo_decision, "Take back the last Accept, Skip or Exclude."
        )
        self.show_button = panel.create_button(
            "Show", presenter.reopen_draft, "Return to this scan's least certain slice."
        )
        self.done_button = panel.create_button("Done", presenter.finish_review, "Return to DCCLNet.")
        self._button_row = create_hbox(
            self.check_slice_button,
            self.accept_button,
            self.skip_button,
            self.exclude_button,
            self.next_button,
            self.uncertainty_button,
            self.undo_button,
            self.show_button,
            self.done_button,
        )
        self.widget = create_vbox(self.status_label, self.message_widget.widget, self._button_row)
        self.widget.setSizePolicy(qt.QSizePolicy.Expanding, qt.QSizePolicy.Preferred)

    def refresh(self) -> None:
        """Update the widgets from the presenter's state. The toolbar is created when the first draft is opened."""
        presenter = self._presenter
        session = presenter.draft_session
        if session and not self._toolbar:
            self._add_to_main_window()
        if not self._toolbar:
            return
        # The toolbar stays visible while the next draft is loading.
        self._toolbar.setVisible(bool(session) or (presenter.is_busy and self._toolbar.visible))
        self._button_row.setEnabled(bool(session))
        for shortcut in self._shortcuts:  # In other modules, a letter key may be meant to search a list.
            shortcut.setEnabled(bool(session) and slicer_api.is_segment_editor_active())
        self.status_label.setText(_format_status(session) if session else presenter.task_runner.status_text)
        self.message_widget.set_message(presenter.message)
        if session:
            self._render_buttons(session)

    def close(self) -> None:
        """Remove the toolbar from the main window."""
        if self._toolbar:
            slicer_api.get_main_window().removeToolBar(self._toolbar)
            self._toolbar.deleteLater()
            self._toolbar = None

    def _add_to_main_window(self) -> None:
        if main_window := slicer_api.get_main_window():
            toolbar = qt.QToolBar("DCCLNet review")
            toolbar.setObjectName("DCCLNetReviewToolBar")
            toolbar.addWidget(self.widget)
            main_window.addToolBar(qt.Qt.BottomToolBarArea, toolbar)
            self._toolbar = toolbar

    def _render_buttons(self, session: DraftSession) -> None:
        checked_indices = session.checked_slice_indices
        is_slice_checked = session.displayed_slice_index in checked_indices
        self.check_slice_button.setText("Uncheck slice (C)" if is_slice_checked else "Check slice (C)")
        accepted_scope = format_count(len(checked_indices), "checked slice") if checked_indices else "whole scan"
        self.accept_button.setText(f"Accept {accepted_scope} (K)")
        is_uncertainty_visible = self._presenter.is_uncertainty_visible
        self.uncertainty_button.setText("Hide uncertainty (U)" if is_uncertainty_visible else "Show uncertainty (U)")
        self.uncertainty_button.setEnabled(session.uncertainty_path is not None)
        self.undo_button.setEnabled(self._presenter.queue_model.last_decision is not None)

    def _accept_draft(self) -> None:
        question = self._presenter.accept_confirmation_text
        if not question or dialogs.show_confirmation(self.widget, question, "Accept"):
            self._presenter.record_decision("accepted")

    def _create_shortcut_button(self, key: str, action: Action, tooltip: str, title: str = "") -> Widget:
        button = self._panel.create_button(f"{title} ({key})", action, tooltip)
        shortcut = qt.QShortcut(button)
        shortcut.setKey(qt.QKeySequence(key))
        shortcut.setAutoRepeat(False)  # Holding a key down must not accept several scans.
        shortcut.activated.connect(lambda: button.click())
        self._shortcuts.append(shortcut)
        return button


def _format_status(session: DraftSession) -> str:
    entry = session.entry
    slice_index = session.displayed_slice_index
    if slice_index is None:
        sentences = [f"{entry.name}."]
    else:
        sentences = [f"{entry.name}, slice {entry.get_slice_number(slice_index)} of {entry.slice_count}."]
    if entry.uncertain_slice_indices:
        sentences.append(f"Least certain slices: {entry.slice_numbers}.")
    if session.checked_slice_indices:
        slice_numbers = sorted(entry.get_slice_number(index) for index in session.checked_slice_indices)
        sentences.append(f"Checked: {', '.join(str(number) for number in slice_numbers)}.")
    if entry.note:
        sentences.append(entry.note)
    return " ".join(sentences)
