"""One encoder's analysis: it takes in blocks of traced photographs, and gives the tables' rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.analysis import decodability
from retlab.analysis.cka import LinearCka
from retlab.analysis.tracing import DEPTHS, FEW, FULL, HIGH, LOW, MOST, SUBSETS, Activations, ByLayer, watched_blocks
from retlab.config.evaluation import AnalyzeSettings
from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.errors import UserError
from retlab.evaluation.fitting import prediction_table, probe_fit
from retlab.evaluation.photographs import Features
from retlab.evaluation.plan import MACRO_AVERAGE, Plan
from retlab.evaluation.scoring import FitPredictions, estimate_metrics, number_units, predictions_by_fit
from retlab.evaluation.splits import Budget
from retlab.stats.bootstrap import Estimate, Floats, mean_of
from retlab.stats.metrics import Metrics, Weights, ranking
from retlab.stats.significance import holm

Row = dict[str, Any]
LAYER_PAIRS = ((FULL, HIGH), (FULL, LOW), (HIGH, LOW))
CONTRASTS = ((HIGH, FEW), (LOW, MOST), (HIGH, FULL))
PATIENT_GROUPS, LEAST_PATIENTS = 10, 4


def patient_groups(dataset: Dataset, seed: int) -> Indices:
    """For each photograph. The ridges are fitted on the even groups, and CKA's jackknife leaves out one at a time."""
    patients, places = np.unique(dataset.units, return_inverse=True)
    if len(patients) < LEAST_PATIENTS:
        raise UserError(
            f"The analyses need photographs of {LEAST_PATIENTS} patients. {dataset.name} has {len(patients)}."
        )
    return np.random.default_rng(seed).permutation(len(patients))[places] % PATIENT_GROUPS


