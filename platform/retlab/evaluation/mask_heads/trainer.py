"""The optimiser and checkpoint of one segmentation head."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

from retlab import distributed
from retlab.config.evaluation import SegmentSettings
from retlab.encoders.weights import read_with_notes, under, write_with_notes
from retlab.errors import RetlabError
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_heads.networks import Head
from retlab.evaluation.mask_heads.tiles import Tile, Tiles
from retlab.io.storage import Location

CHECKPOINT = "checkpoint.safetensors"
STEPS_PER_CLASS, STEPS_PER_ROUND = 500, 100  # a round has its own photographs in memory, and ends with a checkpoint
WARMUP, CLIP_NORM, WEIGHT_DECAY = 0.05, 1, 0.05


@dataclass(frozen=True)
class SegmentWorker:
    """What a training worker has for one fit."""

    folder: Location  # for its checkpoint
    seed: tuple[int, int]  # the evaluation's, and the fold
    canvas: Canvas
    device: torch.device
    report: Callable[[int, float], None]  # the steps that are saved, and their last round's loss
    before_step: Callable[[], object]


def steps_for(settings: SegmentSettings, classes: int) -> int:
    return settings.steps or STEPS_PER_CLASS * classes


def loss_of(logits: Tensor, tile: Tile) -> Tensor:
    """Binary cross-entropy plus each class's soft Dice over the batch, inside the field of view."""
    errors = binary_cross_entropy_with_logits(logits, tile.truth, tile.counted, reduction="sum")
    chances, truth = logits.sigmoid() * tile.counted, tile.truth * tile.counted
    overlap, total = (chances * truth).sum((0, 2, 3)), (chances + truth).sum((0, 2, 3))
    return errors / tile.counted.sum().clamp(min=1) + (1 - (2 * overlap + 1) / (total + 1)).mean()


def train_head(head: Head, tiles: Tiles, worker: SegmentWorker, settings: SegmentSettings) -> list[float]:
    """Goes on from the last checkpoint. Returns each round's mean loss. Only the first worker writes and reports."""
    head.to(worker.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, foreach=True)
    losses, steps = _restore(worker.folder / CHECKPOINT, head, optimizer), steps_for(settings, len(tiles.classes))
    wrapped = head if distributed.world_size() == 1 else DistributedDataParallel(head)
    mine = range(distributed.rank(), settings.batch_size, distributed.world_size())
    for first in range(len(losses) * STEPS_PER_ROUND, steps, STEPS_PER_ROUND):
        total, last = torch.zeros((), device=worker.device), min(steps, first + STEPS_PER_ROUND)
        for step in range(first, last):
            worker.before_step()
            done = (step + 0.5) / steps
            optimizer.param_groups[0]["lr"] = settings.lr * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            batch = tiles.batch([*worker.seed, first], [[*worker.seed, step, 1 + place] for place in mine])
            batch = Tile(*(part.to(worker.device, memory_format=torch.channels_last) for part in batch))
            loss = loss_of(wrapped(batch.pixels, batch.tokens), batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), CLIP_NORM)
            optimizer.step()
            total += loss.detach()
        losses.append(distributed.mean_over_workers(total).item() / (last - first))
        if not math.isfinite(losses[-1]):
            raise RetlabError(f"The segmentation head diverged by step {last}. Try a lower segment.lr.")
        if distributed.rank() == 0:
            _save(worker.folder / CHECKPOINT, head, optimizer, losses)
            worker.report(last, losses[-1])
    if distributed.world_size() > 1:  # all workers predict with the first one's batch statistics
        for buffer in head.buffers():
            torch.distributed.broadcast(buffer, 0)
    head.eval()
    return losses


def _save(file: Location, head: Head, optimizer: torch.optim.Optimizer, losses: list[float]) -> None:
    tensors = {f"head/{name}": tensor for name, tensor in head.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": tensor for key, tensor in state.items()}
    write_with_notes(file, tensors, losses)


def _restore(file: Location, head: Head, optimizer: torch.optim.Optimizer) -> list[float]:
    if not file.is_file():
        return []
    tensors, losses = read_with_notes(file)
    head.load_state_dict(under("head/", tensors))
    parameters, state = list(head.parameters()), defaultdict[int, dict[str, Tensor]](dict)
    for name, tensor in under("optimizer/", tensors).items():
        index, key = name.split("/")  # the moments take their parameter's memory format
        state[int(index)][key] = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return list(losses)
