"""The pre-training loop, with its checkpoints, probes and export."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from retlab import distributed
from retlab.data.corpus import Corpus
from retlab.data.provenance import provenance_of_run
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import TimmEncoder
from retlab.io.storage import Location
from retlab.pretraining.batches import Batches, Targets
from retlab.pretraining.checkpoints import restore_checkpoint, save_checkpoint
from retlab.pretraining.events import Caution, Embedded, Event, Finished, Saved, Started
from retlab.pretraining.exports import blended, candidate_folder
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.monitor import StepMonitor
from retlab.pretraining.objectives.base import Batch
from retlab.pretraining.preview import preview_of
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.stream import Columns
from retlab.pretraining.trainer import Metrics, Trainer


class TrainingRun:
    """One worker's part of a run, from its newest checkpoint, or from `start/`, to `encoder/`.

    Only the first worker, which `leads`, writes and reports.
    """

    def __init__(
        self,
        folder: Location,
        schedule: Schedule,
        targets: Targets,
        validation: Corpus | None,
        device: torch.device,
        send: Callable[[Event], None],
    ) -> None:
        self.folder, self.schedule, self.settings, self.validation = folder, schedule, schedule.settings, validation
        self.leads = distributed.rank() == 0
        self.report: Callable[[Event], None] = send if self.leads else lambda _: None
        encoder: Any = load_encoder(folder / "start").inheriting(provenance_of_run(folder))
        self.encoder: TimmEncoder = encoder
        torch.manual_seed(self.settings.seed)
        widths = {name: features.shape[1] for name, features in targets.items()}
        self.model = PretrainingModel(encoder.model, encoder.preprocessing, self.settings, widths)
        self.trainer = Trainer(self.model, schedule, device)
        self.batches = Batches(self.settings, self.model.patch_size, targets, device)
        self.progress = restore_checkpoint(folder / "checkpoints", self.trainer, self._warn)
        self.monitor = StepMonitor(schedule, self.progress, self.trainer.scaler.is_enabled(), self.report)

    def train(self, stream: Iterator[Columns], stop_asked: Callable[[], bool]) -> None:
        """`stream` yields this worker's part of each pass, from step `progress.steps` on."""
        schedule, monitor = self.schedule, self.monitor
        precision = str(self.trainer.dtype).removeprefix("torch.")
        self.report(Started(replace(self.progress), precision))
        self._embed_validation()
        unread: deque[tuple[Metrics, float]] = deque()
        checkpoint_due = False
        for step in range(self.progress.steps, schedule.steps):
            asked = time.perf_counter()
            parts = [next(stream) for _ in range(self.settings.train.accumulation)]
            waited = time.perf_counter() - asked
            passes = [self.batches.make(rows) for rows in parts]
            torch.manual_seed(hash((self.settings.seed, step, distributed.rank())))  # for an encoder with dropout
            unread.append((self.trainer.step(step, passes, stop_asked()), waited))

            checkpoint_due |= schedule.checkpoints_after(step + 1)
            pauses = checkpoint_due or schedule.probes_after(step + 1)
            may_run_ahead = self.trainer.device.type == "cuda" and not pauses
            # A GPU has the next step queued before the host waits for the metrics of the last.
            while len(unread) > (1 if may_run_ahead and not monitor.stopping else 0):
                monitor.record(*unread.popleft())
            if unread:
                continue
            # In a streak of bad steps the checkpoint is put off, so that the good ones aren't pruned.
            if (checkpoint_due or monitor.stopping) and not monitor.bad_streak:
                checkpoint_due = False
                self._save(passes[0])
            if monitor.stopping:
                return
            self._embed_validation()
        if self.leads:
            self._export().save(self.folder / "encoder")
            self.report(Finished(replace(self.progress), precision))

    def _warn(self, message: str) -> None:
        self.report(Caution(message))

    def _save(self, previewed: Batch) -> None:
        if self.leads:
            keep = self.settings.train.keep_checkpoints
            save_checkpoint(self.folder / "checkpoints", self.trainer, self.progress, keep)
            self.report(Saved(self.progress.steps))
            self.report(preview_of(self.model, previewed, self.settings.frequency, self.progress.steps))

    def _export(self, blend: float | None = None) -> TimmEncoder:
        """The student, or with export.ema its moving average, moved part of the way back to the start."""
        network: nn.Module = self.model.encoder
        if self.settings.export.ema:
            terms = self.schedule.phase(self.progress.steps - 1).terms
            averages = (self.model.objectives[name].averaged_encoder() for name in terms)
            network = next(filter(None, averages), network)
        share = self.settings.export.blend if blend is None else blend
        return blended(self.encoder, network, self.folder / "start", share)

    def _embed_validation(self) -> None:
        """If a probe is due. The driver fits it."""
        steps = self.progress.steps
        if self.validation is None or not self.schedule.probes_after(steps):
            return
        began, rows = time.perf_counter(), np.arange(len(self.validation))
        other_blends = self.settings.export.other_blends if steps == self.schedule.steps else ()
        for blend in (None, *other_blends):
            candidate = self._export(blend)
            features = candidate.embed_on_all_workers(self.validation, rows, self.trainer.dtype)
            if self.leads:
                if self.schedule.keeps_candidate_after(steps):
                    candidate.save(candidate_folder(self.folder, steps, blend))
                self.report(Embedded(steps, features, candidate.fingerprint, blend))
        self.monitor.leave_out(time.perf_counter() - began)
