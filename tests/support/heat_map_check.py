"""How well a model's heat maps point at IDRiD's lesion masks: `python heat_map_check.py MODEL IDRID_SEGMENTATION`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from retlab.io.storage import Location
from retlab.models.heatmaps import heat_maps
from retlab.models.model import load_model
from retlab.stats.significance import clopper_pearson

GRID, CELL = 28, 16


def in_cells(model, image):
    """The highest level in each cell of the square that the encoder sees."""
    pixels = model.encoder.preprocessing.pixels(image.convert("RGB")).max(2)
    return np.asarray(Image.fromarray(pixels).resize((GRID * CELL,) * 2)).reshape(GRID, CELL, GRID, CELL).max((1, 3))


def scores(heat, lesions, field):
    """Whether the peak is on a lesion, the share of the heat that is, and the AUROC of the field's cells."""
    on_lesions = heat[lesions].sum() / (heat.sum() or 1)
    return lesions.flat[heat.argmax()], on_lesions, roc_auc_score(lesions[field], heat[field])


def check(model, folder):
    rows, columns = np.indices((GRID, GRID)) - (GRID - 1) / 2
    centre, found = np.exp(-(rows**2 + columns**2) / (2 * (GRID / 6) ** 2)), {"model": [], "centre": [], "even": []}
    for file in sorted(folder.glob("**/1. Original Images/*/*.jpg")):
        masks = [one for one in folder.glob(f"**/{file.stem}_*") if not one.stem.endswith("_OD")]
        marked = np.any([np.asarray(Image.open(one).convert("RGB")).any(2) for one in masks], 0)
        with file.open("rb") as opened:
            image = model.as_stored(opened)
        lesions, field = in_cells(model, Image.fromarray(marked)) > 64, in_cells(model, image) > 20
        (heat,) = heat_maps(model, model.encoder.preprocessing.pixels(image), [1])
        heat = np.asarray(Image.fromarray(heat).resize((GRID, GRID), Image.Resampling.BILINEAR))
        found["model"].append(scores(heat, lesions, field))
        found["centre"].append(scores(centre * field, lesions, field))
        found["even"].append((lesions[field].mean(), lesions[field].mean(), 0.5))
    return {name: np.array(values, float) for name, values in found.items()}


if __name__ == "__main__":
    for name, table in check(load_model(Location.of(sys.argv[1])), Path(sys.argv[2])).items():
        hits = table[:, 0].sum()
        print(name, f"{hits:g} of {len(table)}", np.round(clopper_pearson(hits, len(table)), 3), table.mean(0).round(3))
