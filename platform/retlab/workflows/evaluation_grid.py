"""Embedding, fitting and scoring an evaluation's cells, as Ray tasks. Each finished cell is saved, so it resumes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.cluster.connection import Cluster, explained_failures
from retlab.cluster.tasks import Shared, run_tasks
from retlab.data.alterations import Alteration, Quarter
from retlab.data.augment import Augmentation
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.evaluation.cells import Method
from retlab.evaluation.fitting import fit_protocol, prediction_table
from retlab.evaluation.photographs import Photographs
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.protocols.probe import Probe
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import Resampling, Scores, number_units, score
from retlab.evaluation.subgroups import subgroups
from retlab.io.migrations import discard_fits_of_other_folds
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.writing import ModelWriter
from retlab.reports.terminal import progress_bar
from retlab.workflows.features import Features, features_of
from retlab.workflows.tokens import tokens_of

if TYPE_CHECKING:
    from retlab.workflows.finetuning import Finetunings

SCRATCH = "cells"
ROWS_WITHOUT_RAY = 200_000  # photographs times cells


class CellRunner:
    """Takes an evaluation's cells from photographs to scores."""

    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        encoders: Mapping[str, Encoder],
        cells: Mapping[Cell, Method],
        folder: Location,
    ) -> None:
        self.cluster, self.plan, self.encoders, self.cells, self.folder = cluster, plan, encoders, cells, folder
        self.features: dict[str, dict[str, Features]] = {}  # by encoder and dataset, a row for each of the manifest's
        self.models = ModelWriter(folder, plan)
        self.trained = {cell: method.protocol for cell, method in cells.items() if method.protocol.trains_encoder}
        self.finetunings: Finetunings | None = None
        if self.trained:
            from retlab.workflows import finetuning  # imports Ray Train

            self.finetunings = finetuning.Finetunings(
                cluster, plan, encoders, self.trained, self.models, folder / SCRATCH
            )

    def run(self) -> Results:
        on_tokens = {cell.encoder: cell for cell, method in self.cells.items() if method.protocol.reads_tokens}
        for cell in on_tokens.values():  # first, since that pass may give the features too
            self._read(cell)
        self.features = {name: self._embed(name) for name in dict.fromkeys(cell.encoder for cell in self.cells)}
        with explained_failures():
            folds = {self._file(cell): len(self.plan.cohort_of(cell).splits.folds) for cell in self.cells}
            discard_fits_of_other_folds(self.folder, folds)
            remaining = [cell for cell in self.cells if not self._file(cell).is_file()]
            self._fit([cell for cell in remaining if cell not in self.trained])
            epochs = {}
            if self.finetunings:
                self.finetunings.train([cell for cell in remaining if cell in self.trained])
                for cell in self.trained:
                    if cell in remaining:
                        self._file(cell).write_table(self.finetunings.finish(cell))
                    epochs[cell] = self.finetunings.epochs(cell)
            predictions = {}
            for cell in self.cells:
                table = self._file(cell).read_table()
                for dataset in self.plan.cohort_of(cell).scored_on:
                    predictions[cell._replace(dataset=dataset)] = table.filter(pc.field("dataset") == dataset)
            return Results(self.plan, self.cells, predictions, self._score(predictions), epochs)

    def _embed(self, name: str, change: Alteration | None = None, part: str = "all") -> dict[str, Features]:
        encoder, options = self.encoders[name], self.plan.settings.features
        corpus = needed_photographs(self.plan, part == "training", part == "tested")
        found = features_of(self.cluster, encoder, corpus, options.device, options.precision, change)
        found = encoder.project(found) if options.projected else found
        return by_dataset(self.plan, found, part == "training", part == "tested")

    def _read(self, cell: Cell, change: Alteration | None = None, part: str = "all") -> dict[str, Any]:
        """What the cell's protocol takes for features, of each dataset's `training` or `tested` part, or of `all`."""
        protocol, plan = self.cells[cell].protocol, self.plan
        if protocol.reads_tokens:
            encoder, found = self.encoders[cell.encoder], {}
            for name, dataset in plan.datasets.items():
                rows = _rows(plan, name, part == "training", part == "tested")
                found[name] = tokens_of(
                    self.cluster, encoder, Corpus.of([dataset]), rows, plan.settings.features, change
                )
            return found
        whole = self._embed(cell.encoder, change, part) if change else self.features[cell.encoder]
        if not protocol.reads_quarters:
            return whole
        views = [whole, *(self._embed(cell.encoder, Quarter(number, change), part) for number in range(4))]
        return {name: np.stack([view[name] for view in views], 1) for name in whole}

    def _inputs(self, cell: Cell) -> dict[str, Photographs]:
        protocol, encoder, settings = self.cells[cell].protocol, self.encoders[cell.encoder], self.plan.settings
        augmentations = (Augmentation(settings.augment, settings.seed, 1 + view) for view in range(protocol.views()))
        views = [self._read(cell, augmentation, "training") for augmentation in augmentations]
        shifts = {str(shift): self._read(cell, shift, "tested") for shift in self.plan.shifts}
        inputs = {}
        for name, found in self._read(cell).items():
            corpus = Corpus.of([self.plan.datasets[name]])
            own = protocol.inputs(encoder, Photographs(found, tuple(view[name] for view in views), corpus))
            # Without the corpus, a protocol that reads the stored pixels can't take them for shifted ones.
            shifted = {key: protocol.inputs(encoder, Photographs(one[name])) for key, one in shifts.items()}
            inputs[name] = replace(own, shifted=shifted)
        return inputs

    def _fit(self, cells: list[Cell]) -> None:
        cohorts = {id(cohort): Shared(cohort) for cohort in self.plan.cohorts}
        inputs: dict[tuple[Any, ...], Shared[Any]] = {}
        prepared: dict[int, Shared[Any]] = {}  # a protocol's budgets share it
        calls = {}
        for cell in cells:
            (protocol, budget), cohort = self.cells[cell], self.plan.cohort_of(cell)
            if id(protocol) not in prepared:
                protocol.prepare(self.encoders[cell.encoder])
                prepared[id(protocol)] = Shared(protocol)
            reads = protocol.reads_tokens, protocol.reads_quarters
            if (key := (cell.encoder, type(protocol).inputs, protocol.views(), reads)) not in inputs:
                inputs[key] = Shared(self._inputs(cell))
            shared = prepared[id(protocol)], cohorts[id(cohort)], inputs[key], budget
            repeats = itertools.product(range(len(cohort.splits.folds)), range(protocol.seeds()))
            calls[cell] = [(*shared, fold, seed) for fold, seed in repeats]
        fitted = run_tasks(self.cluster, fit_protocol, itertools.chain(*calls.values()), self._is_short())
        with progress_bar("Fitting", len(cells)) as advance:
            for done, cell in enumerate(cells, 1):
                fits = [fit for _ in calls[cell] for fit in next(fitted)]
                for fit in fits if self.cells[cell].protocol.saves_model else ():
                    self.models.write(cell, fit, self.encoders[cell.encoder], self.features[cell.encoder])
                self._file(cell).write_table(prediction_table(self.plan.cohort_of(cell), fits))
                advance(done, "")

    def _score(self, predictions: Mapping[Cell, pa.Table]) -> dict[Cell, Scores]:
        plan = self.plan
        resamplings = {name: Shared(resampling_of(plan, name)) for name in plan.datasets}
        calls = [(plan.cohort_of(c).task.kind, table, resamplings[c.dataset]) for c, table in predictions.items()]
        scores = {}
        with progress_bar("Bootstrapping", len(calls)) as advance:
            for cell, found in zip(predictions, run_tasks(self.cluster, score, calls, self._is_short()), strict=True):
                scores[cell] = found
                advance(len(scores), "")
        return scores

    def _is_short(self) -> bool:
        """Whether threads finish before Ray would. Only the probe is known to be safe on them."""
        probes = all(type(method.protocol).fit is Probe.fit for method in self.cells.values())
        photographs = sum(len(dataset.manifest) for dataset in self.plan.datasets.values())
        return probes and photographs * len(self.cells) <= ROWS_WITHOUT_RAY

    def _file(self, cell: Cell) -> Location:
        return self.folder / f"{SCRATCH}/{fingerprint(cell)}.parquet"


