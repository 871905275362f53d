"""The scorer of masks: Dice and AUPRC over pooled pixels, with patients resampled."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.data.masks.classes import LESIONS
from retlab.data.read_plan import Indices
from retlab.evaluation.columns import as_lists, as_matrix, constant_columns
from retlab.evaluation.scoring import Resampling, Scorer, Scores
from retlab.stats.bootstrap import Estimate, Floats, bootstrap
from retlab.stats.metrics import Flags
from retlab.stats.overlap import BINS, Counts, auprc, confusion, dice
from retlab.stats.small_samples import CaseCounts

CONFUSION = ("hits", "false_alarms", "misses")
DRAWS_AT_ONCE = 500


def pixel_table(rows: Indices, counts: Counts, **fit: Any) -> pa.Table:
    """One fit's predictions of one class, from `counts` [photographs, 2, BINS]. Those with no pixels are unknown."""
    known = counts.any((1, 2))
    confused = dict(zip(CONFUSION, confusion(counts[known], fit["threshold"]).T, strict=True))
    histograms = as_lists(counts[known].reshape(-1, 2 * BINS).astype(np.float64))
    return constant_columns(fit, {"row": rows[known], **confused, "histograms": histograms})


def confusion_of(table: pa.Table) -> Counts:
    return np.column_stack([table[name] for name in CONFUSION])


def histograms_of(table: pa.Table) -> Floats:
    return as_matrix(table["histograms"]).reshape(-1, 2, BINS)


def score_masks(task: str, table: pa.Table, resampling: Resampling) -> Scores:
    """Of a `pixel_table`. The folds' pixels are pooled too, each at its own threshold."""
    confused, histograms = confusion_of(table), histograms_of(table)
    rows, folds = table["row"].to_numpy(), table["fold"].to_numpy()
    units, scored = resampling.units[rows], np.unique(rows)
    train_labels = float(np.mean(table["train_labels"]))
    primary = "auprc" if task in LESIONS else "dice"  # as each literature reports it

    def measure(weights: Floats) -> dict[str, Floats]:
        """[B, photographs] to [B]."""
        parts = np.split(weights, range(DRAWS_AT_ONCE, len(weights), DRAWS_AT_ONCE))
        areas = np.concatenate([auprc(np.tensordot(part, histograms, 1)) for part in parts])
        return {"dice": np.where(np.isnan(areas), np.nan, dice(weights @ confused)), "auprc": areas}

    def count_cases(members: Flags) -> Floats:
        return np.array([len(np.unique(units[members]))], np.float64)

    is_marked, is_called = histograms[:, 1].sum(1) > 0, confused[:, :2].sum(1) > 0
    cases = CaseCounts(len(np.unique(units)), count_cases(is_marked), count_cases(~is_marked), count_cases(is_called))

    # Each fold trains on the others' test cases, which adds to the variance, as in `with_few_cases`.
    in_other_folds = len(scored) - len(rows) / len(np.unique(folds))
    overlap = min(1, train_labels / in_other_folds) if in_other_folds else 0

    def widened(estimate: Estimate) -> Estimate:
        draws = estimate.value + math.sqrt(1 + overlap) * (estimate.draws - estimate.value)
        return replace(estimate, draws=draws, cases=cases.positive[0], limits=(0, 1))

    drawn = bootstrap(lambda counts: measure(counts[units].T), resampling.cases, resampling.draws, resampling.seed)
    estimates = {name: widened(estimate) for name, estimate in drawn.items()}
    is_in_fold = np.unique(folds)[:, None] == folds  # [folds, photographs]
    return Scores.of(
        estimates,
        primary,
        averaged=MASKS.averaged,
        repeats=measure(is_in_fold.astype(float))[primary].tolist(),
        train_labels=train_labels,
        validation_labels=float(np.mean(table["validation_labels"])),
        rows=scored,
        cases=cases,
    )


MASKS = Scorer(
    score=lambda task, table, resampling: score_masks(task.name, table, resampling),
    derived_columns=lambda task, table: {"dice": dice(confusion_of(table))},
    why_undefined=lambda metric: "no scored photograph has this class",
    averaged=("dice", "auprc"),
    averages_datasets=False,
)
