"""RetMAE's loss and step written the plain way: the benchmark's baseline, and the tests' check on the fast path."""

from __future__ import annotations

import math

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn.functional import batch_norm, layer_norm, linear, unfold

from retlab.pretraining.autoencoder import summary, take
from retlab.pretraining.critic import Critic
from retlab.pretraining.model import Batch, RetMAE


def plain_loss(model: RetMAE, batch: Batch) -> Tensor:
    """Embeds every patch, predicts every patch and concatenates every pair."""
    settings, decoder = model.loss_settings, model.decoder
    mean, std = (values.view(3, -1)[:, :1, None] for values in (model.pixel_mean, model.pixel_std))
    images = (batch.images.permute(0, 3, 1, 2) - mean) / std
    tokens = _encode(model.encoder, images, batch.visible)
    student = summary(model.encoder, tokens)

    prefix = model.encoder.num_prefix_tokens
    embedded = decoder.embed(tokens)
    grid = decoder.mask_token.expand(len(images), len(decoder.positions), -1)
    grid = grid.scatter(1, batch.visible[..., None].expand_as(embedded[:, prefix:]), embedded[:, prefix:])
    decoded = decoder.blocks(torch.cat([embedded[:, :prefix], grid + decoder.positions], dim=1))
    predicted = decoder.head(decoder.norm(decoded))[:, prefix:]

    target = unfold(images, model.patch_size, stride=model.patch_size).transpose(1, 2)
    if settings.normalise_targets:
        target = layer_norm(target, target.shape[-1:], eps=1e-6)
    loss: Tensor = (predicted - target).square().mean(-1).gather(1, batch.masked).mean()

    side = _z_scored if settings.standardise_pairs else lambda features: features
    if batch.high_frequency is not None:
        with torch.no_grad():
            context = side(summary(model.teacher, _encode(model.teacher, images, batch.high_frequency)))
        loss = loss - settings.hmi_weight * plain_estimate(model.hmi_critic, model.projection(side(student)), context)
    if batch.auxiliary is not None and settings.aux_form == "mine":
        loss = loss - settings.aux_weight * plain_estimate(model.aux_critic, side(student), side(batch.auxiliary))
    elif batch.auxiliary is not None:
        loss = loss + settings.aux_weight * _squared_error(model.aux_regression.head, student, batch.auxiliary)
    if settings.patch_weight:
        with torch.no_grad():
            wanted = take(model.start.fc_norm(model.start.forward_features(images))[:, prefix:], batch.visible)
        loss = loss + settings.patch_weight * _squared_error(model.patch_regression.head, tokens[:, prefix:], wanted)
    if settings.blocks_weight:
        depths = range(len(model.start.blocks), 0, -1)[: model.predicted_blocks]
        with torch.no_grad():
            each = [summary(model.start, _encode(model.start, images, batch.visible, depth)) for depth in depths]
        loss = loss + settings.blocks_weight * _squared_error(model.blocks_regression.head, student, torch.cat(each, 1))
    return loss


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


def plain_step(model: RetMAE, optimizer: torch.optim.Optimizer, batch: Batch, clip_norm: float) -> None:
    optimizer.zero_grad()
    plain_loss(model, batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    if batch.high_frequency is not None:
        model.update_teacher(1 - model.loss_settings.teacher_momentum)


def _squared_error(head: torch.nn.Linear, student: Tensor, target: Tensor) -> Tensor:
    error: Tensor = (head(_z_scored(student)) - _z_scored(target)).square().mean()
    return error


def _z_scored(features: Tensor) -> Tensor:
    return batch_norm(features.flatten(0, -2), None, None, training=True, eps=1e-6)


def _encode(vit: VisionTransformer, images: Tensor, chosen: Tensor, depth: int | None = None) -> Tensor:
    tokens, prefix = vit._pos_embed(vit.patch_embed(images)), vit.num_prefix_tokens
    tokens = torch.cat([tokens[:, :prefix], take(tokens[:, prefix:], chosen)], dim=1)
    encoded: Tensor = vit.fc_norm(vit.norm(vit.blocks[:depth](vit.norm_pre(tokens))))
    return encoded
