"""Modal dialogs: confirmation, file and directory selection, and the log viewer."""

import os
from pathlib import Path
from typing import Any

import qt

_MAX_LOG_BYTES = 200_000


def show_confirmation(parent: Any, question: str, accept_text: str) -> bool:
    """Ask `question` in a dialog over `parent`, and return whether the user pressed the button `accept_text`."""
    message_box = qt.QMessageBox(parent)
    message_box.setWindowTitle("DCCLNet")
    message_box.setIcon(qt.QMessageBox.Question)
    message_box.setTextFormat(qt.Qt.PlainText)
    message_box.setText(question)
    message_box.setStandardButtons(qt.QMessageBox.Ok | qt.QMessageBox.Cancel)
    message_box.button(qt.QMessageBox.Ok).setText(accept_text)
    is_accepted = message_box.exec_() == qt.QMessageBox.Ok
    message_box.deleteLater()
    return bool(is_accepted)


def select_directory(parent: Any, title: str) -> Path | None:
    """Ask for a directory in a dialog named `title` over `parent`. Return None if the user cancels."""
    dialog = qt.QFileDialog(parent, title)
    dialog.setFileMode(qt.QFileDialog.Directory)
    dialog.setOption(qt.QFileDialog.ShowDirsOnly, True)
    return _run_file_dialog(dialog)


def select_open_path(parent: Any, title: str, name_filter: str = "", initial_directory: str = "") -> Path | None:
    """Ask for an existing file.

    Args:
        parent: The dialog's parent widget.
        title: The window title.
        name_filter: A Qt name filter such as `Tables (*.csv)`, or an empty string for all files.
        initial_directory: The directory to show first, or an empty string for Qt's default.

    Returns:
        The path, with symbolic links unresolved, or None if the user cancels.
    """
    dialog = qt.QFileDialog(parent, title, initial_directory, name_filter)
    dialog.setFileMode(qt.QFileDialog.ExistingFile)
    # The Python executable of a virtual environment is a link to that of the base installation.
    dialog.setOption(qt.QFileDialog.DontResolveSymlinks, True)
    return _run_file_dialog(dialog)


def select_save_path(parent: Any, title: str, name_filter: str, default_name: str) -> Path | None:
    """Ask for an output file.

    Args:
        parent: The dialog's parent widget.
        title: The window title.
        name_filter: A Qt name filter such as `Tables (*.csv)`.
        default_name: The proposed file name. Its extension is appended to a name that has none.

    Returns:
        The path, or None if the user cancels.
    """
    dialog = qt.QFileDialog(parent, title, "", name_filter)
    dialog.setAcceptMode(qt.QFileDialog.AcceptSave)
    dialog.setDefaultSuffix(Path(default_name).suffix.lstrip("."))
    dialog.selectFile(default_name)
    return _run_file_dialog(dialog)


def _run_file_dialog(dialog: Any) -> Path | None:
    path = Path(dialog.selectedFiles()[0]) if dialog.exec_() else None
    dialog.deleteLater()
    return path


def open_in_default_application(path: Path) -> None:
    """Open the file or directory `path` in the application that the operating system associates with it."""
    qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(path)))


def show_log(parent: Any, log_path: Path) -> None:
    """Show the end of the file `log_path` in a dialog over `parent`."""
    dialog = qt.QDialog(parent)
    dialog.setWindowTitle(str(log_path))
    text_edit = qt.QPlainTextEdit()
    text_edit.setReadOnly(True)
    text_edit.setPlainText(_read_log_tail(log_path))
    text_edit.moveCursor(qt.QTextCursor.End)
    qt.QVBoxLayout(dialog).addWidget(text_edit)
    dialog.resize(800, 500)
    dialog.exec_()
    dialog.deleteLater()


def _read_log_tail(log_path: Path) -> str:
    if not log_path.exists():
        return "There is no log."
    with log_path.open("rb") as log_file:
        file_size = log_file.seek(0, os.SEEK_END)
        log_file.seek(max(file_size - _MAX_LOG_BYTES, 0))
        return log_file.read().decode(errors="replace")
