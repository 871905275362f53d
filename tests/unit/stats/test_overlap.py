import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, f1_score

from retlab.evaluation.mask_scoring import pixel_table, score_masks
from retlab.evaluation.scoring import Resampling
from retlab.stats.overlap import auprc, best_threshold, confusion, dice, histogram


def pixels(seed, count=400, share=0.2):
    random = np.random.default_rng(seed)
    truth = np.r_[True, False, random.random(count) < share]
    return truth, (random.normal(0, 2, len(truth)) + random.uniform(1, 5) * truth).astype(np.float32)


@given(st.integers(0, 2**32 - 1), st.floats(0.01, 0.9))
def test_dice_and_auprc_match_scikit_learn(seed, share):
    truth, logits = pixels(seed, share=share)
    counts = histogram(truth, logits)
    threshold = best_threshold(counts)
    found = dice(confusion(counts, threshold))
    assert found == pytest.approx(f1_score(truth, logits >= threshold))
    assert all(found >= f1_score(truth, logits >= other) - 1e-12 for other in (-1, 0.5, 3))
    assert auprc(counts) == pytest.approx(average_precision_score(truth, np.floor(32 * logits)))


def test_bins_cost_little_and_logits_beyond_them_are_counted():
    truth, logits = pixels(0, 100_000, 0.01)
    logits[:4] = 40, -40, 16, -16
    assert histogram(truth, logits).sum() == len(truth)
    assert auprc(histogram(truth, logits)) == pytest.approx(average_precision_score(truth, logits), abs=0.005)
    nothing = histogram(np.zeros(9, bool), logits[:9])
    assert np.isnan(auprc(nothing))
    assert best_threshold(nothing) == 0


def test_the_interval_resamples_patients_as_scipy_does():
    eyes = [pixels(seed) for seed in range(60)]
    counts = np.stack([histogram(*eye) for eye in eyes for _ in range(2)])  # a second photograph adds nothing
    table = pixel_table(np.arange(120), counts, fold=0, train_labels=9, validation_labels=9, threshold=1.0)
    scores = score_masks("vessels", pa.concat_tables([table]), Resampling(np.arange(120) // 2, 0, 2000, {}))
    hits, sizes = np.array([((t & (x >= 1)).sum(), t.sum() + (x >= 1).sum()) for t, x in eyes]).T
    expected = stats.bootstrap(
        (hits, sizes), lambda a, b, axis: 2 * a.sum(axis) / b.sum(axis), paired=True, rng=0
    ).confidence_interval
    truth, logits = map(np.concatenate, zip(*eyes, strict=True))
    assert scores.intervals["dice"] == pytest.approx((f1_score(truth, logits >= 1), *expected), abs=0.004)
