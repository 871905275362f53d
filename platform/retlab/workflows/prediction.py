"""`predict`'s work on a block of photographs: their rows, and a classifier's heat maps or a segmenter's masks."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from retlab.config.evaluation import PredictSettings
from retlab.data.decoding import Unreadable
from retlab.data.read_plan import Indices
from retlab.encoders.precision import choose_dtype
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.heatmaps import heat_maps
from retlab.models.model import Model
from retlab.models.photographs import InputPhotograph
from retlab.models.predictions import Prediction, columns_of, predict_batch
from retlab.models.segmenter import Segmenter
from retlab.reports.overlays import as_jpeg, heat_overlay, outlined
from retlab.stats.bootstrap import Floats

MEASURES = ("area", "share", "count", "mask")  # a segmenter's columns for each class
OVERLAY_SIDE = 1280


@dataclass(frozen=True)
class LabelPredictor:
    """Runs a classifier. It draws heat maps if it has a folder for them."""

    model: Model
    photographs: list[InputPhotograph]
    pictures: Location | None
    settings: PredictSettings

    @property
    def columns(self) -> list[str]:
        return columns_of(self.model)

    def __call__(self, places: Indices, device: torch.device) -> list[Prediction]:
        self.model.encoder.model.to(device)
        dtype = choose_dtype(self.settings.precision or self.model.manifest.encoder.precision, device)
        inference, predictions = self.model.encoder.inference(dtype), []
        for batch in self.model.encoder.batches(places):
            for prediction in predict_batch(self.model, [self.photographs[place] for place in batch], inference):
                if self.pictures and prediction.image and prediction.logits is not None:
                    names = self._draw(self.pictures, prediction.photograph.path, prediction.image, prediction.logits)
                    prediction.row["heatmaps"] = "; ".join(names)
                prediction.image = None  # too large to send back
                predictions.append(prediction)
        return predictions

    def _classes_to_draw(self, logits: Floats) -> list[int]:
        if self.settings.heatmap_classes:
            return [self.model.manifest.classes.index(name) for name in self.settings.heatmap_classes]
        if self.model.task.kind == "binary":
            return [1]
        likeliest = int(np.nan_to_num(logits, nan=-np.inf).argmax())
        return self.model.called(logits) or [likeliest]

    def _draw(self, folder: Location, path: str, image: Image.Image, logits: Floats) -> list[str]:
        """Writes a photograph's heat maps, and returns their file names."""
        task, pixels = self.model.task, self.model.encoder.preprocessing.pixels(image)
        classes, chances = self._classes_to_draw(logits), self.model.probabilities(logits[None])[0]
        names = []
        for index, heat in zip(classes, heat_maps(self.model, pixels, classes), strict=True):
            if task.kind == "regression":
                label, caption = task.name, f"What raises {task.name} ({chances[0]:.4g})"
            else:
                label = self.model.manifest.classes[index]
                shown = f"{task.name} {label}" if label.isdecimal() else label
                caption = f"Evidence for {shown} (probability {chances[index]:.2f})"
            names.append(_file_name(path, label, "jpg"))
            (folder / names[-1]).write_bytes(heat_overlay(pixels, heat, caption))
        return names


@dataclass(frozen=True)
class MaskPredictor:
    """Runs a segmenter, and writes each class's mask. With `overlays`, it also draws them on the photograph."""

    model: Segmenter
    photographs: list[InputPhotograph]
    pictures: Location
    overlays: bool

    @property
    def columns(self) -> list[str]:
        measures = [f"{name} {measure}" for name in self.model.manifest.classes for measure in MEASURES]
        overlay = ["overlay"] if self.overlays else []
        return ["path", "width", "height", "field_area", *measures, *overlay, "problem", "model"]

    def __call__(self, places: Indices, device: torch.device) -> list[Prediction]:
        self.model.network.to(device)
        return [self._segment(self.photographs[place]) for place in places]

    def _segment(self, photograph: InputPhotograph) -> Prediction:
        try:
            image, (width, height) = photograph.read(self.model.manifest)
        except Unreadable as error:
            return Prediction.unreadable(photograph, error)
        field, masks = self.model.masks(image, (width, height))
        field_area = int(field.sum())
        row = {"path": photograph.path, "width": width, "height": height, "field_area": field_area}

        for name, mask in zip(self.model.manifest.classes, masks, strict=True):
            file, png = _file_name(photograph.path, name, "png"), io.BytesIO()
            Image.fromarray(mask).convert("L").save(png, "PNG")
            (self.pictures / file).write_bytes(png.getvalue())
            area = int(mask.sum())
            _, count = ndimage.label(mask, np.ones((3, 3)))
            cells = area, round(area / max(1, field_area), 8), count, file
            row |= {f"{name} {measure}": cell for measure, cell in zip(MEASURES, cells, strict=True)}

        if self.overlays:
            row["overlay"] = file = _file_name(photograph.path, "overlay", "jpg")
            reduced = np.array([Image.fromarray(mask).resize(image.size) for mask in masks])
            (self.pictures / file).write_bytes(as_jpeg(outlined(image, reduced), OVERLAY_SIDE))
        return Prediction(photograph, row)


def _file_name(path: str, subject: str, extension: str) -> str:
    """Under 255 bytes in any script, never hidden, and distinct."""
    safe = (re.sub(r"[^\w-]+", "_", text).encode()[-100:].decode(errors="ignore") for text in (path, subject))
    return ".".join([*safe, fingerprint([path, subject])[:6], extension])
