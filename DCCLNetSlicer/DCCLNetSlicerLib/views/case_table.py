"""The case table widget. Only changed rows are redrawn, and a long list is drawn over several timer ticks."""

from collections.abc import Callable

import qt

from DCCLNetSlicerLib.presenters.data import DisplayRow
from DCCLNetSlicerLib.views.tables import create_table_widget, set_visible_row_count
from DCCLNetSlicerLib.views.widgets import COLOR_BY_LEVEL, format_tooltip

_COLUMN_TITLES = ("Scan", "Segmentation", "Patient", "Role", "Status")
_ROLE_COLUMN = _COLUMN_TITLES.index("Role")
_STATUS_COLUMN = _COLUMN_TITLES.index("Status")
_CONTENT_SIZED_COLUMNS = (_ROLE_COLUMN, _STATUS_COLUMN)
_WIDTH_FRACTIONS = (0.36, 0.37, 0.27)  # The first three columns divide the remaining width in these proportions.
_CELL_PADDING_PIXELS = 12
_MIN_VISIBLE_ROWS = 3
_MAX_VISIBLE_ROWS = 7
_ROWS_PER_TICK = 250


class CaseTableView:
    """Shows one row per case, and lets the user select several rows.

    Args:
        on_select: Called with the keys of the selected rows whenever the selection changes.
    """

    def __init__(self, on_select: Callable[[list[str]], None]) -> None:
        self.widget = create_table_widget(_COLUMN_TITLES)
        self.widget.setSelectionMode(qt.QAbstractItemView.ExtendedSelection)
        self.widget.itemSelectionChanged.connect(lambda: on_select(self.get_selected_keys()))
        self._rows: list[DisplayRow] = []
        self._rendered_rows: dict[int, DisplayRow] = {}
        self._dirty_indices: list[int] = []

    def get_selected_keys(self) -> list[str]:
        """Return the keys of the selected rows, in table order."""
        row_indices = {
            index
            for selection_range in self.widget.selectedRanges()
            for index in range(selection_range.topRow(), selection_range.bottomRow() + 1)
        }
        return [self._rows[index].key for index in sorted(row_indices)]

    def set_rows(self, rows: list[DisplayRow]) -> None:
        """Show `rows`, which must be a new list if it has changed. Each call draws a limited number of rows."""
        if rows is not self._rows:
            self._replace_rows(rows)
        table = self.widget
        if self._dirty_indices:
            top_index = table.rowAt(0)
            self._dirty_indices.sort(key=lambda index: abs(index - top_index))  # Visible rows are drawn first.
            for index in self._dirty_indices[:_ROWS_PER_TICK]:
                self._render_row(index, rows[index], self._rendered_rows.get(index))
                self._rendered_rows[index] = rows[index]
            del self._dirty_indices[:_ROWS_PER_TICK]
        remaining_width = table.viewport().width - sum(table.columnWidth(column) for column in _CONTENT_SIZED_COLUMNS)
        for column, fraction in enumerate(_WIDTH_FRACTIONS):
            table.setColumnWidth(column, int(remaining_width * fraction))

    def _replace_rows(self, rows: list[DisplayRow]) -> None:
        """Resize the table for `rows`, and mark those that differ from the rendered rows as dirty."""
        table = self.widget
        previous_keys = [row.key for row in self._rows]
        if previous_keys != [row.key for row in rows[: len(previous_keys)]]:
            table.clearSelection()  # Qt selects by index, so the selection would pass to other cases.
        self._rows = rows
        table.setRowCount(len(rows))
        self._rendered_rows = {index: row for index, row in self._rendered_rows.items() if index < len(rows)}
        self._dirty_indices = [index for index, row in enumerate(rows) if row != self._rendered_rows.get(index)]
        metrics = table.fontMetrics()
        for column in _CONTENT_SIZED_COLUMNS:  # Qt's automatic sizing would measure every row on each change.
            texts = {_COLUMN_TITLES[column], *(row.cells[column] for row in rows)}
            table.setColumnWidth(column, max(metrics.horizontalAdvance(text) for text in texts) + _CELL_PADDING_PIXELS)
        set_visible_row_count(table, min(max(len(rows), _MIN_VISIBLE_ROWS), _MAX_VISIBLE_ROWS))

    def _render_row(self, row_index: int, row: DisplayRow, previous_row: DisplayRow | None) -> None:
        for column, text in enumerate(row.cells):
            is_status = column == _STATUS_COLUMN
            if is_status or not previous_row or previous_row.cells[column] != text:
                item = qt.QTableWidgetItem(text)
                item.setToolTip(format_tooltip(row.tooltip if is_status else text))
                if is_status and row.level in COLOR_BY_LEVEL:
                    item.setForeground(qt.QBrush(qt.QColor(COLOR_BY_LEVEL[row.level])))
                self.widget.setItem(row_index, column, item)
