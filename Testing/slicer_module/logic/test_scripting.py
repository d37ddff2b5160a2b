"""`DCCLNetSlicerLogic` as a scripting interface, with the real engine in a subprocess."""

import re
import sys

import numpy as np
import pytest
import slicer

from dcclnet_core.data.synthetic import create_phantom, write_phantom
from dcclnet_core.errors import EngineError, InputError
from DCCLNetSlicerLib.logic.run_store import RunState
from DCCLNetSlicerLib.scene import nodes

from harness import scenes
from harness.application import qt
from harness.table import LIVER_AND_SPLEEN_MASKS, add_labeled_scan
from harness.user import load_module
from support import REPOSITORY_ROOT, TINY_SETTINGS, run_python


@pytest.fixture
def logic():
    logic = load_module().DCCLNetSlicerLogic()
    yield logic
    logic.cancel_training()
    logic.close()


def test_documented_example_runs_without_widget(tmp_path, monkeypatch, capsys, caplog):
    manual = (REPOSITORY_ROOT / "docs" / "slicer.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.setitem(sys.modules, "DCCLNetSlicer", load_module())
    volumes = scenes.load_phantoms(tmp_path, labeled_seeds=[0, 1], unlabeled_seeds=[2])
    namespace = {"TINY_SETTINGS": TINY_SETTINGS}
    assert example.count("minutes=2") == 1
    try:
        exec(example.replace("minutes=2", "steps=2, settings=TINY_SETTINGS"), namespace)
    finally:
        namespace["logic"].close()

    run = namespace["run"]
    assert run.state is RunState.FINISHED and run.load_result().steps == 2
    assert nodes.get_reference_volume(namespace["segmentation_node"]) is volumes[2]
    assert "phantom02 result" in capsys.readouterr().out
    assert "is undertrained" in caplog.text


def test_manual_lists_every_public_method():
    manual = (REPOSITORY_ROOT / "docs" / "slicer.md").read_text(encoding="utf-8")
    members = vars(load_module().DCCLNetSlicerLogic)
    method_names = {name for name, member in members.items() if callable(member) and not name.startswith("_")}
    assert set(re.findall(r"^\| `(\w+)\(", manual, re.MULTILINE)) == method_names


def test_add_case_adds_or_updates_one_row(logic):
    scan, segmentation = add_labeled_scan("a")
    add_labeled_scan("b")
    assert logic.add_case(scan) == ("a", "a", "unlabelled", scan, None)
    assert logic.add_case(scan, segmentation).role == "labelled"
    logic.add_case(scan, role="test", patient="P1")
    assert logic.list_cases() == [("a", "P1", "test", scan, segmentation)]


def test_invalid_calls_raise_input_error_and_add_no_case(logic):
    scan, segmentation = add_labeled_scan("a")
    cine, _ = scenes.add_cine([np.ones((2, 2, 2), np.int16)] * 2)
    for call, code in (
        (lambda: logic.add_case(segmentation), "invalid-volume-node"),
        (lambda: logic.add_case(cine), "volume-is-sequence"),
        (lambda: logic.add_case(scan, "a outline"), "invalid-segmentation-node"),
        (lambda: logic.add_case(scan, role="train"), "invalid-option"),
        (lambda: logic.add_case(scan, patient=7), "invalid-option"),
        (lambda: logic.add_cases_from_directory(None), "invalid-option"),
        (lambda: logic.train(minutes=float("inf")), "invalid-option"),
        (lambda: logic.train(seed="1"), "invalid-option"),
        (lambda: logic.train(settings="size=64"), "invalid-option"),
        (lambda: logic.wait_for_training(None), "invalid-option"),
        (lambda: logic.resume_training("run"), "invalid-option"),
        (lambda: logic.segment(scan, model=3), "invalid-option"),
        (lambda: logic.segment(scan, device=None), "invalid-option"),
        (lambda: logic.resolve_finding("modality=ct"), "unknown-choice"),
        (lambda: logic.segment(None), "invalid-volume-node"),
        (lambda: logic.segment(scan), "no-model"),
        (logic.check_cases, "no-cases"),
        (logic.train, "no-cases"),
    ):
        with pytest.raises(InputError) as raised:
            call()
        assert raised.value.code == code
    assert logic.list_cases() == []


def test_check_raises_if_scene_is_closed_meanwhile(logic):
    logic.add_case(*add_labeled_scan("a"))
    qt.QTimer.singleShot(0, slicer.mrmlScene.Clear)
    with pytest.raises(InputError) as raised:
        logic.check_cases()
    assert raised.value.code == "no-cases"


def test_train_accepts_numpy_values_and_relative_paths_and_failed_run_can_be_deleted(logic, tmp_path, monkeypatch):
    logic.add_case(*add_labeled_scan("a"))
    monkeypatch.chdir(tmp_path)
    settings = TINY_SETTINGS | {"widths": np.array([4, 8]), "vit": True, "vit_weights": "missing.pth"}
    logic.add_case(add_labeled_scan("b", None)[0])
    with pytest.raises(EngineError) as raised:
        logic.train(steps=np.int64(2), seed=np.int64(3), settings=settings)
    assert raised.value.code == "weights-not-found" and str(tmp_path / "missing.pth") in raised.value.message
    (run,) = logic.list_runs()
    logic.delete_run(run)
    assert logic.list_runs() == [] and not run.path.exists()


def test_equivalent_workspace_paths_share_session(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    logics = [load_module().DCCLNetSlicerLogic(path) for path in ("~/workspace", tmp_path / "bin" / ".." / "workspace")]
    assert logics[0].session is logics[1].session
    assert logics[0].session.workspace.root_directory == tmp_path / "workspace"
    for logic in logics:
        logic.close()


def test_logic_remains_usable_after_close_and_reload_without_affecting_panels(open_module):
    user = open_module()
    logic = user.widget.logic
    session = logic.session
    temporary_directory = session.workspace.create_temporary_directory()
    logic.close()
    assert temporary_directory.exists() and logic.session is session
    user.quit()
    assert not temporary_directory.exists()

    reloaded_user = open_module()
    assert logic.session is reloaded_user.widget.logic.session is not session
    logic.close()


def test_temporary_files_are_deleted_at_exit_without_close(tmp_path):
    script = f"""
import sys
from pathlib import Path
sys.path.insert(0, {str(REPOSITORY_ROOT / "Testing")!r})
from harness import application, user
application.start_application(Path(sys.argv[1]))
logic = user.load_module().DCCLNetSlicerLogic(sys.argv[1])
logic.session.workspace.create_temporary_directory()
"""
    status, output = run_python("-c", script, tmp_path)
    assert status == 0, output
    assert not any((tmp_path / "work").iterdir())


def test_refused_training_raises_with_open_panel_and_finding_can_be_resolved(user, logic):
    add_labeled_scan("a")
    add_labeled_scan("b", {"liver": LIVER_AND_SPLEEN_MASKS["liver"]})
    logic.add_cases_from_scene()
    with pytest.raises(InputError, match="has no spleen") as raised:
        logic.train(steps=1, settings=TINY_SETTINGS)
    assert (raised.value.code, raised.value.parameters["finding_code"]) == ("invalid-dataset", "missing-structure")
    assert logic.list_runs() == [] and not logic.check_cases().can_train
    assert logic.resolve_finding("missing_structures=absent").can_train
    user.wait_until_idle()
    assert [row[-1] for row in user.get_table_rows()] == ["OK", "OK"]


def test_background_run_appears_in_panel_and_can_be_stopped_resumed_and_canceled(user, logic, tmp_path, monkeypatch):
    write_phantom(0, tmp_path / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    (case,) = logic.add_cases_from_directory("data")
    run = logic.train(steps=100_000, settings=TINY_SETTINGS, seed=3, device="cpu", wait=False)
    assert run.state is RunState.RUNNING and case.volume_node is None
    with pytest.raises(InputError, match="is running"):
        logic.train(steps=1)
    with pytest.raises(InputError, match="is training"):
        logic.delete_run(run)
    user.wait_until(lambda: user.controller.train_presenter.selected_run is run and user.get_table_rows())
    assert logic.stop_training(run).state is RunState.STOPPED and run.has_model

    logic.resume_training(run, wait=False)
    qt.QTimer.singleShot(0, logic.cancel_training)  # fires only if the blocking call processes events
    with pytest.raises(EngineError) as raised:
        logic.wait_for_training(run)
    assert raised.value.code == "training-cancelled"


def test_segment_returns_new_node_or_raises_reason(logic, trained_run, tmp_path):
    scan = scenes.load_volume(write_phantom(7, tmp_path, None))
    result_node = logic.segment(scan, model=trained_run.model, device="cpu")
    assert scenes.sample_segment_masks(result_node, scan)["organ"].any()

    blank_scan = scenes.add_volume(np.zeros((4, 5, 6), np.int16), "blank")
    headerless_scan = slicer.util.addVolumeFromArray(create_phantom(7)[0], name="headerless")
    for volume_node, code in ((blank_scan, "scan-not-segmented"), (headerless_scan, "scan-header")):
        with pytest.raises(InputError) as raised:
            logic.segment(volume_node, model=trained_run.model, device="cpu")
        assert raised.value.code == code
    assert logic.segment(headerless_scan, model=trained_run.model, scan_header="labelled") is not result_node

    with pytest.raises(EngineError, match=r"missing\.safetensors") as raised:
        logic.segment(scan, model=tmp_path / "missing.safetensors")
    assert raised.value.log_path.exists() and raised.value.parameters
