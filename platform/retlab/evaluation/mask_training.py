"""Training a segmentation head on frozen tokens, and counting its pixels on the tested photographs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from retlab import distributed
from retlab.data.annotations import Mask, read_annotated
from retlab.data.corpus import Corpus
from retlab.data.read_plan import Indices
from retlab.encoders.weights import under
from retlab.errors import RetlabError
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_heads.networks import HEADS, MaskHead, enhanced
from retlab.evaluation.mask_heads.tiles import Tile, Tiles
from retlab.evaluation.tokens import StoredTokens
from retlab.evaluation.worker_fit import Worker, WorkerFit, on_all_workers
from retlab.stats.overlap import BINS, Counts, best_threshold, histogram
from retlab.training.loop import train_steps, warmup_cosine_schedule
from retlab.training.state import Epoch, TrainingState

STEPS_PER_CLASS = 500
STEPS_PER_EPOCH = 100  # an epoch has its own photographs in memory, and ends with a checkpoint
WARMUP, WEIGHT_DECAY = 0.05, 0.05


@dataclass(frozen=True)
class MaskResult:
    """A trained head, and what it gives."""

    head: MaskHead
    thresholds: list[float]  # on each class's logit, from validation
    counts: dict[str, Counts]  # [tested photographs, classes, 2, BINS] of each dataset
    losses: list[float]  # of each epoch


class Segmented(NamedTuple):
    """One photograph, with its true masks and a head's logits."""

    image: Image.Image
    field: Mask  # [H, W]
    truth: Mask  # [classes, H, W]
    logits: np.ndarray  # [classes, H, W]


