"""A model's folder, opened: everything from a photograph's file to its probabilities."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load

from retlab.config.common import PrepareSettings
from retlab.data.photographs import decode_stored, encode_jpeg
from retlab.data.shards import reduce_photograph
from retlab.data.tasks import Task
from retlab.encoders.adapting import adapted, has_settable_pooling
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import as_given, load_encoder
from retlab.encoders.names import is_name, is_own_code, split_options
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.weights import load_strictly, read_tensors
from retlab.errors import UserError, first_line, some_of
from retlab.evaluation.probe import Features, Head
from retlab.io import workspace
from retlab.io.records import fingerprint, refined, refuse_newer
from retlab.io.storage import Location, PathLike
from retlab.models.familiarity import Familiarity
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many, probabilities

FORMAT_VERSION = 1
ABOUT, HEAD, ENCODER, TUNED = "model.json", "head.safetensors", "encoder", "tuned.safetensors"
PATTERN = "witness"  # the key of `pattern_features` in the head's file
PATTERN_TOLERANCE = 1e-3  # of the features' length


@dataclass(frozen=True)
class Model:
    """An encoder with a fitted, calibrated classifier."""

    about: dict[str, Any]  # model.json
    task: Task
    encoder: Encoder
    head: Head
    familiarity: Familiarity

    @property
    def projected(self) -> bool:
        return bool(self.about["encoder"]["projected"])

    def as_stored(self, file: IO[bytes]) -> Image.Image:
        """Reduced and compressed as the training photographs were."""
        return decode_stored(encode_jpeg(reduce_photograph(file, PrepareSettings(**self.about["prepare"]))[1]))

    def probabilities(self, logits: Floats) -> Floats:
        """[N, classes], calibrated. A regression's values pass through."""
        chances = probabilities(self.task.kind, logits / self.about["temperature"])
        return np.hstack([1 - chances, chances]) if self.task.kind == "binary" else chances

    @property
    def thresholds(self) -> Floats:
        """On the logits: one, or one for each label."""
        return np.atleast_1d(np.asarray(self.about["threshold"] or 0, float))

    def called(self, logits: Floats) -> list[int]:
        """The class, or the labels, that one photograph's logits decide for."""
        if is_one_of_many(self.task.kind):
            return [int(logits.argmax())]
        above = logits > self.thresholds
        return [int(above[0])] if self.task.kind == "binary" else np.flatnonzero(above).tolist()


def pattern_features(encoder: Encoder, projected: bool) -> Features:
    """The features of a fixed pattern. Unlike a hash of the weights, they survive another machine's rounding."""
    features = encoder.embed_pixels(encoder.test_pattern())
    return encoder.project(features) if projected else features


def model_label(folder: Location) -> str:
    """Its name and a short form of its identity, for the `model` column of predictions."""
    head_digest, rest_digest = model_identity(folder).split("+")
    return f"{folder.name}@{head_digest[:8]}+{rest_digest[:6]}"


def is_model(folder: Location) -> bool:
    return (folder / ABOUT).is_file()


def model_identity(folder: Location) -> str:
    """Covers its head, thresholds, calibration, task and encoder's weights, and not where or when it was made."""
    about = (folder / ABOUT).read_json()
    decisive = about | {"provenance": None, "encoder": about["encoder"] | {"loaded_as": None}}
    return refined(fingerprint((folder / HEAD).read_bytes()), decisive)


def read_head(folder: Location) -> Head:
    tensors = _read_arrays(folder)
    return Head(tensors["mean"], tensors["std"], tensors["weight"], tensors["bias"], math.nan)


