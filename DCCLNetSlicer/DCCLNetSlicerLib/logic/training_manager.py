"""Start, resume, cancel and delete training runs, and run engine jobs on their models."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dcclnet_core.config.pretrained import SWIN_WEIGHTS
from dcclnet_core.config.recipe import DEFAULT_SEED, get_default_minutes
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.messages import Message
from dcclnet_core.schemas.events import Finding
from dcclnet_core.utils.codec import decode
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TASK_WAITING, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset.dataset_manager import DatasetManager
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager
from DCCLNetSlicerLib.logic.decision_sync import sync_review_decisions
from DCCLNetSlicerLib.logic.run_store import RunState, RunStore, TrainingRun


@dataclass
class TrainingOptions:
    """The budget, recipe and seed of a training run."""

    minutes: float | None = get_default_minutes("cpu")
    """The time budget. With None, `steps` or the recipe sets the budget."""
    steps: int | None = None
    recipe: str = "auto"
    """`auto`, `paper`, or the absolute path of a recipe file."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Overrides of the recipe's settings, such as the paper's three semi-supervised components."""
    seed: int = DEFAULT_SEED


class TrainingManager:
    """Trains on the case table, one run at a time.

    Attributes:
        last_started_run: The run that was most recently started or resumed through this object.
    """

    def __init__(self, workspace: Workspace, engine: EngineClient, dataset: DatasetManager) -> None:
        self.run_store = RunStore(workspace)
        self.last_started_run: TrainingRun | None = None
        self._workspace = workspace
        self._engine = engine
        self._dataset = dataset
        self._is_staging = False

    @property
    def is_busy(self) -> bool:
        """Whether a run is training, or its inputs are being staged."""
        return self._is_staging or self.run_store.active_run is not None

    def require_idle(self) -> None:
        """Raise `InputError` if a run is active, including one that another Slicer process started."""
        self.run_store.refresh()
        if self.is_busy:
            raise InputError("training-in-progress", "A training is running. Let it finish, or stop it, first.")

    def start_run(
        self,
        options: TrainingOptions,
        device: str,
        warm_start_path: Path | None,
        task_runner: TaskRunner,
        display_names: dict[Path, str],
    ) -> TaskGenerator[TrainingRun]:
        """Stage the table's active rows in a new run, and start its process.

        Args:
            options: The budget, recipe and seed.
            device: `auto`, or a torch device name.
            warm_start_path: A run directory or model file that provides the initial weights, or None.
            task_runner: Receives the progress of staging.
            display_names: Receives the names of the staged files, for formatting any error.

        Returns:
            The run, as soon as its process has started. The engine checks the dataset after that.

        Raises:
            InputError: Another run is active, or a node could not be written.
            EngineError: The recipe needs pretrained weights that are not installed.
        """
        self.require_idle()
        weights = self._workspace.find_pretrained_paths()
        # A setting that is given as text, such as "false", is left for the engine to parse.
        uses_cross_teaching = options.settings.get("vit", options.recipe == "paper") is True
        if uses_cross_teaching and SWIN_WEIGHTS.setting_name not in weights | options.settings:
            raise EngineError(
                "pretrained-weights-missing",
                "Cross teaching needs the pretrained weights. Press Set up, or switch it off.",
            )
        arguments = {
            "minutes": options.minutes,
            "steps": options.steps,
            "start_from": warm_start_path,
            "project": self._workspace.project.path,
            "recipe": options.recipe,
            "settings": options.settings,
            "weights": weights,
            "seed": options.seed,
            "device": device,
        }
        self._is_staging = True
        try:
            yield from sync_review_decisions(self._workspace.project, self._dataset)
            run = yield from self._stage_and_start(arguments, task_runner, display_names)
        finally:
            self._is_staging = False
        self.run_store.add_run(run)
        return run

    def resume_run(self, run: TrainingRun, device: str) -> None:
        """Continue `run` on `device` for the rest of its budget.

        Raises:
            InputError: Another run is active, or `run` cannot be resumed.
        """
        self.require_idle()
        if not run.can_resume:
            raise InputError(
                "run-not-resumable",
                "The run {path} is {state} and cannot be resumed. Start a new training.",
                path=run.path,
                state=run.state,
            )
        self._start_process(run, "resume", {"device": device})

    def cancel_run(self, run: TrainingRun) -> None:
        """Kill `run` if it is active, and delete it if it has nothing to resume from."""
        if run.state is RunState.RUNNING:
            run.cancel()
            if not run.run_directory.contains_run():
                self.run_store.discard_unstarted_run(run)

    def delete_run(self, run: TrainingRun) -> None:
        """Delete a `run` that has ended, or raise `InputError` if a job is using it."""
        if run.has_active_job or run.run_directory.is_locked():
            raise InputError(
                "run-in-use",
                "The training of {name} is in use for drafts or cross-validation. Cancel that first.",
                name=run.display_name,
            )
        self.run_store.delete_run(run)

    def discard_refused_run(self, run: TrainingRun) -> InputError:
        """Delete a refused `run`, and return an error that states the first finding. Repeated calls are safe."""
        if run.refusal_error is None:
            findings = [decode(Finding, record) for record in run.response["result"]["refused"]["findings"]]
            first_error, *other_errors = [finding for finding in findings if finding.severity == "error"]
            remainder = Message(" The list of scans shows {count} more.", count=len(other_errors))
            run.refusal_error = InputError(
                "invalid-dataset",
                "Training did not start. {cause}{remainder}",
                # The cause is rendered now, because the staged files that it names are about to be deleted.
                cause=format_engine_message(first_error.message, run.load_display_names() | run.staged_display_names),
                remainder=remainder if other_errors else "",
                finding_code=first_error.code,
            )
            self.run_store.discard_unstarted_run(run)
            self._dataset.checker.schedule_check()
        return run.refusal_error

    def run_job(
        self, run: TrainingRun, job_name: str, arguments: dict[str, Any], task_runner: TaskRunner
    ) -> TaskGenerator[list[str]]:
        """Run an engine job on a run that has a model, after any other job on that run has ended.

        Args:
            run: The run.
            job_name: `review` or `assess`.
            arguments: The job's arguments other than `run`.
            task_runner: Receives the progress.

        Returns:
            The messages of the job's warnings.

        Raises:
            EngineError: The job failed.
        """
        warnings = []

        def handle_event(event: dict[str, Any]) -> None:
            if event["kind"] == "warning":
                warnings.append(event["message"])
            else:
                task_runner.handle_event(event)

        # `has_active_job` covers the interval between starting a process and its acquiring the lock.
        while run.has_active_job or run.run_directory.is_locked():
            yield TASK_WAITING
        run.has_active_job = True
        try:
            yield from self._engine.run_job(job_name, {"run": run.run_directory.path, **arguments}, handle_event)
        finally:
            run.has_active_job = False
        return warnings

    def _stage_and_start(
        self, arguments: dict[str, Any], task_runner: TaskRunner, display_names: dict[Path, str]
    ) -> TaskGenerator[TrainingRun]:
        """Write all nodes again, since the checker's copies miss edits that a script made without a modified event."""
        case_table = self._dataset.case_table
        run = self.run_store.create_run()
        try:
            stager = InputStager(run.scans_directory, run.labels_directory)
            staged = yield from stager.write_dataset(case_table, case_table.active_rows, task_runner)
            run.staged_display_names = staged.display_names
            display_names.update(staged.display_names)
            staged.raise_if_incomplete()
            arguments = arguments | {"dataset": staged.to_json()}
            yield TASK_READY
            self._start_process(run, "train", arguments)
        except BaseException:  # includes GeneratorExit, which signals cancellation
            self.run_store.discard_unstarted_run(run)
            raise
        return run

    def _start_process(self, run: TrainingRun, job_name: str, arguments: dict[str, Any]) -> None:
        self._engine.release_workers(["segment"])  # frees its GPU memory
        run.start(self._engine, job_name, arguments)
        self.last_started_run = run
