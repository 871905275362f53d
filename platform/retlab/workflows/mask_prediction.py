"""`retlab predict` with a segmenter: a mask for each class, and a row of areas and counts."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from retlab.cluster.actors import device_without_ray, map_rows
from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.config.evaluation import PredictSettings
from retlab.data.decoding import Unreadable
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices
from retlab.data.shards import read_rows
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.io.records import fingerprint
from retlab.io.storage import FILE_FAULTS, Location, PathLike
from retlab.models.model import model_label
from retlab.models.photographs import Asked, photographs_in
from retlab.models.segmenter import Segmenter, load_segmenter
from retlab.reports.mask_overlays import as_jpeg, outlined
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import warn

MEASURES = ("area", "share", "count", "mask")
OVERLAY_SIDE = 1280
Row = dict[str, Any]


@dataclass(frozen=True)
class MasksResult:
    """The file of areas and counts, and the folder of masks."""

    out: str
    photographs: int  # with the unreadable ones
    unreadable: int
    masks: str

    def __str__(self) -> str:
        lines = [f"Wrote {self.photographs} rows to {self.out}"]
        lines += [f"  {self.unreadable} unreadable: the column `problem` says why."] * bool(self.unreadable)
        return "\n".join([*lines, f"Masks: {self.masks}", "retlab is for research, not for diagnosis."])


def predict_masks(
    folder: Location,
    sources: Sequence[Location],
    file: Location,
    overlays: bool,
    encoder: Encoder | PathLike | None,
    settings: PredictSettings,
    refuse_to_lose: Callable[[Location, str, list[str], list[Asked]], None],
) -> MasksResult:
    if settings.heatmap_classes:
        raise UserError("A segmenter draws all its classes. Leave heatmap_classes unset.")
    model: Any = load_segmenter(folder, encoder)
    asked = photographs_in(sources, model, warn)
    identity = model_label(folder)
    if model.about["prepare"]["crop_to_field"] and any(one.row is not None for one in asked):
        raise UserError("A cropped dataset can't give masks at the photographs' own size. Give the original files.")
    header = ["path", "width", "height", "field_area", *(f"{one} {name}" for one in model.classes for name in MEASURES)]
    header += ["overlay"] * overlays + ["problem", "model"]
    refuse_to_lose(file, identity, header, asked)
    masks, rows = file.parent / f"{file.name.removesuffix('.csv')}-masks", list[Row]([{}] * len(asked))
    work = _MaskWriter(model, asked, masks, overlays)
    with Cluster(settings=settings.cluster) as cluster:
        if not device_without_ray(settings.device, len(asked), settings.without_ray):
            require_shared(cluster, sources, [masks])
        for places, found in map_rows(cluster, work, len(asked), settings.device, "Segmenting", settings.without_ray):
            rows[places[0] : places[-1] + 1] = found
    write_csv(file, header, ([(row | {"model": identity}).get(name) for name in header] for row in rows))
    return MasksResult(str(file), len(rows), sum("problem" in row for row in rows), str(masks))


@dataclass(frozen=True)
class _MaskWriter:
    model: Segmenter
    asked: list[Asked]
    folder: Location
    overlays: bool

    def __call__(self, places: Indices, device: torch.device) -> list[Row]:
        self.model.to(device)
        return [self._row(self.asked[place]) for place in places]

    def _row(self, asked: Asked) -> Row:
        try:
            image, size = self._read(asked)
        except (Unreadable, *FILE_FAULTS) as error:
            return {"path": asked.path, "problem": f"unreadable: {getattr(error, 'strerror', None) or error}"}
        field, masks = self.model.masks(image, size)
        row: Row = {"path": asked.path, "width": size[0], "height": size[1], "field_area": int(field.sum())}
        for name, mask in zip(self.model.classes, masks, strict=True):
            Image.fromarray(mask).convert("L").save(content := io.BytesIO(), "PNG")
            (self.folder / (file := _file_name(asked.path, name, "png"))).write_bytes(content.getvalue())
            area, count = int(mask.sum()), ndimage.label(mask, np.ones((3, 3)))[1]
            values = area, round(area / max(1, row["field_area"]), 8), count, file
            row |= {f"{name} {measure}": value for measure, value in zip(MEASURES, values, strict=True)}
        if self.overlays:
            row["overlay"] = _file_name(asked.path, "overlay", "jpg")
            reduced = np.array([Image.fromarray(mask).resize(image.size) for mask in masks])
            (self.folder / row["overlay"]).write_bytes(as_jpeg(outlined(image, reduced), OVERLAY_SIDE))
        return row

    def _read(self, asked: Asked) -> tuple[Image.Image, tuple[int, int]]:
        if asked.row is None:
            with asked.file.open() as file:
                return self.model.as_stored(file)
        large, usual, width, height = (
            read_rows([(asked.file, asked.row)], column)[0] for column in ("large_image", "image", "width", "height")
        )
        return decode_stored(large or usual), (width, height)


def _file_name(path: str, kind: str, extension: str) -> str:
    """Under 255 bytes in any script, never hidden, and distinct."""
    safe = (re.sub(r"[^\w-]+", "_", text).encode()[-100:].decode(errors="ignore") for text in (path, kind))
    return ".".join([*safe, fingerprint([path, kind])[:6], extension])
