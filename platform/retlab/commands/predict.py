"""`retlab predict`: a row for each photograph, with a page of calls and heat maps, or with masks."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload, needs_ray
from retlab.cluster.shared_storage import require_shared
from retlab.config.evaluation import PredictSettings
from retlab.config.loading import Overrides, resolve
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError, some_of
from retlab.io import workspace
from retlab.io.migrations import upgraded_model_digest
from retlab.io.storage import Location, PathLike
from retlab.models.folders import is_model, model_folder, model_label
from retlab.models.loading import load_model
from retlab.models.model import Model
from retlab.models.photographs import InputPhotograph, photographs_in
from retlab.models.segmenter import Segmenter
from retlab.reports.prediction_page import MARK, prediction_page
from retlab.reports.spreadsheet import read_csv, write_csv
from retlab.reports.terminal import warn
from retlab.workflows.prediction import LabelPredictor, MaskPredictor


@dataclass(frozen=True)
class PredictResult:
    """The files that `predict` wrote, with counts of the rows that need a look."""

    out: str
    photographs: int  # with the unreadable ones
    unreadable: int
    unfamiliar: int
    ungradable: int
    heatmaps: str | None
    masks: str | None
    report: str | None

    def __str__(self) -> str:
        counts = {
            "unreadable: the column `problem` says why.": self.unreadable,
            "ungradable: too poor to read, so don't trust them, least of all as healthy.": self.ungradable,
            "unfamiliar: far from the training photographs, so don't trust them.": self.unfamiliar,
        }
        places = {"Report": self.report, "Heat maps": self.heatmaps, "Masks": self.masks}
        lines = [f"Wrote {self.photographs} rows to {self.out}"]
        lines += [f"  {count} {meaning}" for meaning, count in counts.items() if count]
        lines += [f"{name}: {place}" for name, place in places.items() if place]
        return "\n".join([*lines, "retlab is for research, not for diagnosis."])


def predict(
    model: PathLike,
    photos: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    heatmaps: bool = False,
    encoder: Encoder | PathLike | None = None,
    overrides: Overrides = None,
) -> PredictResult:
    """`photos` are files, folders or datasets. `encoder` says where the model's encoder is, if it has moved."""
    sources = list(dict.fromkeys(map(workspace.source, workspace.several(photos))))
    models = [*workspace.several(model), *filter(is_model, sources)]
    if len(models) != 1:
        raise UserError(f"predict takes one model, and was given {len(models)}: {some_of(models)}. Run it for each.")
    settings, folder = resolve(PredictSettings, overrides), model_folder(models[0])
    table = workspace.output(out, outside=[*sources, folder])
    loaded, label = load_model(folder, encoder), model_label(folder)
    photographs = photographs_in(sources, loaded.manifest, warn)
    predictor = _predictor(loaded, photographs, table, heatmaps, settings)
    page = _beside(table, "report.html")
    _refuse_to_lose(table, label, predictor)
    if isinstance(loaded, Model) and page.exists() and MARK.encode() not in page.read_bytes():
        raise UserError(f"{page} exists, and isn't a page of predictions. Choose another --out, or delete it.")

    with Cluster(settings=settings.cluster) as cluster:
        workload = Workload("prediction", len(photographs), settings.device, settings.without_ray)
        if needs_ray(cluster, workload):
            require_shared(cluster, sources, [predictor.pictures] if predictor.pictures else [])
        blocks = map_rows(cluster, predictor, workload, "Predicting")
        predictions = [prediction for _, block in blocks for prediction in block]

    columns, rows = predictor.columns, [prediction.row | {"model": label} for prediction in predictions]
    write_csv(table, columns, ([row.get(column) for column in columns] for row in rows))
    if isinstance(loaded, Model):
        page.write_text(prediction_page(loaded, label, predictions, predictor.pictures))
    pictures = str(predictor.pictures) if predictor.pictures else None
    return PredictResult(
        out=str(table),
        photographs=len(rows),
        unreadable=sum("problem" in row for row in rows),
        unfamiliar=sum(bool(row.get("unfamiliar")) for row in rows),
        ungradable=sum(bool(prediction.fault) for prediction in predictions),
        heatmaps=pictures if isinstance(loaded, Model) else None,
        masks=pictures if isinstance(loaded, Segmenter) else None,
        report=str(page) if isinstance(loaded, Model) else None,
    )


def _beside(table: Location, ending: str) -> Location:
    return table.parent / f"{table.name.removesuffix('.csv')}-{ending}"


def _predictor(
    model: Model | Segmenter,
    photographs: list[InputPhotograph],
    table: Location,
    heatmaps: bool,
    settings: PredictSettings,
) -> LabelPredictor | MaskPredictor:
    model = replace(model, encoder=model.encoder.image_side())  # it may be sent to other processes
    if isinstance(model, Segmenter):
        if settings.heatmap_classes:
            raise UserError("A segmenter draws all its classes. Leave heatmap_classes unset.")
        return MaskPredictor(model, photographs, _beside(table, "masks"), overlays=heatmaps)
    if settings.heatmap_classes and not heatmaps:
        raise UserError("heatmap_classes chooses among heat maps. Add --heatmaps.")
    if unknown := set(settings.heatmap_classes) - set(model.manifest.classes):
        raise UserError(f"The model has no class '{unknown.pop()}'. It has: {some_of(model.manifest.classes, 60)}.")
    return LabelPredictor(model, photographs, _beside(table, "heatmaps") if heatmaps else None, settings)


def _refuse_to_lose(table: Location, label: str, predictor: LabelPredictor | MaskPredictor) -> None:
    """Only this model's own rows may be replaced: of photographs that are asked about again, with no added column."""
    if not table.exists():
        return
    try:
        rows = read_csv(table)
    except (UnicodeError, csv.Error):
        rows = []
    columns = {column.lstrip("'") for column in predictor.columns}  # `write_csv` may put an apostrophe before a text
    paths = {photograph.path.lstrip("'") for photograph in predictor.photographs}
    digest = label.rpartition("@")[2]

    def is_own(row: dict[str, str]) -> bool:
        stored_digest = str(row.get("model")).rpartition("@")[2]
        return (
            {str(column).lstrip("'") for column in row} <= columns
            and str(row.get("path")).lstrip("'") in paths
            and upgraded_model_digest(stored_digest, digest) == digest
        )

    if not rows or not all(map(is_own, rows)):
        raise UserError(f"{table} exists, and holds something else. Choose another --out, or delete it.")
