"""Distillation by least squares: the alternative to a critic, for a frozen encoder's [CLS] or its patch tokens."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from retlab.distributed import gather

RIDGE_PENALTY = 1  # as a share of the features' mean variance
REMEMBERED_PHOTOGRAPHS, LEAST_REMEMBERED_STEPS = 1024, 4


class Regression(nn.Module):
    """Both sides are z-scored over the global batch, as a probe sees them: fundus photographs differ only slightly."""

    def __init__(self, student_width: int, target_width: int) -> None:
        super().__init__()
        self.head = nn.Linear(student_width, target_width, bias=False)
        nn.init.eye_(self.head.weight)  # right from the first step, where the target is the starting encoder

    def forward(self, student: Tensor, target: Tensor) -> Tensor:
        """This worker's rows [..., D] and [..., C] to the share of the target's variance that is left unexplained."""
        with torch.autocast(student.device.type, enabled=False):
            return mse_loss(self.head(standardised(student)), standardised(target))


def standardised(features: Tensor) -> Tensor:
    centred = _centred(features.float().flatten(0, -2))
    return centred / (_mean_row(centred.square()) + 1e-6).sqrt()


def unit_scaled(features: Tensor) -> Tensor:
    """Centred rows [n, D] whose mean variance is 1, so that shrinking them can't lower a loss."""
    centred = _centred(features.float())
    return centred / (_mean_row(centred.square()).mean() + 1e-6).sqrt()


class RunningRidge(nn.Module):
    """A linear head that isn't trained, but solved for at each step, from the photographs of the steps before.

    A trained head lags behind the student for most of a short run, and its errors then distort the student.
    """

    student_products: Tensor  # [D, D]
    cross_products: Tensor  # [D, C]

    def __init__(self, student_width: int, target_width: int) -> None:
        super().__init__()
        self.register_buffer("student_products", torch.zeros(student_width, student_width))
        self.register_buffer("cross_products", torch.zeros(student_width, target_width))
        self._unlearnt: list[tuple[Tensor, Tensor]] = []  # this step's passes

    def forward(self, student: Tensor, target: Tensor) -> Tensor:
        """This worker's rows [n, D] and [n, C] to the mean squared error."""
        with torch.autocast(student.device.type, enabled=False):
            student, target = _centred(student.float()), _centred(target.float())
            self._unlearnt.append((gather(student.detach()), gather(target)))
            return mse_loss(student @ self.head(), target)

    def head(self) -> Tensor:
        """[D, C]. It is zero before the first step."""
        products = self.student_products
        penalty = RIDGE_PENALTY * products.diagonal().mean() + 1e-6
        identity = torch.eye(len(products), device=products.device)
        solution: Tensor = torch.linalg.solve_ex(products + penalty * identity, self.cross_products).result
        return solution

    def learn(self, finite: Tensor) -> None:
        """Take in the step's photographs, unless it was skipped. The student moves, so older ones fade."""
        if not self._unlearnt:
            return
        student, target = (torch.cat(side) for side in zip(*self._unlearnt, strict=True))
        self._unlearnt.clear()
        kept = 1 - min(len(student) / REMEMBERED_PHOTOGRAPHS, 1 / LEAST_REMEMBERED_STEPS)
        for products, right in ((self.student_products, student), (self.cross_products, target)):
            products.copy_(torch.where(finite > 0, kept * products + student.T @ right, products))


def _centred(rows: Tensor) -> Tensor:
    return rows - _mean_row(rows)


def _mean_row(rows: Tensor) -> Tensor:
    """Over all workers."""
    return gather(rows.mean(0, keepdim=True)).mean(0)
