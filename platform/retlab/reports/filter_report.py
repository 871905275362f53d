"""The tuned filter beside the recipe's own, on patients that the search never saw."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from retlab.config.settings import FrequencySettings
from retlab.reports.figures import image_grid, patch_mask
from retlab.reports.search_findings import Findings
from retlab.search.dice import VIEWS, Masked, MaskedDataset, search_metrics
from retlab.search.ranking import Candidate
from retlab.search.space import Space
from retlab.stats.significance import summarise_folds

OVERLAID_PHOTOGRAPHS = 3
FOUND, MISSED = (0, 255, 120), (255, 255, 255)


def filter_findings(space: Space, sets: Mapping[str, MaskedDataset], best: Candidate) -> Findings:
    level, before, after = space.options.dice_level, space.base.frequency, space.settings(best.values).frequency
    name = "the paper's filter" if before == FrequencySettings() else "the recipe's filter"
    held_out: list[dict[str, Any]] = [
        {"dataset": dataset} | row
        for dataset, one in sets.items()
        for row in _compare(one.held_out, before, after, level)
    ]
    table = [["Dataset", "View", "Patients", name.capitalize(), "Tuned", "Difference"]] + [
        [row["dataset"], row["view"], str(row["patients"]), *(_interval(row, k) for k in ("before", "tuned", "gain"))]
        for row in held_out
    ]
    sentences = [
        f"On {row['patients']} held-out patients of {row['dataset']}, the tuned filter's Dice is {row['tuned']:.3f}, "
        f"and that of {name} {row['before']:.3f}: a difference of {_interval(row, 'gain')}."
        for row in held_out
        if row["view"] == VIEWS[0]
    ]
    worse = [f"{row['dataset']} ({row['view']})" for row in held_out if row["gain"] < 0]
    sentences.append(f"It is behind on {', '.join(worse)}." if worse else "It is no worse on the altered copies.")
    counts = "; ".join(
        f"{dataset}: {len(one.searched.patients)} photographs searched, {len(one.held_out.patients)} held out, "
        f"{one.empty_masks} left out for an empty mask"
        for dataset, one in sets.items()
    )
    method = (
        f"The score is Dice between the chosen {level}s and the mask, averaged over each photograph, a dim copy and a "
        f"copy with a grey, noisy surround. Intervals are 95% t intervals over patients. {counts}."
    )
    return Findings(
        " ".join(sentences),
        method,
        "Dice",
        search_metrics([one.searched for one in sets.values()], before, level)["dice"],
        name,
        won=all((row["gain_low"] or 0) > 0 for row in held_out if row["view"] == VIEWS[0]),
        held_out=held_out,
        tables={"Dice on held-out patients": table},
        overlays={key: _overlays(one.held_out, {name: before, "tuned": after}, level) for key, one in sets.items()},
    )


def _compare(masked: Masked, before: FrequencySettings, after: FrequencySettings, level: str) -> list[dict[str, Any]]:
    patient = np.unique(masked.patients, return_inverse=True)[1]
    rows = []
    for view, old, new in zip(VIEWS, masked.dice(before, level), masked.dice(after, level), strict=True):
        row: dict[str, Any] = {"view": view, "patients": int(patient.max()) + 1}
        for key, values in (("before", old), ("tuned", new), ("gain", new - old)):
            means = np.bincount(patient, values) / np.bincount(patient)
            spread = summarise_folds(means)
            low, high = (None, None) if len(means) < 2 else (spread["t_low"], spread["t_high"])
            row |= {key: float(means.mean()), f"{key}_low": low, f"{key}_high": high}
        rows.append(row)
    return rows


def _interval(row: Mapping[str, Any], key: str) -> str:
    low, high = row[f"{key}_low"], row[f"{key}_high"]
    return f"{row[key]:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")


def _overlays(masked: Masked, filters: Mapping[str, FrequencySettings], level: str) -> str:
    def overlay(row: int, view: int, name: str) -> np.ndarray:
        image = masked.images[view, row]
        chosen = masked.chosen(image[None], filters[name], level)[0]
        lit = patch_mask(chosen, len(image), masked.patch_size if level == "token" else 1)
        ground, mask = np.where(lit, image * 0.8 + 45, image * 0.3), masked.coverage[row, ..., None] / 255
        return np.asarray(ground + mask * (np.where(lit, FOUND, MISSED) - ground), np.uint8)

    rows = np.unique(masked.patients, return_index=True)[1][:OVERLAID_PHOTOGRAPHS]
    columns = [(view, name) for view in (0, len(VIEWS) - 1) for name in filters]
    images = [[masked.images[0, row], *(overlay(row, *column) for column in columns)] for row in rows]
    return image_grid(images, ["photograph", *(f"{VIEWS[view]}:\n{name}" for view, name in columns)]).uri
