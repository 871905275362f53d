"""The paired differences between an evaluation's encoders, with each one's seeds pooled.

    python scripts/seed_gains.py EVALUATION DATASET...

Encoders whose names differ only in the digit after `seed`, as seed0 and seed1, are seeds of one arm.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections import defaultdict

import pyarrow.compute as pc

from retlab.data.dataset import Dataset
from retlab.io.storage import Location
from retlab.replication.gains import Aurocs, Gains, aurocs

DRAWS = 2000


def main(evaluation: str, *folders: str) -> None:
    datasets = [Dataset.open(Location.of(folder)) for folder in folders]
    predictions = (Location.of(evaluation) / "predictions.parquet").read_table()
    seeds: dict[str, list[Aurocs]] = defaultdict(list)
    for name in predictions["encoder"].unique().to_pylist():
        own = predictions.filter(pc.field("encoder") == name)
        seeds[re.sub(r"seed\d", "seeds", name)].append(aurocs(own, {data.name: data for data in datasets}, DRAWS))

    arms = Gains(seeds)
    for earlier, later in itertools.combinations(seeds, 2):
        for key in seeds[later][0]:
            before, after = arms.of(earlier, key), arms.of(later, key)
            gain = after - before
            low, high = gain.interval()
            change = f"{before.value:.3f} to {after.value:.3f}\t{gain.value:+.3f} ({low:+.3f} to {high:+.3f})"
            print(f"{earlier} to {later}", *key, change, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
