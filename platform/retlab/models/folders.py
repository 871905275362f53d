"""A model's folder: its files, where it lies, and what identifies it. No file is a pickle."""

from __future__ import annotations

import re

from retlab.encoders.encoder import Encoder
from retlab.encoders.names import is_name, is_own_code, split_options
from retlab.errors import UserError, some_of
from retlab.evaluation.plan import Cell
from retlab.evaluation.probe import Features
from retlab.evaluation.protocols import PROBE
from retlab.io import workspace
from retlab.io.records import fingerprint, refined
from retlab.io.storage import Location, PathLike
from retlab.models.manifest import MANIFEST, read_manifest

HEAD, ENCODER, TUNED = "head.safetensors", "encoder", "tuned.safetensors"
PATTERN = "witness"  # the key of `pattern_features` in the head's file


def pattern_features(encoder: Encoder, projected: bool) -> Features:
    """The features of a fixed pattern. Unlike a hash of the weights, they survive another machine's rounding."""
    features = encoder.embed_pixels(encoder.test_pattern())
    return encoder.project(features) if projected else features


def model_identity(folder: Location) -> str:
    """Covers its head, thresholds, calibration, task and encoder's weights, and not where or when it was made."""
    decisive = read_manifest(folder).model_dump(
        exclude={"provenance": True, "encoder": {"loaded_as"}}, exclude_defaults=True
    )
    return refined(fingerprint((folder / HEAD).read_bytes()), decisive)


def model_label(folder: Location) -> str:
    """Its name and a short form of its identity, for the `model` column of predictions."""
    head_digest, rest_digest = model_identity(folder).split("+")
    return f"{folder.name}@{head_digest[:8]}+{rest_digest[:6]}"


def is_model(folder: Location) -> bool:
    return (folder / MANIFEST).is_file()


def fold_folder(evaluation: Location, cell: Cell, fold: int) -> Location:
    """Where an evaluation keeps the model of one fold."""
    names = [cell.dataset, cell.task, cell.encoder]
    safe_names = [re.sub(r"[^\w-]+", "-", name)[:60] for name in names]
    protocol = [] if cell.protocol == PROBE else [cell.protocol]
    digest = [] if safe_names == names else [fingerprint(names)[:6]]  # two names may have one safe form
    return evaluation / "models" / ".".join([*safe_names, *protocol, f"fold{fold}", *digest])


def models_in(folder: Location) -> str:
    """The models of an evaluation, listed for a message. Empty, if there are none."""
    models = folder if folder.name == "models" else folder / "models"
    files = (models / entry.path for entry in models.files())
    return some_of(file.parent for file in files if file.name == MANIFEST)


def model_folder(given: PathLike) -> Location:
    """The model that a user means: its own folder, or that of the `fit` that made it."""
    if not isinstance(given, Encoder):
        folder = workspace.source(given)
        for candidate in (folder, folder / "model"):
            if is_model(candidate):
                return candidate
        if models := models_in(folder):
            raise UserError(f"{folder} holds models. Give one of them: {models}")
        if not _names_an_encoder(given):
            raise UserError(
                f"{folder} is not a model. Give what `retlab fit` wrote, or one of an evaluation's models/."
            )
    raise UserError(
        f"{given} is an encoder: it gives features, and knows no classes. Fit a classifier on labelled photographs:\n"
        f"  retlab fit --encoder {given} --data DATASET --task TASK --out study\n"
        "Then give study/model, or a model of a `retlab evaluate`. For the features alone, use `retlab embed`."
    )


def _names_an_encoder(given: PathLike) -> bool:
    name = str(split_options(str(given))[0])
    if is_name(name) or is_own_code(name):
        return True
    return any((workspace.source(name) / config).is_file() for config in ("encoder/config.json", "config.json"))
