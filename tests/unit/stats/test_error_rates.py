"""A small form of the simulation behind docs/statistics.md."""

import numpy as np
import pytest
from scipy import stats

from error_rates import every_metric, five_folds, one_test_set
from retlab.evaluation.scoring import FitPredictions, estimate_metrics


def within(share, studies):
    """A share, and two standard errors of a simulation of this size."""
    return share + 2 * (share * (1 - share) / studies) ** 0.5


@pytest.mark.parametrize("positives", [1, 3])
def test_few_positives_get_no_interval_and_no_winner(positives):
    rates = one_test_set(positives, 0.95, 5, rival=0.5)
    assert (rates.withheld, rates.winner) == (1, 0)


@pytest.mark.parametrize(
    ("simulate", "positives", "auroc", "studies"),
    [
        (one_test_set, 10, 0.95, 100),
        (one_test_set, 30, 0.9, 100),
        (lambda *given: one_test_set(*given, eyes=2), 30, 0.5, 150),
        (five_folds, 30, 0.5, 60),
    ],
)
def test_intervals_cover_and_equal_encoders_are_rarely_told_apart(simulate, positives, auroc, studies):
    rates = simulate(positives, auroc, studies)
    assert rates.withheld == 0
    assert 1 - rates.covered <= within(0.05, studies)
    assert rates.winner <= within(0.05, studies)
    assert rates.width < 0.45


def test_a_real_difference_is_found():
    assert one_test_set(30, 0.9, 40, rival=0.7).winner > 0.8


def test_every_metric_covers_beside_a_class_of_three():
    found = every_metric("multilabel", 3, 0.5, 60)
    assert {"auroc", "macro_f1", "sensitivity", "brier"} <= found.keys()
    for metric, rates in found.items():
        assert rates.withheld == 0, metric
        assert 1 - rates.covered <= within(0.07, 60), metric


def test_a_large_test_set_keeps_the_plain_bootstraps_interval():
    truth, rows = (np.arange(1000) < 400) * 1.0, np.arange(1000)
    scores = np.random.default_rng(0).normal(1.5 * truth)

    def auroc(positives, negatives, axis):
        return stats.mannwhitneyu(positives, negatives, axis=axis).statistic / (400 * 600)

    expected = stats.bootstrap((scores[:400], scores[400:]), auroc, n_resamples=2000, rng=0).confidence_interval
    found = estimate_metrics("binary", [FitPredictions(0, 0, rows, truth[:, None], scores[:, None])], rows, 2000, 0)
    assert found["auroc"].interval() == pytest.approx(expected, abs=0.003)
