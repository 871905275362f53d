"""Features, cached by weights, preprocessing and photograph."""

from __future__ import annotations

import functools
import time
import uuid
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload
from retlab.config.features import EncoderOptions, FeatureSettings
from retlab.config.section import Device, FeaturePrecision
from retlab.data.alterations import Alteration
from retlab.data.augment import Augmentation
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import as_given, load_encoder
from retlab.encoders.names import split_options
from retlab.encoders.precision import choose_dtype
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import RetlabError, StorageError, UserError
from retlab.io import workspace
from retlab.io.records import fingerprint
from retlab.io.storage import Location, PathLike
from retlab.reports.terminal import say
from retlab.workflows.feature_precision import plain_precision

EncoderLike = PathLike | Encoder
Features = NDArray[np.float32]
ROWS_PER_CACHE_FILE, SECONDS_PER_CACHE_FILE = 1024, 30  # a killed job loses at most these


def as_encoder(given: EncoderLike, settings: FeatureSettings) -> Encoder:
    """Options that follow an encoder's name come before the settings, which are for all."""
    options = settings.model_dump(include=set(EncoderOptions.model_fields), exclude_none=True)
    if isinstance(given, Encoder):
        # It may have been trained since it was loaded, so models store its weights.
        encoder, name = adapted(as_given(given), **options), given.origin.loaded_as
        storable = isinstance(encoder, TimmEncoder) and encoder.projection is None
        encoder.origin = replace(encoder.origin, loaded_as=None if storable or not name else name | options)
    else:
        encoder = load_encoder(given, **options | split_options(given)[1])
    if settings.projected and encoder.projection is not None and encoder.readout != "cls":
        raise UserError(f"The projection of '{encoder.name}' takes no read-out. Leave features.projected unset.")
    return encoder


def features_of(
    cluster: Cluster,
    encoder: Encoder,
    corpus: Corpus,
    device: Device = "auto",
    precision: FeaturePrecision = "auto",
    augmentation: Alteration | None = None,
) -> Features:
    """[photographs, D], in the corpus's order. Only what the cache lacks is computed."""
    key = fingerprint([encoder.fingerprint, repr(augmentation)]) if augmentation else encoder.fingerprint
    known = _read_cache(_cache(key, precision), corpus.fingerprint)
    if (settled := plain_precision(cluster, device, precision)) != precision:
        known |= _read_cache(_cache(key, settled), corpus.fingerprint)
    missing = corpus.take(np.flatnonzero([digest not in known for digest in corpus.fingerprint])).distinct()
    if len(missing):
        if known:
            say(f"The features of {len(known)} photographs are in the cache.")
        known |= _embed_into_cache(cluster, encoder, missing, device, settled, augmentation, key)
    return np.stack([known[digest] for digest in corpus.fingerprint])


def remember_features(weights: str, precision: FeaturePrecision, corpus: Corpus, features: Features) -> None:
    """Add those that the cache lacks. Another batch gives other last bits, and a resumed run must read what it did."""
    known = _read_cache(_cache(weights, precision), corpus.fingerprint)
    new = np.flatnonzero([digest not in known for digest in corpus.fingerprint])
    if len(new):
        _write_cache(weights, precision, corpus.fingerprint[new].tolist(), features[new])


def feature_column(features: Features) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(features.reshape(-1), features.shape[1])


def _embed_into_cache(
    cluster: Cluster,
    encoder: Encoder,
    corpus: Corpus,
    device: Device,
    precision: FeaturePrecision,
    augmentation: Alteration | None,
    key: str,
) -> dict[bytes, Features]:
    """Each photograph's features, by its fingerprint. They are saved as they come."""
    in_stored_order = corpus.take(np.lexsort([corpus.row, corpus.shard, corpus.source]))
    work = functools.partial(_embed, encoder.image_side(), in_stored_order, precision, augmentation)
    change = f"augmentation {augmentation.number}" if isinstance(augmentation, Augmentation) else augmentation
    title = f"Embedding {change} with {encoder.name}" if change else f"Embedding with {encoder.name}"
    found: dict[bytes, Features] = {}
    unsaved: list[bytes] = []
    saved_at = time.monotonic()
    for rows, features in map_rows(cluster, work, Workload("embedding", len(corpus), device), title):
        digests = in_stored_order.fingerprint[rows].tolist()
        found.update(zip(digests, features, strict=True))
        unsaved += digests
        is_due = len(unsaved) >= ROWS_PER_CACHE_FILE or time.monotonic() - saved_at > SECONDS_PER_CACHE_FILE
        if is_due or len(found) == len(corpus):
            _write_cache(key, precision, unsaved, np.stack([found[digest] for digest in unsaved]))
            unsaved, saved_at = [], time.monotonic()
    return found


def _embed(
    encoder: Encoder,
    corpus: Corpus,
    precision: FeaturePrecision,
    augmentation: Any,
    rows: Indices,
    device: torch.device,
) -> Features:
    encoder.model.to(device)
    features = encoder.embed_stored(corpus, rows, choose_dtype(precision, device), augmentation)
    if not np.isfinite(features).all():
        raise RetlabError(f"{encoder.name} gives features that aren't finite. Check its weights, or use float32.")
    return features


def _cache(weights: str, precision: FeaturePrecision) -> Location:
    return workspace.cache_folder() / f"features/{weights}-{precision}"


def _write_cache(weights: str, precision: FeaturePrecision, fingerprints: list[bytes], features: Features) -> None:
    table = pa.table({"fingerprint": fingerprints, "features": feature_column(features)})
    (_cache(weights, precision) / f"{uuid.uuid4().hex}.parquet").write_table(table)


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
        except StorageError:
            raise
        except RetlabError:
            continue  # a damaged file's features are computed again
        known |= {
            digest: row
            for digest, row in zip(digests, values.reshape(len(digests), -1), strict=True)
            if digest in needed
        }
    return known
