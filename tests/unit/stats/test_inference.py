from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from retlab.stats import bootstrap as resampling
from retlab.stats.bootstrap import bootstrap, mean_of, mean_of_repeats
from retlab.stats.calibration import fit_temperature, threshold_at
from retlab.stats.significance import (
    clopper_pearson,
    clustered_proportion,
    compare_folds,
    delong,
    holm,
    summarise_folds,
)


def with_moments(mean, sd):
    values = np.array([-2, -0.5, 0, 1, 1.5])
    return mean + sd * values / values.std(ddof=1)


@pytest.mark.parametrize(
    ("mean", "sd", "interval"), [(0.646781, 0.043128, (0.593, 0.7)), (0.718056, 0.137611, (0.547, 0.889))]
)
def test_the_thesis_t_intervals(mean, sd, interval):
    found = summarise_folds(with_moments(mean, sd))
    assert (round(found["t_low"], 3), round(found["t_high"], 3)) == interval


def test_the_thesis_paired_t_test_and_templates():
    differences = with_moments(0.0356069, (0.0726698 - 0.0356069) * 5**0.5 / stats.t.ppf(0.975, 4))
    assert compare_folds(differences)["paired_t_p"] == pytest.approx(0.05596, abs=1e-5)
    templates = summarise_folds([0.866944, 0.935972, 0.960764])
    assert (round(templates["mean"], 3), round(templates["sd"], 3)) == (0.921, 0.049)


def test_five_folds_that_all_agree_reach_wilcoxons_floor():
    found = compare_folds([1, 2, 3, 4, 10])
    assert (found["wilcoxon_p"], found["median_difference"], found["cohens_d"]) == pytest.approx(
        (0.0625, 3, 4 / 12.5**0.5)
    )


@pytest.mark.parametrize("size", [30, 600])
def test_bca_matches_scipy_on_a_skewed_sample(size, monkeypatch):
    monkeypatch.setattr(resampling, "COUNTS_PER_CHUNK", 2**15)
    sample = np.random.default_rng(1).lognormal(0, 1.2, size)
    found = bootstrap(lambda counts: {"mean": sample @ counts / counts.sum(0)}, size, 40_000, 0)["mean"]
    expected = stats.bootstrap([sample], np.mean, n_resamples=40_000, rng=0).confidence_interval
    assert found.value == pytest.approx(sample.mean())
    assert found.interval() == pytest.approx(expected, abs=0.03 * (expected.high - expected.low))


def test_a_mean_over_independent_samples_matches_scipy():
    samples = np.random.default_rng(2).exponential(size=(2, 25))
    parts = [bootstrap(lambda c, s=s: {"": s @ c / c.sum(0)}, 25, 40_000, seed)[""] for seed, s in enumerate(samples)]
    expected = stats.bootstrap(samples, lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2, n_resamples=40_000, rng=0)
    assert mean_of(parts).interval() == pytest.approx(expected.confidence_interval, abs=0.02)


def test_seeds_that_agree_have_the_interval_of_one_of_them():
    sample = np.random.default_rng(2).exponential(size=25)
    one = replace(bootstrap(lambda c: {"": sample @ c / c.sum(0)}, 25, 500, 0)[""], cases=25, margins=(0.3, 0.1))
    assert mean_of_repeats([one] * 3).interval() == pytest.approx(one.interval())


def test_holm_by_hand():
    np.testing.assert_allclose(holm([0.01, 0.04, np.nan, 0.03, 0.005]), [0.03, 0.06, np.nan, 0.06, 0.02])
    assert holm([0.6, 0.9]).tolist() == [1, 1]


@given(st.integers(0, 30), st.integers(1, 30))
def test_clopper_pearson_matches_scipy(successes, failures):
    for count in (successes, failures):
        expected = stats.binomtest(count, successes + failures).proportion_ci(method="exact")
        assert clopper_pearson(count, successes + failures) == pytest.approx(expected, abs=1e-9)


def test_two_eyes_that_always_agree_are_one_trial():
    right, expected = np.arange(20) < 14, stats.binomtest(14, 20).proportion_ci(method="exact")
    assert clustered_proportion(right, np.arange(20), 20)[1:] == pytest.approx(expected)
    assert clustered_proportion(right.repeat(2), np.arange(40) // 2, 40)[1:] == pytest.approx(expected)
    assert clustered_proportion(np.ones(40, bool), np.arange(40) // 2, 40)[1] == pytest.approx(0.025 ** (1 / 20))


def test_delong_matches_its_definition_over_all_pairs():
    random = np.random.default_rng(0)
    positive = random.random(80) < 0.4
    scores = np.round(random.normal(np.outer([1.5, 0.7], positive)), 1)
    wins = (np.sign(scores[:, positive, None] - scores[:, None, ~positive]) + 1) / 2  # [encoder, positive, negative]
    covariance = np.cov(wins.mean(2)) / positive.sum() + np.cov(wins.mean(1)) / (~positive).sum()
    contrast = np.array([1, -1])
    chi_square = (contrast @ wins.mean((1, 2))) ** 2 / (contrast @ covariance @ contrast)
    assert delong(positive, *scores) == pytest.approx(stats.chi2.sf(chi_square, 1))
    assert delong(positive, scores[0], scores[0]) == 1


def test_the_temperature_undoes_a_known_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (20_000, 3))
    truth = (softmax(logits, 1).cumsum(1) < random.random((20_000, 1))).sum(1, keepdims=True).astype(float)
    assert fit_temperature("multiclass", truth, 3 * logits) == pytest.approx(3, rel=0.03)
    scores = logits[:500, :1]
    positive = (random.random((500, 1)) < expit(scores / 2)).astype(float)
    slope = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-9).fit(scores, positive[:, 0]).coef_[0, 0]
    assert fit_temperature("binary", positive, scores) == pytest.approx(1 / slope, rel=1e-3)


def test_no_temperature_is_fitted_to_one_class_or_to_no_mistake():
    logits = np.array([[-2], [-1], [0.5], [3]])
    for truth in ([0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]):
        assert fit_temperature("binary", np.array(truth, float)[:, None], logits) == 1
    assert fit_temperature("multiclass", np.zeros((3, 1)), np.eye(3)) == 1
    assert fit_temperature("multilabel", np.tile([0.0, 1], (4, 1)), logits.repeat(2, 1)) == 1


@given(st.integers(0, 999), st.sampled_from([0.85, 0.9]))
def test_the_threshold_gives_the_best_sensitivity_that_the_roc_curve_allows(seed, specificity):
    truth = np.arange(80) % 2
    scores = np.round(np.random.default_rng(seed).normal(truth), 1)
    called = scores > threshold_at(truth, scores, ("specificity", specificity), midway=False)
    false_rate, true_rate, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert 1 - called[truth == 0].mean() >= specificity - 1e-9
    assert called[truth == 1].mean() == pytest.approx(true_rate[false_rate <= 1 - specificity + 1e-9].max())
