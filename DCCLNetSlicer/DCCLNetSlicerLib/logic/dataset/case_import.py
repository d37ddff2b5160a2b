"""Add rows to the case table from scene nodes or from a dataset that the engine listed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from dcclnet_core.errors import InputError
from dcclnet_core.messages import Message
from dcclnet_core.schemas.cases import Dataset, Role
from dcclnet_core.schemas.events import Finding
from dcclnet_core.schemas.filenames import normalize_name, remove_frame_suffix
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.codec import encode
from dcclnet_core.utils.formatting import format_count
from DCCLNetSlicerLib.app.messages import format_engine_message
from DCCLNetSlicerLib.scene import node_reader, nodes, sequences
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel, TableOptions
from DCCLNetSlicerLib.scene.nodes import Node
from DCCLNetSlicerLib.scene.pairing import infer_patient_names, pair_scene_nodes

_SAMPLE_ATTRIBUTE = "DCCLNet.Sample"


@dataclass
class UnpairedNodes:
    """The display names of the scans and labels that could not be paired automatically."""

    ambiguous_scan_names: list[str] = field(default_factory=list)
    """Scans that match several labels."""
    unused_label_names: list[str] = field(default_factory=list)
    duplicate_frame_names: list[str] = field(default_factory=list)
    """Frames whose segmentation is identical to another frame's."""
    draft_names: list[str] = field(default_factory=list)
    """Predictions, which are never paired automatically."""

    @property
    def names(self) -> list[str]:
        """The names in all four categories."""
        return [*self.ambiguous_scan_names, *self.unused_label_names, *self.duplicate_frame_names, *self.draft_names]


class _CaseCandidate(NamedTuple):
    """A scan, or one frame of it, with the labels that match it."""

    sequence_index: str | None
    name: str
    label_nodes: list[Node]
    duplicate_label_nodes: list[Node]
    """Labels whose content at this frame is identical to their content at another frame."""


def add_rows_from_nodes(case_table: CaseTableModel, patient_prefix: str = "") -> tuple[bool, UnpairedNodes]:
    """Add the scans in the table's scene, each paired with its label.

    Args:
        case_table: The table to update.
        patient_prefix: Distinguishes the patients of a saved scene from equally named ones in other scenes.

    Returns:
        Whether a row was added or changed, and the nodes that remain unpaired.

    Raises:
        InputError: The scene contains no scan.
    """
    listed_rows = {
        (scan, row.sequence_index): row for row in case_table.rows if (scan := case_table.get_scan_node(row))
    }
    modality_nodes = {node for row in case_table.rows for node in case_table.get_modality_nodes(row)}
    rows_by_label = {label: row for row in case_table.rows if (label := case_table.get_label_node(row))}
    # A segmentation sequence is paired again, because more of its frames may have been annotated since.
    assigned_labels = [
        label for label, row in rows_by_label.items() if row.sequence_index is None or row.is_label_pinned
    ]
    pairing = pair_scene_nodes(assigned_labels, case_table.scene)
    scans = [scan for scan in pairing.scans if (scan, None) in listed_rows or not scan.GetAttribute(_SAMPLE_ATTRIBUTE)]
    if not scans:
        raise InputError("no-scans-loaded", "No scans are loaded. Load some with Add Data or DICOM, or add a folder.")

    patients = infer_patient_names(scans, patient_prefix)
    changed_rows = []
    unpaired = UnpairedNodes()
    matched_labels = [label for scan in scans for label in pairing.labels_by_scan[scan]]
    unused_labels = dict.fromkeys([*pairing.unmatched_labels, *matched_labels])
    for scan in scans:
        if scan in modality_nodes:
            continue
        candidates = _iterate_candidates(scan, pairing.labels_by_scan[scan], is_single_case=(scan, None) in listed_rows)
        for index, name, labels, duplicate_labels in candidates:
            row = listed_rows.get((scan, index)) or CaseRow(patients[scan], Role.UNLABELED, name, sequence_index=index)
            if _is_pairing_resolved(case_table, row):
                continue
            for label in (*labels, *duplicate_labels):
                unused_labels.pop(label, None)
            if duplicate_labels and not labels:
                unpaired.duplicate_frame_names.append(name)
            if len(labels) > 1:
                unpaired.ambiguous_scan_names.append(name or nodes.get_display_name(scan))
            if labels or (scan, index) not in listed_rows:
                # An ambiguous row is labeled but has no label, which blocks training until the user selects one.
                role = Role.LABELED if labels and row.role is Role.UNLABELED else row.role
                row = replace(row, role=role, label_options=row.label_options.keep_scan_options())
                changed_rows.append(case_table.set_node_references(row, scan, labels[0] if len(labels) == 1 else None))
    _save_rows(case_table, changed_rows, TableOptions())

    unpaired.unused_label_names = [
        nodes.get_display_name(label)
        for label in unused_labels
        if label not in rows_by_label and not label.GetAttribute(_SAMPLE_ATTRIBUTE)
    ]
    unpaired.draft_names = [
        nodes.get_display_name(label)
        for label in pairing.drafts
        if nodes.get_reference_volume(label) in scans and label not in rows_by_label
    ]
    return bool(changed_rows), unpaired


