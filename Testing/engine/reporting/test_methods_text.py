"""The result and the methods paragraph state what a run did, not what its recipe allowed."""

import html
import re

import pytest

from dcclnet_core import api
from dcclnet_core.training.train_step import TrainStep

from support import TINY_SETTINGS

SMALL_TEACHER_SETTINGS = {"widths": "4,8", "dropout": "0,0", "window": 32, "labeled_batch": 4, "teacher": True}


def read_methods(result):
    report = result.model.with_name("report.html").read_text(encoding="utf-8")
    return html.unescape(re.search(r"<h2>Methods</h2>\s*<p>(.*?)</p>", report)[1])


def test_methods_omit_teacher_whose_pseudo_labels_were_unused(phantom_dataset, tmp_path):
    result = api.train(phantom_dataset, out=tmp_path / "run", steps=6, settings=SMALL_TEACHER_SETTINGS, device="cpu")
    assert "It learned from 2 labeled scans, and from none of the 2 unlabeled scans." in str(result)
    methods = read_methods(result)
    assert "fully supervised" in methods
    assert "teacher" not in methods
    assert "initialized from random weights" in methods
    assert "ImageNet" not in methods


def test_methods_of_warm_start_describe_only_current_round(train_tiny_model, phantom_dataset, tmp_path):
    first_result = train_tiny_model(steps=1)
    result = api.train(
        phantom_dataset,
        out=tmp_path / "next",
        steps=1,
        settings=TINY_SETTINGS,
        device="cpu",
        labeled_only=True,
        start_from=first_result.model,
    )
    assert "This round of training was fully supervised" in read_methods(result)


@pytest.mark.parametrize(("weight", "expected_count"), [(0.1, 1), (0, 0)])
def test_usage_counts_only_scans_that_contributed_to_loss(train_tiny_model, weight, expected_count):
    result = train_tiny_model(
        steps=1, settings={"labeled_batch": 1, "unlabeled_batch": 1, "consistency_weight": weight}
    )
    assert (result.usage.labeled_scan_count, result.usage.unlabeled_scan_count) == (1, expected_count)
    expected = "1 scan of 1 patient without labels, through perturbed auxiliary decoders."
    assert (expected in read_methods(result)) == bool(expected_count)


def test_usage_counts_persist_across_resume(train_tiny_model, tmp_path, monkeypatch):
    original_run = TrainStep.run

    def stop_after_step_6(train_step, batch, step, progress):
        if step == 6:
            (tmp_path / "run" / "stop").touch()
        return original_run(train_step, batch, step, progress)

    monkeypatch.setattr(TrainStep, "run", stop_after_step_6)
    stopped_result = train_tiny_model(steps=8, settings={"labeled_batch": 1, "unlabeled_batch": 1})
    assert "stopped before the end" in read_methods(stopped_result)
    usage = api.resume(tmp_path / "run").usage
    assert (usage.labeled_scan_count, usage.unlabeled_scan_count) == (2, 2)
    assert api.resume(tmp_path / "run").usage == usage
