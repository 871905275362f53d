"""Training the lesion network on small windows of photographs, which takes about a minute on one core."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.corpus import Corpus
from retlab.data.lesions import Pixels, in_cells, plant
from retlab.encoders.lesion_network import STRIDE
from retlab.encoders.precision import autocast, choose_dtype
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.timm_models import TimmEncoder, from_tensors
from retlab.errors import RetlabError
from retlab.training.loop import train_steps

PHOTOGRAPHS, WINDOWS, WINDOW_SIDE = 8, 3, 96  # a step's photographs, the windows of each, and their pixels
POSITIVE_WEIGHT = 3
MOST_PHOTOGRAPHS = 256  # that are decoded once and kept. They are only the background of the planted lesions


def lesion_loss(logits: Tensor, masks: Tensor) -> Tensor:
    weight = logits.new_tensor(POSITIVE_WEIGHT, dtype=torch.float32)
    return binary_cross_entropy_with_logits(logits.float(), masks.float(), pos_weight=weight)


def untrained_network(settings: LesionNetworkSettings) -> TimmEncoder:
    shape = {"kinds": len(settings.lesions.planted()), "width": settings.network.width}
    preprocessing = Preprocessing(settings.network.image_size, "field", mean=(0, 0, 0), std=(1, 1, 1))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        return from_tensors("lesions", "retlab_lesion_network", shape, None, preprocessing)


def train_network(encoder: TimmEncoder, corpus: Corpus, settings: LesionNetworkSettings) -> Iterator[float]:
    """Trains `encoder` in place, on the device where it is, and yields each step's loss."""
    options, device = settings.network, encoder.device
    network: Any = encoder.model.train()
    dtype = choose_dtype(options.precision, device)
    dtype = torch.float32 if dtype == torch.float16 else dtype  # which would need a scaled loss
    random = np.random.default_rng(settings.seed)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=options.steps + 1)
    rows = random.permutation(len(corpus))[:MOST_PHOTOGRAPHS]

    @functools.cache
    def photograph(row: int) -> Pixels:
        return np.asarray(encoder.stored_pixels(corpus, np.array([row]))[0])

    def loss_of(step: int) -> Tensor:
        photographs = [photograph(row) for row in random.choice(rows, PHOTOGRAPHS)]
        windows, masks = _planted_windows(photographs, settings, random)
        with autocast(device, dtype):
            logits, _ = network.maps(encoder.normalise(torch.tensor(windows, device=device)))
        loss = lesion_loss(logits, torch.tensor(in_cells(masks, STRIDE), device=device))
        if not loss.isfinite():
            raise RetlabError(f"The loss isn't finite at step {step + 1}. Lower network.lr.")
        return loss

    for loss in train_steps(optimizer, schedule, range(options.steps), loss_of):
        yield loss.item()
    network.eval()


def _planted_windows(
    photographs: list[Pixels], settings: LesionNetworkSettings, random: np.random.Generator
) -> tuple[Pixels, NDArray[np.bool_]]:
    """Random windows with synthetic lesions [N, side, side, 3], and where each kind is [N, kinds, side, side]."""
    options, kinds = settings.network, settings.lesions.planted()
    windows, masks = [], []
    for photograph in photographs:
        for top, left in random.integers(options.image_size - WINDOW_SIDE + 1, size=(WINDOWS, 2)):
            window, mask = plant(photograph, kinds, random, options.density, (top, left, WINDOW_SIDE))
            windows.append(window)
            masks.append(mask)
    return np.stack(windows), np.stack(masks)
