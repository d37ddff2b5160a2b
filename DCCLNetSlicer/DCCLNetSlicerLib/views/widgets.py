"""Shared widgets, layout helpers and the panel base class.

PythonQt exposes a Qt property as an attribute, so `widget.text` and `widget.visible` are read without parentheses.
"""

import html
from collections.abc import Callable, Sequence
from typing import Any

import qt

from DCCLNetSlicerLib.app.task_runner import TaskRunner
from DCCLNetSlicerLib.presenters.base import MessageLevel, Presenter, StatusMessage
from DCCLNetSlicerLib.views import dialogs

Widget = Any
Action = Callable[[], object]
# These colors are legible in both the light and the dark theme.
COLOR_BY_LEVEL: dict[MessageLevel, str] = {"good": "#2e8b46", "warning": "#bf6f00", "error": "#dc3c32"}
MAX_TIME_BUDGET_MINUTES = 100_000
_MIN_COMBO_BOX_CHARACTERS = 8


def create_label(text: str = "", *, word_wrap: bool = True) -> Widget:
    """Create a plain-text label, so that file and node names are never interpreted as markup.

    Args:
        text: The initial text.
        word_wrap: Whether the text wraps. Wrapped text is also selectable, and never widens Slicer's panel.

    Returns:
        The `QLabel`.
    """
    label = qt.QLabel(text)
    label.setTextFormat(qt.Qt.PlainText)
    label.setWordWrap(word_wrap)
    if word_wrap:
        size_policy = label.sizePolicy
        size_policy.setHorizontalPolicy(qt.QSizePolicy.Ignored)  # A long path cannot be wrapped.
        label.setSizePolicy(size_policy)
        label.setTextInteractionFlags(qt.Qt.TextSelectableByMouse)
    return label


def set_text_or_hide(widget: Widget, text: str) -> None:
    """Set the `text` of `widget`, and show the widget only if the text is not empty."""
    widget.setText(text)
    widget.setVisible(bool(text))


def format_tooltip(text: str) -> str:
    """Convert plain `text` to escaped HTML with one paragraph per line, which Qt wraps in a tooltip."""
    return "".join(f"<p>{html.escape(line)}</p>" for line in text.splitlines() if line)


def create_hbox(*widgets: Widget, stretch_widget: Widget | None = None) -> Widget:
    """Create a container with `widgets` in a row, in which `stretch_widget` receives the extra width."""
    container = qt.QWidget()
    layout = qt.QHBoxLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        stretch = 1 if widget is stretch_widget else 0
        layout.addWidget(widget, stretch)
    return container


def create_vbox(*widgets: Widget) -> Widget:
    """Create a container with `widgets` in a column."""
    container = qt.QWidget()
    layout = qt.QVBoxLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return container


def create_form(*fields: tuple[str, Widget]) -> Widget:
    """Create a container with a form row for each of `fields`, which are pairs of a label text and a widget."""
    container = qt.QWidget()
    layout = qt.QFormLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(qt.QFormLayout.AllNonFixedFieldsGrow)
    for label_text, widget in fields:
        layout.addRow(label_text, widget)
    return container


class ComboBox:
    """Wraps a `QComboBox` whose items stand for Python values.

    Args:
        on_change: Called when the user selects another item.
    """

    def __init__(self, on_change: Action) -> None:
        self.widget = qt.QComboBox()
        self.widget.setSizeAdjustPolicy(qt.QComboBox.AdjustToMinimumContentsLengthWithIcon)
        self.widget.setMinimumContentsLength(_MIN_COMBO_BOX_CHARACTERS)
        self.widget.currentIndexChanged.connect(lambda: on_change())
        self._options: list[tuple[Any, str]] = []

    @property
    def value(self) -> Any:
        """The value of the selected item."""
        value, _ = self._options[self.widget.currentIndex]
        return value

    def set_options(self, options: Sequence[tuple[Any, str]], selected_value: Any) -> None:
        """Set the items and the selection, without calling `on_change`.

        Args:
            options: The value and the text of each item.
            selected_value: The value to select. If no item has it, the selection is cleared.
        """
        self.widget.blockSignals(True)
        if list(options) != self._options:
            self._options = list(options)
            self.widget.clear()
            self.widget.addItems([text for _, text in options])
        selected_index = next((index for index, (value, _) in enumerate(options) if value == selected_value), -1)
        if selected_index != self.widget.currentIndex:
            self.widget.setCurrentIndex(selected_index)
        self.widget.blockSignals(False)


class LineEdit:
    """Wraps a `QLineEdit` whose text is committed when editing finishes.

    Args:
        on_edit: Called with the text when a changed text is committed.
        placeholder: The text that is shown while the field is empty.
    """

    def __init__(self, on_edit: Callable[[str], None], placeholder: str = "") -> None:
        self.widget = qt.QLineEdit()
        self.widget.setPlaceholderText(placeholder)
        self.widget.editingFinished.connect(self.commit_text)
        self._on_edit = on_edit
        self._committed_text = ""

    def commit_text(self) -> None:
        """Call `on_edit` if the user has changed the text."""
        text = self.widget.text
        if text != self._committed_text:
            self._committed_text = text
            self._on_edit(text)

    def set_text(self, text: str) -> None:
        """Show `text` unless it equals the committed text, so that a refresh does not overwrite an edit in progress."""
        if text != self._committed_text:
            self._committed_text = text
            self.widget.setText(text)


