"""Load the module as Slicer does, and simulate a user, who can operate only visible and enabled widgets."""

import sys
import time
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import slicer

from harness.application import qt

MODULE_PATH = Path(__file__).resolve().parents[2] / "DCCLNetSlicer" / "DCCLNetSlicer.py"
_TICK_SECONDS = 0.12  # slightly longer than the interval of the module's timers


def load_module(path=MODULE_PATH):
    """Import the module file at `path`, adding only its directory to `sys.path`."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def process_events(duration_seconds):
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        qt.QApplication.processEvents()
        time.sleep(0.01)


class SimulatedUser:
    def __init__(self, module_path=MODULE_PATH):
        self.click_count = 0
        self.window = qt.QMainWindow()
        self._scroll_area = qt.QScrollArea()
        self.panel = qt.QWidget()
        slicer.app.main_window = self.window
        self._layout = qt.QVBoxLayout(self.panel)
        self.panel.setSizePolicy(qt.QSizePolicy.Minimum, qt.QSizePolicy.Minimum)
        self._scroll_area.setWidgetResizable(True)
        self._scroll_area.setWidget(self.panel)
        self.window.setCentralWidget(self._scroll_area)
        self.widget = load_module(module_path).DCCLNetSlicerWidget(self.panel)
        self.widget.setup()
        self.window.resize(500, 900)
        self.window.show()
        self.widget.enter()
        self.controller = self.widget.controller
        self.setup = self.widget.setup_view
        self.data = self.widget.data_view
        self.train = self.widget.train_view
        self.segment = self.widget.segment_view
        self.review = self.widget.review_view
        self.scores = self.widget.scores_view

    def track_module_selection(self):
        """Hide the panel whenever another module is selected, as Slicer does."""

        def on_module_selected(name):
            is_selected = name == MODULE_PATH.stem
            self.panel.setVisible(is_selected)
            if is_selected:
                self.widget.enter()
            else:
                self.widget.exit()

        slicer.app.on_module_selected = on_module_selected

    def press_key(self, key):
        process_events(_TICK_SECONDS)
        qt.QApplication.setActiveWindow(self.window)
        event = qt.QKeyEvent(qt.QEvent.KeyPress, getattr(qt.Qt, f"Key_{key}"), qt.Qt.NoModifier, key.lower())
        qt.QApplication.sendEvent(self.window, event)
        self.wait_until(lambda: not self.controller.review_presenter.is_busy)
        process_events(_TICK_SECONDS)

    def quit(self):
        self.widget.cleanup()
        self.window.hide()

    def wait_until(self, condition, timeout_seconds=150):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, f"Timed out. The module's messages are: {self.get_messages()}"
            process_events(0.03)

    def wait_until_idle(self):
        """Wait until no task is running and the panels have been refreshed."""
        process_events(0.15)
        self.wait_until(lambda: not self.controller.is_busy)
        process_events(0.15)

    def get_messages(self):
        panels = (self.setup, self.data, self.train, self.segment, self.review, self.scores)
        message_widgets = [
            self.setup.status_widget,
            self.train.run_summary_widget,
            self.data.findings_view.error_widget,
            *self.data.findings_view.finding_widgets,
        ]
        return [
            self.get_visible_text(message_widget)
            for message_widget in (*message_widgets, *(panel.message_widget for panel in panels))
            if self.get_visible_text(message_widget)
        ]

    def get_visible_text(self, message_widget):
        return message_widget.text_label.text if message_widget.text_label.visible else ""

    def click(self, button, *responses):
        """Click `button`, answer each dialog with the next response (a path or a bool), and return their texts."""
        process_events(_TICK_SECONDS)  # lets the panels refresh first
        assert button.visible and button.enabled, f"'{button.text}' cannot be clicked. {self.get_messages()}"
        self.click_count += 1
        return self._run_with_dialogs(button.click, responses)

    def select_item(self, combo_box, text, *responses):
        widget = combo_box.widget
        texts = [widget.itemText(index) for index in range(widget.count)]
        assert widget.visible and widget.enabled
        exact_indices = [index for index, item in enumerate(texts) if item == text]
        prefix_indices = [index for index, item in enumerate(texts) if item.startswith(text)]
        (index,) = exact_indices or prefix_indices
        self._run_with_dialogs(lambda: widget.setCurrentIndex(index), responses)

    def enter_text(self, line_edit, text):
        assert line_edit.widget.visible
        line_edit.widget.setText(text)
        qt.QApplication.sendEvent(
            line_edit.widget, qt.QKeyEvent(qt.QEvent.KeyPress, qt.Qt.Key_Return, qt.Qt.NoModifier)
        )

    def click_row(self, name, *, extend_selection=False):
        table = self.data.table.widget
        item = table.item([row[0] for row in self.get_table_rows()].index(name), 0)
        table.scrollToItem(item)
        position = qt.QPointF(table.visualItemRect(item).center())
        modifiers = qt.Qt.ControlModifier if extend_selection else qt.Qt.NoModifier
        for event_type in (qt.QEvent.MouseButtonPress, qt.QEvent.MouseButtonRelease):
            event = qt.QMouseEvent(event_type, position, qt.Qt.LeftButton, qt.Qt.LeftButton, modifiers)
            qt.QApplication.sendEvent(table.viewport(), event)

    def get_table_rows(self):
        table = self.data.table.widget
        return [
            tuple(table.item(row, column).text() for column in range(table.columnCount))
            for row in range(table.rowCount)
        ]

    def _run_with_dialogs(self, action, responses):
        pending_responses = list(responses)
        dialog_texts = []
        timer = qt.QTimer()

        def respond_to_dialog():
            if not (dialog := qt.QApplication.activeModalWidget()):
                return
            response = pending_responses.pop(0) if pending_responses else None
            if dialog.inherits("QMessageBox"):
                dialog_texts.append(dialog.text)
                dialog.button(qt.QMessageBox.Ok if response else qt.QMessageBox.Cancel).click()
            elif dialog.inherits("QFileDialog") and response:
                dialog_texts.append(dialog.windowTitle)
                dialog.setDirectory(str(response.parent))
                dialog.findChild(qt.QLineEdit, "fileNameEdit").setText(response.name)
                dialog.done(1)
            else:
                log_widget = dialog.findChild(qt.QPlainTextEdit)
                dialog_texts.append(log_widget.plainText if log_widget else dialog.windowTitle)
                dialog.reject()

        timer.timeout.connect(respond_to_dialog)
        timer.start(20)
        action()
        timer.stop()
        assert len(dialog_texts) == len(responses), (
            f"Expected {len(responses)} dialogs, but got {dialog_texts}. {self.get_messages()}"
        )
        return dialog_texts
