import pytest
import torch

from dcclnet_core import api
from dcclnet_core.config.loader import load_recipe
from dcclnet_core.planning.batch_size import resolve_batch_size, resolve_budget
from dcclnet_core.runtime.device import Runtime
from dcclnet_core.runtime.timer import PausableTimer

from support import TINY_SETTINGS

CPU, BFLOAT16_CPU = Runtime(torch.device("cpu")), Runtime(torch.device("cpu"), torch.bfloat16)
GPU = Runtime(torch.device("cuda"), torch.bfloat16)


def load_auto_recipe(**settings):
    return load_recipe("auto", {"window": 80} | settings)


def test_default_budget_depends_on_the_device():
    assert [resolve_budget(load_auto_recipe(), runtime).minutes for runtime in (CPU, GPU)] == [5, 2]


def test_reading_time_extends_the_default_budget(phantom_dataset, tmp_path, monkeypatch):
    original_enter = PausableTimer.__enter__
    events = []

    def enter_after_ten_minutes(timer):
        timer.add_elapsed_seconds(600)
        return original_enter(timer)

    monkeypatch.setattr(PausableTimer, "__enter__", enter_after_ten_minutes)

    def stop_at_first_progress(event):
        events.append(event.message)
        if event.kind == "progress":
            (tmp_path / "run" / "stop").touch()

    assert not api.train(
        phantom_dataset, out=tmp_path / "run", settings=TINY_SETTINGS, device="cpu", on_event=stop_at_first_progress
    ).finished
    assert "for 5 min" in " ".join(events) and "15 min in all" in " ".join(events)


@pytest.mark.parametrize("budget", [{"minutes": 1}, {"steps": 10}])
def test_explicit_budget_and_batch_size_are_unchanged(budget):
    recipe = load_auto_recipe(labeled_batch=3, **budget)
    assert resolve_batch_size(resolve_budget(recipe, GPU), GPU) == recipe


def test_batch_size_grows_with_compute():
    cases = (1, CPU), (3, CPU), (3, BFLOAT16_CPU), (20, CPU), (3, GPU), (10_000, GPU)
    batch_sizes = [
        resolve_batch_size(load_auto_recipe(minutes=minutes), runtime).labeled_batch for minutes, runtime in cases
    ]
    assert batch_sizes == [7, 12, 17, 31, 36, 36]
