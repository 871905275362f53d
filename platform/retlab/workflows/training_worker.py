"""What each pre-training worker runs: the training loop, fed by its own Ray Data stream."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch

from retlab import distributed
from retlab.cluster.object_store import Shared
from retlab.cluster.resources import WorkerPlan
from retlab.data.corpus import Corpus
from retlab.data.read_plan import ReadPlan
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.io.storage import Location
from retlab.pipeline.channel import Channel
from retlab.pipeline.data import training_stream
from retlab.pretraining.batches import Targets
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.run import TrainingRun
from retlab.pretraining.schedules import Schedule


@dataclass(frozen=True)
class TrainingJob:
    """All that a training worker is sent."""

    folder: Location
    schedule: Schedule
    resources: WorkerPlan
    patch_size: int
    corpus: Shared[Corpus]
    plan: Shared[ReadPlan]
    targets: Shared[Targets]
    validation: Shared[Corpus | None]  # the photographs of --eval

    def __call__(self, device: torch.device, channel: Channel) -> None:
        stages = stream_stages(self.schedule.settings, self.patch_size)
        with keeping_freed_memory(device):
            run = TrainingRun(
                self.folder, self.schedule, self.targets.get(), self.validation.get(), device, channel.send
            )
            steps = range(run.progress.steps, self.schedule.steps)
            stream = training_stream(stages, self.corpus, self.plan.get(), steps, distributed.rank(), self.resources)
            with contextlib.closing(stream):  # so that its work ends before Ray does
                run.train(stream, channel.stop_asked)
