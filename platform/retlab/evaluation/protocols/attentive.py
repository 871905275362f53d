"""`--protocol attentive`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retlab.encoders.encoder import Encoder
from retlab.encoders.tokens import lacks_tokens
from retlab.evaluation.descent import FeatureNetwork, descend
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.base import Predictor, Protocol
from retlab.evaluation.protocols.probe import Probe
from retlab.stats.metrics import is_one_of_many

LEAST_STEPS, SAMPLE = 200, 64  # the sample is of photographs, for the tokens' mean and deviation


class Attentive(Protocol):
    """Learnt queries pool the frozen patch tokens for a linear layer. One batch of tokens is in memory at a time."""

    name, title, action, baseline, reads_tokens = "attentive", "attentive", "Attention on", Probe, True

    def unsuited_encoder(self, encoder: Encoder) -> str | None:
        return lacks_tokens(encoder)

    def fit(self, train: Labelled, validation: Labelled) -> Predictor:
        options, kind, count = self.settings.attentive, self.task.kind, len(train.targets)
        offset, scale = np.zeros(self.outputs), 1.0  # the offset also marks what training lacks, as a probe's bias does
        if kind == "regression":
            offset, scale = train.targets.mean(0), float(train.targets.std()) or 1
            train, validation = (replace(part, targets=(part.targets - offset) / scale) for part in (train, validation))
        elif is_one_of_many(kind):
            offset[~np.isin(np.arange(self.outputs), train.targets)] = -np.inf
        else:
            offset[~((train.targets == 0).any(0) & (train.targets == 1).any(0))] = np.nan
        sample = _tokens(train.take(np.arange(0, count, 1 + count // SAMPLE))).flatten(0, 1)
        steps = max(LEAST_STEPS, options.epochs * math.ceil(count / AttentionPool.batch_size))

        def build() -> FeatureNetwork:
            return AttentionPool(sample.mean(0), sample.std(0).clamp(min=1e-6), options.queries, self.outputs)

        network = descend(build, kind, train, validation, steps, options.lr, self.settings.seed, options.weight_decay)
        return lambda photographs: scale * network.predict(photographs) + offset


class AttentionPool(FeatureNetwork):
    """Tokens are z-scored. Each query weighs them by a softmax, and the linear layer reads all the weighted means."""

    batch_size = 32

    def __init__(self, mean: Tensor, std: Tensor, queries: int, outputs: int) -> None:
        super().__init__()
        self.mean, self.std = mean, std
        self.queries = nn.Parameter(0.1 * torch.randn(queries, len(mean)) / len(mean) ** 0.5)
        self.linear = nn.Linear(queries * len(mean), outputs)
        nn.init.zeros_(self.linear.weight)

    def forward(self, photographs: Photographs) -> Tensor:
        tokens = _tokens(photographs)  # z-scoring the queries and the means is the same, and far less work
        attention = (tokens @ (self.queries / self.std).T).mT.softmax(2)  # [N, queries, L]
        pooled = (attention @ tokens - self.mean) / self.std  # [N, queries, D]
        logits: Tensor = self.linear(pooled.flatten(1) / len(self.queries))
        return logits


def _tokens(photographs: Photographs) -> Tensor:
    """[N, L, D]."""
    stored: Any = photographs.features
    return torch.from_numpy(stored.read_all()).float().flatten(1, 2)
