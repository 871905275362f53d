"""Planted lesions: the student's tokens say which synthetic lesions their patches hold. It isn't in the paper."""

from __future__ import annotations

import numpy as np
from torch import Tensor, nn

from retlab.data.lesions import in_cells, plant
from retlab.encoders.forward import take
from retlab.pretraining.lesion_training import lesion_loss
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.stream import Columns, Term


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
        self.lesion_head = nn.Linear(self.student.width, len(self.term.settings.lesions.planted()))
        nn.init.zeros_(self.lesion_head.weight)
        nn.init.constant_(self.lesion_head.bias, -3)  # lesions are rare

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        return {"loss": lesion_loss(self.lesion_head(output.patch_tokens), take(batch["lesions"], batch["visible"]))}
