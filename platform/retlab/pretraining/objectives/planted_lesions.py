"""Planted lesions: the student says which synthetic lesions each patch holds, and how many. It isn't in the paper."""

from __future__ import annotations

import numpy as np
from torch import Tensor, nn

from retlab.data.lesions import in_cells, plant
from retlab.encoders.forward import take
from retlab.pretraining.lesion_training import lesion_loss
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.regression import RunningRidge, unit_scaled
from retlab.pretraining.stream import Columns, Term


def planted_amounts(batch: Batch) -> Tensor:
    """[N, kinds]: the logarithm of one more than the visible patches that hold each kind."""
    return take(batch["lesions"], batch["visible"]).float().sum(1).log1p()


class PlantedLesions(Objective):
    """Only the student sees the lesions. The other terms' targets come from the image without them."""

    @staticmethod
    def stage(rows: Columns, term: Term) -> Columns:
        kinds, share = term.settings.lesions.planted(), term.settings.loss.lesions_share
        images, masks = [], []
        for clean, random in zip(rows["image"], term.generators(rows), strict=True):
            image, mask = plant(clean, kinds, random, density=float(random.random() < share))
            images.append(image)
            masks.append(in_cells(mask, term.patch_size).reshape(len(kinds), -1).T)
        return {"student_image": np.stack(images), "lesions": np.stack(masks)}  # the second is [N, L, kinds]

    def build(self) -> None:
        kinds = len(self.term.settings.lesions.planted())
        self.lesion_head = nn.Linear(self.student.width, kinds)
        nn.init.zeros_(self.lesion_head.weight)
        nn.init.constant_(self.lesion_head.bias, -3)  # lesions are rare
        self.amount_factor = self.term.settings.loss.lesions_amount_factor
        self.amount_ridge = RunningRidge(self.student.width, kinds) if self.amount_factor else None

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        planted = take(batch["lesions"], batch["visible"])
        losses = {"loss": lesion_loss(self.lesion_head(output.patch_tokens), planted)}
        if self.amount_ridge:
            error = self.amount_ridge(unit_scaled(output.summary), planted_amounts(batch))
            losses["loss/amount"] = self.amount_factor * error
        return losses

    def after_step(self, step: int, steps: int, finite: Tensor) -> None:
        if self.amount_ridge:
            self.amount_ridge.learn(finite)
