"""The module's state for one workspace, shared by the panels and by every `DCCLNetSlicerLogic` that uses it."""

import atexit
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from DCCLNetSlicerLib.app.workspace import Workspace, get_workspace_directory
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset.dataset_manager import DatasetManager
from DCCLNetSlicerLib.logic.environment import EngineEnvironment
from DCCLNetSlicerLib.logic.model_store import ModelStore
from DCCLNetSlicerLib.logic.review_queue import ReviewQueueModel
from DCCLNetSlicerLib.logic.training_manager import TrainingManager
from DCCLNetSlicerLib.scene.case_table_model import CaseTableModel
from DCCLNetSlicerLib.scene.nodes import Node


class ModuleSession:
    """Owns the workspace, the engine client, the cases, the runs and the models. Obtain one with `acquire`.

    Attributes:
        blocking_call_count: The number of script calls that are in progress.
    """

    _open_sessions: ClassVar[list["ModuleSession"]] = []

    def __init__(self, workspace: Workspace, get_parameter_node: Callable[[], Node]) -> None:
        case_table = CaseTableModel(get_parameter_node, workspace.locate_file)
        self.workspace = workspace
        self.engine = EngineClient(workspace)
        self.environment = EngineEnvironment(self.engine)
        self.dataset = DatasetManager(workspace, self.engine, case_table)
        self.training = TrainingManager(workspace, self.engine, self.dataset)
        self.model_store = ModelStore(workspace, self.training.run_store)
        self.review_queue = ReviewQueueModel(workspace, case_table, self.training.run_store)
        self.blocking_call_count = 0
        self._reference_count = 0

    @classmethod
    def acquire(cls, workspace_directory: Path | None, get_parameter_node: Callable[[], Node]) -> "ModuleSession":
        """Return the open session of a workspace, creating it if necessary. Pair each call with one `release`.

        Args:
            workspace_directory: The workspace's absolute path, or None for the one in the application settings.
            get_parameter_node: Returns the node that stores the case table.

        Returns:
            The session.
        """
        directory = workspace_directory or get_workspace_directory().absolute()
        sessions_by_directory = {session.workspace.root_directory.resolve(): session for session in cls._open_sessions}
        session = sessions_by_directory.get(directory.resolve())
        if session is None:
            session = cls(Workspace(directory), get_parameter_node)
            cls._open_sessions.append(session)
            atexit.register(session._close)  # the temporary files include copies of scans, and a script may not release
        session.add_reference()
        return session

    def add_reference(self) -> None:
        """Keep the session open until a matching call of `release`."""
        self._reference_count += 1

    def release(self) -> None:
        """Release one reference. The last one ends idle workers and deletes temporary files. Training continues."""
        self._reference_count -= 1
        if self._reference_count == 0:
            self._open_sessions.remove(self)
            atexit.unregister(self._close)
            self._close()

    def _close(self) -> None:
        self.dataset.checker.task_runner.cancel()
        self.engine.close()
        self.workspace.close()
