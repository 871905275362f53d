import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from retlab.config.lesions import LesionSettings
from retlab.config.loading import load_recipe
from retlab.config.settings import LossSettings
from retlab.pretraining.objectives.base import StudentOutput
from retlab.pretraining.objectives.view_distillation import principal_targets
from retlab.pretraining.regression import REMEMBERED_PHOTOGRAPHS, RIDGE_PENALTY, RunningRidge, unit_scaled
from retlab.pretraining.sample import sample_step

FINITE, SKIPPED = torch.ones(()), torch.zeros(())
REAL = torch.tensor([-1.0, -1, 1, 1])  # what the teacher finds in four photographs
PLANTED = torch.tensor([0.0, 9, 0, 9])  # patches of each, which have nothing to do with that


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


@given(st.integers(0, 2**32 - 1), st.floats(0.1, 100))
def test_shrinking_or_shifting_the_student_changes_nothing_that_the_ridge_sees(seed, scale):
    student = np.random.default_rng(seed).normal(size=(8, 5))
    centred = student - student.mean(0)
    assert unit_scaled(torch.tensor(scale * student + 3)).numpy() == pytest.approx(centred / centred.std(), abs=1e-3)


def losses_after_learning(name, summary, amounts):
    """Of one term, whose head has seen this batch. All of the student's features are `summary`."""
    changes = {"loss.lesions_weight": 1, "loss.lesions_amount_factor": 1, "loss.start_views_weight": 1}
    model, _ = sample_step(load_recipe("demo", changes | {"loss.start_views_components": 1}), torch.device("cpu"), 2)
    count, patches, kinds = len(summary), 16, len(LesionSettings().planted())
    lesions = (torch.arange(patches) < amounts[:, None])[..., None].expand(-1, -1, kinds)
    batch = {"lesions": lesions, "visible": torch.arange(patches).expand(count, -1), "start_views": REAL[:, None]}
    summary = summary[:, None].expand(-1, model.encoder.embed_dim)
    output, objective = StudentOutput(summary, summary[:, None].expand(-1, patches, -1)), model.objectives[name]
    objective(output, batch)
    objective.after_step(0, 1, FINITE)
    return objective(output, batch)


def test_a_student_that_takes_planted_lesions_for_real_ones_still_matches_the_teacher():
    summary = REAL + PLANTED.log1p()
    without_being_told = 1 - np.corrcoef(summary, REAL)[0, 1] ** 2
    assert without_being_told > 0.4
    assert losses_after_learning("start_views", summary, PLANTED)["loss"] < 0.05


def test_only_a_student_that_sees_planted_lesions_tells_their_amount():
    seeing, blind = (losses_after_learning("lesions", summary, PLANTED) for summary in (PLANTED.log1p(), REAL))
    assert seeing["loss/amount"] < 0.01
    assert blind["loss/amount"].item() == pytest.approx(PLANTED.log1p().var(correction=0).item())


def test_a_batch_in_which_nothing_was_planted_has_no_error_of_amount():
    assert losses_after_learning("lesions", REAL, 0 * PLANTED)["loss/amount"] == 0
