"""An encoder's validation predictions, which a search keeps in `predictions/`, and their bootstrap over patients."""

from __future__ import annotations

import math

import pyarrow as pa
import pyarrow.compute as pc

from retlab.data.tasks import Kind
from retlab.evaluation.fitting import prediction_table, probe_fit
from retlab.evaluation.plan import Plan
from retlab.evaluation.scoring import FitPredictions, estimate_metrics, predictions_by_fit
from retlab.evaluation.splits import Budget
from retlab.stats.bootstrap import Estimate, mean_of
from retlab.stats.metrics import Metrics, Weights, ranking
from retlab.workflows.evaluation_grid import by_dataset, resampling_of
from retlab.workflows.features import Features

DRAWS = 2000


def validation_predictions(plan: Plan, features: Features) -> pa.Table:
    """A row for each task and scored photograph. `features` are those of the plan's needed photographs."""
    spread, tables = by_dataset(plan, features), []
    for cohort in plan.cohorts:
        folds = range(len(cohort.splits.folds))
        table = prediction_table(
            cohort, [probe_fit(cohort, spread, Budget(), fold, 0, plan.settings) for fold in folds]
        )
        table = table.append_column("task", pa.repeat(cohort.task.name, len(table)))
        tables.append(table.append_column("unit", [plan.datasets[cohort.dataset].units[table["row"].to_numpy()]]))
    return pa.concat_tables(tables)


def macro_auroc(plan: Plan, predictions: pa.Table) -> Estimate:
    """The mean over the tasks that have an AUROC. One plan always gives the same draws of patients."""
    cohorts, aurocs = [], []
    for cohort in (cohort for cohort in plan.cohorts if cohort.task.kind != "regression"):
        own = predictions.filter((pc.field("dataset") == cohort.dataset) & (pc.field("task") == cohort.task.name))
        patients = resampling_of(plan, cohort.dataset)
        found = estimate_metrics(
            cohort.task.kind, predictions_by_fit(own), patients.units, DRAWS, patients.seed, _auroc
        )
        if not math.isnan(found["auroc"].value):
            cohorts.append(cohort)
            aurocs.append(found["auroc"])
    return mean_of(aurocs, plan.weights(cohorts))


def _auroc(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
    return {"auroc": ranking(kind, fit.truth, fit.logits, weights)["auroc"]}
