"""The student and its objectives: from a batch to the weighted sum of their losses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from retlab.config.settings import PretrainSettings
from retlab.distributed import gather
from retlab.encoders.forward import encode, summary, take, to_patches
from retlab.encoders.layers import layers_from_output
from retlab.encoders.preprocessing import Preprocessing
from retlab.errors import UserError
from retlab.pretraining.objectives.base import Batch, Objective, Student, StudentOutput
from retlab.pretraining.objectives.catalogue import chosen_objectives
from retlab.pretraining.schedules import Phase

SPREAD = "features/spread"


class PretrainingModel(nn.Module):
    """A ViT that sees the visible patches, and the objectives that judge its output."""

    def __init__(
        self,
        encoder: VisionTransformer,
        preprocessing: Preprocessing,
        settings: PretrainSettings,
        target_widths: Mapping[str, int],
    ) -> None:
        super().__init__()
        self.patch_size: int = encoder.patch_embed.patch_size[0]
        self.encoder, self.pixels = encoder, PatchPixels(preprocessing, self.patch_size)
        student = Student(encoder, self.pixels, target_widths)
        self.objectives: dict[str, Objective] = {}
        for objective, term in chosen_objectives(settings, self.patch_size):
            self.objectives[term.name] = objective(term, student)
            self.add_module(f"objective_{term.name}", self.objectives[term.name])
        student.is_untrained = False

        # The parameters that train in some phase, by name, each with its term, or with None for the encoder's.
        self.trained: dict[str, str | None] = {}
        untrained = _untrained_parameters(encoder, settings.optimizer.frozen_share)
        for name, parameter in self.named_parameters():
            part, _, inner = name.partition(".")
            if part != "encoder" and parameter.requires_grad:
                self.trained[name] = part.removeprefix("objective_")
            elif part == "encoder" and inner not in untrained:
                self.trained[name] = None
        self._frozen = [part for term in self.objectives.values() for part in term.children() if _is_frozen(part)]
        self.set_phase(Phase(encoder_trains=True, terms=tuple(self.objectives)))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`loss/total`, each objective's unweighted values, and the features' spread."""
        batch = self.with_patches(batch)
        tokens, results = self.run_networks(batch)
        output = StudentOutput(summary(self.encoder, tokens), tokens[:, self.encoder.num_prefix_tokens :])
        metrics, losses = {}, []
        for name in self.phase.terms:
            objective = self.objectives[name]
            values = objective(output, batch | results[name])
            if not isinstance(values, dict) or not any(key.partition("/")[0] == "loss" for key in values):
                raise UserError(f"The forward of the objective '{name}' must return a dict with the key 'loss'.")
            for key, value in values.items():
                kind, slash, part = key.partition("/")
                metrics[f"{kind}/{name}{slash}{part}"] = value
                if kind == "loss":
                    losses.append(objective.term.weight * value)
        return metrics | {"loss/total": sum(losses[1:], losses[0]), SPREAD: spread(output.summary)}

    def run_networks(self, batch: Batch) -> tuple[Tensor, dict[str, Batch]]:
        """The student's tokens [N, R + K, D], and each objective's passes. With no collective, it compiles whole."""
        shown = batch.get("student_patches", batch["patches"])
        tokens = encode(self.encoder, self.pixels(shown, batch["visible"]), batch["visible"])
        return tokens, {name: self.objectives[name].run_networks(tokens, batch) for name in self.phase.terms}

    def with_patches(self, batch: Batch) -> Batch:
        """Each image [N, S, S, 3] of the batch, also as patches [N, L, 3 * patch_size²]."""
        prefixes = [prefix for prefix in ("", "student_", "second_") if f"{prefix}image" in batch]
        return batch | {f"{prefix}patches": to_patches(batch[f"{prefix}image"], self.patch_size) for prefix in prefixes}

    def set_phase(self, phase: Phase) -> None:
        """Ask for gradients on exactly the parameters that this phase's loss uses."""
        self.phase = phase
        training = {*phase.terms, None} if phase.encoder_trains else set(phase.terms)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in self.trained and self.trained[name] in training)

    def train(self, mode: bool = True) -> PretrainingModel:
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self

    def compile_networks(self, backend: Any = "inductor") -> None:
        compiled = torch.compile(self.run_networks, backend=backend, dynamic=False)
        self.run_networks = compiled  # type: ignore[method-assign]


class PatchPixels(nn.Module):
    """Takes chosen uint8 patches, as the encoder's normalised floats."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, patch_size: int) -> None:
        super().__init__()
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, 255 * torch.tensor(values).repeat_interleave(patch_size**2), persistent=False)

    def forward(self, patches: Tensor, chosen: Tensor) -> Tensor:
        return (take(patches, chosen) - self.mean) / self.std


def spread(features: Tensor) -> Tensor:
    """The RMS distance of the global batch's unit features from their mean: 0 if all are equal, at most 1."""
    unit = gather(normalize(features.detach().float(), dim=1))
    return (unit - unit.mean(0)).square().sum(1).mean().sqrt()


def _untrained_parameters(encoder: VisionTransformer, frozen_share: float) -> set[str]:
    """By name: those that no loss reaches, and those of the frozen blocks and of all that comes before them."""
    frozen_blocks = int(frozen_share * len(encoder.blocks))
    trained_blocks = len(encoder.blocks) - frozen_blocks
    depths = layers_from_output(encoder)
    frozen = {name for name, depth in depths.items() if frozen_blocks and depth >= trained_blocks}
    return frozen | {name for name in depths if name.startswith(("attn_pool.", "head"))}


def _is_frozen(part: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in part.parameters()} == {False}