@dataclass(frozen=True)
class MaskTraining(WorkerFit):
    """One head's training on one fold, for all the cohort's classes. Validation only chooses the thresholds."""

    head_kind: str  # a key of HEADS
    canvas: Canvas
    corpora: Mapping[str, Corpus]  # by dataset, a row for each of its manifest's
    tokens: Mapping[str, StoredTokens]  # likewise

    @property
    def steps(self) -> int:
        return self.settings.segment.steps or STEPS_PER_CLASS * len(self.cohort.task.classes)

    @property
    def most_epochs(self) -> int:
        return math.ceil(self.steps / STEPS_PER_EPOCH)

    def steps_of(self, epoch: int) -> range:
        return range((epoch - 1) * STEPS_PER_EPOCH, min(self.steps, epoch * STEPS_PER_EPOCH))

    def run(self, worker: Worker) -> None:
        token_width = self.tokens[self.cohort.dataset].read(self.split.train[0]).shape[-1]
        torch.manual_seed(self.settings.seed)
        head = self._new_head(token_width)
        epochs = self._train(head, worker)

        validation = self._count_pixels(head, self.cohort.dataset, self.split.val, worker)
        thresholds = [best_threshold(counts) for counts in validation.sum(0)]
        tensors = {f"head/{name}": tensor for name, tensor in head.state_dict().items()}
        for name in self.cohort.scored_on:
            tested = self._count_pixels(head, name, self.cohort.tested_rows(name, self.fold), worker)
            tensors[f"counts/{name}"] = torch.tensor(tested)
        self.write_result(tensors, [token_width, thresholds, [epoch.train_loss for epoch in epochs]])

    def result(self) -> MaskResult:
        tensors, (token_width, thresholds, losses) = self.read_result()
        head = self._new_head(token_width).eval()
        head.load_state_dict(under("head/", tensors))
        counts = {name: tensor.numpy() for name, tensor in under("counts/", tensors).items()}
        return MaskResult(head, thresholds, counts, losses)

    @torch.inference_mode()
    def segment(self, head: MaskHead, dataset: str, row: int) -> Segmented:
        device = next(head.parameters()).device
        image, field, truth = read_annotated(self.corpora[dataset], row, self.cohort.task.classes)
        placed = self.canvas.place(field)
        pixels = enhanced(placed.photograph(image).to(device)).contiguous(memory_format=torch.channels_last)
        tokens = torch.from_numpy(self.tokens[dataset].read(row)).float().permute(2, 0, 1)[None].to(device)
        return Segmented(image, field, truth, placed.back(head(pixels, tokens)[0]))

    def _new_head(self, token_width: int) -> MaskHead:
        return HEADS[self.head_kind](token_width, len(self.cohort.task.classes), self.settings.segment.channels)

    def _train(self, head: MaskHead, worker: Worker) -> list[Epoch]:
        options, name, rows = self.settings.segment, self.cohort.dataset, self.split.train
        corpus, tokens, targets = self.corpora[name].take(rows), self.tokens[name][rows], self.cohort.targets[rows]
        tiles = Tiles(corpus, tokens, targets, self.cohort.task.classes, self.canvas, options.tile, head.sees_pixels)

        head.to(worker.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(head.parameters(), options.lr, weight_decay=WEIGHT_DECAY, foreach=True)
        state = TrainingState(head, optimizer)
        state.restore(self.checkpoint)
        schedule = warmup_cosine_schedule(optimizer, self.steps, WARMUP, len(state.epochs) * STEPS_PER_EPOCH)
        forward = on_all_workers(head)
        own_tiles = range(distributed.rank(), options.batch_size, distributed.world_size())

        def loss_of(step: int, first_of_epoch: int) -> Tensor:
            worker.before_step()
            seed = [self.settings.seed, self.fold]
            batch = tiles.batch([*seed, first_of_epoch], [[*seed, step, 1 + place] for place in own_tiles])
            batch = Tile(*(part.to(worker.device, memory_format=torch.channels_last) for part in batch))
            return mask_loss(forward(batch.pixels, batch.tokens), batch)

        for number in range(len(state.epochs) + 1, self.most_epochs + 1):
            steps = self.steps_of(number)
            losses = train_steps(optimizer, schedule, steps, functools.partial(loss_of, first_of_epoch=steps[0]), head)
            loss = distributed.mean_over_workers(torch.stack(list(losses)).mean()).item()
            if not math.isfinite(loss):
                raise RetlabError(f"The segmentation head diverged by step {steps.stop}. Try a lower segment.lr.")
            state.epochs.append(Epoch(number, loss))
            self.save_epoch(state, worker)

        if distributed.world_size() > 1:  # all workers predict with the first one's batch statistics
            for buffer in head.buffers():
                torch.distributed.broadcast(buffer, 0)
        head.eval()
        return state.epochs

    def _count_pixels(self, head: MaskHead, dataset: str, rows: Indices, worker: Worker) -> Counts:
        """The workers share out the photographs. A class that is unknown in a photograph has no pixels there."""
        own_rows = np.array_split(rows, distributed.world_size())[distributed.rank()]
        counts = np.zeros((len(own_rows), len(self.cohort.task.classes), 2, BINS), np.int64)
        for place, row in enumerate(own_rows):
            worker.before_step()
            _, field, truth, logits = self.segment(head, dataset, row)
            for known in np.flatnonzero(~np.isnan(self.cohort.targets_in(dataset)[row])):
                counts[place, known] = histogram(truth[known][field], logits[known][field])
        return np.concatenate(distributed.gather_objects(counts))


def mask_loss(logits: Tensor, tile: Tile) -> Tensor:
    """Binary cross-entropy plus each class's soft Dice over the batch, inside the field of view."""
    errors = binary_cross_entropy_with_logits(logits, tile.truth, tile.counted, reduction="sum")
    chances, truth = logits.sigmoid() * tile.counted, tile.truth * tile.counted
    overlap, total = (chances * truth).sum((0, 2, 3)), (chances + truth).sum((0, 2, 3))
    soft_dice = (2 * overlap + 1) / (total + 1)
    return errors / tile.counted.sum().clamp(min=1) + (1 - soft_dice).mean()
