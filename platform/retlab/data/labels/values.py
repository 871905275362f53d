"""From a column of text to labels: numbers, yes and no, classes or lists. Nothing ambiguous is guessed."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.data.labels.codes import NOT_AVAILABLE, suspected_codes
from retlab.data.labels.names import whole_number
from retlab.data.labels.positive import diseased_one, with_positive
from retlab.data.tasks import MAX_ORDINAL_LEVELS, Kind, Task
from retlab.errors import UserError, some_of

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
QUANTITY = re.compile(r"([-+−]?[\d.,]*\d) ?(%|‰|°\w?|(?<=\d )[^\W\d]|(?!st|nd|rd|th)[^\W\d]{2,6}(?:/\w+)?|[Dy])\.?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")
LIST = re.compile(r"\[.*\]|\{.*\}")
LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))\s*[,;]?""")
YES = ("yes", "y", "true", "t", "wahr", "vrai", "verdadero", "ja", "oui", "sí")
NO = ("no", "n", "false", "f", "falsch", "faux", "falso", "nein", "non")
BOOLEANS = dict.fromkeys(YES, 1) | dict.fromkeys(NO, 0)
NEGATIVE_CLASS = re.compile(r"(?i)(-$|no|non|not|none|normal|healthy|negative|neg|control|absent|wnl)(?![a-z])")
SCALE_GAP = 20


@dataclass
class Column:
    """One field's filled cells, from all the tables."""

    name: str
    cells: list[str]
    place: Callable[[int], str]  # a cell's file and row, for messages
    decimal_comma: bool = False  # the table's separator is a semicolon, as where the comma is decimal
    missing: Collection[str] = ()  # what `--missing` gave: TEXT, or COLUMN=TEXT
    notes: list[str] = field(default_factory=list)

    def present(self) -> Counter[str]:
        own = (text.casefold().removeprefix(f"{self.name.casefold()}=") for text in self.missing)
        absent = {"", *map(plain_number, own)}
        return Counter(
            {cell: n for cell, n in Counter(self.cells).items() if plain_number(cell.casefold()) not in absent}
        )

    def refusal(self, cell: str, reason: str) -> UserError:
        return UserError(f"{self.place(self.cells.index(cell))}: '{cell}' in column '{self.name}' {reason}")


def plain_number(text: str) -> str:
    """`-1.0` as `-1`."""
    sign = "-" * text.startswith(("-", "−"))
    return sign + whole_number(text[len(sign) :])


def read_values(column: Column, as_text: bool = False) -> list[Any]:
    """An int, float, str or tuple of str for each cell, and None for a missing one."""
    counts = column.present()
    markers = [cell for cell in counts if cell.casefold() in NOT_AVAILABLE]
    said = [cell for cell in counts if cell.casefold() not in NOT_AVAILABLE]
    lists = list(filter(LIST.fullmatch, said))
    numbers = {} if as_text else _number_texts(said)
    meaning: dict[str, Any]
    if said and len(lists) == len(said):
        meaning = _lists(said)
    elif said and len(numbers) == len(said):
        meaning = _numbers(column, numbers)
        column.notes += [
            f"{code} in '{column.name}' looks like a code. If it means no label, add --missing '{column.name}={code}'."
            for code in suspected_codes(meaning.values())
        ]
    else:
        _refuse_a_mixture(column, {cell: counts[cell] for cell in said}, numbers, [] if as_text else lists)
        meaning = commonest_spellings(counts, class_key)
        column.notes += [
            f"'{cell}' in '{column.name}' is a class. If it means no label, add --missing '{cell}'." for cell in markers
        ]
        markers = []
    if markers:
        number = sum(counts[cell] for cell in markers)
        column.notes.append(
            f"{number} cells of '{column.name}' say {some_of(map(repr, markers))}: they count as no label."
        )
    return [meaning.get(cell) for cell in column.cells]


