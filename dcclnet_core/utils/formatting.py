"""Formatting of plain-text tables, counts and lists, and CSV output that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from dcclnet_core.messages import Message, join_messages
from dcclnet_core.utils.atomic_io import write_bytes_atomically

_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return `header` and `rows` as lines of left-aligned columns. All rows have the header's length."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, with a plural `s` unless the number is 1."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def join_with_and(items: Sequence[str]) -> str:
    """Join one or more `items` in the form `a, b and c`."""
    parts = ", ".join(items[:-1]), items[-1]
    return " and ".join(part for part in parts if part)


def format_truncated_list(items: Sequence[object], max_count: int = 5) -> Message:
    """List the first `max_count` items and count the rest. Each item stays a parameter of the result."""
    listed_items = join_messages(", ", items[:max_count])
    if len(items) <= max_count:
        return listed_items
    return Message("{items} and {omitted_count} more", items=listed_items, omitted_count=len(items) - max_count)


def write_csv(path: Path, header: Sequence[str], rows: Sequence[Sequence[str | float | None]]) -> None:
    """Write `header` and `rows` to `path` atomically, with the byte order mark by which Excel detects UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([escape_csv_cell(cell) for cell in row] for row in (header, *rows))
    write_bytes_atomically(path, text.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def escape_csv_cell(value: str | float | None) -> str | float | None:
    """Prefix an apostrophe to text that a spreadsheet would evaluate or convert.

    Even in quoted cells, spreadsheets evaluate formulas, and convert `007` or `1-2` to a number or a date.

    Args:
        value: The content of one cell.

    Returns:
        The escaped text, or `value` if it needs no escaping.
    """
    if not isinstance(value, str):
        return value
    text = value.lstrip()
    is_number_like = text[:1].isdigit() and not any(character.isalpha() and character not in "eE" for character in text)
    return f"'{value}" if text.startswith(_FORMULA_PREFIXES) or is_number_like else value
