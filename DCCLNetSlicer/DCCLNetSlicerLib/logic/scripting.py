"""Blocking forms of the module's operations, with argument validation. `DCCLNetSlicerLogic` documents them."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar, cast, get_args

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS
from dcclnet_core.config.recipe import BUILT_IN_RECIPES, BUILT_IN_WEIGHTS_SOURCES, DEFAULT_SEED
from dcclnet_core.errors import EngineError, InputError, translate_exceptions
from dcclnet_core.messages import join_messages
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import FourthAxis, ScanHeader
from dcclnet_core.utils.formatting import format_truncated_list
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TASK_WAITING, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.logic.dataset import case_import
from DCCLNetSlicerLib.logic.dataset.dataset_checker import TableCheckResult
from DCCLNetSlicerLib.logic.decision_sync import sync_review_decisions
from DCCLNetSlicerLib.logic.environment import create_not_set_up_error
from DCCLNetSlicerLib.logic.model_store import require_model
from DCCLNetSlicerLib.logic.run_store import RunState, TrainingRun
from DCCLNetSlicerLib.logic.segmentation_task import SegmentationTask, create_volume_targets
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.logic.training_manager import TrainingOptions
from DCCLNetSlicerLib.scene import nodes, sequences
from DCCLNetSlicerLib.scene.case_table_model import CaseRow
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.pairing import list_label_candidates

_POLL_INTERVAL_SECONDS = 0.02
_Result = TypeVar("_Result")
_logger = logging.getLogger(__name__)


class CaseInfo(NamedTuple):
    """A snapshot of one row of the case table. A node is None if the case has none in the scene."""

    name: str
    patient: str
    role: Role
    volume_node: Node | None
    segmentation_node: Node | None


def run_blocking(session: ModuleSession, create_task: Callable[[TaskRunner], TaskGenerator[_Result]]) -> _Result:
    """Run a task to completion while processing Qt events, so that the application stays responsive.

    Args:
        session: The session that the task uses.
        create_task: Creates the task, from the runner that receives its progress.

    Returns:
        The task's result.

    Raises:
        EngineError: The task failed. Any other exception from the task is raised too.
    """
    results: list[_Result] = []
    errors: list[Exception] = []
    task_runner = TaskRunner(errors.append)

    def store_result() -> TaskGenerator[None]:
        result = yield from create_task(task_runner)
        results.append(result)

    task_runner.start(store_result(), "")
    session.blocking_call_count += 1
    try:
        task_runner.advance_task()
        while task_runner.is_busy:
            time.sleep(_POLL_INTERVAL_SECONDS)
            slicer_api.process_events()
            task_runner.advance_task()
    finally:
        session.blocking_call_count -= 1
        task_runner.cancel()
    if errors:
        raise errors[0]
    return results[0]


def to_absolute_path(parameter: str, value: Path | str) -> Path:
    """Make a path argument absolute, since the engine's process has another working directory.

    Args:
        parameter: The argument's name, for the error message.
        value: The path. A leading `~` is expanded.

    Returns:
        The absolute path.

    Raises:
        InputError: `value` is not a path.
    """
    _require_type(parameter, value, str | os.PathLike, "a path")
    return Path(value).expanduser().absolute()


def list_missing_packages(session: ModuleSession) -> list[str]:
    """Inspect the engine's environment in `session`, and return the names of the missing packages."""
    run_blocking(session, lambda _: session.environment.inspect())
    return session.environment.missing_packages


def list_cases(session: ModuleSession) -> list[CaseInfo]:
    """Return the cases of `session`, in table order."""
    return [_create_case_info(session, row) for row in session.dataset.case_table.rows]


