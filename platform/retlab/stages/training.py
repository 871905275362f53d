"""What each pre-training worker runs: the training loop, fed by its own Ray Data stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ray
import torch

from retlab import distributed
from retlab.pretraining.run import train
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.stream import ViewStages
from retlab.stages.resources import TrainingPlan
from retlab.stages.stream import training_stream
from retlab.stages.workers import Line
from retlab.storage import Location


@dataclass(frozen=True)
class TrainingJob:
    folder: Location
    schedule: Schedule
    resources: TrainingPlan
    patch_size: int
    corpus_and_plan: Any  # an ObjectRef to (Corpus, ReadPlan)
    auxiliary: Any  # an ObjectRef to features [photographs, C], or to None
    validation: Any = None  # an ObjectRef to the Corpus of --eval

    def __call__(self, device: torch.device, line: Line) -> None:
        stages, rank = ViewStages(self.schedule.settings, self.patch_size), distributed.rank()
        train(
            self.folder,
            self.schedule,
            stream_from=lambda step: training_stream(
                stages, self.corpus_and_plan, range(step, self.schedule.steps), rank, self.resources
            ),
            auxiliary=ray.get(self.auxiliary),
            validation=self.validation and ray.get(self.validation),
            device=device,
            send=line.send,
            stop_asked=line.stop_asked,
        )
