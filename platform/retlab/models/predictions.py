"""A model's row for each photograph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from retlab.data.decoding import Unreadable
from retlab.data.quality import QUALITY_COLUMNS, measure_quality
from retlab.models.model import Model
from retlab.models.photographs import Asked
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import lowest_positive_risk

LEADING, TRAILING = ("path", "prediction"), ("distance", "unfamiliar", "problem", "heatmaps", "model")


@dataclass
class Prediction:
    """One photograph's row, with what its heat maps need. An unreadable one has only the row."""

    row: dict[str, Any]
    image: Image.Image | None = None
    logits: Floats | None = None


def columns_of(model: Model) -> list[str]:
    return [*LEADING, *_class_columns(model), *TRAILING, *quality_columns(model), *_thresholds(model)]


def quality_columns(model: Model) -> list[str]:
    """A model of gradability has a class of the same name, which keeps its column."""
    return [f"retlab {name}" if name in model.task.classes else name for name in QUALITY_COLUMNS]


def predict_batch(model: Model, asked: Sequence[Asked], dtype: torch.dtype) -> list[Prediction]:
    found, encoder = [Prediction({"path": one.path}) for one in asked], model.encoder
    for prediction, photograph in zip(found, asked, strict=True):
        try:
            prediction.image = photograph.read(model)
        except Unreadable as error:
            prediction.row["problem"] = f"unreadable: {error}"
    if not (readable := [(one, one.image) for one in found if one.image]):
        return found
    features = encoder.embed_pixels(np.stack([encoder.preprocessing.pixels(image) for _, image in readable]), dtype)
    features = encoder.project(features) if model.projected else features
    thresholds = _thresholds(model)
    results = zip(readable, model.head.logits(features), model.familiarity.distance(features), strict=True)
    for (one, image), logits, distance in results:
        one.logits, chances = logits, _rounded(model.probabilities(logits[None])[0], thresholds)
        if model.task.kind == "regression":
            one.row["prediction"] = chances[0]
        else:
            one.row["prediction"] = "; ".join(model.task.classes[index] for index in model.called(logits))
            one.row |= dict(zip(_class_columns(model), chances, strict=True)) | thresholds
        one.row |= {"distance": round(float(distance), 3), "unfamiliar": not distance <= 1}
        one.row |= dict(zip(quality_columns(model), measure_quality(image).cells().values(), strict=True))
    return found


def _class_columns(model: Model) -> list[str]:
    return [f"class {name}" if name in LEADING + TRAILING else name for name in model.task.classes]


def _thresholds(model: Model) -> dict[str, float]:
    """By column, the risk from which a photograph is called positive. Other kinds of task have none."""
    if model.task.kind not in ("binary", "multilabel"):
        return {}
    names = ["threshold"] if model.task.kind == "binary" else [f"threshold {label}" for label in model.task.classes]
    names = [f"retlab {name}" if name in model.task.classes else name for name in names]
    risks = lowest_positive_risk(model.thresholds / model.about["temperature"])
    return dict(zip(names, np.broadcast_to(risks, len(names)).tolist(), strict=True))


def _rounded(chances: Floats, thresholds: dict[str, float]) -> list[float]:
    """To six places, unless that could carry one across a threshold."""
    is_close = (np.abs(chances[:, None] - list(thresholds.values())) < 1e-6).any(1)
    return list(np.where(is_close, chances, chances.round(6)).tolist())
