"""The training runs in the workspace. A run's state is read from its files, so it survives a restart of Slicer."""

import shutil
from collections.abc import Hashable
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.messages import restore_messages
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.storage.evaluation_summary import EvaluationSummary
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.storage.review_queue import ReviewQueue
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.training_result import TrainingResult
from dcclnet_core.utils.atomic_io import JsonLinesReader
from DCCLNetSlicerLib.app.workspace import Workspace, create_timestamped_directory
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.client.engine_process import EngineProcess
from DCCLNetSlicerLib.logic.dataset.input_staging import STAGED_FILE_PATTERN, get_source_display_names
from DCCLNetSlicerLib.logic.score_tracker import CaseHashesByScan, mark_edited_labels
from DCCLNetSlicerLib.logic.training_history import TrainingHistory

_MAX_EVENTS_PER_TICK = 2000


class RunState(StrEnum):
    """The state of a training run."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    """The user ended it early, and it saved a model."""
    CANCELLED = "cancelled"
    """The user killed its process."""
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    """Its process ended without writing a response."""
    REFUSED = "refused"
    """The dataset check reported an error, so training did not start."""


class TrainingRun:
    """One training run, with its process, its staged inputs and its run directory.

    Attributes:
        state: The state at the last `refresh`.
        response: The engine's response. Empty while the run is active, or if it was interrupted.
        has_active_job: Whether this Slicer is generating drafts with the run's model or evaluating it.
        table_case_hashes: The labels now in the case table, which may differ from those that were scored.
        score_revision: Incremented whenever `load_evaluation_summaries` may return a different result.
        staged_display_names: The node names of the staged files. Empty if the run began before Slicer was started.
        refusal_error: Why the run was refused. It is set when the refused run's files are deleted.
    """

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.path = path
        self.scans_directory = path / "scans"
        self.labels_directory = workspace.labels_directory / path.name
        self.run_directory = RunDirectory(path / "run")
        self.process = EngineProcess(path / "job")
        self.state = RunState.RUNNING
        self.response: dict[str, Any] = {}
        self.history = TrainingHistory()
        self.has_active_job = False
        self.table_case_hashes: CaseHashesByScan = {}
        self.score_revision = 0
        self.staged_display_names: dict[Path, str] = {}
        self.refusal_error: InputError | None = None
        self._event_reader = JsonLinesReader(self.run_directory.events_path)
        self._cached_queue: ReviewQueue | None = None
        self._queue_change_token: Hashable = None
        self.refresh()

    def __repr__(self) -> str:
        return f"<TrainingRun {self.path.name}, {self.state}>"

    @property
    def display_name(self) -> str:
        """The start date and time, to the minute."""
        date, _, time_of_day = self.path.name.partition("_")
        hours_and_minutes = ":".join(time_of_day.split("-")[:2])
        return f"{date} {hours_and_minutes}".strip()

    @property
    def model_path(self) -> Path:
        """The model file. It is usable if `has_model` is true."""
        return self.run_directory.model_path

    @property
    def has_model(self) -> bool:
        """Whether the run has ended and saved a model."""
        return self.state is not RunState.RUNNING and self.model_path.exists()

    @property
    def can_resume(self) -> bool:
        """Whether the run ended before its budget was used, and has the files needed to continue."""
        return self.state not in (RunState.RUNNING, RunState.FINISHED) and self.run_directory.contains_run()

    @property
    def is_stopping(self) -> bool:
        """Whether a stop has been requested."""
        return self.run_directory.stop_file_path.exists()

    @property
    def can_stop(self) -> bool:
        """Whether a stop request would save a model, which requires at least one training step."""
        return self.state is RunState.RUNNING and self.history.phase == "progress" and not self.is_stopping

    @cached_property
    def scan_hashes(self) -> set[str]:
        """The hashes of the run's scans. Read this only once it has a model. Empty for runs before format 3."""
        return {summary["identity"] for summary in self.run_directory.read_case_summaries().values()}

    @cached_property
    def labeled_scan_count(self) -> int:
        """The number of labeled training cases."""
        return sum(case.role is Role.LABELED for case in self.load_dataset().cases)

    def refresh(self) -> None:
        """Update `state` and `response` from the process and its job directory."""
        if self.process.is_running():
            self._mark_running()
        elif self.state is RunState.RUNNING:
            self.response = self.process.job_directory.read_response() or {}
            self.state = _get_final_state(self.response)

    def read_new_events(self) -> bool:
        """Add a bounded number of new events to `history`, and return whether no unread event remains."""
        records = list(islice(self._event_reader.read_new_records(), _MAX_EVENTS_PER_TICK))
        for record in records:
            self.history.add_event(restore_messages(record))
        return len(records) < _MAX_EVENTS_PER_TICK

    def load_dataset(self) -> Dataset:
        """Return the run's dataset, from the job request if the engine has not written its configuration yet."""
        if self.run_directory.config_path.exists():
            return RunConfig.load_metadata(self.run_directory).dataset
        _, arguments = self.process.job_directory.read_request()
        return Dataset.from_json(migrate("dataset", arguments["dataset"]))

    def load_display_names(self) -> dict[Path, str]:
        """Return a name for each staged file. Case names are used, since the original scene may be closed."""
        cases = self.load_dataset().cases
        names = {case.label_path: f"segmentation of {case.name}" for case in cases if case.label_path}
        for case in cases:
            names |= get_source_display_names(case.source, case.name)
        staging_directories = (self.scans_directory, self.labels_directory)
        return {path: name for path, name in names.items() if path.parent in staging_directories}

    def load_result(self) -> TrainingResult:
        """Return the step count, duration and Dice scores of a run that has finished or was stopped."""
        return TrainingResult.load(self.run_directory)

    def load_evaluation_summaries(self) -> list[EvaluationSummary]:
        """Return the run's evaluations, marking those whose reference labels have since been edited in the table."""
        return [
            mark_edited_labels(summary, self.run_directory, self.table_case_hashes)
            for summary in EvaluationSummary.load_all(self.run_directory)
        ]

    def set_table_case_hashes(self, case_hashes: CaseHashesByScan) -> None:
        """Store the table's `case_hashes`, and increment `score_revision` if they changed."""
        if case_hashes != self.table_case_hashes:
            self.table_case_hashes = case_hashes
            self.score_revision += 1

    def load_review_queue(self) -> ReviewQueue | None:
        """Return the review queue, or None if the engine must first generate or verify the drafts."""
        queue_path = self.run_directory.queue_path
        if not queue_path.exists():
            return None
        change_token = (queue_path.stat().st_mtime_ns, self.model_path.stat().st_mtime_ns)
        if change_token != self._queue_change_token:
            self._cached_queue = ReviewQueue.load_if_current(self.run_directory)
            self._queue_change_token = change_token
        queue = self._cached_queue
        return queue if queue and not queue.needs_refresh(self.load_dataset()) else None

    def start(self, engine: EngineClient, job_name: str, arguments: dict[str, Any]) -> None:
        """Have `engine` start the job `job_name` (`train` or `resume`) with `arguments` in a detached process."""
        self.history.reset_phase()
        engine.start_job(self.process, job_name, arguments | {"out": self.run_directory.path})
        self._mark_running()

    def stop(self) -> None:
        """Ask the process to save its model and exit."""
        self.run_directory.stop_file_path.touch()

    def cancel(self) -> None:
        """Kill the process. Progress since the last checkpoint is lost."""
        self.process.kill()
        if not self.process.job_directory.response_path.exists():
            self.process.job_directory.write_response({"cancelled": True})
        self.refresh()

    def delete(self) -> None:
        """Delete the files that DCCLNet wrote, except the staged labels. Files that the user added are kept."""
        self.process.kill()
        self.run_directory.delete_run_files(remove_directory=True)
        job_directory = self.process.job_directory
        for path in (*self.scans_directory.glob(f"{STAGED_FILE_PATTERN}.nrrd"), *job_directory.file_paths):
            path.unlink(missing_ok=True)
        for directory in (self.scans_directory, job_directory.path, self.path):
            with suppress(OSError):
                directory.rmdir()

    def _mark_running(self) -> None:
        self.state = RunState.RUNNING
        self.response = {}


