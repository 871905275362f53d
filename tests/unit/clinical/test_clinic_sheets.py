"""Visits, graders, covariates and a new site's calibration, on made-up answers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score, recall_score

from retlab.clinical.covariates import covariate_features
from retlab.clinical.graders import compare_graders
from retlab.clinical.performance import operating_point, risk_calibration
from retlab.clinical.recalibration import recalibrate_on
from retlab.errors import UserError
from support.clinic import scored
from support.evaluations import table


def test_each_visit_is_scored_and_a_patient_is_still_one_case():
    columns = {"patient": [f"p{row // 4}" for row in range(12)], "eye": ["left", "right"] * 6}
    dataset = table("clinic", {"dr": [0, 0, 0, 1] * 3}, **columns)
    vars(dataset)["manifest"] = dataset.manifest.add_column(4, "visit", [["2020", "2020", "2023", "2023"] * 3])
    cohort = scored(dataset, "dr", np.tile([-1.0, -2, -1, 3], 3))
    levels = cohort.levels(cohort.outcomes[0], worst=True)
    assert len(levels["eyes"]) == 12
    assert (levels["patients"].truth.tolist(), levels["patients"].log_odds.tolist()) == ([0, 1] * 3, [-1, 3] * 3)
    assert levels["patients"].cases() == 3


def test_a_grader_and_the_model_are_judged_by_the_other_graders():
    random = np.random.default_rng(0)
    severity = random.normal(size=200)
    grades = {name: np.digitize(severity + random.normal(size=200) / 2, [-0.5, 0.5]) for name in ("Ann", "Bo", "Cy")}
    dataset = table("clinic", {"grade": np.median(list(grades.values()), 0).astype(int).tolist()})
    graded = {name: pa.table({"grade": given}) for name, given in grades.items()}
    vars(dataset)["graders"] = graded | {"Cy": pa.table({"grade": [*grades["Cy"][:50].tolist(), *[None] * 150]})}
    found = compare_graders(scored(dataset, "grade>=2", severity - 0.5), 0, 200, 0)

    ann, bo, cy = (given == 2 for given in grades.values())
    reference, (grader, model) = np.r_[bo, cy[:50]], found.graders["Ann"]
    for point, calls in ((grader, ann), (model, severity > 0.5)):
        assert point["sensitivity"].value == pytest.approx(recall_score(reference, np.r_[calls, calls[:50]]))
        assert point["specificity"].value == pytest.approx(recall_score(~reference, ~np.r_[calls, calls[:50]]))
    first, second = np.r_[ann, ann[:50], bo[:50]], np.r_[bo, cy[:50], cy[:50]]
    assert found.agreement["agreement"].value == pytest.approx(np.mean(first == second))
    assert found.agreement["kappa"].value == pytest.approx(
        cohen_kappa_score(np.r_[first, second], np.r_[second, first])
    )


def covariates_of(**columns):
    dataset = table("clinic", {"dr": [0, 1] * 4}, **columns)
    return covariate_features(dataset, dataset.tasks["dr"], list(columns) or ["dr"], np.arange(8))


def test_a_missing_number_is_marked_and_a_missing_category_is_one():
    values, shares = covariates_of(age=[50, None, 61, 72, 43, 55, 66, 70], sex=["F", "M", "unknown", None] * 2)
    assert np.isnan(values[:, 0]).tolist() == values[:, 1].tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    assert values[:4, 2:].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]
    assert [shares[:2].sum(), shares[2:].sum()] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "holds the label"),
        ({"age": [50, 999, 61, 72, 43, 55, 66, 70]}, "--missing 'age=999'"),
        ({"age": ["50", ">90", "61", "72", "43", "55", "66", "70"]}, "numbers, and also .?>90"),
        ({"sex": ["F"] * 8}, "is the same"),
        ({"surname": list("abcdefgh")}, "of their own"),
    ],
)
def test_a_covariate_that_would_mislead_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        covariates_of(**columns)


def test_recalibration_finds_the_sites_risks_and_scores_them_out_of_fold():
    random = np.random.default_rng(0)
    odds = random.normal(0, 3, 1500)
    truth = random.random(1500) < expit(0.5 * odds - 1)
    site = scored(table("site", {"dr": truth.astype(int).tolist()}), "dr", odds)
    manifest = SimpleNamespace(aim=("sensitivity", 0.9), development=None)
    model = SimpleNamespace(manifest=manifest, recalibrated=lambda *fitted, **_: fitted)
    (slope, intercept, threshold, *_), out_of_fold = recalibrate_on(site, model, 0)
    assert [slope[0], intercept[0]] == pytest.approx([0.5, -1], abs=0.1)
    assert np.mean(slope * odds[truth] + intercept > threshold) == pytest.approx(0.9, abs=0.003)
    assert risk_calibration(out_of_fold.outcomes[0])["calibration_slope"].covers(1)
    assert operating_point(out_of_fold.outcomes[0])["sensitivity"].covers(0.9)
    in_sample = replace(site, logits=slope * site.logits + intercept)
    briers = [risk_calibration(cohort.outcomes[0])["brier"].value for cohort in (in_sample, out_of_fold)]
    assert briers[0] < briers[1]
