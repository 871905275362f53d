"""An evaluation's fine-tunings. One group of Ray Train workers runs them in turn."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.resources import plan_training
from retlab.cluster.tasks import Shared
from retlab.config.settings import TrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.finetune_trainer import Epoch, best_epoch
from retlab.evaluation.finetuning import Finetuning
from retlab.evaluation.fitting import calibrated_fit, prediction_table
from retlab.evaluation.photographs import Photographs
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.protocols import Protocol
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.model import ABOUT, read_head
from retlab.models.writing import ModelWriter, model_folder
from retlab.pipeline.channel import Channel
from retlab.pipeline.workers import run_workers
from retlab.pretraining.events import Saved
from retlab.reports.terminal import progress_bar, say
from retlab.workflows.features import features_of


class Finetunings:
    """The cells whose protocols train the encoder."""

    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        encoders: Mapping[str, Encoder],
        protocols: Mapping[Cell, Protocol],
        models: ModelWriter,
        scratch: Location,
    ) -> None:
        """Refuses what can never run."""
        self.cluster, self.plan, self.encoders, self.models, self.scratch = cluster, plan, encoders, models, scratch
        self.protocols, workers = protocols, plan.settings.finetune.workers
        self.training = TrainSettings(workers=workers, device=plan.settings.features.device)
        self.resources = plan_training(
            self.training, cluster.capacity_for(self.training.device), to_lower="finetune.workers"
        )
        if workers > (fewest := min(len(fold.train) for one in plan.cohorts for fold in one.splits.folds)):
            raise UserError(f"A task has only {fewest} training photographs. Lower finetune.workers.")

    def train(self, cells: Sequence[Cell]) -> None:
        jobs = [(cell.encoder, job) for cell in cells for job in self._jobs(cell) if not job.is_done]
        if not jobs:
            return
        say(f"Fine-tuning on {self.resources}.")
        self.cluster.connect()
        starts = {name: Shared(self.encoders[name].image_side()) for name in dict(jobs)}
        most = self.plan.settings.finetune.epochs
        with progress_bar("Fine-tuning", len(jobs) * most) as advance:

            def show(event: tuple[int, Epoch]) -> None:
                place, epoch = event
                note = f"{jobs[place][1].title}: loss {epoch.train_loss:.3f}, validation {epoch.validation:.3f}"
                advance(place * most + epoch.number, note)

            work = functools.partial(_run_all, [(starts[name], Shared(job)) for name, job in jobs])
            run_workers(self.cluster, work, show, self.resources, self.scratch, self.training.max_failures)

    def finish(self, cell: Cell) -> pa.Table:
        """Write the cell's models, and return its predictions."""
        fits, start = [], self.encoders[cell.encoder]
        for job in self._jobs(cell):
            tuned, train = job.result(), job.cohort.splits.folds[job.fold].train
            encoder = replace(start, model=copy.deepcopy(start.model))
            encoder.model.load_state_dict(tuned.weights)
            inputs = {
                name: Photographs(features, shifted=self._shifted(job, encoder, name))
                for name, features in tuned.features.items()
            }
            fits.append(calibrated_fit(job.protocol, job.cohort, inputs, tuned.head, job.fold, 0, len(train)))
            kept = best_epoch(tuned.epochs)
            epochs = [
                {"epoch": e.number, "train_loss": e.train_loss, "validation": e.validation, "kept": e.number == kept}
                for e in tuned.epochs
            ]
            self.models.write(cell, fits[-1], encoder, tuned.features, epochs)
        return prediction_table(self.plan.cohort_of(cell), fits)

    def epochs(self, cell: Cell) -> list[dict[str, Any]]:
        folds = range(len(self.plan.cohort_of(cell).splits.folds))
        stored = {fold: (model_folder(self.models.folder, cell, fold) / ABOUT).read_json() for fold in folds}
        return [{"fold": fold} | row for fold, about in stored.items() for row in about["epochs"]]

    def _shifted(self, job: Finetuning, encoder: Encoder, dataset: str) -> dict[str, Photographs]:
        options, corpus, rows = (
            self.plan.settings.features,
            job.corpora[dataset],
            job.cohort.tested_rows(dataset, job.fold),
        )
        shifted = {}
        for shift in self.plan.shifts:
            found = features_of(self.cluster, encoder, corpus.take(rows), options.device, options.precision, shift)
            found = encoder.project(found) if options.projected else found
            spread = np.zeros((len(corpus), found.shape[1]), np.float32)
            spread[rows] = found
            shifted[str(shift)] = Photographs(spread)
        return shifted

    def _jobs(self, cell: Cell) -> list[Finetuning]:
        cohort, protocol = self.plan.cohort_of(cell), self.protocols[cell]
        assert protocol.baseline
        corpora = {name: Corpus.of([self.plan.datasets[name]]) for name in cohort.scored_on}
        folds = len(cohort.splits.folds)
        return [
            Finetuning(
                f"{cell.encoder} on {cell.task}" + f", fold {fold}" * (folds > 1),
                self.scratch / f"{fingerprint(cell)}-{fold}",
                protocol,
                cohort,
                fold,
                read_head(model_folder(self.models.folder, cell._replace(protocol=protocol.baseline.name), fold)),
                corpora,
            )
            for fold in range(folds)
        ]


def _run_all(jobs: list[tuple[Any, Any]], device: torch.device, channel: Channel) -> None:
    def report(place: int, epoch: Epoch) -> None:
        channel.send((place, epoch))
        channel.send(Saved(epoch.number))

    for place, shared in enumerate(jobs):
        start, job = (one.get() for one in shared)
        if not job.is_done:  # these workers may replace lost ones
            job.run(start, device, functools.partial(report, place), channel.stop_asked)  # raises in a dismissed thread
