"""Embedding, fitting and scoring an evaluation's cells. All finished work is saved, so that it resumes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.cluster.connection import Cluster, explained_failures
from retlab.cluster.mapping import map_calls
from retlab.cluster.object_store import Shared
from retlab.cluster.placement import Workload
from retlab.data.alterations import Alteration, Quarter
from retlab.data.augment import Augmentation
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.evaluation.cells import Method
from retlab.evaluation.fitting import fit_protocol, prediction_table
from retlab.evaluation.photographs import Features, Photographs, at_rows
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.protocols.probe import Probe
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import Resampling, Scores, number_units
from retlab.evaluation.subgroups import subgroups
from retlab.io.migrations import discard_fits_of_other_folds
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.reports.terminal import progress_bar
from retlab.workflows.evaluation_models import ModelWriter
from retlab.workflows.evaluation_training import Finetunings, MaskHeads
from retlab.workflows.feature_precision import probe_precision
from retlab.workflows.features import features_of
from retlab.workflows.tokens import tokens_of

SCRATCH = "cells"
Rows = Mapping[str, Indices]  # of each dataset's manifest


class CellRunner:
    """Takes an evaluation's cells from photographs to scores.

    Most cells are `frozen`: their protocol is fitted on features, as a task. The others are `trained` on workers.
    """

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
        self.models = ModelWriter(cluster, folder, plan)
        trained = {cell: method for cell, method in cells.items() if plan.masks or method.protocol.trains_encoder}
        self.frozen = [cell for cell in cells if cell not in trained]
        self.trained: Finetunings | MaskHeads | None = None
        if trained:
            kind = MaskHeads if plan.masks else Finetunings
            self.trained = kind(cluster, plan, encoders, trained, self.models, folder / SCRATCH)

    def run(self) -> Results:
        on_tokens = {cell.encoder: cell for cell in self.frozen if self.cells[cell].protocol.reads_tokens}
        for cell in on_tokens.values():  # first, since that pass may give the features too
            self._read(cell, used_rows(self.plan))
        for name in dict.fromkeys(cell.encoder for cell in self.frozen):
            self.features[name] = self._embed(name, used_rows(self.plan))

        with explained_failures():
            folds = {self._file(cell): len(self.plan.cohort_of(cell).splits.folds) for cell in self.frozen}
            discard_fits_of_other_folds(self.folder, folds)
            if unfinished := [cell for cell in self.frozen if not self._file(cell).is_file()]:
                self._fit(unfinished)
            tables, epochs = {cell: self._file(cell).read_table() for cell in self.frozen}, {}
            if self.trained:
                self.trained.train()
                for cell in self.trained.cells:
                    tables[cell], epochs[cell] = self.trained.finish(cell)

            predictions = {}
            for cell in self.cells:
                for name in self.plan.cohort_of(cell).scored_on:
                    if len(table := tables[cell].filter(pc.field("dataset") == name)):
                        predictions[cell._replace(dataset=name)] = table
            return Results(self.plan, self.cells, predictions, self._score(predictions), epochs)

    def _embed(self, name: str, rows: Rows, change: Alteration | None = None) -> dict[str, Features]:
        encoder, options = self.encoders[name], self.plan.settings.features
        corpus = needed_photographs(self.plan, rows)
        precision = probe_precision(self.cluster, encoder, options)
        features = features_of(self.cluster, encoder, corpus, options.device, precision, change)
        return by_dataset(self.plan, encoder.project(features) if options.projected else features, rows)

    def _read(self, cell: Cell, rows: Rows, change: Alteration | None = None) -> dict[str, Any]:
        """What the cell's protocol takes for features, by dataset."""
        protocol, encoder, options = self.cells[cell].protocol, self.encoders[cell.encoder], self.plan.settings.features
        if protocol.reads_tokens:
            return {
                name: tokens_of(self.cluster, encoder, Corpus.of([dataset]), rows[name], options, change)
                for name, dataset in self.plan.datasets.items()
            }
        whole = self._embed(cell.encoder, rows, change) if change else self.features[cell.encoder]
        if not protocol.reads_quarters:
            return whole
        crops = [whole, *(self._embed(cell.encoder, rows, Quarter(number, change)) for number in range(4))]
        return {name: np.stack([crop[name] for crop in crops], 1) for name in whole}

    def _inputs(self, cell: Cell) -> dict[str, Photographs]:
        plan, protocol, encoder = self.plan, self.cells[cell].protocol, self.encoders[cell.encoder]
        training = {name: plan.training_rows(name) for name in plan.datasets}
        tested = {name: plan.rows(name, tested_only=True) for name in plan.datasets}
        copies = [
            self._read(cell, training, Augmentation(plan.settings.augment, plan.settings.seed, 1 + number))
            for number in range(protocol.augmented_copies())
        ]
        shifts = {str(shift): self._read(cell, tested, shift) for shift in plan.shifts}
        inputs = {}
        for name, features in self._read(cell, used_rows(plan)).items():
            augmented = tuple(copy[name] for copy in copies)
            photographs = protocol.inputs(encoder, Photographs(features, augmented, Corpus.of([plan.datasets[name]])))
            # Without the corpus, a protocol that reads the stored pixels can't take them for shifted ones.
            shifted = {shift: protocol.inputs(encoder, Photographs(shifts[shift][name])) for shift in shifts}
            inputs[name] = replace(photographs, shifted=shifted)
        return inputs

    def _fit(self, cells: list[Cell]) -> None:
        """Fits each fold and seed as a task of its own, and saves each cell's predictions and models."""
        cohorts = {id(cohort): Shared(cohort) for cohort in self.plan.cohorts}
        protocols: dict[int, Shared[Any]] = {}  # a protocol's budgets share it
        inputs: dict[tuple[Any, ...], Shared[Any]] = {}  # protocols that read alike share them
        calls = {}
        for cell in cells:
            protocol, budget, cohort = self.cells[cell].protocol, self.cells[cell].budget, self.plan.cohort_of(cell)
            if id(protocol) not in protocols:
                protocol.prepare(self.encoders[cell.encoder])
                protocols[id(protocol)] = Shared(protocol)
            reading = type(protocol).inputs, protocol.augmented_copies(), protocol.reads_tokens, protocol.reads_quarters
            if (cell.encoder, reading) not in inputs:
                inputs[cell.encoder, reading] = Shared(self._inputs(cell))
            shared = protocols[id(protocol)], cohorts[id(cohort)], inputs[cell.encoder, reading], budget
            repeats = itertools.product(range(len(cohort.splits.folds)), range(protocol.seeds()))
            calls[cell] = [(*shared, fold, seed) for fold, seed in repeats]

        fitted = map_calls(self.cluster, fit_protocol, itertools.chain(*calls.values()), self._workload())
        with progress_bar("Fitting", len(cells)) as advance:
            for done, cell in enumerate(cells, 1):
                fits = [fit for _ in calls[cell] for fit in next(fitted)]
                if self.cells[cell].saves_model:
                    for fit in fits:
                        self.models.write_classifier(
                            cell, fit, self.encoders[cell.encoder], self.features[cell.encoder]
                        )
                self._file(cell).write_table(prediction_table(self.plan.cohort_of(cell), fits))
                advance(done, "")

    def _score(self, predictions: Mapping[Cell, pa.Table]) -> dict[Cell, Scores]:
        plan, scorer = self.plan, next(iter(self.cells.values())).protocol.scorer
        resamplings = {name: Shared(resampling_of(plan, name)) for name in plan.datasets}
        calls = [(plan.cohort_of(cell).task, table, resamplings[cell.dataset]) for cell, table in predictions.items()]
        scored, scores = map_calls(self.cluster, scorer.score, calls, self._workload()), {}
        with progress_bar("Bootstrapping", len(calls)) as advance:
            for cell, cell_scores in zip(predictions, scored, strict=True):
                scores[cell] = cell_scores
                advance(len(scores), "")
        return scores

    def _workload(self) -> Workload:
        """Of the frozen protocols, only the probe is known to be safe on threads."""
        if any(type(self.cells[cell].protocol).fit is not Probe.fit for cell in self.frozen):
            return Workload("protocols")
        photographs = sum(len(dataset.manifest) for dataset in self.plan.datasets.values())
        return Workload("probes", photographs * len(self.cells))

    def _file(self, cell: Cell) -> Location:
        return self.folder / f"{SCRATCH}/{fingerprint(cell)}.parquet"


