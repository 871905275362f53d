"""Gradient descent for the small networks that protocols fit on frozen features."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.evaluation.losses import target_weights, weighted_losses
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.probe import merit
from retlab.stats.bootstrap import Floats
from retlab.training.loop import cosine_schedule, train_steps

CHECKS = 10  # on validation, evenly spaced


class FeatureNetwork(nn.Module):
    """A network on frozen features. Its `forward` takes photographs, and gives their logits [N, outputs]."""

    batch_size = 256

    @torch.no_grad()
    def predict(self, photographs: Photographs) -> Floats:
        """Into one array: a small one kept from each batch would stop the heap from reusing the batches' memory."""
        self.eval()
        rows, logits = np.arange(len(photographs.features)), np.empty((0, 0))
        for batch in np.split(rows, range(self.batch_size, len(rows), self.batch_size)):
            batch_logits = self(photographs.take(batch)).numpy()
            if not len(logits):
                logits = np.empty((len(rows), batch_logits.shape[1]))
            logits[batch] = batch_logits
        return logits


def descend(
    build: Callable[[], FeatureNetwork],
    kind: Kind,
    train: Labelled,
    validation: Labelled,
    steps: int,
    lr: float,
    seed: int,
    weight_decay: float = 0.01,
) -> FeatureNetwork:
    """Builds a network and trains it, with the probe's class weights. The state that validates best is kept."""
    targets = torch.tensor(train.targets).float()
    weights = torch.tensor(target_weights(kind, train.targets)).float()

    def loss_of(rows: Indices) -> Tensor:
        logits = network.train()(train.take(rows))
        return weighted_losses(kind, logits, targets[rows], weights[rows]).mean()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = build()
        optimizer = torch.optim.AdamW(network.parameters(), lr, weight_decay=weight_decay)
        batches = itertools.islice(_batches(len(targets), network.batch_size, seed), steps)
        best_merit, best_state = (-math.inf, -math.inf), copy.deepcopy(network.state_dict())
        for step, _ in enumerate(train_steps(optimizer, cosine_schedule(optimizer, steps), batches, loss_of)):
            should_validate = (step + 1) * CHECKS // steps > step * CHECKS // steps
            if should_validate and (score := merit(kind, validation.targets, network.predict(validation))) > best_merit:
                best_merit, best_state = score, copy.deepcopy(network.state_dict())
    network.load_state_dict(best_state)
    return network


def _batches(count: int, size: int, seed: int) -> Iterator[Indices]:
    for epoch in itertools.count():
        order = np.random.default_rng([seed, epoch]).permutation(count)
        yield from np.array_split(order, math.ceil(count / size))
