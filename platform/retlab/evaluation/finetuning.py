"""One fit of a protocol that trains the encoder, in one process or under DDP, and the file that keeps its result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from retlab import distributed
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.encoders.weights import Tensors, read_with_notes, under, write_with_notes
from retlab.evaluation.finetune_trainer import CHECKPOINT, Epoch, FinetuneTrainer, Worker
from retlab.evaluation.photographs import Features, Photographs
from retlab.evaluation.plan import Cohort
from retlab.evaluation.probe import Head
from retlab.evaluation.protocols import Protocol
from retlab.io.storage import Location

RESULT = "result.safetensors"


@dataclass(frozen=True)
class Tuned:
    """What a fine-tuning leaves."""

    weights: Tensors  # the encoder's, with any adapters merged in
    head: Head
    features: dict[str, Features]  # of each dataset's manifest; zero in the rows that this fold doesn't use
    epochs: list[Epoch]


@dataclass(frozen=True)
class Finetuning:
    """One encoder's training on one fold, which any group of workers can take up."""

    title: str
    folder: Location
    protocol: Protocol
    cohort: Cohort
    fold: int
    probe: Head
    corpora: Mapping[str, Corpus]  # by dataset, a row for each of its manifest's

    @property
    def is_done(self) -> bool:
        return (self.folder / RESULT).is_file()

    def run(
        self,
        start: Encoder,
        device: torch.device,
        report: Callable[[Epoch], None],
        before_step: Callable[[], object] = lambda: None,
    ) -> None:
        protocol, split, targets = copy.copy(self.protocol), self.cohort.splits.folds[self.fold], self.cohort.targets
        protocol.worker = Worker(self.title, self.folder, self.fold, start, self.probe, device, report, before_step)
        own = Photographs(np.empty((len(targets), 0)), corpus=self.corpora[self.cohort.dataset])
        trained = protocol.fit(own.labelled(split.train, targets), own.labelled(split.val, targets))
        assert isinstance(trained, FinetuneTrainer)
        tensors = {f"encoder/{name}": tensor for name, tensor in trained.encoder.model.state_dict().items()}
        tensors |= {f"head/{name}": torch.tensor(value) for name, value in vars(trained.network.head()).items()}
        for name, corpus in self.corpora.items():
            tensors[f"features/{name}"] = torch.tensor(trained.embed(corpus.take(self._rows(name))))
        if distributed.rank() == 0:
            write_with_notes(self.folder / RESULT, tensors, trained.epochs)
            (self.folder / CHECKPOINT).remove()

    def result(self) -> Tuned:
        tensors, epochs = read_with_notes(self.folder / RESULT)
        features = {}
        for name, found in under("features/", tensors).items():
            features[name] = np.zeros((len(self.corpora[name]), found.shape[1]), np.float32)
            features[name][self._rows(name)] = found.numpy()
        head: dict[str, Any] = {name: tensor.numpy() for name, tensor in under("head/", tensors).items()}
        return Tuned(under("encoder/", tensors), Head(**head), features, [Epoch(*epoch) for epoch in epochs])

    def _rows(self, dataset: str) -> Indices:
        fold, tested = self.cohort.splits.folds[self.fold], self.cohort.tested_rows(dataset, self.fold)
        return np.unique(np.r_[fold.train, fold.val, tested]) if dataset == self.cohort.dataset else tested
