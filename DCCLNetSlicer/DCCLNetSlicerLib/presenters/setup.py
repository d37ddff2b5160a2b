"""The presenter of the Set-up panel: dependencies, the Python interpreter, the workspace and the training device."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, PRETRAINED_WEIGHTS, PretrainedWeights
from dcclnet_core.errors import EngineError, InputError
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import create_timestamped_directory, get_workspace_directory
from DCCLNetSlicerLib.client.dependency_installer import DependencyInstaller, can_replace_torch
from DCCLNetSlicerLib.logic.environment import create_not_set_up_error
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage

_INSPECTION_TEXT = "Looking at this computer."
_MACOS_INSTRUCTIONS = (
    "On a Mac, Slicer's own Python cannot run a current PyTorch. Install Python 3.12 from python.org, press Choose "
    "Python and pick its python3, then press Set up. This needs a Mac with an Apple chip."
)
_BUNDLED_TORCH_HINT = "In the PyTorch Utils module, uninstall PyTorch; then restart Slicer and press Set up here."
_EXTERNAL_TORCH_HINT = "Install a CUDA build of PyTorch into the chosen Python, as pytorch.org describes."
_UNUSED_GPU_TEMPLATES = {
    "torch-without-cuda": "The {name} is not used, as this PyTorch was built without support for it. {hint}",
    "wrong-build": (
        "The {name} is not used, as this build of PyTorch does not support the GPU or its driver. "
        "Press Set up to install the {backend} build, which does."
    ),
    "unsupported-card": "The {name} is not used, as PyTorch needs compute capability 5.0 or higher.",
    "old-driver": "The {name} is not used, as its driver does not suit this PyTorch. Update the NVIDIA driver.",
    "failed-test": "{remark} Update the GPU's driver. If that does not help: {hint}",
}
# Relative to the path that the user entered, which may be the interpreter itself or an environment's directory.
_INTERPRETER_PATHS = ("", "bin/python3", "bin/python", "Scripts/python.exe", "python.exe")


class SetupPresenter(Presenter):
    """Presents the engine's environment, and installs what it lacks.

    Attributes:
        device: The device that the panels' jobs use: `auto`, or a torch device name.
        inspection_task_runner: Inspects the environment, concurrently with the panel's main task.
    """

    def __init__(self, session: ModuleSession, *, is_engine_busy: Callable[[], bool]) -> None:
        super().__init__()
        self.device = "auto"
        self.workspace = session.workspace
        self.engine = session.engine
        self.inspection_task_runner = TaskRunner(self.report_error)
        self._environment = session.environment
        self._is_engine_busy = is_engine_busy
        self._installer = DependencyInstaller(session.workspace, session.engine, self.task_runner)
        self._has_started_inspection = False

    @property
    def environment_info(self) -> dict[str, Any] | None:
        """The result of the engine's `inspect` job, or None until it is available."""
        return self._environment.info

    @environment_info.setter
    def environment_info(self, info: dict[str, Any] | None) -> None:
        self._environment.info = info

    @property
    def is_busy(self) -> bool:
        """Whether an inspection, an installation or a download is in progress."""
        return self.task_runner.is_busy or self.inspection_task_runner.is_busy

    @property
    def needs_external_python(self) -> bool:
        """Whether the user must select another interpreter, because Slicer's cannot run PyTorch."""
        return sys.platform == "darwin" and not self.engine.external_python

    @property
    def missing_packages(self) -> list[str]:
        """The names of the required packages that are known to be missing."""
        return self._environment.missing_packages

    @property
    def is_ready(self) -> bool:
        """Whether the panels may start engine jobs."""
        return self._environment.is_ready and not self.needs_external_python

    @property
    def has_weights(self) -> bool:
        """Whether all pretrained weights are installed."""
        return not self._missing_weights

    @property
    def _missing_weights(self) -> list[PretrainedWeights]:
        installed_paths = self.workspace.find_pretrained_paths()
        return [weights for weights in PRETRAINED_WEIGHTS if weights.setting_name not in installed_paths]

    @property
    def can_install(self) -> bool:
        """Whether an installation can start, and might have something to install."""
        if self.is_busy or self.needs_external_python:
            return False
        if not self.environment_info or self.missing_packages:
            return True
        return can_replace_torch(self.environment_info) or not self.has_weights

    @property
    def available_devices(self) -> list[str]:
        """The names of the devices that the user can select."""
        if self.environment_info and self.environment_info["device"]:
            return self.environment_info["device"]["choices"]
        return ["cpu"]

    @property
    def status_message(self) -> StatusMessage | None:
        """The status line: what must be set up, or which device training will use."""
        if self.needs_external_python:
            return StatusMessage(_MACOS_INSTRUCTIONS, "warning")
        if self.inspection_task_runner.is_busy:
            return StatusMessage(self.inspection_task_runner.status_text)
        info = self.environment_info
        if not info or self._environment.is_installing:
            return None
        if self.missing_packages:
            return StatusMessage("DCCLNet needs a one-time set-up before it can train or segment.", "warning")
        device = info["device"]
        device_name = f"the processor ({device['name']})" if device["kind"] == "cpu" else f"the {device['name']}"
        warnings = []
        if device["unused_card"]:
            warnings.append(self._describe_unused_gpu(device["unused_card"], info.get("torch_backend")))
        if MOBILENET_WEIGHTS in self._missing_weights:
            warnings.append("Press Set up for the pretrained weights, which make it far more accurate.")
        if warnings:
            return StatusMessage(" ".join((f"Training will use {device_name}.", *warnings)), "warning")
        return StatusMessage(f"Ready. Training will use {device_name}.", "good")

    def format_install_prompt(self, bundle_directory: Path | None = None) -> str:
        """Return the prompt to confirm before installing from `bundle_directory` or, if None, from the internet."""
        info = self.environment_info
        if not self.engine.external_python:
            destination = "Slicer's Python"
        elif info and not info["isolated"]:
            destination = f"a new Python environment in {self.workspace.python_directory}"
        else:
            destination = "the chosen Python's environment"

        items = []
        if self.missing_packages:
            size_note = " (up to 3 GB with PyTorch)" if "torch" in self.missing_packages else ""
            items.append(f"Packages{size_note}, into {destination}: {', '.join(self.missing_packages)}.")
        if not info:
            items.append("Any packages that are missing.")
        elif can_replace_torch(info, bundle_directory):
            backend = info["torch_backend"]
            items.append(f"PyTorch's {backend} build (up to 3 GB), into {destination}, instead of the present build.")
        if megabytes := sum(weights.size_megabytes for weights in self._missing_weights):
            items.append(f"Pretrained weights ({megabytes} MB), into {self.workspace.weights_directory}.")
        source = bundle_directory or "the internet"
        return "\n\n".join((f"Install these from {source}?", *items, "None of your scans leaves this computer."))

    def require_ready(self) -> None:
        """Raise `EngineError` unless `is_ready`."""
        if not self.is_ready:
            raise create_not_set_up_error()

    def update(self) -> None:
        """Start the first inspection, and advance any that is in progress."""
        if not self._has_started_inspection:
            self.inspect_environment()
        self.inspection_task_runner.advance_task()

    def close(self) -> None:
        """Cancel the panel's tasks."""
        super().close()
        self.inspection_task_runner.cancel()

    def inspect_environment(self) -> None:
        """Discard the last inspection, and start a new one."""
        self.inspection_task_runner.cancel()
        self._has_started_inspection = True
        self.environment_info = None
        self.message = None
        if not self.needs_external_python:
            self.inspection_task_runner.start(self._inspect_environment(), _INSPECTION_TEXT)

    def install_dependencies(self, bundle_directory: Path | None = None) -> None:
        """Start installing what is missing, from the offline bundle in `bundle_directory` or from the internet."""
        self._require_idle()
        self.inspection_task_runner.cancel()
        self._has_started_inspection = True
        self.start_task(self._install_dependencies(bundle_directory), "Setting up.")

    def download_offline_bundle(self, parent_directory: Path) -> None:
        """Start downloading an offline bundle to a new directory in `parent_directory`."""
        self.require_ready()
        bundle_directory = create_timestamped_directory(parent_directory, "DCCLNet-setup_")
        self.start_task(self._download_bundle(bundle_directory), "Preparing the folder.")

    def set_external_python(self, text: str) -> None:
        """Select the interpreter that runs the engine.

        Args:
            text: The path of an interpreter or of an environment's directory. Empty for Slicer's interpreter.

        Raises:
            InputError: There is no interpreter at that path, or a job is running.
        """
        text = text.strip().strip('"')
        if text == self.engine.external_python:
            return
        self._require_idle()
        self.engine.set_external_python(str(_find_interpreter(text)) if text else "")
        self.inspect_environment()

    def change_workspace_directory(self, parent_directory: Path) -> None:
        """Switch to the workspace in `parent_directory`, without moving any file."""
        self._require_idle()
        previous_directory = self.workspace.root_directory
        slicer_api.set_setting("Folder", str(parent_directory))
        self.workspace.set_root_directory(get_workspace_directory())
        self.message = StatusMessage(
            f"New trainings and reviews are kept in {self.workspace.root_directory}. "
            f"Earlier ones stay in {previous_directory}, with the record of test patients. "
            "To keep them all, close Slicer and move the contents of that folder into the new one."
        )

    def _require_idle(self) -> None:
        if self._environment.is_installing or self._is_engine_busy():
            raise InputError("engine-busy", "DCCLNet is still at work. Let it finish, or cancel it, first.")

    def _inspect_environment(self) -> TaskGenerator[None]:
        self.task_runner.set_progress(_INSPECTION_TEXT)
        yield from self._environment.inspect()

    def _install_dependencies(self, bundle_directory: Path | None) -> TaskGenerator[None]:
        # Decided before the new inspection, so that torch is replaced only if the confirmed prompt said so.
        should_replace_torch = can_replace_torch(self.environment_info, bundle_directory)
        self._environment.is_installing = True
        try:
            yield from self._inspect_environment()
            if self.environment_info and (self.missing_packages or should_replace_torch):
                try:
                    yield from self._installer.install_packages(self.environment_info, bundle_directory)
                except EngineError:
                    yield from self._inspect_environment()  # some of the packages may have been installed
                    raise
                yield from self._inspect_environment()
        finally:
            self._environment.is_installing = False
        if not self.has_weights:
            yield from self._install_weights(bundle_directory)

    def _install_weights(self, bundle_directory: Path | None) -> TaskGenerator[None]:
        try:
            yield from self._installer.install_weights(bundle_directory)
        except EngineError as error:
            failure = StatusMessage.from_exception(error)
            if MOBILENET_WEIGHTS in self._missing_weights:
                consequence = "Training works without them, but less well."
            else:
                consequence = "Only cross teaching needs them."
            self.message = StatusMessage(f"{failure.text} {consequence}", "warning", failure.log_path)

    def _download_bundle(self, bundle_directory: Path) -> TaskGenerator[None]:
        yield from self._installer.download_offline_bundle(bundle_directory)
        text = f"Copy {bundle_directory} to the other computer, and choose Install from folder there."
        self.message = StatusMessage(text, "good")

    def _describe_unused_gpu(self, gpu: dict[str, Any], torch_backend: str | None) -> str:
        return _UNUSED_GPU_TEMPLATES[gpu["obstacle"]].format(
            name=gpu["name"] or "GPU",
            remark=gpu["remark"],
            backend=torch_backend,
            hint=_EXTERNAL_TORCH_HINT if self.engine.external_python else _BUNDLED_TORCH_HINT,
        )


def _find_interpreter(text: str) -> Path:
    for relative_path in _INTERPRETER_PATHS:
        path = Path(text).expanduser() / relative_path
        if path.is_file():
            return path.absolute()
    raise InputError(
        "python-not-found", "There is no Python at {path}. Choose its python or python.exe file.", path=text
    )
