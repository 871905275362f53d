"""`--protocol probe`."""

from __future__ import annotations

import numpy as np

from retlab.evaluation.photographs import Labelled
from retlab.evaluation.probe import Head, fit_probe
from retlab.evaluation.protocols.base import Protocol


class Probe(Protocol):
    """A linear model on frozen features, with all the training labels."""

    name, title, saves_model = "probe", "", True

    def augmented_copies(self) -> int:
        return self.settings.probe.views

    def fit(self, train: Labelled, validation: Labelled) -> Head:
        features = np.concatenate([train.features, *train.augmented])
        targets = np.tile(train.targets, (1 + len(train.augmented), 1))
        held_out = validation.features, validation.targets
        return fit_probe(self.task.kind, self.outputs, (features, targets), held_out, self.settings.probe.c_grid)
