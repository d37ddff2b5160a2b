"""Start or resume a training run: check the data, train, score the model and write the report."""

import operator
import shutil
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Unpack

import numpy as np

from dcclnet_core.config.loader import create_budget_overrides, load_recipe
from dcclnet_core.config.recipe import DEFAULT_SEED
from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.report import DatasetReport
from dcclnet_core.data.discovery.loader import StrPath, load_dataset, to_absolute_path
from dcclnet_core.data.draft_detection import hold_out_validation_patients
from dcclnet_core.data.run_config_loader import load_and_update_run_config
from dcclnet_core.errors import EngineError, InputError, translate_exceptions
from dcclnet_core.messages import Message, join_messages
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.dataset_options import DatasetOptions
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.schemas.events import Event, EventCallback, ignore_event
from dcclnet_core.storage.evaluation_summary import get_outdated_notes
from dcclnet_core.storage.run_config import DataSource, RunConfig
from dcclnet_core.storage.run_directory import RunDirectory, resolve_model_path
from dcclnet_core.storage.training_result import TrainingResult
from dcclnet_core.utils.codec import encode
from dcclnet_core.utils.formatting import format_truncated_list
from dcclnet_core.workflows.lineage import begin_round
from dcclnet_core.workflows.refresh_scores import refresh_scores, refresh_scores_if_modified

_MAX_SEED = 2**32 - 1
_SPACING_RELATIVE_TOLERANCE = 1e-4  # Saving a scan in another format rounds its spacing.


def train(
    data: StrPath | Dataset,
    *,
    out: StrPath,
    labels: StrPath | None = None,
    unlabeled: StrPath | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: StrPath = "auto",
    settings: Mapping[str, object] | None = None,
    seed: int = DEFAULT_SEED,
    device: str = "auto",
    labeled_only: bool = False,
    start_from: StrPath | None = None,
    project: StrPath | None = None,
    on_event: EventCallback = ignore_event,
    **dataset_options: Unpack[DatasetOptions],
) -> TrainingResult:
    """Train a model in a new run directory.

    Args:
        data: A directory of scans, a dataset YAML or a `Dataset`.
        out: The run directory, which must be new or empty.
        labels: The label directory. By default, labels are searched for in `data`.
        unlabeled: A directory of additional scans to use without labels.
        minutes: The time budget. If neither `minutes` nor `steps` is given, the recipe's budget applies.
        steps: The step budget, as an alternative to `minutes`.
        recipe: `auto`, `paper` or the path of a recipe YAML.
        settings: Overrides of individual recipe settings, by name.
        seed: The random seed, from 0 to 2**32 - 1.
        device: `auto`, `cpu`, `cuda`, an indexed GPU such as `cuda:1`, or `mps`.
        labeled_only: Whether to exclude the unlabeled scans.
        start_from: A run directory or model file for a warm start.
        project: A project directory that records the test patients of all rounds.
        on_event: Receives every event of the run.
        **dataset_options: The keys of `DatasetOptions`, which resolve ambiguous data.

    Returns:
        The model's path and the training statistics. If the run was stopped, `finished` is False and it can be resumed.

    Raises:
        InputError: A finding blocks training; a setting, `seed` or `start_from` is invalid; `out` is not empty; or the
            time budget ends before training begins.
        EngineError: The run was stopped before training began, or it failed, for example because the disk is full or
            memory is exhausted.
        TypeError: A keyword argument is unknown.
    """
    with PausableTimer() as timer, translate_exceptions():
        loaded_recipe = load_recipe(str(recipe), {**(settings or {}), **create_budget_overrides(minutes, steps)})
        # The caller may pass a NumPy integer or a `torch.device`, neither of which can be stored as JSON.
        seed = operator.index(seed)
        device = str(device)
        if not 0 <= seed <= _MAX_SEED:
            raise InputError(
                "invalid-option", "The seed is {seed}. It must lie from 0 to {max_seed}.", seed=seed, max_seed=_MAX_SEED
            )
        dataset = load_dataset(data, labels, unlabeled, **dataset_options)
        dataset = hold_out_validation_patients(dataset, loaded_recipe.validation_patients, seed)
        # The planner also reads unlabeled scans if it has to derive the flip probability.
        needs_unlabeled_scans = loaded_recipe.uses_unlabeled_data or loaded_recipe.flip_probability is None
        if labeled_only or not needs_unlabeled_scans:
            dataset = dataset.exclude_role(Role.UNLABELED)
        parent_model_path = resolve_model_path(to_absolute_path(start_from)) if start_from else None
        project_directory = to_absolute_path(project) if project else None
        data_source = None
        if not isinstance(data, Dataset):
            data_source = _create_data_source(data, labels, unlabeled, dataset_options, dataset)
        run_config = RunConfig(loaded_recipe, seed, device, dataset, parent_model_path, project_directory, data_source)
        return start_run(RunDirectory(to_absolute_path(out)), run_config, timer, on_event)


