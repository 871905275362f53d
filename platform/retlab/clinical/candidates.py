"""What `fit` chooses among. Each candidate is some of one source encoder's features, which are computed once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from retlab.data.read_plan import Indices
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import JoinedNetwork
from retlab.encoders.readout import ReadOut
from retlab.stats.bootstrap import Floats


@dataclass(frozen=True)
class Candidate:
    """An encoder that the model could have."""

    name: str
    source: Encoder
    encoder: Encoder  # gives the source's `columns`, and no others
    columns: Indices
    shares: Floats  # for each of them, its share of the variance that the classifier sees; they sum to 1


def candidates_from(source: Encoder, offer_cls: bool) -> Iterator[Candidate]:
    """The simplest first, which wins a tie. `offer_cls` is for a source whose read-out the user didn't ask for."""
    network = source.model
    size = network.fit.size if isinstance(network, JoinedNetwork) else source.preprocessing.size
    name, width = f"{source.name}, {size} px", source.width
    if offer_cls and isinstance(network, ReadOut):
        plain = adapted(source, readout="cls")
        yield Candidate(f"{name}, cls", source, plain, np.arange(plain.width), _even(plain.width))
    is_unmixed = isinstance(network, JoinedNetwork) and network.mixing() is None
    shares = network.shares() if is_unmixed else _even(width)  # type: ignore[operator]
    yield Candidate(f"{name}, {source.readout}", source, source, np.arange(width), shares)


def _even(width: int) -> Floats:
    return np.full(width, 1 / width)
