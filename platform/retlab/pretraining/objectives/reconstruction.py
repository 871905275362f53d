"""The masked autoencoder's loss (equation 1): a decoder predicts the pixels of the masked patches."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from retlab.pretraining.autoencoder import PixelDecoder, patch_statistics
from retlab.pretraining.objectives.base import Batch, Objective, StudentOutput


class Reconstruction(Objective):
    """The mean squared error on the masked patches."""

    def build(self) -> None:
        self.decoder = PixelDecoder(self.student.encoder, self.term.settings.model)

    def run_networks(self, tokens: Tensor, batch: Batch) -> Batch:
        target = self.student.pixels(batch["patches"], batch["masked"])  # [N, L - K, 3 * patch_size²]
        if self.term.settings.loss.normalise_targets:
            mean, std = patch_statistics(target)
            target = (target - mean) / std
        return {"error": mse_loss(self.decoder(tokens, batch["visible"], batch["masked"]).float(), target)}

    def forward(self, output: StudentOutput, batch: Batch) -> dict[str, Tensor]:
        return {"loss": batch["error"]}

    @torch.no_grad()
    def predicted_pixels(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Of the masked patches, for a picture. Each takes back its true mean and standard deviation."""
        predicted: Tensor = self.decoder(tokens, batch["visible"], batch["masked"]).float()
        if not self.term.settings.loss.normalise_targets:
            return predicted
        mean, std = patch_statistics(self.student.pixels(batch["patches"], batch["masked"]))
        return predicted * std + mean
