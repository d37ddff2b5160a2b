"""Installation of the engine's packages and pretrained weights, online or from an offline bundle."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any
from urllib.parse import quote

import qt

from dcclnet_core.downloads.pip_output import PipOutputParser
from dcclnet_core.downloads.watchdog import CERTIFICATE_FAILURE_MESSAGE, create_download_error, is_certificate_failure
from dcclnet_core.errors import EngineError
from dcclnet_core.messages import Message
from dcclnet_core.utils.requirements import get_torch_requirement, is_requirement_satisfied
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TASK_WAITING, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.client.engine_process import JobFailedError


def can_replace_torch(environment_info: Mapping[str, Any] | None, wheel_directory: Path | None = None) -> bool:
    """Check whether installing another PyTorch build would make an unused GPU usable.

    Args:
        environment_info: The result of the engine's `inspect` job, or None if there is none yet.
        wheel_directory: An offline bundle to install from, or None to download.

    Returns:
        True if the GPU needs another build, and that build can be downloaded or is in `wheel_directory`.
    """
    if not environment_info or not environment_info["device"]:
        return False
    unused_gpu = environment_info["device"]["unused_card"]
    if not unused_gpu or unused_gpu["obstacle"] != "wrong-build":
        return False
    return not wheel_directory or any(wheel_directory.glob(f"torch-*+{environment_info['torch_backend']}-*.whl"))


class DependencyInstaller:
    """Provides the tasks that install the engine's dependencies into the selected Python.

    Args:
        workspace: Holds the weights, and the virtual environment if one is created.
        engine: Runs the installation jobs.
        task_runner: Receives their progress.
    """

    def __init__(self, workspace: Workspace, engine: EngineClient, task_runner: TaskRunner) -> None:
        self._workspace = workspace
        self._engine = engine
        self._task_runner = task_runner

    def install_packages(
        self, environment_info: Mapping[str, Any], wheel_directory: Path | None
    ) -> TaskGenerator[None]:
        """Install the missing packages, and replace a PyTorch build that cannot use the GPU.

        If an external Python is not an isolated environment, a virtual environment is created and selected first.

        Args:
            environment_info: The result of the engine's `inspect` job.
            wheel_directory: An offline bundle to install from, or None to download.

        Raises:
            EngineError: A package could not be downloaded or installed.
        """
        backend = environment_info["torch_backend"]
        replace_torch = can_replace_torch(environment_info, wheel_directory)
        if self._engine.external_python and not environment_info["isolated"]:
            python_path = yield from self._run_job("create_environment", {"folder": self._workspace.python_directory})
            self._engine.set_external_python(python_path)
            replace_torch = False
        if replace_torch:
            self._unload_torch()
        constraints_path = self._write_constraints()
        arguments: dict[str, Any] = {"constraints": constraints_path, "wheels": wheel_directory}
        if wheel_directory or self._engine.external_python:
            torch_index_url = f"{slicer_api.TORCH_INDEX_URL}{backend}" if backend and not wheel_directory else None
            arguments |= {"torch_index": torch_index_url, "replace_torch": replace_torch}
        elif replace_torch or get_torch_requirement() in environment_info["missing"]:
            yield from self._install_torch(constraints_path, backend, replace_torch=replace_torch)
        self._task_runner.set_progress("Looking for the packages.")
        yield from self._run_job("install", arguments, uses_network=not wheel_directory)

    def install_weights(self, source_directory: Path | None) -> TaskGenerator[None]:
        """Install the pretrained weights into the workspace.

        Args:
            source_directory: An offline bundle to copy the weights from, or None to download them.

        Raises:
            JobFailedError: The weights could not be obtained.
        """
        arguments = {"out": self._workspace.weights_directory, "source": source_directory}
        yield from self._run_job("fetch_weights", arguments, uses_network=not source_directory)

    def download_offline_bundle(self, output_directory: Path) -> TaskGenerator[None]:
        """Download the wheels and weights for an offline computer with the same platform and Slicer version.

        Args:
            output_directory: Receives the bundle. The weights are also installed into the workspace.

        Raises:
            JobFailedError: A download failed.
        """
        arguments = {
            "constraints": self._write_constraints(),
            "out": output_directory,
            "torch_index": slicer_api.TORCH_INDEX_URL,
        }
        yield from self._run_job("download_wheels", arguments, uses_network=True)
        yield from self.install_weights(None)
        yield from self._run_job(
            "fetch_weights", {"out": output_directory, "source": self._workspace.weights_directory}
        )

    def _run_job(self, job_name: str, arguments: dict[str, Any], *, uses_network: bool = False) -> TaskGenerator[Any]:
        proxy_variables = get_system_proxy_variables() if uses_network else None
        return self._engine.run_job(job_name, arguments, self._task_runner.handle_event, proxy_variables)

    def _unload_torch(self) -> None:
        """Kill the idle workers, because Windows cannot delete a library that a process has loaded."""
        self._engine.close()
        if sys.platform == "win32" and "torch" in sys.modules and not self._engine.external_python:
            raise EngineError(
                "torch-in-use",
                "Slicer has loaded the installed build of PyTorch. Restart Slicer, and press Set up again.",
            )

    def _write_constraints(self) -> Path:
        """Write a pip constraints file that pins Slicer's bundled packages. It is empty for an external Python."""
        lines = []
        if not self._engine.external_python:
            for package_name in slicer_api.BUNDLED_PACKAGES:
                with suppress(metadata.PackageNotFoundError):
                    lines.append(f"{package_name}=={metadata.version(package_name)}\n")
        path = self._workspace.create_temporary_directory() / "constraints.txt"
        path.write_text("".join(lines), encoding="utf-8")
        return path

    def _install_torch(
        self, constraints_path: Path, backend: str | None, *, replace_torch: bool
    ) -> TaskGenerator[None]:
        """Install the build `backend` through the PyTorch extension, which blocks but runs Qt's event loop."""
        installer = slicer_api.create_torch_installer()
        requirement = get_torch_requirement()
        self._task_runner.set_progress("Checking the connection.")
        arguments = {"what": "PyTorch", "address": slicer_api.TORCH_INDEX_URL, "directory": constraints_path.parent}
        certificate_variables = yield from self._run_job("reach", arguments, uses_network=True)
        self._task_runner.set_progress("Installing PyTorch. Slicer may pause for some minutes.", can_cancel=False)
        yield TASK_WAITING
        pip_variables = {
            "PIP_CONSTRAINT": constraints_path.as_uri(),  # pip would split a plain path at its spaces.
            "PIP_PROGRESS_BAR": "raw",  # The extension runs the event loop once per printed line.
            "PIP_TIMEOUT": "10",
            "PIP_RETRIES": "1",
        }
        variables = pip_variables | certificate_variables | get_system_proxy_variables()
        output = _PipProgressStream(self._task_runner)
        try:
            with _override_environment(variables), redirect_stdout(output):
                if replace_torch:
                    installer.uninstallTorch()  # pip would accept any installed build as satisfying the requirement.
                installer.installTorch(
                    askConfirmation=False,
                    forceComputationBackend=backend,
                    torchVersionRequirement=requirement.removeprefix("torch"),
                )
        except (CalledProcessError, ImportError, OSError) as error:
            # `installTorch` also imports torch. That may fail harmlessly, because only engine processes use torch.
            output.write(f"\n{error}")
        if is_requirement_satisfied(requirement):
            return
        log_path = constraints_path.with_name("torch.log")
        log_path.write_text(output.getvalue(), encoding="utf-8")
        if is_certificate_failure(output.getvalue()):
            download_error = create_download_error("PyTorch", CERTIFICATE_FAILURE_MESSAGE)
            raise JobFailedError(download_error.code, download_error.message, log_path)
        message = Message(
            "PyTorch could not be installed. Restart Slicer and try again, or install from a directory prepared on "
            "another computer."
        )
        raise JobFailedError("torch-installation-failed", message, log_path)


