"""The cells of an evaluation that train a network. One group of training workers runs all their fits in turn."""

from __future__ import annotations

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import pyarrow as pa
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.object_store import Shared
from retlab.cluster.placement import needs_ray_train
from retlab.cluster.resources import plan_training
from retlab.config.settings import TrainSettings
from retlab.data.annotations import read_annotated
from retlab.data.corpus import Corpus
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cells import Method
from retlab.evaluation.finetuning import Finetuning
from retlab.evaluation.fitting import calibrated_fit, prediction_table
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_plan import ALL_CLASSES, joint_cohort
from retlab.evaluation.mask_scoring import pixel_table
from retlab.evaluation.mask_training import MaskTraining
from retlab.evaluation.photographs import Photographs, at_rows
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.protocols import PROBE
from retlab.evaluation.protocols.segment import LinearSegment
from retlab.evaluation.results import Row
from retlab.evaluation.worker_fit import Worker, WorkerFit
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.folders import fold_folder
from retlab.models.loading import read_head
from retlab.pipeline.channel import Channel
from retlab.pipeline.workers import run_workers
from retlab.pretraining.events import Saved
from retlab.reports.terminal import progress_bar, say
from retlab.training.state import Epoch, best_epoch
from retlab.workflows.evaluation_models import ModelWriter
from retlab.workflows.features import features_of
from retlab.workflows.tokens import token_maps_of

FitKind = TypeVar("FitKind", bound=WorkerFit)
FIELDS_MEASURED = 32  # photographs, for the size of a segmenter's canvas


class TrainedCells(ABC, Generic[FitKind]):
    """Plans these cells' fits, runs the unfinished ones, and turns their results into predictions and models."""

    section: str  # of the settings
    activity: str  # in messages

    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        encoders: Mapping[str, Encoder],
        cells: Mapping[Cell, Method],
        models: ModelWriter,
        scratch: Location,
    ) -> None:
        """Refuses what can never run."""
        self.cluster, self.plan, self.encoders, self.cells = cluster, plan, encoders, cells
        self.models, self.scratch = models, scratch
        self.corpora = {name: Corpus.of([dataset]) for name, dataset in plan.datasets.items()}
        workers, device = getattr(plan.settings, self.section).workers, plan.settings.features.device
        self.training = TrainSettings(workers=workers, device=device)
        self.resources = plan_training(self.training, cluster.capacity_for(device), f"{self.section}.workers")
        self.fits: dict[Cell, list[FitKind]] = {}  # one for each fold
        fewest = min(len(fold.train) for cohort in plan.cohorts for fold in cohort.splits.folds)
        if not plan.masks and workers > fewest:  # a photograph has many tiles
            raise UserError(f"A task has only {fewest} training photographs. Lower finetune.workers.")

    @abstractmethod
    def plan_fits(self) -> dict[Cell, list[FitKind]]: ...

    @abstractmethod
    def finish(self, cell: Cell) -> tuple[pa.Table, list[Row]]:
        """Writes the cell's models, and returns its predictions and a row for each epoch."""

    def train(self) -> None:
        self.fits = self.plan_fits()
        by_encoder: dict[str, list[WorkerFit]] = {}
        for cell, fits in self.fits.items():
            by_encoder.setdefault(cell.encoder, []).extend(fit for fit in fits if not fit.is_done)
        if not (remaining := list(itertools.chain(*by_encoder.values()))):
            return
        say(f"{self.activity} on {self.resources}.")
        if needs_ray_train(self.cluster, self.resources):
            self.cluster.connect()  # so that the encoders reach the workers through Ray's object store
        epochs_before = list(itertools.accumulate((fit.most_epochs for fit in remaining), initial=0))
        with progress_bar(self.activity, epochs_before[-1]) as advance:

            def show(event: tuple[int, Epoch]) -> None:
                place, epoch = event
                validation = f", validation {epoch.validation:.3f}" if epoch.validation else ""
                note = f"{remaining[place].title}: loss {epoch.train_loss:.3f}{validation}"
                advance(epochs_before[place] + epoch.number, note)

            work = functools.partial(_run_fits, [Shared(fits) for fits in by_encoder.values()])
            run_workers(self.cluster, work, show, self.resources, self.scratch, self.training.max_failures)

    def title_and_folder(self, title: str, cell: Cell, fold: int, folds: int) -> tuple[str, Location]:
        return f"{title}, fold {fold}" if folds > 1 else title, self.scratch / f"{fingerprint(cell)}-{fold}"


def _run_fits(by_encoder: list[Shared[list[WorkerFit]]], device: torch.device, channel: Channel) -> None:
    """A worker's whole task. It fetches one encoder's fits at a time."""

    def report(place: int, epoch: Epoch) -> None:
        channel.send((place, epoch))
        channel.send(Saved(epoch.number))

    for place, fit in enumerate(fit for fits in by_encoder for fit in fits.get()):
        if not fit.is_done:  # these workers may replace lost ones
            fit.run(Worker(device, functools.partial(report, place), before_step=channel.stop_asked))


