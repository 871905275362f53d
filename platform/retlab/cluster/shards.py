"""Fetching a corpus from S3 once for a whole run, into Ray's object store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from retlab.cluster.tasks import Shared
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.data.shards import ROWS_PER_GROUP, for_each_shard, read_rows, shard_file
from retlab.io.storage import Location

OBJECT_STORE_SHARE = 0.5  # the stream's batches need the rest


class _HeldShard(Shared[Any]):
    """Read as a `Location` is."""

    is_local = True

    @contextlib.contextmanager
    def open_for_parts(self) -> Iterator[Any]:
        yield pa.BufferReader(pa.py_buffer(self.get()))


@dataclass(frozen=True)
class _HeldCorpus(Corpus):
    held: Mapping[Location, Any] = field(default_factory=dict)

    def read(self, indices: Indices) -> list[bytes]:
        files = [shard_file(self.folders[self.source[i]], self.shard[i]) for i in indices]
        return read_rows(
            [(self.held.get(file, file), int(self.row[i])) for file, i in zip(files, indices, strict=True)]
        )


def held_in_memory(corpus: Corpus, reads: int) -> Corpus:
    """The same corpus, for a run that makes this many reads. Shuffled reads from S3 each fetch a group of eight.

    One that is too large for the nodes' memory stays on S3. From 16,385 photographs on, it is read in whole groups.
    """
    if all(folder.is_local for folder in corpus.folders):
        return corpus
    sizes = {
        shard_file(folder, 0).parent / entry.path: entry.size
        for folder in corpus.folders
        if not folder.is_local
        for entry in shard_file(folder, 0).parent.files()
    }
    used = {
        shard_file(corpus.folders[source], shard)
        for source, shard in set(zip(corpus.source, corpus.shard, strict=True))
    }
    files = [file for file in sizes if file in used]
    room = OBJECT_STORE_SHARE * min(node["Resources"]["object_store_memory"] for node in ray.nodes() if node["Alive"])
    if not files or reads * ROWS_PER_GROUP < len(corpus) or sum(sizes[file] for file in files) > room:
        return corpus
    held = for_each_shard(lambda file: _HeldShard(np.frombuffer(file.read_bytes(), np.uint8)), files, local=False)
    return _HeldCorpus(**vars(corpus), held=dict(zip(files, held, strict=True)))
