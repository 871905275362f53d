"""Patch tokens, kept in a file for each photograph, so that memory holds only those in use."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from retlab.data.read_plan import Indices
from retlab.data.shards import for_each_shard
from retlab.errors import RetlabError
from retlab.io.storage import Location


@dataclass(frozen=True)
class StoredTokens:
    """Stands where features do. Indexing it chooses photographs, and reads nothing."""

    folder: Location
    fingerprints: NDArray[np.bytes_]

    def __len__(self) -> int:
        return len(self.fingerprints)

    def __getitem__(self, rows: Indices) -> StoredTokens:
        return replace(self, fingerprints=self.fingerprints[rows])

    def read(self, index: int) -> NDArray[np.float16]:
        """[h, w, channels]."""
        try:
            return np.asarray(np.load(io.BytesIO(self._file(index).read_bytes()), allow_pickle=False))
        except (ValueError, EOFError) as error:
            raise RetlabError(f"{self._file(index)} is damaged. Delete it, and repeat the command.") from error

    def read_all(self) -> NDArray[np.float16]:
        """[N, h, w, channels]."""
        return np.stack(for_each_shard(self.read, range(len(self)), self.folder.is_local))

    def write(self, index: int, tokens: NDArray[np.floating]) -> None:
        most = np.finfo(np.float16).max
        np.save(content := io.BytesIO(), np.ascontiguousarray(tokens.clip(-most, most), np.float16))
        self._file(index).write_bytes(content.getvalue())

    def missing(self) -> Indices:
        """The first of each set of equal photographs that has no file."""
        names, first = set(self.folder.names()), np.sort(np.unique(self.fingerprints, return_index=True)[1])
        return np.array([index for index in first if self._file(index).name not in names], np.int64)

    def _file(self, index: int) -> Location:
        return self.folder / f"{self.fingerprints[index].decode()}.npy"
