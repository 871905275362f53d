"""The one loop that trains a network on labels, and its schedules of the learning rate.

Fine-tuning, the adapters, the segmentation heads and the lesion network each bring their own batches and loss.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

Batch = TypeVar("Batch")
CLIP_NORM = 1


def train_steps(
    optimizer: Optimizer,
    schedule: LRScheduler,
    batches: Iterable[Batch],
    loss_of: Callable[[Batch], Tensor],
    clipped: nn.Module | None = None,
    scaler: GradScaler | None = None,
) -> Iterator[Tensor]:
    """Take a step on each batch, and yield its loss. Between steps the caller may validate, save or stop.

    The gradient of the `clipped` network is cut to a norm of CLIP_NORM. Only a float16 loss needs a `scaler`.
    """
    scaler = scaler or GradScaler("cpu", enabled=False)
    for batch in batches:
        loss = loss_of(batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if clipped is not None:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(clipped.parameters(), CLIP_NORM)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        yield loss.detach()


def cosine_schedule(optimizer: Optimizer, steps: int) -> LambdaLR:
    """From each group's rate down to zero."""
    return LambdaLR(optimizer, lambda step: _cosine(step / max(1, steps)))


def warmup_cosine_schedule(optimizer: Optimizer, steps: int, warmup: float, first_step: int = 0) -> LambdaLR:
    """A straight rise over the share `warmup` of the steps, until it meets the cosine.

    It keeps no state of its own, so a resumed training only has to give its `first_step`.
    """

    def share_of_peak(steps_since_start: int) -> float:
        progress = (first_step + steps_since_start + 0.5) / steps
        return min(progress / warmup, _cosine(progress))

    return LambdaLR(optimizer, share_of_peak)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