def _get_final_state(response: dict[str, Any]) -> RunState:
    if "result" in response:
        if "refused" in response["result"]:
            return RunState.REFUSED
        return RunState.FINISHED if response["result"]["finished"] else RunState.STOPPED
    if "error" in response:
        return RunState.FAILED
    return RunState.CANCELLED if "cancelled" in response else RunState.INTERRUPTED


class RunStore:
    """Lists, creates and deletes the runs in the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._runs_by_path: dict[Path, TrainingRun] = {}
        self._unstarted_path: Path | None = None

    @property
    def entries(self) -> list[TrainingRun]:
        """The runs, newest first."""
        return [self._runs_by_path[path] for path in sorted(self._runs_by_path, reverse=True)]

    @property
    def active_run(self) -> TrainingRun | None:
        """The run that is training, if any."""
        return next((run for run in self._runs_by_path.values() if run.state is RunState.RUNNING), None)

    def refresh(self) -> None:
        """Scan the workspace for runs, and update the state of each."""
        paths = [job_path.parent for job_path in self._workspace.runs_directory.glob("*/job")]
        self._runs_by_path = {
            path: self._runs_by_path.get(path) or TrainingRun(path, self._workspace)
            for path in paths
            if path != self._unstarted_path
        }
        for run in self._runs_by_path.values():
            run.refresh()

    def create_run(self) -> TrainingRun:
        """Create and return an empty run. It is listed after `add_run` or, if Slicer crashes, at the next start."""
        self._workspace.create_root_directory()
        self._unstarted_path = create_timestamped_directory(self._workspace.runs_directory)
        (self._unstarted_path / "job").mkdir()
        return TrainingRun(self._unstarted_path, self._workspace)

    def add_run(self, run: TrainingRun) -> None:
        """List a `run` from `create_run`."""
        self._runs_by_path[run.path] = run
        self._unstarted_path = None

    def delete_run(self, run: TrainingRun) -> None:
        """Delete `run`, keeping its staged labels."""
        run.delete()
        self._runs_by_path.pop(run.path, None)

    def discard_unstarted_run(self, run: TrainingRun) -> None:
        """Delete a `run` that never began training, including its staged labels."""
        self.delete_run(run)
        shutil.rmtree(run.labels_directory, ignore_errors=True)
