"""The presenter of the Scores panel: scores by round, cross-validation, the report and volume measurements."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dcclnet_core.config.recipe import get_default_minutes
from dcclnet_core.errors import InputError
from dcclnet_core.storage.evaluation_summary import format_dice_changes_by_round, get_outdated_notes
from dcclnet_core.utils.formatting import format_count, format_truncated_list, write_csv
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TaskGenerator
from DCCLNetSlicerLib.logic import volumetry
from DCCLNetSlicerLib.logic.run_store import TrainingRun
from DCCLNetSlicerLib.logic.score_tracker import InputChangeMonitor
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.presenters.base import Presenter, StatusMessage
from DCCLNetSlicerLib.presenters.run_jobs import execute_run_job
from DCCLNetSlicerLib.presenters.setup import SetupPresenter
from DCCLNetSlicerLib.presenters.train import TrainPresenter
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.table_node import create_table_node

_MAX_LABEL_WARNINGS = 5


class ScoresPresenter(Presenter):
    """Presents the evaluation of each run that has a model.

    Attributes:
        table_rows_by_run: Each run's name, labeled scan count, Dice and change from the previous round, newest first.
        score_summary: The details of the selected run's scores.
        has_unconfirmed_header: Whether the last measurement skipped a scan because it has a default header.
        are_headers_confirmed: Whether to measure such scans with the geometry that their headers state.
    """

    def __init__(
        self, session: ModuleSession, setup_presenter: SetupPresenter, train_presenter: TrainPresenter
    ) -> None:
        super().__init__()
        self.table_rows_by_run: dict[TrainingRun, tuple[str, ...]] = {}
        self.score_summary: StatusMessage | None = None
        self.cross_validation_minutes: float = get_default_minutes("cpu")
        self.volume_table_node: Node | None = None
        self.has_unconfirmed_header = False
        self.are_headers_confirmed = False
        self._session = session
        self._setup_presenter = setup_presenter
        self._train_presenter = train_presenter
        self._change_token: object = None
        self._input_monitor = InputChangeMonitor()

    @property
    def selected_run(self) -> TrainingRun | None:
        """The run that is selected in the Train panel, if it has a model."""
        run = self._train_presenter.selected_run
        return run if run in self.table_rows_by_run else None

    def update(self) -> None:
        """Rescore the selected run if its input files changed, and format the scores again if they changed."""
        runs = [run for run in reversed(self._session.training.run_store.entries) if run.has_model]
        for run in runs:
            run.set_table_case_hashes(self._session.dataset.checker.check_result.case_hashes_by_scan)
        selected_run = self._train_presenter.selected_run
        can_rescore = selected_run in runs and self._setup_presenter.is_ready and not self.is_busy
        if selected_run and can_rescore and self._input_monitor.poll_changes(selected_run.run_directory):
            selected_run.score_revision += 1
            self.task_runner.start(self._rescore_run(selected_run), "Updating the scores.")
        change_token = (runs, selected_run, [run.score_revision for run in runs])
        if change_token != self._change_token:
            self._change_token = change_token
            self._format_scores(runs)

    def select_run(self, run: TrainingRun) -> None:
        """Select `run` here and in the Train panel."""
        self._train_presenter.selected_run = run

    def cross_validate(self) -> None:
        """Start cross-validating the selected run."""
        run = self._require_selected_run()
        task = self._assess_run(run, cross_validate=True, minutes=self.cross_validation_minutes)
        self._start_engine_task(task, "Cross-validating.")

    def open_report(self, open_file: Callable[[Path], None], *, include_names: bool) -> None:
        """Start writing the selected run's report, with case names if `include_names`, and pass it to `open_file`."""
        task = self._write_report(self._require_selected_run(), open_file, include_names=include_names)
        self._start_engine_task(task, "Writing the report.")

    def measure_volumes(self, csv_path: Path | None = None) -> None:
        """Start measuring volumes, and write them to `csv_path` or, if it is None, to a table node."""
        self._start_engine_task(self._measure_volumes(csv_path), "Measuring.")

    def _format_scores(self, runs: list[TrainingRun]) -> None:
        """Format the table and the summary. `runs` is in chronological order."""
        summaries = [next(iter(run.load_evaluation_summaries()), None) for run in runs]
        dice_changes = dict(zip(runs, format_dice_changes_by_round(summaries), strict=True))
        rows_by_run = {}
        for run, summary in zip(runs, summaries, strict=True):
            dice_text = summary.dice_text_with_status if summary else "Not measured"
            rows_by_run[run] = (run.display_name, str(run.labeled_scan_count), dice_text, dice_changes[run])
        self.table_rows_by_run = dict(reversed(rows_by_run.items()))
        selected_run = self.selected_run
        self.score_summary = _create_score_summary(selected_run, dice_changes[selected_run]) if selected_run else None

    def _require_selected_run(self) -> TrainingRun:
        if not self.selected_run:
            raise InputError("no-run-selected", "Choose a round first.")
        return self.selected_run

    def _start_engine_task(self, task: TaskGenerator[None], status_text: str) -> None:
        self._setup_presenter.require_ready()
        self.start_task(task, status_text)

    def _assess_run(self, run: TrainingRun, **options: Any) -> TaskGenerator[None]:
        arguments = {"device": self._setup_presenter.device, **options}
        yield from execute_run_job(self._session.training, run, "assess", arguments, self)
        run.score_revision += 1

    def _rescore_run(self, run: TrainingRun) -> TaskGenerator[None]:
        yield from self._assess_run(run)
        self._session.dataset.checker.schedule_check()  # the last check may have read these files before they changed

    def _write_report(
        self, run: TrainingRun, open_file: Callable[[Path], None], *, include_names: bool
    ) -> TaskGenerator[None]:
        report_path = run.run_directory.named_report_path if include_names else run.run_directory.report_path
        yield from self._assess_run(run, names=include_names)  # an existing report may be outdated
        open_file(report_path)
        self.message = StatusMessage(f"The report is {report_path}.")

    def _measure_volumes(self, csv_path: Path | None) -> TaskGenerator[None]:
        table = yield from volumetry.measure_volumes(
            self._session, self.task_runner, are_headers_confirmed=self.are_headers_confirmed
        )
        self.has_unconfirmed_header = table.has_unconfirmed_header
        if csv_path:
            write_csv(csv_path, table.header, table.rows)
        else:
            self.volume_table_node = create_table_node("DCCLNet volumes", table.header, table.rows)
            slicer_api.show_table(self.volume_table_node)
        segmentations = format_count(len(table.rows) - len(table.skipped_names), "segmentation")
        text = f"The volumes of {segmentations} are in {csv_path or 'the table view'}."
        if table.skipped_names:
            text += f" Left out, with the reason in the Note column: {format_truncated_list(table.skipped_names)}."
        self.message = StatusMessage(text, "warning" if table.skipped_names else "good")


def _create_score_summary(run: TrainingRun, dice_change: str) -> StatusMessage:
    notes = get_outdated_notes(run.run_directory, "Press Cross-validate to repeat it.")
    summaries = run.load_evaluation_summaries()
    if not summaries:
        advice = "Its accuracy is unknown. Cross-validate it, or give some outlined scans the role Test and train."
        return StatusMessage("\n".join(notes) or advice)
    lines = [f"{summary.summary} {summary.evaluation.describe_distances()}" for summary in summaries]
    lines += notes
    if dice_change:
        lines.append(f"Against the round before: {dice_change}.")
    label_warnings = [summary.format_label_warning(case) for summary in summaries for case in summary.suspects]
    lines += label_warnings[:_MAX_LABEL_WARNINGS]
    return StatusMessage("\n".join(lines), "warning" if label_warnings else "note")
