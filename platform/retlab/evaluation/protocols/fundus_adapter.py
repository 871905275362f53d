"""`--protocol fundus-adapter`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from retlab.evaluation.descent import FeatureNetwork
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.adapter import Adapter, unit_features
from retlab.evaluation.protocols.tip_adapter import Cache

WIDTH, HEADS, BETA = 128, 4, 5
SECOND_READING, LOCAL = 0.25, 0.2  # shares of the attention's scores


class FundusAdapter(Adapter):
    """After Chang et al. 2025: the classes attend to the whole photograph and to its quarters, which guide each other.

    docs/evaluation.md says where it is smaller than the original.
    """

    name, title, action, reads_quarters = "fundus-adapter", "FundusAdapter", "FundusAdapter on", True

    def network(self, train: Labelled, validation: Labelled) -> FeatureNetwork:
        return _FundusNetwork(self, train)


class _CrossAttention(nn.Module):
    """Cross-attention from the classes' sentences to some crops, and a score for each class."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(width, WIDTH), nn.LayerNorm(WIDTH))
        self.layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 2 * WIDTH, batch_first=True, norm_first=True)
        self.score = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, classes: Tensor, crops: Tensor) -> Tensor:
        """[K, E] and [N, crops, E] to [N, K]."""
        scores: Tensor = self.score(self.layer(self.narrow(classes).expand(len(crops), -1, -1), self.narrow(crops)))
        return scores[..., 0]


class _FundusNetwork(FeatureNetwork):
    def __init__(self, adapter: Adapter, train: Labelled) -> None:
        super().__init__()
        self.adapter, width = adapter, adapter.classes.shape[1]
        self.whole, self.quarters = _CrossAttention(width), _CrossAttention(width)
        self.memory = nn.Sequential(nn.Linear(2 * width, WIDTH), nn.Linear(WIDTH, 2 * width))
        self.cache = Cache(adapter, unit_features(train)[:, 0].clone(), train.targets)
        self.alpha, self.omega = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.5))

    def forward(self, photographs: Photographs) -> Tensor:
        crops, adapter = unit_features(photographs), self.adapter  # [N, 5, E], the whole photograph first
        whole, quarters = crops[:, :1], crops[:, 1:]
        first = self.whole(adapter.classes, whole), self.quarters(adapter.classes, quarters)
        second = (
            self.whole(adapter.classes, self._guided(whole, first[1])),
            self.quarters(adapter.classes, self._guided(quarters, first[0])),
        )
        overall, local = (torch.lerp(*pair, SECOND_READING) for pair in zip(first, second, strict=True))
        zero_shot, cached = adapter.zero_shot(crops[:, 0]), self.cache(crops[:, 0], BETA) / len(self.cache.keys)
        adapted = self.omega * zero_shot + adapter.as_outputs(torch.lerp(overall, local, LOCAL))
        adapted = adapted + self.alpha * adapter.scale * cached
        return torch.lerp(zero_shot, adapted, adapter.settings.adapters.fundus_weight)

    def _guided(self, crops: Tensor, scores: Tensor) -> Tensor:
        """A gate mixes each crop with a memory of the classes that the other level believes in."""
        believed = (scores.softmax(1) @ self.adapter.classes)[:, None].expand_as(crops)
        content, gate = self.memory(torch.cat([crops, believed], 2)).chunk(2, 2)
        return torch.lerp(content.tanh(), crops, gate.sigmoid())
