"""Jobs that inspect the Python environment (missing packages, training device) and create a virtual environment."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from dcclnet_core.errors import EngineError
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.service.torch_build import GpuInfo, diagnose_unused_gpu, parse_version, query_gpus, select_backend
from dcclnet_core.utils.requirements import is_requirement_satisfied, read_requirements

_IMPORT_CHECK_MODULES = ("workflows.build_trainer", "networks.pretrained", "evaluation.evaluator")


def inspect_environment(on_event: EventCallback) -> dict[str, Any]:
    """Describe this Python environment. The job requires no installed package.

    Args:
        on_event: Unused.

    Returns:
        `missing`, the unsatisfied requirements; `isolated`, whether this is a virtual or conda environment;
        `torch_backend`, the result of `select_backend`; and `device`, which is None while a requirement is missing.

    Raises:
        EngineError: The requirements are installed, but cannot be imported or cannot compute on the CPU.
    """
    missing_requirements = [
        requirement for requirement in read_requirements() if not is_requirement_satisfied(requirement)
    ]
    is_isolated = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    gpus = query_gpus()
    return {
        "missing": missing_requirements,
        "isolated": is_isolated,
        "torch_backend": select_backend(gpus),
        "device": None if missing_requirements else _describe_device(gpus),
    }


def _describe_device(gpus: list[GpuInfo]) -> dict[str, Any]:
    try:
        for module_name in _IMPORT_CHECK_MODULES:
            import_module(f"dcclnet_core.{module_name}")
    except Exception as error:  # a broken installation can raise any exception
        raise EngineError(
            "package-import-failed",
            "The packages are installed, but do not load ({error_type}: {cause}).",
            error_type=type(error).__name__,
            cause=error,
        ) from error
    import torch

    from dcclnet_core.runtime.device import find_device_error, select_runtime

    if device_error := find_device_error(torch.device("cpu")):
        raise EngineError("torch-unusable", "PyTorch is installed, but cannot compute: {cause}.", cause=device_error)
    runtime = select_runtime()
    device_choices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        device_choices.append("mps")
    unused_gpu_name = gpus[0].name if gpus and runtime.device.type == "cpu" else None
    unused_gpu = None
    if unused_gpu_name or runtime.fallback_reason:
        cuda_version = parse_version(torch.version.cuda or "")
        diagnosis = diagnose_unused_gpu(gpus, cuda_version, has_probe_failed=bool(runtime.fallback_reason))
        unused_gpu = {"name": unused_gpu_name, "obstacle": diagnosis, "remark": runtime.fallback_reason}
    return {
        "kind": runtime.device.type,
        "name": runtime.device_name,
        "choices": device_choices,
        "unused_card": unused_gpu,
    }


def create_environment(on_event: EventCallback, *, environment_directory: str) -> str:
    """Create a virtual environment with pip, so that installing the requirements does not modify this Python.

    Args:
        on_event: Receives a progress event.
        environment_directory: The environment's directory. Any existing content is deleted.

    Returns:
        The path of the environment's interpreter.

    Raises:
        EngineError: This Python cannot install pip into an environment.
    """
    import venv  # Slicer's Python may lack this module

    on_event(Event("progress", "Making a Python environment for DCCLNet."))
    builder = venv.EnvBuilder(with_pip=True, symlinks=sys.platform != "win32", clear=True)
    try:
        builder.create(environment_directory)
    except (subprocess.CalledProcessError, SystemExit) as error:  # Debian's Python exits without its venv package
        raise EngineError(
            "environment-creation-failed",
            "The Python at {path} cannot create a virtual environment with pip. Choose another Python.",
            path=sys.executable,
        ) from error
    return str(Path(environment_directory, "Scripts/python.exe" if sys.platform == "win32" else "bin/python"))
