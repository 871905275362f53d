"""AdamW, with Muon for the groups of matrices that ask for it.

Muon moves a matrix as far along its gradient's faint directions as along the strong ones. `torch.optim.Muon` takes the
same steps, but always in bfloat16, which many CPUs only emulate, and it can't skip a step without asking the device.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

ADAM_BETAS = (0.9, 0.95)
MUON_MOMENTUM = 0.9
ADAM_UPDATE_RMS = 0.2  # which Muon's updates are given, so that one rate suits both
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


class AdamWithMuon(torch.optim.AdamW):
    """A group whose `muon` is true follows Muon. While `found_inf` is 1, a step changes nothing."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, betas=ADAM_BETAS, fused=True)
        self.found_inf = torch.zeros((), device=self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group["muon"]):
            for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
                self._muon_step(matrix, matrix.grad, group["lr"], group["weight_decay"])
                matrix.grad = None  # so that AdamW passes over it
        super().step()

    def _muon_step(self, matrix: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        state, is_skipped = self.state[matrix], self.found_inf > 0
        if not state:
            state["step"] = matrix.new_zeros(())  # AdamW loads no state without one
            state["momentum"] = torch.zeros_like(matrix)
        momentum = state["momentum"].lerp(gradient, 1 - MUON_MOMENTUM)
        direction = orthogonalised(gradient.lerp(momentum, MUON_MOMENTUM))  # Nesterov's look ahead
        update = ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape)) * direction + weight_decay * matrix
        matrix.sub_(torch.where(is_skipped, 0, update), alpha=lr)
        state["momentum"] = torch.where(is_skipped, state["momentum"], momentum)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton and Schulz's iteration.

    It iterates on the Gram matrix of the shorter side, which takes about half the work. That needs all of float32.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    scaled = matrix / (matrix.norm() + 1e-12)
    identity = torch.eye(len(matrix), device=matrix.device)

    def factor_for(gram: Tensor) -> Tensor:
        return torch.addmm(constant * identity + linear * gram, gram, gram, alpha=quadratic)

    gram = scaled @ scaled.T
    product = factor = factor_for(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    orthogonal: Tensor = product @ scaled
    return orthogonal
