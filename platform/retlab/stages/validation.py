"""`pretrain --eval`: probes during a run, and the verdict after it. Both read only training and validation labels."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import resolve
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.encoders.loading import load_encoder
from retlab.evaluation.fitting import probe_fit
from retlab.evaluation.plan import PROBE, make_plan
from retlab.evaluation.splits import Budget
from retlab.stages.cluster import Cluster
from retlab.stages.evaluate import run_evaluation
from retlab.stages.evaluation_grid import by_dataset, needed_photographs
from retlab.stages.features import Features, remember_features
from retlab.stats.metrics import PRIMARY, measure
from retlab.storage import Location
from retlab.tracking import Tracker

MACRO_AUROC = "validation/macro_auroc"


class Validation:
    headline = MACRO_AUROC

    def __init__(self, datasets: Sequence[Dataset], settings: PretrainSettings, tasks: Sequence[str] = ()) -> None:
        changes = {
            "seed": settings.seed,
            "splits.score_on": "validation",
            "features": {"device": settings.train.device, "precision": settings.train.precision},
            "tracking.experiment": settings.tracking.experiment,
        }
        self.plan = make_plan(datasets, (), tasks, resolve(EvaluateSettings, changes))
        self.corpus = needed_photographs(self.plan)

    def describe(self) -> str:
        return "; ".join(
            f"{question.dataset}, {question.task.name} ({len(question.splits.folds[0].test)} validation photographs)"
            for question in self.plan.questions
        )

    def probe(self, features: Features, weights: str) -> dict[str, float]:
        """Metrics for MLflow. The features are cached under the weights' fingerprint, for the final comparison."""
        remember_features(weights, self.plan.settings.features.precision, self.corpus.fingerprint.tolist(), features)
        return self.measure(features)

    def measure(self, features: Features) -> dict[str, float]:
        spread = by_dataset(self.plan, features)
        defined: dict[str, list[float]] = {"auroc": [], "auprc": []}
        metrics: dict[str, float] = {}
        for question in self.plan.questions:
            kind, name = question.task.kind, question.dataset
            fit = probe_fit(question, spread, Budget(), 0, 0, self.plan.settings)
            found = measure(kind, question.targets[question.tested_rows(name, 0)], fit.logits[name])
            key = "/".join(re.sub(r"[^\w-]+", "_", part) for part in ("validation", name, question.task.name))
            metrics |= {
                f"{key}/{metric}": float(found[metric][0]) for metric in {PRIMARY[kind], "auroc"} & found.keys()
            }
            for metric, values in defined.items():
                values += [value for value in found.get(metric, ()) if not math.isnan(value)]
        return metrics | {f"validation/macro_{name}": float(np.mean(one)) for name, one in defined.items() if one}

    def judge(self, cluster: Cluster, run: Location, tracker: Tracker) -> dict[str, Any]:
        """`verdict` is `better`, `worse` or `unclear`. A clear loss on any task makes it `worse`."""
        start, final = load_encoder(run / "start"), load_encoder(run / "encoder")
        final.name = "pre-trained"
        result = run_evaluation(cluster, self.plan, [start, final], [PROBE], run / "evaluation", tracker)
        lost = [row["task"] for row in result.leaderboard if row["encoder"] == start.name and row["clearly_best"]]
        verdict = "worse" if lost else "better" if result.winner == final.name else "unclear"
        return {"verdict": verdict, "worse_on": lost, "answer": result.answer, "report": f"{result.out}/report.html"}
