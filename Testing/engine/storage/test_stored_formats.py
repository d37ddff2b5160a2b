"""Backward compatibility. Each `stored/version*` directory is a run on phantoms 0 to 3, stopped at step 190."""

import json
import shutil

import pytest

from dcclnet_core import api
from dcclnet_core.data.synthetic import write_phantom
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory

from support import REPOSITORY_ROOT

pytestmark = pytest.mark.parametrize(
    "stored_run", [REPOSITORY_ROOT / "Testing" / "stored" / f"version{version}" for version in "12345"], ids="12345"
)


def compute_phantom_dice(model, directory):
    api.segment(model, write_phantom(30, directory / "new", directory / "references"), out=directory / "results")
    return api.evaluate(directory / "results", directory / "references").mean.dice


def test_stored_model_segments(stored_run, tmp_path):
    assert compute_phantom_dice(stored_run / "model.safetensors", tmp_path) > 0.9


def test_scan_header_migrates_to_labelled_before_version5(stored_run, tmp_path):
    run = RunDirectory(shutil.copytree(stored_run, tmp_path / "run"))
    scan_headers = {case.options.scan_header for case in RunConfig.load_metadata(run).dataset.cases}
    assert scan_headers == {None if stored_run.name >= "version5" else "labelled"}


def test_stored_run_resumes(stored_run, tmp_path):
    for seed in range(4):
        write_phantom(seed, tmp_path / "scans", tmp_path / "labels" if seed < 2 else None)
    run = shutil.copytree(stored_run, tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace("DATA", json.dumps(str(tmp_path))[1:-1]))
    (run / "events.jsonl").touch()
    events = []
    assert api.resume(run, on_event=events.append).steps == 200
    assert [event.details["step"] for event in events if event.kind == "resumed"] == [190]
    assert compute_phantom_dice(run, tmp_path) > 0.9
