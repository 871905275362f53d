"""The stages of the training stream, as plain functions on columns. `pipeline/data.py` runs them on Ray Data.

A row depends only on the seed, the epoch and the photograph, never on its batch or its worker.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retlab.config.settings import PretrainSettings
from retlab.data.augment import Transform, apply_transforms
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices, ReadPlan
from retlab.encoders.preprocessing import Preprocessing

Columns = dict[str, NDArray[Any]]
Stage = Callable[[Columns], Columns]  # from rows to further columns for them
SECOND = "second_"  # begins the names of the second augmentation's columns


@dataclass(frozen=True)
class Term:
    """An objective's place in one run. It holds nothing of torch's, since stages get it too."""

    name: str
    weight: float
    options: Mapping[str, Any]
    settings: PretrainSettings
    patch_size: int

    def generators(self, rows: Columns) -> list[np.random.Generator]:
        """For a stage's random draws: one for each row, and the same again when the run is resumed."""
        own, pairs = zlib.crc32(self.name.encode()), zip(rows["epoch"], rows["key"], strict=True)
        return [np.random.default_rng([self.settings.seed, epoch, key, own]) for epoch, key in pairs]


@dataclass(frozen=True)
class Stages:
    """Read, augment and score, for one run."""

    settings: PretrainSettings
    patch_size: int
    second_image: bool = False  # whether each photograph is augmented twice
    scorers: Mapping[str, Stage] = field(default_factory=dict)  # the objectives' own stages, by term

    def read(self, corpus: Corpus, epochs: Indices, photographs: Indices) -> Columns:
        """Decodes each photograph, and pads it to a square. `key` is the seed of its random draws."""
        square = Preprocessing(self.settings.model.image_size * self.settings.train.oversampling)
        images = [square.pixels(decode_stored(jpeg, square.size)) for jpeg in corpus.read(photographs)]
        keys = np.array(corpus.seeds(photographs))
        return {"photograph": photographs, "epoch": epochs, "key": keys, "image": np.stack(images)}

    def augment(self, rows: Columns) -> Columns:
        """Also draws `shuffled`, the patches in random order. The first ones are visible."""
        pairs = zip(rows["epoch"], rows["key"], strict=True)
        generators = [np.random.default_rng([self.settings.seed, epoch, key]) for epoch, key in pairs]
        columns = self._draw(rows["image"], generators)
        if self.second_image:
            columns |= {SECOND + name: column for name, column in self._draw(rows["image"], generators).items()}
        return rows | columns

    def score(self, rows: Columns) -> Columns:
        """Adds what the objectives want to know of each augmented image, such as its high-frequency patches."""
        for scorer in self.scorers.values():
            rows = rows | scorer(rows)
        return rows

    def in_this_process(self, corpus: Corpus, plan: ReadPlan, steps: range) -> Iterator[Columns]:
        """A lone worker's passes of these steps. On a thread of their own they would stall torch's."""
        per_pass = plan.batch_size // plan.accumulation
        for first in range(steps.start * plan.batch_size, steps.stop * plan.batch_size, per_pass):
            epochs, photographs = plan.share(np.arange(first, first + per_pass), rank=0, workers=1)
            yield self.score(self.augment(self.read(corpus, epochs, photographs)))

    def _draw(self, photographs: NDArray[np.uint8], generators: list[np.random.Generator]) -> Columns:
        """One augmentation of each photograph: as `image`, or as a `transform` that the trainer's device applies."""
        train, patches = self.settings.train, (self.settings.model.image_size // self.patch_size) ** 2
        transforms = [Transform.draw(random, self.settings.augment) for random in generators]
        shuffled = np.stack([random.permutation(patches) for random in generators])
        if train.views_on_device and not self.scorers:  # which would need the augmented image here
            numbers = [transform.as_numbers(photographs.shape[1]) for transform in transforms]
            return {"transform": np.stack(numbers), "shuffled": shuffled}
        return {"image": apply_transforms(photographs, transforms, train.oversampling), "shuffled": shuffled}
