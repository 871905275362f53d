"""Values that may stand for "no label": a 9 among grades from 0 to 4, a 9999 among pressures, `unknown` among words."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterable
from typing import Any

from retlab.data.tasks import MAX_ORDINAL_LEVELS

NOT_AVAILABLE = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "\\n", "?", "-", "--", "–", "—", "."}
NOT_AVAILABLE |= {"#value!", "#ref!", "#div/0!", "#name?", "#num!"}
UNKNOWN = re.compile(r"(?i)unknown|missing|not[ _-]?(known|available|recorded|assessed|graded|done)")
UNGRADABLE = re.compile(r"(?i)(un|non|not)[ _-]?(grade?able|readable|assessable)|cannot[ _-]grade|indeterminate")
NUMBER_CODE = re.compile(r"-1|-?(9*[789]|7+|8+|9+\.9+|999+[56]|255)")
LEAST_MEASUREMENTS, FAR_OUT = 10, 10  # beside that many values, any number is suspect that many ranges away


def suspected_codes(values: Iterable[Any]) -> list[Any]:
    """The distinct values of a label column that look like a code, and don't fit among the others."""
    levels = sorted(set(values) - {None})
    if not all(isinstance(level, str) for level in levels):
        return sorted({*_number_codes(levels), *_far_out(levels)})
    is_sign = any(level.startswith("+") for level in levels)  # as in -, + and ++
    codes = [level for level in levels if is_word_code(level) and not (is_sign and level == "-")]
    return codes if len(levels) - len(codes) > 1 else []  # one of two classes is what the task is about


def is_word_code(text: str) -> bool:
    return text.casefold() in NOT_AVAILABLE or bool(UNKNOWN.fullmatch(text) or UNGRADABLE.fullmatch(text))


def _number_codes(levels: list[float]) -> list[float]:
    """The scale grows outwards from the plain values, so 7, 8 and 9 belong to one that has a 6."""
    scale = [level for level in levels if not NUMBER_CODE.fullmatch(f"{level:g}")]
    if len(scale) < 2:
        return []
    codes, middle = [], statistics.median(scale)
    for level in sorted(set(levels) - set(scale), key=lambda level: abs(level - middle)):
        if _fits(level, scale):
            scale = sorted([*scale, level])
        else:
            codes.append(level)
    return codes


def _fits(level: float, scale: list[float]) -> bool:
    if level < 0 <= scale[0]:
        return False
    reach = scale[-1] - scale[0]
    if len(scale) <= MAX_ORDINAL_LEVELS and all(float(grade).is_integer() for grade in scale):
        widest_step = max(high - low for low, high in itertools.pairwise(scale))
        reach = min(reach, 2 * widest_step)
    return scale[0] - reach <= level <= scale[-1] + reach


def _far_out(levels: list[float]) -> list[float]:
    """The lowest or highest value, if it is far from all the others, as 1850 for 18.50 is."""
    if len(inner := levels[1:-1]) < LEAST_MEASUREMENTS:
        return []
    reach = FAR_OUT * (inner[-1] - inner[0])
    return [level for level in (levels[0], levels[-1]) if not inner[0] - reach <= level <= inner[-1] + reach]