def resampling_of(plan: Plan, name: str) -> Resampling:
    dataset, report = plan.datasets[name], plan.settings.report
    seed = plan.settings.seed ^ int(fingerprint(name), 16)  # datasets are resampled independently
    units = number_units(dataset.units, plan.rows(name, tested_only=True))
    return Resampling(units, seed, report.draws, subgroups(dataset, report.subgroups), report.abstention)


def used_rows(plan: Plan) -> Rows:
    return {name: plan.rows(name) for name in plan.datasets}


def needed_photographs(plan: Plan, rows: Rows | None = None) -> Corpus:
    """These rows of the plan's datasets, or all that it uses, as one corpus."""
    rows, datasets = rows or used_rows(plan), list(plan.datasets.values())
    starts = np.cumsum([0, *(len(dataset.manifest) for dataset in datasets)])
    in_corpus = [own + start for own, start in zip(rows.values(), starts, strict=False)]
    return Corpus.of(datasets).take(np.concatenate(in_corpus))


def by_dataset(plan: Plan, features: Features, rows: Rows | None = None) -> dict[str, Features]:
    """The features of `needed_photographs`, at their rows of each manifest. The other rows are zero."""
    rows = rows or used_rows(plan)
    parts = np.split(features, np.cumsum([len(own) for own in rows.values()])[:-1])
    return {
        name: at_rows(part, rows[name], len(plan.datasets[name].manifest))
        for name, part in zip(rows, parts, strict=True)
    }
