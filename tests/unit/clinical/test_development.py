import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from retlab.clinical.development import develop
from retlab.config.fit import FitSettings
from retlab.config.loading import resolve
from retlab.data.tasks import Task
from retlab.stats.calibration import fit_platt_scaling, threshold_at

BINARY = Task("sick", "binary", ("sick",), (0, 1), ("no", "yes"))


def sample(count, seed=0, width=12):
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, width)).astype(np.float32)
    risk = expit(2 * features[:, 0] - features[:, 1] - 1.5)
    return features, (random.random(count) < risk).astype(float)[:, None], risk


def developed(candidates, targets, task=BINARY, **settings):
    offered = [(one, np.full(one.shape[1], 1 / one.shape[1])) for one in candidates]
    return develop(task, offered, targets, np.arange(len(targets)) // 2, resolve(FitSettings, settings))


def test_the_informative_candidate_is_chosen_and_its_risks_and_threshold_hold_on_new_cases():
    features, targets, _ = sample(3000)
    found = developed([sample(3000, 5)[0], features], targets)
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
