"""From a column of text to labels: numbers, yes and no, classes or lists. Nothing ambiguous is guessed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.data.tasks import Kind, Task
from retlab.errors import UserError, some_of

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})? ?%?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")
LIST = re.compile(r"\[.*\]|\{.*\}")
LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))\s*[,;]?""")
YES = ("yes", "y", "true", "t", "wahr", "vrai", "verdadero", "ja", "oui", "sí")
NO = ("no", "n", "false", "f", "falsch", "faux", "falso", "nein", "non")
BOOLEANS = dict.fromkeys(YES, 1) | dict.fromkeys(NO, 0)
NOT_AVAILABLE = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "\\n", "?", "-", "--", "–", "—", "."}
NOT_AVAILABLE |= {"#value!", "#ref!", "#div/0!", "#name?", "#num!"}
NEGATIVE_CLASS = re.compile(r"(?i)(-$|no|non|not|none|normal|healthy|negative|neg|control|absent|wnl)(?![a-z])")
MAX_ORDINAL_LEVELS = 10


@dataclass
class Column:
    name: str
    cells: list[str]  # one for each photograph; "" where there is none
    place: Callable[[int], str]  # a cell's file and row, for messages
    decimal_comma: bool = False  # the table's separator is a semicolon, as where the comma is decimal
    notes: list[str] = field(default_factory=list)

    def refusal(self, cell: str, reason: str) -> UserError:
        return UserError(f"{self.place(self.cells.index(cell))}: '{cell}' in column '{self.name}' {reason}")


def read_values(column: Column, missing: Collection[str] = (), as_text: bool = False) -> list[Any]:
    """An int, float, str or tuple of str for each cell, and None for a missing one."""
    absent = {"", *(text.casefold() for text in missing)}
    counts = Counter(cell for cell in column.cells if cell.casefold() not in absent)
    markers = [cell for cell in counts if cell.casefold() in NOT_AVAILABLE]
    said = [cell for cell in counts if cell not in markers]
    numeric = [cell for cell in said if _is_number(cell) or cell.casefold() in BOOLEANS]
    meaning: dict[str, Any]
    if said and all(LIST.fullmatch(cell) for cell in said):
        meaning = _lists(said)
    elif said and not as_text and len(numeric) == len(said):
        meaning = _numbers(column, said)
    else:
        if (
            not as_text
            and 2 * sum(counts[cell] for cell in numeric if len(cell) > 1 or _is_number(cell)) > counts.total()
        ):
            stray = next(cell for cell in said if cell not in numeric)
            raise column.refusal(
                stray,
                "is neither a number nor yes or no, as the rest are. Correct it, "
                f"or add --missing '{stray}' if it means no label, "
                f"or --label '{column.name}:multiclass' if it is a class.",
            )
        meaning = commonest_spellings(counts, str.casefold)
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


def commonest_spellings(counts: Counter[str], key: Callable[[str], str]) -> dict[str, str]:
    usual: dict[str, str] = {}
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
    return Task(name, kind, (name,), classes, tuple(map(str, classes))), {name: list(values)}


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


def _ascii(cell: str) -> str:
    return cell.replace("−", "-")


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(_ascii(cell)) or GROUPED.fullmatch(_ascii(cell)))


def _numbers(column: Column, cells: list[str]) -> dict[str, int | float]:
    texts = {cell: _ascii(cell) for cell in cells if cell.casefold() not in BOOLEANS}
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
        digits = re.sub(r"[., '’%]", "", whole) + (f".{fraction.rstrip(' %')}" if is_decimal else "")
        values[cell] = round(float(digits) / 100, 12) if text.endswith("%") else float(digits)
    if len(texts) < len(cells) and (other := next((cell for cell in texts if values[cell] not in (0, 1)), None)):
        raise column.refusal(other, "is a number among yes and no. Use one or the other.")
    all_whole = all(float(value).is_integer() and abs(value) < 2**53 for value in values.values())
    return {cell: int(value) if all_whole else float(value) for cell, value in values.items()}
