"""The training loop."""

from collections.abc import Callable, Sequence

from dcclnet_core.inference.base import Inferer
from dcclnet_core.training.callbacks.base import Callback, StepResult
from dcclnet_core.training.sampling.base import Sampler
from dcclnet_core.training.state import TrainingState
from dcclnet_core.training.teacher.base import Teacher


class Trainer:
    """Runs optimization steps until the budget is exhausted. `workflows.build_trainer` constructs its arguments.

    Args:
        state: The networks, budget and validation results to continue from. Training updates it in place.
        sampler: The source of each step's batch.
        teacher: The source of targets for unlabeled scans. It is the teacher that `state.train_step` was given.
        inferer: Predicts whole scans for the teacher and the callbacks.
        callbacks: The periodic work. Each hook is called in this order.
    """

    def __init__(
        self, state: TrainingState, sampler: Sampler, teacher: Teacher, inferer: Inferer, callbacks: Sequence[Callback]
    ) -> None:
        self.state = state
        self._sampler = sampler
        self._teacher = teacher
        self._inferer = inferer
        self._callbacks = callbacks

    def train(self, is_stop_requested: Callable[[], bool]) -> bool:
        """Train until the budget is exhausted or a stop is requested.

        Args:
            is_stop_requested: Polled before each step except the first of the run, so that there is always a model.

        Returns:
            Whether the budget was exhausted.

        Raises:
            EngineError: The loss or the weights are not finite.
        """
        state, budget = self.state, self.state.budget
        while not budget.is_exhausted():
            if budget.step > 0 and is_stop_requested():
                break
            for callback in self._callbacks:
                callback.before_step(state, self._inferer)
            self._teacher.before_step(budget, self._inferer)
            result = self._run_step()
            for callback in self._callbacks:
                callback.after_step(state, self._inferer, result)

        is_finished = budget.is_exhausted()
        for callback in self._callbacks:
            callback.after_last_step(state)
        for callback in self._callbacks:
            callback.before_export(state, self._inferer)
        return is_finished

    def _run_step(self) -> StepResult:
        budget, timer = self.state.budget, self.state.timer
        step = budget.step
        start_seconds = timer.get_elapsed_seconds()
        batch = self._sampler.sample_batch(step)
        losses = self.state.train_step.run(batch, step, budget.progress)
        budget.record_step(timer.get_elapsed_seconds() - start_seconds)
        return StepResult(step, batch, losses)
