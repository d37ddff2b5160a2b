"""Checkpointing. The previous checkpoint is retained in case the latest one is damaged."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dcclnet_core.errors import InputError, is_out_of_memory
from dcclnet_core.inference.base import Inferer
from dcclnet_core.messages import Message
from dcclnet_core.schemas.events import Event, EventCallback
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.training.callbacks.base import Callback
from dcclnet_core.training.callbacks.progress import ProgressReporter
from dcclnet_core.training.model_export import ModelExporter
from dcclnet_core.training.state import TrainingState
from dcclnet_core.utils.atomic_io import read_json_lines, replace_with_retry, write_atomically
from dcclnet_core.utils.codec import encode


class Checkpointer(Callback):
    """Saves a checkpoint and an interim model periodically, and after the last step.

    Args:
        run: The directory to write to.
        stateful_callbacks: The callbacks whose `state_dict` is part of each checkpoint.
        exporter: Writes the interim model.
        progress_reporter: Checks for divergence first, so that non-finite weights are never saved.
        on_event: Receives `checkpoint`, `saving` and `warning` events.
    """

    def __init__(
        self,
        run: RunDirectory,
        stateful_callbacks: Sequence[Callback],
        exporter: ModelExporter,
        progress_reporter: ProgressReporter,
        on_event: EventCallback,
    ) -> None:
        self._run = run
        self._stateful_callbacks = stateful_callbacks
        self._exporter = exporter
        self._progress_reporter = progress_reporter
        self._on_event = on_event
        self._last_saved_step = 0
        self._last_saved_seconds = 0.0

    def before_step(self, state: TrainingState, inferer: Inferer) -> None:
        """Save if the last checkpoint would become too old during the next step."""
        self.save_if_due(state, state.budget.step_seconds)

    def after_last_step(self, state: TrainingState) -> None:
        """Save the last checkpoint."""
        self._progress_reporter.flush_and_check_divergence(state)
        self._on_event(Event("saving", "Saving and checking the model."))
        self._save(state)

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Treat `checkpoint` as the last one saved."""
        self._last_saved_step = checkpoint["step"]
        self._last_saved_seconds = checkpoint["seconds"]

    def save_if_due(self, state: TrainingState, upcoming_seconds: float) -> None:
        """Save `state` if the last checkpoint would become too old during `upcoming_seconds` of work."""
        budget = state.budget
        age_seconds = state.timer.get_elapsed_seconds() - self._last_saved_seconds
        if not budget.is_checkpoint_due(age_seconds, upcoming_seconds):
            return
        if not budget.has_time_for(budget.estimates.checkpoint_seconds):
            return
        try:
            self._save(state)
        except PermissionError as error:  # a virus scanner or a sync client has the file open
            message = Message("Warning: {path} could not be replaced. Trying again later.", path=error.filename)
            self._on_event(Event("warning", message))

    def _save(self, state: TrainingState) -> None:
        budget = state.budget
        if budget.step == self._last_saved_step:
            return
        self._progress_reporter.flush_and_check_divergence(state)
        self._last_saved_seconds = state.timer.get_elapsed_seconds()
        # The model is written first, because it is small and is all that a user who stops the run needs.
        self._exporter.save_interim_model(state)
        position = {"step": budget.step, "progress": budget.progress, "seconds": self._last_saved_seconds}
        checkpoint: dict[str, Any] = {
            **position,
            "learner": state.train_step.state_dict(),
            "validations": encode(state.validation),
            "teaching": state.train_step.teacher.state_dict(),
        }
        for callback in self._stateful_callbacks:
            checkpoint |= callback.state_dict()
        save_checkpoint(self._run, checkpoint)
        self._last_saved_step = budget.step
        budget.estimates.checkpoint_seconds = state.timer.get_elapsed_seconds() - self._last_saved_seconds
        self._on_event(Event("checkpoint", f"Saved a checkpoint at step {budget.step}.", position))


def save_checkpoint(run: RunDirectory, checkpoint: dict[str, Any]) -> None:
    """Write `checkpoint` to `run` atomically, and retain the existing one as the previous checkpoint."""
    content = io.BytesIO()  # torch's file writer does not report a full disk as such
    torch.save(checkpoint, content)
    with write_atomically(run.checkpoint_path) as temporary_path:
        temporary_path.write_bytes(content.getbuffer())
        if run.checkpoint_path.exists():
            replace_with_retry(run.checkpoint_path, run.previous_checkpoint_path)


def load_checkpoint(run: RunDirectory, on_event: EventCallback) -> dict[str, Any] | None:
    """Load the newest intact checkpoint.

    Args:
        run: The run directory.
        on_event: Receives a warning if the latest checkpoint is damaged and the previous one is used.

    Returns:
        The checkpoint in the current format with tensors on the CPU, or None if the run has not saved one yet.

    Raises:
        InputError: The run has saved checkpoints, but none is intact.
    """
    paths = [path for path in (run.checkpoint_path, run.previous_checkpoint_path) if path.exists()]
    for path in paths:
        checkpoint = _read_if_intact(path)
        if checkpoint is None:
            continue
        if path != paths[0]:
            # Otherwise the next save would replace the intact previous checkpoint with the damaged file.
            replace_with_retry(run.checkpoint_path, run.corrupt_checkpoint_path)
            message = Message(
                "Warning: {path} is damaged. Continuing from the checkpoint before it.", path=run.checkpoint_path
            )
            on_event(Event("warning", message))
        return migrate("checkpoint", checkpoint)
    if paths or any(event["kind"] == "checkpoint" for event in read_json_lines(run.events_path)):
        raise InputError(
            "no-intact-checkpoint",
            "{path} is damaged or missing, and there is no intact checkpoint to continue from.{model_note} "
            "Restore it from a backup, or start a new run.",
            path=run.checkpoint_path,
            model_note=Message(" {path} is unaffected.", path=run.model_path) if run.model_path.exists() else "",
        )
    return None


def _read_if_intact(path: Path) -> dict[str, Any] | None:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch writes checksums but does not verify them
                return None
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # parsing a damaged file can raise any exception
            if is_out_of_memory(error):
                raise
            return None
    return content if isinstance(content, dict) and "learner" in content else None
