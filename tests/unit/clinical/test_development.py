import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from retlab.clinical.development import COMBINED, COVARIATES, PHOTOGRAPH, FeatureSet, Procedure
from retlab.clinical.penalty_path import fit_path
from retlab.config.fit import FitSettings
from retlab.config.loading import resolve
from retlab.data.tasks import Task
from retlab.evaluation.splits import CannotSplit
from retlab.stats.calibration import fit_platt_scaling, threshold_at

BINARY = Task("sick", "binary", ("sick",), (0, 1), ("no", "yes"))


def sample(count, seed=0, width=12):
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, width)).astype(np.float32)
    risk = expit(2 * features[:, 0] - features[:, 1] - 1.5)
    return features, (random.random(count) < risk).astype(float)[:, None], risk


def procedure(feature_sets, targets, task=BINARY, covariates=None, **settings):
    """Each patient has two photographs."""
    offered = [evenly(features) for features in feature_sets]
    units = np.arange(len(targets)) // 2
    return Procedure(task, targets, units, offered, resolve(FitSettings, settings), covariates)


def evenly(features):
    return FeatureSet(features, np.full(features.shape[1], 1 / features.shape[1]))


def developed(feature_sets, targets, task=BINARY, **settings):
    return procedure(feature_sets, targets, task, **settings).develop(np.arange(len(targets)))[PHOTOGRAPH]


def cross_validated(features, targets, repeats, **options):
    """The AUROC of each model's pooled logits."""
    steps, rows = (
        procedure([features], targets, choose={"c_grid": [300], "folds": 3}, **options),
        np.arange(len(targets)),
    )
    logits, _ = steps.cross_validate(steps.develop(rows), steps.divide(rows, repeats))
    return {model: roc_auc_score(targets[:, 0], values[:, 0]) for model, values in logits.items()}


def test_the_informative_candidate_is_chosen_and_its_risks_and_threshold_hold_on_new_cases():
    features, targets, _ = sample(2000)
    found = developed([sample(2000, 5)[0], features], targets)
    new, truth, risk = sample(20_000, 1)
    logits = found.head.logits(new)[:, 0]
    assert found.chosen == 1
    assert np.abs(expit(logits) - risk).mean() < 0.025
    assert (logits > found.thresholds)[truth[:, 0] == 1].mean() == pytest.approx(0.9, abs=0.025)


def test_the_final_model_is_scikit_learns_on_all_the_rows():
    features, targets, _ = sample(400)
    found = developed([features], targets, choose={"c_grid": [100]})
    scaled = (features - features.mean(0)) / features.std(0) / np.sqrt(12)
    theirs = LogisticRegression(C=100 / 400, class_weight="balanced", tol=1e-8).fit(scaled, targets[:, 0])
    assert np.corrcoef(found.head.logits(features)[:, 0], theirs.decision_function(scaled))[0, 1] > 0.99999


def test_labels_that_are_noise_give_chance_and_risks_near_the_prevalence():
    scores, spreads = [], []
    for seed in range(6):
        random = np.random.default_rng(seed)
        features, targets = random.normal(size=(3, 500, 150)), (random.random((500, 1)) < 0.3).astype(float)
        found = developed(list(features[:, :150]), targets[:150], choose={"c_grid": [30, 3000]})
        logits = found.head.logits(features[found.chosen, 150:])[:, 0]
        scores.append(roc_auc_score(targets[150:, 0], logits))
        spreads.append(expit(logits).std())
    assert np.mean(scores) == pytest.approx(0.5, abs=0.04)
    assert np.mean(spreads) < 0.1


@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression"])
def test_the_penalty_path_is_scikit_learns(kind):
    random, grid = np.random.default_rng(0), np.array([10.0, 1000])
    inputs = random.normal(size=(200, 8)) / 3 + 1
    signal = 3 * (inputs[:, :3] - 1) + random.gumbel(size=(200, 3))
    targets = {"multiclass": signal.argmax(1)[:, None], "multilabel": signal > 1, "regression": signal[:, :1]}[
        kind
    ] * 1.0
    weights, biases = fit_path(kind, 1 if kind == "regression" else 3, inputs, targets, grid)
    for c, ours in zip(grid, inputs @ weights + biases, strict=True):
        logistic = LogisticRegression(C=c / 200, class_weight="balanced", tol=1e-8, max_iter=1000)
        if kind == "regression":
            assert ours == pytest.approx(Ridge(200 / c).fit(inputs, targets).predict(inputs).reshape(-1, 1))
        elif kind == "multiclass":
            assert softmax(ours, 1) == pytest.approx(
                logistic.fit(inputs, targets[:, 0]).predict_proba(inputs), abs=0.01
            )
        else:
            theirs = [logistic.fit(inputs, label).predict_proba(inputs)[:, 1] for label in targets.T]
            assert expit(ours.T) == pytest.approx(np.array(theirs), abs=0.01)


