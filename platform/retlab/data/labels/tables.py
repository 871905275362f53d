"""Reading CSV, TSV, Excel, Parquet and JSON files as rows of tidy text, however they were saved."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from retlab.errors import UserError, first_line
from retlab.io.storage import Location

TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet", ".jsonl"}
JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
MAX_BYTES = 256 * 2**20
MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2 * 2**30
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*?(?<!/)>')
SEPARATORS = (",", ";", "\t", "|")
SAMPLE_ROWS = 200
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a\0"))
FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


@dataclass(frozen=True)
class Grid:
    """A file or a worksheet, before its header is known. Empty rows are left out."""

    file: Location
    rows: list[tuple[int, list[str]]]  # with the numbers that a spreadsheet shows
    sheet: str = ""
    separator: str = ""
    guessed_encoding: str = ""
    folders: tuple[str, ...] = ()  # from the source folder down to a table that was found in it
    fault: str = ""  # why it has no rows

    @property
    def name(self) -> str:
        return f"{self.file.name}, sheet '{self.sheet}'" if self.sheet else self.file.name

    @property
    def path(self) -> str:
        return "/".join([*self.folders, self.file.name])


def is_table(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in TABLE_SUFFIXES


def read_grids(file: Location) -> list[Grid]:
    """The format is taken from the content, since exports often carry the wrong extension."""
    if not file.is_file():
        raise UserError(f"There is no table {file}.")
    with file.open_for_parts() as stream:
        stream.seek(0, io.SEEK_END)
        if stream.tell() > MAX_BYTES:
            raise UserError(f"{file} is larger than the limit of {MAX_BYTES // 2**20} MB for a table.")
    content = file.read_bytes()
    try:
        if content.startswith(b"PAR1"):
            return [_read_parquet(file, content)]
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return _read_workbook(file, content)
    except (CalamineError, pa.ArrowException, zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Can't read {file}: {first_line(error)}. Is it damaged, or locked by a password?") from error
    return [_read_text(file, content)]


def grid_of_frame(frame: Any, name: str) -> Grid:
    """A pandas DataFrame or Series, read as the CSV file that it would write."""
    return _read_text(Location.of(name), frame.to_csv(index=type(frame.index).__name__ != "RangeIndex").encode())


def tidy(cell: object) -> str:
    """A cell as text, without stray or invisible spaces, and without the marks that force text in a spreadsheet."""
    if cell is None or cell != cell:  # NaN
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = str(cell)
    if not text.isascii() or not text.isprintable():
        text = unicodedata.normalize("NFC", text.translate(INVISIBLE).translate(FULL_WIDTH))
    text = " ".join(text.split())
    if text.startswith(("=", "'")) and (forced := re.fullmatch(r"""="([^"]*)"|'([-+=@\d][^']*)""", text)):
        return forced[1] or forced[2] or ""
    return text


def _grid(file: Location, rows: Iterable[Sequence[object]], **details: Any) -> Grid:
    kept, cells = [], 0
    for number, row in enumerate(rows, 1):
        cells += len(row)
        _check_cell_count(file, cells)
        if any(texts := [tidy(cell) for cell in row]):
            kept.append((number, texts))
    return Grid(file, kept, **details)


def _check_cell_count(file: Location, cells: int) -> None:
    if cells > MAX_CELLS:
        raise UserError(f"{file} has more than the limit of {MAX_CELLS:,} cells. Keep only the columns that you need.")


def _read_parquet(file: Location, content: bytes) -> Grid:
    parquet = pq.ParquetFile(pa.BufferReader(content))
    _check_cell_count(file, parquet.metadata.num_rows * parquet.metadata.num_columns)
    table = parquet.read()
    return _grid(file, [table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)])


def _read_workbook(file: Location, content: bytes) -> list[Grid]:
    _check_workbook_size(file, content)
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    grids = []
    for name in names:
        sheet = workbook.get_sheet_by_name(name)
        rows = sheet.to_python(skip_empty_area=False)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # such as a patient over both eyes' rows
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
        grids.append(_grid(file, rows, sheet=name if len(names) > 1 else ""))
    return grids


def _check_workbook_size(file: Location, content: bytes) -> None:
    """Before it is loaded, since a small file can stand for billions of cells."""
    if not content.startswith(b"PK"):
        return  # the older xls can't exceed 65,536 rows of 256 cells
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{file} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GB.")
        for name in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                with archive.open(name) as sheet:
                    _check_extent(file, sheet)


def _check_extent(file: Location, sheet: IO[bytes]) -> None:
    rows, letters, tail = 0, b"", b""
    while block := sheet.read(2**22):
        if cells := FILLED_CELL.findall(tail + block):
            rows = max(rows, int(cells[-1][1]))
            letters = max({letters, *(column for column, _ in cells)}, key=lambda column: (len(column), column))
        tail = block[-200:]
        columns = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
        if rows * columns > MAX_CELLS:
            raise UserError(
                f"{file} reaches to cell {letters.decode()}{rows}, past the limit of {MAX_CELLS:,} cells. "
                "Delete any stray cell far from the table."
            )


