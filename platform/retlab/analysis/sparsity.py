"""The share of each image's pixels above a reference set's 75th percentile of high-frequency magnitude (figure 1)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from retlab.config.settings import FrequencySettings
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices
from retlab.encoders.preprocessing import Preprocessing
from retlab.frequency.filters import REFERENCE_SIZE
from retlab.frequency.scores import high_frequency_map
from retlab.stats.bootstrap import Floats

QUANTILE = 0.75
EDGES = np.r_[0, np.geomspace(1e-7, 10, 8192)]  # each 0.2% above the last
CENTRE = Preprocessing(REFERENCE_SIZE, "crop")  # padding would count as smooth pixels


def histogram(corpus: Corpus, settings: FrequencySettings, rows: Indices, _: torch.device) -> NDArray[np.int64]:
    return np.asarray(sum(np.histogram(magnitudes, EDGES)[0] for magnitudes in _maps(corpus, settings, rows)))


def threshold(counts: NDArray[np.int64]) -> float:
    return float(np.interp(QUANTILE * counts.sum(), np.r_[0, counts.cumsum()], EDGES))


def shares(corpus: Corpus, settings: FrequencySettings, above: float, rows: Indices, _: torch.device) -> Floats:
    return np.array([np.mean(magnitudes > above) for magnitudes in _maps(corpus, settings, rows)])


def _maps(corpus: Corpus, settings: FrequencySettings, rows: Indices) -> Iterator[NDArray[np.float32]]:
    for jpeg in corpus.read(rows):
        yield high_frequency_map(CENTRE.pixels(decode_stored(jpeg)), settings)
