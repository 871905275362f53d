import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import beta, binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score

from retlab.clinical.findings import AGREES, FAILED, HELD, UNKNOWN, calibration_verdict, promise_verdict
from retlab.clinical.outcomes import Outcome, as_outcomes, as_reported, class_titles, outcome_names
from retlab.clinical.performance import (
    DECISION_RISKS,
    Statistic,
    at_prevalence,
    estimates,
    net_benefit,
    operating_point,
    risk_calibration,
    share,
)
from retlab.data.tasks import Task


def outcome(count=600, seed=0, slope=1.0, shift=0.0):
    random = np.random.default_rng(seed)
    odds = random.normal(-1, 1.5, count)
    truth = (random.random(count) < expit(slope * odds + shift)).astype(float)
    return Outcome("sick", truth, odds, odds + 1, np.arange(count), np.arange(count))


def test_the_operating_point_has_scikit_learns_counts_and_scipys_intervals():
    one = outcome()
    (cleared, alarms), (missed, found) = confusion_matrix(one.truth, one.margin > 0)
    expected = {"sensitivity": (found, missed), "specificity": (cleared, alarms)}
    for name, (right, wrong) in (expected | {"ppv": (found, alarms), "npv": (cleared, missed)}).items():
        figure = operating_point(one)[name]
        assert (figure.count, figure.of) == (right, right + wrong)
        assert (figure.low, figure.high) == pytest.approx(binomtest(right, right + wrong).proportion_ci(), abs=1e-6)
    drawn = estimates(one, len(one), 200, 0, regression=False)
    assert drawn["auroc"].value == pytest.approx(roc_auc_score(one.truth, one.log_odds))
    assert drawn["sensitivity"].value == pytest.approx(found / (found + missed))


def test_predictive_values_at_the_cohorts_own_prevalence_are_the_counted_ones():
    found = operating_point(outcome())
    moved = at_prevalence(found["sensitivity"], found["specificity"], found["prevalence"].value)
    assert [one.value for one in moved.values()] == pytest.approx([found["ppv"].value, found["npv"].value])
    assert all(one.low < one.value < one.high for one in moved.values())


def test_calibration_has_scikit_learns_slope_and_intervals_that_cover():
    one = outcome(slope=0.6)
    theirs = LogisticRegression(C=1e9, tol=1e-10).fit(one.log_odds[:, None], one.truth)
    assert risk_calibration(one)["calibration_slope"].value == pytest.approx(theirs.coef_[0, 0], abs=1e-4)
    found = [risk_calibration(outcome(200, seed, shift=0.7)) for seed in range(300)]
    assert 0.92 < np.mean([each["calibration_slope"].covers(1) for each in found]) < 0.99
    assert 0.92 < np.mean([each["calibration_intercept"].covers(0.7) for each in found]) < 0.99


def test_classes_that_never_overlap_have_no_slope():
    odds = np.linspace(-3, 3, 40)
    apart = Outcome("sick", (odds > 0).astype(float), odds, odds, np.arange(40), np.arange(40))
    assert np.isnan(risk_calibration(apart)["calibration_slope"].value)


def test_net_benefit_is_true_positives_less_weighted_false_ones():
    one = outcome()
    (_, alarms), (_, found) = confusion_matrix(one.truth, expit(one.log_odds) >= 0.2)
    model, everyone = (curve[DECISION_RISKS == 0.2][0] for curve in net_benefit(one))
    assert model == pytest.approx((found - alarms / 4) / len(one))
    assert everyone == pytest.approx(one.truth.mean() - (1 - one.truth.mean()) / 4)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [((0.93, 0.88, 0.96), HELD), ((0.88, 0.84, 0.92), AGREES), ((0.8, 0.7, 0.89), FAILED), ((1, 0.4, 1), UNKNOWN)],
)
def test_a_promise_is_judged_by_its_interval(found, verdict):
    assert promise_verdict(Statistic(*found), 0.9, 30).word == verdict
    assert promise_verdict(Statistic(), 0.9, 0).word == UNKNOWN


