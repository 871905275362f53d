"""A model's calibration and threshold, fitted again on a new site's cohort."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from retlab.clinical.cohorts import RECALIBRATED, ScoredCohort
from retlab.clinical.cross_validation import divide, out_of_fold, usual_repeats
from retlab.clinical.development import thresholds_at
from retlab.clinical.profile import out_of_fold_rates
from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.errors import UserError
from retlab.evaluation.cohorts import Cohort
from retlab.models.model import Model
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import Calibration, fit_platt_scaling

FOLDS = 5


def require_enough_cases(cohort: Cohort, dataset: Dataset) -> None:
    """Refuses a site on which a calibration would be little but noise."""
    rows = cohort.tested_rows(cohort.dataset)
    sides = {"with a label": rows}
    if cohort.task.kind == "binary":
        sides = {name: rows[cohort.targets[rows, 0] == side] for side, name in enumerate(("negative", "positive"))}
    for name, side in sides.items():
        if (cases := len(np.unique(dataset.units[side]))) < FOLDS:
            raise UserError(
                f"{cohort.dataset} has too few cases to recalibrate on: {cases} {name}, where {FOLDS} are needed."
            )


def recalibrate_on(site: ScoredCohort, model: Model, seed: int) -> tuple[Model, ScoredCohort]:
    """The site's model, from all its cohort, and that cohort's answers from recalibrations that didn't see them."""
    aim, profile, everyone = model.manifest.aim, model.manifest.development, np.arange(len(site.rows))

    def fit(rows: Indices) -> tuple[Calibration, Floats]:
        calibration = fit_platt_scaling(site.task.kind, site.truth[rows], site.logits[rows])
        thresholds = thresholds_at(site.task, site.truth[rows], calibration(site.logits[rows]), aim)
        has_both_sides = (site.truth[rows] == 0).any(0) & (site.truth[rows] == 1).any(0)
        if site.task.kind == "multilabel":  # a label that the site can't recalibrate stays as it was
            thresholds = np.where(has_both_sides, thresholds, site.thresholds)
        return calibration, thresholds

    def fit_and_answer(rows: Indices) -> Floats:
        calibration, thresholds = fit(rows)
        return np.stack([calibration(site.logits), np.broadcast_to(thresholds, site.logits.shape)])

    repeats = divide(site.task, site.truth, site.units, everyone, FOLDS, usual_repeats(len(everyone)), seed)
    logits, row_thresholds = out_of_fold(site.task, repeats, fit_and_answer)
    scored = replace(site, role=RECALIBRATED, logits=logits, thresholds=row_thresholds)
    calibration, thresholds = fit(everyone)
    profile = profile and profile | {"out_of_fold": out_of_fold_rates(scored)}
    site_model = model.recalibrated(
        *calibration, thresholds if aim else np.empty(0), aim, site.name, development=profile
    )
    return site_model, scored
