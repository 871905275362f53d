"""One head's training on one fold, in one process or under DDP, and the file that keeps its result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from retlab import distributed
from retlab.data.annotations import Mask, read_annotated
from retlab.data.read_plan import Indices
from retlab.encoders.weights import read_with_notes, under, write_with_notes
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_heads.networks import HEADS, Head, enhanced
from retlab.evaluation.mask_heads.trainer import CHECKPOINT, SegmentWorker
from retlab.evaluation.photographs import Photographs
from retlab.evaluation.plan import Cohort
from retlab.evaluation.protocols.segment import LinearSegment
from retlab.io.storage import Location
from retlab.stats.overlap import BINS, Counts, best_threshold, histogram

RESULT = "result.safetensors"


@dataclass(frozen=True)
class Segmented:
    """What a fit leaves."""

    head: Head
    thresholds: list[float]  # on each class's logit, from validation
    counts: dict[str, Counts]  # [tested photographs, classes, 2, BINS] of each dataset
    losses: list[float]


@dataclass(frozen=True)
class SegmentFit:
    """Any group of workers can take it up."""

    title: str
    folder: Location
    protocol: LinearSegment
    cohort: Cohort
    fold: int
    canvas: Canvas
    inputs: Mapping[str, Photographs]  # by dataset, with token maps for features

    @property
    def is_done(self) -> bool:
        return (self.folder / RESULT).is_file()

    def run(
        self, device: torch.device, report: Callable[[int, float], None], before_step: Callable[[], object]
    ) -> None:
        protocol, cohort, split = copy.copy(self.protocol), self.cohort, self.cohort.splits.folds[self.fold]
        seed, own = (protocol.settings.seed, self.fold), self.inputs[cohort.dataset]
        protocol.worker = SegmentWorker(self.folder, seed, self.canvas, device, report, before_step)
        head = protocol.fit(own.labelled(split.train, cohort.targets), own.labelled(split.val, cohort.targets))
        thresholds = list(map(best_threshold, self._counts(head, cohort.dataset, split.val, before_step).sum(0)))
        tensors = {f"head/{name}": tensor for name, tensor in head.state_dict().items()}
        for name in cohort.scored_on:
            tested = self._counts(head, name, cohort.tested_rows(name, self.fold), before_step)
            tensors[f"counts/{name}"] = torch.tensor(tested)
        if distributed.rank() == 0:
            width = self._tokens(cohort.dataset, split.train[0]).shape[1]
            write_with_notes(self.folder / RESULT, tensors, [width, thresholds, protocol.losses])
            (self.folder / CHECKPOINT).remove()

    def result(self) -> Segmented:
        tensors, (width, thresholds, losses) = read_with_notes(self.folder / RESULT)
        head = HEADS[self.protocol.head](width, len(thresholds), self.protocol.settings.segment.channels).eval()
        head.load_state_dict(under("head/", tensors))
        counts = {name: found.numpy() for name, found in under("counts/", tensors).items()}
        return Segmented(head, thresholds, counts, losses)

    @torch.inference_mode()
    def segment(self, head: Head, dataset: str, row: int) -> tuple[Image.Image, Mask, Mask, np.ndarray]:
        """As `read_annotated`, and then the logits [classes, H, W]."""
        corpus, device = self.inputs[dataset].corpus, next(head.parameters()).device
        assert corpus
        image, field, truth = read_annotated(corpus, row, self.cohort.task.classes)
        placed = self.canvas.place(field)
        pixels = enhanced(placed.photograph(image).to(device)).contiguous(memory_format=torch.channels_last)
        return image, field, truth, placed.back(head(pixels, self._tokens(dataset, row).to(device))[0])

    def _tokens(self, dataset: str, row: int) -> torch.Tensor:
        stored: Any = self.inputs[dataset].features
        return torch.from_numpy(stored.read(row)).float().permute(2, 0, 1)[None]

    def _counts(self, head: Head, dataset: str, rows: Indices, before_each: Callable[[], object]) -> Counts:
        """The workers share out the photographs. A class that is unknown in one has no pixels there."""
        mine = np.array_split(rows, distributed.world_size())[distributed.rank()]
        counts = np.zeros((len(mine), len(self.cohort.task.classes), 2, BINS), np.int64)
        for own, row in zip(counts, mine, strict=True):
            before_each()
            _, field, truth, logits = self.segment(head, dataset, row)
            for place in np.flatnonzero(~np.isnan(self.cohort.targets_in(dataset)[row])):
                own[place] = histogram(truth[place][field], logits[place][field])
        return np.concatenate(distributed.gather_objects(counts))
