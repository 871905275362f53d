"""Photographs as a protocol sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.stats.bootstrap import Floats

Features = NDArray[np.floating]


@dataclass(frozen=True)
class Photographs:
    """Some photographs, without their labels. Each field has a row for each."""

    features: Features  # [N, D], or whatever the protocol's `inputs` made of them
    augmented: tuple[Features, ...] = ()  # the same of augmented copies. Only training photographs have them
    corpus: Corpus | None = None  # where the pixels are stored, for a protocol that reads them
    shifted: Mapping[str, Photographs] = field(default_factory=dict)  # by shift. Only tested photographs have them

    def take(self, rows: Indices) -> Photographs:
        return Photographs(self.features[rows], (), self.corpus and self.corpus.take(rows))

    def labelled(self, rows: Indices, targets: Floats, with_augmented: bool = False) -> Labelled:
        chosen = self.take(rows)
        augmented = tuple(features[rows] for features in self.augmented) if with_augmented else ()
        return Labelled(chosen.features, augmented, chosen.corpus, targets=targets[rows])


@dataclass(frozen=True, kw_only=True)
class Labelled(Photographs):
    """Training or validation photographs, with their labels."""

    targets: Floats  # [N, 1] class indices or numbers, or [N, labels] of 0, 1 and NaN for unknown


def at_rows(features: Features, rows: Indices, length: int) -> Features:
    """Some photographs' features, at their rows of a manifest of this length. The other rows are zero."""
    spread = np.zeros((length, features.shape[1]), np.float32)
    spread[rows] = features
    return spread