class _PipProgressStream(io.StringIO):
    """Collects pip's output and reports the progress that it contains to a task runner."""

    def __init__(self, task_runner: TaskRunner) -> None:
        super().__init__()
        self._task_runner = task_runner
        self._parser = PipOutputParser()

    def write(self, text: str) -> int:
        if event := self._parser.parse_line(text):
            self._task_runner.set_progress(event.message, event.details.get("progress"), can_cancel=False)
        return super().write(text)


def get_system_proxy_variables() -> dict[str, str]:
    """Resolve the system's HTTP proxy for pip and the Hugging Face Hub client.

    Both read static proxy settings themselves, but only Qt evaluates a proxy auto-configuration script.

    Returns:
        The variable `HTTPS_PROXY`, or an empty mapping if it is already set or the system uses no HTTP proxy.
    """
    if any(name.lower() == "https_proxy" for name in os.environ):
        return {}
    proxies = qt.QNetworkProxyFactory.systemProxyForQuery(qt.QNetworkProxyQuery(qt.QUrl(slicer_api.TORCH_INDEX_URL)))
    if not proxies or proxies[0].type() != qt.QNetworkProxy.HttpProxy:
        return {}
    proxy = proxies[0]
    credentials = f"{quote(proxy.user(), safe='')}:{quote(proxy.password(), safe='')}@" if proxy.user() else ""
    return {"HTTPS_PROXY": f"http://{credentials}{proxy.hostName()}:{proxy.port()}"}


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    original_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