def start_run(
    run: RunDirectory, run_config: RunConfig, timer: PausableTimer, on_event: EventCallback
) -> TrainingResult:
    """Create a run directory and train in it.

    Args:
        run: The run directory, which must be new or empty.
        run_config: The recipe, seed, device and dataset.
        timer: The timer whose elapsed time counts against the time budget.
        on_event: Receives every event of the run.

    Returns:
        The result of the finished or stopped run.

    Raises:
        InputError: The directory is not empty, or the data cannot be trained on.
        EngineError: The run was stopped before training began, or it failed.
    """
    with run.acquire_for_new_run():
        run_config.save(run)
        return _execute_run(run, run_config, timer, on_event)


def resume(run_folder: StrPath, *, device: str | None = None, on_event: EventCallback = ignore_event) -> TrainingResult:
    """Continue a stopped or killed run. For a finished run, only update its outdated scores.

    Args:
        run_folder: The run directory.
        device: The device, as in `train`. None selects the run's original `device` argument.
        on_event: Receives every event of the run.

    Returns:
        The same result as `train`.

    Raises:
        InputError: The directory contains no run, the inputs of an unfinished run have changed, or the model file of a
            finished run is missing.
        EngineError: The run was stopped before training began, or it failed, for example because the disk is full or
            memory is exhausted.
    """
    with PausableTimer() as timer, translate_exceptions():
        run = RunDirectory(to_absolute_path(run_folder))
        if not run.contains_run():
            raise InputError(
                "run-not-found",
                "{path} contains no run. Set --resume to the directory that was passed to --out.",
                path=run.path,
            )
        if not run.result_path.exists():
            with run.acquire_lock():
                if not run.result_path.exists():  # Another process may have finished before the lock was acquired.
                    run_config = load_and_update_run_config(run)
                    run.stop_file_path.unlink(missing_ok=True)
                    return _execute_run(run, replace(run_config, device=device or run_config.device), timer, on_event)
        result = TrainingResult.load(run)
        if not run.model_path.exists():
            raise InputError(
                "model-not-found",
                "This run has finished, but {path} is missing. Restore it, or delete {result_filename} "
                "and resume again to write it from the last checkpoint.",
                path=run.model_path,
                result_filename=run.result_path.name,
            )
        refresh_scores_if_modified(run, device, on_event)
        message = join_messages("\n", ("This run has nothing left to do.", *get_outdated_notes(run), str(result)))
        on_event(Event("finished", message, encode(result)))
        return result


def _create_data_source(
    data: StrPath, labels: StrPath | None, unlabeled: StrPath | None, dataset_options: DatasetOptions, dataset: Dataset
) -> DataSource:
    """Record the arguments that `dataset` was loaded from, in types that can be stored as JSON."""
    segments = {str(old_name): str(new_name) for old_name, new_name in (dataset_options.get("segments") or {}).items()}
    integer_options = {key: int(value) for key, value in dataset_options.items() if isinstance(value, np.integer)}
    return DataSource(
        data_path=to_absolute_path(data),
        labels_path=to_absolute_path(labels) if labels else None,
        unlabeled_path=to_absolute_path(unlabeled) if unlabeled else None,
        dataset_options={**dataset_options, **integer_options, "segments": segments},
        listed_label_paths={case.name: str(case.label_path) for case in dataset.cases if case.label_path},
    )


