"""What an objective is given, and what it may define. Shapes are named as in `autoencoder`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from retlab.encoders import forward
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.pretraining.stream import Columns, Term

# `image`: the augmented photograph, uint8 [N, S, S, 3]. `patches`: the same as [N, L, 3 * patch_size²].
# `visible` [N, K] and `masked` [N, L - K]: the patches that the student sees, and the others.
# With `wants_second_image`, also `second_image`, `second_patches`, `second_visible` and `second_masked`.
# The rest is what objectives ask for, in `teachers`, `stage` and `run_networks`.
Batch = dict[str, Tensor]


@dataclass
class Student:
    """The encoder that is being trained, and what its objectives share."""

    encoder: VisionTransformer
    pixels: Callable[[Tensor, Tensor], Tensor]  # `patches` and a choice of them [N, K] to the encoder's input
    target_widths: Mapping[str, int]  # of the features of each of the `teachers`
    is_untrained: bool = True

    @property
    def width(self) -> int:
        return int(self.encoder.embed_dim)

    def encode(self, patches: Tensor, chosen: Tensor) -> StudentOutput:
        """A further pass, with gradients, over a choice [N, K] of some `patches`."""
        tokens = forward.encode(self.encoder, self.pixels(patches, chosen), chosen)
        return StudentOutput(forward.summary(self.encoder, tokens), tokens[:, self.encoder.num_prefix_tokens :])

    @functools.cached_property
    def start(self) -> VisionTransformer:
        """A frozen copy of the starting encoder."""
        if not self.is_untrained:
            raise UserError("An objective must take the starting encoder in build: self.start = self.student.start")
        return copy.deepcopy(self.encoder).requires_grad_(False)


@dataclass(frozen=True)
class StudentOutput:
    """What the student makes of the visible patches."""

    summary: Tensor  # [N, D]: [CLS], or the mean patch token of a ViT that has none
    patch_tokens: Tensor  # [N, K, D], in the order of `visible`


class Objective(nn.Module):
    """One term of the pre-training loss. Only `forward` must be defined."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # of its own options, which arrive in `term.options`

    # A static method from the stream's rows to further columns. It runs in Ray Data's processes, on the augmented
    # image, so it uses NumPy and not torch. A column `student_image` is shown to the student in place of `image`.
    stage: Callable[[Columns, Term], Columns] | None = None
    stage_on_device: Callable[[Batch, Term], Batch] | None = None  # the same, for `train.views_on_device`

    def __init__(self, term: Term, student: Student) -> None:
        super().__init__()
        self.term, self.student = term, student
        self.build()

    @staticmethod
    def teachers(term: Term, start: Encoder) -> dict[str, Encoder]:
        """Encoders whose features of each unaugmented photograph are computed once, and join the batch by name."""
        return {}

    @staticmethod
    def wants_second_image(term: Term) -> bool:
        """Whether the batch should also hold each photograph under another, independent augmentation and mask."""
        return False

    def build(self) -> None:
        """Make its modules and buffers, which checkpoints then hold. A part without `requires_grad` isn't trained."""

    def run_networks(self, tokens: Tensor, batch: Batch) -> Batch:
        """Costly passes, given the student's tokens [N, R + K, D]. The results join the batch that `forward` gets.

        `train.compile` makes one graph of these and the student's pass, so nothing here may involve other workers.
        """
        return {}

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        """Scalars by name. `loss` and any `loss/PART` are weighted and minimised, and the others only logged."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, output, batch).")

    def before_first_step(self) -> None:
        """Called once in a run, when this term starts."""

    def after_step(self, step: int, steps: int, finite: Tensor) -> None:
        """For an average or a queue. Steps count from this term's start. `finite` is 0 if the step was skipped."""

    def averaged_encoder(self) -> nn.Module | None:
        """A moving average of the student, if it keeps one, for `export.ema`."""
        return None
