"""The data model of the case table. It is stored in the module's parameter node, and so is saved with the scene."""

import json
import secrets
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Case, Role, ScanSource
from dcclnet_core.schemas.dataset_options import LabelOptions, MissingStructures
from dcclnet_core.schemas.label_classes import LabelClass, is_default_name
from dcclnet_core.utils.codec import decode, encode, stored_keys, stored_options
from DCCLNetSlicerLib.scene import node_reader, nodes
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.scene_scan import SceneScan

FORMAT_VERSION = 3
"""Version 1 stores a row's fields up to `key`, and version 2 those of `rules` up to `segments`. The rest default."""
_PARAMETER_NAME = "Cases"
# The prefixes of the parameter node's reference roles. Each is followed by the row's key.
_SCAN_ROLE_PREFIX = "Scan"
_LABEL_ROLE_PREFIX = "Label"
_MODALITY_ROLE_PREFIX = "Further"


@stored_keys(
    "patient",
    "role",
    "name",
    "has_nodes",
    "is_sample",
    "key",
    scan_path="scan_file",
    label_path="label_file",
    result_path="result_file",
    is_label_declined="declined_label",
    frame_number="frame",
    extra_modality_paths="sequences",
    has_stacked_modalities="stacked",
    sequence_index="index",
    is_label_pinned="pinned_label",
    label_options="rules",
    result_warning="result_caution",
    decision_id="decision",
)
@dataclass(frozen=True)
class CaseRow:
    """One row of the case table. Its scan and label are files, nodes that the parameter node references, or both.

    Attributes:
        patient: The patient ID.
        role: How training uses the case.
        name: The name of a case from a directory, or of a frame. If empty, the scan node's name is used.
        scan_path: The scan's file or directory, or None if the scan exists only in the scene.
        label_path: The label file, if any.
        result_path: The file of the latest segmentation result, if any.
        is_label_declined: The user selected no label, so adding more cases must not pair this row again.
        has_nodes: The parameter node references a scan node or a label node for this row.
        is_sample: The case is synthetic sample data.
        key: A random identifier of the row.
        frame_number: The frame of `scan_path`, as in `ScanSource`.
        extra_modality_paths: The files of the other modalities, as in `ScanSource`.
        has_stacked_modalities: The fourth axis of `scan_path` holds modalities, as in `ScanSource`.
        sequence_index: The index value of the row's frame in a Slicer sequence, or None if it is not such a frame.
        is_label_pinned: The user assigned a segmentation that is not a sequence to this frame.
        label_options: The user's choices for the label. They are stored per row, so they never apply to later rows.
        result_warning: The engine's warnings about the result.
        decision_id: The ID of the last review decision that was applied to the row.
    """

    patient: str
    role: Role
    name: str = ""
    scan_path: str | None = None
    label_path: str | None = None
    result_path: str | None = None
    is_label_declined: bool = False
    has_nodes: bool = False
    is_sample: bool = False
    key: str = field(default_factory=lambda: secrets.token_hex(4))
    frame_number: int | None = None
    extra_modality_paths: tuple[str, ...] = ()
    has_stacked_modalities: bool = False
    sequence_index: str | None = None
    is_label_pinned: bool = False
    label_options: LabelOptions = field(default_factory=LabelOptions)
    result_warning: str = ""
    decision_id: str = ""

    @classmethod
    def from_case(cls, case: Case, label_path: str | None) -> "CaseRow":
        """Create a file-based row for `case`, with `label_path` as its label file."""
        return cls(
            patient=case.patient,
            role=case.role,
            name=case.name,
            scan_path=str(case.image_path),
            label_path=label_path,
            frame_number=case.frame_number,
            extra_modality_paths=tuple(str(path) for path in case.extra_modality_paths),
            has_stacked_modalities=case.has_stacked_modalities,
            label_options=case.options,
        )

    def relocate_paths(self, locate_file: Callable[[str], str]) -> "CaseRow":
        """Return a copy of the row with `locate_file` applied to each of its paths."""

        def relocate_path(path: str | None) -> str | None:
            return locate_file(path) if path else path

        return replace(
            self,
            scan_path=relocate_path(self.scan_path),
            label_path=relocate_path(self.label_path),
            result_path=relocate_path(self.result_path),
            extra_modality_paths=tuple(locate_file(path) for path in self.extra_modality_paths),
        )

    @property
    def scan_source(self) -> ScanSource:
        """The files of the scan. It is meaningful only if the row has a `scan_path`."""
        return ScanSource(
            Path(self.scan_path or ""),
            self.frame_number,
            tuple(Path(path) for path in self.extra_modality_paths),
            self.has_stacked_modalities,
        )


