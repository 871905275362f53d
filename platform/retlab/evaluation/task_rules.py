"""Tasks as users state them: a name, or a rule such as `grade>=2`, `diagnosis=glaucoma vs normal` or `stage in A,B`.

Either may end in `without 9`, which takes a value for no label, and in `with 9`, which takes it for a real one.
"""

from __future__ import annotations

import csv
import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.data.dataset import Dataset
from retlab.data.labels.codes import UNGRADABLE, is_word_code, suspected_codes
from retlab.data.labels.positive import is_turned, names_health
from retlab.data.labels.values import NUMBER, class_key, to_task
from retlab.data.tasks import MAX_ORDINAL_LEVELS, GradeRule, Task
from retlab.errors import UserError, some_of
from retlab.stats.bootstrap import Floats

CONDITION = r"(?P<sign>\s*(>=|<=|>|<|==?)\s*|\s+(?i:in)\s+)(?P<value>.+?)(?:\s+vs\s+(?P<other>.+))?"
ENDING = re.compile(r"(?P<start>.+)\s+(?P<word>with|without)\s+(?P<codes>.+)")
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
TargetReader = Callable[[pa.Table], Floats]  # from the manifest, or from one grader's labels


def find_task(dataset: Dataset, name: str) -> tuple[Task, Floats] | None:
    """A task and its targets, from a task's name, a column's name or a rule. None if the dataset lacks the column."""
    if (found := _stated_task(dataset, name)) is None:
        return None
    task, read_targets = found
    return task, read_targets(dataset.manifest)


def graders_targets(dataset: Dataset, name: str) -> dict[str, Floats]:
    """Each grader's own answers to a task, shaped as `find_task`'s targets. NaN for what they didn't grade."""
    if (found := _stated_task(dataset, name)) is None:
        return {}
    task, read_targets = found
    graded = {grader: labels for grader, labels in dataset.graders.items() if task.columns[0] in labels.column_names}
    return {grader: read_targets(labels) for grader, labels in graded.items()}


def _stated_task(dataset: Dataset, name: str) -> tuple[Task, TargetReader] | None:
    stated, real, absent = _split_endings(name)
    known_names = [*dataset.label_columns, *dataset.tasks]
    rule = None if stated in known_names else _parse_rule(stated, known_names)
    subject = rule["column"] if rule else stated
    task = dataset.tasks.get(subject)
    if task and task.kind == "multilabel":
        read_labels = functools.partial(_label_targets, dataset, task)
        return _any_of_labels(name, rule, task, read_labels) if rule else (task, read_labels)
    column = task.columns[0] if task else subject
    if column not in dataset.label_columns:
        return None

    def values_in(table: pa.Table) -> list[Any]:
        left_out = {value for value in table[column].unique().to_pylist() if _is_among(value, absent)}
        return [None if value in left_out else value for value in table[column].to_pylist()]

    values = values_in(dataset.manifest)
    opinions = [values, *(values_in(labels) for labels in dataset.graders.values() if column in labels.column_names)]
    distinct = set().union(*opinions) - {None}
    codes = [code for code in suspected_codes(distinct) if not _is_among(code, real)]
    if rule:
        task, meaning = _from_rule(name, rule, sorted(distinct))
        # A rule that names both of its sides, or the code itself, leaves no doubt.
        doubtful = [] if rule["other"] else [code for code in codes if not _is_among(code, _listed(rule["value"]))]
        _refuse_codes(dataset, name, column, doubtful, opinions)
        return task, lambda table: np.array([[meaning.get(value)] for value in values_in(table)], np.float64)

    # Unless a rule joins them to another class, ungradable photographs are rightly a class of their own.
    _refuse_codes(dataset, name, column, [code for code in codes if not UNGRADABLE.fullmatch(str(code))], opinions)
    if task is None or values != dataset.manifest[column].to_pylist():
        task = to_task(column, values, "regression" if task and task.kind == "regression" else None)[0]
    named = replace(task, name=name)
    return named, lambda table: named.targets(pa.table({column: values_in(table)}))


def _parse_rule(text: str, columns: Sequence[str]) -> re.Match[str] | None:
    """It begins with a known column, whose own name may hold a sign or the word `in`."""
    longest_first = sorted(columns, key=len, reverse=True)
    return re.fullmatch(f"(?P<column>{'|'.join(map(re.escape, longest_first))}){CONDITION}", text)


def _split_endings(name: str) -> tuple[str, list[str], list[str]]:
    """The task itself, and the values after `with` and `without`. In `DR with edema`, the ending is the class's."""
    listed: dict[str, list[str]] = {"with": [], "without": []}
    while ending := ENDING.fullmatch(name):
        codes = _listed(ending["codes"])
        if not all(NUMBER.fullmatch(code) or is_word_code(code) for code in codes):
            break
        listed[ending["word"]] += codes
        name = ending["start"]
    return name, listed["with"], listed["without"]


