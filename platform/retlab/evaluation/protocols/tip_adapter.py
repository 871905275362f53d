"""`--protocol tip-adapter` and `tip-adapter-f`."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from retlab.evaluation.descent import FeatureNetwork
from retlab.evaluation.losses import target_weights
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.probe import merit
from retlab.evaluation.protocols.adapter import Adapter, unit_features
from retlab.evaluation.protocols.base import Predictor
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many


class Cache(nn.Module):
    """The training photographs' features as keys, and their labels as values. Skewed classes weigh the same."""

    def __init__(self, adapter: Adapter, keys: Tensor, targets: Floats) -> None:
        super().__init__()
        kind = adapter.task.kind
        answers = targets == np.arange(adapter.outputs) if is_one_of_many(kind) else np.nan_to_num(2 * targets - 1)
        self.keys = nn.Parameter(keys)
        self.values = torch.tensor(answers * target_weights(kind, targets)).float()

    def forward(self, features: Tensor, beta: float) -> Tensor:
        """Unit features [N, E] to [N, outputs]."""
        return torch.exp(-beta * (1 - features @ self.keys.T).clamp(min=-1)) @ self.values


class TipAdapter(Adapter):
    """Tip-Adapter (Zhang et al. 2022): alike training photographs add their labels to the zero-shot logits."""

    name, title, action = "tip-adapter", "Tip-Adapter", "Tip-Adapter on"

    def network(self, train: Labelled, validation: Labelled) -> FeatureNetwork:
        """With the alpha and beta that do best on validation."""
        cache, options = Cache(self, unit_features(train), train.targets), self.settings.adapters
        grid = (_Tip(self, cache, *pair) for pair in itertools.product(options.tip_alpha, options.tip_beta))
        return max(grid, key=lambda tip: merit(self.task.kind, validation.targets, tip.predict(validation)))

    def fit(self, train: Labelled, validation: Labelled) -> Predictor:  # type: ignore[override]
        return self.network(train, validation).predict


class TrainedTipAdapter(TipAdapter):
    """Tip-Adapter-F, which goes on to train the keys."""

    name, title, action = "tip-adapter-f", "Tip-Adapter-F", "Tip-Adapter-F on"
    fit = Adapter.fit


class _Tip(FeatureNetwork):
    def __init__(self, adapter: Adapter, cache: Cache, alpha: float, beta: float) -> None:
        super().__init__()
        self.adapter, self.cache, self.alpha, self.beta = adapter, cache, alpha, beta

    def forward(self, photographs: Photographs) -> Tensor:
        features = unit_features(photographs)
        logits: Tensor = self.adapter.zero_shot(features) + self.alpha * self.cache(features, self.beta)
        return logits