class CollapsibleSection:
    """Hides rarely used widgets behind a button. The caller adds `toggle_button` and `content_widget` to a layout.

    Args:
        *widgets: The content, which is initially collapsed.
        title: The text of the button.
    """

    def __init__(self, *widgets: Widget, title: str = "Advanced") -> None:
        self.toggle_button = qt.QToolButton()
        self.content_widget = create_vbox(*widgets)
        self.toggle_button.setText(title)
        self.toggle_button.setCheckable(True)
        self.toggle_button.setAutoRaise(True)
        self.toggle_button.setToolButtonStyle(qt.Qt.ToolButtonTextBesideIcon)
        self.toggle_button.toggled.connect(self._set_expanded)
        self._set_expanded(False)

    def _set_expanded(self, is_expanded: bool) -> None:
        self.toggle_button.setArrowType(qt.Qt.DownArrow if is_expanded else qt.Qt.RightArrow)
        self.content_widget.setVisible(is_expanded)


class MessageWidget:
    """Shows a `StatusMessage` in the color of its level, with a button that opens its log if it has one."""

    def __init__(self) -> None:
        self.text_label = create_label()
        self.log_button = qt.QPushButton("Show log")
        self.log_button.clicked.connect(lambda: self._show_log())
        self.widget = create_hbox(self.text_label, self.log_button, stretch_widget=self.text_label)
        self.widget.setVisible(False)
        self._message: StatusMessage | None = None

    def set_message(self, message: StatusMessage | None) -> None:
        """Show `message`, or hide the widget if it is None."""
        if message == self._message:
            return
        self._message = message
        self.widget.setVisible(message is not None)
        if message:
            color = COLOR_BY_LEVEL.get(message.level)
            self.text_label.setText(message.text)
            self.text_label.setToolTip(format_tooltip(message.text))
            self.text_label.setStyleSheet(f"color: {color}" if color else "")
            self.log_button.setVisible(message.log_path is not None)

    def _show_log(self) -> None:
        if self._message and self._message.log_path:
            dialogs.show_log(self.widget, self._message.log_path)


class ProgressWidget:
    """Shows a status text above a progress bar.

    Args:
        *buttons: The buttons to show next to the bar.
    """

    def __init__(self, *buttons: Widget) -> None:
        self.text_label = create_label()
        self.progress_bar = qt.QProgressBar()
        self.widget = create_vbox(
            self.text_label, create_hbox(self.progress_bar, *buttons, stretch_widget=self.progress_bar)
        )
        self.widget.setVisible(False)

    def set_progress(self, progress: tuple[str, float | None] | None) -> None:
        """Show the progress of a task.

        Args:
            progress: The status text and the fraction from 0 to 1, or None to hide the widget. A fraction of None
                shows a busy indicator.
        """
        self.widget.setVisible(progress is not None)
        if progress:
            status_text, fraction = progress
            self.text_label.setText(status_text)
            self.progress_bar.setRange(0, 0 if fraction is None else 100)
            self.progress_bar.setValue(round(100 * (fraction or 0)))


class Panel:
    """The base class of the module's panels: a group box with widgets for its presenter's progress and message.

    Args:
        title: The title of the group box.
        presenter: The presenter whose state the panel shows, and which reports the errors of its actions.
    """

    def __init__(self, title: str, presenter: Presenter) -> None:
        self.group_box = qt.QGroupBox(title)
        self.message_widget = MessageWidget()
        self.cancel_button = self.create_button("Cancel", presenter.task_runner.cancel)
        self.progress_widget = ProgressWidget(self.cancel_button)
        self._presenter = presenter

    def add_widgets(self, *widgets: Widget) -> None:
        """Create the layout of the group box, with `widgets` in a column. Call this once."""
        layout = qt.QVBoxLayout(self.group_box)
        for widget in widgets:
            layout.addWidget(widget)

    def create_slot(self, action: Callable[..., object]) -> Callable[..., None]:
        """Wrap `action` in a slot that reports its errors through the presenter and then refreshes the panel."""

        def run_action(*arguments: Any) -> None:
            with self._presenter.catch_errors():
                action(*arguments)
                self._presenter.update()
            self.refresh()

        return run_action

    def create_button(self, text: str, action: Action, tooltip: str = "", *, is_primary: bool = False) -> Widget:
        """Create a push button.

        Args:
            text: The button's text.
            action: Called on a click, without arguments, through `create_slot`.
            tooltip: The tooltip, as plain text.
            is_primary: Whether the text is bold, to mark the panel's main action.

        Returns:
            The `QPushButton`.
        """
        button = qt.QPushButton(text)
        button.setToolTip(format_tooltip(tooltip))
        slot = self.create_slot(action)
        button.clicked.connect(lambda: slot())  # The lambda drops the signal's `checked` argument.
        if is_primary:
            font = button.font
            font.setBold(True)
            button.setFont(font)
        return button

    def refresh(self) -> None:
        """Call `render`, then show the presenter's progress and message."""
        with self._presenter.catch_errors():
            self.render()
        self._render_progress(self._presenter.task_runner)
        self.message_widget.set_message(self._presenter.message)

    def render(self) -> None:
        """Update the subclass's widgets from the presenter's state."""
        raise NotImplementedError

    def _render_progress(self, task_runner: TaskRunner) -> None:
        progress = (task_runner.status_text, task_runner.progress_fraction) if task_runner.is_busy else None
        self.progress_widget.set_progress(progress)
        self.cancel_button.setEnabled(task_runner.can_cancel)
