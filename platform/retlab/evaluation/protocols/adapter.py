"""What the protocols share that adapt a zero-shot classifier to a few labels."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from retlab.evaluation.descent import FeatureNetwork, descend
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.base import Predictor, Protocol
from retlab.evaluation.protocols.few_shot import FewShot
from retlab.evaluation.protocols.zero_shot import ZeroShot
from retlab.evaluation.zero_shot import ENSEMBLE
from retlab.stats.metrics import is_one_of_many

if TYPE_CHECKING:
    from retlab.encoders.encoder import Encoder


class Adapter(ZeroShot):
    """Runs at the few-shot probe's budgets and on its subsets, and is compared with it."""

    baseline, may_be_skipped = FewShot, False
    budgets, seeds, describe = FewShot.budgets, FewShot.seeds, Protocol.describe

    def prepare(self, encoder: Encoder) -> None:
        super().prepare(encoder)
        means = [normalize(torch.tensor(sentences).float()).mean(0) for sentences in self.embedded[ENSEMBLE]]
        self.classes = normalize(torch.stack(means))  # [K, E]

    def network(self, train: Labelled, validation: Labelled) -> FeatureNetwork:
        raise NotImplementedError

    def fit(self, train: Labelled, validation: Labelled) -> Predictor:  # type: ignore[override]
        options, kind, seed = self.settings.adapters, self.task.kind, self.settings.seed
        build = functools.partial(self.network, train, validation)
        return descend(build, kind, train, validation, options.steps, options.lr, seed).predict

    def zero_shot(self, features: Tensor, classes: Tensor | None = None) -> Tensor:
        """[N, E] to logits [N, outputs]."""
        classes = self.classes if classes is None else classes
        return self.as_outputs(self.scale * normalize(features) @ classes.T)

    def as_outputs(self, scores: Tensor) -> Tensor:
        """[N, K] to [N, outputs]. A positive class, or a label, is weighed against the first sentence."""
        return scores if is_one_of_many(self.task.kind) else scores[:, 1:] - scores[:, :1]


def unit_features(photographs: Photographs) -> Tensor:
    return normalize(torch.tensor(photographs.features).float(), dim=-1)
