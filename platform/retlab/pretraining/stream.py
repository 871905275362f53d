"""The stages of the training stream, as plain functions on columns: read and decode, augment, score.

A row depends only on the seed, the epoch and the photograph, never on its batch or its worker.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retlab.config.settings import PretrainSettings
from retlab.data.augment import View, apply_views
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices
from retlab.encoders.preprocessing import Preprocessing
from retlab.frequency.scores import token_scores, top_tokens

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ViewStages:
    settings: PretrainSettings
    patch_size: int

    def decode(self, corpus: Corpus, epochs: Indices, photographs: Indices) -> Columns:
        square = Preprocessing(self.settings.model.image_size * self.settings.train.oversampling)
        return {
            "photograph": photographs,
            "epoch": epochs,
            "key": np.array(corpus.seeds(photographs)),
            "image": np.stack([square.pixels(decode_stored(jpeg, square.size)) for jpeg in corpus.read(photographs)]),
        }

    def augment(self, rows: Columns) -> Columns:
        """Also draws `shuffled`, the patches in random order. The first ones are visible.

        With `train.views_on_device`, each view is only drawn, and the trainer applies it.
        """
        patches = (self.settings.model.image_size // self.patch_size) ** 2
        views, shuffled = [], []
        for epoch, key in zip(rows["epoch"], rows["key"], strict=True):
            random = np.random.default_rng([self.settings.seed, epoch, key])
            views.append(View.draw(random, self.settings.augment))
            shuffled.append(random.permutation(patches))
        if self.settings.train.views_on_device:
            return rows | {"view": np.stack([view.as_numbers() for view in views]), "shuffled": np.stack(shuffled)}
        images = apply_views(rows["image"], views, self.settings.train.oversampling)
        return rows | {"image": images, "shuffled": np.stack(shuffled)}

    @property
    def scores_here(self) -> bool:
        return self.settings.loss.hmi_weight > 0 and not self.settings.train.views_on_device

    def score(self, rows: Columns) -> Columns:
        scores = token_scores(rows["image"], self.patch_size, self.settings.frequency)
        return rows | {"high_frequency": top_tokens(scores, self.settings.frequency.ratio)}
