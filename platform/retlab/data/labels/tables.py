"""Reading CSV, TSV, Excel and Parquet files as rows of tidy text, however they were saved."""

from __future__ import annotations

import codecs
import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import charset_normalizer
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from retlab.data.labels.workbook_limits import MAX_CELLS, check_workbook_size
from retlab.errors import UserError, first_line
from retlab.storage import Location

TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet"}
MAX_BYTES = 256 * 2**20
SEPARATORS = (",", ";", "\t", "|")
SAMPLE_ROWS = 200
LEGACY_ENCODINGS = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1256", "gb18030", "cp932", "cp949", "big5"]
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
    check_workbook_size(file, content)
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


def _read_text(file: Location, content: bytes) -> Grid:
    text, guessed = _decode(content)
    if len(re.findall(r"[\x01-\x08\x0e-\x19]", text[:2000])) > 5:
        raise UserError(f"{file} isn't a table. Save it as CSV, TSV, xlsx, xls or Parquet.")
    text = text.replace("\0", "").lstrip("\ufeff")
    hint = re.match(r'"?sep=(.)"?(?=[\r\n])', text)  # Excel's own way to name the separator
    text = text[hint.end() :] if hint else text
    separator = hint[1] if hint else max(SEPARATORS, key=lambda candidate: _regularity(text, candidate))
    _check_cell_count(file, text.count(separator))
    _check_quotes(file, text, separator)
    try:
        return _grid(file, _reader(text, separator), separator=separator, guessed_encoding=guessed)
    except csv.Error as error:
        raise UserError(f"Can't read {file}: {error}.") from error


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)


def _check_quotes(file: Location, text: str, separator: str) -> None:
    """A quotation mark that never closes would swallow the lines below it. Other stray ones do no harm."""
    reader = _reader(text, separator, strict=True)
    while True:
        start = reader.line_num + 1
        try:
            if next(reader, None) is None:
                return
        except csv.Error as error:
            if reader.line_num > start:
                raise UserError(f"{file}, line {start}: a quotation mark isn't closed.") from error


def _regularity(text: str, separator: str) -> tuple[int, int, bool]:
    """How many of the first rows split into the same number of cells, two or more, and into how many."""
    try:
        rows = list(_reader(text[: 2**16], separator))
    except csv.Error:
        return 0, 0, False
    widths = Counter(len(row) for row in rows[:SAMPLE_ROWS] if len(row) > 1)
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return count, width, separator != "," and count > 0  # in a tie, the commas are decimal or part of the text


def _decode(content: bytes) -> tuple[str, str]:
    """The text, and the encoding if it had to be guessed."""
    marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
    marks |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    for mark, encoding in marks.items():
        if content.startswith(mark):
            return content.decode(encoding, "replace"), ""
    start = content[:1000]
    for zeros, encoding in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return content.decode(encoding, "replace"), ""
    try:
        return content.decode(), ""
    except UnicodeDecodeError:
        pass
    # Western text has lone accents among ASCII letters; other scripts have runs of such bytes.
    runs = re.findall(rb"[\x80-\xff]+", content[: 2**20])
    if sum(len(run) > 2 for run in runs) > len(runs) / 4 and (
        best := charset_normalizer.from_bytes(content, cp_isolation=LEGACY_ENCODINGS).best()
    ):
        return str(best), best.encoding
    from_a_mac = b"\r" in content and b"\n" not in content
    encoding = "mac-roman" if from_a_mac else "cp1252"
    return content.decode(encoding, "replace"), encoding
