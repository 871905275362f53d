"""Several graders' labels for one photograph: the majority's label, and how well each pair of graders agrees."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from retlab.data.labels.codes import is_word_code
from retlab.data.labels.positive import is_healthy_class
from retlab.data.tasks import Task

TIES = (
    "Where no label has more than half of the votes, a number is the graders' median (of two middle grades, the "
    "higher), and a class is the one with most votes: in a tie, a disease before health, and then the rarer class."
)


class Agreement(NamedTuple):
    """A row of `agreement.csv`: two graders, on the photographs that both gave this label."""

    label: str
    grader: str
    other_grader: str
    photographs: int
    same: float  # the share of those
    kappa: float  # Cohen's
    quadratic_kappa: float | None  # for grades and measurements


def majority_labels(gradings: Sequence[Sequence[Any]]) -> tuple[list[Any], list[int]]:
    """From each grader's labels, each photograph's label by `TIES`, and the rows that had no majority."""
    overall = Counter(label for labels in gradings for label in labels)

    def winner(votes: list[Any]) -> Any:
        if not isinstance(votes[0], str):
            return statistics.median_high(votes) if isinstance(votes[0], int) else statistics.median(votes)
        return min(
            votes,
            key=lambda label: (
                -votes.count(label),
                is_word_code(label),
                is_healthy_class(label),
                overall[label],
                label,
            ),
        )

    labels, undecided = [], []
    for row, opinions in enumerate(zip(*gradings, strict=True)):
        votes = [opinion for opinion in opinions if opinion is not None]
        labels.append(winner(votes) if votes else None)
        if votes and 2 * votes.count(labels[-1]) <= len(votes):
            undecided.append(row)
    return labels, undecided


def agreements(graders: Mapping[str, pa.Table], tasks: Sequence[Task]) -> Iterator[Agreement]:
    """`graders` is `Dataset.graders`."""
    has_scale = {column: task.kind in ("ordinal", "regression") for task in tasks for column in task.columns}
    for column, (grader, other) in itertools.product(has_scale, itertools.combinations(graders, 2)):
        if column not in graders[grader].column_names:
            continue
        both = pa.table({"first": graders[grader][column], "second": graders[other][column]}).drop_null()
        if len(both):
            first, second = both["first"].to_numpy(), both["second"].to_numpy()
            same = float(np.mean(first == second))
            quadratic = cohens_kappa(first, second, quadratic=True) if has_scale[column] else None
            yield Agreement(column, grader, other, len(both), same, cohens_kappa(first, second), quadratic)


def cohens_kappa(first: NDArray[Any], second: NDArray[Any], quadratic: bool = False) -> float:
    """One less the disagreement, as a share of that by chance. NaN where both always give one and the same label."""
    if quadratic:
        observed = np.mean((first - second) ** 2)
        by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    else:
        observed = np.mean(first != second)
        by_chance = 1 - sum(np.mean(first == label) * np.mean(second == label) for label in np.unique(first))
    return float(1 - observed / by_chance) if by_chance > 0 else float("nan")