def _refuse_a_mixture(column: Column, counts: dict[str, int], numbers: Collection[str], lists: list[str]) -> None:
    """Words among numbers or lists would make a class of each of them, however many cells the words fill."""
    answers = {BOOLEANS.get(cell.casefold(), cell) for cell in numbers if len(cell) > 1 or cell.isdecimal()}
    mostly_numbers = 2 * sum(counts[cell] for cell in numbers if cell.casefold() not in BOOLEANS) > sum(counts.values())
    if mostly_numbers or len(answers) >= min(3, max(2, len(counts) - len(numbers))):
        usual, kind = numbers, "a number, yes or no"
    elif lists:
        usual, kind = lists, "a list"
    else:
        return
    stray = max((cell for cell in counts if cell not in usual), key=counts.__getitem__)
    raise column.refusal(
        stray,
        f"isn't {kind}, as others are. Correct it, or add --missing '{stray}' if it means no label, "
        f"or --label '{column.name}:multiclass' if it is a class.",
    )


def class_key(cell: str) -> str:
    """`No DR`, `no_dr` and `NoDR.` are one class."""
    return re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])|(?<=\w)\.$", "", cell.casefold())


def commonest_spellings(counts: Counter[str], key: Callable[[str], Hashable]) -> dict[str, str]:
    usual: dict[Hashable, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], -len(text), text.swapcase())):
        usual.setdefault(key(text), text)
    return {text: usual[key(text)] for text in counts}


def to_task(name: str, values: Sequence[Any], kind: Kind | None = None) -> tuple[Task, dict[str, list[Any]]]:
    """The task that these values make, and its manifest columns."""
    distinct = {value for value in values if value is not None}
    if kind == "multilabel" or any(isinstance(value, tuple) for value in distinct):
        return _from_lists(name, [_as_list(value) for value in values], kind)
    is_text = any(isinstance(value, str) for value in distinct)
    if is_text and kind in ("ordinal", "regression"):
        raise UserError(f"The column '{name}' must hold numbers to be {kind}. It holds {some_of(sorted(distinct))}.")
    if distinct < {0, 1}:
        distinct = {0, 1}
    ordered = sorted(
        distinct, key=lambda value: (not NEGATIVE_CLASS.match(value), value.casefold()) if is_text else value
    )
    if kind is None:
        few_whole = len(ordered) <= MAX_ORDINAL_LEVELS and all(isinstance(value, int) for value in ordered)
        kind = "multiclass" if is_text else "ordinal" if few_whole else "regression"
        kind = "binary" if len(ordered) == 2 and kind != "regression" else kind
    if kind == "binary" and len(ordered) != 2:
        raise UserError(f"The column '{name}' must hold two values to be binary. It holds {some_of(ordered)}.")
    classes = () if kind == "regression" else tuple(ordered)
    task = Task(name, kind, (name,), classes, tuple(map(str, classes)))
    positive = diseased_one(*task.classes) if kind == "binary" and is_text else None
    return with_positive(task, positive) if positive else task, {name: list(values)}


def two_scales(values: Sequence[float | None]) -> tuple[float, float] | None:
    """The ends of a wide gap among the values, as where a spreadsheet has stored `6.5%` as 0.065 beside 6.5."""
    sizes = sorted(set(filter(None, values)))
    return next(
        ((low, high) for low, high in itertools.pairwise(sizes) if sizes[0] > 0 and high > SCALE_GAP * low), None
    )


def _as_list(value: Any) -> tuple[str, ...] | None:
    if value is None or isinstance(value, tuple):
        return value
    return tuple(sorted({item.strip().casefold() for item in re.split(r"[,;|]", str(value)) if item.strip()}))


def _from_lists(name: str, lists: list[tuple[str, ...] | None], kind: Kind | None) -> tuple[Task, dict[str, list[Any]]]:
    if kind != "multilabel" and all(items is None or len(items) == 1 for items in lists):
        return to_task(name, [items and items[0] for items in lists], kind)
    labels = sorted({item for items in lists for item in items or ()})
    columns = {
        f"{name}:{label}": [None if items is None else int(label in items) for items in lists] for label in labels
    }
    return Task(name, "multilabel", tuple(columns), classes=tuple(labels)), columns


