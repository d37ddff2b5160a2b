"""Check a new run's data for leakage from earlier training rounds, and record the run's lineage for later rounds."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dcclnet_core.data.checks.dataset_checks import check_dataset
from dcclnet_core.data.checks.lineage import apply_held_out_roles, create_lineage
from dcclnet_core.data.checks.report import DatasetReport, InvalidDatasetError
from dcclnet_core.data.run_config_loader import load_run_config
from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.error_hints import ErrorHint
from dcclnet_core.storage.change_detection.input_files import is_case_unavailable
from dcclnet_core.storage.model_metadata import read_model_metadata
from dcclnet_core.storage.project import Lineage, Project
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.run_locator import is_same_round, read_lineage
from dcclnet_core.utils.codec import decode, encode


def begin_round(
    run: RunDirectory, run_config: RunConfig, raise_if_cancelled: Callable[[], None]
) -> tuple[RunConfig, DatasetReport]:
    """Check a run's dataset against earlier rounds, then store its configuration, dataset report and lineage.

    If the run belongs to a project, it is added to the project's rounds.

    Args:
        run: The new run. The caller must hold its lock.
        run_config: The run's configuration.
        raise_if_cancelled: Called after each case is read. It raises an exception to abort the check.

    Returns:
        The configuration with the held-out roles that earlier rounds impose, and the dataset report.

    Raises:
        InvalidDatasetError: A finding blocks training.
        InputError: The dataset has held-out cases, and the training patients of the warm-start model are unknown.
    """
    project = Project(run_config.project_directory) if run_config.project_directory else None
    previous_rounds = project.read_rounds() if project else []
    parent_model_path = run_config.parent_model_path
    parent_run = find_source_run(parent_model_path, run.path.parent) if parent_model_path else None
    parent_lineage = _load_or_reconstruct_lineage(parent_run) if parent_run else None
    if parent_lineage and not any(is_same_round(previous, parent_lineage) for previous in previous_rounds):
        previous_rounds.append(parent_lineage)
    report = check_dataset(_remove_test_labels(run_config.dataset), raise_if_cancelled, previous_rounds, parent_lineage)
    if report.errors:
        raise InvalidDatasetError(report)

    stored_lineage = read_lineage(run)  # A run that is restarted after a move remains the same round.
    original_directory = stored_lineage.run_directory if stored_lineage else str(run.path)
    lineage = create_lineage(original_directory, report.cases, previous_rounds, parent_lineage)
    if parent_model_path and not (parent_lineage and parent_lineage.is_complete):
        _require_no_held_out_cases(parent_model_path, report)
        lineage = replace(lineage, is_complete=False)

    dataset = apply_held_out_roles(run_config.dataset, report.cases, unlabeled_role=Role.IGNORED)
    run_config = replace(run_config, dataset=dataset)
    run_config.save(run)
    run.write_record(run.dataset_report_path, report.to_json())
    run.write_record(run.lineage_path, encode(lineage))
    if project:
        project.add_round(lineage)
    return run_config, report


def find_source_run(model_path: Path, runs_directory: Path) -> RunDirectory | None:
    """Find the run that produced a model, by the checksum of its weights.

    Args:
        model_path: The model file. Its directory is checked first.
        runs_directory: The directory whose subdirectories are checked next, in case the file is a copy.

    Returns:
        The run, or None if no run has the same weights.

    Raises:
        InputError: `model_path` is not a readable model.
    """
    weights_sha256 = read_model_metadata(model_path)["weights_sha256"]
    for directory in (model_path.parent, *sorted(runs_directory.iterdir())):
        run = RunDirectory(directory)
        with suppress(InputError, OSError):
            if run.contains_run() and read_model_metadata(run.model_path)["weights_sha256"] == weights_sha256:
                return run
    return None


def _load_or_reconstruct_lineage(run: RunDirectory) -> Lineage:
    if not run.lineage_path.exists():  # Runs before format 3 stored no lineage.
        summaries = check_dataset(_remove_test_labels(load_run_config(run).dataset)).cases
        is_complete = not any(is_case_unavailable(summary.case) for summary in summaries)
        return replace(create_lineage(str(run.path), summaries, (), None), is_complete=is_complete)
    with run.open_record(run.lineage_path) as record:
        return decode(Lineage, record)


def _remove_test_labels(dataset: Dataset) -> Dataset:
    """Remove the labels of test cases, which must not be read before the model is trained.

    Test scans remain, because they are checked for copies of training scans.
    """
    cases = tuple(replace(case, label_path=None) if case.role is Role.TEST else case for case in dataset.cases)
    return replace(dataset, cases=cases)


def _require_no_held_out_cases(model_path: Path, report: DatasetReport) -> None:
    if any(not summary.case.role.is_training for summary in report.cases):
        raise InputError(
            "unknown-model-lineage",
            "There is no record of the patients that {path} was trained on, so they may be among the test or "
            "validation cases. {hint}",
            path=model_path,
            hint=ErrorHint.PROVIDE_SOURCE_RUN,
        )
