"""`--map`: what each spelling in a table becomes. `prepare` lists the spellings in the same form, as `values.csv`."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retlab.data.labels.names import spelling_of, without_leading_zeros
from retlab.data.labels.positive import is_healthy_class
from retlab.data.labels.sheets import has_columns, loose, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.values import NUMBER, class_key, plain_number
from retlab.errors import UserError, some_of

HEADER = ("column", "value", "becomes")
MOST_LISTED_NUMBERS = 20  # a column of more holds measurements, of which only the stray words are listed
SHORTEST_ABBREVIATION = 3


class Value(NamedTuple):
    """A row of `values.csv`."""

    column: str
    value: str
    becomes: str
    cells: int


class UnreadableValues(UserError):
    """A column's values make no task as they are. It carries their list, for the user to correct."""

    def __init__(self, message: str, values: Sequence[Value] = ()) -> None:
        super().__init__(message)
        self.values = values


class ValueMap:
    """Translates cells by the user's map, and counts them as they pass. With no map, it changes none."""

    def __init__(self, grids: Sequence[Grid] = ()) -> None:
        self._becomes: dict[str, dict[str, str]] = defaultdict(dict)  # by column and value
        self._seen: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._translations: dict[tuple[str, str, str], str] = {}
        maps = [grid for grid in grids if has_columns(grid, HEADER)]
        if grids and not maps:
            raise UserError(f"--map {grids[0].file.name} needs the columns {some_of(HEADER)}, as values.csv has.")
        for sheet in (to_sheet(grid, HEADER) for grid in maps):
            places = [sheet.require(title, "--map") for title in HEADER]
            for number, row in sheet.rows:
                column, value, becomes = (row[place] for place in places)
                earlier = self._becomes[loose(column)].setdefault(value, becomes)
                if not column:
                    raise UserError(f"{sheet.name}, row {number} doesn't say of which column '{value}' is a value.")
                if _key(earlier) != _key(becomes):
                    raise UserError(f"{sheet.name}, row {number}: '{value}' becomes both '{earlier}' and '{becomes}'.")

    def translate(self, column: str, cell: str, title: str = "", listed: bool = True) -> str:
        """`title` is the table's own name for the column, where that differs. The map may use either."""
        if (column, title, cell) not in self._translations:
            own = self._becomes.get(loose(column), {}) | self._becomes.get(loose(title), {})
            # A spreadsheet that saves the map turns 01 into 1, and true into TRUE.
            alike = (becomes for value, becomes in own.items() if _key(value) == _key(cell))
            self._translations[column, title, cell] = own[cell] if cell in own else next(alike, cell)
        becomes = self._translations[column, title, cell]
        if listed and cell:
            self._seen[column][cell, becomes] += 1
        return becomes

    def values(self) -> list[Value]:
        """The distinct values of each listed column, in the order of the alphabet."""
        values = []
        for column, counts in self._seen.items():
            numbers = {pair for pair in counts if NUMBER.fullmatch(pair[0]) and pair[0] == pair[1]}
            left_out = numbers if len(numbers) > MOST_LISTED_NUMBERS else set()
            listed = sorted(counts.keys() - left_out, key=lambda pair: (pair[0].casefold(), pair))
            values += [Value(column, value, becomes, counts[value, becomes]) for value, becomes in listed]
        return values

    def check(self, tables: Sequence[Grid]) -> Iterator[str]:
        """Once all cells have passed: refuse a map that can't be meant for these tables, and say what it missed."""
        for column, own in self._becomes.items():
            passed = {
                cell: becomes
                for (name, title, cell), becomes in self._translations.items()
                if cell and column in (loose(name), loose(title))
            }
            if not passed and not any(has_columns(table, [column]) for table in tables):
                raise UserError(f"--map speaks of a column '{column}', which your tables don't have.")
            if len(passed) > 1 and not any(passed.values()):
                raise UserError(f"--map leaves '{column}' with no value: an empty `becomes` is a missing one.")
            known = set(map(_key, passed))
            if unused := [value for value in own if value and _key(value) not in known]:
                yield f"--map has values of '{column}' that weren't met: {some_of(unused)}."


def alike_classes(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs that seem to mean the same: two words for health, or `Mod NPDR` and `Moderate NPDR`."""
    pairs = itertools.combinations(classes, 2)
    return [pair for pair in pairs if all(map(is_healthy_class, pair)) or _abbreviates(*pair)]


def _abbreviates(first: str, second: str) -> bool:
    first_words, second_words = spelling_of(first), spelling_of(second)
    if not first_words or len(first_words) != len(second_words) or first_words == second_words:
        return False
    differing = [sorted(pair, key=len) for pair in zip(first_words, second_words, strict=True) if pair[0] != pair[1]]
    return all(len(short) >= SHORTEST_ABBREVIATION and long.startswith(short) for short, long in differing)


def _key(value: str) -> str:
    return class_key(without_leading_zeros(plain_number(value)))
