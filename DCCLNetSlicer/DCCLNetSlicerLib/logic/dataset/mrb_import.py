"""Import the cases of saved scenes (.mrb bundles) as persistent copies in the workspace."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dcclnet_core.errors import InputError, translate_exceptions
from dcclnet_core.messages import Message, attach_templates, join_messages, restore_messages
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.events import Finding
from dcclnet_core.storage.change_detection.input_files import list_case_files, replace_case_paths
from dcclnet_core.storage.migrations import migrate
from dcclnet_core.utils.atomic_io import write_json
from dcclnet_core.utils.codec import encode
from dcclnet_core.utils.formatting import format_truncated_list
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.app.workspace import Workspace
from DCCLNetSlicerLib.logic.dataset import case_import
from DCCLNetSlicerLib.logic.dataset.input_staging import InputStager, create_file_stem
from DCCLNetSlicerLib.scene import mrb, nodes
from DCCLNetSlicerLib.scene.case_table_model import CaseTableModel

_MANIFEST_NAME = "cases.json"
_PATH_HASH_LENGTH = 8
_MAX_REPORTED_FAILURES = 5


def import_scene_bundles(
    case_table: CaseTableModel,
    bundle_paths: Sequence[Path],
    source_directory: Path,
    workspace: Workspace,
    task_runner: TaskRunner,
) -> TaskGenerator[list[Finding]]:
    """Add the cases of each bundle to the table. A bundle that cannot be imported is reported and skipped.

    Args:
        case_table: The table to update.
        bundle_paths: The .mrb files.
        source_directory: Case names are prefixed with their bundle's path relative to this directory.
        workspace: Stores the copies. A bundle whose content is unchanged is not extracted again.
        task_runner: Receives the progress.

    Returns:
        The findings about all bundles.
    """
    findings: list[Finding] = []
    failures = []
    for index, bundle_path in enumerate(bundle_paths):
        task_runner.set_progress(f"Opening {bundle_path.name}.", index / len(bundle_paths))
        yield TASK_READY
        try:
            with translate_exceptions():
                manifest_path = _get_version_directory(bundle_path, workspace) / _MANIFEST_NAME
                if not manifest_path.exists():
                    name_prefix = bundle_path.relative_to(source_directory).with_suffix("").as_posix() + "/"
                    yield from _extract_cases(bundle_path, name_prefix, manifest_path, workspace, task_runner)
            dataset = _read_manifest(manifest_path, workspace)
            findings += _remove_outdated_rows(case_table, bundle_path, manifest_path.parent)
            findings += dataset.findings
            case_import.add_rows_from_dataset(case_table, replace(dataset, findings=()))
        except InputError as error:
            failures.append(_describe_failure(bundle_path, error))
    if failures:
        findings.insert(0, Finding("unreadable-scene", "error", _join_failures(failures)))
    return findings


def _get_version_directory(bundle_path: Path, workspace: Workspace) -> Path:
    """Return the directory for the bundle's present content. Its parent is shared by all versions of the bundle."""
    path_hash = hashlib.sha256(os.fsencode(bundle_path)).hexdigest()[:_PATH_HASH_LENGTH]
    bundle_directory = workspace.scenes_directory / create_file_stem(bundle_path.stem, path_hash)
    return bundle_directory / mrb.compute_bundle_hash(bundle_path)


def _describe_failure(bundle_path: Path, error: InputError) -> Message:
    if any(value in (bundle_path, str(bundle_path)) for value in error.parameters.values()):
        return error.message
    return Message("{path} was not added. {cause}", path=bundle_path, cause=error)


def _join_failures(failures: list[Message]) -> Message:
    message = join_messages(" ", failures[:_MAX_REPORTED_FAILURES])
    omitted_count = len(failures) - _MAX_REPORTED_FAILURES
    if omitted_count <= 0:
        return message
    return Message("{failures} {omitted_count} more could not be added.", failures=message, omitted_count=omitted_count)


def _read_manifest(manifest_path: Path, workspace: Workspace) -> Dataset:
    """Read the cases and relocate their paths, since the workspace may have moved after the manifest was written."""
    dataset = Dataset.from_json(migrate("dataset", restore_messages(json.loads(manifest_path.read_bytes()))))
    current_paths = {
        path: Path(workspace.locate_file(str(path))) for case in dataset.cases for path in list_case_files(case)
    }
    return replace(dataset, cases=tuple(replace_case_paths(case, current_paths) for case in dataset.cases))


def _extract_cases(
    bundle_path: Path, name_prefix: str, manifest_path: Path, workspace: Workspace, task_runner: TaskRunner
) -> TaskGenerator[None]:
    """Copy a bundle's cases, keeping the pairs, roles and options of any case table that was saved with it.

    The manifest is written last, so its presence means that the copy is complete.
    """
    temporary_directory = workspace.create_temporary_directory()
    output_directory = manifest_path.parent
    try:
        with mrb.open_scene_bundle(bundle_path, temporary_directory) as parameter_node:
            bundle_table = CaseTableModel(lambda: parameter_node)
            if not nodes.list_volumes(bundle_table.scene):
                raise InputError("scene-without-scans", "{path} contains no scan.", path=bundle_path)
            _, unpaired = case_import.add_rows_from_nodes(bundle_table, name_prefix)
            rows = [row for row in bundle_table.active_rows if bundle_table.get_scan_node(row) and not row.is_sample]
            stager = InputStager(output_directory / "scans", output_directory / "labels")
            staged = yield from stager.write_dataset(bundle_table, rows, task_runner)
        dataset = staged.dataset
        findings = [
            replace(finding, message=Message("In {path}: {cause}", path=bundle_path, cause=finding.message))
            for finding in dataset.findings
        ]
        if unpaired.names:
            message = Message(
                "Left unpaired in {path}: {names}. "
                "To pair them, open that scene, press Add from scene, choose, save it, and add it again.",
                path=bundle_path,
                names=format_truncated_list(unpaired.names),
            )
            findings.append(Finding("unpaired-in-scene", "note", message))
        cases = [replace(case, name=name_prefix + case.name) for case in dataset.cases if case.role is not Role.IGNORED]
        manifest = encode(replace(dataset, cases=tuple(cases), findings=tuple(findings)))
        write_json(manifest_path, attach_templates(manifest))
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        if not manifest_path.exists():
            shutil.rmtree(output_directory, ignore_errors=True)


def _remove_outdated_rows(case_table: CaseTableModel, bundle_path: Path, version_directory: Path) -> list[Finding]:
    """Remove the rows from earlier versions of a bundle. Their files are kept, since resuming a run may need them."""
    outdated_rows = [
        row
        for row in case_table.rows
        if row.scan_source.image_path.is_relative_to(version_directory.parent)
        and not row.scan_source.image_path.is_relative_to(version_directory)
    ]
    if not outdated_rows:
        return []
    case_table.save(removed_rows=outdated_rows)
    message = Message("{path} has been saved again, so its rows were replaced.", path=bundle_path)
    return [Finding("scene-saved-again", "note", message)]
