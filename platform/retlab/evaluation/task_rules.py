"""Tasks stated as a rule on a column: `grade>=2`, `diagnosis=glaucoma` or `diagnosis=glaucoma vs normal`."""

from __future__ import annotations

import operator
import re
from typing import Any

import numpy as np

from retlab.data.dataset import Dataset
from retlab.data.labels.values import to_task
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.stats.bootstrap import Floats

RULE = re.compile(r"(?P<column>.+?)\s*(?P<sign>>=|<=|>|<|==?)\s*(?P<value>.+?)(?:\s+vs\s+(?P<other>.+))?")
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def find_task(dataset: Dataset, name: str) -> tuple[Task, Floats] | None:
    """A task and its targets, from a task's name, a column's name or a rule. None if the dataset lacks the column."""
    manifest = dataset.manifest
    if name in dataset.tasks:
        return dataset.tasks[name], dataset.tasks[name].targets(manifest)
    if name in dataset.label_columns:
        task = to_task(name, manifest[name].to_pylist())[0]
        return task, task.targets(manifest)
    rule = RULE.fullmatch(name)
    if rule is None or rule["column"] not in dataset.label_columns:
        return None
    values = manifest[rule["column"]].to_pylist()
    present = sorted(set(values) - {None})
    if rule["sign"] in COMPARISONS:
        try:
            meaning = {value: COMPARISONS[rule["sign"]](value, float(rule["value"])) for value in present}
        except (TypeError, ValueError):
            raise UserError(f"The task '{name}' compares numbers, and its column holds {some_of(present)}.") from None
        classes = (f"not {name}", name)
    else:
        positive = _one_of(present, rule["value"], name)
        negatives = [_one_of(present, rule["other"], name)] if rule["other"] else present
        meaning = dict.fromkeys(negatives, False) | {positive: True}
        classes = (rule["other"] or f"not {rule['value']}", rule["value"])
    targets = np.array([[meaning.get(value)] for value in values], np.float64)
    return Task(name, "binary", (rule["column"],), classes=classes), targets


def _one_of(present: list[Any], text: str, name: str) -> Any:
    for value in present:
        if str(value).casefold() == text.casefold():
            return value
    raise UserError(f"The task '{name}' names '{text}', and its column holds {some_of(present)}.")
