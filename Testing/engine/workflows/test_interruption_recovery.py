import errno
import signal
import sys
from pathlib import Path

import h5py
import pytest
import torch

from dcclnet_core import api
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.train_step import TrainStep
from dcclnet_core.utils.atomic_io import read_json_lines

from support import TINY_CLI_OPTIONS, TINY_SETTINGS, run_python, snapshot_directory, start_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

# Trains with a checkpoint after every step, and exits without cleanup at the given call of a function.
KILLED_RUN_SCRIPT = """
import os, sys
from pkgutil import resolve_name
from dcclnet_core import train
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.callbacks.preview import PreviewWriter

owner, name, countdown = resolve_name(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]
original = getattr(owner, name)
def call_or_exit(*args, **kwargs):
    countdown[0] -= 1
    return original(*args, **kwargs) if countdown[0] else os._exit(9)
setattr(owner, name, call_or_exit)
Budget.is_checkpoint_due = lambda *_: True
PreviewWriter._write_image = lambda *_: None  # previews depend on timing, and would change the call count
train.main(sys.argv[4:])
"""


@pytest.fixture(scope="module")
def expected_model_bytes(phantom_dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted") / "run"
    return api.train(phantom_dataset, out=out, steps=30, settings=TINY_SETTINGS, device="cpu").model.read_bytes()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def call_before_step(monkeypatch):
    """Checkpoint after every step, and return a function that schedules a one-time action before a step."""
    actions, original = {}, TrainStep.run

    def run_with_action(train_step, batch, step, progress):
        actions.pop(step, lambda train_step: None)(train_step)
        return original(train_step, batch, step, progress)

    monkeypatch.setattr(TrainStep, "run", run_with_action)
    monkeypatch.setattr(Budget, "is_checkpoint_due", lambda *_: True)
    return actions.__setitem__


@pytest.fixture
def stopped_result(train_tiny_model, run, call_before_step, mutable_phantom_dataset):
    call_before_step(12, lambda _: (run / "stop").touch())
    return train_tiny_model(data=mutable_phantom_dataset)


@pytest.mark.parametrize(
    ("owner", "name", "call", "resumed_step"),
    [
        pytest.param("dcclnet_core.data.checks.dataset_checks", "summarize_case", 3, None, id="reading"),
        pytest.param("dcclnet_core.data.cache", "write_bytes_atomically", 3, None, id="caching"),
        pytest.param("dcclnet_core.training.train_step:TrainStep", "run", 14, 13, id="stepping"),
        pytest.param("dcclnet_core.training.validator:Validator", "compute_mean_dice", 2, 18, id="validating"),
        pytest.param("pathlib:Path", "replace", 25, 5, id="between-checkpoint-files"),
        pytest.param("dcclnet_core.storage.training_result:TrainingResult", "save", 1, 30, id="finishing"),
    ],
)
def test_killed_run_resumes_to_the_same_model(
    phantom_dataset, run, expected_model_bytes, owner, name, call, resumed_step
):
    status, output = run_python(
        "-c", KILLED_RUN_SCRIPT, owner, name, call, phantom_dataset, "--out", run, "--steps", 30, *TINY_CLI_OPTIONS
    )
    assert status == 9, output
    events = []
    assert api.resume(run, on_event=events.append).model.read_bytes() == expected_model_bytes
    assert next((event.details["step"] for event in events if event.kind == "resumed"), None) == resumed_step


def test_stop_file_leaves_a_usable_model_and_resume_is_exact(stopped_result, run, expected_model_bytes):
    assert (stopped_result.finished, stopped_result.steps, load_model(run).training_metadata["steps"]) == (
        False,
        13,
        13,
    )
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count + 1)
    try:
        assert api.resume(run).model.read_bytes() == expected_model_bytes
    finally:
        torch.set_num_threads(thread_count)


