"""Where in a photograph a class's logit comes from: gradient times activation, summed over channels."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from retlab.encoders.joined import JoinedNetwork
from retlab.errors import UserError
from retlab.evaluation.classifier import Classifier
from retlab.models.model import Model
from retlab.stats.metrics import is_one_of_many

ATTENTION_INPUTS = (".norm1", ".ln_1")  # timm's name, and open_clip's
LATE_SHARE = 1 / 3  # of a ViT's blocks
JOINED_CELL = 16  # pixels


def heat_maps(model: Model, pixels: NDArray[np.uint8], classes: Sequence[int]) -> list[NDArray[np.float32]]:
    """For one photograph [S, S, 3], a map [G, G] of the evidence for each class, in logits, zero where there is none.

    A CNN's is taken at its last feature map (HiResCAM, Draelos and Carin 2020). A ViT's last patch tokens reach no
    logit, so its map is summed over what its late blocks attend to. Each activation counts from its mean.
    Joined views each have such a map, and those are added up where they lie in the photograph.
    """
    encoder = model.encoder
    network = Classifier(encoder, model.head, model.projected).to(encoder.device).requires_grad_(False)
    tokens: list[Tensor] = []
    maps: list[Tensor] = []

    def record(name: str, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 3 and name.endswith(ATTENTION_INPUTS):
            tokens.append(output)
        elif isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[1:]) > 1:
            maps[:] = [output]

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name, module in encoder.model.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda _, __, output, name=name: record(name, output)))
        images = encoder.normalise(torch.tensor(pixels[None], device=encoder.device))
        logits = network(images.requires_grad_())[0]
        joined = encoder.model if isinstance(encoder.model, JoinedNetwork) else None
        depth = len(tokens) // (len(joined.places(images)) if joined else 1)
        passes = [tokens[first : first + depth] for first in range(0, len(tokens), depth or 1)]
        views = [blocks[-math.ceil(LATE_SHARE * depth) :] for blocks in passes]
        views += [maps] if maps and (not views or (joined and joined.lesions)) else []
        if not views:
            raise UserError(f"'{encoder.name}' has no feature map or patch tokens, so it has no heat maps.")
        found = []
        for index in classes:
            target, layers = _log_odds(model, logits, index), list(itertools.chain(*views))
            gradients = iter(torch.autograd.grad(target, layers, retain_graph=True))
            parts = [[_evidence(layer[0].detach(), next(gradients)[0]) for layer in view] for view in views]
            sums = [torch.stack([part for part in view if part.shape == view[-1].shape]).sum(0) for view in parts]
            found.append(_overlaid(joined, images, sums) if joined else sums[0])
    return [part.relu().cpu().numpy() for part in found]


def _overlaid(network: JoinedNetwork, images: Tensor, views: list[Tensor]) -> Tensor:
    """Each view's evidence is spread over the pixels that it saw, and gathered into cells."""
    size = images.shape[-1]
    canvas = images.new_zeros(3 * size, 3 * size)  # the disc's crop may reach beyond the photograph
    places = [*network.places(network.oriented(images, images)), (0, 0, size)]  # the last is the lesion network's
    for evidence, (top, left, side) in zip(views, places, strict=False):
        spread = interpolate(evidence[None, None], (side, side), mode="bilinear")[0, 0]
        canvas[size + top :, size + left :][:side, :side] += spread * evidence.numel() / side**2
    inside = network.oriented(images, canvas[None, None, size : 2 * size, size : 2 * size])
    return avg_pool2d(inside, JOINED_CELL, divisor_override=1)[0, 0]


def _log_odds(model: Model, logits: Tensor, index: int) -> Tensor:
    if model.task.kind == "binary":
        return logits[0] * (1 if index else -1)
    if not is_one_of_many(model.task.kind):
        return logits[index]
    rivals = [other for other in np.flatnonzero(np.isfinite(model.head.bias)).tolist() if other != index]
    return logits[index] - logits[rivals].logsumexp(0)


def _evidence(activations: Tensor, gradients: Tensor) -> Tensor:
    if activations.ndim == 3:
        places, channels = ((1, 2), 0) if activations.shape[1] == activations.shape[2] else ((0, 1), 2)
        return ((activations - activations.mean(places, keepdim=True)) * gradients).sum(channels)
    grid = math.isqrt(len(activations))  # [CLS] and registers come first, and are fewer than a row
    patches = activations[-grid * grid :]
    return ((patches - patches.mean(0)) * gradients[-grid * grid :]).sum(1).view(grid, grid)
