"""What `fit` chooses among. Each candidate is some of one source encoder's features, which are computed once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
    if type(source.model) is JoinedNetwork:  # textures are too wide to offer unmixed
        yield from _joined(source, source.model)
        return
    name, width = f"{source.name}, {source.preprocessing.size} px", source.width
    if offer_cls and isinstance(source.model, ReadOut):
        plain = adapted(source, readout="cls")
        yield Candidate(f"{name}, cls", source, plain, np.arange(plain.width), _even(plain.width))
    yield Candidate(f"{name}, {source.readout}", source, source, np.arange(width), _even(width))


def _joined(given: Encoder, network: JoinedNetwork) -> Iterator[Candidate]:
    source = replace(given, model=JoinedNetwork(network.whole, network.fit, network.disc, network.lesions))  # unmixed
    name, widths = f"{source.name}, {network.fit.size} px", network.widths()
    columns = dict(zip(widths, np.split(np.arange(sum(widths.values())), np.cumsum([*widths.values()])), strict=False))
    for disc in dict.fromkeys((False, network.disc)):
        for lesions in dict.fromkeys((None, network.lesions)):
            part = JoinedNetwork(network.whole, network.fit, disc, lesions)
            encoder, (_, *others) = replace(source, model=part), part.widths()
            if not others:
                usual = int(source.backbone.num_features)  # type: ignore[arg-type]
                yield Candidate(f"{name}, cls", source, encoder, columns["whole"], (columns["whole"] < usual) / usual)
            own = np.concatenate([columns[view] for view in part.widths()])
            yield Candidate(f"{name}, {' + '.join([network.whole.name, *others])}", source, encoder, own, part.shares())


def _even(width: int) -> Floats:
    return np.full(width, 1 / width)
