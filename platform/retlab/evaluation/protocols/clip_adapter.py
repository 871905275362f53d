"""`--protocol clip-adapter`."""

from __future__ import annotations

from torch import Tensor, nn

from retlab.evaluation.descent import FeatureNetwork
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols.adapter import Adapter, unit_features


class ClipAdapter(Adapter):
    """CLIP-Adapter (Gao et al. 2021): a bottleneck changes the image's features, before the zero-shot classifier."""

    name, title, action = "clip-adapter", "CLIP-Adapter", "CLIP-Adapter on"

    def network(self, train: Labelled, validation: Labelled) -> FeatureNetwork:
        return _Residual(self)


class _Residual(FeatureNetwork):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter, self.share, width = adapter, adapter.settings.adapters.clip_weight, adapter.classes.shape[1]
        narrow = max(1, width // 4)
        self.mlp = nn.Sequential(nn.Linear(width, narrow, False), nn.ReLU(), nn.Linear(narrow, width, False), nn.ReLU())

    def forward(self, photographs: Photographs) -> Tensor:
        features = unit_features(photographs)
        return self.adapter.zero_shot(self.share * self.mlp(features) + (1 - self.share) * features)