@pytest.mark.parametrize(("found", "cases", "photographs_each"), [(4, 4, 1), (9, 10, 1), (8, 10, 2), (3, 5, 1)])
def test_too_few_to_tell_says_how_many_more_cases_would(found, cases, photographs_each):
    def tells(total):
        low, high = beta.ppf(
            [0.025, 0.975], found / cases * total + np.r_[0, 1], (1 - found / cases) * total + np.r_[1, 0]
        )
        return low >= 0.75 or high < 0.9

    patients = np.arange(cases).repeat(photographs_each)
    word, more = promise_verdict(share(patients < found, patients), 0.9, cases)
    assert word == UNKNOWN
    assert tells(cases + more)
    assert not tells(cases + 0.9 * more - 1)


def judged(cohort):
    return calibration_verdict(risk_calibration(cohort), cohort.cases(), cohort.rarer_cases)


def test_calibration_is_judged_only_with_enough_cases():
    cohorts = {HELD: outcome(1500), FAILED: outcome(1500, shift=1), UNKNOWN: outcome(25)}
    assert [judged(cohort).word for cohort in cohorts.values()] == list(cohorts)


def test_about_as_many_more_cases_as_stated_would_judge_the_calibration():
    small = outcome(50)
    word, more = judged(small)
    larger = Outcome.joined([small] * math.ceil(1 + more / 50))
    assert word == UNKNOWN
    assert judged(replace(larger, units=np.arange(len(larger)))).word != UNKNOWN
    assert more < 150


@pytest.mark.parametrize(
    ("task", "classes", "name", "titles"),
    [
        ("ICDR>=2", ("not ICDR>=2", "ICDR>=2"), None, ["ICDR>=2", "ICDR>=2: no", "ICDR>=2: yes"]),
        ("ICDR>=2", ("not ICDR>=2", "ICDR>=2"), "Referable", ["Referable", "Referable: no", "Referable: yes"]),
        ("ICDR in 2,3", ("not 2 or 3", "2 or 3"), None, ["ICDR=2 or 3", "ICDR=2 or 3: no", "ICDR=2 or 3: yes"]),
        ("ICDR", ("1", "0"), None, ["ICDR=0", "ICDR: 1", "ICDR: 0"]),
    ],
)
def test_an_outcome_and_its_classes_read_well(task, classes, name, titles):
    reported = as_reported(Task(task, "binary", ("ICDR",), classes=classes), name)
    assert [*outcome_names(reported), *class_titles(reported)] == titles


@given(st.lists(st.tuples(st.sampled_from([None, *"abc"]), st.booleans(), st.integers(-9, 9)), min_size=1, max_size=20))
def test_a_patient_has_the_worst_of_their_photographs_or_the_mean(photographs):
    keys, truth, odds = zip(*photographs, strict=True)
    rows, odds = np.arange(len(keys)), np.array(odds, float)
    one = Outcome("sick", np.array(truth, float), odds, odds - 1, rows, rows)
    for worst, combine in ((True, max), (False, np.mean)):
        merged = one.merged(keys, worst)
        assert sorted(keys[row] for row in merged.rows) == sorted(set(keys) - {None})
        for row, sick, score, margin in zip(merged.rows, merged.truth, merged.log_odds, merged.margin, strict=True):
            own = [photograph for photograph in photographs if photograph[0] == keys[row]]
            assert sick == any(each[1] for each in own)
            assert [score, margin + 1] == pytest.approx([combine([each[2] for each in own])] * 2)


def test_an_ordinal_task_asks_about_each_grade_or_above():
    random, rows = np.random.default_rng(0), np.arange(50)
    logits, truth = random.normal(size=(50, 3)), random.integers(3, size=(50, 1)).astype(float)
    task = Task("grade", "ordinal", ("grade",), (0, 1, 2), ("0", "1", "2"))
    some, severe = as_outcomes(task, truth, logits, np.empty(0), rows, rows)
    assert (some.name, severe.name) == ("grade 1 or above", "grade 2")
    assert expit(some.log_odds) == pytest.approx(softmax(logits, axis=1)[:, 1:].sum(1))
    assert (some.truth == (truth[:, 0] >= 1)).all()
    assert ((some.margin > 0) == (logits.argmax(1) >= 1)).all()
