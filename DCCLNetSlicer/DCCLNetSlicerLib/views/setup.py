"""The Set-up panel, which installs dependencies and selects the Python executable and the workspace."""

from pathlib import Path

from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.views import dialogs
from DCCLNetSlicerLib.views.widgets import (
    CollapsibleSection,
    LineEdit,
    MessageWidget,
    Panel,
    create_form,
    create_hbox,
    create_label,
)

_MACOS_PYTHON_ORG_DIRECTORY = "/Library/Frameworks/Python.framework/Versions"


class SetupView(Panel):
    """Shows the state of a `SetupPresenter`. Once everything is installed, it occupies a single line."""

    def __init__(self, presenter: SetupPresenter) -> None:
        super().__init__("Set-up", presenter)
        self._setup_presenter = presenter
        self.status_widget = MessageWidget()
        self.install_button = self.create_button(
            "Set up", lambda: self._install_dependencies(None), "Install what DCCLNet needs.", is_primary=True
        )
        self.select_python_button = self.create_button("Choose Python...", self._select_python, is_primary=True)
        self.python_edit = LineEdit(self.create_slot(presenter.set_external_python), "Slicer's own")
        self.workspace_label = create_label()
        self.install_offline_button = self.create_button(
            "Install from folder...", self._install_from_bundle, "For a computer that cannot reach the internet."
        )
        self.download_bundle_button = self.create_button(
            "Prepare such a folder...",
            self._download_bundle,
            "Download everything for another computer with the same operating system and version of Slicer.",
        )
        self.inspect_button = self.create_button("Look at this computer again", presenter.inspect_environment)
        self.advanced_section = CollapsibleSection(
            create_form(
                ("Python", create_hbox(self.python_edit.widget, self.create_button("Choose...", self._select_python))),
                (
                    "Trainings in",
                    create_hbox(
                        self.workspace_label,
                        self.create_button("Change...", self._change_workspace),
                        stretch_widget=self.workspace_label,
                    ),
                ),
                ("Offline", create_hbox(self.install_offline_button, self.download_bundle_button)),
            ),
            self.inspect_button,
        )
        # The container keeps its width while the status is hidden.
        status_container = create_hbox(self.status_widget.widget)
        self.add_widgets(
            create_hbox(status_container, self.advanced_section.toggle_button, stretch_widget=status_container),
            self.install_button,
            self.select_python_button,
            self.progress_widget.widget,
            self.message_widget.widget,
            self.advanced_section.content_widget,
        )

    def render(self) -> None:
        """Update the widgets from the presenter's state."""
        presenter = self._setup_presenter
        self.status_widget.set_message(presenter.status_message)
        self.install_button.setVisible(presenter.can_install)
        self.select_python_button.setVisible(presenter.needs_external_python)
        self.install_offline_button.setEnabled(presenter.can_install)
        self.download_bundle_button.setEnabled(presenter.is_ready and not presenter.is_busy)
        self.inspect_button.setEnabled(not presenter.is_busy)
        self.python_edit.set_text(presenter.engine.external_python)
        self.workspace_label.setText(str(presenter.workspace.root_directory))

    def _install_dependencies(self, bundle_directory: Path | None) -> None:
        question = self._setup_presenter.format_install_prompt(bundle_directory)
        if dialogs.show_confirmation(self.group_box, question, "Install"):
            self._setup_presenter.install_dependencies(bundle_directory)

    def _install_from_bundle(self) -> None:
        title = "Choose the folder that was prepared on another computer"
        if bundle_directory := dialogs.select_directory(self.group_box, title):
            self._install_dependencies(bundle_directory)

    def _download_bundle(self) -> None:
        title = "Choose where to download the packages (up to 3 GB)"
        if parent_directory := dialogs.select_directory(self.group_box, title):
            self._setup_presenter.download_offline_bundle(parent_directory)

    def _select_python(self) -> None:
        title = "Choose a Python, version 3.11 or newer"
        initial_directory = _MACOS_PYTHON_ORG_DIRECTORY if self._setup_presenter.needs_external_python else ""
        if python_path := dialogs.select_open_path(self.group_box, title, initial_directory=initial_directory):
            self._setup_presenter.set_external_python(str(python_path))

    def _change_workspace(self) -> None:
        if parent_directory := dialogs.select_directory(self.group_box, "Choose a private folder that is not synced"):
            self._setup_presenter.change_workspace_directory(parent_directory)
