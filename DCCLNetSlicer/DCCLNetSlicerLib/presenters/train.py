"""The presenter of the Train panel: the training options, and the progress and summary of the selected run."""

import time
from collections.abc import Hashable
from dataclasses import replace

from dcclnet_core.config.recipe import get_default_minutes
from DCCLNetSlicerLib.app.messages import format_remaining_time
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic.run_store import RunState, TrainingRun
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.logic.training_manager import TrainingOptions
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage
from DCCLNetSlicerLib.presenters.data import DataPresenter
from DCCLNetSlicerLib.presenters.run_summary import create_run_summary
from DCCLNetSlicerLib.presenters.setup import SetupPresenter

_RESCAN_INTERVAL_SECONDS = 1
_PHASE_TEXTS = {
    "starting": "Starting.",
    "reading": "Reading the scans.",
    "plan": "Preparing the scans.",
    "saving": "Saving the model.",
    "scoring": "Scoring the model.",
}


class TrainPresenter(Presenter):
    """Presents the training runs.

    Attributes:
        selected_run: The run that the panel displays and that its buttons act on.
        run_summary: How that run ended. None while it is active or its events are still being read.
    """

    def __init__(self, session: ModuleSession, setup_presenter: SetupPresenter, data_presenter: DataPresenter) -> None:
        super().__init__()
        self.options = TrainingOptions()
        self.run_store = session.training.run_store
        self.selected_run: TrainingRun | None = None
        self.run_summary: StatusMessage | None = None
        self._training = session.training
        self._setup_presenter = setup_presenter
        self._data_presenter = data_presenter
        self._next_rescan_time = 0.0
        self._last_started_run: TrainingRun | None = None
        self._summary_change_token: Hashable = None

    @property
    def is_busy(self) -> bool:
        """Whether a run is being started or is training."""
        return self.task_runner.is_busy or self._training.is_busy

    @property
    def default_training_minutes(self) -> int:
        """The default time budget for the device that training would use."""
        device = self._setup_presenter.device
        environment_info = self._setup_presenter.environment_info
        if device == "auto" and environment_info and environment_info["device"]:
            device = environment_info["device"]["kind"]
        return get_default_minutes(device)

    @property
    def can_stop(self) -> bool:
        """Whether the selected run can be stopped with a usable model."""
        return self.selected_run is not None and self.selected_run.can_stop

    @property
    def progress(self) -> tuple[str, float | None] | None:
        """The selected run's status text and completed fraction (None if unknown), or None if it is not active."""
        run = self.selected_run
        if not (run and run.state is RunState.RUNNING):
            return None
        if run.history.phase != "progress":
            return _PHASE_TEXTS[run.history.phase], None
        if run.is_stopping:
            return "Stopping, and saving the model.", None
        remaining_seconds = (run.history.estimated_end_time or 0) - time.time()
        return f"Training: {format_remaining_time(remaining_seconds)}.", run.history.progress

    @property
    def delete_confirmation_text(self) -> str:
        """The prompt to confirm before deleting the selected run."""
        run = self.selected_run
        assert run
        text = (
            f"Delete the training of {run.display_name}, with its model and drafts?\n\n"
            "Your scans, segmentations and accepted drafts are not touched."
        )
        if run.labels_directory.exists():
            text += f" Its copies of them stay in {run.labels_directory}."
        return text

    def update(self) -> None:
        """Refresh the runs, the selection and the summary. A newly started run is selected, even a script's."""
        if time.monotonic() >= self._next_rescan_time:
            self._next_rescan_time = time.monotonic() + _RESCAN_INTERVAL_SECONDS
            self.run_store.refresh()
        elif active_run := self.run_store.active_run:
            active_run.refresh()
        if self._training.last_started_run is not self._last_started_run:
            self._last_started_run = self._training.last_started_run
            self.selected_run = self._last_started_run
        if self.selected_run and self.selected_run.state is RunState.REFUSED:
            self.report_error(self._training.discard_refused_run(self.selected_run))
        runs = self.run_store.entries
        if self.selected_run not in runs:
            self.selected_run = self.run_store.active_run or next(iter(runs), None)
        self._update_summary()

    def start_training(self, warm_start_run: TrainingRun | None = None, minutes: float | None = None) -> None:
        """Start training on the table, after adding the scene's scans if the table is empty.

        Args:
            warm_start_run: The run whose model provides the initial weights, or None.
            minutes: The time budget, or None for `options.minutes`.

        Raises:
            EngineError: The engine is not set up, a run is active, or there is no scan.
        """
        self._setup_presenter.require_ready()
        self._training.require_idle()
        if not self._data_presenter.case_table.rows:
            self._data_presenter.add_from_scene()
        self.start_task(self._start_run(warm_start_run, minutes), "Copying the scans.")

    def resume_training(self) -> None:
        """Resume the selected run, if it can be resumed."""
        self._setup_presenter.require_ready()
        self.message = None
        if self.selected_run and self.selected_run.can_resume:
            self._training.resume_run(self.selected_run, self._setup_presenter.device)

    def stop_training(self) -> None:
        """Ask the selected run to save its model and exit."""
        if self.selected_run and self.can_stop:
            self.selected_run.stop()

    def cancel_training(self) -> None:
        """Kill the selected run."""
        if self.selected_run:
            self._training.cancel_run(self.selected_run)

    def delete_run(self, run: TrainingRun) -> None:
        """Delete `run` unless it is active, and report any files that remain."""
        if run.state is RunState.RUNNING:
            return
        self._training.delete_run(run)
        self.message = None
        if run.path.exists():
            self.message = StatusMessage(f"Files that DCCLNet did not write were left in {run.path}.")

    def _start_run(self, warm_start_run: TrainingRun | None, minutes: float | None) -> TaskGenerator[None]:
        self.selected_run = yield from self._training.start_run(
            replace(self.options, minutes=minutes or self.options.minutes),
            self._setup_presenter.device,
            warm_start_run.run_directory.path if warm_start_run else None,
            self.task_runner,
            self.display_names,
        )

    def _update_summary(self) -> None:
        run = self.selected_run
        if not (run and run.read_new_events()):
            self._summary_change_token = None
            self.run_summary = None
            return
        change_token = (run, run.state, run.score_revision)
        if change_token != self._summary_change_token:
            self._summary_change_token = change_token
            self.run_summary = None  # so that the previous summary does not remain if the next line raises
            self.run_summary = create_run_summary(run)
