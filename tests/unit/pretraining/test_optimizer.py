import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retlab.pretraining.optimizer import (
    ADAM_BETAS,
    MUON_MOMENTUM,
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
    AdamWithMuon,
    orthogonalised,
)

RATES = {"lr": 0.01, "weight_decay": 0.1}


@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.integers(1, 40), st.integers(1, 40))
def test_orthogonalising_puts_each_singular_value_through_the_polynomial(seed, rows, columns, rank):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, rank)) @ random.normal(size=(rank, columns))
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = values * np.polynomial.polynomial.polyval(values**2, NEWTON_SCHULZ_COEFFICIENTS)
    assert orthogonalised(torch.tensor(matrix).float()).numpy() == pytest.approx(left * values @ right, abs=0.02)


def test_no_gradient_gives_no_direction():
    assert not orthogonalised(torch.zeros(3, 5)).any()


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_each_group_moves_as_under_torchs_own_optimiser(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    our_muon, our_adam, their_muon, their_adam = (torch.nn.Parameter(start.clone()) for _ in range(4))
    ours = AdamWithMuon([{"params": [our_muon], "muon": True, **RATES}, {"params": [our_adam], "muon": False, **RATES}])
    theirs = [
        torch.optim.Muon([their_muon], momentum=MUON_MOMENTUM, adjust_lr_fn="match_rms_adamw", **RATES),
        torch.optim.AdamW([their_adam], betas=ADAM_BETAS, **RATES),
    ]
    for gradient in torch.randn(5, *shape):
        for parameter in (our_muon, our_adam, their_muon, their_adam):
            parameter.grad = gradient.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    torch.testing.assert_close(our_adam, their_adam)
    assert (our_muon - their_muon).norm() < 0.03 * (their_muon - start).norm()  # theirs is in bfloat16
