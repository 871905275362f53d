"""`--protocol segment`, and the linear head beside it. Their training is in `evaluation/mask_training.py`."""

from __future__ import annotations

from retlab.encoders.encoder import Encoder
from retlab.encoders.tokens import lacks_tokens
from retlab.evaluation.mask_scoring import MASKS
from retlab.evaluation.protocols.base import Protocol
from retlab.evaluation.splits import Budget


class LinearSegment(Protocol):
    """A linear layer on frozen patch tokens. The task's classes are those of the masks."""

    name, title, head = "segment-linear", "linear head", "linear"
    reads_tokens, predicts_masks, saves_model = True, True, True
    scorer = MASKS

    def unsuited_encoder(self, encoder: Encoder) -> str | None:
        return lacks_tokens(encoder)

    def describe(self, budget: Budget) -> str:
        return self.title


class Segment(LinearSegment):
    """A small decoder on the frozen tokens and the pixels."""

    name, title, head, action = "segment", "decoder", "decoder", "The decoder on"
    baseline, saves_model = LinearSegment, True
