"""A classifier's row of predictions for each photograph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from retlab.data.decoding import Unreadable
from retlab.data.quality import QUALITY_COLUMNS, measure_quality
from retlab.encoders.inference import Inference
from retlab.models.model import Model
from retlab.models.photographs import InputPhotograph
from retlab.stats.bootstrap import Floats

LEADING, TRAILING = ("path", "prediction"), ("distance", "unfamiliar", "problem", "heatmaps", "model")


@dataclass
class Prediction:
    """What a model says of one photograph."""

    photograph: InputPhotograph
    row: dict[str, Any]  # its cells in the table
    image: Image.Image | None = None  # while it is worked on; an unreadable photograph has none
    logits: Floats | None = None  # a classifier's
    fault: str = ""  # why it is ungradable

    @property
    def is_gradable(self) -> bool:
        return self.logits is not None and not self.fault

    @classmethod
    def unreadable(cls, photograph: InputPhotograph, error: Unreadable) -> Prediction:
        return cls(photograph, {"path": photograph.path, "problem": f"unreadable: {error}"})


def columns_of(model: Model) -> list[str]:
    return [*LEADING, *_class_columns(model), *TRAILING, *_quality_columns(model), *_threshold_cells(model)]


def predict_batch(model: Model, photographs: Sequence[InputPhotograph], inference: Inference) -> list[Prediction]:
    predictions = [_opened(photograph, model) for photograph in photographs]
    readable = [(prediction, prediction.image) for prediction in predictions if prediction.image]
    if not readable:
        return predictions

    pixels = np.stack([model.encoder.preprocessing.pixels(image) for _, image in readable])
    features = model.encoder.embed_batch(inference, pixels)
    features = model.encoder.project(features) if model.projected else features
    all_logits, distances = model.head.logits(features), model.familiarity.distance(features)

    for (prediction, image), logits, distance in zip(readable, all_logits, distances, strict=True):
        quality = measure_quality(image)
        prediction.logits, prediction.fault = logits, quality.reason
        prediction.row |= _answer_cells(model, logits)
        prediction.row |= {"distance": round(float(distance), 3), "unfamiliar": not distance <= 1}
        prediction.row |= dict(zip(_quality_columns(model), quality.cells().values(), strict=True))
    return predictions


def _opened(photograph: InputPhotograph, model: Model) -> Prediction:
    try:
        image, _ = photograph.read(model.manifest)
    except Unreadable as error:
        return Prediction.unreadable(photograph, error)
    return Prediction(photograph, {"path": photograph.path}, image)


def _answer_cells(model: Model, logits: Floats) -> dict[str, Any]:
    chances = model.probabilities(logits[None])[0]
    # Rounding must not carry a risk across its threshold.
    is_near_threshold = (np.abs(chances[:, None] - model.risk_thresholds) < 1e-6).any(1)
    rounded = np.where(is_near_threshold, chances, chances.round(6)).tolist()
    if model.task.kind == "regression":
        return {"prediction": rounded[0]}
    called = "; ".join(model.manifest.classes[index] for index in model.called(logits))
    return {"prediction": called} | dict(zip(_class_columns(model), rounded, strict=True)) | _threshold_cells(model)


def _class_columns(model: Model) -> list[str]:
    return [f"class {name}" if name in LEADING + TRAILING else name for name in model.manifest.classes]


def _quality_columns(model: Model) -> list[str]:
    return [_unlike_a_class(name, model) for name in QUALITY_COLUMNS]


def _threshold_cells(model: Model) -> dict[str, float]:
    names = ["threshold"] if model.task.kind == "binary" else [f"threshold {label}" for label in model.manifest.classes]
    return {_unlike_a_class(name, model): risk for name, risk in zip(names, model.risk_thresholds, strict=False)}


def _unlike_a_class(column: str, model: Model) -> str:
    """A model of gradability may have a class `ungradable`, which keeps its column."""
    return f"retlab {column}" if column in model.manifest.classes else column
