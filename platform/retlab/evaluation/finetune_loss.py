"""Fine-tuning's loss for each kind of task, with the probe's rule for balancing classes."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from retlab.data.tasks import Kind
from retlab.evaluation.probe import SKEW
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many


def answer_weights(kind: Kind, targets: Floats, balance: bool) -> Floats:
    """A weight for each of [photographs, columns]. It is zero for an unknown answer, or a label with one value."""
    if kind == "regression":
        return np.full(targets.shape, 1 / (targets.var() or 1))  # so that the units don't matter
    weights = np.zeros(targets.shape)
    for column, answers in zip(weights.T, targets.T, strict=True):
        known = ~np.isnan(answers)
        _, places, sizes = np.unique(answers[known], return_inverse=True, return_counts=True)
        if len(sizes) > 1:
            column[known] = sizes.mean() / sizes[places] if balance and sizes.max() > SKEW * sizes.min() else 1
    return weights


def losses(kind: Kind, logits: Tensor, unlearnt: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """One for each photograph."""
    targets = targets.nan_to_num()
    if kind == "regression":
        each = (logits - targets) ** 2
    elif is_one_of_many(kind):
        each = cross_entropy(logits + unlearnt, targets[:, 0].long(), reduction="none")[:, None]
    else:
        each = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (each * weights).mean(1)
