"""`--protocol finetune`. Its training is in `evaluation/finetuning.py`."""

from __future__ import annotations

from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.protocols.base import Protocol
from retlab.evaluation.protocols.probe import Probe
from retlab.evaluation.splits import Budget


class Finetune(Protocol):
    """Trains the encoder's weights, or LoRA adapters. It starts from the probe's head, and keeps its best epoch."""

    name, title, action = "finetune", "fine-tuned", "Fine-tuning"
    baseline, trains_encoder, saves_model = Probe, True, True

    def unsuited_encoder(self, encoder: Encoder) -> None:
        if next(encoder.model.parameters(), None) is None:
            raise UserError(f"'{encoder.name}' has no weights to fine-tune.")

    def describe(self, budget: Budget) -> str:
        return self.title
