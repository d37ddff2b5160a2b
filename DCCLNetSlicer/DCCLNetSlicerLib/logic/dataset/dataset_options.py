"""Apply, reset and summarize the dataset options that resolve ambiguous findings."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.cases import Role
from dcclnet_core.schemas.dataset_options import IGNORED_SEGMENT, MissingStructures
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.schemas.label_classes import LabelClass
from dcclnet_core.utils.formatting import format_count
from DCCLNetSlicerLib.logic.dataset.dataset_checker import TableCheckResult
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel, TableOptions

_MISSING_STRUCTURES_TEXTS = {"absent": "are not in the scan", "not-drawn": "were not drawn"}
_EMPTY_SLICES_TEXTS = {"background": "hold nothing", "complete": "hold nothing", "not-drawn": "were not drawn"}
_SCAN_HEADER_TEMPLATES = {
    "stated": "the header is right in {scans}",
    "labelled": "the labelled scans' geometry applies to {scans}",
}
_MODALITY_TEXTS = {"ct": "the scans are CT", "other": "each scan is scaled on its own"}


def apply_finding_choice(
    case_table: CaseTableModel, check_result: TableCheckResult, choice: str, selected_rows: Sequence[CaseRow]
) -> None:
    """Store one of a finding's choices in the table.

    Args:
        case_table: The table to update.
        check_result: The result that contains the finding.
        choice: The option, as `key=value`.
        selected_rows: A per-case option applies to those of these rows that have the finding. If none has it, the
            option applies to all rows that have it, except partly accepted drafts.

    Raises:
        InputError: A per-case option applies to no row.
    """
    key, _, value = choice.partition("=")
    options = case_table.table_options
    if key == "classes":
        classes_by_value = {label_class.value: label_class for label_class in options.classes}
        for label_value, name in json.loads(value).items():
            classes_by_value[int(label_value)] = LabelClass(int(label_value), name)
        case_table.save(table_options=replace(options, classes=tuple(classes_by_value.values())))
    elif key == "missing_structures":
        case_table.save(table_options=replace(options, missing_structures=cast(MissingStructures, value)))
    elif key == "segments":
        for source_name, target_name in json.loads(value).items():
            merge_segments(case_table, check_result, source_name, target_name)
    else:
        # The modality is a property of the dataset, so the selection does not restrict it.
        rows = _select_target_rows(case_table, check_result, choice, () if key == "modality" else selected_rows)
        case_table.save(replace(row, label_options=row.label_options.with_overrides({key: value})) for row in rows)


def _select_target_rows(
    case_table: CaseTableModel, check_result: TableCheckResult, choice: str, selected_rows: Sequence[CaseRow]
) -> list[CaseRow]:
    findings_by_row_key = check_result.findings_by_row_key
    affected_rows = [
        row
        for row in case_table.rows
        if any(choice in finding.choices for finding in findings_by_row_key.get(row.key, ()))
    ]
    selected_keys = {row.key for row in selected_rows}
    target_rows = [row for row in affected_rows if row.key in selected_keys]
    if not target_rows:
        target_rows = [
            row
            for row in affected_rows
            if all(finding.code != "partly-accepted" for finding in findings_by_row_key[row.key])
        ]
    if not target_rows:
        raise InputError("no-row-selected", "Click the row of the scan that is complete first.")
    return target_rows


def merge_segments(
    case_table: CaseTableModel, check_result: TableCheckResult, source_name: str, target_name: str
) -> None:
    """Map one class to another in the labels that are listed now, without modifying those labels.

    Args:
        case_table: The table to update.
        check_result: The last check, which identifies the label values of the class.
        source_name: The class to remove.
        target_name: The class that receives its voxels, or `IGNORED_SEGMENT`.
    """

    def is_source(name: str) -> bool:
        return normalize_name(name) == normalize_name(source_name)

    source_names = {source_name}
    for label_class in check_result.classes:
        if is_source(label_class.display_name) and label_class.value in check_result.unnamed_values:
            source_names.add(LabelClass(label_class.value).display_name)

    def add_mapping(row: CaseRow) -> CaseRow:
        options = row.label_options
        merged_names = {name for name, _ in options.segments if is_source(options.resolve_segment_name(name) or "")}
        mapping = dict.fromkeys(sorted(source_names | merged_names), target_name)
        return replace(row, label_options=options.with_overrides({"segments": mapping}))

    table_options = case_table.table_options
    classes = tuple(label_class for label_class in table_options.classes if not is_source(label_class.display_name))
    changed_rows = [add_mapping(row) for row in case_table.rows if case_table.get_sources(row).label]
    case_table.save(changed_rows, table_options=replace(table_options, classes=classes))


def set_class_name(case_table: CaseTableModel, value: int, name: str) -> None:
    """Name the class that a label map value represents.

    Args:
        case_table: The table to update.
        value: The label value.
        name: The class name. A blank name removes the present one.

    Raises:
        InputError: Another value has that name.
    """
    name = name.strip()
    classes = [label_class for label_class in case_table.table_options.classes if label_class.value != value]
    if name:
        if any(normalize_name(label_class.display_name) == normalize_name(name) for label_class in classes):
            raise InputError(
                "duplicate-class-name", "Another value is named '{name}' already. Give each its own name.", name=name
            )
        classes.append(LabelClass(value, name))
    case_table.save(table_options=replace(case_table.table_options, classes=tuple(classes)))


def reset_dataset_options(case_table: CaseTableModel) -> None:
    """Clear the user's choices in `case_table`, keeping the value definitions that came with the label files."""
    rows = [replace(row, label_options=row.label_options.keep_value_definitions()) for row in case_table.rows]
    case_table.save(rows, table_options=TableOptions())


def format_options_summary(case_table: CaseTableModel, check_result: TableCheckResult) -> str:
    """Describe the user's choices in one sentence.

    Args:
        case_table: The table that stores the choices.
        check_result: The last check. The names of its unnamed values are omitted, since the panel has fields for them.

    Returns:
        The sentence, or an empty string if there are no choices.
    """
    table_options = case_table.table_options
    clauses = []
    if table_options.missing_structures:
        clauses.append(f"missing segments {_MISSING_STRUCTURES_TEXTS[table_options.missing_structures]}")
    confirmed_names = [
        label_class.display_name
        for label_class in table_options.classes
        if label_class.value not in check_result.unnamed_values
    ]
    if confirmed_names:
        clauses.append(f"{', '.join(confirmed_names)} are separate structures")

    label_options = [row.label_options for row in case_table.rows if row.role is not Role.UNLABELED]
    for empty_slices, count in Counter(options.empty_slices for options in label_options).items():
        if empty_slices:
            clauses.append(f"the empty slices of {format_count(count, 'scan')} {_EMPTY_SLICES_TEXTS[empty_slices]}")
    if count := sum(bool(options.label_header) for options in label_options):
        clauses.append(f"only the header is wrong in {format_count(count, 'segmentation')}")
    for scan_header, count in Counter(row.label_options.scan_header for row in case_table.rows).items():
        if scan_header:
            clauses.append(_SCAN_HEADER_TEMPLATES[scan_header].format(scans=format_count(count, "scan")))
    for modality, text in _MODALITY_TEXTS.items():
        if any(options.modality == modality for options in label_options):
            clauses.append(text)
    for source_name, target_name in dict.fromkeys(pair for options in label_options for pair in options.segments):
        is_ignored = normalize_name(target_name) == IGNORED_SEGMENT
        clauses.append(f"{source_name} is ignored" if is_ignored else f"{source_name} counts as {target_name}")
    return f"You said that {', and that '.join(clauses)}." if clauses else ""
