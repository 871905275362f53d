"""One fine-tuning, in one process or under DDP. It starts from the probe's head, and keeps its best epoch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from retlab import distributed
from retlab.config.evaluation import EvaluateSettings
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.encoders.weights import Tensors, read_with_notes, under, write_with_notes
from retlab.evaluation.finetune_trainer import CHECKPOINT, Epoch, Trainer
from retlab.evaluation.plan import Question
from retlab.evaluation.probe import Features, Head
from retlab.storage import Location

RESULT = "result.safetensors"


@dataclass(frozen=True)
class Tuned:
    weights: Tensors  # the encoder's, with any adapters merged in
    head: Head
    features: dict[str, Features]  # of each dataset's manifest; zero in the rows that this fold doesn't use
    epochs: list[Epoch]


@dataclass(frozen=True)
class Finetuning:
    title: str
    folder: Location
    question: Question
    fold: int
    probe: Head
    corpora: Mapping[str, Corpus]  # by dataset, a row for each of its manifest's
    settings: EvaluateSettings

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
        """Go on from the last saved epoch. Only the first worker writes and reports."""
        options, leads = self.settings.finetune, distributed.rank() == 0
        trainer = Trainer(self, start, device)
        epochs, best = trainer.restore()
        while len(epochs) < min(options.epochs, best_epoch(epochs) + options.patience):
            epochs.append(trainer.epoch(len(epochs) + 1, before_step))
            if best_epoch(epochs) == len(epochs):
                best = trainer.trainable()
            if leads:
                trainer.save(epochs, best)
                report(epochs[-1])
        trainer.network.load_state_dict(best, strict=False)
        trainer.merge_adapters()
        tensors = {f"encoder/{name}": tensor for name, tensor in trainer.encoder.model.state_dict().items()}
        tensors |= {f"head/{name}": torch.tensor(value) for name, value in vars(trainer.network.head()).items()}
        tensors |= {f"features/{name}": torch.tensor(trainer.embed(name, self._rows(name))) for name in self.corpora}
        if leads:
            write_with_notes(self.folder / RESULT, tensors, epochs)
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
        fold, tested = self.question.splits.folds[self.fold], self.question.tested_rows(dataset, self.fold)
        return np.unique(np.r_[fold.train, fold.val, tested]) if dataset == self.question.dataset else tested


def best_epoch(epochs: list[Epoch]) -> int:
    return max(epochs, key=lambda epoch: epoch.merit).number if epochs else 0