class Finetunings(TrainedCells[Finetuning]):
    """Each starts from the saved probe of its encoder and fold."""

    section, activity = "finetune", "Fine-tuning"

    def plan_fits(self) -> dict[Cell, list[Finetuning]]:
        starts = {name: encoder.image_side() for name, encoder in self.encoders.items()}
        fits: dict[Cell, list[Finetuning]] = {cell: [] for cell in self.cells}
        for cell in self.cells:
            cohort = self.plan.cohort_of(cell)
            folds, corpora = len(cohort.splits.folds), {name: self.corpora[name] for name in cohort.scored_on}
            for fold in range(folds):
                names = self.title_and_folder(f"{cell.encoder} on {cell.task}", cell, fold, folds)
                probe = read_head(fold_folder(self.models.evaluation, cell._replace(protocol=PROBE), fold))
                fits[cell].append(
                    Finetuning(*names, self.plan.settings, cohort, fold, starts[cell.encoder], probe, corpora)
                )
        return fits

    def finish(self, cell: Cell) -> tuple[pa.Table, list[Row]]:
        protocol, start = self.cells[cell].protocol, self.encoders[cell.encoder]
        calibrated, all_epochs = [], []
        for fit in self.fits[cell]:
            result = fit.result()
            encoder = replace(start, model=copy.deepcopy(start.model))
            encoder.model.load_state_dict(result.weights)
            inputs = {
                name: Photographs(features, shifted=self._shifted(fit, encoder, name))
                for name, features in result.features.items()
            }
            calibrated.append(
                calibrated_fit(protocol, fit.cohort, inputs, result.head, fit.fold, 0, len(fit.split.train))
            )
            kept = best_epoch(result.epochs)
            epochs = [
                {"epoch": number, "train_loss": loss, "validation": validation, "kept": number == kept}
                for number, loss, validation, _ in result.epochs
            ]
            self.models.write_classifier(cell, calibrated[-1], encoder, result.features, epochs)
            all_epochs += [{"fold": fit.fold} | row for row in epochs]
        return prediction_table(self.plan.cohort_of(cell), calibrated), all_epochs

    def _shifted(self, fit: Finetuning, encoder: Encoder, dataset: str) -> dict[str, Photographs]:
        """The fine-tuned encoder's features of the tested photographs, under each shift."""
        options, corpus = self.plan.settings.features, self.corpora[dataset]
        rows = fit.cohort.tested_rows(dataset, fit.fold)
        shifted = {}
        for shift in self.plan.shifts:
            features = features_of(self.cluster, encoder, corpus.take(rows), options.device, options.precision, shift)
            features = encoder.project(features) if options.projected else features
            shifted[str(shift)] = Photographs(at_rows(features, rows, len(corpus)))
        return shifted


class MaskHeads(TrainedCells[MaskTraining]):
    """A dataset's classes share one head, so `fits` is by cells whose task is ALL_CLASSES."""

    section, activity = "segment", "Training the segmentation heads"

    def plan_fits(self) -> dict[Cell, list[MaskTraining]]:
        plan = self.plan
        fits: dict[Cell, list[MaskTraining]] = {}
        canvases = {name: self._canvas(name) for name in {cell.dataset for cell in self.cells}}
        heads = {cell._replace(task=ALL_CLASSES): method.protocol for cell, method in self.cells.items()}
        for cell, protocol in heads.items():
            assert isinstance(protocol, LinearSegment)
            cohort, canvas, encoder = (
                joint_cohort(plan, cell.dataset),
                canvases[cell.dataset],
                self.encoders[cell.encoder],
            )
            folds, corpora = len(cohort.splits.folds), {name: self.corpora[name] for name in cohort.scored_on}
            tokens = {
                name: token_maps_of(self.cluster, encoder, corpus, plan.rows(name), plan.settings.features, canvas)
                for name, corpus in corpora.items()
            }
            fits[cell] = []
            for fold in range(folds):
                names = self.title_and_folder(f"{protocol.title} on {cell.encoder}", cell, fold, folds)
                fits[cell].append(
                    MaskTraining(*names, plan.settings, cohort, fold, protocol.head, canvas, corpora, tokens)
                )
        return fits

    def finish(self, cell: Cell) -> tuple[pa.Table, list[Row]]:
        head_cell, tables, epochs = cell._replace(task=ALL_CLASSES), [], []
        for fit in self.fits[head_cell]:
            result, place = fit.result(), fit.cohort.task.classes.index(cell.task)
            if place == 0 and self.cells[cell].saves_model:  # once for all the classes
                self.models.write_segmenter(head_cell, fit, result, self.encoders[cell.encoder])
            about = {"fold": fit.fold, "train_labels": len(fit.split.train), "validation_labels": len(fit.split.val)}
            for name in self.plan.cohort_of(cell).scored_on:
                rows, counts = fit.cohort.tested_rows(name, fit.fold), result.counts[name][:, place]
                tables.append(pixel_table(rows, counts, dataset=name, **about, threshold=result.thresholds[place]))
            for number, loss in enumerate(result.losses, 1):
                epochs.append(
                    {"fold": fit.fold, "epoch": number, "step": fit.steps_of(number).stop, "train_loss": loss}
                )
        return pa.concat_tables(tables), epochs

    def _canvas(self, dataset: str) -> Canvas:
        rows = self.plan.training_rows(dataset)
        fields = [
            read_annotated(self.corpora[dataset], row, ())[1] for row in rows[:: 1 + len(rows) // FIELDS_MEASURED]
        ]
        return Canvas.around(fields, self.plan.settings.segment.field_width)
