"""How well a model's heat maps point at IDRiD's lesion masks.

    python scripts/heat_map_check.py study/model "IDRiD/A. Segmentation"

The square that the encoder sees is divided into 28 by 28 cells, and a cell with any lesion in it counts as one.
Only the heat that is drawn counts: a cell that lowers the score has none. A bell at the image's centre, and an even
map, show what is reached without looking at the photograph.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from retlab.data.field_of_view import field_box, find_field
from retlab.io.storage import Location
from retlab.models.heatmaps import heat_maps
from retlab.models.loading import load_classifier
from retlab.models.model import Model
from retlab.models.photographs import InputPhotograph
from retlab.stats.significance import clopper_pearson

GRID, CELL = 28, 16
LESIONS, HARD_EXUDATES = ("_MA", "_HE", "_EX", "_SE"), ("_EX",)
LIT_LEVEL, MARKED_LEVEL = 20, 64  # of 255, after resizing


def lesion_mask(folder: Path, photograph: Path, kinds: tuple[str, ...]) -> Image.Image:
    """These kinds of lesion together, by the endings of their files' names."""
    files = [file for file in folder.glob(f"**/{photograph.stem}_*") if file.stem.endswith(kinds)]
    marked = np.any([np.asarray(Image.open(file).convert("RGB")).any(2) for file in files], 0)
    return Image.fromarray(marked).convert("RGB")


def as_seen(model: Model, mask: Image.Image, photograph: Image.Image) -> np.ndarray:
    """The mask, cut and resized as the encoder's input is from its photograph."""
    fit = model.encoder.preprocessing
    if fit.fit == "field":
        box = np.array(field_box(photograph, find_field(photograph))) * mask.width / photograph.width
        mask, fit = mask.crop(tuple(box.round())), replace(fit, fit="pad")
    return fit.pixels(mask)


def in_cells(pixels: np.ndarray) -> np.ndarray:
    """The highest level in each cell."""
    levels = Image.fromarray(pixels.max(2)).resize((GRID * CELL, GRID * CELL))
    return np.asarray(levels).reshape(GRID, CELL, GRID, CELL).max((1, 3))


def scores(heat: np.ndarray, lesions: np.ndarray, exudates: np.ndarray, field: np.ndarray) -> dict[str, float]:
    hottest = heat == heat.max()
    exudate_or_healthy = field & (exudates | ~lesions)
    return {
        "peak on a lesion": lesions[hottest].mean(),
        "heat on lesions": heat[lesions].sum() / (heat.sum() or 1),
        "cell AUROC": roc_auc_score(lesions[field], heat[field]),
        "of exudates": roc_auc_score(exudates[exudate_or_healthy], heat[exudate_or_healthy]),
    }


def check(model: Model, folder: Path, files: list[Path]) -> pd.DataFrame:
    """A row for each photograph and each map."""
    rows, columns = np.indices((GRID, GRID)) - (GRID - 1) / 2
    bell = np.exp(-(rows**2 + columns**2) / (2 * (GRID / 6) ** 2))
    table = []
    for file in files:
        photograph, _ = InputPhotograph(file.name, Location.of(file)).read(model.manifest)
        pixels = model.encoder.preprocessing.pixels(photograph)
        field = in_cells(pixels) > LIT_LEVEL
        masks = (lesion_mask(folder, file, kinds) for kinds in (LESIONS, HARD_EXUDATES))
        lesions, exudates = (in_cells(as_seen(model, mask, photograph)) > MARKED_LEVEL for mask in masks)
        (heat,) = heat_maps(model, pixels, [1])
        drawn = np.asarray(Image.fromarray(heat).resize((GRID, GRID), Image.Resampling.BILINEAR)).clip(0)
        for name, candidate in {"model": drawn, "centre": bell * field, "even": 1.0 * field}.items():
            table.append({"set": file.parent.name, "map": name} | scores(candidate, lesions, exudates, field))
    return pd.DataFrame(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--training-only", action="store_true", help="leave the test photographs unseen")
    arguments = parser.parse_args()
    sets = "*Training*" if arguments.training_only else "*"
    files = sorted(arguments.folder.glob(f"**/1. Original Images/{sets}/*.jpg"))
    table = check(load_classifier(Location.of(arguments.model)), arguments.folder, files)
    for name, part in [("All", table), *table.groupby("set")]:
        peaks = part.loc[part["map"] == "model", "peak on a lesion"].round()
        low, high = clopper_pearson(int(peaks.sum()), len(peaks))
        print(f"\n{name}: the model's peak is on a lesion in {peaks.sum():g} of {len(peaks)} ({low:.0%} to {high:.0%})")
        print(part.drop(columns="set").groupby("map", sort=False).agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