def test_pooled_folds_rank_as_well_as_the_folds_do_by_themselves_whatever_the_seed():
    features, targets, _ = sample(120, width=150)
    probe = LogisticRegression(C=300 / 80 / 150, class_weight="balanced")
    folds = RepeatedStratifiedKFold(n_splits=3, n_repeats=10, random_state=0)
    plain = cross_val_score(probe, features, targets[:, 0], cv=folds, scoring="roc_auc").mean()
    aurocs = [cross_validated(features, targets, 10, seed=seed)[PHOTOGRAPH] for seed in range(2)]
    assert np.ptp(aurocs) < 0.04
    assert plain - 0.015 < np.mean(aurocs) < plain + 0.06  # a mean of ten models is a little better than one


def test_cross_validated_noise_is_chance():
    random = np.random.default_rng(0)
    targets = (np.arange(400) < 160)[:, None] * 1.0
    aurocs = [cross_validated(random.normal(size=(400, 60)), targets, 1)[PHOTOGRAPH] for _ in range(4)]
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.05)


def test_the_combined_model_gains_only_what_the_covariates_lack():
    features, targets, risk = sample(600)
    age = features[:, :1].copy()
    age[::20] = np.nan
    found = cross_validated(features[:, 1:], targets, 1, covariates=evenly(age))
    assert found[COVARIATES] == pytest.approx(roc_auc_score(targets[:, 0], np.nan_to_num(age[:, 0])), abs=0.01)
    assert found[COVARIATES] + 0.02 < found[COMBINED] < roc_auc_score(targets[:, 0], risk) + 0.005
    repeated = cross_validated(features[:, [0, 5, 6]], targets, 1, covariates=evenly(features[:, :1]))
    assert repeated[COMBINED] == pytest.approx(repeated[COVARIATES], abs=0.01)


def test_one_positive_case_never_leaves_the_threshold_at_even_odds():
    targets = np.c_[np.arange(40) == 0, np.arange(40) % 2].astype(float)
    features = (targets * [4, 2] + np.random.default_rng(0).normal(size=(40, 2))).astype(np.float32)
    with pytest.raises(CannotSplit, match="too few cases of the class 'yes'"):
        developed([features], targets[:, :1])
    found = developed([features], targets, Task("both", "multilabel", ("a", "b"), classes=("a", "b")))
    assert 0 != found.thresholds[0] < found.head.logits(features)[0, 0]


def test_platt_scaling_is_scikit_learns():
    features, targets, _ = sample(500)
    slope, intercept = fit_platt_scaling("binary", targets, features[:, :1].astype(float))
    assert [-slope[0], -intercept[0]] == pytest.approx(_sigmoid_calibration(features[:, 0], targets[:, 0]), abs=1e-3)


def test_classes_get_back_their_temperature_and_their_shares():
    random = np.random.default_rng(0)
    true = random.normal(size=(8000, 3)) * 2 + [1, 0, -1]
    classes = (true + random.gumbel(size=true.shape)).argmax(1)[:, None].astype(float)
    given_logits = np.c_[3 * (true - [1, 0, -1]), np.full(8000, -np.inf)]
    slope, intercept = fit_platt_scaling("multiclass", classes, given_logits)
    chances = softmax(given_logits * slope + intercept, axis=1)
    assert np.abs(chances[:, :3] - softmax(true, axis=1)).mean() < 0.01
    assert not chances[:, 3].any()


def test_a_backward_classifier_is_not_turned_round():
    features, targets, _ = sample(300)
    assert 0 < fit_platt_scaling("binary", targets, -features[:, :1].astype(float))[0][0] < 0.01


@given(
    st.lists(st.tuples(st.booleans(), st.integers(-5, 5)), min_size=1, max_size=40),
    st.sampled_from(["sensitivity", "specificity"]),
    st.sampled_from([0.5, 0.8, 0.9, 0.99]),
)
def test_the_threshold_reaches_its_aim_and_no_other_does_better(cases, metric, aim):
    truth, scores = np.array([*cases, (False, 0), (True, 0)], float).T

    def rates(threshold):
        found = (scores[truth == 1] > threshold).mean(), (scores[truth == 0] <= threshold).mean()
        return found if metric == "sensitivity" else found[::-1]

    reached, other = rates(threshold_at(truth, scores, (metric, aim)))
    assert reached >= aim
    assert other == max(b for a, b in map(rates, np.arange(-5.5, 6)) if a >= aim)
