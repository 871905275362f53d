"""How many photographs the joined views are learnt from."""

from __future__ import annotations

import math
from typing import NamedTuple

MOST_FOR_BASES = 256
MOST_MIXED = 4096
MOST_ALTERED, ALTERED_SHARE = 192, 1 / 3


class ViewSamples(NamedTuple):
    """The photographs that each step of the learning reads."""

    bases: int  # for the textures' directions
    mixed: int  # for the mixing of the features
    altered: int  # those of the mixed that are read again, as by another camera


def view_samples(photographs: int) -> ViewSamples:
    mixed = min(photographs, MOST_MIXED)
    altered = min(MOST_ALTERED, math.ceil(ALTERED_SHARE * mixed))
    return ViewSamples(min(photographs, MOST_FOR_BASES), mixed, altered)
