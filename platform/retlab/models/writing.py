"""Writing a model's folder."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
import yaml
from safetensors.numpy import save

from retlab.data.provenance import Provenance
from retlab.encoders.weights import write_with_notes
from retlab.io.storage import Location
from retlab.models.folders import ENCODER, HEAD, PATTERN, TUNED, pattern_features
from retlab.models.manifest import MANIFEST
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter

# It names no environment for MLflow to build: the model loads where retlab is installed.
MLFLOW_FLAVOR = {"loader_module": "retlab.models.pyfunc", "python_version": platform.python_version()}


def write_model(
    folder: Location, model: Model | Segmenter, fitted_on: Provenance, saved_encoders: dict[str, Location] | None = None
) -> None:
    """`fitted_on` lists the photographs whose labels it learnt from.

    Models that are written with the same `saved_encoders`, empty at first, share their encoders' files.
    """
    encoder, entry = model.encoder, model.manifest.encoder
    (encoder.provenance | fitted_on).write(folder)
    if entry.stored:
        first_copy = ({} if saved_encoders is None else saved_encoders).setdefault(entry.fingerprint, folder / ENCODER)
        _store(encoder.inheriting(fitted_on) if entry.tuned else encoder, folder / ENCODER, first_copy)
    elif entry.tuned:
        write_with_notes(folder / TUNED, encoder.model.state_dict(), None)

    arrays = model.head_arrays() | {PATTERN: pattern_features(encoder, entry.projected)}
    (folder / HEAD).write_bytes(save({name: np.asarray(array, order="C") for name, array in arrays.items()}))
    if isinstance(model, Model):
        (folder / "MLmodel").write_text(yaml.safe_dump({"flavors": {"python_function": MLFLOW_FLAVOR}}))
    (folder / MANIFEST).write_json(model.manifest.model_dump())  # last, so that a folder that has it is whole


def _store(encoder: Any, folder: Location, first_copy: Location) -> None:
    if folder == first_copy:
        encoder.save(folder)
        return
    for entry in first_copy.files():
        (first_copy / entry.path).copy_to(folder / entry.path)  # a hard link, on one disk