def resampling_of(plan: Plan, name: str) -> Resampling:
    dataset, report = plan.datasets[name], plan.settings.report
    seed = plan.settings.seed ^ int(fingerprint(name), 16)  # datasets are resampled independently
    units = number_units(dataset.units, plan.rows(name, tested_only=True))
    return Resampling(units, seed, report.draws, subgroups(dataset, report.subgroups), report.abstention)


def needed_photographs(plan: Plan, training_only: bool = False, tested_only: bool = False) -> Corpus:
    datasets = list(plan.datasets.values())
    starts = np.cumsum([0, *(len(dataset.manifest) for dataset in datasets)])
    rows = [_rows(plan, name, training_only, tested_only) + starts[i] for i, name in enumerate(plan.datasets)]
    return Corpus.of(datasets).take(np.concatenate(rows))


def by_dataset(
    plan: Plan, features: Features, training_only: bool = False, tested_only: bool = False
) -> dict[str, Features]:
    """The features of `needed_photographs`, at their rows of each manifest. The other rows are zero."""
    spread, start = {}, 0
    for name, dataset in plan.datasets.items():
        rows = _rows(plan, name, training_only, tested_only)
        spread[name] = np.zeros((len(dataset.manifest), features.shape[1]), np.float32)
        spread[name][rows] = features[start : start + len(rows)]
        start += len(rows)
    return spread


def _rows(plan: Plan, dataset: str, training_only: bool, tested_only: bool) -> Indices:
    return plan.training_rows(dataset) if training_only else plan.rows(dataset, tested_only)