def _lists(cells: list[str]) -> dict[str, tuple[str, ...]]:
    items = {cell: ["".join(found).strip() for found in LIST_ITEM.findall(cell[1:-1].strip())] for cell in cells}
    spelling = commonest_spellings(Counter(item for found in items.values() for item in found), str.casefold)
    return {cell: tuple(sorted({spelling[item] for item in found if item})) for cell, found in items.items()}


def _number_texts(cells: list[str]) -> dict[str, tuple[str, str]]:
    """The digits and the unit of each cell that is a number, yes or no. A unit is one that several numbers have."""
    quantities = {cell: found for cell in cells if (found := QUANTITY.fullmatch(cell))}
    units = Counter(found[2].casefold() for found in quantities.values())
    texts = {}
    for cell in cells:
        found = quantities.get(cell)
        has_unit = found and (found[2] == "%" or max(units.values()) > 1)
        text, unit = (found[1], found[2]) if found and has_unit else (cell, "")
        if NUMBER.fullmatch(text := text.replace("−", "-")) or GROUPED.fullmatch(text) or cell.casefold() in BOOLEANS:
            texts[cell] = text, unit
    return texts


def _scale(column: Column, numbers: dict[str, tuple[str, str]]) -> int:
    """What the numbers are divided by. Beside `6.5%`, a bare `6.5` could be on either scale."""
    units = {unit.casefold(): cell for cell, (text, unit) in numbers.items() if text.strip("0.,")}
    if len(units.keys() - {""}) > 1 or ("%" in units and len(units) > 1):
        cell, other = sorted(units.values(), key=lambda cell: not numbers[cell][1])[:2]
        raise column.refusal(cell, f"may be on another scale than '{other}'. Write all in one unit, or with none.")
    for unit in filter(None, units):
        meaning = "shares of one" if unit == "%" else "numbers"
        column.notes.append(f"The cells of '{column.name}', such as '{units[unit]}', were read as {meaning}.")
    return 100 if "%" in units else 1


def _numbers(column: Column, numbers: dict[str, tuple[str, str]]) -> dict[str, int | float]:
    cells, scale = list(numbers), _scale(column, numbers)
    texts = {cell: text for cell, (text, _) in numbers.items() if cell.casefold() not in BOOLEANS}
    # `1,234` may be a thousand or a one. Another cell of the column may show which mark is the decimal one.
    unclear = [cell for cell, text in texts.items() if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text)]
    clear = (re.search(r"([.,])[^.,]*$", text) for cell, text in texts.items() if cell not in unclear)
    decimal_marks = {match[1] for match in clear if match and match.string.count(match[1]) == 1}
    values: dict[str, float] = {cell: BOOLEANS[cell.casefold()] for cell in cells if cell not in texts}
    for cell, text in texts.items():
        mark = next((character for character in reversed(text) if character in ".,"), "")
        if cell in unclear and len(decimal_marks) != 1 and (mark == ",") != column.decimal_comma:
            raise column.refusal(
                cell, "could be a decimal or thousands. Write numbers with no thousands separator and a decimal point."
            )
        is_decimal = mark and text.count(mark) == 1 and not (cell in unclear and decimal_marks == {".", ","} - {mark})
        whole, _, fraction = text.rpartition(mark) if is_decimal else (text, "", "")
        number = float(re.sub(r"[., '’]", "", whole) + (f".{fraction}" if is_decimal else ""))
        values[cell] = number if scale == 1 else round(number / scale, 12)
    if len(texts) < len(cells) and (other := next((cell for cell in texts if values[cell] not in (0, 1)), None)):
        raise column.refusal(other, "is a number among yes and no. Use one or the other.")
    all_whole = all(float(value).is_integer() and abs(value) < 2**53 for value in values.values())
    return {cell: int(value) if all_whole else float(value) for cell, value in values.items()}