@stored_options(required_keys=("classes", "missing_structures"), ignore_unknown_keys=True)
@stored_keys("classes", "missing_structures")
@dataclass(frozen=True)
class TableOptions:
    """The user's choices that apply to all labels in the table.

    Attributes:
        classes: The classes that the user has named or confirmed.
        missing_structures: How to treat a class that a label lacks, or None if the user has not chosen.
    """

    classes: tuple[LabelClass, ...] = ()
    missing_structures: MissingStructures | None = None

    def reset_for_new_labels(self) -> "TableOptions":
        """Return the options without `missing_structures` and without classes that have default names.

        A new label may lack different segments, or use a name such as `Segment_1` for another structure.
        """
        return TableOptions(
            tuple(label_class for label_class in self.classes if not is_default_name(label_class.display_name))
        )


class CaseSources(NamedTuple):
    """The nodes or files from which a row's current data is read.

    Attributes:
        scan: The scan, in the scene or in files.
        label: The label node or file, or None if the row has no label.
        scan_node: The node in whose coordinates a label node is written, or None if the row is read from files.
    """

    scan: SceneScan | ScanSource
    label: Node | Path | None
    scan_node: Node | None


def _encode_table(rows: Iterable[CaseRow], table_options: TableOptions) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "rows": [encode(row) for row in rows], "answers": encode(table_options)}


