"""`retlab predict`: a row for each photograph, and heat maps on request."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from retlab.cluster.actors import device_without_ray, map_rows
from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.config.evaluation import PredictSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError, some_of
from retlab.io import workspace
from retlab.io.records import fingerprint
from retlab.io.storage import Location, PathLike
from retlab.models.heatmaps import heat_maps
from retlab.models.model import Model, is_model, load_model, model_folder, model_label
from retlab.models.photographs import Asked, photographs_in
from retlab.models.predictions import columns_of, predict_batch, quality_columns
from retlab.models.segmenter import is_segmenter
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import warn
from retlab.stats.bootstrap import Floats
from retlab.workflows.mask_prediction import MasksResult, predict_masks

Row = dict[str, Any]


@dataclass(frozen=True)
class PredictResult:
    """The file of predictions, with counts of the rows that need a look."""

    out: str
    photographs: int  # with the unreadable ones
    unreadable: int
    unfamiliar: int
    heatmaps: str | None
    ungradable: int = 0

    def __str__(self) -> str:
        lines = [f"Wrote {self.photographs} rows to {self.out}"]
        if self.unreadable:
            lines.append(f"  {self.unreadable} unreadable: the column `problem` says why.")
        if self.ungradable:
            lines.append(
                f"  {self.ungradable} ungradable: too poor to read, so don't trust them, least of all as healthy."
            )
        if self.unfamiliar:
            lines.append(f"  {self.unfamiliar} unfamiliar: far from the training photographs, so don't trust them.")
        if self.heatmaps:
            lines.append(f"Heat maps: {self.heatmaps}")
        return "\n".join([*lines, "retlab is for research, not for diagnosis."])


def predict(
    model: PathLike,
    photos: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    heatmaps: bool = False,
    encoder: Encoder | PathLike | None = None,
    overrides: Overrides = None,
) -> PredictResult | MasksResult:
    """`photos` are files, folders or datasets. `encoder` says where the model's encoder is, if it has moved."""
    sources = list(dict.fromkeys(map(workspace.source, workspace.several(photos))))
    models = [*workspace.several(model), *filter(is_model, sources)]
    if len(models) != 1:
        raise UserError(f"predict takes one model, and was given {len(models)}: {some_of(models)}. Run it for each.")
    settings, folder = resolve(PredictSettings, overrides), model_folder(models[0])
    file = workspace.output(out, outside=[*sources, folder])
    if is_segmenter(folder):
        return predict_masks(folder, sources, file, heatmaps, encoder, settings, _refuse_to_lose)
    pictures = file.parent / f"{file.name.removesuffix('.csv')}-heatmaps" if heatmaps else None
    loaded = load_model(folder, encoder)
    identity = model_label(folder)
    if settings.heatmap_classes and not heatmaps:
        raise UserError("heatmap_classes chooses among heat maps. Add --heatmaps.")
    if unknown := set(settings.heatmap_classes) - set(loaded.task.classes):
        raise UserError(f"The model has no class '{unknown.pop()}'. It has: {some_of(loaded.task.classes, 60)}.")
    asked = photographs_in(sources, loaded, warn)
    header = columns_of(loaded)
    _refuse_to_lose(file, identity, header, asked)

    work = _Predictor(replace(loaded, encoder=loaded.encoder.image_side()), asked, settings, pictures)
    rows: list[Row] = [{}] * len(asked)
    with Cluster(settings=settings.cluster) as cluster:
        if not device_without_ray(settings.device, len(asked), settings.without_ray):
            require_shared(cluster, sources, [pictures] if pictures else [])
        for places, found in map_rows(cluster, work, len(asked), settings.device, "Predicting", settings.without_ray):
            rows[places[0] : places[-1] + 1] = found
    write_csv(file, header, ([(row | {"model": identity}).get(name) for name in header] for row in rows))
    flags = ("problem", "unfamiliar", quality_columns(loaded)[1])
    unreadable, unfamiliar, ungradable = (sum(bool(row.get(name)) for row in rows) for name in flags)
    return PredictResult(str(file), len(rows), unreadable, unfamiliar, str(pictures) if pictures else None, ungradable)


def _refuse_to_lose(file: Location, identity: str, header: list[str], asked: list[Asked]) -> None:
    """Only this model's own rows, for photographs that are asked about again, may be replaced."""
    if not file.exists():
        return
    paths, digest = {photograph.path.lstrip("'") for photograph in asked}, identity.rpartition("@")[2]
    digests = (digest, digest.partition("+")[0])  # an earlier release wrote only the first part
    try:
        rows = list(csv.reader(io.StringIO(file.read_bytes().decode(), newline="")))[1:]
    except (UnicodeError, csv.Error):
        rows = []
    named = header.index("model")  # an earlier release's file has fewer columns after it

    def is_own(row: list[str]) -> bool:
        return named < len(row) <= len(header) and row[named].endswith(digests) and row[0].lstrip("'") in paths

    if not rows or not all(map(is_own, rows)):
        raise UserError(f"{file} exists, and holds something else. Choose another --out, or delete it.")


@dataclass(frozen=True)
class _Predictor:
    model: Model
    asked: list[Asked]
    settings: PredictSettings
    pictures: Location | None

    def __call__(self, places: Indices, device: torch.device) -> list[Row]:
        self.model.encoder.model.to(device)
        dtype, rows = choose_dtype(self.settings.precision or self.model.about["encoder"]["precision"], device), []
        for batch in self.model.encoder.batches(places):
            for one in predict_batch(self.model, [self.asked[place] for place in batch], dtype):
                if self.pictures and one.image and one.logits is not None:
                    one.row["heatmaps"] = "; ".join(self._draw(self.pictures, one.row["path"], one.image, one.logits))
                rows.append(one.row)
        return rows

    def _draw(self, folder: Location, path: str, image: Image.Image, logits: Floats) -> list[str]:
        from retlab.reports.overlays import heat_overlay  # imports matplotlib

        model, task = self.model, self.model.task
        pixels, chances = model.encoder.preprocessing.pixels(image), model.probabilities(logits[None])[0]
        classes = [task.classes.index(name) for name in self.settings.heatmap_classes]
        likeliest = int(np.nanargmax(logits)) if not np.isnan(logits).all() else 0
        classes = classes or ([1] if task.kind == "binary" else model.called(logits) or [likeliest])
        names = []
        for index, heat in zip(classes, heat_maps(model, pixels, classes), strict=True):
            label = task.classes[index] if task.classes else task.name
            names.append(f"{_safe(path)}.{_safe(label)}.{fingerprint([path, label])[:6]}.jpg")
            shown = f"{task.name} {label}" if label.isdecimal() else label
            caption = f"Evidence for {shown} (probability {chances[index]:.2f})"
            caption = caption if task.classes else f"What raises {label} ({chances[0]:.4g})"
            (folder / names[-1]).write_bytes(heat_overlay(image, model.encoder.preprocessing, heat, caption))
        return names


def _safe(text: str) -> str:
    """For a file name. Under 255 bytes in any script, and never hidden."""
    return re.sub(r"[^\w-]+", "_", text).encode()[-100:].decode(errors="ignore")
