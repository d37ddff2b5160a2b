"""Request loop of the engine subprocess: maps each job name to a function and writes its result or error."""

import logging
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from dcclnet_core.cli.console import print_line
from dcclnet_core.errors import EngineError, translate_exceptions
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.job_directory import IDLE_TIMEOUT_SECONDS, JobDirectory
from dcclnet_core.utils.atomic_io import append_json_line
from dcclnet_core.utils.file_lock import is_lock_held
from dcclnet_core.utils.garbage_collection import configure_garbage_collector

# The subprocess configures no handler, so errors go to standard error, which Slicer redirects to `output.log`.
_LOGGER = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class JobHandler:
    """The function that executes a job. It is named as text, because its module may import missing packages."""

    module_name: str
    """A module of `dcclnet_core.service`."""
    function_name: str
    parameter_names: Mapping[str, str] = field(default_factory=dict)
    """The function's parameter for each key of the request's `arguments` that has a different name."""


JOB_HANDLERS = {
    "inspect": JobHandler("environment", "inspect_environment"),
    "create_environment": JobHandler("environment", "create_environment", {"folder": "environment_directory"}),
    "reach": JobHandler(
        "pip_installer",
        "check_connection",
        {"what": "resource_name", "address": "url", "directory": "certificate_directory"},
    ),
    "install": JobHandler(
        "pip_installer",
        "install_requirements",
        {"constraints": "constraints_path", "wheels": "wheel_directory", "torch_index": "torch_index_url"},
    ),
    "download_wheels": JobHandler(
        "pip_installer",
        "download_wheels",
        {"constraints": "constraints_path", "out": "output_directory", "torch_index": "torch_index_prefix"},
    ),
    "fetch_weights": JobHandler(
        "weights_download", "fetch_weights", {"out": "output_directory", "source": "source_directory"}
    ),
    "list_folder": JobHandler("data_jobs", "discover_cases", {"folder": "data_directory", "labels": "labels_path"}),
    "propose": JobHandler("data_jobs", "propose_series", {"labelled": "labeled_sources"}),
    "check": JobHandler("data_jobs", "check_cases", {"project": "project_directory"}),
    "export": JobHandler("data_jobs", "export_cases", {"out": "output_directory", "project": "project_directory"}),
    "convert": JobHandler(
        "data_jobs",
        "convert_case",
        {"wants_scan": "include_scan", "label": "label_path", "rules": "label_options", "out": "output_directory"},
    ),
    "make_samples": JobHandler("data_jobs", "create_sample_cases", {"out": "output_directory"}),
    "train": JobHandler("training_jobs", "train_model", {"out": "run_directory", "weights": "weights_paths"}),
    "resume": JobHandler("training_jobs", "resume_training", {"out": "run_directory"}),
    "segment": JobHandler("inference_jobs", "segment_scans", {"model": "model_path", "results": "scan_output_pairs"}),
    "review": JobHandler("review_jobs", "build_review_queue", {"run": "run_directory"}),
    "suggest": JobHandler("review_jobs", "suggest_scans", {"project": "project_directory"}),
    "assess": JobHandler("review_jobs", "assess_run", {"run": "run_directory"}),
    "measure": JobHandler("review_jobs", "measure_cases"),
}
"""The handler of each `job` in `request.json`. Job names and argument keys are a stored format and must not change."""


def serve_requests(job_path: Path) -> None:
    """Execute the request in a job directory, and further requests while the client holds the keepalive lock.

    Args:
        job_path: A job directory that contains `request.json`.

    Raises:
        InputError: Another process serves the directory, or a request has a newer protocol version.
    """
    configure_garbage_collector()
    job_directory = JobDirectory(job_path)

    def on_event(event: Event) -> None:
        print_line(event.message)
        append_json_line(job_directory.events_path, event.to_json())

    with job_directory.acquire_worker_lock():
        while True:
            job_name, arguments = job_directory.read_request()
            response = dispatch_request(job_name, arguments, on_event)
            # The process exits after a failure, which may have made the GPU unusable.
            if "result" in response and is_lock_held(job_directory.keepalive_lock_path):
                with suppress(PermissionError):  # a virus scanner may have the file open
                    job_directory.request_path.unlink()
            accepts_next_request = not job_directory.request_path.exists()
            job_directory.write_response(response)
            if not (accepts_next_request and _wait_for_request(job_directory)):
                return


def dispatch_request(job_name: str, arguments: dict[str, Any], on_event: EventCallback) -> dict[str, Any]:
    """Execute one job, and convert any exception to a response.

    Args:
        job_name: A key of `JOB_HANDLERS`.
        arguments: The request's arguments, by their stored keys.
        on_event: Receives the job's events.

    Returns:
        The content of `answer.json`: `result` on success, or the `error` message and its `code` on failure.
    """
    try:
        with translate_exceptions():
            handler = JOB_HANDLERS[job_name]
            run_job = getattr(import_module(f"dcclnet_core.service.{handler.module_name}"), handler.function_name)
            keywords = {handler.parameter_names.get(key, key): value for key, value in arguments.items()}
            return {"result": run_job(on_event, **keywords)}
    except Exception as error:
        _LOGGER.error("%s", traceback.format_exc().rstrip("\n"))
        engine_error = _convert_to_engine_error(error)
        return {"error": engine_error.message, "code": engine_error.code}


def _wait_for_request(job_directory: JobDirectory) -> bool:
    """Return True when a request arrives, and False on timeout or when the keepalive lock is released."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while time.monotonic() < deadline and is_lock_held(job_directory.keepalive_lock_path):
        if job_directory.request_path.exists():
            return True
        time.sleep(_POLL_INTERVAL_SECONDS)
    return False


def _convert_to_engine_error(error: Exception) -> EngineError:
    if isinstance(error, EngineError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return EngineError(
            "package-missing", "DCCLNet is not set up yet: the package {package} is missing.", package=error.name
        )
    return EngineError(
        "internal-error",
        "DCCLNet failed with an unexpected error ({error_type}: {cause}).",
        error_type=type(error).__name__,
        cause=error,
    )
