"""Paired gains of an evaluation's encoders, with seeds pooled: `python seed_gains.py EVALUATION DATASET...`.

The first encoder is the start. Encoders whose names differ only in a last digit, as seed0 and seed1, are one arm.
"""

import re
import sys
from collections import defaultdict

import pyarrow.compute as pc

from retlab.data.dataset import Dataset
from retlab.io.storage import Location
from retlab.replication.arms import START
from retlab.replication.gains import Gains, aurocs

DRAWS = 2000


def main(evaluation, *folders):
    datasets = {one.name: one for one in (Dataset.open(Location.of(folder)) for folder in folders)}
    predictions, arms = (Location.of(evaluation) / "predictions.parquet").read_table(), defaultdict(list)
    for number, name in enumerate(predictions["encoder"].unique().to_pylist()):
        own = aurocs(predictions.filter(pc.field("encoder") == name), datasets, DRAWS)
        arms[re.sub(r"\d$", "", name) if number else START].append(own)
    for row in Gains(arms).rows():
        print(*(f"{value:.3f}" if isinstance(value, float) else value for value in row.values()), sep="\t")
    for arm in [*arms][1:-1]:
        for key in arms[arm][0]:
            gain = Gains(arms).of([*arms][-1], key) - Gains(arms).of(arm, key)
            print("last minus", arm, *key, *(f"{value:+.3f}" for value in (gain.value, *gain.interval())), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
