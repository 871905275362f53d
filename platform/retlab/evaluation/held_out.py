"""One set of held-out patients for all of a dataset's tasks, so that pre-training can leave them all out."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from retlab.data.dataset import Dataset
from retlab.errors import UserError
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.plan import Plan
from retlab.evaluation.splits import CannotSplit, make_splits, strata
from retlab.stats.metrics import Flags


def on_held_out_patients(plan: Plan, share: float) -> Plan:
    """The plan, with every task scored on its dataset's `val` split, or else on the same `share` of its patients.

    No patient of a test split is read.
    """
    cohorts, warnings = [], list(plan.warnings)
    for name, dataset in plan.datasets.items():
        own = [cohort for cohort in plan.cohorts if cohort.dataset == name]
        split = np.array(dataset.manifest["split"].to_pylist(), object)
        has_label = np.any([_is_labelled(cohort) for cohort in own], 0)
        usable = has_label & ~np.isin(dataset.units, dataset.units[split == "test"])
        held_out = usable & (split == "val")
        if own and (not held_out.any() or np.array_equal(held_out, usable)):
            held_out = _draw_patients(dataset, own, usable, share, plan.settings.seed)
        for cohort in own:
            try:
                cohorts.append(_scored_on(cohort, plan, usable, held_out))
            except CannotSplit as reason:
                warnings.append(f"{name}, {cohort.task.name} is skipped: {reason}.")
    if not cohorts:
        raise UserError("\n".join(["No task can be scored on held-out patients.", *warnings]))
    return replace(plan, cohorts=cohorts, warnings=warnings)


def _is_labelled(cohort: Cohort) -> Flags:
    return np.asarray(~np.isnan(cohort.targets).all(1))


def _draw_patients(dataset: Dataset, cohorts: list[Cohort], usable: Flags, share: float, seed: int) -> Flags:
    """Patients are sorted by their labels and taken at even steps, so that each class gives about its share."""
    rows = np.flatnonzero(usable)
    patients, patient_of_row = np.unique(dataset.units[rows], return_inverse=True)
    classes = np.full((len(cohorts), len(patients)), -2)  # below any stratum, for a patient without the label
    for own, cohort in zip(classes, cohorts, strict=True):
        known = _is_labelled(cohort)[rows]
        np.maximum.at(own, patient_of_row[known], strata(cohort.task.kind, cohort.targets[rows[known]]))
    rarest_last = sorted(classes, key=lambda own: -np.unique(own, return_counts=True)[1].min())
    tie_break = np.random.default_rng(seed).random(len(patients))
    order = np.lexsort([tie_break, *rarest_last])  # by the last key first
    taken_so_far = np.floor(share * np.arange(len(patients) + 1) + 0.5)
    is_taken = np.diff(taken_so_far) > 0
    return usable & np.isin(dataset.units, patients[order[is_taken]])


def _scored_on(cohort: Cohort, plan: Plan, usable: Flags, held_out: Flags) -> Cohort:
    labelled = usable & _is_labelled(cohort)
    if not (labelled & held_out).any() or not (labelled & ~held_out).any():
        raise CannotSplit("it needs labels both among the held-out patients and among the others")
    targets = np.where(usable[:, None], cohort.targets, np.nan)
    parts = np.where(held_out, "test", "train").tolist()  # to `make_splits`, the part that is scored is the test
    how = plan.settings.splits.model_copy(update={"score_on": "test"})
    units = plan.datasets[cohort.dataset].units
    return replace(cohort, splits=make_splits(cohort.task.kind, targets, parts, units, how, plan.settings.seed))
