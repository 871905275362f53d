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
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import RetlabError
from retlab.reports.terminal import progress_bar
from retlab.stages.cluster import Cluster, explained_failures
from retlab.storage import Location

Features = NDArray[np.float32]
ROWS_PER_BLOCK = {"cpu": 64, "cuda": 512}
ROWS_PER_CACHE_FILE = 1024  # a killed job loses at most these
THREADS_PER_CPU_ACTOR = 4


def features_of(
    cluster: Cluster, encoder: Encoder, corpus: Corpus, device: Device = "auto", precision: Precision = "auto"
) -> Features:
    """[photographs, D], in the corpus's order. Only what the cache lacks is computed."""
    known = _read_cache(_cache(encoder.fingerprint, precision), corpus.fingerprint)
    missing = corpus.take(np.flatnonzero([digest not in known for digest in corpus.fingerprint])).distinct()
    if len(missing):
        missing = missing.take(np.lexsort([missing.row, missing.shard, missing.source]))
        known |= _compute(cluster, encoder, missing, device, precision)
    return np.stack([known[digest] for digest in corpus.fingerprint])


def remember_features(weights: str, precision: Precision, fingerprints: list[bytes], features: Features) -> None:
    table = pa.table({"fingerprint": fingerprints, "features": feature_column(features)})
    (_cache(weights, precision) / f"{uuid.uuid4().hex}.parquet").write_table(table)


def feature_column(features: Features) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(features.reshape(-1), features.shape[1])


class _Embedder:
    def __init__(self, shared: list[Any], device: str, precision: Precision, threads: int) -> None:
        torch.set_num_threads(threads)
        self.encoder, self.corpus = ray.get(shared)
        self.encoder.model.to(device)
        self.dtype = choose_dtype(precision, torch.device(device))

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        return {"row": block["row"], "features": self.encoder.embed_stored(self.corpus, block["row"], self.dtype)}


def _compute(
    cluster: Cluster, encoder: Encoder, corpus: Corpus, device: Device, precision: Precision
) -> dict[bytes, Features]:
    capacity = cluster.capacity()
    kind = "cuda" if capacity.uses_gpu(device) else "cpu"
    blocks = -(-len(corpus) // ROWS_PER_BLOCK[kind])
    threads = 1 if kind == "cuda" else min(THREADS_PER_CPU_ACTOR, capacity.cores, max(n.cpus for n in capacity.nodes))
    actors = capacity.gpus if kind == "cuda" else min(capacity.cores // threads, capacity.room_for(threads, 0))
    image_side = Encoder(encoder.name, encoder.model, encoder.preprocessing)
    found: dict[bytes, Features] = {}
    unsaved: list[bytes] = []
    with progress_bar(f"Embedding with {encoder.name}", len(corpus)) as advance, explained_failures():
        cluster.connect()
        work = [pa.table({"row": rows}) for rows in np.array_split(np.arange(len(corpus)), blocks)]
        embedded = ray.data.from_blocks(work).map_batches(
            _Embedder,
            fn_constructor_args=([ray.put(image_side), ray.put(corpus)], kind, precision, threads),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(actors, blocks)),
            num_cpus=threads,
            num_gpus=int(kind == "cuda"),
            # Restarts make Ray print a false alarm, and only a cluster has nodes to lose.
            max_restarts=0 if capacity.local_cores else -1,
        )
        for block in embedded.iter_batches(batch_size=None, prefetch_batches=0):
            if not np.isfinite(block["features"]).all():
                raise RetlabError(
                    f"{encoder.name} gives features that aren't finite. Check its weights, or use float32."
                )
            digests = corpus.fingerprint[block["row"]].tolist()
            found.update(zip(digests, np.array(block["features"]), strict=True))
            unsaved += digests
            if len(unsaved) >= ROWS_PER_CACHE_FILE or len(found) == len(corpus):
                remember_features(encoder.fingerprint, precision, unsaved, np.stack([found[key] for key in unsaved]))
                unsaved = []
            advance(len(found), "")
    return found


def _cache(weights: str, precision: Precision) -> Location:
    return workspace.cache_folder() / f"features/{weights}-{precision}"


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
