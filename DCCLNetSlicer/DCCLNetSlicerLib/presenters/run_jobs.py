"""Run an engine job on a trained model, reporting its progress and warnings in a panel."""

from typing import Any

from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic.run_store import TrainingRun
from DCCLNetSlicerLib.logic.training_manager import TrainingManager
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage

_MAX_DISPLAYED_WARNINGS = 3


def execute_run_job(
    training: TrainingManager, run: TrainingRun, job_name: str, arguments: dict[str, Any], presenter: Presenter
) -> TaskGenerator[None]:
    """Have `training` run `job_name` with `arguments` on `run`, and show its progress and warnings in `presenter`."""
    presenter.display_names = run.load_display_names()
    warnings = yield from training.run_job(run, job_name, arguments, presenter.task_runner)
    lines = [format_engine_message(warning, presenter.display_names) for warning in warnings[:_MAX_DISPLAYED_WARNINGS]]
    presenter.message = StatusMessage("\n".join(lines), "warning") if lines else None
