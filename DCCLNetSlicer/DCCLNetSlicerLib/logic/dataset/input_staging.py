"""Convert rows of the case table to a file-based dataset for the engine, writing scene nodes to disk."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.schemas.cases import Case, Dataset, Role, ScanSource, deduplicate_case_names
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import remove_frame_suffix
from dcclnet_core.storage.external.dataset_json import find_dataset_json
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TaskGenerator, TaskRunner
from DCCLNetSlicerLib.scene import node_writer, nodes
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel
from DCCLNetSlicerLib.scene.modality import get_dicom_modality
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.scene_scan import SceneScan
from DCCLNetSlicerLib.scene.source_files import describe_source

_ROW_KEY_LENGTH = 8
_MAX_NAME_LENGTH = 40
STAGED_FILE_PATTERN = "*-" + "[0-9a-f]" * _ROW_KEY_LENGTH
"""A glob pattern that matches the stem of every staged file."""


@dataclass(frozen=True)
class StagedDataset:
    """A dataset whose cases are all files, with the table rows that it was made from."""

    dataset: Dataset
    """The cases. Its findings report the nodes that could not be written."""
    rows_by_case_name: dict[str, CaseRow]
    display_names: dict[Path, str]
    """The name to show in messages in place of each path."""

    def to_json(self) -> dict[str, Any]:
        """Return the dataset as a job argument."""
        return encode(self.dataset)

    def raise_if_incomplete(self) -> None:
        """Raise `InputError` if a node could not be written."""
        if self.dataset.findings:
            raise InputError("unusable-label", self.dataset.findings[0].message)


def create_file_stem(name: str, key: str) -> str:
    """Return a file stem that resembles `name`, ends in the unique `key`, and is valid on every file system."""
    safe_name = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_MAX_NAME_LENGTH]
    return f"{safe_name}-{key}"


def get_source_display_names(source: ScanSource, name: str) -> dict[Path, str]:
    """Return a display name for each file of `source`, from the case's `name` without its frame suffix."""
    name = remove_frame_suffix(name, source.frame_number)
    display_names = {
        path: f"{name}, sequence {number}" for number, path in enumerate(source.extra_modality_paths, start=2)
    }
    return display_names | {source.image_path: name}


@dataclass
class InputStager:
    """Writes scene nodes to two directories. Repeated calls write only the nodes that have changed."""

    scans_directory: Path
    labels_directory: Path
    _change_tokens: dict[Path, Hashable] = field(default_factory=dict)

    def write_dataset(
        self, case_table: CaseTableModel, rows: Sequence[CaseRow], task_runner: TaskRunner
    ) -> TaskGenerator[StagedDataset]:
        """Write the nodes of some rows, and delete the files from earlier calls that are no longer needed.

        Args:
            case_table: The table that contains `rows`.
            rows: The rows to stage.
            task_runner: Receives the progress.

        Returns:
            One case per row. A row that cannot be written becomes an ignored case with an error finding.

        Raises:
            EngineError: A node was removed from the scene in the meantime.
        """
        table_options = case_table.table_options
        sources = [case_table.get_sources(row) for row in rows]
        cases = deduplicate_case_names(
            Case(case_table.get_case_name(row), Path(), None, row.patient, row.role, options=row.label_options)
            for row in rows
        )
        staged_cases = []
        findings = []
        display_names: dict[Path, str] = {}
        for index, (row, case, (scan, label, scan_node)) in enumerate(zip(rows, cases, sources, strict=True)):
            if isinstance(scan, SceneScan) or not isinstance(label, Path | None):
                task_runner.set_progress(f"Copying {case.name}.", index / len(rows))
                yield TASK_READY
            stem = create_file_stem(case.name, row.key)
            if row.role is Role.UNLABELED:
                label = None
            try:
                source = self.copy_scan(scan, stem) if isinstance(scan, SceneScan) else scan
                label_path = label if isinstance(label, Path | None) else self._copy_label(label, scan_node, row, stem)
                options = _add_declared_ignore_label(case.options, label) if isinstance(label, Path) else case.options
            except InputError as error:
                findings.append(Finding("unusable-label", "error", error.message, case.name))
                staged_cases.append(replace(case, role=Role.IGNORED))
                continue
            staged_cases.append(replace(case, label_path=label_path, options=options).with_source(source))
            if label_path:
                display_names[label_path] = nodes.get_display_name(label)
            display_names |= get_source_display_names(source, case.name)

        for unused_path in self._change_tokens.keys() - display_names.keys():
            del self._change_tokens[unused_path]
            unused_path.unlink(missing_ok=True)
        yield TASK_READY
        dataset = Dataset(tuple(staged_cases), table_options.classes, table_options.missing_structures, tuple(findings))
        return StagedDataset(dataset, {case.name: row for case, row in zip(cases, rows, strict=True)}, display_names)

    def copy_scan(self, scan: SceneScan, stem: str) -> ScanSource:
        """Write each modality of a scan as an NRRD file.

        Args:
            scan: The nodes to write.
            stem: The stem of the first file. Further modalities get their number as a prefix.

        Returns:
            The written files.

        Raises:
            InputError: The nodes cannot be exported, for example because their parent transforms differ.
            EngineError: A node is no longer in the scene.
        """
        if not scan.exists:
            raise _create_removed_node_error()
        paths = []
        modality_nodes = (scan.node, *scan.modality_nodes)
        for index, (node, volume) in enumerate(zip(modality_nodes, scan.get_volume_nodes(), strict=True)):
            prefix = f"{index + 1}_" if index else ""
            path = self.scans_directory / f"{prefix}{stem}.nrrd"
            if self._is_stale(path, nodes.compute_change_token(volume)):
                node_writer.write_volume(volume, path, describe_source(node))
                self._change_tokens[path] = nodes.compute_change_token(volume)
            paths.append(path)
        return ScanSource(paths[0], extra_modality_paths=tuple(paths[1:]), modality=get_dicom_modality(scan.node))

    def _copy_label(self, label: Node, scan: Node | None, row: CaseRow, stem: str) -> Path:
        if not all(nodes.is_in_scene(node) for node in (label, scan) if node):
            raise _create_removed_node_error()
        path = self.labels_directory / f"{stem}{node_writer.get_label_extension(label)}"
        if self._is_stale(path, nodes.compute_change_token(label, scan, row.sequence_index)):
            node_writer.write_label(label, scan, path, row.sequence_index, is_pinned=row.is_label_pinned)
            self._change_tokens[path] = nodes.compute_change_token(label, scan, row.sequence_index)
        return path

    def _is_stale(self, path: Path, change_token: Hashable) -> bool:
        return self._change_tokens.get(path) != change_token or not path.exists()


def _add_declared_ignore_label(options: LabelOptions, label_path: Path) -> LabelOptions:
    """Read the ignore label from `dataset.json`, since a manually selected file bypasses dataset discovery."""
    if options.ignore_label is None and (description := find_dataset_json(label_path.parent)):
        return replace(options, ignore_label=description.ignore_label)
    return options


def _create_removed_node_error() -> EngineError:
    return EngineError("node-removed", "A scan or segmentation was closed while it was being copied. Try again.")
