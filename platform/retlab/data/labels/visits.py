"""Visits as tables and file names write them: dates in any usual spelling, numbers such as `V2`, or names.

Each is brought to one spelling, `2021-03-04` or `2`, so that two spellings of a visit are equal.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import NamedTuple

from retlab.data.labels.codes import is_word_code
from retlab.data.labels.names import spelling_of, whole_number
from retlab.data.labels.values import Column, commonest_spellings

YEAR = r"(?:19|20)\d\d"
DAY = r"\d\d?(?:st|nd|rd|th)?"
MONTH = r"(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
GAP = r"[-_./, 年月]{1,2}"
DATE_SPELLINGS = (
    rf"{YEAR}{GAP}\d\d?{GAP}\d\d?",
    rf"\d\d?{GAP}\d\d?{GAP}{YEAR}",
    rf"(?:{DAY}(?:{GAP})?{MONTH}|{MONTH}(?:{GAP})?{DAY})(?:{GAP})?{YEAR}",
    rf"{YEAR}(?:{GAP})?{MONTH}(?:{GAP})?{DAY}",
    rf"\d\d?(?P<gap>[-./])\d\d?(?P=gap)\d\d(?!(?P=gap)\d)|\d\d?(?P<space>[-/ ]?){MONTH}(?P=space)\d\d",  # short years
    rf"{YEAR}\d{{4}}(?:\d{{6}})?|\d{{4}}{YEAR}",  # no gaps, and perhaps the time of day
)
DATE = re.compile(rf"(?<!\d)(?:{'|'.join(DATE_SPELLINGS)})(?!\d)", re.IGNORECASE)
PLAIN_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y")
DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y", "%d%m%Y")
MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y", "%m%d%Y")
NUMBERED_VISIT = re.compile(r"(?<![a-z])(?:visit|vis|v)[-_ .#]?0*(\d+)", re.IGNORECASE)
VISIT_NUMBER = re.compile(r"(?:(?:visit|vis|v)[-_ .#]*)?0*(\d+)(?:(?:st|nd|rd|th)(?: visit)?)?", re.IGNORECASE)
SPREADSHEET_EPOCH = date(1899, 12, 30)
SPREADSHEET_DAYS = range(36526, 54789)  # the years 2000 to 2049, as a date is shown once it has lost its format


class Readings(NamedTuple):
    """A written date, read in each order. They differ for 03/04/2021, and one is None for 13/04/2021."""

    day_first: str | None
    month_first: str | None

    @classmethod
    def of(cls, written: str) -> Readings:
        numbers_and_month = re.findall(r"\d{1,8}|(?<![a-z])[a-z]{3}", written.casefold())
        has_no_gaps = written.isdecimal()
        parts = numbers_and_month[0] if has_no_gaps else " ".join(numbers_and_month)
        if plain := _parsed(parts, PLAIN_FORMATS):
            return cls(plain, plain)
        day_first = _parsed(parts, DAY_FIRST_FORMATS)
        if day_first and "." in written:  # where dates have full stops, the day comes first
            return cls(day_first, day_first)
        return cls(day_first, _parsed(parts, MONTH_FIRST_FORMATS))

    @property
    def dates(self) -> set[str]:
        return set(filter(None, self))


def read_visits(column: Column, paths: Iterable[str]) -> list[str | None]:
    """Each cell's visit, in one spelling. The dates in the photographs' `paths` may tell whether the day is first."""
    column = replace(column, missing=[text for text in column.missing if not text.isdecimal()])  # 9 may be a visit
    cells = Counter(cell for cell in column.present().elements() if not is_word_code(cell))
    written_dates = {cell: Readings.of(found[0]) for cell in cells if (found := DATE.search(cell))}
    visits = commonest_spellings(cells, spelling_of) | _settled_dates(column, written_dates, paths)
    for cell in cells.keys() - written_dates.keys():
        if number := VISIT_NUMBER.fullmatch(whole_number(cell)):
            is_a_date = int(number[1]) in SPREADSHEET_DAYS
            visits[cell] = str(SPREADSHEET_EPOCH + timedelta(int(number[1]))) if is_a_date else number[1]
    return [visits.get(cell) for cell in column.cells]


def visits_in(path: str, visits: Collection[str]) -> set[str] | None:
    """Those of the `visits` that a path may name. None if it says nothing of a visit."""
    dates = {day for readings in _dates_in(path) for day in readings.dates}
    stated = {*dates, *(day[:4] for day in dates), *NUMBERED_VISIT.findall(path)}
    rest = spelling_of(NUMBERED_VISIT.sub(" ", DATE.sub(" ", path)))
    years = set() if dates else {word for word in rest if re.fullmatch(YEAR, word)}

    def is_named(visit: str) -> bool:
        if DATE.fullmatch(visit):
            return visit in dates or visit[:4] in years
        if visit.isdecimal() and NUMBERED_VISIT.search(path):  # any other number counts the shots
            return visit in stated
        return visit in stated or f" {' '.join(spelling_of(visit))} " in f" {' '.join(rest)} "

    named = set(filter(is_named, visits))
    return named if named or stated or years else None


def _dates_in(text: str) -> list[Readings]:
    return [Readings.of(found[0]) for found in DATE.finditer(text)]


def _parsed(text: str, formats: Iterable[str]) -> str | None:
    for date_format in formats:
        with contextlib.suppress(ValueError):
            day = datetime.strptime(text, date_format).date()
            if re.fullmatch(YEAR, str(day.year)):
                return day.isoformat()
    return None


def _settled_dates(column: Column, written: dict[str, Readings], paths: Iterable[str]) -> dict[str, str]:
    """A column has one order of day and month: that which all its dates allow, or which gives dates seen elsewhere."""
    for cell, readings in written.items():
        if not readings.dates and not cell.isdecimal():
            raise column.refusal(cell, "isn't a date in the calendar. Correct it.")
    settled = {cell: readings.dates.pop() for cell, readings in written.items() if len(readings.dates) == 1}
    unclear = {cell: readings for cell, readings in written.items() if len(readings.dates) == 2}
    if not unclear:
        return settled

    orders = [order for order in (0, 1) if all(written[cell][order] for cell in settled)]
    if len(orders) == 2:
        in_paths = (readings.dates for path in paths for readings in _dates_in(path))
        certain = set(settled.values()).union(*(dates for dates in in_paths if len(dates) == 1))
        support = [sum(readings[order] in certain for readings in unclear.values()) for order in orders]
        orders = [order for order in orders if support[order] == max(support)]
        if not any(support):  # then both orders divide the photographs into the same visits
            column.notes.append(f"Dates such as {min(unclear)} were read with the day first. No score depends on that.")
            orders = [0]
    if len(orders) != 1:
        raise column.refusal(min(unclear), "could have the day or the month first. Write dates as 2021-03-04.")
    return settled | {cell: str(readings[orders[0]]) for cell, readings in unclear.items()}
