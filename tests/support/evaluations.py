"""Evaluations of made-up features, with no photograph and no Ray."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import resolve
from retlab.data.copies import as_signatures
from retlab.data.dataset import Dataset
from retlab.data.labels.values import to_task
from retlab.evaluation.cells import plan_cells
from retlab.evaluation.fitting import fit_protocol, prediction_table
from retlab.evaluation.photographs import Photographs
from retlab.evaluation.plan import make_plan
from retlab.evaluation.protocols import find_protocols
from retlab.evaluation.result_tables import result_tables
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import Resampling, number_units, score
from retlab.evaluation.subgroups import subgroups
from retlab.reports.evaluation_report import evaluation_report
from retlab.reports.evaluation_summary import summarise


class Table(Dataset):
    """A dataset that is only its manifest."""

    def signatures(self):
        return as_signatures([])


def table(name, labels, layout="plain", **columns):
    count = len(next(iter(labels.values())))
    paths, blank = [f"{name}/{row}.jpg" for row in range(count)], pa.nulls(count, pa.string())
    visits = {"visit": columns["visit"]} if "visit" in columns else {}  # which is known by its place
    manifest = {"id": paths, "path": paths, "split": blank, "patient": blank, **visits, "eye": blank} | labels | columns
    tasks = [asdict(to_task(column, values)[0]) for column, values in labels.items()]
    details = {"name": name, "synthetic": False, "tasks": tasks, "shortcuts": {}, "problems": {}}
    dataset = Table(None, SimpleNamespace(details=details, inputs={"layout": layout}))
    vars(dataset)["manifest"] = pa.table(
        manifest | {"group": range(count), "fingerprint": paths, "file_fingerprint": paths}
    )
    return dataset


def plan_of(sources, external=(), **settings):
    return make_plan(
        sources, external, (), resolve(EvaluateSettings, {"report.draws": 200, "probe.c_grid": 1} | settings)
    )


def evaluated(plan, features, protocols=("probe",)):
    """`features` is by encoder and dataset."""
    cells, _ = plan_cells(plan, dict.fromkeys(features), find_protocols(protocols))
    predictions, scores = {}, {}
    for cell, method in cells.items():
        protocol, budget = method.protocol, method.budget
        cohort, inputs = plan.cohort_of(cell), {name: Photographs(one) for name, one in features[cell.encoder].items()}
        repeats = np.ndindex(len(cohort.splits.folds), protocol.seeds())
        fits = [fit for repeat in repeats for fit in fit_protocol(protocol, cohort, inputs, budget, *repeat)]
        for name in cohort.scored_on:
            dataset, scored = plan.datasets[name], cell._replace(dataset=name)
            predictions[scored] = prediction_table(cohort, fits).filter(pc.field("dataset") == name)
            units = number_units(dataset.units, plan.rows(name, tested_only=True))
            resampling = Resampling(units, len(name), 200, subgroups(dataset, plan.settings.report.subgroups))
            scores[scored] = score(cohort.task.kind, predictions[scored], resampling)
    return Results(plan, cells, predictions, scores)


def report_of(results, features):
    return evaluation_report(results, result_tables(results), summarise(results) | {"warnings": []}, features)
