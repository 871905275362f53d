"""The driver's side of an unfinished run: it starts the workers, and writes what they report."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from retlab import tracking
from retlab.cluster.compat import keep_ray_data_statistics_here
from retlab.cluster.connection import Cluster
from retlab.cluster.object_store import Shared, held_in_memory
from retlab.cluster.placement import needs_ray_data
from retlab.cluster.resources import WorkerPlan, plan_training
from retlab.config.loading import to_yaml
from retlab.config.section import FeaturePrecision
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.lesions import SHEET, contact_sheet
from retlab.data.provenance import record_training
from retlab.data.read_plan import Indices, ReadPlan
from retlab.data.selection import Selection, selection_of_run
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import INPUT
from retlab.encoders.loading import load_encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError
from retlab.io.migrations import unrefined
from retlab.io.records import Record, read_record
from retlab.io.storage import Location
from retlab.pipeline.data import warm_up
from retlab.pipeline.workers import run_workers
from retlab.pretraining.batches import Targets
from retlab.pretraining.length import run_length
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.pretraining.objectives.view_distillation import START_VIEWS, principal_targets
from retlab.pretraining.sample import check_objectives
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import patch_size_of, starting_encoder
from retlab.reports.encoder_card import write_encoder_card
from retlab.reports.terminal import progress_bar, say, warn
from retlab.workflows.features import Features, features_of
from retlab.workflows.hardware import Hardware, await_hardware, fitted_to_gpus, forecast, memory_on_gpu
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.run_sources import select_photographs
from retlab.workflows.run_views import RunViews
from retlab.workflows.training_log import TrainingLog
from retlab.workflows.training_worker import TrainingJob

if TYPE_CHECKING:
    from retlab.workflows.validation import Validation


class PretrainingSession:
    """One attempt to take a run from its start, or its newest checkpoint, to its end."""

    def __init__(
        self,
        cluster: Cluster,
        folder: Location,
        settings: PretrainSettings,
        recipe: str,
        tracker: tracking.RunSource | None = None,
        resources: WorkerPlan | None = None,
    ) -> None:
        """Refuses what it can before any data is read: resources, weights, objectives and the tracking store."""
        self.cluster, self.folder, self.settings, self.recipe = cluster, folder, settings, recipe
        self.resources = resources or plan_training(settings.train, cluster.capacity_for(settings.train.device))
        self.resuming = (folder / "start/config.json").is_file()
        self.start: Any = load_encoder(folder / "start") if self.resuming else starting_encoder(settings)
        self.teachers = load_teachers(settings, self.start)
        check_objectives(settings, self.start, self.teachers)
        self.tracker: tracking.RunSource = tracker or tracking.Tracker(settings.tracking.experiment, folder, warn)
        self.validation: Validation | None = None
        self.datasets: list[Dataset] = []
        self.selection: Selection
        self.summary: Summary = {}

    def choose_photographs(self, datasets: list[Dataset], probed: list[Dataset], earlier: Record | None) -> None:
        """Those of --eval that judge the run, and the others, on which it trains."""
        scored = []
        if probed:
            from retlab.workflows.validation import Validation  # imports scikit-learn

            self.validation = Validation(probed, self.settings)
            self.validation.hold_out([self.start, *self.teachers.values()], earlier)
            scored = self.validation.scored_rows()
        begun_with = selection_of_run(self.folder, datasets)
        self.datasets = datasets
        self.selection = begun_with or select_photographs(datasets, self.settings, probed, scored)

    def run(self, job: Job) -> Summary:
        exported, scores = "", dict[str, float | None]()
        if self.settings.views.train_vit:
            self.train(job, self.schedule())
            if self.validation:
                exported, scores = self.validation.export_best(self.cluster, self.folder)
            if self.settings.views.join:
                self.views.write_encoder()
        else:
            self._learn_views_alone(job)
        self.summary["joined_views"] = self.settings.views.join
        if self.validation:
            self.summary["validation"] = self.validation.judge(self.cluster, self.folder, job.tracker, exported, scores)
        write_encoder_card(self.folder / "encoder", self.settings, self.summary)
        return self.summary

    def schedule(self) -> Schedule:
        """A resumed run keeps the length that it began with, on any hardware."""
        begun = read_record(self.folder)
        steps = begun.details.get("steps") if begun else None
        steps = steps or run_length(self.settings.train, len(self.selection.corpus), self.resources.cores)
        return Schedule(self.settings, steps)

    def train(self, job: Job, schedule: Schedule) -> Summary:
        """Train the ViT, and leave it in `encoder/`."""
        corpus, resources = self.selection.corpus, self.resources
        hardware = self._reserve(schedule, corpus)
        memory = functools.partial(memory_on_gpu, self.settings, self.start, self.teachers)
        settings = fitted_to_gpus(self.settings, resources.workers, hardware, job.record, memory)
        schedule, train = replace(schedule, settings=settings), settings.train
        job.record.details["steps"] = schedule.steps
        self._write_inputs(job.record)
        self._begin_summary(schedule.steps, resources, hardware.description)
        self.summary["accumulation"] = train.accumulation
        if not self.resuming:
            say(forecast(self.cluster, schedule, resources, self.start, self.teachers, corpus))

        plan, targets = self._plan_and_targets(schedule)
        corpus = held_in_memory(corpus, reads=self.summary["images_seen"])
        probed = self.validation.corpus if self.validation else None
        shared = Shared(corpus), Shared(plan), Shared(targets), Shared(probed)
        work = TrainingJob(self.folder, schedule, resources, patch_size_of(self.start), *shared)

        with self._tracked(job, settings) as tracked, progress_bar("Pre-training", schedule.steps) as advance:
            log = TrainingLog(self.folder, settings, self.summary, self.validation, tracked, advance)
            run_workers(self.cluster, work, log, resources, self.folder, train.max_failures)
        return self.summary

    def cache_teachers(self) -> None:
        """Do only what comes before the first step, which runs with these teachers then find in the cache."""
        self.start.save(self.folder / "start")
        self._plan_and_targets(self.schedule())

    def _plan_and_targets(self, schedule: Schedule) -> tuple[ReadPlan, Targets]:
        settings, corpus = schedule.settings, self.selection.corpus
        plan = ReadPlan(corpus.row_groups(), settings.seed, settings.train.batch_size, settings.train.accumulation)
        used = plan.photographs_used(schedule.steps)
        # A run of a few steps learns its views from the few photographs that it sees.
        seen = self.selection.take(used) if 2 * len(used) < len(corpus) else self.selection
        self.views = RunViews(self.cluster, self.folder, settings, seen, self.start)
        return plan, self._targets(corpus, used)

    def _learn_views_alone(self, job: Job) -> None:
        """The summary's hardware is the lesion network's, which is all that is trained."""
        say("This recipe leaves the ViT as it is, and learns its views. The recipe `small` trains it too.")
        self._write_inputs(job.record)
        began, one_worker = time.monotonic(), replace(self.resources, workers=1)
        precision: str = self.settings.train.precision
        if one_worker.device == "cpu":
            precision = str(choose_dtype(self.settings.train.precision, torch.device("cpu"))).removeprefix("torch.")
        self._begin_summary(0, one_worker, str(one_worker))
        self.summary |= {"workers": 0, "precision": precision, "data_wait_share": 0.0}
        self.views = RunViews(self.cluster, self.folder, self.settings, self.selection, self.start)
        with self._tracked(job, self.settings) as tracked:
            _, losses = self.views.lesions
            for step, loss in enumerate(losses, 1):
                tracked.log_metrics({"loss/lesions": loss}, step)
            self.views.write_encoder()
        self.summary["last_metrics"] = {"loss/lesions": losses[-1]}
        self.summary["images_per_second"] = len(self.selection.corpus) / (time.monotonic() - began)

    def _begin_summary(self, steps: int, resources: WorkerPlan, trained_on: str) -> None:
        self.summary = {
            "steps": steps,
            "images_seen": steps * self.settings.train.batch_size,
            "photographs": len(self.selection.corpus),
            "synthetic": all(dataset.synthetic for dataset in self.datasets),
            "workers": resources.workers,
            "gpus": resources.gpus,
            "device": resources.device,
            "trained_on": trained_on,
            "last_metrics": {},
        }

    @contextlib.contextmanager
    def _tracked(self, job: Job, settings: PretrainSettings) -> Iterator[tracking.RunLog]:
        parameters = tracking.pretraining_parameters(settings, job.record.details["recipe"])
        parameters["data"] = ", ".join(dataset.name for dataset in self.datasets)
        tags = tracking.job_tags("pretrain", self.folder, self.summary["synthetic"])
        tags["retlab.trained_on"] = self.summary["trained_on"]
        with job.tracked(parameters, tags) as tracked:
            self.summary["mlflow_run_id"] = tracked.id
            tracked.log_file("config.yaml", to_yaml(settings).encode())
            yield tracked

    def _reserve(self, schedule: Schedule, corpus: Corpus) -> Hardware:
        images = schedule.steps * self.settings.train.batch_size
        if not needs_ray_data(self.cluster, self.resources, images, all(folder.is_local for folder in corpus.folders)):
            return Hardware(str(self.resources), None)
        self.cluster.connect()
        keep_ray_data_statistics_here()
        if self.cluster.is_local():
            warm_up(self.resources)
        return await_hardware(self.cluster, self.resources, self.settings)

    def _write_inputs(self, record: Record) -> None:
        weights = {name: encoder.fingerprint for name, encoder in ({"start": self.start} | self.teachers).items()}
        before = record.details["weights"] if self.resuming and "weights" in record.details else weights
        if changed := [name for name in weights if before.get(name) not in (weights[name], unrefined(weights[name]))]:
            raise UserError(
                f"The weights of the {changed[0]} encoder have changed since {self.folder} began. Choose another --out."
            )
        record.details["weights"] = before
        record.details.setdefault("recipe", self.recipe)
        record.details["datasets"] = [{"name": data.name, "fingerprint": data.fingerprint} for data in self.datasets]
        record.write(self.folder)
        (self.folder / "config.yaml").write_text(to_yaml(self.settings))
        if not self.resuming:
            inherited = self.start.inheriting(*(teacher.provenance for teacher in self.teachers.values())).provenance
            record_training(self.folder, self.selection.table, inherited).write(self.folder)
            if self.settings.loss.lesions_weight or self.settings.learns_views:
                size = INPUT.size if self.settings.learns_views else self.settings.model.image_size
                kinds = self.settings.lesions.planted()
                (self.folder / SHEET).write_bytes(contact_sheet(self.selection.corpus, size, kinds))
            self.start.save(self.folder / "start")

    def _targets(self, corpus: Corpus, used: Indices) -> Targets:
        """Each teacher's features of the unaugmented photographs. A run of less than an epoch has `used` only some."""
        train, loss = self.settings.train, self.settings.loss

        def features(teacher: Encoder, precision: FeaturePrecision) -> Features:
            return teacher.project(features_of(self.cluster, teacher, corpus.take(used), train.device, precision))

        found = {name: features(teacher, train.precision) for name, teacher in self.teachers.items()}
        if loss.start_views_weight:
            of_views = features(self.views.of_start(), self.views.learner.precision)
            found[START_VIEWS] = principal_targets(of_views, loss)
        targets = {name: np.zeros((len(corpus), rows.shape[1]), np.float32) for name, rows in found.items()}
        for name, rows in found.items():
            targets[name][used] = rows
        return targets