def add_case(
    session: ModuleSession, volume_node: Node, segmentation_node: Node | None, role: str | None, patient: str | None
) -> CaseInfo:
    """Implement `DCCLNetSlicerLogic.add_case` on `session`."""
    _require_volume_node(volume_node)
    if sequences.get_frame_names(volume_node):
        raise InputError(
            "volume-is-sequence",
            "volume_node '{name}' shows a sequence. Use add_cases_from_scene, which adds one case per frame.",
            name=volume_node.GetName(),
        )
    if segmentation_node is not None and segmentation_node not in list_label_candidates():
        raise InputError(
            "invalid-segmentation-node",
            "segmentation_node must be a segmentation or label map in the scene, not {value}.",
            value=_describe_argument(segmentation_node),
        )
    _require_choice("role", role, list(Role))
    _require_type("patient", patient, str | None, "a string")

    dataset = session.dataset
    rows = dataset.find_rows(volume_node) or [case_import.add_row_from_volume(dataset.case_table, volume_node)]
    row_keys = [rows[0].key]
    if segmentation_node is not None:
        dataset.assign_label(rows[0], segmentation_node)
    dataset.update_rows(dataset.case_table.get_rows(row_keys), role=Role(role) if role else None, patient=patient or "")
    return _create_case_info(session, dataset.case_table.get_rows(row_keys)[0])


def add_cases_from_scene(session: ModuleSession) -> list[CaseInfo]:
    """Implement `DCCLNetSlicerLogic.add_cases_from_scene` on `session`."""
    _, unpaired = case_import.add_rows_from_nodes(session.dataset.case_table)
    if unpaired.names:
        _logger.warning("These nodes were not paired: %s.", format_truncated_list(unpaired.names))
    return list_cases(session)


def add_cases_from_directory(
    session: ModuleSession, directory: Path | str, labels_directory: Path | str | None, fourth_axis: str | None
) -> list[CaseInfo]:
    """Implement `DCCLNetSlicerLogic.add_cases_from_directory` on `session`."""
    _require_choice("fourth_axis", fourth_axis, get_args(FourthAxis))
    _require_ready(session)
    scans_path = to_absolute_path("directory", directory)
    labels_path = to_absolute_path("labels_directory", labels_directory) if labels_directory else None
    axis = cast(FourthAxis | None, fourth_axis)
    result = run_blocking(session, lambda runner: session.dataset.add_directory(scans_path, labels_path, axis, runner))
    for line in case_import.summarize_findings(result.findings, scans_path):
        _logger.warning("%s", line)
    return list_cases(session)


def load_sample_cases(session: ModuleSession) -> list[CaseInfo]:
    """Implement `DCCLNetSlicerLogic.load_sample_cases` on `session`."""
    _require_ready(session)
    run_blocking(session, lambda _: session.dataset.load_samples())
    return list_cases(session)


def check_cases(session: ModuleSession) -> TableCheckResult:
    """Implement `DCCLNetSlicerLogic.check_cases` on `session`."""
    _require_ready(session)
    _require_cases(session)
    checker = session.dataset.checker

    def run_check(_: TaskRunner) -> TaskGenerator[None]:
        checker.schedule_check()  # the change token does not cover files on disk
        yield from sync_review_decisions(session.workspace.project, session.dataset)
        yield from checker.wait_for_check()

    run_blocking(session, run_check)
    _require_cases(session)  # the scene may have been closed during the check
    if checker.error:
        raise checker.error
    return checker.check_result


def resolve_finding(session: ModuleSession, choice: str) -> TableCheckResult:
    """Implement `DCCLNetSlicerLogic.resolve_finding` on `session`."""
    findings = session.dataset.checker.check_result.findings
    if not any(choice in finding.choices for finding in findings):
        raise InputError(
            "unknown-choice",
            "choice '{choice}' is not among the choices of the last check's findings. Call check_cases first.",
            choice=choice,
        )
    session.dataset.apply_choice(choice)
    return check_cases(session)


