"""HighFreqMI: the student shares information with a teacher that sees only fine detail."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from retlab.encoders.forward import encode, summary
from retlab.frequency import on_device, scores
from retlab.pretraining.critic import Critic
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput
from retlab.pretraining.regression import standardised
from retlab.pretraining.schedules import cosine
from retlab.pretraining.stream import SECOND, Columns, Term


def _teacher_column(term: Term, column: str) -> str:
    """The teacher sees the second augmentation, if there is one for it."""
    return SECOND + column if term.settings.loss.hmi_second_image else column


class HighFrequency(Objective):
    """A critic's bound on the information between the student and its moving average on high-frequency patches."""

    @staticmethod
    def wants_second_image(term: Term) -> bool:
        return term.settings.loss.hmi_second_image

    @staticmethod
    def stage(rows: Columns, term: Term) -> Columns:
        found = scores.token_scores(rows[_teacher_column(term, "image")], term.patch_size, term.settings.frequency)
        return {"high_frequency": scores.top_tokens(found, term.settings.frequency.ratio)}  # [N, H]

    @staticmethod
    def stage_on_device(batch: Batch, term: Term) -> Batch:
        found = on_device.token_scores(batch[_teacher_column(term, "image")], term.patch_size, term.settings.frequency)
        return {"high_frequency": on_device.top_tokens(found, term.settings.frequency.ratio)}

    def build(self) -> None:
        settings, width = self.term.settings, self.student.width
        self.teacher = copy.deepcopy(self.student.encoder).requires_grad_(False)
        self.projection = nn.Linear(width, width)
        self.hmi_critic = Critic(width, width, settings.model.critic_width, settings.loss.bound)

    def run_networks(self, tokens: Tensor, batch: Batch) -> Batch:
        patches, chosen = batch[_teacher_column(self.term, "patches")], batch["high_frequency"]
        with torch.no_grad():
            seen = encode(self.teacher, self.student.pixels(patches, chosen), chosen)
        return {"target": summary(self.teacher, seen)}  # [N, D]

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        side = standardised if self.term.settings.loss.standardise_pairs else lambda features: features
        estimate = self.hmi_critic(self.projection(side(output.summary)), side(batch["target"]))
        return {"loss": -estimate, "mi": estimate}

    def before_first_step(self) -> None:
        self.move_teacher(1.0)

    def after_step(self, step: int, steps: int, finite: Tensor) -> None:
        momentum = cosine(self.term.settings.loss.teacher_momentum, 1, step, steps)
        self.move_teacher(finite * (1 - momentum))

    def averaged_encoder(self) -> nn.Module:
        return self.teacher

    @torch.no_grad()
    def move_teacher(self, share: Tensor | float) -> None:
        """This share of the way to the student."""
        for teachers, students in zip(self.teacher.parameters(), self.student.encoder.parameters(), strict=True):
            teachers.lerp_(students, share)
