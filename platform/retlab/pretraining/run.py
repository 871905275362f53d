"""A pre-training run: the files in its folder, and the loop that each worker runs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from retlab import distributed
from retlab.data.corpus import Corpus
from retlab.data.stored_provenance import provenance_of_run
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import TimmEncoder
from retlab.io.storage import Location
from retlab.pretraining.batches import Batches, Targets
from retlab.pretraining.checkpoints import restore_checkpoint, save_checkpoint
from retlab.pretraining.events import Caution, Embedded, Event, Finished, Saved, Started
from retlab.pretraining.exports import blended, candidate_folder
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.monitor import StepMonitor
from retlab.pretraining.preview import preview_of
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.stream import Columns
from retlab.pretraining.trainer import Metrics, Trainer

UNREAD_STEPS = {"cpu": 0, "cuda": 1, "mps": 0}  # a GPU has the next step queued before the host waits for the last


def train(
    folder: Location,
    schedule: Schedule,
    stream_from: Callable[[int], Iterator[Columns]],
    targets: Targets,
    validation: Corpus | None,
    device: torch.device,
    send: Callable[[Event], None],
    stop_asked: Callable[[], bool],
) -> None:
    """Go from the newest checkpoint, or from `start/`, to the last step, and write `encoder/`.

    `stream_from(step)` yields this worker's part of each pass. Only the first worker writes and reports.
    """
    settings, leads = schedule.settings, distributed.rank() == 0
    report = send if leads else lambda _: None
    encoder: Any = load_encoder(folder / "start").inheriting(provenance_of_run(folder))
    torch.manual_seed(settings.seed)
    widths = {name: features.shape[1] for name, features in targets.items()}
    model = PretrainingModel(encoder.model, encoder.preprocessing, settings, widths)
    trainer = Trainer(model, schedule, device)
    progress = restore_checkpoint(folder / "checkpoints", trainer, lambda message: report(Caution(message)))
    precision = str(trainer.dtype).removeprefix("torch.")
    report(Started(replace(progress), precision))
    monitor = StepMonitor(schedule, progress, trainer.scaler.is_enabled(), report)

    def export(blend: float | None = None) -> TimmEncoder:
        averages = (model.objectives[name].averaged_encoder() for name in schedule.phase(progress.steps - 1).terms)
        network = next(filter(None, averages), model.encoder) if settings.export.ema else model.encoder
        share = settings.export.blend if blend is None else blend
        return blended(encoder, network, folder / "start", share)

    def embed_validation() -> None:
        if validation is None or not schedule.probes_after(progress.steps):
            return
        began = time.perf_counter()
        for blend in (None, *(settings.export.other_blends if progress.steps == schedule.steps else ())):
            candidate = export(blend)
            features = candidate.embed_on_all_workers(validation, np.arange(len(validation)), trainer.dtype)
            if leads:
                if schedule.keeps_candidate_after(progress.steps):
                    candidate.save(candidate_folder(folder, progress.steps, blend))
                report(Embedded(progress.steps, features, candidate.fingerprint, blend))
        monitor.leave_out(time.perf_counter() - began)

    embed_validation()
    stream, batches = stream_from(progress.steps), Batches(settings, model.patch_size, targets, device)
    unread: deque[tuple[Metrics, float]] = deque()
    checkpoint_due = False
    for step in range(progress.steps, schedule.steps):
        asked = time.perf_counter()
        parts = [next(stream) for _ in range(settings.train.accumulation)]
        waited = time.perf_counter() - asked
        passes = [batches.make(rows) for rows in parts]
        torch.manual_seed(hash((settings.seed, step, distributed.rank())))  # for an encoder with dropout
        unread.append((trainer.step(step, passes, stop_asked()), waited))

        checkpoint_due |= schedule.checkpoints_after(step + 1)
        pauses = checkpoint_due or schedule.probes_after(step + 1)
        while len(unread) > (0 if pauses or monitor.stopping else UNREAD_STEPS[device.type]):
            monitor.record(*unread.popleft())
        if unread:
            continue
        # In a streak of bad steps the checkpoint is put off, so that the good ones aren't pruned.
        if (checkpoint_due or monitor.stopping) and not monitor.bad_streak:
            checkpoint_due = False
            if leads:
                save_checkpoint(folder / "checkpoints", trainer, progress, settings.train.keep_checkpoints)
                report(Saved(progress.steps))
                report(preview_of(model, passes[0], settings.frequency, progress.steps))
        if monitor.stopping:
            return
        embed_validation()
    if leads:
        export().save(folder / "encoder")
        report(Finished(replace(progress), precision))
