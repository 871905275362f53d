"""Photographs chosen from one or more datasets: where each is stored, without its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.data.shards import MAX_ROWS_PER_SHARD, ROWS_PER_GROUP, read_rows, shard_file
from retlab.io.storage import Location


@dataclass(frozen=True)
class Corpus:
    """Only NumPy arrays grow with it, so Ray's processes share one copy."""

    folders: tuple[Location, ...]
    source: Indices  # [photographs], into `folders`
    shard: Indices
    row: Indices
    fingerprint: NDArray[np.bytes_]

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> Corpus:
        return cls(
            folders=tuple(dataset.folder for dataset in datasets),
            source=np.repeat(np.arange(len(datasets)), [len(dataset.manifest) for dataset in datasets]),
            shard=manifest_column(datasets, "shard").astype(np.int64),
            row=manifest_column(datasets, "row").astype(np.int64),
            fingerprint=manifest_column(datasets, "fingerprint").astype(np.bytes_),
        )

    def __len__(self) -> int:
        return len(self.row)

    def take(self, indices: Indices) -> Corpus:
        return Corpus(
            self.folders, self.source[indices], self.shard[indices], self.row[indices], self.fingerprint[indices]
        )

    def distinct(self) -> Corpus:
        """The first of each set of equal images."""
        return self.take(np.sort(np.unique(self.fingerprint, return_index=True)[1]))

    def seeds(self, indices: Indices) -> list[int]:
        """From each photograph's fingerprint, so that its random draws don't depend on its place."""
        return [int(digest[:15], 16) for digest in self.fingerprint[indices]]

    def row_groups(self) -> Indices:
        place = (self.source * (self.shard.max() + 1) + self.shard) * MAX_ROWS_PER_SHARD + self.row
        return np.unique(place // ROWS_PER_GROUP, return_inverse=True)[1]

    def read(self, indices: Indices | Sequence[int], column: str = "image") -> list[Any]:
        """These photographs' stored JPEGs, or their cells in another column of the shards."""
        places = [(shard_file(self.folders[self.source[i]], self.shard[i]), int(self.row[i])) for i in indices]
        return read_rows(places, column)


def manifest_column(datasets: Sequence[Dataset], name: str) -> NDArray[Any]:
    """For the datasets' photographs in turn."""
    return np.concatenate([dataset.manifest[name].to_numpy() for dataset in datasets])
