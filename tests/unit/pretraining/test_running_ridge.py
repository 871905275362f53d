import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from retlab.config.settings import LossSettings
from retlab.pretraining.objectives.view_distillation import principal_targets
from retlab.pretraining.regression import REMEMBERED_PHOTOGRAPHS, RIDGE_PENALTY, RunningRidge

FINITE, SKIPPED = torch.ones(()), torch.zeros(())


@given(st.integers(0, 2**32 - 1), st.integers(1, 5))
def test_its_head_is_scikit_learns_ridge_on_the_fading_past(seed, steps):
    random, ridge, count = np.random.default_rng(seed), RunningRidge(4, 3), 8
    students, targets = random.normal(3, 2, (steps, count, 4)), random.normal(size=(steps, count, 3))
    for student, target in zip(students, targets, strict=True):
        ridge(torch.tensor(student), torch.tensor(target))
        ridge.learn(FINITE)

    students, targets = (np.vstack(side - side.mean(1, keepdims=True)) for side in (students, targets))
    weights = np.repeat((1 - count / REMEMBERED_PHOTOGRAPHS) ** np.arange(steps)[::-1], count)
    penalty = RIDGE_PENALTY * (weights @ students**2).mean()
    expected = Ridge(penalty, fit_intercept=False).fit(students, targets, sample_weight=weights).coef_.T
    assert ridge.head().numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("whitening", [0, 0.5, 1])
def test_the_targets_are_scikit_learns_principal_components_partly_whitened(whitening):
    features = np.random.default_rng(0).normal(7, [1, 9, 3, 5, 2], (200, 5)).astype(np.float32)
    found = principal_targets(features, LossSettings(start_views_components=3, start_views_whitening=whitening))
    components = PCA(3).fit_transform(features)
    expected = components / components.std(0) ** whitening
    assert found == pytest.approx(expected / expected.std(), abs=1e-3)


def test_it_begins_by_explaining_nothing_and_a_skipped_step_leaves_no_trace():
    ridge, student = RunningRidge(4, 4), torch.randn(64, 4)
    assert ridge(student, student).item() == pytest.approx(student.var(0, correction=0).mean().item())
    ridge.learn(FINITE)
    head = ridge.head()
    ridge(student * torch.nan, student)
    ridge.learn(SKIPPED)
    assert torch.equal(ridge.head(), head)
    assert ridge(student, student) < 0.4  # a penalty of 1 halves the head