def create_training_options(
    minutes: float | None, steps: int | None, recipe: Path | str, settings: Mapping[str, Any] | None, seed: int | None
) -> TrainingOptions:
    """Validate these arguments of `DCCLNetSlicerLogic.train`, and convert them to JSON values and absolute paths."""
    for parameter, budget in (("minutes", minutes), ("steps", steps)):
        if budget is not None and not (isinstance(budget, Real) and math.isfinite(budget)):
            raise _create_invalid_argument_error(parameter, budget, "a finite number")
    _require_type("seed", seed, Integral | None, "an integer")
    _require_type("settings", settings, Mapping | None, "a dictionary")
    recipe_path = to_absolute_path("recipe", recipe)
    is_recipe_file = recipe not in BUILT_IN_RECIPES and recipe_path.exists()
    overrides = {name: _convert_numpy_value(value) for name, value in (settings or {}).items()}
    for name in overrides.keys() & {weights.setting_name for weights in PRETRAINED_WEIGHTS}:
        if str(overrides[name]).lower() not in BUILT_IN_WEIGHTS_SOURCES:
            overrides[name] = to_absolute_path(name, overrides[name])
    return TrainingOptions(
        minutes=_convert_numpy_value(minutes),
        steps=_convert_numpy_value(steps),
        recipe=str(recipe_path if is_recipe_file else recipe),
        settings=overrides,
        seed=DEFAULT_SEED if seed is None else int(seed),
    )


def start_training(
    session: ModuleSession, options: TrainingOptions, device: str, start_from: TrainingRun | Path | str | None
) -> TrainingRun:
    """Start the run that `DCCLNetSlicerLogic.train` describes on `session`, and return it without waiting."""
    _require_device_name(device)
    _require_ready(session)
    _require_cases(session)
    warm_start_path = None
    if isinstance(start_from, TrainingRun):
        warm_start_path = start_from.run_directory.path
    elif start_from:
        warm_start_path = to_absolute_path("start_from", start_from)
    return run_blocking(
        session, lambda runner: session.training.start_run(options, device, warm_start_path, runner, {})
    )


def resume_training(session: ModuleSession, run: TrainingRun, device: str) -> None:
    """Resume `run` of `session` on `device`, without waiting."""
    _require_run(run)
    _require_device_name(device)
    _require_ready(session)
    with translate_exceptions():
        run.refresh()
        session.training.resume_run(run, device)


def delete_run(session: ModuleSession, run: TrainingRun) -> None:
    """Implement `DCCLNetSlicerLogic.delete_run` on `session`."""
    _require_run(run)
    with translate_exceptions():
        run.refresh()
        if run.state is RunState.RUNNING:
            raise InputError(
                "training-in-progress", "The run {path} is training. Stop or cancel it first.", path=run.path
            )
        session.training.delete_run(run)


def wait_for_training(session: ModuleSession, run: TrainingRun, *, should_stop: bool = False) -> TrainingRun:
    """Implement `DCCLNetSlicerLogic.wait_for_training` or, with `should_stop`, `stop_training` on `session`."""
    _require_run(run)

    def poll_run(_: TaskRunner) -> TaskGenerator[None]:
        while True:
            run.refresh()
            if not run.read_new_events():
                yield TASK_READY
                continue
            if run.state is not RunState.RUNNING:
                return
            if should_stop and run.can_stop:
                run.stop()
            yield TASK_WAITING

    run_blocking(session, poll_run)
    if run.state is RunState.REFUSED:
        raise session.training.discard_refused_run(run)
    if run.state is RunState.CANCELLED:
        raise EngineError("training-cancelled", "The training in {path} was canceled.", path=run.path)
    if run.state in (RunState.FAILED, RunState.INTERRUPTED):
        run.process.read_result()  # raises the job's error, with the path of its log
    _log_training_warnings(run)
    return run


