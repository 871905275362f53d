"""The loss of each kind of task for the protocols that take gradient steps, balanced by the probe's rule."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from retlab.data.tasks import Kind
from retlab.evaluation.probe import is_skewed
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many


def target_weights(kind: Kind, targets: Floats, balance: bool = True) -> Floats:
    """A weight for each of [photographs, columns]. It is zero for an unknown target, or a label with one value."""
    if kind == "regression":
        return np.full(targets.shape, 1 / (targets.var() or 1))  # so that the units don't matter
    weights = np.zeros(targets.shape)
    for column, values in enumerate(targets.T):
        known = ~np.isnan(values)
        _, classes, sizes = np.unique(values[known], return_inverse=True, return_counts=True)
        if len(sizes) > 1:
            weights[known, column] = sizes.mean() / sizes[classes] if balance and is_skewed(sizes) else 1
    return weights


def weighted_losses(kind: Kind, logits: Tensor, targets: Tensor, weights: Tensor, unlearnt: Tensor | int = 0) -> Tensor:
    """One for each photograph. `unlearnt` is minus infinity for each class that training lacks."""
    targets = targets.nan_to_num()
    if kind == "regression":
        losses = (logits - targets) ** 2
    elif is_one_of_many(kind):
        losses = cross_entropy(logits + unlearnt, targets[:, 0].long(), reduction="none")[:, None]
    else:
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (losses * weights).mean(1)
