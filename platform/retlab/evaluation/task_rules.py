"""Tasks as users state them: a name, or a rule such as `grade>=2` or `diagnosis=glaucoma vs normal`.

Either may end in `without 9`, which takes a value for no label, and in `with 9`, which takes it for a real one.
"""

from __future__ import annotations

import operator
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.data.dataset import Dataset
from retlab.data.labels.codes import UNGRADABLE, is_word_code, suspected_codes
from retlab.data.labels.positive import is_turned, names_health
from retlab.data.labels.values import NUMBER, to_task
from retlab.data.tasks import MAX_ORDINAL_LEVELS, GradeRule, Task
from retlab.errors import UserError, some_of
from retlab.stats.bootstrap import Floats

RULE = re.compile(r"(?P<column>.+?)\s*(?P<sign>>=|<=|>|<|==?)\s*(?P<value>.+?)(?:\s+vs\s+(?P<other>.+))?")
ENDING = re.compile(r"(?P<start>.+)\s+(?P<word>with|without)\s+(?P<codes>.+)")
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def find_task(dataset: Dataset, name: str) -> tuple[Task, Floats] | None:
    """A task and its targets, from a task's name, a column's name or a rule. None if the dataset lacks the column."""
    stated, real, absent = _split_endings(name)
    task = dataset.tasks.get(stated)
    if task and task.kind == "multilabel":
        return task, _label_targets(dataset, task)
    rule = None if task or stated in dataset.label_columns else RULE.fullmatch(stated)
    column = task.columns[0] if task else rule["column"] if rule else stated
    if column not in dataset.label_columns:
        return None

    values = dataset.manifest[column].to_pylist()
    left_out = {value for value in set(values) if _is_among(value, absent)}
    values = [None if value in left_out else value for value in values]
    codes = [code for code in suspected_codes(values) if not _is_among(code, real)]
    if rule:
        doubtful = [] if rule["other"] else [code for code in codes if not _is_among(code, [rule["value"]])]
        _refuse_codes(dataset, name, column, doubtful, values)
        return _from_rule(name, rule, values)

    # Unless a rule joins them to another class, ungradable photographs are rightly a class of their own.
    _refuse_codes(dataset, name, column, [code for code in codes if not UNGRADABLE.fullmatch(str(code))], values)
    if task is None or left_out:
        task = to_task(column, values, "regression" if task and task.kind == "regression" else None)[0]
    return replace(task, name=name), task.targets(pa.table({column: values}))


def _split_endings(name: str) -> tuple[str, list[str], list[str]]:
    """The task itself, and the values after `with` and `without`. In `DR with edema`, the ending is the class's."""
    listed: dict[str, list[str]] = {"with": [], "without": []}
    while ending := ENDING.fullmatch(name):
        codes = [code.strip() for code in ending["codes"].split(",")]
        if not all(NUMBER.fullmatch(code) or is_word_code(code) for code in codes):
            break
        listed[ending["word"]] += codes
        name = ending["start"]
    return name, listed["with"], listed["without"]


def _is_among(value: Any, texts: list[str]) -> bool:
    if isinstance(value, int | float):
        return value in [float(text) for text in texts if NUMBER.fullmatch(text) and "," not in text]
    return str(value).casefold() in map(str.casefold, texts)


def _refuse_codes(dataset: Dataset, name: str, column: str, codes: list[Any], values: list[Any]) -> None:
    if not codes:
        return
    others = sorted(set(values) - {None, *codes})
    usual = some_of(others) if isinstance(others[0], str) else f"{others[0]:g} to {others[-1]:g}"
    texts = [str(code).removesuffix(".0") for code in codes]
    listed, flags = ",".join(texts), " ".join(f"--missing '{column}={text}'" for text in texts)
    raise UserError(
        f"In {dataset.name}, '{column}' is {' or '.join(texts)} for {sum(map(values.count, codes))} of the "
        f"photographs, and otherwise {usual}. If that is a code for no label, give the task as "
        f"'{name} without {listed}', or prepare the dataset with {flags}. "
        f"If it is a real value, give the task as '{name} with {listed}'."
    )


def _label_targets(dataset: Dataset, task: Task) -> Floats:
    """Each label of a multi-label task is 1 where its name is true, also in a column that codes the disease as 0."""
    targets = task.targets(dataset.manifest)
    for place, column in enumerate(task.columns):
        alone = dataset.tasks.get(column)
        if alone and is_turned(alone) and not names_health(column):
            targets[:, place] = 1 - targets[:, place]
    return targets


def _from_rule(name: str, rule: re.Match[str], values: list[Any]) -> tuple[Task, Floats]:
    present = sorted(set(values) - {None})
    if rule["sign"] in COMPARISONS:
        try:
            meaning = {value: COMPARISONS[rule["sign"]](value, float(rule["value"])) for value in present}
        except (TypeError, ValueError):
            raise UserError(f"The task '{name}' compares numbers, and its column holds {some_of(present)}.") from None
        classes = (f"not {rule[0]}", rule[0])
    else:
        positive = _one_of(present, rule["value"], name)
        negatives = [_one_of(present, rule["other"], name)] if rule["other"] else present
        meaning = dict.fromkeys(negatives, False) | {positive: True}
        classes = (rule["other"] or f"not {rule['value']}", rule["value"])
    targets = np.array([[meaning.get(value)] for value in values], np.float64)
    if 0 < len(present) <= MAX_ORDINAL_LEVELS and all(isinstance(value, int) for value in present):
        return GradeRule(name, "binary", (rule["column"],), classes=classes, grades=tuple(present)), targets
    return Task(name, "binary", (rule["column"],), classes=classes), targets


def _one_of(present: list[Any], text: str, name: str) -> Any:
    for value in present:
        if str(value).casefold() == text.casefold():
            return value
    raise UserError(f"The task '{name}' names '{text}', and its column holds {some_of(present)}.")
