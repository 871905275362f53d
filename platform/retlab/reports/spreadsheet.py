"""CSV files that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retlab.io.storage import Location

FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(file: Location, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. Undefined numbers are empty."""
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in (header, *rows))
    file.write_text(text.getvalue())


def write_rows(file: Location, rows: Sequence[Mapping[str, object]]) -> None:
    """With a column for each key."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(file, header, (list(map(row.get, header)) for row in rows))


def without_nan(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For JSON, in which an undefined number is null."""
    return [{key: None if value != value else value for key, value in row.items()} for row in rows]


def read_csv(file: Location) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(file.read_bytes().decode(), newline="")))


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return f"'{value}"
    return None if value != value else value  # NaN
