"""The start's joined views as the auxiliary teacher, where the paper has RET-CLIP."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retlab.config.settings import LossSettings
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.objectives.planted_lesions import planted_amounts
from retlab.pretraining.regression import RunningRidge, unit_scaled

START_VIEWS = "start_views"  # the term's name, and that of its targets in a batch
AMOUNT_SCALE = 4  # of the planted amounts beside the summary, so that the ridge hardly shrinks their part


def principal_targets(features: NDArray[np.float32], loss: LossSettings) -> NDArray[np.float32]:
    """The teacher's features [N, C] to their partly whitened principal components, whose mean variance is 1."""
    centred = features - features.mean(0)
    variances, directions = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(centred))
    count = min(loss.start_views_components, features.shape[1], len(features) - 1)
    variances, directions = variances[::-1][:count], directions[:, ::-1][:, :count]
    # An eigenvector's sign is arbitrary, and a run may resume on another machine.
    signs = np.sign(directions[np.abs(directions).argmax(0), np.arange(count)])
    scales = np.maximum(variances, 1e-6 * variances[0] + 1e-12) ** (-loss.start_views_whitening / 2)
    components = centred @ (directions * signs * scales).astype(np.float32)
    return np.asarray(components / (components.std() + 1e-12))


class ViewDistillation(Objective):
    """The student's summary predicts the features that the starting ViT's views give of the unaugmented photograph.

    That teacher is learnt from the run's own photographs, so the run supplies its features, and not `teachers`.
    It saw no planted lesions. So the head is told how many there are, or the student would learn to ignore lesions.
    """

    def build(self) -> None:
        settings = self.term.settings
        self.planted_kinds = len(settings.lesions.planted()) if settings.loss.lesions_weight else 0
        self.views_ridge = RunningRidge(
            self.student.width + self.planted_kinds, self.student.target_widths[START_VIEWS]
        )

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        predictors = unit_scaled(output.summary)
        if self.planted_kinds:
            predictors = torch.cat([predictors, AMOUNT_SCALE * planted_amounts(batch)], 1)
        return {"loss": self.views_ridge(predictors, batch[START_VIEWS])}

    def after_step(self, step: int, steps: int, finite: Tensor) -> None:
        self.views_ridge.learn(finite)
