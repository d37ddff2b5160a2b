import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
import slicer

from harness import application, mrml
from harness.user import SimulatedUser

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
APPLICATION = application.start_application(Path(_TEMPORARY_DIRECTORY.name))


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch, caplog):
    """Reset the application, and fail the test on any uncaught exception, logged exception or VTK error."""
    launcher_path = application.write_launcher(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{launcher_path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "Zoë's data"))
    uncaught_errors = []
    monkeypatch.setattr(sys, "excepthook", lambda error_type, error, traceback: uncaught_errors.append(error))
    APPLICATION.reset(tmp_path)
    slicer.mrmlScene.Clear()
    APPLICATION.log = mrml.capture_vtk_errors()
    yield APPLICATION
    logged_errors = [record.exc_info[1] for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    for error in (*uncaught_errors, *logged_errors):
        raise error
    assert APPLICATION.log.GetOutput() == ""


@pytest.fixture
def open_module():
    users = []

    def create_user(*, inspect_environment=False):
        """Open the module. Unless `inspect_environment` is set, cancel the inspection, which imports torch."""
        user = SimulatedUser()
        users.append(user)
        if not inspect_environment:
            user.controller.setup_presenter.inspection_task_runner.cancel()
        return user

    yield create_user
    for user in users:
        user.quit()
        for run in user.controller.train_presenter.run_store.entries:
            run.process.kill()


@pytest.fixture
def user(open_module):
    return open_module()


@pytest.fixture
def user_with_model(user, trained_run):
    user.click(user.segment.import_model_button, trained_run.model)
    return user