def test_resume_counts_elapsed_minutes(train_tiny_model, run, call_before_step):
    call_before_step(3, lambda _: (run / "stop").touch())
    train_tiny_model(minutes=10)
    state = torch.load(run / "checkpoint.pt")
    torch.save(state | {"seconds": 599.0}, run / "checkpoint.pt")
    result = api.resume(run)
    assert result.finished and result.steps == 4 and result.elapsed_seconds > 599


@posix_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_the_run_and_concurrent_trainers_are_rejected(
    phantom_dataset, run, train_tiny_model, signal_number
):
    trainer = start_python("-m", "dcclnet_core.train", phantom_dataset, "--out", run, "--minutes", 5, *TINY_CLI_OPTIONS)
    try:
        assert any(line.startswith("Step 1 ") for line in trainer.stdout)
        for start_second_trainer in (lambda: api.resume(run), train_tiny_model):
            with pytest.raises(api.InputError, match="Another trainer"):
                start_second_trainer()
        trainer.send_signal(signal_number)
        output = trainer.communicate(timeout=120)[0]
    finally:
        trainer.kill()
    assert trainer.returncode == 0 and "--resume" in output
    assert api.segment(run, phantom_dataset.parent / "scans" / "phantom05.nrrd", out=run.with_name("results"))


def test_resuming_a_finished_run_changes_nothing_and_needs_no_data(train_tiny_model, run, mutable_phantom_dataset):
    result = train_tiny_model(data=mutable_phantom_dataset)
    before = snapshot_directory(run)
    mutable_phantom_dataset.parent.rename(mutable_phantom_dataset.parent.with_name("moved"))
    assert api.resume(run) == result
    assert snapshot_directory(run) == before


def test_deleted_model_is_restored_from_the_checkpoint(train_tiny_model, run, expected_model_bytes):
    train_tiny_model().model.unlink()
    with pytest.raises(api.InputError, match=r"delete result\.json"):
        api.resume(run)
    (run / "result.json").unlink()
    assert api.resume(run).model.read_bytes() == expected_model_bytes


def test_train_never_overwrites_a_run_or_other_files(train_tiny_model, tmp_path):
    train_tiny_model()
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "model.safetensors").write_text("mine")
    before = snapshot_directory(tmp_path)
    with pytest.raises(api.InputError, match="already contains a run"):
        train_tiny_model()
    with pytest.raises(api.InputError, match="not an empty"):
        train_tiny_model("thesis")
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("changed", "replacement"),
    [("scans/phantom02.nrrd", "scans/phantom05.nrrd"), ("labels/phantom00.seg.nrrd", "labels/phantom01.seg.nrrd")],
)
def test_resume_detects_a_changed_scan_or_label(
    stopped_result, run, mutable_phantom_dataset, expected_model_bytes, changed, replacement
):
    path = mutable_phantom_dataset.parent / changed
    original = path.read_bytes()
    path.write_bytes((mutable_phantom_dataset.parent / replacement).read_bytes())
    with pytest.raises(api.InputError, match=f"since this run began.*{path.name}"):
        api.resume(run)
    path.write_bytes(original)
    assert api.resume(run).model.read_bytes() == expected_model_bytes


def corrupt_weight(path):
    head = torch.load(path)["learner"]["networks"]["unet.decoder.head.bias"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(head, bytes(len(head))))


@pytest.mark.parametrize("damage", [corrupt_weight, lambda path: path.write_bytes(path.read_bytes()[:5000])])
def test_damaged_checkpoint_falls_back_to_the_previous_one(stopped_result, run, expected_model_bytes, damage):
    damage(run / "checkpoint.pt")
    events = []
    assert api.resume(run, on_event=events.append).model.read_bytes() == expected_model_bytes
    assert any("checkpoint.pt is damaged" in event.message for event in events)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_model_is_retained_without_an_intact_checkpoint(stopped_result, run, damage):
    model = stopped_result.model.read_bytes()
    for checkpoint in run.glob("*.pt"):
        damage(checkpoint)
    with pytest.raises(api.InputError, match=r"checkpoint\.pt is damaged"):
        api.resume(run)
    assert stopped_result.model.read_bytes() == model


