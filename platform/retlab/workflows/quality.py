"""The gradability of a dataset's photographs."""

from __future__ import annotations

import numpy as np

from retlab.cluster.connection import Cluster
from retlab.cluster.mapping import map_calls
from retlab.cluster.placement import Workload
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.quality import Quality, measure_quality
from retlab.reports.terminal import progress_bar

ROWS_PER_TASK = 64


def quality_of(cluster: Cluster, corpus: Corpus) -> list[Quality]:
    stored = np.lexsort([corpus.row, corpus.shard, corpus.source])  # so that each row group is read once
    blocks = np.split(stored, range(ROWS_PER_TASK, len(stored), ROWS_PER_TASK))
    measured = map_calls(cluster, _measure, ((corpus.take(rows),) for rows in blocks), Workload("stored", len(corpus)))
    found: dict[int, Quality] = {}
    with progress_bar("Checking gradability", len(corpus)) as advance:
        for rows, qualities in zip(blocks, measured, strict=True):
            found.update(zip(rows.tolist(), qualities, strict=True))
            advance(len(found), "")
    return [found[row] for row in range(len(corpus))]


def _measure(corpus: Corpus) -> list[Quality]:
    return [measure_quality(decode_stored(stored)) for stored in corpus.read(np.arange(len(corpus)))]