class CaseTableModel:
    """Reads and writes the case table in a parameter node, and detects changes to the data of its rows.

    Members that read the rows or the options raise `InputError` if the table has a newer format version.

    Args:
        get_parameter_node: Returns the module's current parameter node.
        locate_file: Maps a stored path to the file's current location.
    """

    def __init__(self, get_parameter_node: Callable[[], Node], locate_file: Callable[[str], str] = str) -> None:
        self._get_parameter_node = get_parameter_node
        self._locate_file = locate_file
        self._loaded_json = ""
        self._rows_by_key: dict[str, CaseRow] = {}
        self._table_options = TableOptions()
        self._revision = 0
        self._unmodified_tokens: dict[Node, Hashable] = {}

    @property
    def rows(self) -> list[CaseRow]:
        """All rows whose scan is a file or is still in the scene."""
        return self.get_rows(None)

    @property
    def active_rows(self) -> list[CaseRow]:
        """The rows whose role is not `IGNORED`."""
        return [row for row in self.rows if row.role is not Role.IGNORED]

    @property
    def scene(self) -> Any:
        """The MRML scene that contains the parameter node."""
        return self._get_parameter_node().GetScene()

    @property
    def table_options(self) -> TableOptions:
        """The user's choices that apply to all labels."""
        self._reload_if_changed()
        return self._table_options

    def get_rows(self, keys: Iterable[str] | None) -> list[CaseRow]:
        """Look up several rows. Every lookup reads the table's complete JSON, so prefer this to `get_row` in a loop.

        Args:
            keys: The keys of the rows, or None for all rows. Unknown keys are skipped.

        Returns:
            The rows, except those whose scan has no file and has been deleted from the scene.
        """
        self._reload_if_changed()
        if keys is None:
            rows = list(self._rows_by_key.values())
        else:
            rows = [self._rows_by_key[key] for key in keys if key in self._rows_by_key]
        return [row for row in rows if row.scan_path or self.get_scan_node(row)]

    def get_row(self, key: str) -> CaseRow | None:
        """Return the row with `key`, or None if there is none."""
        self._reload_if_changed()
        return self._rows_by_key.get(key)

    def compute_change_token(self) -> Hashable:
        """Return a value that changes whenever the dataset that the engine would receive changes."""
        self._reload_if_changed()
        row_tokens = tuple(
            self._compute_row_token(row)
            for row in self._rows_by_key.values()
            if row.has_nodes and self._has_modified_nodes(row)
        )
        return self._revision, row_tokens

    def get_scan_node(self, row: CaseRow) -> Node | None:
        """Return the scan node of `row`, or None if it has none or its sequence frame no longer exists."""
        if not row.has_nodes:
            return None
        node = self._get_parameter_node().GetNodeReference(_SCAN_ROLE_PREFIX + row.key)
        if node and (row.sequence_index is None or SceneScan(node, row.sequence_index).exists):
            return node
        return None

    def get_modality_nodes(self, row: CaseRow) -> tuple[Node, ...]:
        """Return the volume nodes that the user joined to the scan of `row` as additional modalities."""
        if not row.has_nodes:
            return ()
        parameter_node = self._get_parameter_node()
        reference_role = _MODALITY_ROLE_PREFIX + row.key
        referenced_nodes = (
            parameter_node.GetNthNodeReference(reference_role, index)
            for index in range(parameter_node.GetNumberOfNodeReferences(reference_role))
        )
        return tuple(node for node in referenced_nodes if node)

    def set_modality_nodes(self, row: CaseRow, modality_nodes: Sequence[Node]) -> None:
        """Replace the additional modalities of `row` with `modality_nodes`."""
        parameter_node = self._get_parameter_node()
        reference_role = _MODALITY_ROLE_PREFIX + row.key
        parameter_node.RemoveNodeReferenceIDs(reference_role)
        for node in modality_nodes:
            parameter_node.AddNodeReferenceID(reference_role, node.GetID())

    def get_label_node(self, row: CaseRow) -> Node | None:
        """Return the label node of `row`, or None if it has none."""
        return self._get_parameter_node().GetNodeReference(_LABEL_ROLE_PREFIX + row.key) if row.has_nodes else None

    def get_case_name(self, row: CaseRow) -> str:
        """Return the name of `row` or, if it has none, the joined names of its volume nodes."""
        if row.name:
            return row.name
        volumes = (self.get_scan_node(row), *self.get_modality_nodes(row))
        return " + ".join(nodes.get_display_name(volume) for volume in volumes)

    def get_sources(self, row: CaseRow) -> CaseSources:
        """Return the sources of `row`. A file-based case is read from its files until a loaded node is modified."""
        scan_node = None
        label_node = None
        if self._has_modified_nodes(row):
            scan_node = self.get_scan_node(row)
            label_node = self.get_label_node(row)
        # The node of such a row holds only one frame or modality, so the files are used while its grid is unchanged.
        is_multi_volume = bool(row.frame_number or row.extra_modality_paths or row.has_stacked_modalities)
        scan: SceneScan | ScanSource
        if not scan_node or (is_multi_volume and node_reader.has_original_geometry(scan_node)):
            scan = row.scan_source
        else:
            scan = SceneScan(scan_node, row.sequence_index, self.get_modality_nodes(row))
        label_path = Path(row.label_path) if row.label_path else None
        return CaseSources(scan, label_node or label_path, scan_node)

    def mark_unmodified(self, node: Node, scan: Node | None = None) -> None:
        """Record that `node` equals its file. For a label, pass its `scan` to also track their relative transform."""
        self._unmodified_tokens[node] = nodes.compute_change_token(node, scan)

    def is_unmodified(self, node: Node, scan: Node | None = None) -> bool:
        """Return whether `node` is unchanged since `mark_unmodified` was called with it and the same `scan`."""
        if node not in self._unmodified_tokens:
            return False
        return self._unmodified_tokens[node] == nodes.compute_change_token(node, scan)

    def mark_modified(self, node: Node) -> None:
        """Record that `node` no longer equals its file."""
        self._unmodified_tokens.pop(node, None)

    def set_node_references(self, row: CaseRow, scan: Node | None, label: Node | None) -> CaseRow:
        """Reference a row's nodes from the parameter node.

        Unlike IDs stored as text, node references remain valid when importing a scene changes the IDs.

        Args:
            row: The row to which the nodes belong.
            scan: The scan node, or None to remove the reference.
            label: The label node, or None to remove the reference.

        Returns:
            A copy of `row` with `has_nodes` updated, which the caller must pass to `save`.
        """
        for role_prefix, node in ((_SCAN_ROLE_PREFIX, scan), (_LABEL_ROLE_PREFIX, label)):
            self._get_parameter_node().SetNodeReferenceID(role_prefix + row.key, node.GetID() if node else None)
        return replace(row, has_nodes=bool(scan or label))

    def save(
        self,
        changed_rows: Iterable[CaseRow] = (),
        removed_rows: Iterable[CaseRow] = (),
        table_options: TableOptions | None = None,
    ) -> None:
        """Apply changes and write the table to the parameter node.

        Args:
            changed_rows: Each replaces the row with the same key, or is appended.
            removed_rows: These are removed with their node references. The nodes stay in the scene.
            table_options: New options, or None to keep the current ones. An empty table gets the defaults.
        """
        rows_by_key = {row.key: row for row in (*self.rows, *changed_rows)}
        for row in removed_rows:
            self.set_modality_nodes(row, ())
            self.set_node_references(row, None, None)
            del rows_by_key[row.key]
        if not rows_by_key:
            table_options = TableOptions()
        record = _encode_table(rows_by_key.values(), table_options or self._table_options)
        self._get_parameter_node().SetParameter(_PARAMETER_NAME, json.dumps(record))

    def _reload_if_changed(self) -> None:
        table_json = self._get_parameter_node().GetParameter(_PARAMETER_NAME)
        if table_json == self._loaded_json:
            return
        record = json.loads(table_json) if table_json else _encode_table([], TableOptions())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                "newer-format",
                "This scene's list of scans was made by a newer DCCLNet (format version {version}; this version reads "
                "up to {max_version}). Update DCCLNet to use it.",
                version=record["format_version"],
                max_version=FORMAT_VERSION,
            )
        previous_state = self._get_dataset_state()
        self._rows_by_key = {
            row_record["key"]: decode(CaseRow, row_record).relocate_paths(self._locate_file)
            for row_record in record["rows"]
        }
        self._table_options = decode(TableOptions, record["answers"])
        self._unmodified_tokens = {
            node: token for node, token in self._unmodified_tokens.items() if nodes.is_in_scene(node)
        }
        self._loaded_json = table_json
        if self._get_dataset_state() != previous_state:
            self._revision += 1

    def _get_dataset_state(self) -> Hashable:
        """Return the stored values whose change requires a new dataset check."""
        return self._table_options, tuple(
            (
                row.key,
                row.patient,
                row.role,
                row.label_path,
                row.extra_modality_paths,
                row.is_label_pinned,
                row.label_options,
            )
            for row in self._rows_by_key.values()
        )

    def _has_modified_nodes(self, row: CaseRow) -> bool:
        """Return whether the row has a node that is not an unmodified copy of a file."""
        scan = self.get_scan_node(row)
        label = self.get_label_node(row)
        return bool((scan and not self.is_unmodified(scan)) or (label and not self.is_unmodified(label, scan)))

    def _compute_row_token(self, row: CaseRow) -> Hashable:
        scan = self.get_scan_node(row)
        label = self.get_label_node(row)
        scan_token = None
        label_token = None
        if scan:
            scene_scan = SceneScan(scan, row.sequence_index, self.get_modality_nodes(row))
            scan_token = (self.get_case_name(row), scene_scan.compute_change_token())
        if label:
            label_token = (nodes.get_display_name(label), nodes.compute_change_token(label, scan, row.sequence_index))
        return scan_token, label_token
