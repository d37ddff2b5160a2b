"""Errors and findings keep their code and parameters, from the raise statement to Slicer's process."""

import ast
import copy
import json
import pickle
import re
from pathlib import Path
from string import Formatter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core import api
from dcclnet_core.errors import AmbiguousInputError, InputError
from dcclnet_core.messages import Message, attach_templates, join_messages, render_message, restore_messages
from dcclnet_core.schemas.error_hints import ErrorHint

from support import REPOSITORY_ROOT

SOURCE_PATHS = [path for name in ("dcclnet_core", "DCCLNetSlicer") for path in (REPOSITORY_ROOT / name).rglob("*.py")]
CODED_ERROR_NAMES = {"EngineError", "InputError", "AmbiguousInputError", "DownloadError"}


def round_trip_json(record):
    return restore_messages(json.loads(json.dumps(attach_templates(record), allow_nan=False)))


def find_template_calls():
    """Yield (location, code node or None, template node, keywords) for each call that formats a template."""
    for path in SOURCE_PATHS:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
                continue
            location = f"{path.relative_to(REPOSITORY_ROOT)}:{node.lineno}"
            if node.func.id in CODED_ERROR_NAMES:
                yield location, node.args[0], node.args[1], node.keywords
            elif node.func.id == "Message" and path != REPOSITORY_ROOT / "dcclnet_core" / "messages.py":
                yield location, None, node.args[0], node.keywords


@given(st.text(), st.text(min_size=1))
def test_user_text_is_never_interpreted_as_a_template(name, display_name):
    path = Path("/scans") / f"{{{name}}}"
    cause = InputError("unreadable-scan", "Cannot read {path}. {hint}", path=path, hint=ErrorHint.RESUME_TRAINING)
    message = join_messages(" ", [Message("Case {name}:", name=f"x{name}"), cause])

    (restored,) = round_trip_json({"findings": [{"message": message}]})["findings"]

    assert restored["message"] == f"Case x{name}: Cannot read {path}. Continue with --resume."
    rendered = render_message(restored["message"], {"RESUME_TRAINING": "Press Resume."}, {path: display_name})
    assert rendered == f"Case x{name}: Cannot read {display_name}. Press Resume."


def test_rendering_replaces_parameters_and_not_matching_text():
    message = Message("/a and {path}: {text}", path=Path("/a"), text=ErrorHint.RESUME_TRAINING.value)
    rendered = render_message(message, {"RESUME_TRAINING": "Press Resume."}, {Path("/a"): "CT"})
    assert rendered == "/a and CT: Continue with --resume."


def test_numeric_parameters_keep_their_format_through_json():
    message = Message(
        "{count:,} voxels of {size:.1f} x {gap:g} mm", count=np.int64(12345), size=np.float32(0.7), gap=np.nan
    )
    assert render_message(round_trip_json({"error": message})["error"], {}) == "12,345 voxels of 0.7 x nan mm"


def test_data_with_the_text_of_a_message_keeps_its_value():
    path = Path("/scans/{a}.nrrd")
    record = round_trip_json({"message": Message("{path}", path=path), "image": str(path), "digests": {str(path): 1}})
    assert record == {"message": str(path), "image": str(path), "digests": {str(path): 1}}
    assert Path(record["image"]) == path
    assert round_trip_json(record) == record


def test_unknown_hint_code_keeps_its_text():
    template = {"template": "{hint}", "parameters": {"hint": {"hint": "FROM_ANOTHER_VERSION", "text": "Retry."}}}
    message = restore_messages({"error": "Retry.", "templates": {"Retry.": template}})["error"]
    assert render_message(message, {"RESUME_TRAINING": "Press Resume."}) == "Retry."


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
def test_error_survives_copying_and_pickling(clone):
    error = clone(AmbiguousInputError("modality", "Is {path} CT?", ("modality=ct",), path=Path("{a}")))
    assert isinstance(error, AmbiguousInputError)
    assert (error.code, error.choices, str(error)) == ("modality", ("modality=ct",), "Is {a} CT?")
    assert error.parameters == {"path": Path("{a}")}


def test_api_error_names_the_offending_path(tmp_path):
    with pytest.raises(api.InputError) as raised:
        api.check(tmp_path / "missing")
    assert raised.value.code
    assert tmp_path / "missing" in raised.value.parameters.values()


def test_every_call_site_has_a_code_and_a_template_that_matches_its_parameters():
    """Most error paths are too rare for a test of their own, and a wrong field name would only fail on them."""
    calls = list(find_template_calls())
    assert len(calls) > 200
    for location, code, template, keywords in calls:
        if isinstance(code, ast.Constant):
            assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code.value), location
        assert not isinstance(template, ast.JoinedStr | ast.BinOp), location
        if isinstance(template, ast.Constant) and all(keyword.arg for keyword in keywords):
            fields = [field for field in Formatter().parse(template.value) if field[1] is not None]
            assert {name for _, name, _, _ in fields} <= {keyword.arg for keyword in keywords}, location
            assert not any(conversion for *_, conversion in fields), location
