"""Version comparison, with and without an installed `packaging`."""

import json
import sys
from importlib import metadata

import pytest

from dcclnet_core.utils.requirements import is_requirement_satisfied, pin_if_satisfied, read_requirements

from support import run_python


@pytest.mark.parametrize("has_packaging", [True, False])
@pytest.mark.parametrize(
    ("installed_version", "expected"),
    [
        ("2.6.0", True),
        ("2.10.0", True),
        ("2.6.0+cu126", True),
        ("2.7.0.dev1", True),
        ("2.6.0rc1", True),
        ("2.6.0a0+git1234", True),
        ("2.5.1+cu126", False),
        ("unknown", False),
    ],
)
def test_only_release_numbers_are_compared(monkeypatch, has_packaging, installed_version, expected):
    if not has_packaging:
        pytest.importorskip("pip")
        for module_name in ("packaging.requirements", "packaging.version"):
            monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr(metadata, "version", lambda name: installed_version)
    assert is_requirement_satisfied("torch>=2.6") is expected
    assert pin_if_satisfied("torch>=2.6") == (f"torch=={installed_version}" if expected else "torch>=2.6")


def test_inspect_job_reports_all_requirements_missing_without_site_packages():
    script = (
        "import json; from dcclnet_core.service.dispatcher import dispatch_request;"
        "print(json.dumps(dispatch_request('inspect', {}, print)))"
    )
    exit_status, output = run_python("-S", "-c", script)
    assert exit_status == 0
    assert json.loads(output)["result"]["missing"] == read_requirements()