def add_row_from_volume(case_table: CaseTableModel, volume_node: Node) -> CaseRow:
    """Add an unlabeled row for `volume_node` to `case_table`, and return the row."""
    patient = infer_patient_names(nodes.list_volumes())[volume_node]
    row = case_table.set_node_references(CaseRow(patient, Role.UNLABELED), volume_node, None)
    _save_rows(case_table, [row], TableOptions())
    return row


def _iterate_candidates(scan: Node, labels: list[Node], *, is_single_case: bool) -> Iterator[_CaseCandidate]:
    frame_names = {} if is_single_case else sequences.get_frame_names(scan)
    if not frame_names:
        yield _CaseCandidate(None, "", labels, [])
        return
    frame_groups_by_label = {
        label: sequences.group_annotated_frames(label)
        for label in labels
        if sequences.has_same_sequence_browser(scan, label)
    }
    for index, name in frame_names.items():
        group_sizes = {
            label: len(group) for label, groups in frame_groups_by_label.items() for group in groups if index in group
        }
        unique_labels = [label for label, size in group_sizes.items() if size == 1]
        duplicate_labels = [label for label, size in group_sizes.items() if size > 1]
        yield _CaseCandidate(index, name, unique_labels, duplicate_labels)


def add_rows_from_dataset(case_table: CaseTableModel, dataset: Dataset) -> None:
    """Add the cases of a dataset, and complete the rows that lack a label or a modality.

    A 4D file that is already listed as frames is not added again as modalities, and vice versa.

    Args:
        case_table: The table to update.
        dataset: The cases, with the engine's findings. A case with an error finding is added without its label.

    Raises:
        InputError: A label value has different class names in `dataset` and in the table.
    """
    listed_rows = {(row.scan_path, row.frame_number): row for row in case_table.rows}
    is_stacked_by_path = {row.scan_path: row.has_stacked_modalities for row in case_table.rows}
    listed_modality_paths = {path for row in case_table.rows for path in row.extra_modality_paths}
    unresolved_names = {
        finding.case
        for finding in dataset.findings
        if finding.severity == "error" and finding.code != "missing-sequence"
    }
    changed_rows = []
    for case in dataset.cases:
        scan_path = str(case.image_path)
        is_stacked = is_stacked_by_path.get(scan_path, case.has_stacked_modalities)
        if is_stacked != case.has_stacked_modalities or scan_path in listed_modality_paths:
            continue
        is_resolved = unresolved_names.isdisjoint((case.name, remove_frame_suffix(case.name, case.frame_number)))
        label_path = str(case.label_path) if case.label_path and is_resolved else None
        listed_row = listed_rows.get((scan_path, case.frame_number))
        if not listed_row:
            changed_rows.append(CaseRow.from_case(case, label_path))
            continue
        row = listed_row
        if len(case.extra_modality_paths) > len(row.extra_modality_paths):
            row = replace(row, extra_modality_paths=tuple(map(str, case.extra_modality_paths)))
        if label_path and not _is_pairing_resolved(case_table, row):
            row = replace(
                row,
                label_path=label_path,
                role=case.role if row.role is Role.UNLABELED else row.role,
                label_options=case.options.with_overrides(encode(row.label_options.keep_scan_options())),
            )
        if row != listed_row:
            changed_rows.append(row)

    # Numbered files are listed as separate scans until a label shows that they are modalities of one scan.
    new_modality_paths = {path for row in changed_rows for path in row.extra_modality_paths}
    merged_rows = [
        row
        for row in case_table.rows
        if row.scan_path in new_modality_paths and not _is_pairing_resolved(case_table, row)
    ]
    imported_options = TableOptions(_select_new_classes(case_table, dataset), dataset.missing_structures)
    _save_rows(case_table, changed_rows, imported_options, merged_rows)


