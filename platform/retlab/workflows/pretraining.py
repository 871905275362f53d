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
from retlab.cluster.placement import Workload, needs_ray
from retlab.cluster.resources import WorkerPlan, plan_training
from retlab.config.loading import to_yaml
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.lesions import SHEET, contact_sheet
from retlab.data.provenance import record_training
from retlab.data.read_plan import Indices, ReadPlan
from retlab.data.selection import Selection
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
from retlab.pretraining.length import run_length
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.pretraining.objectives.view_distillation import START_VIEWS, principal_targets
from retlab.pretraining.sample import check_objectives
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import patch_size_of, starting_encoder
from retlab.reports.encoder_card import write_encoder_card
from retlab.reports.terminal import progress_bar, say, warn
from retlab.workflows.features import Features, features_of
from retlab.workflows.forecast import forecast
from retlab.workflows.gpu_fit import Hardware, await_hardware, fitted_to_gpus, memory_on_gpu
from retlab.workflows.jobs import Job, Summary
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
        tracker: tracking.RunSource | None = None,
        resources: WorkerPlan | None = None,
    ) -> None:
        """Refuses what it can before any data is read: resources, weights, objectives and the tracking store."""
        self.cluster, self.folder, self.settings = cluster, folder, settings
        self.resources = resources or plan_training(settings.train, cluster.capacity_for(settings.train.device))
        self.resuming = (folder / "start/config.json").is_file()
        self.start: Any = load_encoder(folder / "start") if self.resuming else starting_encoder(settings)
        self.teachers = load_teachers(settings, self.start)
        check_objectives(settings, self.start, self.teachers)
        self.tracker: tracking.RunSource = tracker or tracking.Tracker(settings.tracking.experiment, folder, warn)
        self.validation: Validation | None = None
        self.summary: dict[str, Any] = {}

    def validate_on(self, datasets: list[Dataset], earlier: Record | None) -> None:
        if datasets:
            from retlab.workflows.validation import Validation  # imports scikit-learn

            self.validation = Validation(datasets, self.settings)
            self.validation.hold_out([self.start, *self.teachers.values()], earlier)

    def run(self, job: Job, datasets: list[Dataset], selection: Selection) -> Summary:
        exported, scores = "", dict[str, float | None]()
        if self.settings.views.train_vit:
            self.train(job, datasets, selection, self.schedule_for(selection))
            if self.validation:
                exported, scores = self.validation.export_best(self.cluster, self.folder)
            if self.settings.views.join:
                self.views.write_encoder()
        else:
            self._learn_views_alone(job, datasets, selection)
        self.summary["joined_views"] = self.settings.views.join
        if self.validation:
            self.summary["validation"] = self.validation.judge(self.cluster, self.folder, job.tracker, exported, scores)
        write_encoder_card(self.folder / "encoder", self.settings, self.summary)
        return self.summary

    def schedule_for(self, selection: Selection) -> Schedule:
        """A resumed run keeps the length that it began with, on any hardware."""
        begun = read_record(self.folder)
        steps = begun.details.get("steps") if begun else None
        return Schedule(
            self.settings, steps or run_length(self.settings.train, len(selection.corpus), self.resources.cores)
        )

    def train(self, job: Job, datasets: list[Dataset], selection: Selection, schedule: Schedule) -> Summary:
        hardware = self._reserve(schedule, selection.corpus)
        memory = functools.partial(memory_on_gpu, self.settings, self.start, self.teachers)
        settings = fitted_to_gpus(self.settings, self.resources.workers, hardware, job.record, memory)
        schedule, train, corpus = replace(schedule, settings=settings), settings.train, selection.corpus
        plan = ReadPlan(corpus.row_groups(), settings.seed, train.batch_size, train.accumulation)
        job.record.details["steps"] = schedule.steps
        self._write_inputs(job.record, datasets, selection)
        self.summary = {
            "steps": schedule.steps,
            "images_seen": schedule.steps * train.batch_size,
            "photographs": len(corpus),
            "synthetic": all(dataset.synthetic for dataset in datasets),
            "workers": self.resources.workers,
            "gpus": self.resources.gpus,
            "device": self.resources.device,
            "trained_on": hardware.description,
            "accumulation": train.accumulation,
            "last_metrics": {},
        }
        if not self.resuming:
            say(forecast(self.cluster, schedule, self.resources, self.start, self.teachers, corpus))

        used = plan.photographs_used(schedule.steps)
        # A trial run of a few steps learns its views from the few photographs that it sees.
        seen = selection.take(used) if 2 * len(used) < len(corpus) else selection
        self.views = RunViews(self.cluster, self.folder, settings, seen)
        targets = self._targets(corpus, used)
        corpus = held_in_memory(corpus, reads=self.summary["images_seen"])
        shared = Shared((corpus, plan)), Shared(targets), Shared(self.validation and self.validation.corpus)
        work = TrainingJob(self.folder, schedule, self.resources, patch_size_of(self.start), *shared)

        with self._tracked(job, settings, datasets) as tracked, progress_bar("Pre-training", schedule.steps) as advance:
            log = TrainingLog(self.folder, settings, self.summary, self.validation, tracked, advance)
            run_workers(self.cluster, work, log, self.resources, self.folder, train.max_failures)
        return self.summary

    def _learn_views_alone(self, job: Job, datasets: list[Dataset], selection: Selection) -> None:
        """The summary's hardware is the lesion network's, which is all that is trained."""
        say("This recipe leaves the ViT as it is, and learns its views. The recipe `small` trains it too.")
        self._write_inputs(job.record, datasets, selection)
        began, count, plan = time.monotonic(), len(selection.corpus), replace(self.resources, workers=1)
        precision: str = self.settings.train.precision
        if plan.device == "cpu":
            precision = str(choose_dtype(self.settings.train.precision, torch.device("cpu"))).removeprefix("torch.")
        self.summary = {
            "steps": 0,
            "images_seen": 0,
            "photographs": count,
            "synthetic": all(dataset.synthetic for dataset in datasets),
            "workers": 0,
            "gpus": plan.gpus,
            "device": plan.device,
            "trained_on": str(plan),
            "precision": precision,
            "data_wait_share": 0.0,
        }
        self.views = RunViews(self.cluster, self.folder, self.settings, selection)
        with self._tracked(job, self.settings, datasets) as tracked:
            _, losses = self.views.lesions
            for step, loss in enumerate(losses, 1):
                tracked.log_metrics({"loss/lesions": loss}, step)
            self.views.write_encoder()
        self.summary["last_metrics"] = {"loss/lesions": losses[-1]}
        self.summary["images_per_second"] = count / (time.monotonic() - began)

    @contextlib.contextmanager
    def _tracked(self, job: Job, settings: PretrainSettings, datasets: list[Dataset]) -> Iterator[tracking.RunLog]:
        parameters = tracking.pretraining_parameters(settings, job.record.details.get("recipe"))
        parameters |= {"data": ", ".join(dataset.name for dataset in datasets)}
        tags = tracking.job_tags("pretrain", self.folder, self.summary["synthetic"])
        tags["retlab.trained_on"] = self.summary["trained_on"]
        with job.tracked(parameters, tags) as tracked:
            self.summary["mlflow_run_id"] = tracked.id
            tracked.log_file("config.yaml", to_yaml(settings).encode())
            yield tracked

    def _reserve(self, schedule: Schedule, corpus: Corpus) -> Hardware:
        images = Workload("stored", schedule.steps * self.settings.train.batch_size)
        is_one_cpu_worker = self.resources.workers == 1 and not (self.resources.use_gpu or self.resources.on_mps)
        is_on_disk = all(folder.is_local for folder in corpus.folders)
        if is_one_cpu_worker and is_on_disk and not needs_ray(self.cluster, images):
            return Hardware(str(self.resources), None)
        self.cluster.connect()
        keep_ray_data_statistics_here()
        if self.cluster.is_local():
            warm_up(self.resources)
        return await_hardware(self.cluster, self.resources, self.settings)

    def _write_inputs(self, record: Record, datasets: list[Dataset], selection: Selection) -> None:
        weights = {name: one.fingerprint for name, one in ({"start": self.start} | self.teachers).items()}
        before = record.details["weights"] if self.resuming and "weights" in record.details else weights
        if changed := [name for name in weights if before.get(name) not in (weights[name], unrefined(weights[name]))]:
            raise UserError(
                f"The weights of the {changed[0]} encoder have changed since {self.folder} began. Choose another --out."
            )
        record.details["weights"] = before
        record.details["datasets"] = [{"name": data.name, "fingerprint": data.fingerprint} for data in datasets]
        record.write(self.folder)
        (self.folder / "config.yaml").write_text(to_yaml(self.settings))
        if not self.resuming:
            inherited = self.start.inheriting(*(teacher.provenance for teacher in self.teachers.values())).provenance
            record_training(self.folder, selection.table, inherited).write(self.folder)
            if self.settings.loss.lesions_weight or self.settings.learns_views:
                size = INPUT.size if self.settings.learns_views else self.settings.model.image_size
                kinds = self.settings.lesions.planted()
                (self.folder / SHEET).write_bytes(contact_sheet(selection.corpus, size, kinds))
            self.start.save(self.folder / "start")

    def _targets(self, corpus: Corpus, used: Indices) -> dict[str, Features]:
        """Each teacher's features of the unaugmented photographs. A run of less than an epoch has `used` only some."""
        train, loss = self.settings.train, self.settings.loss

        def features(teacher: Encoder) -> Features:
            return teacher.project(features_of(self.cluster, teacher, corpus.take(used), train.device, train.precision))

        found = {name: features(teacher) for name, teacher in self.teachers.items()}
        if loss.start_views_weight:
            found[START_VIEWS] = principal_targets(features(self.views.of_start()), loss)
        targets = {name: np.zeros((len(corpus), rows.shape[1]), np.float32) for name, rows in found.items()}
        for name, rows in found.items():
            targets[name][used] = rows
        return targets
