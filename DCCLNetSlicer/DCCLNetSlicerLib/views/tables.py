"""Read-only table widgets."""

from collections.abc import Callable, Sequence

import qt

from DCCLNetSlicerLib.views.widgets import Widget, format_tooltip

_MAX_VISIBLE_ROWS = 5
_ROW_PADDING_PIXELS = 6
_FRAME_HEIGHT_PIXELS = 4


def create_table_widget(column_titles: Sequence[str]) -> Widget:
    """Create an empty, read-only `QTableWidget` with `column_titles`, compact rows and single-row selection."""
    table = qt.QTableWidget(0, len(column_titles))
    table.setHorizontalHeaderLabels(column_titles)
    table.setEditTriggers(qt.QAbstractItemView.NoEditTriggers)
    table.setSelectionBehavior(qt.QAbstractItemView.SelectRows)
    table.setSelectionMode(qt.QAbstractItemView.SingleSelection)
    table.setTextElideMode(qt.Qt.ElideMiddle)
    table.setWordWrap(False)
    table.setShowGrid(False)
    table.setAlternatingRowColors(True)
    table.setHorizontalScrollBarPolicy(qt.Qt.ScrollBarAlwaysOff)
    row_height = table.fontMetrics().height() + _ROW_PADDING_PIXELS
    vertical_header = table.verticalHeader()
    vertical_header.setVisible(False)
    vertical_header.setMinimumSectionSize(row_height)
    vertical_header.setDefaultSectionSize(row_height)
    horizontal_header = table.horizontalHeader()
    horizontal_header.setHighlightSections(False)
    horizontal_header.setTextElideMode(qt.Qt.ElideRight)
    horizontal_header.setDefaultAlignment(qt.Qt.AlignLeft)
    return table


def set_visible_row_count(table: Widget, row_count: int) -> None:
    """Fix the height of `table` so that it shows its header and `row_count` rows."""
    header_height = table.horizontalHeader().sizeHint.height()
    row_height = table.verticalHeader().defaultSectionSize
    table.setFixedHeight(header_height + row_count * row_height + _FRAME_HEIGHT_PIXELS)


class ReadOnlyTable:
    """Shows a short list of text rows, and is hidden while the list is empty.

    Args:
        width_fractions: The fraction of the table's width for each column, by column title.
        on_click: Called with the index of a clicked row.
    """

    def __init__(self, width_fractions: dict[str, float], on_click: Callable[[int], None]) -> None:
        self.widget = create_table_widget(list(width_fractions))
        self.widget.cellClicked.connect(lambda row_index, column_index: on_click(row_index))
        self._width_fractions = width_fractions
        self._rows: Sequence[Sequence[str]] = ()

    def set_rows(self, rows: Sequence[Sequence[str]], selected_index: int | None) -> None:
        """Show `rows`, and select the row at `selected_index`, or no row if that is None."""
        table = self.widget
        table.setVisible(bool(rows))
        if rows != self._rows:
            self._rows = rows
            table.setRowCount(len(rows))
            for row_index, cells in enumerate(rows):
                for column_index, text in enumerate(cells):
                    item = qt.QTableWidgetItem(text)
                    item.setToolTip(format_tooltip(text))
                    table.setItem(row_index, column_index, item)
            set_visible_row_count(table, min(len(rows), _MAX_VISIBLE_ROWS))
        if selected_index is None:
            table.clearSelection()
        elif not table.item(selected_index, 0).isSelected():
            table.selectRow(selected_index)
        for column_index, fraction in enumerate(self._width_fractions.values()):
            table.setColumnWidth(column_index, int(fraction * table.viewport().width))