def _select_new_classes(case_table: CaseTableModel, dataset: Dataset) -> tuple[LabelClass, ...]:
    """Omit classes that conflict with the table's if the labels name their values, since those are matched by name."""
    has_value_names = all(case.options.value_names for case in dataset.cases if case.label_path)
    if not has_value_names or all(row.is_sample for row in case_table.rows):
        return dataset.classes
    listed_classes = case_table.table_options.classes
    listed_values = {label_class.value for label_class in listed_classes}
    listed_names = {normalize_name(label_class.display_name) for label_class in listed_classes}
    return tuple(
        label_class
        for label_class in dataset.classes
        if label_class.value not in listed_values and normalize_name(label_class.display_name) not in listed_names
    )


def summarize_findings(findings: Sequence[Finding], base_directory: Path | None = None) -> list[str]:
    """Format the first finding of each code, with the number of further findings that have that code.

    Args:
        findings: The findings, in display order.
        base_directory: Paths inside this directory are shown relative to it. None keeps all paths absolute.

    Returns:
        One line per code.
    """
    messages_by_code: dict[str, list[str]] = {}
    for finding in findings:
        messages_by_code.setdefault(finding.code, []).append(finding.message)
    lines = []
    for message, *similar_messages in messages_by_code.values():
        line = format_engine_message(_make_paths_relative(message, base_directory) if base_directory else message)
        if similar_messages:
            line += f" ({format_count(len(similar_messages), 'other')} like it.)"
        lines.append(line)
    return lines


def _make_paths_relative(value: Any, base_directory: Path) -> Any:
    """Shorten a path, or the path parameters of a message. A path that was read from JSON is a `str`."""
    if isinstance(value, Message):
        parameters = {name: _make_paths_relative(item, base_directory) for name, item in value.parameters.items()}
        return Message(value.template, **parameters)
    if isinstance(value, str | PurePath) and base_directory in Path(value).parents:
        return Path(value).relative_to(base_directory)
    return value


def replace_rows_with_samples(case_table: CaseTableModel, dataset: Dataset) -> None:
    """Load the synthetic cases of `dataset` into the scene, and make them the only rows of `case_table`."""
    rows = []
    for case in dataset.cases:
        scan = node_reader.load_scan(case.image_path, case.name)
        label = node_reader.load_segmentation(case.label_path, f"{case.name} seg", scan) if case.label_path else None
        for node in filter(None, (scan, label)):
            node.SetAttribute(_SAMPLE_ATTRIBUTE, "1")
        rows.append(case_table.set_node_references(CaseRow(case.patient, case.role, is_sample=True), scan, label))
    case_table.save(rows, removed_rows=case_table.rows, table_options=TableOptions())


def _is_pairing_resolved(case_table: CaseTableModel, row: CaseRow) -> bool:
    return bool(row.label_path or case_table.get_label_node(row) or row.is_label_declined)


def _save_rows(
    case_table: CaseTableModel,
    changed_rows: list[CaseRow],
    imported_options: TableOptions,
    removed_rows: Sequence[CaseRow] = (),
) -> None:
    """Save the rows. Adding a real scan removes the sample rows."""
    if not changed_rows:
        return
    has_real_scan = not all(row.is_sample for row in changed_rows)
    sample_rows = [row for row in case_table.rows if row.is_sample] if has_real_scan else []
    if len(sample_rows) == len(case_table.rows):
        options = imported_options
    else:
        has_new_labels = any(row.role in (Role.LABELED, Role.VALIDATION) for row in changed_rows)
        options = _merge_options(case_table.table_options, imported_options, has_new_labels=has_new_labels)
    case_table.save(changed_rows, removed_rows=[*sample_rows, *removed_rows], table_options=options)


def _merge_options(current: TableOptions, imported: TableOptions, *, has_new_labels: bool) -> TableOptions:
    """Combine the classes. An earlier `missing_structures` choice does not apply to labels that are added later."""
    current_classes = current.reset_for_new_labels().classes if has_new_labels else current.classes
    classes_by_value = {label_class.value: label_class for label_class in current_classes}
    for imported_class in imported.classes:
        listed_class = classes_by_value.setdefault(imported_class.value, imported_class)
        if listed_class != imported_class:
            raise InputError(
                "conflicting-class-names",
                "Value {value} is '{imported_name}' in this directory, but '{listed_name}' in the list. "
                "Remove the listed scans first, or train on the two separately.",
                value=imported_class.value,
                imported_name=imported_class.display_name,
                listed_name=listed_class.display_name,
            )
    is_choice_valid = not has_new_labels or imported.missing_structures == current.missing_structures
    return TableOptions(tuple(classes_by_value.values()), current.missing_structures if is_choice_valid else None)
