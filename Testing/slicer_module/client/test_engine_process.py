"""Conversion of failed job responses to `JobFailedError`."""

import pytest

from dcclnet_core.messages import Message
from dcclnet_core.schemas.error_hints import ErrorHint
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.client.engine_process import EngineProcess, JobFailedError


def read_error(job_directory, response):
    process = EngineProcess(job_directory)
    process.job_directory.write_response(response)
    with pytest.raises(JobFailedError) as exception_info:
        process.read_result()
    assert exception_info.value.log_path == process.job_directory.log_path
    return exception_info.value


def test_read_result_preserves_error_code_and_parameters(tmp_path):
    path = tmp_path / "scan.nrrd"
    message = Message("{path} has no label. {hint}", path=path, hint=ErrorHint.RESUME_TRAINING)
    error = read_error(tmp_path, {"error": message, "code": "label-missing"})
    assert error.code == "label-missing"
    assert error.parameters["path"] == str(path)
    assert format_engine_message(error.message, {path: "CT"}) == "\u201cCT\u201d has no label. Press Resume."


def test_read_result_accepts_plain_text_response_without_code(tmp_path):
    error = read_error(tmp_path, {"error": "Unexpected {braces}."})
    assert (error.code, str(error)) == ("job-failed", "Unexpected {braces}.")
