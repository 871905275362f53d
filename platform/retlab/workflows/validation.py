"""`pretrain --eval`: probes during a run, and the choice and verdict after it. No test label is read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from retlab.cluster.connection import Cluster
from retlab.config.evaluation import EvaluateSettings, ScoredPart
from retlab.config.loading import resolve
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.data.selection import HeldOut
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import JOINED
from retlab.encoders.loading import load_encoder
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.fitting import probe_fit
from retlab.evaluation.held_out import on_held_out_patients
from retlab.evaluation.overlap import leave_out_seen
from retlab.evaluation.plan import make_plan
from retlab.evaluation.protocols.probe import Probe
from retlab.evaluation.splits import Budget
from retlab.io.records import Record
from retlab.io.storage import Location
from retlab.pretraining.exports import CANDIDATES, candidates_of
from retlab.stats.bootstrap import mean_of_defined
from retlab.stats.metrics import PRIMARY, measure
from retlab.tracking import Tracker, mlflow_name
from retlab.workflows.evaluation import run_evaluation
from retlab.workflows.evaluation_grid import by_dataset, needed_photographs
from retlab.workflows.feature_precision import probe_precision
from retlab.workflows.features import Features, features_of, remember_features

MACRO_AUROC = "validation/macro_auroc"
HELD_OUT_SHARE = 1 / 3  # of the patients of a dataset that has no `val` split
AVERAGED = ("auroc", "auprc", "r2", "held_out_auroc")


class Validation:
    """Probes of a run's encoders, on labelled photographs that are not for testing."""

    headline = MACRO_AUROC

    def __init__(
        self,
        datasets: Sequence[Dataset],
        settings: PretrainSettings,
        tasks: Sequence[str] = (),
        score_on: ScoredPart = "validation",
    ) -> None:
        changes = {
            "seed": settings.seed,
            "separate_patient_ids": settings.separate_patient_ids,
            "allow_pretraining_overlap": settings.allow_pretraining_overlap,
            "splits.score_on": score_on,
            "features": {"device": settings.train.device, "precision": settings.train.precision},
            "tracking.experiment": settings.tracking.experiment,
        }
        self.plan = make_plan(datasets, (), tasks, resolve(EvaluateSettings, changes))
        self.corpus = needed_photographs(self.plan)
        self._measured: dict[str, dict[str, float]] = {}  # by the weights' fingerprint

    def hold_out(self, inherited_from: Sequence[Encoder], earlier: Record | None) -> None:
        """Score every task on one set of patients, whom neither the run's start nor its teachers have seen."""
        self.plan = on_held_out_patients(self.plan, HELD_OUT_SHARE)
        leave_out_seen(self.plan, inherited_from, earlier)
        self.corpus = needed_photographs(self.plan)

    def scored_rows(self) -> list[HeldOut]:
        """What the run mustn't train on."""
        return [(dataset, self.plan.rows(name, tested_only=True)) for name, dataset in self.plan.datasets.items()]

    def describe(self) -> str:
        part = self.plan.settings.splits.score_on
        return "; ".join(
            f"{cohort.dataset}, {cohort.task.name} "
            f"({sum(len(fold.test) for fold in cohort.splits.folds)} {part} photographs)"
            for cohort in self.plan.cohorts
        )

    def probe(self, features: Features, weights: str) -> dict[str, float]:
        """Metrics for MLflow. The features are cached under the weights' fingerprint, for the final comparison."""
        remember_features(weights, self.plan.settings.features.precision, self.corpus, features)
        self._measured[weights] = self.measure(features)
        return self._measured[weights]

    def features(self, cluster: Cluster, encoder: Encoder) -> Features:
        options = self.plan.settings.features
        return features_of(cluster, encoder, self.corpus, options.device, probe_precision(cluster, encoder, options))

    def measure(self, features: Features) -> dict[str, float]:
        spread = by_dataset(self.plan, features)
        defined: dict[str, list[tuple[Cohort, float]]] = defaultdict(list)
        metrics: dict[str, float] = {}
        for cohort in self.plan.cohorts:
            found = self._scores(cohort, spread)
            dataset, task = (mlflow_name(part.replace("/", " ")) for part in (cohort.dataset, cohort.task.name))
            key = f"validation/{dataset}/{task}"
            metrics |= {f"{key}/{name}": found[name] for name in {PRIMARY[cohort.task.kind], "auroc"} & found.keys()}
            for name in (name for name in AVERAGED if not math.isnan(found.get(name, math.nan))):
                defined[name].append((cohort, found[name]))
        for name, pairs in defined.items():
            cohorts, values = zip(*pairs, strict=True)
            metrics[f"validation/macro_{name}"] = float(np.average(values, weights=self.plan.weights(cohorts)))
        return metrics

    def export_best(self, cluster: Cluster, run: Location) -> tuple[str, dict[str, float | None]]:
        """Make the best of the probed encoders `encoder/`. Returns its name, and the score of each."""
        scores = {name: self._merit(cluster, load_encoder(folder)) for name, folder in candidates_of(run).items()}
        best = max(scores, key=lambda name: -math.inf if (score := scores[name]) is None else score)
        final: Any = load_encoder(run / CANDIDATES / best)
        if best != next(iter(scores)):
            last: Any = load_encoder(run / "encoder")
            last.save(run / "last")
            final.save(run / "encoder")
        return best, scores

    def judge(
        self, cluster: Cluster, run: Location, tracker: Tracker, best: str, scores: dict[str, float | None]
    ) -> dict[str, Any]:
        """Compare `encoder/` with the start.

        `verdict` is `better`, `worse` or `unclear`. A clear loss on any task makes it `worse`.
        """
        start, final = load_encoder(run / "start"), load_encoder(run / "encoder")
        plan = replace(self.plan, chosen_among={"pre-trained": len(scores) or 1})
        final.name, scores["start"] = "pre-trained", self._merit(cluster, start)
        result = run_evaluation(cluster, plan, [start, final], [Probe], run / "evaluation", tracker)
        lost = [row["task"] for row in result["leaderboard"] if row["encoder"] == start.name and row["clearly_best"]]
        ours, theirs = self._merit(cluster, final) if final.readout == JOINED else scores[best], scores["start"]
        return {
            "verdict": "worse" if lost else "better" if result["winner"] == final.name else "unclear",
            "worse_on": lost,
            "answer": result["answer"],
            "report": f"{run}/evaluation/report.html",
            "exported": best,
            "scores": scores,
            "beats_start": None if ours is None or theirs is None else ours > theirs,
        }

    def _merit(self, cluster: Cluster, encoder: Encoder) -> float | None:
        """Mean AUROC, or mean R² where all tasks are regressions."""
        found = self._measured.get(encoder.fingerprint) or self.measure(self.features(cluster, encoder))
        return found.get(MACRO_AUROC, found.get("validation/macro_r2"))

    def _scores(self, cohort: Cohort, features: dict[str, Features]) -> dict[str, float]:
        """Means over the folds. `held_out_auroc` pools their `val` photographs, which pre-training didn't see."""
        kind, name, folds = cohort.task.kind, cohort.dataset, cohort.splits.folds
        fits = [probe_fit(cohort, features, Budget(), fold, 0, self.plan.settings) for fold in range(len(folds))]
        logits = [fit.logits[name] for fit in fits]
        by_fold = [measure(kind, cohort.targets[fold.test], own) for fold, own in zip(folds, logits, strict=True)]
        found = {metric: float(mean_of_defined([fold[metric] for fold in by_fold])[0]) for metric in by_fold[0]}
        rows = np.concatenate([fold.test for fold in folds])
        held_out = np.array(self.plan.datasets[name].manifest["split"].to_pylist(), object)[rows] == "val"
        if len(folds) > 1 and held_out.any() and "auroc" in found:
            scaled = np.concatenate([fit.logits[name] / fit.temperature for fit in fits])  # so that folds compare
            pooled = measure(kind, cohort.targets[rows[held_out]], scaled[held_out])
            found["held_out_auroc"] = float(pooled["auroc"][0])
        return found
