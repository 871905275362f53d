from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from retlab.evaluation.comparison import PrimaryScore, clear_winner, compare, rankings, too_few_draws, verdict
from retlab.evaluation.plan import Cell
from retlab.stats.bootstrap import Estimate

NOISE = stats.norm.ppf(np.linspace(0.0001, 0.9999, 5000))


def scores_of(task="dr", dataset="data", **values):
    """Any difference from the first encoder has a standard error of 0.01."""
    return {
        Cell(dataset, task, name, "probe", "1", dataset): PrimaryScore(
            "auroc", Estimate(value, value + 0.01 * NOISE * bool(place), {0: NOISE})
        )
        for place, (name, value) in enumerate(values.items())
    }


def judged(scores):
    cells, comparisons = next(iter(rankings(scores).values())), compare(scores)
    return clear_winner(cells, comparisons), verdict(cells, scores, comparisons)


def test_a_winner_must_beat_every_other_encoder():
    assert judged(scores_of(a=0.9, b=0.8, c=0.7))[0] == "a"
    winner, words = judged(scores_of(a=0.9, b=0.895, c=0.7))
    assert winner is None
    assert words == "No clear difference in AUROC between a (0.900) and b (0.895). a is clearly ahead of c (0.700)."


def test_holm_counts_the_tests_of_one_dataset_and_no_others():
    marginal = scores_of(a=0.9, b=0.879)  # p is 0.036
    assert judged(marginal)[0] == "a"
    assert judged(marginal | scores_of(task="amd", a=0.9, b=0.9))[0] is None
    assert judged(marginal | scores_of(dataset="other", a=0.9, b=0.9))[0] == "a"


def test_an_encoder_that_was_chosen_among_several_must_lead_by_more():
    marginal = scores_of(a=0.9, b=0.879)
    assert [compare(marginal, chosen_among={name: 3})[0].winner for name in "ab"] == ["", "a"]


@pytest.mark.parametrize("draws", [119, 120])
@pytest.mark.parametrize(("encoders", "chosen_among"), [("abc", {}), ("ab", {"a": 3})])
def test_a_warning_comes_exactly_when_the_draws_are_too_few_for_a_huge_lead_to_win(draws, encoders, chosen_among):
    scores = {
        cell: PrimaryScore("auroc", replace(score.estimate, draws=score.estimate.draws[:draws]))
        for cell, score in scores_of(**dict(zip(encoders, (0.9, 0.7, 0.5), strict=False))).items()
    }
    comparisons = compare(scores, chosen_among=chosen_among)
    warnings = too_few_draws(comparisons, draws, chosen_among)
    assert bool(warnings) == (not any(found.winner for found in comparisons)) == (draws == 119)
    assert all("report.draws=240" in warning for warning in warnings)


def test_an_undefined_metric_gives_no_answer():
    winner, words = judged(scores_of(a=np.nan, b=np.nan))
    assert winner is None
    assert "undefined" in words
