import itertools
import json

import h5py
import numpy as np
import pytest
import torch

from dcclnet_core import api
from dcclnet_core.data.synthetic import create_phantom
from dcclnet_core.inference.model_file import load_model
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.training.validator import Validator
from dcclnet_core.utils.atomic_io import read_json_lines

from support import REAL_DATA_DIRECTORY, requires_real_data, save_dataset, snapshot_directory


def load_weights(result):
    return load_model(result.model).network.state_dict()


def have_equal_weights(first, second):
    return all(map(torch.equal, load_weights(first).values(), load_weights(second).values()))


def get_directory_options(dataset_path):
    return {"data": dataset_path.parent / "scans", "labels": dataset_path.parent / "labels"}


def test_same_seed_gives_the_same_model_file(train_tiny_model):
    first, repeated, other_seed = (
        train_tiny_model("a", seed=1),
        train_tiny_model("b", seed=np.int64(1)),
        train_tiny_model("c", seed=2),
    )
    assert first.model.read_bytes() == repeated.model.read_bytes()
    assert not have_equal_weights(first, other_seed)


def test_validation_dice_matches_segment_and_evaluate(trained_run, phantom_dataset, tmp_path):
    api.segment(trained_run.model, phantom_dataset.parent / "scans" / "phantom04.nrrd", out=tmp_path, device="cpu")
    assert api.evaluate(tmp_path, phantom_dataset.parent / "labels").mean.dice == pytest.approx(
        trained_run.validation_dice, abs=0.005
    )
    assert trained_run.validation_dice > 0.85
    assert not trained_run.undertrained


def test_progress_events_report_losses_dice_and_remaining_time(trained_run):
    events = list(read_json_lines(trained_run.model.parent / "events.jsonl"))
    last = [event for event in events if event["kind"] == "progress"][-1]
    assert (last["step"], last["progress"], set(last["losses"])) == (200, 1, {"total", "unet"})
    assert all(word in last["message"] for word in ("Step 200", "loss", "validation Dice", "left"))
    assert events[-1]["kind"] == "finished"
    assert "Device: cpu" in (trained_run.model.parent / "train.log").read_text(encoding="utf-8")


def test_finished_run_deletes_its_cache(trained_run):
    assert not list(trained_run.model.parent.rglob("*.h5"))


def test_best_validated_weights_are_exported(train_tiny_model, monkeypatch):
    scores = iter([0.3, 0.6, 0.5, 0.4])
    validated_weights = []

    def return_next_score(self, network, cases):
        validated_weights.append(network.decoder.head.weight.clone())
        return next(scores)

    monkeypatch.setattr(Validator, "compute_mean_dice", return_next_score)
    result = train_tiny_model()
    assert (len(validated_weights), result.validation_dice, result.selected_step) == (4, 0.6, 18)
    assert torch.equal(load_weights(result)["decoder.head.weight"], validated_weights[1])


def test_validation_does_not_affect_training(train_tiny_model, phantom_dataset, tmp_path):
    cases = [case for case in api.check(phantom_dataset).to_json()["cases"] if case["role"] != "validation"]
    case_entries = [{key: case[key] for key in ("image", "label", "role") if case[key]} for case in cases]
    unvalidated = train_tiny_model("without", save_dataset(tmp_path / "without.yaml", case_entries))
    train_tiny_model("with")
    last = torch.load(tmp_path / "with" / "checkpoint.pt")["learner"]["networks"]
    assert (unvalidated.selected_step, unvalidated.validation_dice) == (30, None)
    assert all(torch.equal(weight, last[f"averaged.{name}"]) for name, weight in load_weights(unvalidated).items())


def test_undertrained_model_is_reported_by_train_and_segment(train_tiny_model, phantom_dataset, tmp_path):
    events = []
    result = train_tiny_model(steps=2, on_event=events.append)
    assert result.undertrained and "undertrained" in events[-1].message
    events.clear()
    api.segment(
        result.model, phantom_dataset.parent / "scans" / "phantom05.nrrd", out=tmp_path / "out", on_event=events.append
    )
    assert any("undertrained" in event.message for event in events)


