"""Measure the volume of each class in the labels and predictions of the case table and the scene."""

import shutil
from dataclasses import dataclass

from dcclnet_core.errors import InputError
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.app.task_runner import TaskGenerator, TaskRunner
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager
from DCCLNetSlicerLib.logic.session import ModuleSession
from DCCLNetSlicerLib.logic.volumetry_inputs import VolumeSourceCollector


@dataclass(frozen=True)
class VolumeTable:
    """Volumes in milliliters, with one row per segmentation or skipped scan. The last column is a note."""

    header: list[str]
    rows: list[list[str | float | None]]
    skipped_names: list[str]
    has_unconfirmed_header: bool
    """Whether a scan was skipped because it has a default header."""


def measure_volumes(
    session: ModuleSession, task_runner: TaskRunner, *, are_headers_confirmed: bool
) -> TaskGenerator[VolumeTable]:
    """Measure every label, prediction and draft.

    Args:
        session: Provides the cases and the engine.
        task_runner: Receives the progress.
        are_headers_confirmed: Whether to measure scans that have a default header.

    Returns:
        The measurements.

    Raises:
        InputError: There is no scan.
        EngineError: The job failed.
    """
    case_table = session.dataset.case_table
    temporary_directory = session.workspace.create_temporary_directory()
    try:
        stager = InputStager(temporary_directory / "scans", temporary_directory / "labels")
        staged = yield from stager.write_dataset(case_table, case_table.active_rows, task_runner)
        collector = VolumeSourceCollector(case_table, session.review_queue, staged, temporary_directory / "results")
        entries = yield from collector.collect_entries()
        if not entries:
            raise InputError(
                "no-scans-to-measure", "There are no scans to measure. Add some under Scans, or segment one."
            )
        arguments = {
            "entries": entries,
            "classes": [encode(label_class) for label_class in staged.dataset.classes],
            "scan_header": "stated" if are_headers_confirmed else None,
        }
        response = yield from session.engine.run_job("measure", arguments, task_runner.handle_event)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    rows = [[*cells, format_engine_message(note, collector.display_names)] for *cells, note in response["rows"]]
    return VolumeTable(response["header"], rows, response["left_out"], response["has_unconfirmed_header"])
