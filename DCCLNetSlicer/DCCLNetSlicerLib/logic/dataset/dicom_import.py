"""Add one series per study from Slicer's DICOM database: the series most similar to the labeled scans."""

import shutil
from pathlib import Path

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.client.engine_client import EngineClient
from DCCLNetSlicerLib.logic.dataset import case_import
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager
from DCCLNetSlicerLib.scene.case_table_model import CaseTableModel


def add_dicom_studies(
    case_table: CaseTableModel, workspace: Workspace, engine: EngineClient, task_runner: TaskRunner
) -> TaskGenerator[Dataset | None]:
    """Add an unlabeled case for each study that is not in the table yet.

    Args:
        case_table: The table to update.
        workspace: Provides a temporary directory for copies of the labeled scans.
        engine: Selects the series.
        task_runner: Receives the progress.

    Returns:
        The selected series and the findings about skipped studies, or None if the database has no new study.

    Raises:
        InputError: The table has no labeled row.
    """
    if not any(row.role is Role.LABELED for row in case_table.rows):
        raise InputError(
            "no-labeled-scan", "List an outlined scan first, so that the series like it can be picked from each study."
        )
    studies = yield from _find_unlisted_studies(case_table)
    if not studies:
        return None
    labeled_rows = [row for row in case_table.rows if row.role is Role.LABELED]
    temporary_directory = workspace.create_temporary_directory()
    try:
        stager = InputStager(temporary_directory / "scans", temporary_directory / "labels")
        staged = yield from stager.write_dataset(case_table, labeled_rows, task_runner)
        labeled_sources = [encode(case.source) for case in staged.dataset.exclude_role(Role.IGNORED).cases]
        arguments = {"labelled": labeled_sources, "studies": studies}
        response = yield from engine.run_job("propose", arguments, task_runner.handle_event)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    dataset = Dataset.from_json(response)
    case_import.add_rows_from_dataset(case_table, dataset)
    return dataset


def _find_unlisted_studies(case_table: CaseTableModel) -> TaskGenerator[list[dict[str, object]]]:
    """List the new studies. A listed patient keeps the table's name, which the patient leakage check relies on."""
    patient_names_by_path = {}
    for row in case_table.rows:
        if scan_path := row.scan_path or slicer_api.find_dicom_file(case_table.get_scan_node(row)):
            patient_names_by_path[Path(scan_path)] = row.patient
    patient_names_by_key: dict[str, str] = {}
    unlisted_studies = []
    for patient_key, series in slicer_api.iterate_dicom_studies():
        paths = (Path(path) for series_paths in series for path in series_paths)
        if listed_path := next((path for path in paths if path in patient_names_by_path), None):
            patient_names_by_key[patient_key] = patient_names_by_path[listed_path]
        else:
            unlisted_studies.append((patient_key, series))
        yield TASK_READY
    return [{"patient": patient_names_by_key.get(key, ""), "series": series} for key, series in unlisted_studies]
