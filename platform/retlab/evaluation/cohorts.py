"""The cohort planner of `evaluate`, `fit` and `validate`: who trains, who validates and who is tested."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from retlab.config.evaluation import OverlapSettings, SplitSettings
from retlab.data.copies import copy_pairs
from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind, Task
from retlab.evaluation.splits import Splits, make_splits
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import Flags

NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Cohort:
    """The photographs of one dataset that have one task's label, and how they are split."""

    dataset: str
    task: Task
    targets: Floats  # for all the manifest's rows
    splits: Splits
    specificity: float = 0.9  # at which `evaluate` sets a threshold
    external: dict[str, Floats] = field(default_factory=dict)  # the same task's targets in each external set

    @property
    def scored_on(self) -> list[str]:
        return [self.dataset, *self.external]

    @property
    def fitted_rows(self) -> Indices:
        """Those that any fold trains or validates on."""
        return union(rows for fold in self.splits.folds for rows in (fold.train, fold.val))

    def tested_rows(self, dataset: str, fold: int | None = None) -> Indices:
        """By one fold's model, or by any."""
        if dataset != self.dataset:
            return labelled_rows(self.external[dataset])
        return union(each.test for each in self.splits.folds) if fold is None else self.splits.folds[fold].test

    def targets_in(self, dataset: str) -> Floats:
        return self.targets if dataset == self.dataset else self.external[dataset]


@dataclass
class CohortPlan:
    """A job's datasets and cohorts, settled before any feature is computed."""

    datasets: dict[str, Dataset]  # the external ones too
    settings: OverlapSettings
    cohorts: list[Cohort] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _copies: dict[tuple[str, ...], Flags] = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def synthetic(self) -> bool:
        return all(dataset.synthetic for dataset in self.datasets.values())

    def rows(self, dataset: str, tested_only: bool = False) -> Indices:
        """The photographs of a dataset that any cohort uses."""
        tested = union(cohort.tested_rows(dataset) for cohort in self.cohorts if dataset in cohort.scored_on)
        return tested if tested_only else np.union1d(tested, self.fitted_rows(dataset))

    def fitted_rows(self, dataset: str) -> Indices:
        """Those that any of a dataset's classifiers is trained or calibrated on."""
        return union(cohort.fitted_rows for cohort in self.cohorts if cohort.dataset == dataset)

    def split(
        self,
        name: str,
        kind: Kind,
        targets: Floats,
        external: Iterable[str],
        settings: SplitSettings,
        seed: int,
        needs_two_labels: bool = True,
    ) -> Splits:
        """Divides a dataset for one task. No copy of a photograph in the `external` datasets is fitted on."""
        dataset = self.datasets[name]
        parts, tested_elsewhere = dataset.manifest["split"].to_pylist(), self.copies(name, *external)
        return make_splits(kind, targets, parts, dataset.units, settings, seed, tested_elsewhere, needs_two_labels)

    def copies(self, name: str, *others: str) -> Flags:
        """Marks the photographs of a dataset that have a copy in any of the others."""
        if (name, *others) not in self._copies:
            has_copy = np.zeros(len(self.datasets[name].manifest), bool)
            for other in others:
                pairs = copy_pairs(self.datasets[name].signatures(), self.datasets[other].signatures())
                has_copy[[row for row, _ in pairs]] = True
            self._copies[name, *others] = has_copy
        return self._copies[name, *others]


def by_name(datasets: Sequence[Dataset]) -> dict[str, Dataset]:
    return dict(zip(distinct_names([dataset.name for dataset in datasets]), datasets, strict=True))


def distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets its number: `start`, `start-2`."""
    found: list[str] = []
    for name in names:
        options = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        found.append(next(option for option in options if option not in found))
    return found


def labelled_rows(targets: Floats) -> Indices:
    return np.flatnonzero(~np.isnan(targets).all(1))


def union(parts: Iterable[Indices]) -> Indices:
    return np.unique(np.concatenate([NO_ROWS, *parts]))