def load_model(folder: Location, encoder: Encoder | PathLike | None = None) -> Model:
    """`encoder` stands in for a reference that doesn't lead anywhere on this machine. It is verified too."""
    about = (folder / ABOUT).read_json()
    if isinstance(about, dict) and about.get("kind") == "segmenter":
        raise UserError(f"{folder} gives masks, not labels. To test it elsewhere, add --external to its evaluation.")
    try:
        refuse_newer(folder, "model", about["format_version"], FORMAT_VERSION)
        tensors, described = _read_arrays(folder), about["encoder"]
        familiarity = Familiarity(*(tensors[f"familiarity.{name}"] for name in ("centre", "basis", "variances")))
        task, expected = Task.from_json(about["task"]), tensors[PATTERN]
        model = Model(about, task, _encoder(folder, described, encoder), read_head(folder), familiarity)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged, or isn't retlab's: it lacks {error}.") from error
    found = pattern_features(model.encoder, model.projected)
    allowed = PATTERN_TOLERANCE * np.linalg.norm(expected)
    if found.shape != expected.shape or not np.linalg.norm(found - expected) <= allowed:
        raise UserError(
            f"The encoder isn't the one that {folder} was fitted on ({described['name']}): its features differ. "
            "Give the right one with --encoder."
        )
    return model


def models_in(folder: Location) -> str:
    """For a message. Empty, if there are none."""
    parents = (folder / "models", folder) if folder.name == "models" else (folder / "models",)
    files = (parent / entry.path for parent in parents for entry in parent.files())
    return some_of(file.parent for file in files if file.name == ABOUT)


def model_folder(model: PathLike) -> Location:
    folder = None if isinstance(model, Encoder) else workspace.source(model)
    if folder and is_model(folder):
        return folder
    if folder and is_model(folder / "model"):
        return folder / "model"
    if folder and (inside := models_in(folder)):
        raise UserError(f"{folder} holds models. Give one of them: {inside}")
    name = str(model)
    bare = str(split_options(name)[0])
    is_encoder = not folder or is_name(bare) or is_own_code(bare)
    if not is_encoder and not any(
        (workspace.source(bare) / f"{part}/config.json").is_file() for part in ("encoder", ".")
    ):
        raise UserError(f"{folder} is not a model. Give what `retlab fit` wrote, or one of an evaluation's models/.")
    raise UserError(
        f"{name} is an encoder: it gives features, and knows no classes. Fit a classifier on labelled photographs:\n"
        f"  retlab fit --encoder {name} --data DATASET --task TASK --out study\n"
        "Then give study/model, or a model of a `retlab evaluate`. For the features alone, use `retlab embed`."
    )


def _encoder(folder: Location, described: dict[str, Any], given: Encoder | PathLike | None) -> Encoder:
    """As it was when the model was fitted. A folder may come from anyone, so it never chooses code to import."""
    loaded_as, fit = described["loaded_as"] or {}, Preprocessing.from_json(described["preprocessing"])
    name, size = loaded_as.get("name"), loaded_as.get("image_size", fit.size)
    if isinstance(given, Encoder):
        encoder = replace(as_given(given), model=copy.deepcopy(given.model).cpu())
    elif given is None and described["stored"]:
        encoder = load_encoder(folder / ENCODER)
    elif given is None and not name:
        raise UserError(f"{folder} was fitted on your own Encoder, '{described['name']}'. Pass it as `encoder=`.")
    elif given is None and not is_name(str(name)):
        raise UserError(f"{folder} needs the code of its encoder. If you trust that code, add: --encoder {name}")
    else:
        try:
            encoder = load_encoder(given or str(name), image_size=size)
        except UserError as error:
            remedy = f"{folder} needs the encoder {described['name']}. Say where it is with --encoder NAME@PATH."
            raise UserError(f"{error}\n{remedy}") from error
    pooling = loaded_as.get("pooling") if has_settable_pooling(encoder) else None
    encoder = replace(adapted(encoder, fit.size, pooling, described.get("readout", "cls")), preprocessing=fit)
    if described["tuned"] and not described["stored"]:
        load_strictly(encoder.model, read_tensors(folder / TUNED), described["name"])
    return encoder


def _read_arrays(folder: Location) -> dict[str, Any]:
    try:
        return load((folder / HEAD).read_bytes())
    except SafetensorError as error:
        raise UserError(f"{folder / HEAD} is damaged: {first_line(error)}") from error
