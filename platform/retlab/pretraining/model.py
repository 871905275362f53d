"""RetMAE: reconstruction, HighFreqMI and the auxiliary term (equations 1 and 4 to 7)."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from retlab.config.settings import PretrainSettings
from retlab.distributed import gather
from retlab.encoders.preprocessing import Preprocessing
from retlab.pretraining.autoencoder import (
    Decoder,
    block_summaries,
    encode,
    from_patches,
    patch_statistics,
    summary,
    take,
    to_patches,
)
from retlab.pretraining.critic import Critic
from retlab.pretraining.regression import Regression, standardised
from retlab.pretraining.schedules import Phase

SPREAD = "features/spread"
UNTRAINED_PARTS = ("teacher", "start")


@dataclass
class Batch:
    images: Tensor  # uint8 [N, S, S, 3], augmented
    visible: Tensor  # [N, K] patches that the student sees
    masked: Tensor  # [N, L - K] the others
    high_frequency: Tensor | None = None  # [N, H] patches that the teacher sees
    auxiliary: Tensor | None = None  # [N, C] the frozen encoder's features


class RetMAE(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self, encoder: VisionTransformer, preprocessing: Preprocessing, settings: PretrainSettings, aux_width: int = 0
    ) -> None:
        super().__init__()
        self.loss_settings = loss = settings.loss
        self.patch_size: int = encoder.patch_embed.patch_size[0]
        for name, values in (("pixel_mean", preprocessing.mean), ("pixel_std", preprocessing.std)):
            self.register_buffer(name, 255 * torch.tensor(values).repeat_interleave(self.patch_size**2), False)

        width, hidden = encoder.embed_dim, settings.model.critic_width
        self.encoder = encoder
        self.decoder = Decoder(encoder, settings.model)
        if loss.hmi_weight:
            self.teacher = copy.deepcopy(encoder).requires_grad_(False)
            self.projection = nn.Linear(width, width)
            self.hmi_critic = Critic(width, width, hidden, loss.bound)
        if loss.aux_weight and loss.aux_form == "mine":
            self.aux_critic = Critic(width, aux_width, hidden, loss.bound)
        elif loss.aux_weight:
            self.aux_regression = Regression(width, aux_width)
        if loss.patch_weight or loss.blocks_weight:
            self.start = copy.deepcopy(encoder).requires_grad_(False)
        if loss.patch_weight:
            self.patch_regression = Regression(width, width)
        if loss.blocks_weight:
            self.predicted_blocks = math.ceil(loss.blocks_share * len(encoder.blocks))
            self.blocks_regression = Regression(width, self.predicted_blocks * width)
        self.enter(Phase(encoder_trains=True, high_frequency_term=loss.hmi_weight > 0))

    def enter(self, phase: Phase) -> None:
        """Ask for gradients on exactly the parameters that this phase's loss uses."""
        self.phase = phase
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(phase.encoder_trains and not name.startswith(("attn_pool.", "head")))
        if self.loss_settings.hmi_weight:
            self.projection.requires_grad_(phase.high_frequency_term)
            self.hmi_critic.requires_grad_(phase.high_frequency_term)

    def train(self, mode: bool = True) -> RetMAE:
        super().train(mode)
        for name, part in self.named_children():
            if name in UNTRAINED_PARTS:
                part.eval()
        return self

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`loss/total`, with each unweighted term, each estimate of mutual information, and the features' spread."""
        total, tokens, targets = self.run_networks(batch)
        loss, student, terms = self.loss_settings, summary(self.encoder, tokens), {"loss/reconstruction": total}
        side = standardised if loss.standardise_pairs else lambda features: features
        if "hmi" in targets:
            estimate = self.hmi_critic(self.projection(side(student)), side(targets["hmi"]))
            terms |= {"loss/hmi": -estimate, "mi/hmi": estimate}
        if loss.aux_weight and loss.aux_form == "mine":
            assert batch.auxiliary is not None
            estimate = self.aux_critic(side(student), side(batch.auxiliary))
            terms |= {"loss/aux": -estimate, "mi/aux": estimate}
        elif loss.aux_weight:
            terms["loss/aux"] = self.aux_regression(student, batch.auxiliary)
        if "patch" in targets:
            terms["loss/patch"] = self.patch_regression(tokens[:, self.encoder.num_prefix_tokens :], targets["patch"])
        if "blocks" in targets:
            terms["loss/blocks"] = self.blocks_regression(student, targets["blocks"])
        for name, weight in loss.weights().items():
            if f"loss/{name}" in terms:
                total = total + weight * terms[f"loss/{name}"]
        return terms | {"loss/total": total, SPREAD: spread(student)}

    def run_networks(self, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The reconstruction loss, the student's tokens, and each other term's target.

        With no collective, it compiles whole.
        """
        patches = to_patches(batch.images, self.patch_size)
        visible = self.pixels(patches, batch.visible)
        tokens = encode(self.encoder, visible, batch.visible)
        target = self.pixels(patches, batch.masked)
        if self.loss_settings.normalise_targets:
            mean, std = patch_statistics(target)
            target = (target - mean) / std
        reconstruction = mse_loss(self.decoder(tokens, batch.visible, batch.masked).float(), target)

        targets = {}
        if self.phase.high_frequency_term:
            assert batch.high_frequency is not None
            with torch.no_grad():
                seen = encode(self.teacher, self.pixels(patches, batch.high_frequency), batch.high_frequency)
            targets["hmi"] = summary(self.teacher, seen)
        if self.loss_settings.patch_weight:
            whole, prefix = torch.cat([batch.visible, batch.masked], dim=1), self.start.num_prefix_tokens
            with torch.no_grad():
                targets["patch"] = encode(self.start, self.pixels(patches, whole), whole)[:, prefix : tokens.shape[1]]
        if self.loss_settings.blocks_weight:
            with torch.no_grad():
                targets["blocks"] = block_summaries(self.start, visible, batch.visible, self.predicted_blocks)
        return reconstruction, tokens, targets

    def compile_networks(self, backend: Any = "inductor") -> None:
        compiled = torch.compile(self.run_networks, backend=backend, dynamic=False)
        self.run_networks = compiled  # type: ignore[method-assign]

    def pixels(self, patches: Tensor, chosen: Tensor) -> Tensor:
        """The chosen uint8 patches, as the encoder's normalised floats."""
        return (take(patches, chosen) - self.pixel_mean) / self.pixel_std

    @torch.no_grad()
    def update_teacher(self, share: Tensor | float) -> None:
        """Move it this share of the way to the student: one minus the momentum."""
        for teachers, students in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
            teachers.lerp_(students, share)

    @torch.no_grad()
    def reconstruct(self, batch: Batch) -> Tensor:
        """uint8 images with the masked patches predicted. Each takes back its true mean and standard deviation."""
        patches = to_patches(batch.images, self.patch_size)
        tokens = encode(self.encoder, self.pixels(patches, batch.visible), batch.visible)
        predicted = self.decoder(tokens, batch.visible, batch.masked).float()
        if self.loss_settings.normalise_targets:
            mean, std = patch_statistics(self.pixels(patches, batch.masked))
            predicted = predicted * std + mean
        predicted = (predicted * self.pixel_std + self.pixel_mean).round().clamp(0, 255).byte()
        return from_patches(
            patches.scatter(1, batch.masked[..., None].expand_as(predicted), predicted), self.patch_size
        )


def spread(features: Tensor) -> Tensor:
    """The RMS distance of the global batch's unit features from their mean: 0 if all are equal, at most 1."""
    unit = gather(normalize(features.detach().float(), dim=1))
    return (unit - unit.mean(0)).square().sum(1).mean().sqrt()
