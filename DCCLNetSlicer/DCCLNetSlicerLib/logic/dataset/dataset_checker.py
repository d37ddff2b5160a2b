"""Run the engine's dataset checks whenever the case table or its nodes change."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import decode
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TASK_WAITING, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager, StagedDataset
from DCCLNetSlicerLib.scene.case_table_model import CaseTableModel

_DEBOUNCE_SECONDS = 0.3
_SEVERITY_ORDER = ("error", "warning", "note")


@dataclass(frozen=True)
class TableCheckResult:
    """The result of checking the case table."""

    findings: list[Finding] = field(default_factory=list)
    """All findings, most severe first. Their messages use Slicer's hints and node names."""
    findings_by_row_key: dict[str, list[Finding]] = field(default_factory=dict)
    classes: tuple[LabelClass, ...] = ()
    unnamed_values: tuple[int, ...] = ()
    """The values that occur in label maps, which do not store class names."""
    scan_hash_by_row_key: dict[str, str] = field(default_factory=dict)
    draft_row_keys: frozenset[str] = frozenset()
    """The keys of the rows whose label is an unedited prediction."""
    case_hashes_by_scan: dict[str, frozenset[str]] = field(default_factory=dict)
    """The case hashes of the labeled rows, by scan hash."""

    @property
    def can_train(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    @classmethod
    def from_response(cls, response: dict[str, Any], staged: StagedDataset) -> "TableCheckResult":
        """Build the result from the engine's `response` to a `check` job on the `staged` dataset."""
        paths_by_case_name = {case.name: (*case.source.file_paths, case.label_path) for case in staged.dataset.cases}
        findings = []
        findings_by_row_key = defaultdict(list)
        for record in sorted(response["findings"], key=lambda record: _SEVERITY_ORDER.index(record["severity"])):
            case_names = [name for name in (record["case"], *record["others"]) if name in paths_by_case_name]
            display_names = {
                path: staged.display_names[path]
                for name in case_names
                for path in paths_by_case_name[name]
                if path in staged.display_names
            }
            finding = replace(decode(Finding, record), message=format_engine_message(record["message"], display_names))
            findings.append(finding)
            for name in case_names:
                findings_by_row_key[staged.rows_by_case_name[name].key].append(finding)

        scan_hash_by_row_key = {}
        draft_row_keys = set()
        case_hashes_by_scan = defaultdict(set)
        for summary in response["cases"]:
            row_key = staged.rows_by_case_name[summary["name"]].key
            if summary["identity"]:
                scan_hash_by_row_key[row_key] = summary["identity"]
            if summary["unedited_draft"]:
                draft_row_keys.add(row_key)
            if summary["fingerprint"]:
                case_hashes_by_scan[summary["identity"]].add(summary["fingerprint"])
        return cls(
            findings=findings,
            findings_by_row_key=dict(findings_by_row_key),
            classes=tuple(decode(LabelClass, record) for record in response["classes"]),
            unnamed_values=tuple(response["bare_values"]),
            scan_hash_by_row_key=scan_hash_by_row_key,
            draft_row_keys=frozenset(draft_row_keys),
            case_hashes_by_scan={scan_hash: frozenset(hashes) for scan_hash, hashes in case_hashes_by_scan.items()},
        )


class DatasetChecker:
    """Keeps `check_result` up to date with the case table.

    Attributes:
        check_result: The last result. It describes the table's present content only if `is_current` is true.
        error: The exception that ended the last check, if it failed.
    """

    def __init__(self, workspace: Workspace, engine: EngineClient, case_table: CaseTableModel) -> None:
        self.check_result = TableCheckResult()
        self.is_current = False
        self.error: Exception | None = None
        self.task_runner = TaskRunner(self._record_failure)
        self._workspace = workspace
        self._engine = engine
        self._case_table = case_table
        self._stager: InputStager | None = None
        self._change_token: Hashable = None
        self._scheduled_time: float | None = None
        self._waiter_count = 0

    @property
    def is_pending(self) -> bool:
        """Whether a check is scheduled or running."""
        return self._scheduled_time is not None or self.task_runner.is_busy

    def schedule_check(self) -> None:
        """Cancel any running check, and schedule a new one after the debounce interval."""
        self.task_runner.cancel()
        self.is_current = False
        self.error = None
        self._scheduled_time = time.monotonic() + _DEBOUNCE_SECONDS

    def process_tick(self, *, can_run: bool) -> None:
        """Schedule a check if the table changed, and advance it.

        Args:
            can_run: Whether the engine is usable. If not, the result is cleared, unless a task is waiting for it.
        """
        can_run = can_run or self._waiter_count > 0
        change_token = (self._case_table.compute_change_token(), can_run)
        if change_token != self._change_token:
            self._change_token = change_token
            self.schedule_check()
            if not (can_run and self._case_table.rows):
                self.check_result = TableCheckResult()
                self._scheduled_time = None
        if self._scheduled_time is not None and time.monotonic() >= self._scheduled_time:
            self._scheduled_time = None
            self.task_runner.start(self._check_table(), "Checking the scans.")
        self.task_runner.advance_task()

    def wait_for_check(self) -> TaskGenerator[None]:
        """Advance the checker until the table's present content is checked or `error` is set."""
        self._waiter_count += 1
        try:
            self.process_tick(can_run=True)
            while self.is_pending:
                yield TASK_WAITING
                self.process_tick(can_run=True)
        finally:
            self._waiter_count -= 1

    def _check_table(self) -> TaskGenerator[None]:
        workspace = self._workspace
        if self._stager is None:
            self._stager = InputStager(workspace.create_temporary_directory(), workspace.create_temporary_directory())
        staged = yield from self._stager.write_dataset(self._case_table, self._case_table.active_rows, self.task_runner)
        arguments = {"dataset": staged.to_json(), "project": workspace.project.path}
        response = yield from self._engine.run_job("check", arguments)
        self.check_result = TableCheckResult.from_response(response, staged)
        self.is_current = True

    def _record_failure(self, error: Exception) -> None:
        self.check_result = TableCheckResult()
        self.error = error
