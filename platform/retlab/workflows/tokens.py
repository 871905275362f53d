"""Patch tokens, cached by weights, preprocessing and photograph. Whoever computes them writes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload
from retlab.cluster.shared_storage import require_shared
from retlab.config.features import FeatureSettings
from retlab.data.alterations import Alteration
from retlab.data.annotations import read_annotated, view_fingerprints
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.inference import Inference
from retlab.encoders.precision import choose_dtype
from retlab.encoders.tokens import tokens_and_features
from retlab.errors import RetlabError
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_heads.networks import WindowedEncoder
from retlab.evaluation.tokens import StoredTokens
from retlab.io import workspace
from retlab.io.records import fingerprint
from retlab.workflows.features import Features, remember_features

# For each photograph, its tokens [channels, h, w], and its usual features where they cost nothing more.
TokenStream = Iterable[tuple[Tensor, Tensor | None]]
TokenReader = Callable[[Encoder, Corpus, Indices], TokenStream]


def tokens_of(
    cluster: Cluster,
    encoder: Encoder,
    corpus: Corpus,
    rows: Indices,
    settings: FeatureSettings,
    augmentation: Alteration | None = None,
) -> StoredTokens:
    """The last block's tokens. The result has a row for each of the corpus's, and only `rows` can be read."""
    read = functools.partial(_whole, augmentation)
    return _cached(cluster, encoder, corpus, rows, settings, read, repr(augmentation))


def token_maps_of(
    cluster: Cluster, encoder: Encoder, corpus: Corpus, rows: Indices, settings: FeatureSettings, canvas: Canvas
) -> StoredTokens:
    """The same for segmentation: several blocks' tokens, all over the canvas."""
    corpus = replace(corpus, fingerprint=view_fingerprints(corpus, rows))  # the field decides what lies on the canvas
    return _cached(cluster, encoder, corpus, rows, settings, functools.partial(_in_windows, canvas), repr(canvas))


def _cached(
    cluster: Cluster,
    encoder: Encoder,
    corpus: Corpus,
    rows: Indices,
    settings: FeatureSettings,
    read: TokenReader,
    key: str,
) -> StoredTokens:
    encoder = vit_alone(encoder, "patch tokens")
    folder = workspace.cache_folder() / f"tokens/{fingerprint([encoder.fingerprint, key])}-{settings.precision}"
    require_shared(cluster, writes=[folder])
    stored = StoredTokens(folder, corpus.fingerprint)
    if len(missing := rows[stored[rows].missing()]):
        work = functools.partial(_store, read, encoder.image_side(), corpus.take(missing), stored[missing], settings)
        workload = Workload("embedding", len(missing), settings.device)
        blocks = map_rows(cluster, work, workload, f"Patch tokens of {encoder.name}")
        if features := {missing[place]: values for _, block in blocks for place, values in block.items()}:
            embedded = corpus.take(np.array(list(features)))
            remember_features(encoder.fingerprint, settings.precision, embedded, np.stack(list(features.values())))
    return stored


@torch.inference_mode()
def _store(
    read: TokenReader,
    encoder: Encoder,
    corpus: Corpus,
    stored: StoredTokens,
    settings: FeatureSettings,
    rows: Indices,
    device: torch.device,
) -> dict[int, Features]:
    encoder.model.to(device)
    embedded: dict[int, Features] = {}
    with Inference(encoder.model, device, choose_dtype(settings.precision, device)).on_this_thread():
        for row, (tokens, features) in zip(rows, read(encoder, corpus, rows), strict=True):
            if not tokens.isfinite().all():
                raise RetlabError(f"{encoder.name} gives tokens that aren't finite. Check its weights, or use float32.")
            stored.write(row, tokens.permute(1, 2, 0).float().cpu().numpy())
            if features is not None:
                embedded[int(row)] = features.float().cpu().numpy().copy()
    return embedded


def _whole(augmentation: Any, encoder: Encoder, corpus: Corpus, rows: Indices) -> TokenStream:
    for batch in encoder.batches(rows):
        pixels = torch.tensor(encoder.stored_pixels(corpus, batch, augmentation), device=encoder.device)
        tokens, features = tokens_and_features(encoder, encoder.normalise(pixels))
        for place, own_tokens in enumerate(tokens):
            yield own_tokens, None if features is None or augmentation else features[place]


def _in_windows(canvas: Canvas, encoder: Encoder, corpus: Corpus, rows: Indices) -> TokenStream:
    windowed = WindowedEncoder(encoder).to(encoder.device)
    for row in rows:
        image, field, _ = read_annotated(corpus, row, ())
        yield windowed(canvas.place(field).photograph(image).to(encoder.device))[0], None
