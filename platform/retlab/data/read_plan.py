"""Which photograph each worker sees at each step, as a pure function of the seed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Above this many photographs, those of one Parquet row group are shuffled as a unit, so that each group is
# fetched once an epoch. `prepare` fills the groups at random.
EXACT_SHUFFLE_LIMIT = 16_384


@dataclass(frozen=True)
class ReadPlan:
    """Each epoch is a new permutation, cut into batches. The remainder, less than a batch, waits for another epoch."""

    row_groups: Indices  # [photographs]: equal for photographs that are stored together
    seed: int
    batch_size: int
    accumulation: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return len(self.row_groups) // self.batch_size

    def epoch_order(self, epoch: int) -> Indices:
        random = np.random.default_rng([self.seed, epoch])
        if len(self.row_groups) <= EXACT_SHUFFLE_LIMIT:
            return random.permutation(len(self.row_groups))
        return np.argsort(random.permutation(self.row_groups.max() + 1)[self.row_groups], kind="stable")

    def share(self, positions: Indices, rank: int, workers: int) -> tuple[Indices, Indices]:
        """The epoch and the photograph at given positions of one worker's stream.

        A batch is cut into passes first and among workers second, so that a pass holds the same
        photographs, and so the same negatives, for any number of workers.
        """
        per_pass = self.batch_size // self.accumulation
        per_worker = per_pass // workers
        passes, offsets = np.divmod(positions, per_worker)
        overall = passes * per_pass + rank * per_worker + offsets
        epochs, places = np.divmod(overall, self.steps_per_epoch * self.batch_size)
        photographs = np.empty_like(places)
        for epoch in np.unique(epochs):
            photographs[epochs == epoch] = self.epoch_order(int(epoch))[places[epochs == epoch]]
        return epochs, photographs

    def photographs_used(self, steps: int) -> Indices:
        """All the photographs that a run of this length reads."""
        used = np.zeros(len(self.row_groups), bool)
        for first in range(0, steps, self.steps_per_epoch):
            count = min(steps - first, self.steps_per_epoch) * self.batch_size
            used[self.epoch_order(first // self.steps_per_epoch)[:count]] = True
        return np.flatnonzero(used)
