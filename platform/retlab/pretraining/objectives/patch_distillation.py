"""Distillation of the starting encoder's patch tokens. It isn't in the paper."""

from __future__ import annotations

import torch
from torch import Tensor

from retlab.encoders.forward import encode
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.regression import Regression


class PatchDistillation(Objective):
    """The visible tokens predict those of the starting encoder, which sees the whole image."""

    def build(self) -> None:
        self.start = self.student.start
        self.patch_regression = Regression(self.student.width, self.student.width)

    def run_networks(self, tokens: Tensor, batch: Batch) -> Batch:
        whole = torch.cat([batch["visible"], batch["masked"]], dim=1)
        with torch.no_grad():
            seen = encode(self.start, self.student.pixels(batch["patches"], whole), whole)
        return {"target": seen[:, self.start.num_prefix_tokens : tokens.shape[1]]}  # [N, K, D]

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.patch_regression(output.patch_tokens, batch["target"])}
