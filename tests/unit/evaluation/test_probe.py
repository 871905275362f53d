from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from retlab.config.evaluation import EvaluateSettings
from retlab.data.tasks import Task
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.fitting import prediction_table, probe_fit
from retlab.evaluation.probe import fit_probe
from retlab.evaluation.scoring import Resampling, score
from retlab.evaluation.splits import Budget, make_splits
from retlab.stats.metrics import probabilities

SETTINGS = EvaluateSettings()


def cohort_of(kind, targets, split, units, classes=2):
    task = Task("task", kind, ("task",), classes=tuple("abcd"[:classes]))
    return Cohort("data", task, targets, make_splits(kind, targets, split, units, SETTINGS.splits, 0), 0.9, {})


@pytest.mark.parametrize("width", [10, 150])
@pytest.mark.parametrize(("kind", "shares"), [("binary", [0.8, 0.2]), ("multiclass", [0.6, 0.25, 0.15])])
def test_the_probe_is_scikit_learns_balanced_pipeline(kind, shares, width):
    random = np.random.default_rng(0)
    truth = random.choice(len(shares), 120, p=shares)
    features = random.normal(5 + truth[:, None] * np.linspace(0, 0.5, width)) * np.arange(1, width + 1)
    train, val = (features[:80], truth[:80, None] * 1.0), (features[80:], truth[80:, None] * 1.0)
    head = fit_probe(kind, 1 if kind == "binary" else 3, train, val, [0.1])
    expected = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, class_weight="balanced")).fit(
        train[0], truth[:80]
    )
    found = probabilities(kind, head.logits(val[0]))
    np.testing.assert_allclose(found, expected.predict_proba(val[0])[:, -found.shape[1] :], atol=2e-3)


def test_a_regression_is_ridge_at_the_penalty_that_validation_prefers():
    random = np.random.default_rng(0)
    features = random.normal(size=(100, 80))
    truth = features[:, :5].sum(1, keepdims=True) + random.normal(0, 2, (100, 1))
    grid = [1e-4, 1e-2, 100]
    fits = [make_pipeline(StandardScaler(), Ridge(1 / c)).fit(features[:60], truth[:60, 0]) for c in grid]
    best = max(fits, key=lambda fit: fit.score(features[60:], truth[60:]))
    head = fit_probe("regression", 1, (features[:60], truth[:60]), (features[60:], truth[60:]), grid)
    np.testing.assert_allclose(head.logits(features)[:, 0], best.predict(features), atol=1e-8)


def test_what_training_lacks_is_never_predicted():
    truth = np.array([0.0, 2] * 10)[:, None]
    sides = [(truth + np.random.default_rng(0).normal(0, 0.1, (20, 3)), truth)] * 2
    chances = probabilities("multiclass", fit_probe("multiclass", 3, *sides, [1]).logits(sides[0][0]))
    assert (chances.argmax(1).tolist(), chances[:, 1].max()) == ([0, 2] * 10, 0)
    labels = np.hstack([truth / 2, np.zeros((20, 1))])
    logits = fit_probe("multilabel", 2, *[(sides[0][0], labels)] * 2, [1]).logits(sides[0][0])
    assert (logits[:, 0] > 0).tolist() == [False, True] * 10
    assert np.isnan(logits[:, 1]).all()


@pytest.mark.parametrize("budget", [Budget(), Budget(0.2)])
@pytest.mark.parametrize(
    ("kind", "classes", "columns"), [("binary", 2, 1), ("ordinal", 3, 1), ("multilabel", 2, 2), ("regression", 9, 1)]
)
def test_test_labels_and_features_change_no_head_temperature_or_threshold(kind, classes, columns, budget):
    random = np.random.default_rng(0)
    targets, fits = random.integers(classes, size=(150, columns)).astype(float), []
    features = random.normal(targets[:, :1], size=(150, 8))
    for _ in range(2):
        cohort = cohort_of(kind, targets, ["train"] * 110 + ["test"] * 40, np.arange(150) // 2, classes)
        fits.append(probe_fit(cohort, {"data": features}, budget, 0, 0, SETTINGS))
        targets, features = targets.copy(), features.copy()
        targets[110:], features[110:] = random.permutation(targets[110:]), 100 * features[110:]
    first, second = (vars(replace(fit, head=vars(fit.head), logits=None)) for fit in fits)
    np.testing.assert_equal(first, second)


def test_random_labels_for_each_patient_score_at_chance_though_both_eyes_look_alike():
    random, patients = np.random.default_rng(0), np.arange(600) // 2
    features = random.normal(size=(300, 256))[patients] + random.normal(0, 0.1, (600, 256))
    targets = random.integers(2, size=(300, 1))[patients].astype(float)

    def auroc(units):
        cohort = cohort_of("binary", targets, [None] * 600, units)
        fits = [probe_fit(cohort, {"data": features}, Budget(), fold, 0, SETTINGS) for fold in range(5)]
        return score("binary", prediction_table(cohort, fits), Resampling(units, 0, 1000, {})).intervals["auroc"]

    (value, low, high), leaking = auroc(patients), auroc(np.arange(600))[0]
    print(f"by patient {value:.3f} ({low:.3f} to {high:.3f}), by photograph {leaking:.3f}")
    assert low < 0.5 < high
    assert leaking > 0.7  # the same features do leak when eyes are split apart
