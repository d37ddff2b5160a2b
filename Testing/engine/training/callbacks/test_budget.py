"""The timer, the budget and the validation schedule, on simulated time."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcclnet_core.config.loader import load_recipe
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.training.callbacks.budget import Budget
from dcclnet_core.training.validation_state import ValidationState, compute_validation_case_count


class SimulatedTime:
    def __init__(self):
        self.now = 0.0
        self.timer = PausableTimer(lambda: self.now)

    def advance(self, seconds):
        for _ in range(int(seconds) + 1):
            self.now += seconds / (int(seconds) + 1)
            self.timer.get_elapsed_seconds()


def test_timer_excludes_sleep_and_pauses():
    time = SimulatedTime()
    time.advance(40)
    time.now += 8 * 3600
    time.timer.get_elapsed_seconds()
    with time.timer.pause():
        time.advance(100)
    time.advance(2)
    assert time.timer.get_elapsed_seconds() == pytest.approx(42)


@given(
    minutes=st.floats(3, 30),
    reading_seconds=st.floats(0, 60),
    step=st.floats(0.3, 3),
    slowdown=st.floats(0.5, 1.4),
    scoring_seconds=st.floats(0, 20),
)
def test_schedules_end_within_the_minutes_budget(minutes, reading_seconds, step, slowdown, scoring_seconds):
    time = SimulatedTime()
    time.advance(reading_seconds)
    budget = Budget(load_recipe("auto", {"minutes": minutes}), time.timer)
    budget.estimates.final_scoring_seconds = scoring_seconds
    progress = []
    while not budget.is_exhausted():
        progress.append(budget.progress)
        seconds = step * (slowdown if budget.progress > 0.5 else 1)
        time.advance(seconds)
        budget.record_step(seconds)
    time.advance(scoring_seconds)
    assert 60 * minutes - 25 < time.timer.get_elapsed_seconds() < 60 * minutes
    assert progress[0] == 0 and progress == sorted(progress) and 0.85 < progress[-1] < 1


@pytest.mark.parametrize(
    ("settings", "step", "max_age_seconds"),
    [({"minutes": 3}, 0.2, 30), ({"minutes": 3}, 10, 30), ({"minutes": 60}, 10, 180), ({"steps": 2000}, 1, 100)],
)
def test_checkpoint_age_stays_within_the_interval(settings, step, max_age_seconds):
    time = SimulatedTime()
    budget = Budget(load_recipe("auto", settings), time.timer)
    budget.estimates.checkpoint_seconds = 2
    last_saved_seconds, ages = 0, []
    while not budget.is_exhausted():
        if budget.is_checkpoint_due(time.now - last_saved_seconds, budget.step_seconds):
            start_seconds = time.now
            time.advance(2)
            ages.append(time.now - last_saved_seconds)
            last_saved_seconds = start_seconds
        time.advance(step)
        budget.record_step(step)
    assert max_age_seconds / 3 < min(ages) <= max(ages) <= max_age_seconds


def test_paper_budget_validates_every_200_steps():
    state, validated_steps = ValidationState(20), []
    for step in range(30_000):
        if state.is_due(step, step / 30_000, batch_size=16, validation_patch_count=200):
            validated_steps.append(step)
            state = ValidationState(20, step, step / 30_000)
    assert validated_steps == list(range(200, 30_000, 200))


def test_short_budget_reduces_validation_cases_with_a_warning():
    cases, events = [SimpleNamespace(slice_count=10)] * 20, []
    assert [compute_validation_case_count(cases, 0.1, seconds, events.append) for seconds in (600, 50, 0)] == [20, 7, 0]
    assert "7 of 20" in events[0].message
