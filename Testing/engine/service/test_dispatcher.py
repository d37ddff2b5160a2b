"""The request loop, the job table and error responses."""

import inspect
import threading
import time
from contextlib import ExitStack
from importlib import import_module

import pytest

from dcclnet_core.schemas.events import ignore_event
from dcclnet_core.service import dispatcher, environment
from dcclnet_core.storage.job_directory import JobDirectory
from dcclnet_core.utils.file_lock import acquire_file_lock

from support import run_python


@pytest.mark.parametrize("exit_cause", ["idle-timeout", "keepalive-released", "failure"])
def test_persistent_worker_serves_each_request_once_and_exits(tmp_path, monkeypatch, exit_cause):
    job_directory = JobDirectory(tmp_path)
    dispatched_jobs = []

    def echo_arguments(job_name, arguments, on_event):
        dispatched_jobs.append(job_name)
        return arguments

    monkeypatch.setattr(dispatcher, "configure_garbage_collector", lambda: None)
    monkeypatch.setattr(dispatcher, "dispatch_request", echo_arguments)
    worker = threading.Thread(target=dispatcher.serve_requests, args=[tmp_path], daemon=True)

    def send_request(job_name, expected_response):
        job_directory.write_request(job_name, expected_response)
        if not dispatched_jobs:
            worker.start()
        while not job_directory.response_path.exists() and worker.is_alive():
            time.sleep(0.01)
        assert job_directory.read_response().items() >= expected_response.items()

    with ExitStack() as keepalive:
        keepalive.enter_context(acquire_file_lock(job_directory.keepalive_lock_path, error_message=""))
        send_request("first", {"result": 1})
        time.sleep(0.1)
        if exit_cause == "idle-timeout":
            monkeypatch.setattr(dispatcher, "IDLE_TIMEOUT_SECONDS", 0.1)
        send_request("second", {"error": "failed"} if exit_cause == "failure" else {"result": 2})
        if exit_cause == "keepalive-released":
            keepalive.close()
        worker.join(10)
    assert dispatched_jobs == ["first", "second"]
    assert not worker.is_alive()


@pytest.mark.parametrize("job_name", dispatcher.JOB_HANDLERS)
def test_job_handler_names_an_existing_function_and_its_parameters(job_name):
    handler = dispatcher.JOB_HANDLERS[job_name]
    function = getattr(import_module(f"dcclnet_core.service.{handler.module_name}"), handler.function_name)
    assert set(handler.parameter_names.values()) <= inspect.signature(function).parameters.keys()


def test_error_response_keeps_code_and_parameters_through_json(tmp_path):
    model_path = str(tmp_path / "{missing}.safetensors")
    job_directory = JobDirectory(tmp_path)
    arguments = {"model": model_path, "results": [], "device": "cpu"}
    job_directory.write_response(dispatcher.dispatch_request("segment", arguments, ignore_event))
    response = job_directory.read_response()
    assert response["code"] == "model-not-found"
    assert response["error"].parameters["path"] == model_path


@pytest.mark.parametrize(
    ("error", "expected_code"), [(ModuleNotFoundError(name="torch"), "package-missing"), (KeyError(), "internal-error")]
)
def test_unexpected_exception_gets_a_code(monkeypatch, error, expected_code):
    def raise_error(on_event):
        raise error

    monkeypatch.setattr(environment, "inspect_environment", raise_error)
    assert dispatcher.dispatch_request("inspect", {}, ignore_event)["code"] == expected_code


def test_failed_job_prints_traceback_without_configuring_root_logger():
    script = (
        "import logging; from dcclnet_core.service.dispatcher import dispatch_request;"
        "dispatch_request('unknown', {}, print); assert not logging.root.handlers"
    )
    exit_status, output = run_python("-c", script)
    assert exit_status == 0
    assert output.startswith("Traceback") and output.rstrip().endswith("KeyError: 'unknown'")
