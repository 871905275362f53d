"""What is kept in Ray's object store: values that many workers need, and a corpus that is on S3."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import ray

from retlab.cluster.plugins import send_plugins_by_value
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.data.shards import ROWS_PER_GROUP, for_each_shard, read_rows, shard_file
from retlab.io.storage import Location

Value = TypeVar("Value")
OBJECT_STORE_SHARE = 0.5  # the stream's batches need the rest


class Shared(Generic[Value]):
    """A value in Ray's object store, which each node fetches once. Until Ray runs, it stays in this process."""

    def __init__(self, value: Value) -> None:
        self._held = [value]
        self._reference: Any = None
        if ray.is_initialized():
            self.reference()

    def reference(self) -> Any:
        if self._held:
            send_plugins_by_value()
            self._reference = ray.put(self._held.pop())
        return self._reference

    def get(self) -> Value:
        value: Value = self._held[0] if self._held else ray.get(self._reference)
        return value


class _HeldShard(Shared[Any]):
    """Read as a `Location` is."""

    is_local = True

    @contextlib.contextmanager
    def open_for_parts(self) -> Iterator[Any]:
        yield pa.BufferReader(pa.py_buffer(self.get()))


@dataclass(frozen=True)
class _HeldCorpus(Corpus):
    held: Mapping[Location, Any] = field(default_factory=dict)

    def read(self, indices: Indices | Sequence[int], column: str = "image") -> list[Any]:
        files = [shard_file(self.folders[self.source[i]], self.shard[i]) for i in indices]
        places = [(self.held.get(file, file), int(self.row[i])) for file, i in zip(files, indices, strict=True)]
        return read_rows(places, column)


def held_in_memory(corpus: Corpus, reads: int) -> Corpus:
    """The same corpus, for a run that makes this many reads. Shuffled reads from S3 each fetch a group of eight.

    One that is too large for the nodes' memory stays on S3. From 16,385 photographs on, it is read in whole groups.
    """
    if all(folder.is_local for folder in corpus.folders):
        return corpus
    shard_folders = [shard_file(folder, 0).parent for folder in corpus.folders if not folder.is_local]
    sizes = {folder / entry.path: entry.size for folder in shard_folders for entry in folder.files()}
    shards = set(zip(corpus.source, corpus.shard, strict=True))
    used = {shard_file(corpus.folders[source], shard) for source, shard in shards}
    files = [file for file in sizes if file in used]

    smallest_store = min(node["Resources"]["object_store_memory"] for node in ray.nodes() if node["Alive"])
    fits = sum(sizes[file] for file in files) <= OBJECT_STORE_SHARE * smallest_store
    saves_fetching = reads * ROWS_PER_GROUP >= len(corpus)
    if not (files and fits and saves_fetching):
        return corpus
    held = for_each_shard(lambda file: _HeldShard(np.frombuffer(file.read_bytes(), np.uint8)), files, local=False)
    return _HeldCorpus(**vars(corpus), held=dict(zip(files, held, strict=True)))