def segment(
    session: ModuleSession,
    volume_node: Node,
    model: TrainingRun | Path | str | None,
    device: str,
    scan_header: str | None,
) -> Node:
    """Implement `DCCLNetSlicerLogic.segment` on `session`."""
    _require_volume_node(volume_node)
    _require_choice("scan_header", scan_header, get_args(ScanHeader))
    _require_device_name(device)
    _require_ready(session)
    model_path = _resolve_model_path(session, model)
    name = nodes.get_display_name(volume_node)
    targets = create_volume_targets(session.dataset, volume_node)
    if scan_header:
        targets = [replace(target, scan_header=cast(ScanHeader, scan_header)) for target in targets]
    task = SegmentationTask(session, targets)
    run_blocking(session, lambda runner: task.run(model_path, device, runner))

    warnings = list(dict.fromkeys(task.warnings))
    if result_node := next((target.result_node for target in targets if target.result_node), None):
        for warning in warnings:
            _logger.warning("%s", warning)
        if task.empty_result_names:
            _logger.warning("Nothing was found in %s.", format_truncated_list(task.empty_result_names))
        return result_node
    if any(target.needs_header_confirmation for target in targets):
        raise InputError(
            "scan-header",
            "The geometry of '{name}' may have been lost. Pass scan_header='stated' if its header is correct, or "
            "scan_header='labelled' if it is stored like the labeled scans.",
            name=name,
        )
    if task.outdated_scan_names or any(target.result_path for target in targets):
        raise EngineError("scan-changed", "'{name}' was closed or changed during segmentation. Try again.", name=name)
    raise InputError(
        "scan-not-segmented", "'{name}' was not segmented. {cause}", name=name, cause=join_messages(" ", warnings)
    )


def _log_training_warnings(run: TrainingRun) -> None:
    display_names = run.load_display_names() if run.history.warnings else {}
    for warning in dict.fromkeys(run.history.warnings):
        _logger.warning("%s", format_engine_message(warning, display_names))
    if run.history.final_event and run.history.final_event["undertrained"]:
        _logger.warning("The model of %s is undertrained: it cannot segment its own labeled scans.", run.path)


def _resolve_model_path(session: ModuleSession, model: TrainingRun | Path | str | None) -> Path:
    if isinstance(model, TrainingRun):
        model.refresh()
        if not model.has_model:
            raise InputError(
                "no-model",
                "The run {path} is {state} and has no usable model. Wait for it, or pass another model.",
                path=model.path,
                state=model.state,
            )
        return model.model_path
    if model:
        return to_absolute_path("model", model)
    session.training.run_store.refresh()
    session.model_store.refresh()
    return require_model(next(iter(session.model_store.entries), None)).path


def _create_case_info(session: ModuleSession, row: CaseRow) -> CaseInfo:
    table = session.dataset.case_table
    return CaseInfo(
        table.get_case_name(row), row.patient, row.role, table.get_scan_node(row), table.get_label_node(row)
    )


def _convert_numpy_value(value: Any) -> Any:
    """Convert a NumPy scalar or array, which JSON cannot encode, to built-in types. Return other values unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _describe_argument(value: object) -> str:
    get_name = getattr(value, "GetName", None)
    return f"the {type(value).__name__} '{get_name()}'" if get_name else repr(value)


def _create_invalid_argument_error(parameter: str, value: object, expected: str) -> InputError:
    return InputError(
        "invalid-option",
        "{parameter} must be {expected}, not {value}.",
        parameter=parameter,
        expected=expected,
        value=_describe_argument(value),
    )


def _require_type(parameter: str, value: object, expected_type: type | UnionType, description: str) -> None:
    if not isinstance(value, expected_type):
        raise _create_invalid_argument_error(parameter, value, description)


def _require_run(run: TrainingRun) -> None:
    _require_type("run", run, TrainingRun, "a run from train or list_runs")


def _require_device_name(device: str) -> None:
    _require_type("device", device, str, "a string such as 'auto', 'cpu' or 'cuda:1'")


def _require_ready(session: ModuleSession) -> None:
    if not session.environment.is_ready:
        raise create_not_set_up_error()


def _require_cases(session: ModuleSession) -> None:
    if not session.dataset.case_table.active_rows:
        raise InputError("no-cases", "The case table has no case that is not ignored. Add cases first.")


def _require_volume_node(volume_node: Node) -> None:
    if volume_node not in nodes.list_volumes():
        raise InputError(
            "invalid-volume-node",
            "volume_node must be a scalar volume with image data in the scene, not {value}.",
            value=_describe_argument(volume_node),
        )


def _require_choice(parameter: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(
            "invalid-option",
            "{parameter} is '{value}'. Use one of: {choices}.",
            parameter=parameter,
            value=value,
            choices=", ".join(choices),
        )