def _read_text(file: Location, content: bytes) -> Grid:
    lines = max(content.count(b"\n"), content.count(b"\r"))
    _check_cell_count(file, lines + max(content.count(separator.encode()) for separator in SEPARATORS))
    encoding = chardet.detect(content, max_bytes=MAX_BYTES)["encoding"]
    if encoding is None:
        raise UserError(f"{file} isn't a table. Save it as CSV, TSV, xlsx, xls, Parquet or JSON.")
    text = content.decode(encoding, "replace")
    if JSON_START.match(text) or file.name.lower().endswith(".json"):
        return _read_json(file, text)
    hint = re.match(r'"?sep=(.)"?(?=[\r\n])', text)  # Excel's own way to name the separator
    text = text[hint.end() :] if hint else text
    separator = hint[1] if hint else _separator(text)
    _check_cell_count(file, lines + text.count(separator))
    guessed = "" if encoding.lower().startswith(("utf", "ascii")) else encoding
    try:
        return _grid(file, _rows(file, text, separator), separator=separator, guessed_encoding=guessed)
    except csv.Error as error:
        raise UserError(f"Can't read {file}: {error}.") from error


def _read_json(file: Location, text: str) -> Grid:
    """A list of records, or a record on each line."""
    lines = [line for line in text.split("\n") if line.strip()]
    may_have_lines = len(lines) > 1 or not file.name.lower().endswith(".json")
    has_lines = may_have_lines and all(line.startswith("{") and line.rstrip().endswith("}") for line in lines)
    try:
        records = list(map(json.loads, lines)) if has_lines else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} isn't valid JSON: {error}.") from error
    if not isinstance(records, list) or not all(map(_is_record, records)):
        raise UserError(
            f"{file} is JSON, but not a table: it starts {' '.join(text[:60].split())}. retlab reads a list of "
            'records, such as {"file": "a.jpg", "grade": 2}, or one on each line. Save it so, or as CSV.'
        )
    header = list(dict.fromkeys(name for record in records for name in record))
    return _grid(file, [header, *([record.get(name) for name in header] for record in records)])


def _is_record(value: object) -> bool:
    """It holds a value of its own, and not just further lists and objects."""
    return isinstance(value, dict) and not all(isinstance(cell, dict | list) for cell in value.values())


def _reader(text: str, separator: str, **dialect: Any) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, **dialect)


def _rows(file: Location, text: str, separator: str) -> Any:
    """A stray quotation mark, such as one typed for "ditto", would swallow the cells and the rows that follow it."""
    edge = rf"\r\n{re.escape(separator)}"
    ditto = re.compile(rf'(?<![^{edge}]) *" *(?![^{edge}])')
    if '"' not in text or len(ditto.findall(text)) == text.count('"'):
        return _reader(text, separator, quoting=csv.QUOTE_NONE)
    reader, widths = _reader(text, separator, strict=True), Counter[int]()
    lines = list(io.StringIO(text, newline=""))
    while (start := reader.line_num) < len(lines):
        try:
            width = len(next(reader))
        except csv.Error:  # within one line, as in `"mild" DR`, a stray mark does no harm
            swallowed = reader.line_num > start + 1 or bool(ditto.search(lines[start]))
        else:  # each line is a whole row by itself, or one line has lost cells between two ditto marks
            own = {line.count(separator) + 1 for line in lines[start : reader.line_num] if line.strip()}
            is_whole = len(own) == 1 and widths[own.pop()] > 0
            is_short = not widths[width] and len(ditto.findall(lines[start])) > 1
            swallowed = is_whole and (reader.line_num > start + 1 or is_short)
            widths[width] += 1
        if swallowed:
            raise UserError(
                f"{file}, line {start + 1}: a quotation mark isn't closed. "
                "Close it or, if it is a ditto mark, write the value out."
            )
    return _reader(text, separator)


def _separator(text: str) -> str:
    """Spaces part the cells only where nothing else does, as in a list of `name grade` lines."""
    best = max(SEPARATORS, key=lambda candidate: _regularity(text, candidate))
    widths = {len(line.split()) for line in text[: 2**16].splitlines()[:SAMPLE_ROWS]} - {0}
    return " " if not _regularity(text, best)[0] and len(widths) == 1 and widths != {1} else best


def _regularity(text: str, separator: str) -> tuple[int, int, bool]:
    """How many of the first rows split into the same number of cells, two or more, and into how many."""
    try:
        rows = list(_reader(text[: 2**16], separator))
    except csv.Error:
        return 0, 0, False
    widths = Counter(len(row) for row in rows[:SAMPLE_ROWS] if len(row) > 1)
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return count, width, separator != "," and count > 0  # in a tie, the commas are decimal or part of the text
