"""Assess a trained run: update its held-out scores, optionally cross-validate it, and write its report."""

from dataclasses import dataclass
from pathlib import Path

from dcclnet_core.config.loader import create_budget_overrides, load_recipe
from dcclnet_core.config.recipe import get_default_minutes
from dcclnet_core.data.discovery.loader import StrPath, to_absolute_path
from dcclnet_core.data.run_config_loader import load_and_update_run_config, load_run_config
from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.evaluation.label_discovery import update_test_labels
from dcclnet_core.reporting.html_report import write_report
from dcclnet_core.runtime.device import select_runtime
from dcclnet_core.runtime.timer import PausableTimer
from dcclnet_core.schemas.events import EventCallback, ignore_event
from dcclnet_core.storage.evaluation_summary import EvaluationSummary, format_dice_changes_by_round, get_outdated_notes
from dcclnet_core.storage.project import Project
from dcclnet_core.storage.run_config import RunConfig
from dcclnet_core.storage.run_directory import RunDirectory
from dcclnet_core.storage.run_locator import find_round_run, is_same_round, read_lineage
from dcclnet_core.utils.formatting import format_table
from dcclnet_core.workflows.cross_validate import MIN_FOLD_COUNT, run_cross_validation
from dcclnet_core.workflows.refresh_scores import refresh_scores, refresh_scores_if_modified


@dataclass(frozen=True)
class Assessment:
    """The result of `assess`."""

    sheets: list[EvaluationSummary]
    """The run's evaluation summaries, the most reliable first."""
    rounds: dict[Path, EvaluationSummary | None]
    """The preferred summary of each earlier round and of this run, by run directory, oldest first. None if unscored."""
    report: Path
    """The path of the HTML report."""
    notes: tuple[str, ...] = ()
    """Messages about scores that were dropped as outdated."""

    def __str__(self) -> str:
        lines = [*(summary.summary for summary in self.sheets), *self.notes]
        if not lines:
            lines.append("No case was held out, so its accuracy is unknown. Use --cross-validate to measure it.")
        for summary in self.sheets:
            lines += [f"Warning: {summary.format_label_warning(case)}" for case in summary.suspects]
        if len(self.rounds) > 1:
            changes = format_dice_changes_by_round(list(self.rounds.values()))
            rows = [
                (str(path), summary.dice_text_with_status if summary else "not measured", change)
                for (path, summary), change in zip(self.rounds.items(), changes, strict=True)
            ]
            lines += ["", format_table(("Round", "Dice", "Change"), rows), ""]
        return "\n".join((*lines, f"Report: {self.report}"))


def assess(
    run_folder: StrPath,
    *,
    cross_validate: bool = False,
    minutes: float | None = None,
    steps: int | None = None,
    folds: int | None = None,
    names: bool = False,
    device: str = "auto",
    on_event: EventCallback = ignore_event,
) -> Assessment:
    """Collect a run's scores, recompute those whose inputs have changed, and rewrite its report.

    Args:
        run_folder: The run directory.
        cross_validate: Whether to run cross-validation on the labeled patients.
        minutes: The total time budget for all folds. The default depends on the device.
        steps: The step budget for each fold, as an alternative to `minutes`.
        folds: The number of folds. By default it is 2 to 5, depending on the budget.
        names: Whether to also write a report that includes case and patient names.
        device: `auto`, `cpu`, `cuda`, an indexed GPU such as `cuda:1`, or `mps`.
        on_event: Receives progress events and warnings.

    Returns:
        The evaluation summaries of the run and of its earlier rounds, and the path of the report.

    Raises:
        InputError: The run has no model; `minutes`, `steps` or `folds` is out of range, or is given without
            `cross_validate`; or cross-validation has an invalid labeled case or fewer than two labeled patients.
        EngineError: Cross-validation was stopped, the disk is full, or memory is exhausted.
    """
    with PausableTimer() as timer, translate_exceptions():
        run = RunDirectory(to_absolute_path(run_folder))
        run.require_model()
        _validate_cross_validation_options(cross_validate, minutes, steps, folds)
        update_test_labels(run)
        with run.acquire_lock():
            run_config = load_and_update_run_config(run)
            is_finished = run.result_path.exists()
            has_changed = refresh_scores(run, run_config.dataset, device, on_event, is_finished=is_finished)
            if cross_validate:
                if has_changed:  # The report must be current even if cross-validation fails or is canceled.
                    write_report(run)
                minutes = minutes or get_default_minutes(select_runtime(device).device.type)
                run_cross_validation(run, device, minutes, steps, folds, timer, on_event).save(run)
                run.outdated_cross_validation_path.unlink(missing_ok=True)
            write_report(run)
            if names:
                write_report(run, include_names=True)
        round_directories = _list_round_directories(run, run_config)
        for directory in round_directories[:-1]:
            refresh_scores_if_modified(RunDirectory(directory), device, on_event)
        rounds = {path: EvaluationSummary.load_preferred(RunDirectory(path)) for path in round_directories}
        report_path = run.named_report_path if names else run.report_path
        return Assessment(EvaluationSummary.load_all(run), rounds, report_path, tuple(get_outdated_notes(run)))


def _validate_cross_validation_options(
    is_enabled: bool, minutes: float | None, steps: int | None, fold_count: int | None
) -> None:
    budget_overrides = create_budget_overrides(minutes, steps)
    if (budget_overrides or fold_count) and not is_enabled:
        options = {"--minutes": minutes, "--steps": steps, "--folds": fold_count}
        raise InputError(
            "option-requires-cross-validation",
            "Only cross-validation uses {options}. Pass --cross-validate too.",
            options=" ".join(f"{name} {value}" for name, value in options.items() if value is not None),
        )
    if fold_count is not None and fold_count < MIN_FOLD_COUNT:
        raise InputError(
            "invalid-option",
            "The number of folds is {fold_count}. Cross-validation needs at least {min_fold_count} folds.",
            fold_count=fold_count,
            min_fold_count=MIN_FOLD_COUNT,
        )
    load_recipe("auto", budget_overrides)  # This raises an error if the budget is out of range.


def _list_round_directories(run: RunDirectory, run_config: RunConfig) -> list[Path]:
    """List the earlier rounds of the run's project, or else its warm-start ancestors, followed by the run itself."""
    lineage = read_lineage(run)
    project_rounds = Project(run_config.project_directory).read_rounds() if run_config.project_directory else []
    run_indices = [index for index, project_round in enumerate(project_rounds) if is_same_round(lineage, project_round)]
    if run_indices:
        earlier_runs = [
            find_round_run(project_round, run.path)
            for project_round in project_rounds[: run_indices[-1]]
            if not is_same_round(lineage, project_round)
        ]
        return [*dict.fromkeys(earlier_run.path for earlier_run in earlier_runs if earlier_run), run.path]

    directories = [run.path]
    while run_config.parent_model_path:
        parent_run = RunDirectory(run_config.parent_model_path.parent)
        if parent_run.path in directories or not parent_run.contains_run():
            break
        directories.append(parent_run.path)
        run_config = load_run_config(parent_run)
    return directories[::-1]