def _listed(text: str) -> list[str]:
    """The items of `A, B`. One that holds a comma stands in quotation marks."""
    return [item.strip() for item in next(csv.reader([text], skipinitialspace=True)) if item.strip()]


def _is_among(value: Any, texts: list[str]) -> bool:
    if isinstance(value, int | float):
        return value in [float(text) for text in texts if NUMBER.fullmatch(text) and "," not in text]
    return class_key(str(value)) in map(class_key, texts)


def _refuse_codes(dataset: Dataset, name: str, column: str, codes: list[Any], opinions: list[list[Any]]) -> None:
    """`opinions` are the manifest's values, and then each grader's."""
    if not codes:
        return
    others = sorted(set().union(*opinions) - {None, *codes})
    usual = some_of(others) if isinstance(others[0], str) else f"{others[0]:g} to {others[-1]:g}"
    count = sum(any(value in codes for value in values) for values in zip(*opinions, strict=True))
    texts = [str(code).removesuffix(".0") for code in codes]
    listed = ",".join(texts)
    flags = " ".join(f"--missing '{column}={text}'" for text in texts)
    raise UserError(
        f"In {dataset.name}, '{column}' is {' or '.join(texts)} for {count} of the photographs, and otherwise {usual}. "
        f"If that is a code for no label, give the task as '{name} without {listed}', or prepare the dataset with "
        f"{flags}. If it is a real value, give the task as '{name} with {listed}'."
    )


def _label_targets(dataset: Dataset, task: Task, table: pa.Table) -> Floats:
    """Each label of a multi-label task is 1 where its name is true, also in a column that codes the disease as 0."""
    targets = task.targets(table)
    for place, column in enumerate(task.columns):
        alone = dataset.tasks.get(column)
        if alone and is_turned(alone) and not names_health(column):
            targets[:, place] = 1 - targets[:, place]
    return targets


def _any_of_labels(name: str, rule: re.Match[str], task: Task, read_labels: TargetReader) -> tuple[Task, TargetReader]:
    """A rule on a multi-label task is positive where any of its labels is."""
    if rule["sign"].strip() in COMPARISONS or rule["other"]:
        raise UserError(f"'{task.name}' has several labels. Name some, as in '{task.name} in {task.classes[0]}'.")
    chosen = _named_values(rule["value"], task.classes, name)
    places = [task.classes.index(label) for label in chosen]

    def read_targets(table: pa.Table) -> Floats:
        labels = read_labels(table)[:, places]
        return np.where((labels == 1).any(1), 1, labels.max(1))[:, None]  # NaN if an unknown label could decide

    title = " or ".join(chosen)
    columns = tuple(task.columns[place] for place in places)
    return Task(name, "binary", columns, classes=(f"not {title}", title)), read_targets


def _from_rule(name: str, rule: re.Match[str], present: list[Any]) -> tuple[Task, dict[Any, bool]]:
    """A binary task, and whether each of the column's values is positive. A value that it leaves out has no entry."""
    sign = rule["sign"].strip().lower()
    if sign in COMPARISONS:
        try:
            meaning = {value: COMPARISONS[sign](value, float(rule["value"])) for value in present}
        except (TypeError, ValueError):
            raise UserError(f"The task '{name}' compares numbers, and its column holds {some_of(present)}.") from None
        classes = (f"not {rule[0]}", rule[0])
    else:
        positives = _named_values(rule["value"], present, name)
        negatives = _named_values(rule["other"], present, name) if rule["other"] else present
        meaning = dict.fromkeys(negatives, False) | dict.fromkeys(positives, True)
        title = " or ".join(map(str, positives)) if sign == "in" else rule["value"]
        classes = (rule["other"] or f"not {title}", title)
    if 0 < len(present) <= MAX_ORDINAL_LEVELS and all(isinstance(value, int) for value in present):
        return GradeRule(name, "binary", (rule["column"],), classes=classes, grades=tuple(present)), meaning
    return Task(name, "binary", (rule["column"],), classes=classes), meaning


def _named_values(text: str, present: Sequence[Any], name: str) -> list[Any]:
    """The values that one side of a rule names: one, or several between commas."""
    if whole := [value for value in present if _is_among(value, [text])]:
        return whole
    items = _listed(text) or [text]
    for item in items:
        if not any(_is_among(value, [item]) for value in present):
            raise UserError(f"The task '{name}' names '{item}', and its column holds {some_of(present, 20)}.")
    return [value for value in present if _is_among(value, items)]
