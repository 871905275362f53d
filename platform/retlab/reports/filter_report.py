"""The tuned filter beside the recipe's own, on patients that the search never saw."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from retlab.config.settings import FrequencySettings
from retlab.reports.figures import image_grid, patch_mask
from retlab.reports.formats import with_interval
from retlab.reports.search_findings import SearchFindings
from retlab.search.dice import VERSIONS, Masked, MaskedDataset, search_metrics
from retlab.search.ranking import RankedCandidate
from retlab.search.space import Space
from retlab.stats.significance import summarise_folds

OVERLAID_PHOTOGRAPHS = 3
FOUND, MISSED = (0, 255, 120), (255, 255, 255)


def filter_findings(space: Space, sets: Mapping[str, MaskedDataset], best: RankedCandidate) -> SearchFindings:
    level, before, after = space.options.dice_level, space.base.frequency, space.settings(best.values).frequency
    name = "the paper's filter" if before == FrequencySettings() else "the recipe's filter"
    held_out: list[dict[str, Any]] = []
    counts, overlays = [], {}
    for dataset, masked in sets.items():
        held_out += [{"dataset": dataset} | row for row in _compare(masked.held_out, before, after, level)]
        overlays[dataset] = _overlays(masked.held_out, {name: before, "tuned": after}, level)
        counts.append(
            f"{dataset}: {len(masked.searched.patients)} photographs searched, {len(masked.held_out.patients)} held "
            f"out, {masked.empty_masks} left out for an empty mask"
        )
    table = [["Dataset", "Version", "Patients", name.capitalize(), "Tuned", "Difference"]]
    for row in held_out:
        scores = [_shown(row, key) for key in ("before", "tuned", "gain")]
        table.append([row["dataset"], row["view"], str(row["patients"]), *scores])

    originals = [row for row in held_out if row["view"] == VERSIONS[0]]
    sentences = [
        f"On {row['patients']} held-out patients of {row['dataset']}, the tuned filter's Dice is {row['tuned']:.3f}, "
        f"and that of {name} {row['before']:.3f}: a difference of {_shown(row, 'gain')}."
        for row in originals
    ]
    worse = [f"{row['dataset']} ({row['view']})" for row in held_out if row["gain"] < 0]
    sentences.append(f"It is behind on {', '.join(worse)}." if worse else "It is no worse on the altered copies.")
    method = (
        f"The score is Dice between the chosen {level}s and the mask, averaged over each photograph, a dim copy and a "
        f"copy with a grey, noisy surround. Intervals are 95% t intervals over patients. {'; '.join(counts)}."
    )
    return SearchFindings(
        answer=" ".join(sentences),
        method=method,
        label="Dice",
        reference=search_metrics([masked.searched for masked in sets.values()], before, level)["dice"],
        reference_name=name,
        won=all((row["gain_low"] or 0) > 0 for row in originals),
        held_out=held_out,
        tables={"Dice on held-out patients": table},
        overlays=overlays,
    )


def _compare(masked: Masked, before: FrequencySettings, after: FrequencySettings, level: str) -> list[dict[str, Any]]:
    """A row for each version of the photographs, which summary.json calls its `view`."""
    patient = np.unique(masked.patients, return_inverse=True)[1]
    rows = []
    for version, old, new in zip(VERSIONS, masked.dice(before, level), masked.dice(after, level), strict=True):
        row: dict[str, Any] = {"view": version, "patients": int(patient.max()) + 1}
        for key, values in (("before", old), ("tuned", new), ("gain", new - old)):
            means = np.bincount(patient, values) / np.bincount(patient)
            spread = summarise_folds(means)
            low, high = (None, None) if len(means) < 2 else (spread["t_low"], spread["t_high"])
            row |= {key: float(means.mean()), f"{key}_low": low, f"{key}_high": high}
        rows.append(row)
    return rows


def _shown(row: Mapping[str, Any], key: str) -> str:
    return with_interval(row[key], row[f"{key}_low"], row[f"{key}_high"])


def _overlays(masked: Masked, filters: Mapping[str, FrequencySettings], level: str) -> str:
    def overlay(row: int, version: int, name: str) -> np.ndarray:
        image = masked.images[version, row]
        chosen = masked.chosen(image[None], filters[name], level)[0]
        lit = patch_mask(chosen, len(image), masked.patch_size if level == "token" else 1)
        ground, mask = np.where(lit, image * 0.8 + 45, image * 0.3), masked.coverage[row, ..., None] / 255
        return np.asarray(ground + mask * (np.where(lit, FOUND, MISSED) - ground), np.uint8)

    rows = np.unique(masked.patients, return_index=True)[1][:OVERLAID_PHOTOGRAPHS]
    columns = [(version, name) for version in (0, len(VERSIONS) - 1) for name in filters]
    images = [[masked.images[0, row], *(overlay(row, *column) for column in columns)] for row in rows]
    return image_grid(images, ["photograph", *(f"{VERSIONS[version]}:\n{name}" for version, name in columns)]).uri
