"""A task: what to predict from a photograph, and the manifest columns that hold the answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Kind = Literal["binary", "multiclass", "ordinal", "multilabel", "regression"]
KINDS: tuple[Kind, ...] = get_args(Kind)
MAX_ORDINAL_LEVELS = 10


@dataclass(frozen=True)
class Task:
    """What to predict from a photograph."""

    name: str
    kind: Kind
    columns: tuple[str, ...]  # one, or one of 0 and 1 for each label of a multi-label task
    values: tuple[Any, ...] = ()  # each class's value in the column; for a binary task, the positive one is last
    classes: tuple[str, ...] = ()  # the name of each class, or of each label

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Task:
        lists = {key: tuple(stored[key]) for key in ("columns", "values", "classes", "grades") if key in stored}
        return (GradeRule if "grades" in lists else cls)(stored["name"], stored["kind"], **lists)

    @property
    def positions(self) -> tuple[int, ...]:
        """Where each class of an ordinal task lies on its scale. Grade 4 is three from grade 1, whatever is between.

        Codes that are far apart, such as ETDRS levels 10, 20 and 35, are one step each.
        """
        if self.kind != "ordinal":
            return ()
        are_grades = all(isinstance(value, int) for value in self.values)
        if are_grades and self.values[-1] - self.values[0] <= MAX_ORDINAL_LEVELS:
            return self.values
        return tuple(range(len(self.values)))

    def targets(self, manifest: pa.Table) -> NDArray[np.float64]:
        """[photographs, columns]: a class's index, a label's 0 or 1, or a number. NaN where it is unknown."""
        columns = [manifest[name].to_pylist() for name in self.columns]
        if self.values:
            index = {value: place for place, value in enumerate(self.values)}
            columns = [[index.get(value) for value in column] for column in columns]
        return np.array(columns, np.float64).T

    def __str__(self) -> str:
        if self.kind == "binary":
            return f"{self.name} (binary, positive: {self.classes[1]})"
        count = f", {len(self.classes)} {'labels' if self.kind == 'multilabel' else 'classes'}" if self.classes else ""
        return f"{self.name} ({self.kind}{count})"


@dataclass(frozen=True)
class GradeRule(Task):
    """A binary task such as `grade>=2`, which only means the same in a cohort that is graded alike."""

    grades: tuple[int, ...] = ()  # those that its column held, in order
