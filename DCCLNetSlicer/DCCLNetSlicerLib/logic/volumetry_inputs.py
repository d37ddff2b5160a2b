"""Collect the inputs of a volume measurement: each scan's label, predictions and draft, or why it has none."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Case
from dcclnet_core.schemas.dataset_options import LabelOptions
from dcclnet_core.schemas.filenames import SEGMENTATION_EXTENSION
from dcclnet_core.utils.codec import encode
from DCCLNetSlicerLib.app.task_runner import TASK_READY, TaskGenerator
from DCCLNetSlicerLib.logic.dataset.input_staging import StagedDataset
from DCCLNetSlicerLib.logic.review_queue import ReviewQueueModel
from DCCLNetSlicerLib.scene import node_writer, nodes, sequences
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel
from DCCLNetSlicerLib.scene.nodes import Node

MeasurementEntry = dict[str, Any]
"""An entry of the engine's `measure` job: a segmentation to measure, or a `name` and the `reason` to skip it."""


class VolumeSourceCollector:
    """Lists the segmentations to measure, writing the scene's prediction nodes to a temporary directory.

    Attributes:
        display_names: The name to show in messages in place of each path.
    """

    def __init__(
        self,
        case_table: CaseTableModel,
        queue_model: ReviewQueueModel,
        staged: StagedDataset,
        temporary_directory: Path,
    ) -> None:
        self.display_names = dict(staged.display_names)
        self._case_table = case_table
        self._queue_model = queue_model
        self._temporary_directory = temporary_directory
        self._staged_cases = {staged.rows_by_case_name[case.name].key: case for case in staged.dataset.cases}
        self._errors_by_case_name = {finding.case: finding.message for finding in staged.dataset.findings}
        self._result_nodes = [node for node in reversed(nodes.list_segmentations()) if nodes.is_draft(node)]
        self._listed_results: set[tuple[Node, str | None]] = set()

    def collect_entries(self) -> TaskGenerator[list[MeasurementEntry]]:
        """Return the entries for the table's rows, followed by those for the scene's other predictions and scans."""
        entries = []
        for entry in self._iterate_entries():
            entries.append(entry)
            if entry.get("path") and entry["path"].parent == self._temporary_directory:  # a node was written
                yield TASK_READY
        return entries

    def _iterate_entries(self) -> Iterator[MeasurementEntry]:
        rows = self._case_table.rows
        for row in rows:
            yield from self._iterate_row_entries(row)
        listed_nodes = {
            node
            for row in rows
            for node in (self._case_table.get_label_node(row), *self._case_table.get_modality_nodes(row))
        }
        listed_frames = {(self._case_table.get_scan_node(row), row.sequence_index) for row in rows}
        for node in self._result_nodes:
            scan = nodes.get_reference_volume(node)
            for index in nodes.get_frames(node):
                if (
                    node not in listed_nodes
                    and (node, index) not in self._listed_results
                    and _has_segments(node, index)
                ):
                    name = _get_frame_name(scan or node, index)
                    if scan and (scan, index) in listed_frames:
                        name = f"{name} ({nodes.get_display_name(node)})"
                    listed_frames.add((scan, index))
                    yield self._write_node(node, index, name)
        for scan in nodes.list_volumes():
            for index in nodes.get_frames(scan):
                if scan not in listed_nodes and listed_frames.isdisjoint({(scan, index), (scan, None)}):
                    reason = "It is not listed under Scans, and has no result of Segment."
                    yield {"name": _get_frame_name(scan, index), "reason": reason}

    def _iterate_row_entries(self, row: CaseRow) -> Iterator[MeasurementEntry]:
        """Yield a row's entries. The first has the case's name, and later ones append the name of their source."""
        scan = self._case_table.get_scan_node(row)
        label = self._case_table.get_label_node(row)
        result_nodes = [node for node in self._result_nodes if scan and self._belongs_to_row(node, row, scan)]
        self._listed_results |= {
            (node, row.sequence_index if nodes.find_sequence_node(node) else None) for node in result_nodes
        }
        case = self._staged_cases.get(row.key)
        if not case:
            yield {"name": self._case_table.get_case_name(row), "reason": "Its role is Ignored."}
            return
        if case.name in self._errors_by_case_name:
            yield {"name": case.name, "reason": self._errors_by_case_name[case.name]}
            return
        sources: list[Node | Path] = [node for node in result_nodes if not (case.label_path and node is label)]
        has_loaded_result = any(not node.GetAttribute(nodes.UNDER_REVIEW_ATTRIBUTE) for node in result_nodes)
        if row.result_path and not has_loaded_result and not (case.label_path and row.result_path == row.label_path):
            sources.append(Path(row.result_path))
        if not (case.label_path or sources) and (draft := self._queue_model.get_draft_path(row)):
            sources.append(draft)
        if case.label_path:
            entry = _create_entry(case, case.options)
            yield entry | {"path": case.label_path, "frame": case.frame_number, "kind": "label"}
        elif not sources:
            reason = "Its role is Unlabelled" if label or row.label_path else "It has no segmentation"
            yield {"name": case.name, "reason": f"{reason}, and it has no result of Segment."}
        for source_index, source in enumerate(sources):
            source_name = "result" if isinstance(source, Path) else nodes.get_display_name(source)
            name = f"{case.name} ({source_name})" if case.label_path or source_index else case.name
            entry = _create_entry(replace(case, name=name), LabelOptions(scan_header=case.options.scan_header))
            if isinstance(source, Path):
                yield entry | {"path": source, "kind": "result"}
            else:
                yield entry | self._write_node(source, row.sequence_index, name)

    def _belongs_to_row(self, node: Node, row: CaseRow, scan: Node) -> bool:
        if nodes.get_reference_volume(node) is not scan:
            return False
        if row.sequence_index is None:
            return True
        if nodes.find_sequence_node(node):
            return _has_segments(node, row.sequence_index)
        scan_hash = node.GetAttribute(nodes.UNDER_REVIEW_ATTRIBUTE)
        return bool(scan_hash) and scan_hash == self._queue_model.scan_hash_by_row_key.get(row.key)

    def _write_node(self, node: Node, index: str | None, name: str) -> MeasurementEntry:
        path = self._temporary_directory / f"result{len(self.display_names)}{SEGMENTATION_EXTENSION}"
        self.display_names[path] = nodes.get_display_name(node)
        try:
            node_writer.write_label(node, nodes.get_reference_volume(node), path, index, is_pinned=True)
        except InputError as error:
            return {"name": name, "reason": error.message}
        note = "Under review, not accepted." if node.GetAttribute(nodes.UNDER_REVIEW_ATTRIBUTE) else ""
        return {"name": name, "path": path, "note": note, "kind": "result" if nodes.has_draft_tag(node) else None}


def _create_entry(case: Case, options: LabelOptions) -> MeasurementEntry:
    return {"name": case.name, "scan": case.image_path, "rules": encode(options)}


def _get_frame_name(node: Node, index: str | None) -> str:
    return sequences.get_frame_names(node).get(index) or nodes.get_display_name(node)


def _has_segments(node: Node, index: str | None) -> bool:
    frame = nodes.get_frame(node, index)
    return bool(frame and nodes.list_segments(frame))
