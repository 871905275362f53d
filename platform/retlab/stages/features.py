"""Features on a Ray Data actor pool, cached by weights, preprocessing and photograph."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch
from numpy.typing import NDArray

from retlab import workspace
from retlab.config.settings import Device, Precision
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import RetlabError
from retlab.reports.terminal import progress_bar
from retlab.stages.cluster import Cluster, explained_failures
from retlab.storage import Location

Features = NDArray[np.float32]
BATCH_SIZES = {"cpu": 16, "cuda": 128}
ROWS_PER_CACHE_FILE = 1024  # a killed job loses at most these
THREADS_PER_CPU_ACTOR = 4


def features_of(
    cluster: Cluster, encoder: Encoder, corpus: Corpus, device: Device = "auto", precision: Precision = "auto"
) -> Features:
    """[photographs, D], in the corpus's order. Only what the cache lacks is computed."""
    cache = workspace.cache_folder() / f"features/{encoder.fingerprint}-{precision}"
    known = _read_cache(cache, corpus.fingerprint)
    missing = corpus.take(np.flatnonzero([digest not in known for digest in corpus.fingerprint])).distinct()
    if len(missing):
        missing = missing.take(np.lexsort([missing.row, missing.shard, missing.source]))
        known |= _compute(cluster, encoder, missing, cache, device, precision)
    return np.stack([known[digest] for digest in corpus.fingerprint])


def feature_column(features: Features) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(features.reshape(-1), features.shape[1])


class _Embedder:
    def __init__(self, shared: list[Any], device: str, precision: Precision, threads: int) -> None:
        torch.set_num_threads(threads)
        self.encoder, self.corpus = ray.get(shared)
        self.encoder.model.to(device)
        self.dtype = choose_dtype(precision, torch.device(device))
        self.batch_size = BATCH_SIZES[device]

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        fit = self.encoder.preprocessing.pixels
        pixels = np.stack([fit(decode_stored(jpeg)) for jpeg in self.corpus.read(rows["id"])])
        batches = np.split(pixels, range(self.batch_size, len(pixels), self.batch_size))
        return {
            "id": rows["id"],
            "features": np.concatenate([self.encoder.embed_pixels(b, self.dtype) for b in batches]),
        }


def _compute(
    cluster: Cluster, encoder: Encoder, corpus: Corpus, cache: Location, device: Device, precision: Precision
) -> dict[bytes, Features]:
    capacity = cluster.capacity()
    kind = "cuda" if capacity.uses_gpu(device) else "cpu"
    blocks = -(-len(corpus) // (4 * BATCH_SIZES[kind]))
    if kind == "cuda":
        threads, room = 1, capacity.gpus
    else:
        usable = max(1, min(capacity.cores, capacity.cpus - 1))  # one CPU hands out the work
        threads = min(THREADS_PER_CPU_ACTOR, usable, max(node.cpus for node in capacity.nodes))
        room = min(usable // threads, capacity.room_for(threads, 0))
    found: dict[bytes, Features] = {}
    unsaved: list[bytes] = []
    with progress_bar(f"Embedding with {encoder.name}", len(corpus)) as advance, explained_failures():
        cluster.connect()
        embedded = ray.data.from_numpy(np.array_split(np.arange(len(corpus)), blocks)).rename_columns({"data": "id"})
        embedded = embedded.map_batches(
            _Embedder,
            fn_constructor_args=([ray.put(encoder), ray.put(corpus)], kind, precision, threads),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(room, blocks)),
            num_cpus=threads,
            num_gpus=int(kind == "cuda"),
            # Restarts make Ray print a false alarm, and only a cluster has nodes to lose.
            max_restarts=0 if capacity.local_cores else -1,
        )
        for rows in embedded.iter_batches(batch_size=None, prefetch_batches=0):
            if not np.isfinite(rows["features"]).all():
                raise RetlabError(
                    f"{encoder.name} gives features that aren't finite. Check its weights, or use float32."
                )
            digests = corpus.fingerprint[rows["id"]].tolist()
            found.update(zip(digests, np.array(rows["features"]), strict=True))
            unsaved += digests
            if len(unsaved) >= ROWS_PER_CACHE_FILE or len(found) == len(corpus):
                table = {"fingerprint": unsaved, "features": feature_column(np.stack([found[d] for d in unsaved]))}
                (cache / f"{uuid.uuid4().hex}.parquet").write_table(pa.table(table))
                unsaved = []
            advance(len(found), "")
    return found


def _read_cache(cache: Location, wanted: NDArray[np.bytes_]) -> dict[bytes, Features]:
    known: dict[bytes, Features] = {}
    needed = set(wanted.tolist())
    for entry in cache.files():
        if not entry.path.endswith(".parquet"):
            continue
        file = cache / entry.path
        try:
            digests = file.read_table(["fingerprint"])["fingerprint"].to_pylist()
            if needed.isdisjoint(digests):
                continue
            values = file.read_table(["features"])["features"].combine_chunks().flatten().to_numpy()
        except RetlabError:
            continue  # a damaged file's features are computed again
        known |= {
            digest: row
            for digest, row in zip(digests, values.reshape(len(digests), -1), strict=True)
            if digest in needed
        }
    return known
