"""The client that runs engine jobs in subprocesses, with Slicer's Python or with an external one."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dcclnet_core.downloads.certificates import USER_BUNDLE_VARIABLE
from dcclnet_core.downloads.pip_output import INSTALLING_EVENT_KIND
from dcclnet_core.messages import restore_messages
from dcclnet_core.utils.atomic_io import JsonLinesReader
from dcclnet_core.utils.openmp import OPENMP_ENVIRONMENT_DEFAULTS
from DCCLNetSlicerLib import ENGINE_DIRECTORY
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TASK_WAITING, TaskGenerator
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_process import EngineProcess
from DCCLNetSlicerLib.client.persistent_worker import PersistentWorker

_PERSISTENT_JOB_NAMES = ("segment", "convert", "check")
"""The jobs whose process is reused, because users repeat them and they take less time than starting Python."""
_DEFAULT_ENVIRONMENT = {
    **OPENMP_ENVIRONMENT_DEFAULTS,
    # With spin-waiting threads, training is many times slower whenever Slicer keeps a core busy.
    "OMP_WAIT_POLICY": "PASSIVE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class EngineClient:
    """Starts engine processes, and keeps one idle worker for each frequently repeated job.

    Args:
        workspace: Provides the working directory and the job directories.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._idle_workers: dict[str, PersistentWorker] = {}

    @property
    def external_python(self) -> str:
        """The path of the Python executable that the user selected, or an empty string for Slicer's Python."""
        return self._workspace.locate_file(slicer_api.get_setting("Python"))

    def set_external_python(self, path: str) -> None:
        """Run later jobs with the Python executable at `path`, or with Slicer's Python if `path` is empty."""
        slicer_api.set_setting("Python", path)
        self.release_workers()

    def release_workers(self, job_names: Iterable[str] = _PERSISTENT_JOB_NAMES) -> None:
        """Let the idle workers of `job_names` exit, without waiting for them."""
        for job_name in job_names:
            if worker := self._idle_workers.pop(job_name, None):
                worker.release_keepalive_lock()

    def close(self) -> None:
        """Kill all idle workers and wait for them to exit."""
        while self._idle_workers:
            _, worker = self._idle_workers.popitem()
            worker.kill()

    def start_job(
        self,
        process: EngineProcess,
        job_name: str,
        arguments: dict[str, Any],
        environment_variables: Mapping[str, str] | None = None,
    ) -> None:
        """Write a request and start the process that executes it, without waiting for the result.

        Args:
            process: The process to start. Its job directory receives the request.
            job_name: A job that `dcclnet_core.service.dispatcher` knows.
            arguments: The job's arguments, which are stored as JSON.
            environment_variables: Variables that override the inherited environment.

        Raises:
            EngineError: Slicer's Python is selected and was not found.
        """
        if self.external_python:
            # Slicer's PYTHONHOME, PYTHONPATH and library paths would break another Python, or make it import
            # Slicer's packages.
            python_command = [*_get_architecture_prefix(), self.external_python, "-I"]
            environment = slicer_api.get_startup_environment()
        else:
            python_command = [slicer_api.find_slicer_python()]
            environment = dict(os.environ)
            if certificate_bundle_path := slicer_api.get_startup_environment().get("SSL_CERT_FILE"):
                environment[USER_BUNDLE_VARIABLE] = certificate_bundle_path
        environment = _DEFAULT_ENVIRONMENT | environment | dict(environment_variables or {})
        process.job_directory.write_request(job_name, arguments)
        command = [*python_command, "-X", "utf8", "-u", str(ENGINE_DIRECTORY / "service" / "start.py")]
        process.start(command, environment, self._workspace.root_directory)

    def run_job(
        self,
        job_name: str,
        arguments: dict[str, Any],
        on_event: Callable[[dict[str, Any]], None] = lambda event: None,
        environment_variables: Mapping[str, str] | None = None,
    ) -> TaskGenerator[Any]:
        """Run a job to completion as a task. Closing the task kills the process, unless pip is modifying files.

        Args:
            job_name: A job that `dcclnet_core.service.dispatcher` knows.
            arguments: The job's arguments, which are stored as JSON.
            on_event: Called with each event that the job emits.
            environment_variables: Variables that override the inherited environment of a new process.

        Returns:
            The job's result.

        Raises:
            JobFailedError: The job failed, or its process exited without a response.
        """
        yield TASK_READY  # Serializing a long case list takes as long as building it, so let the UI update in between.
        process = self._submit_job(job_name, arguments, environment_variables)
        event_reader = JsonLinesReader(process.job_directory.events_path)
        is_running = True
        is_safe_to_kill = True
        try:
            while is_running:
                yield TASK_WAITING
                is_running = process.is_running()
                for record in event_reader.read_new_records():
                    event = restore_messages(record)
                    is_safe_to_kill = event["kind"] != INSTALLING_EVENT_KIND
                    on_event(event)
                    yield TASK_READY
            result = process.read_result()
        except BaseException:  # Cancellation raises GeneratorExit.
            if is_safe_to_kill or not is_running:
                process.kill()
            raise
        if isinstance(process, PersistentWorker):
            self.release_workers([job_name])
            self._idle_workers[job_name] = process
        else:
            process.kill()
            shutil.rmtree(process.job_directory.path, ignore_errors=True)
        return result

    def _submit_job(
        self, job_name: str, arguments: dict[str, Any], environment_variables: Mapping[str, str] | None
    ) -> EngineProcess:
        """Pass the request to the job's idle worker or, failing that, to a new process."""
        if job_name in self._idle_workers and self._idle_workers[job_name].submit_request(job_name, arguments):
            return self._idle_workers.pop(job_name)
        self.release_workers([job_name])
        process_class = PersistentWorker if job_name in _PERSISTENT_JOB_NAMES else EngineProcess
        process = process_class(self._workspace.create_temporary_directory())
        self.start_job(process, job_name, arguments, environment_variables)
        return process


def _get_architecture_prefix() -> list[str]:
    """Return the command prefix that runs a child process natively on Apple silicon.

    Slicer runs under Rosetta there, and its children would inherit x86-64, for which no current torch build exists.
    """
    return ["/usr/bin/arch", "-arm64"] if sys.platform == "darwin" and "ARM64" in platform.version() else []
