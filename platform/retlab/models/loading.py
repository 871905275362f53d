"""Opening a model's folder, and checking that its encoder is the one that it was fitted on."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from retlab.encoders.adapting import adapted, has_settable_pooling
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import as_given, load_encoder
from retlab.encoders.names import is_name
from retlab.encoders.weights import load_strictly, read_tensors
from retlab.errors import UserError, first_line
from retlab.evaluation.probe import Features, Head
from retlab.io.storage import Location, PathLike
from retlab.models.folders import ENCODER, HEAD, PATTERN, TUNED, pattern_features
from retlab.models.manifest import EncoderEntry, SegmenterManifest, read_manifest
from retlab.models.model import Model, head_from_arrays
from retlab.models.segmenter import Segmenter

PATTERN_TOLERANCE = 1e-3  # of the features' length


def load_model(folder: Location, encoder: Encoder | PathLike | None = None) -> Model | Segmenter:
    """`encoder` stands in for one that the folder only names, and that has moved or is the user's own code."""
    manifest, arrays = read_manifest(folder), _read_arrays(folder)
    restored = _as_fitted(_find_encoder(folder, manifest.encoder, encoder), folder, manifest.encoder)
    try:
        _verify(restored, folder, manifest.encoder, arrays.pop(PATTERN))
        if isinstance(manifest, SegmenterManifest):
            return Segmenter.from_arrays(manifest, restored, arrays)
        return Model.from_arrays(manifest, restored, arrays)
    except KeyError as error:
        raise UserError(f"{folder / HEAD} is damaged, or isn't retlab's: it lacks {error}.") from error


def load_classifier(folder: Location, encoder: Encoder | PathLike | None = None) -> Model:
    model = load_model(folder, encoder)
    if isinstance(model, Segmenter):
        raise UserError(f"{folder} gives masks, not labels. To test it elsewhere, add --external to its evaluation.")
    return model


def read_head(folder: Location) -> Head:
    """A classifier's head, without loading its encoder."""
    return head_from_arrays(_read_arrays(folder))


def _read_arrays(folder: Location) -> dict[str, Any]:
    try:
        return load((folder / HEAD).read_bytes())
    except SafetensorError as error:
        raise UserError(f"{folder / HEAD} is damaged: {first_line(error)}") from error


def _find_encoder(folder: Location, entry: EncoderEntry, given: Encoder | PathLike | None) -> Encoder:
    """A folder may come from anyone, so it never chooses code to import."""
    options = entry.loaded_as or {}
    name = options.get("name")
    if isinstance(given, Encoder):
        return replace(as_given(given), model=copy.deepcopy(given.model).cpu())
    if given is None:
        if entry.stored:
            return load_encoder(folder / ENCODER)
        if not name:
            raise UserError(f"{folder} was fitted on your own Encoder, '{entry.name}'. Pass it as `encoder=`.")
        if not is_name(str(name)):
            raise UserError(f"{folder} needs the code of its encoder. If you trust that code, add: --encoder {name}")
    try:
        return load_encoder(given or str(name), image_size=options.get("image_size", entry.preprocessing.size))
    except UserError as error:
        remedy = f"{folder} needs the encoder {entry.name}. Say where it is with --encoder NAME@PATH."
        raise UserError(f"{error}\n{remedy}") from error


def _as_fitted(encoder: Encoder, folder: Location, entry: EncoderEntry) -> Encoder:
    """With the size, read-out, preprocessing and fine-tuned weights that it had under the head."""
    pooling = (entry.loaded_as or {}).get("pooling") if has_settable_pooling(encoder) else None
    encoder = adapted(encoder, entry.preprocessing.size, pooling, entry.readout)
    if entry.tuned and not entry.stored:
        load_strictly(encoder.model, read_tensors(folder / TUNED), entry.name)
    return replace(encoder, preprocessing=entry.preprocessing)


def _verify(encoder: Encoder, folder: Location, entry: EncoderEntry, expected: Features) -> None:
    found = pattern_features(encoder, entry.projected)
    allowed = PATTERN_TOLERANCE * np.linalg.norm(expected)
    if found.shape != expected.shape or not np.linalg.norm(found - expected) <= allowed:
        raise UserError(
            f"The encoder isn't the one that {folder} was fitted on ({entry.name}): its features differ. "
            "Give the right one with --encoder."
        )
