"""The workspace: the private directory that holds runs, models, weights and temporary copies of scans."""

import re
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import qt

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS
from dcclnet_core.messages import Message
from dcclnet_core.storage.change_detection.input_files import is_accessible
from dcclnet_core.storage.project import Project
from dcclnet_core.utils.atomic_io import find_unused_path
from dcclnet_core.utils.file_lock import acquire_file_lock, is_lock_held
from DCCLNetSlicerLib.app import slicer_api

WORKSPACE_DIRECTORY_NAME = "DCCLNetSlicer"
_SESSION_LOCK_FILENAME = "open.lock"
# Group 1 is the path relative to the workspace root.
_WORKSPACE_PATH_PATTERN = re.compile(
    rf".*/{WORKSPACE_DIRECTORY_NAME}/((?:project|python|results|runs|scenes|segmentations)/.+)"
)


def get_workspace_directory() -> Path:
    """Return the workspace root that the user's settings select.

    The default is in the user's local application data directory, which is neither synchronized nor cleaned up.
    """
    data_directory = qt.QStandardPaths.writableLocation(qt.QStandardPaths.GenericDataLocation)
    return Path(slicer_api.get_setting("Folder") or data_directory) / WORKSPACE_DIRECTORY_NAME


def create_timestamped_directory(parent_directory: Path, prefix: str = "") -> Path:
    """Create and return a directory in `parent_directory`, named `prefix` plus a sortable local timestamp."""
    stem = f"{prefix}{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    directory = find_unused_path(parent_directory / stem, lambda number: f"{stem}_{number}")
    directory.mkdir(parents=True)
    return directory


class Workspace:
    """Defines the layout of the workspace and owns this Slicer session's temporary files.

    Args:
        root_directory: The workspace root. It is created on first use.
    """

    def __init__(self, root_directory: Path) -> None:
        self.root_directory = root_directory
        self.project = Project(root_directory / "project")
        self._session_directory: Path | None = None
        self._exit_stack = ExitStack()

    def set_root_directory(self, root_directory: Path) -> None:
        """Switch to `root_directory` and create it. Existing files are not moved."""
        self.root_directory = root_directory
        self.project = Project(root_directory / "project")
        self.create_root_directory()

    @property
    def runs_directory(self) -> Path:
        """The directory with one subdirectory per training run."""
        return self.root_directory / "runs"

    @property
    def labels_directory(self) -> Path:
        """The directory of each run's copies of the scene's segmentations, which outlive the deletion of the run."""
        return self.root_directory / "segmentations"

    @property
    def scenes_directory(self) -> Path:
        """The directory of the cases that were extracted from scene bundles."""
        return self.root_directory / "scenes"

    @property
    def models_directory(self) -> Path:
        """The directory of imported models."""
        return self.root_directory / "models"

    @property
    def results_directory(self) -> Path:
        """The directory of segmentation results that are written to files."""
        return self.root_directory / "results"

    @property
    def weights_directory(self) -> Path:
        """The directory of pretrained weights."""
        return self.root_directory / "weights"

    @property
    def python_directory(self) -> Path:
        """The virtual environment that is created for an external Python that is not an environment itself."""
        return self.root_directory / "python"

    def find_pretrained_paths(self) -> dict[str, Path]:
        """Return the path of each installed pretrained weights file, by the name of its recipe setting."""
        paths = {weights.setting_name: self.weights_directory / weights.file_name for weights in PRETRAINED_WEIGHTS}
        return {setting_name: path for setting_name, path in paths.items() if path.exists()}

    def locate_file(self, stored_path: str) -> str:
        """Resolve a path that may have been stored before the workspace was moved.

        Args:
            stored_path: A path from a scene or from the settings, with either kind of separator.

        Returns:
            The corresponding path under `root_directory` if that is accessible, otherwise `stored_path`.
        """
        match = _WORKSPACE_PATH_PATTERN.fullmatch(stored_path.replace("\\", "/"))
        path = str(self.root_directory / match[1]) if match else stored_path
        return path if path == stored_path or is_accessible(Path(path)) else stored_path

    def create_root_directory(self) -> None:
        """Create the workspace root, accessible to its owner only, unless it exists."""
        self.root_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def create_temporary_directory(self) -> Path:
        """Create and return an empty directory that `close` deletes or, after a crash, the next session does."""
        if self._session_directory is None:
            self._session_directory = self._create_session_directory()
        self._session_directory.mkdir(parents=True, exist_ok=True)  # The user may have deleted it.
        return Path(tempfile.mkdtemp(dir=self._session_directory))

    def close(self) -> None:
        """Delete this session's temporary directories."""
        self._exit_stack.close()
        self._session_directory = None

    def _create_session_directory(self) -> Path:
        """Delete the temporary files of ended sessions, then create and lock a directory for this session's."""
        self.create_root_directory()
        work_directory = self.root_directory / "work"
        work_directory.mkdir(exist_ok=True)
        stale_paths = [path for path in work_directory.iterdir() if not is_lock_held(path / _SESSION_LOCK_FILENAME)]
        for path in stale_paths:
            shutil.rmtree(path, ignore_errors=True)
        directory = Path(tempfile.mkdtemp(dir=work_directory))
        self._exit_stack.callback(shutil.rmtree, directory, ignore_errors=True)
        error_message = Message("{directory} is in use.", directory=directory)
        self._exit_stack.enter_context(
            acquire_file_lock(directory / _SESSION_LOCK_FILENAME, error_message=error_message)
        )
        return directory