def _execute_run(
    run: RunDirectory, run_config: RunConfig, timer: PausableTimer, on_event: EventCallback
) -> TrainingResult:
    """Check the data, train, score the model and write the report. The caller must hold the run's lock."""
    is_first_start = not run.plan_path.exists()

    def emit_event(event: Event) -> None:
        run.record_event(event)
        on_event(event)

    def raise_if_cancelled() -> None:
        if run.stop_file_path.exists():
            raise EngineError(
                "stopped-before-training",
                "Stopped before training began, so there is no new model. {hint}",
                hint=ErrorHint.RESUME_TRAINING,
            )
        budget_minutes = run_config.recipe.minutes
        if is_first_start and budget_minutes and timer.get_elapsed_seconds() > 60 * budget_minutes:
            raise InputError(
                "time-budget-too-short",
                "Starting and reading the scans take all of the {minutes:g} min. {hint}",
                minutes=budget_minutes,
                hint=ErrorHint.INCREASE_TIME_BUDGET,
            )

    with _record_failures(run), translate_exceptions(out_of_memory_hint=ErrorHint.REDUCE_MEMORY_USAGE):
        dataset = run_config.dataset.exclude_role(Role.IGNORED)
        if not is_first_start:
            dataset = dataset.exclude_role(Role.TEST)
        emit_event(Event("reading", f"Reading {len(dataset.cases)} scans."))
        if is_first_start:
            run_config, report = begin_round(run, run_config, raise_if_cancelled)
            emit_event(Event("data", report.summary))
            for finding in report.findings:
                message = Message("{severity}: {text}", severity=finding.severity.capitalize(), text=finding.message)
                emit_event(Event("finding", message, {"finding": encode(finding)}))
        else:  # Changes to voxels and labels are detected later, by the plan's case hashes.
            report = check_dataset(dataset, raise_if_cancelled)
            _require_same_spacing(run, report)

        # These modules import torch, which is slow. Errors in the data are reported above without that delay.
        from dcclnet_core.reporting.html_report import write_report
        from dcclnet_core.workflows.build_trainer import build_and_run_trainer

        result = build_and_run_trainer(run, run_config, report, timer, emit_event, raise_if_cancelled)
        run.stop_file_path.unlink(missing_ok=True)
        if result.finished:
            _score_final_model(run, run_config, emit_event)
        write_report(run)
        if result.finished:
            shutil.rmtree(run.cache_directory, ignore_errors=True)  # Only training uses the cached copy of the scans.
            result.save(run)
        emit_event(Event("finished" if result.finished else "stopped", str(result), encode(result)))
        return result


def _score_final_model(run: RunDirectory, run_config: RunConfig, on_event: EventCallback) -> None:
    """Score the held-out cases. A failure is only a warning, because the model is usable without scores."""
    try:
        with translate_exceptions():
            refresh_scores(run, run_config.dataset, run_config.device, on_event, is_finished=True)
    except EngineError as error:
        on_event(Event("warning", Message("Warning: the model could not be scored. {cause}", cause=error)))


def _require_same_spacing(run: RunDirectory, report: DatasetReport) -> None:
    """Raise an error if a scan's spacing has changed. The plan depends on it, and the case hashes do not cover it."""
    stored_summaries = run.read_case_summaries()
    changed_paths = []
    for summary in report.cases:
        stored_spacing = stored_summaries.get(summary.case.name, {}).get("spacing")
        if not (summary.grid and stored_spacing):
            continue
        spacing = summary.grid.spacing
        if not np.allclose(sorted(stored_spacing), sorted(spacing), rtol=_SPACING_RELATIVE_TOLERANCE, atol=0):
            changed_paths.append(summary.case.image_path)
    if changed_paths:
        raise InputError(
            "spacing-changed",
            "The voxel spacing has changed since this run began: {paths}. "
            "Restore the original files, or start a new run.",
            paths=format_truncated_list(changed_paths),
        )


@contextmanager
def _record_failures(run: RunDirectory) -> Iterator[None]:
    """Write any exception to the run's event log and its traceback to the text log, then raise it again."""
    try:
        yield
    except Exception as error:
        message = error.message if isinstance(error, EngineError) else str(error)
        with suppress(OSError):  # The disk may be full.
            run.record_event(Event("failed", message or type(error).__name__))
            run.append_to_log(traceback.format_exc())
        raise
