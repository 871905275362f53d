"""The size of an xlsx workbook, measured before it is loaded. A small file can stand for billions of cells."""

from __future__ import annotations

import io
import re
import zipfile
from typing import IO

from retlab.errors import UserError
from retlab.io.storage import Location

MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2 * 2**30
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*?(?<!/)>')


def check_workbook_size(file: Location, content: bytes) -> None:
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
