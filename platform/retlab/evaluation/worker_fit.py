"""What fine-tunings and segmentation heads share: they train on workers, and leave their result in a file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from retlab import distributed
from retlab.config.evaluation import EvaluateSettings
from retlab.encoders.weights import Tensors, read_with_notes, write_with_notes
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.splits import Fold
from retlab.io.storage import Location
from retlab.training.state import Epoch, TrainingState


@dataclass(frozen=True)
class Worker:
    """One training process: its device, and its way to the job that started it."""

    device: torch.device
    report: Callable[[Epoch], object]  # called once that epoch is saved
    before_step: Callable[[], object] = lambda: None  # raises if the work is no longer wanted


@dataclass(frozen=True)
class WorkerFit(ABC):
    """One network's training on one fold, in one process or under DDP.

    Its `folder` holds a checkpoint after each epoch, and at last the result. So new workers can replace lost ones.
    """

    title: str
    folder: Location
    settings: EvaluateSettings
    cohort: Cohort
    fold: int

    @property
    def split(self) -> Fold:
        return self.cohort.splits.folds[self.fold]

    @property
    def checkpoint(self) -> Location:
        return self.folder / "checkpoint.safetensors"

    @property
    def is_done(self) -> bool:
        return self._result_file.is_file()

    @property
    @abstractmethod
    def most_epochs(self) -> int: ...

    @abstractmethod
    def run(self, worker: Worker) -> None:
        """Goes on from the checkpoint, if there is one, and writes the result."""

    def save_epoch(self, state: TrainingState, worker: Worker) -> None:
        if distributed.rank() == 0:
            state.save(self.checkpoint)
            worker.report(state.epochs[-1])

    def write_result(self, tensors: Tensors, notes: Any) -> None:
        if distributed.rank() == 0:
            write_with_notes(self._result_file, tensors, notes)
            self.checkpoint.remove()

    def read_result(self) -> tuple[Tensors, Any]:
        return read_with_notes(self._result_file)

    @property
    def _result_file(self) -> Location:
        return self.folder / "result.safetensors"


def on_all_workers(network: nn.Module, find_unused_parameters: bool = False) -> nn.Module:
    """The network, with its gradients averaged over the workers if there are several."""
    if distributed.world_size() == 1:
        return network
    return DistributedDataParallel(network, find_unused_parameters=find_unused_parameters)
