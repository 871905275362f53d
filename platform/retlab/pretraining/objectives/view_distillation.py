"""The start's joined views as the auxiliary teacher, where the paper has RET-CLIP."""

from __future__ import annotations

from torch import Tensor

from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.regression import RunningRidge

START_VIEWS = "start_views"  # the term's name, and that of its targets in a batch


class ViewDistillation(Objective):
    """The student's summary predicts the features that the starting ViT's views give of the unaugmented photograph.

    That teacher is learnt from the run's own photographs, so the run supplies its features, and not `teachers`.
    """

    def build(self) -> None:
        self.views_ridge = RunningRidge(self.student.width, self.student.target_widths[START_VIEWS])

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.views_ridge(output.summary, batch[START_VIEWS])}

    def after_step(self, step: int, steps: int, finite: Tensor) -> None:
        self.views_ridge.learn(finite)