def test_damaged_cache_is_rebuilt(stopped_result, run, expected_model_bytes):
    for path in (run / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:3000])
    assert api.resume(run).model.read_bytes() == expected_model_bytes


def test_corrupt_cached_voxels_are_detected(stopped_result, run, expected_model_bytes):
    path = max((run / "cache").iterdir())
    with h5py.File(path) as file:
        offsets = [file["image"].id.get_chunk_info(index).byte_offset for index in range(len(file["image"]))]
    content = bytearray(path.read_bytes())
    for offset in offsets:
        content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(api.EngineError, match="was damaged"):
        api.resume(run)
    assert api.resume(run).model.read_bytes() == expected_model_bytes


def test_locked_checkpoint_file_does_not_abort_the_run(train_tiny_model, call_before_step, expected_model_bytes):
    def raise_permission_error(source, target):
        raise PermissionError(errno.EACCES, "in use")

    with pytest.MonkeyPatch.context() as file_patch:
        call_before_step(
            10,
            lambda _: file_patch.setattr(
                "dcclnet_core.training.callbacks.checkpoint.replace_with_retry", raise_permission_error
            ),
        )
        call_before_step(12, lambda _: file_patch.undo())
        assert train_tiny_model().model.read_bytes() == expected_model_bytes


@pytest.mark.parametrize(("content", "cause"), [("{", "damaged"), ('{"format_version": 99}', "newer")])
def test_damaged_or_newer_run_config_is_reported(stopped_result, run, content, cause):
    (run / "run.json").write_text(content)
    with pytest.raises(api.InputError, match=cause):
        api.resume(run)


@pytest.mark.parametrize(("file", "steps"), [("model.safetensors", 10), ("checkpoint.pt", 11)])
def test_full_disk_retains_the_last_checkpoint(
    train_tiny_model, run, call_before_step, expected_model_bytes, file, steps
):
    def write_until_disk_full(path, content, write=Path.write_bytes):
        if not path.name.endswith(file):
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        pytest.MonkeyPatch.context() as disk_patch,
        pytest.raises(api.EngineError, match=f"disk is full.*{file}"),
    ):
        call_before_step(10, lambda _: disk_patch.setattr(Path, "write_bytes", write_until_disk_full))
        train_tiny_model()
    assert load_model(run).training_metadata["steps"] == steps
    assert not list(run.glob(".partial*"))
    assert api.resume(run).model.read_bytes() == expected_model_bytes


def test_out_of_memory_retains_the_last_checkpoint(train_tiny_model, run, call_before_step, expected_model_bytes):
    call_before_step(10, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(api.EngineError, match=r"out of memory.*labeled_batch"):
        train_tiny_model()
    assert list(read_json_lines(run / "events.jsonl"))[-1]["kind"] == "failed"
    assert api.resume(run).model.read_bytes() == expected_model_bytes


@pytest.mark.parametrize("tensor", ["unet.decoder.head.bias", "unet.encoder.levels.0.1.running_var"])
def test_non_finite_weights_are_never_saved(train_tiny_model, run, call_before_step, tensor):
    call_before_step(10, lambda train_step: train_step.networks.state_dict()[tensor].fill_(float("nan")))
    with pytest.raises(api.EngineError, match="no longer finite"):
        train_tiny_model()
    assert torch.load(run / "checkpoint.pt")["step"] == 10
    assert all(weight.isfinite().all() for weight in load_model(run).network.state_dict().values())


def test_unreadable_scan_is_reported_and_retry_succeeds(train_tiny_model, run, mutable_phantom_dataset):
    scan = mutable_phantom_dataset.parent / "scans" / "phantom02.nrrd"
    original = scan.read_bytes()
    scan.write_bytes(original[:2000])
    with pytest.raises(api.InputError, match=r"phantom02\.nrrd cannot be read"):
        train_tiny_model(data=mutable_phantom_dataset)
    assert not run.exists()
    scan.write_bytes(original)
    assert train_tiny_model(data=mutable_phantom_dataset).finished