def auroc_of(kind: Kind, predictions: pa.Table, units: Indices, draws: int, seed: int) -> Estimate:
    """As an evaluation would estimate it, without the other metrics."""

    def ranked(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
        return ranking(kind, fit.truth, fit.logits, weights)

    return estimate_metrics(kind, predictions_by_fit(predictions), units, draws, seed, ranked)["auroc"]


class EncoderAnalysis:
    """The running sums of one encoder's CKA and ridges, and the features for its probes."""

    def __init__(self, dataset: Dataset, plan: Plan | None, settings: AnalyzeSettings, blocks: int) -> None:
        self.dataset, self.plan, self.settings = dataset, plan, settings
        self.groups = patient_groups(dataset, settings.seed)
        self.to_fit, self.to_score = (np.flatnonzero(self.groups % 2 == side) for side in (0, 1))
        self._final = LinearCka([(FULL, name) for name in SUBSETS[1:]], PATIENT_GROUPS)
        self._layers = [LinearCka(LAYER_PAIRS) for _ in range(blocks)]
        self._products: ByLayer = {}
        self._errors: ByLayer = {}
        self._features: dict[str, Features] = {}  # kept only for the probes

    def add(self, rows: Indices, traced: Activations) -> None:
        """Rows of `to_fit` come with products, and those of `to_score` with errors."""
        last = {name: features[-1] for name, features in traced.features.items()}
        self._final.add(last, self.groups[rows])
        for block, alignment in enumerate(self._layers):
            alignment.add({name: features[block] for name, features in traced.features.items()})
        if self.plan:
            for name, features in last.items():
                if name not in self._features:
                    self._features[name] = np.zeros((len(self.groups), features.shape[1]), np.float32)
                self._features[name][rows] = features
        are_scored = self.groups[rows[0]] % 2 == 1
        for key, found in traced.decoded.items():
            if are_scored:
                self._errors.setdefault(key, np.zeros((len(self.groups), 3)))[rows] = found
            else:
                self._products[key] = self._products.get(key, 0) + found

    def ridges(self) -> ByLayer:
        return {key: decodability.solve(sums, self.settings.analysis.ridge) for key, sums in self._products.items()}

    def tables(self) -> dict[str, list[Row]]:
        aurocs = self._aurocs(self.plan) if self.plan else {}
        return {
            "token_subsets": list(self._subsets(aurocs)),
            "subset_comparisons": _contrasts(aurocs),
            "layer_cka": [
                {"block": block, "first": pair[0], "second": pair[1], "cka": alignment.value(pair)}
                for block, alignment in enumerate(self._layers, 1)
                for pair in LAYER_PAIRS
            ],
            "decodability": list(self._decodability()),
        }

    def per_image_r2(self) -> ByLayer:
        """Of `to_score`."""
        return {key: decodability.per_image_r2(found[self.to_score]) for key, found in self._errors.items()}

    def _subsets(self, aurocs: dict[str, dict[str, Estimate]]) -> Iterator[Row]:
        ratio = self.settings.frequency.ratio
        for name, share in zip(SUBSETS, (1, 1 - ratio, 1 - ratio, ratio, ratio), strict=True):
            about = {"subset": name, "tokens": share}
            yield about | _figures("", "cka", (1, 1, 1) if name == FULL else self._final.interval((FULL, name)))
            for task, found in aurocs.items():
                yield about | _figures(task, "auroc", (found[name].value, *found[name].interval()))

    def _aurocs(self, plan: Plan) -> dict[str, dict[str, Estimate]]:
        """By task and subset. Each probe is fitted and tested on the same subset, and all share their draws."""
        found: dict[str, dict[str, Estimate]] = {}
        for cohort in (cohort for cohort in plan.cohorts if cohort.task.kind != "regression"):
            units = number_units(self.dataset.units, plan.rows(cohort.dataset, tested_only=True))
            for name, features in self._features.items():
                folds, own = range(len(cohort.splits.folds)), {cohort.dataset: features}
                fits = [probe_fit(cohort, own, Budget(), fold, 0, plan.settings) for fold in folds]
                predictions, draws = prediction_table(cohort, fits), self.settings.analysis.draws
                auroc = auroc_of(cohort.task.kind, predictions, units, draws, self.settings.seed)
                found.setdefault(cohort.task.name, {})[name] = auroc
        scored = [cohort for cohort in plan.cohorts if cohort.task.name in found]
        defined = [cohort for cohort in scored if not math.isnan(found[cohort.task.name][FULL].value)]
        if len(defined) > 1:
            by_task, weights = [found[cohort.task.name] for cohort in defined], plan.weights(defined)
            found[MACRO_AVERAGE] = {name: mean_of([aurocs[name] for aurocs in by_task], weights) for name in SUBSETS}
        return found

    def _decodability(self) -> Iterator[Row]:
        blocks, patients = watched_blocks(len(self._layers)), self.dataset.units[self.to_score]
        for (source, depth), each in self.per_image_r2().items():
            errors, draws = self._errors[source, depth][self.to_score], self.settings.analysis.draws
            pooled, low, high = decodability.pooled_r2(errors, patients, draws, self.settings.seed)
            defined: Floats = each[~np.isnan(each)]
            quartiles = np.quantile(defined, [0.25, 0.5, 0.75]).tolist() if len(defined) else [math.nan] * 3
            about = {"source": source, "depth": depth, "block": blocks[DEPTHS.index(depth)] + 1}
            about |= {"pooled_r2": pooled, "ci_low": low, "ci_high": high}
            about |= dict(zip(("per_image_q1", "per_image_median", "per_image_q3"), quartiles, strict=True))
            yield about | {"fitted_on": len(self.to_fit), "scored_on": len(self.to_score)}


def _figures(task: str, metric: str, interval: tuple[float, float, float]) -> Row:
    return {"task": task, "metric": metric} | dict(zip(("value", "ci_low", "ci_high"), interval, strict=True))


def _contrasts(aurocs: dict[str, dict[str, Estimate]]) -> list[Row]:
    rows: list[Row] = []
    for task, found in aurocs.items():
        for first, second in CONTRASTS:
            change = found[first] - found[second]
            figures = _figures(task, "auroc", (change.value, *change.interval()))
            rows.append({"subset": first, "minus": second} | figures | {"p_value": change.p_value()})
    return [row | {"p_holm": float(p)} for row, p in zip(rows, holm([row["p_value"] for row in rows]), strict=True)]
