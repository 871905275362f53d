"""What each pre-training worker runs: the training loop, fed by its own Ray Data stream."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from retlab import distributed
from retlab.cluster.resources import WorkerPlan
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.io.storage import Location
from retlab.pipeline.channel import Channel
from retlab.pipeline.data import training_stream
from retlab.pretraining.objectives.catalogue import stream_stages, view_stages
from retlab.pretraining.run import train
from retlab.pretraining.schedules import Schedule


@dataclass(frozen=True)
class TrainingJob:
    """All that a training worker is sent."""

    folder: Location
    schedule: Schedule
    resources: WorkerPlan
    patch_size: int
    corpus_and_plan: Any  # Shared: (Corpus, ReadPlan)
    targets: Any  # Shared: each teacher's features [photographs, C]
    validation: Any  # Shared: the Corpus of --eval, or None

    def __call__(self, device: torch.device, channel: Channel) -> None:
        stages, rank = view_stages(self.schedule.settings, self.patch_size), distributed.rank()
        own = stream_stages(self.schedule.settings, self.patch_size)
        with keeping_freed_memory(device), contextlib.ExitStack() as end:

            def stream_from(step: int) -> Any:
                steps = range(step, self.schedule.steps)
                stream = training_stream(stages, own, self.corpus_and_plan, steps, rank, self.resources)
                return end.enter_context(contextlib.closing(stream))  # so that its work ends before Ray does

            targets, validation = self.targets.get(), self.validation.get()
            train(
                self.folder, self.schedule, stream_from, targets, validation, device, channel.send, channel.stop_asked
            )