def test_test_cases_and_labels_of_unlabeled_cases_do_not_affect_training(train_tiny_model, mutable_phantom_dataset):
    before = train_tiny_model("before", mutable_phantom_dataset)
    for phantom_index in (2, 3, 5):
        (mutable_phantom_dataset.parent / "labels" / f"phantom0{phantom_index}.seg.nrrd").write_bytes(b"unreadable")
    test_scan = mutable_phantom_dataset.parent / "scans" / "phantom05.nrrd"
    test_scan.write_bytes(test_scan.read_bytes()[:-4000] + bytes(4000))
    assert train_tiny_model("after", mutable_phantom_dataset).model.read_bytes() == before.model.read_bytes()


def test_labeled_only_equals_disabling_semi_supervised_components(train_tiny_model):
    supervised = train_tiny_model("alone", labeled_only=True)
    assert have_equal_weights(
        supervised, train_tiny_model("switched", settings={"aux_decoders": False, "teacher": False})
    )
    assert not have_equal_weights(supervised, train_tiny_model("all"))
    assert load_model(supervised.model).training_metadata["scans"] == {"labelled": 2, "validation": 1}


def test_directory_input_holds_out_patients_and_is_not_modified(train_tiny_model, phantom_dataset):
    before = snapshot_directory(phantom_dataset.parent)
    result = train_tiny_model(**get_directory_options(phantom_dataset), settings={"validation_patients": 2})
    # The dataset file beside the directory holds out the other two.
    assert load_model(result.model).training_metadata["scans"] == {"labelled": 2, "validation": 2}
    assert snapshot_directory(phantom_dataset.parent) == before


def test_hdf5_training_ignores_labels_in_the_unlabeled_directory(train_tiny_model, tmp_path):
    for seed, directory in enumerate(["labeled", "labeled", "unlabeled"]):
        image, labels, _ = create_phantom(seed)
        (tmp_path / directory).mkdir(exist_ok=True)
        with h5py.File(tmp_path / directory / f"case{seed}.h5", "w") as file:
            file["image"], file["label"] = image, labels * np.uint8(9 if directory == "unlabeled" else 1)
    model = load_model(train_tiny_model(data=tmp_path / "labeled", unlabeled=tmp_path / "unlabeled").model)
    assert model.training_metadata["scans"] == {"labelled": 2, "unlabelled": 1}
    assert [label_class.value for label_class in model.classes] == [1, 2, 3]


def test_minutes_budget_finishes_or_is_rejected_if_reading_exhausts_it(train_tiny_model, tmp_path, monkeypatch):
    readings = itertools.count()
    monkeypatch.setattr(PausableTimer, "get_elapsed_seconds", lambda timer: 0.1 * next(readings))
    result = train_tiny_model(minutes=0.5)
    assert result.finished and json.loads((tmp_path / "run" / "result.json").read_bytes())["steps"] == result.steps
    monkeypatch.setattr(
        PausableTimer, "get_elapsed_seconds", lambda timer: 61.0 if (tmp_path / "short" / "cache").exists() else 0.0
    )
    with pytest.raises(api.InputError, match="Increase --minutes"):
        train_tiny_model("short", minutes=1)
    assert not (tmp_path / "short").exists()


def test_training_restores_global_torch_state(train_tiny_model):
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    train_tiny_model(steps=2)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == thread_count
    assert not torch.are_deterministic_algorithms_enabled()


@requires_real_data
def test_paper_recipe_trains_reproducibly_on_acdc(tmp_path):
    images, labels = REAL_DATA_DIRECTORY / "acdc" / "images", REAL_DATA_DIRECTORY / "acdc" / "labels"
    cases = [
        {"image": images / "patient099_frame01.nii.gz", "label": labels / "patient099_frame01_gt.nii.gz"},
        {"image": images / "patient020_frame01.nii.gz"},
    ]
    settings = {"vit_weights": "random", "labeled_batch": 1, "unlabeled_batch": 1}
    dataset = save_dataset(tmp_path / "acdc.yaml", cases)
    first, repeated = (
        api.train(dataset, out=tmp_path / run, recipe="paper", steps=3, settings=settings, device="cpu") for run in "ab"
    )
    final_weights = [
        torch.load(run.model.with_name("checkpoint.pt"))["learner"]["networks"] for run in (first, repeated)
    ]
    torch.testing.assert_close(*final_weights, rtol=0, atol=0)
    api.segment(first.model, images / "patient002_frame01.nii.gz", out=tmp_path / "results")
    assert len(api.evaluate(tmp_path / "results", labels).scores) == 3
