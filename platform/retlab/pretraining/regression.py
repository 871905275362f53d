"""Distillation by least squares: the alternative to a critic, for a frozen encoder's [CLS] or its patch tokens."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from retlab.distributed import gather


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
    rows = features.float().flatten(0, -2)
    centred = rows - gather(rows.mean(0, keepdim=True)).mean(0)
    return centred / (gather(centred.square().mean(0, keepdim=True)).mean(0) + 1e-6).sqrt()
