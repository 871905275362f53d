"""RetMAE's loss and step written the plain way: the benchmark's baseline, and the tests' check on the fast path."""

from __future__ import annotations

import math
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn.functional import batch_norm, layer_norm, linear, unfold

from retlab.encoders.forward import summary, take
from retlab.pretraining.critic import Critic
from retlab.pretraining.lesion_training import lesion_loss
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.objectives.base import Batch
from retlab.pretraining.objectives.planted_lesions import planted_amounts
from retlab.pretraining.objectives.view_distillation import AMOUNT_SCALE
from retlab.pretraining.regression import RunningRidge


def plain_loss(model: PretrainingModel, batch: Batch) -> Tensor:
    """Embeds every patch, predicts every patch and concatenates every pair. It knows the built-in terms alone."""
    parts: Any = model.objectives
    settings, visible = next(iter(parts.values())).term.settings.loss, batch["visible"]
    mean, std = (values.view(3, -1)[:, :1, None] for values in (model.pixels.mean, model.pixels.std))

    def normalised(column: str) -> Tensor:
        return (batch.get(column, batch["image"]).permute(0, 3, 1, 2) - mean) / std

    images = normalised("image")
    tokens, prefix = _encode(model.encoder, normalised("student_image"), visible), model.encoder.num_prefix_tokens
    student, terms = summary(model.encoder, tokens), {}
    side = _z_scored if settings.standardise_pairs else lambda features: features
    scaled = student / (student.var(0, correction=0).mean() + 1e-6).sqrt()

    if part := parts.get("reconstruction"):
        decoder, embedded = part.decoder, part.decoder.embed(tokens)
        grid = decoder.mask_token.expand(len(images), len(decoder.positions), -1)
        grid = grid.scatter(1, visible[..., None].expand_as(embedded[:, prefix:]), embedded[:, prefix:])
        decoded = decoder.blocks(torch.cat([embedded[:, :prefix], grid + decoder.positions], dim=1))
        predicted = decoder.head(decoder.norm(decoded))[:, prefix:]
        target = unfold(images, model.patch_size, stride=model.patch_size).transpose(1, 2)
        if settings.normalise_targets:
            target = layer_norm(target, target.shape[-1:], eps=1e-6)
        terms["reconstruction"] = (predicted - target).square().mean(-1).gather(1, batch["masked"]).mean()
    if part := parts.get("hmi"):
        seen = normalised("second_image") if settings.hmi_second_image else images
        with torch.no_grad():
            context = side(summary(part.teacher, _encode(part.teacher, seen, batch["high_frequency"])))
        terms["hmi"] = -plain_estimate(part.hmi_critic, part.projection(side(student)), context)
    if (part := parts.get("aux")) and settings.aux_form == "mine":
        terms["aux"] = -plain_estimate(part.aux_critic, side(student), side(batch["auxiliary"]))
    elif part:
        terms["aux"] = _squared_error(part.aux_regression.head, student, batch["auxiliary"])
    if part := parts.get("patch"):
        with torch.no_grad():
            wanted = take(part.start.fc_norm(part.start.forward_features(images))[:, prefix:], visible)
        terms["patch"] = _squared_error(part.patch_regression.head, tokens[:, prefix:], wanted)
    if part := parts.get("blocks"):
        depths = range(len(part.start.blocks), 0, -1)[: part.depth]
        with torch.no_grad():
            each = [summary(part.start, _encode(part.start, images, visible, depth)) for depth in depths]
        terms["blocks"] = _squared_error(part.blocks_regression.head, student, torch.cat(each, 1))
    if part := parts.get("lesions"):
        terms["lesions"] = lesion_loss(part.lesion_head(tokens[:, prefix:]), take(batch["lesions"], visible))
        if part.amount_ridge:
            error = _ridge_error(part.amount_ridge, scaled, planted_amounts(batch))
            terms["lesions"] = terms["lesions"] + settings.lesions_amount_factor * error
    if part := parts.get("start_views"):
        told = [AMOUNT_SCALE * planted_amounts(batch)] if "lesions" in parts else []
        terms["start_views"] = _ridge_error(part.views_ridge, torch.cat([scaled, *told], 1), batch["start_views"])
    return torch.stack([settings.terms()[name].weight * loss for name, loss in terms.items()]).sum()


def plain_scores(critic: Critic, student: Tensor, context: Tensor) -> Tensor:
    student, context = (layer_norm(side, side.shape[1:]) for side in (student, context))
    pairs = torch.cat(
        [student[:, None].expand(-1, len(context), -1), context[None].expand(len(student), -1, -1)], dim=-1
    )
    first_layer = torch.cat([critic.student.weight, critic.context.weight], dim=1)
    scores: Tensor = critic.output(linear(pairs, first_layer, critic.student.bias).relu())[..., 0]
    return scores


def plain_estimate(critic: Critic, student: Tensor, context: Tensor) -> Tensor:
    count, scores = len(student), plain_scores(critic, student, context)
    if critic.bound == "infonce":
        return (scores.diagonal() - scores.logsumexp(1) + math.log(count)).mean()
    different = scores[~torch.eye(count, dtype=torch.bool, device=scores.device)]
    return scores.diagonal().mean() - different.logsumexp(0) + math.log(len(different))


def plain_step(model: PretrainingModel, optimizer: torch.optim.Optimizer, batch: Batch, clip_norm: float) -> None:
    optimizer.zero_grad()
    plain_loss(model, batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    for objective in model.objectives.values():
        objective.after_step(0, 1, torch.ones((), device=batch["image"].device))


def _squared_error(head: torch.nn.Linear, student: Tensor, target: Tensor) -> Tensor:
    error: Tensor = (head(_z_scored(student)) - _z_scored(target)).square().mean()
    return error


def _ridge_error(ridge: RunningRidge, student: Tensor, target: Tensor) -> Tensor:
    return ((student - student.mean(0)) @ ridge.head() - (target - target.mean(0))).square().mean()


def _z_scored(features: Tensor) -> Tensor:
    return batch_norm(features.flatten(0, -2), None, None, training=True, eps=1e-6)


def _encode(vit: VisionTransformer, images: Tensor, chosen: Tensor, depth: int | None = None) -> Tensor:
    tokens, prefix = vit._pos_embed(vit.patch_embed(images)), vit.num_prefix_tokens
    tokens = torch.cat([tokens[:, :prefix], take(tokens[:, prefix:], chosen)], dim=1)
    encoded: Tensor = vit.fc_norm(vit.norm(vit.blocks[:depth](vit.norm_pre(tokens))))
    return encoded
