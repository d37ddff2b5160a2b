"""The format and isolation of `train.log`."""

import logging
import re

import pytest

from dcclnet_core.storage.run_directory import RunDirectory

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


def test_log_has_timestamps_and_escapes_unencodable_text(tmp_path):
    run = RunDirectory(tmp_path)
    run.append_to_log("100% of é\udcff")
    run.append_to_log("first\nsecond\n")
    text = re.sub(TIMESTAMP_PATTERN, "TIME", run.log_path.read_text(encoding="utf-8"))
    assert text == "TIME 100% of é\\udcff\nTIME first\nsecond\n\n"


def test_log_is_independent_of_other_runs_and_logging_configuration(tmp_path, caplog):
    runs = [RunDirectory(tmp_path / name) for name in ("first", "second")]
    caplog.set_level(logging.DEBUG)
    for run in runs:
        run.path.mkdir()
        run.append_to_log(run.path.name)
    assert [run.log_path.read_text().split()[2:] for run in runs] == [["first"], ["second"]]
    assert not caplog.records


def test_log_is_reopened_for_each_record(tmp_path):
    run = RunDirectory(tmp_path)
    run.append_to_log("first")
    run.log_path.unlink()
    run.append_to_log("second")
    assert run.log_path.read_text().split()[2:] == ["second"]


def test_write_error_propagates(tmp_path, monkeypatch, capsys):
    def raise_write_error(handler):
        raise OSError("write failed")

    monkeypatch.setattr(logging.FileHandler, "flush", raise_write_error)
    with pytest.raises(OSError, match="write failed"):
        RunDirectory(tmp_path).append_to_log("text")
    assert not capsys.readouterr().err


def test_log_path_with_parent_component_follows_symbolic_link(tmp_path):
    for name in ("scans", "run"):
        (tmp_path / "study" / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "study" / "scans")
    RunDirectory(tmp_path / "link" / ".." / "run").append_to_log("text")
    assert (tmp_path / "study" / "run" / "train.log").is_file()
