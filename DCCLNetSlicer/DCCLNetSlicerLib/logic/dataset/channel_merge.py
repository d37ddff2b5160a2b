"""Merge several rows of the case table into one multi-channel case, with one MR sequence per channel."""

from collections.abc import Sequence
from dataclasses import replace

from dcclnet_core.errors import InputError
from dcclnet_core.schemas.filenames import normalize_name
from dcclnet_core.utils.formatting import format_truncated_list
from DCCLNetSlicerLib.scene.case_table_model import CaseRow, CaseTableModel


def merge_rows_as_modalities(case_table: CaseTableModel, rows: Sequence[CaseRow]) -> list[str]:
    """Replace rows by one row whose channels are sorted by name, an order that can be the same for every patient.

    Args:
        case_table: The table to update.
        rows: Single-channel 3D scans, of which at most one has a label.

    Returns:
        The names of the scans, in channel order.

    Raises:
        InputError: A row is a frame or has several channels, the rows mix nodes and files, or several have a label.
    """
    rows = sorted(rows, key=lambda row: normalize_name(case_table.get_case_name(row)))
    names = [case_table.get_case_name(row) for row in rows]
    if not all(_is_single_volume(case_table, row) for row in rows):
        raise InputError(
            "merge-requires-single-scans",
            "Only single scans can be joined. To join {names} again, remove their rows and add them again.",
            names=format_truncated_list(names),
        )
    if len({bool(row.scan_path) for row in rows}) > 1:
        raise InputError(
            "merge-mixes-sources",
            "Loaded scans cannot be joined with scans from a directory: {names}. Load them all, or none.",
            names=format_truncated_list(names),
        )
    labeled_rows = [row for row in rows if case_table.get_sources(row).label]
    if len(labeled_rows) > 1:
        raise InputError(
            "merge-has-several-labels",
            "{names} each have a segmentation, but a case has only one. Choose None for the others.",
            names=format_truncated_list([case_table.get_case_name(row) for row in labeled_rows]),
        )

    first_row, *extra_rows = rows
    label_row = labeled_rows[0] if labeled_rows else first_row
    merged_row = replace(
        first_row,
        role=label_row.role,
        label_path=label_row.label_path,
        label_options=label_row.label_options,
        result_path=None,
    )
    if first_row.scan_path:
        merged_row = replace(merged_row, extra_modality_paths=tuple(str(row.scan_path) for row in extra_rows))
    else:
        case_table.set_modality_nodes(first_row, [case_table.get_scan_node(row) for row in extra_rows])
    merged_row = case_table.set_node_references(
        merged_row, case_table.get_scan_node(first_row), case_table.get_label_node(label_row)
    )
    case_table.save([merged_row], removed_rows=extra_rows)
    return names


def _is_single_volume(case_table: CaseTableModel, row: CaseRow) -> bool:
    is_frame = row.frame_number or row.sequence_index
    has_modalities = row.has_stacked_modalities or row.extra_modality_paths or case_table.get_modality_nodes(row)
    return not (is_frame or has_modalities)
