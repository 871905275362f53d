"""Ray Data: one training worker's stream of batches, through the stages read, augment and score.

The read plan and the stages depend on the seed, the epoch and the photograph alone. So a resumed run streams from its
own step on, and gets the very batches that it would have had.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import ray

from retlab.cluster.connection import limit_ray_data
from retlab.cluster.object_store import Shared
from retlab.cluster.plugins import with_own_code
from retlab.cluster.resources import WorkerPlan
from retlab.data.corpus import Corpus
from retlab.data.read_ahead import computed_ahead
from retlab.data.read_plan import ReadPlan
from retlab.pretraining.stream import Columns, Stages

BLOCKS_PER_TASK = 4
SEGMENT_BYTES_PER_TASK = 16 * 2**20
GPU_SEGMENT_FACTOR = 4  # a GPU drains a short segment faster than the next one starts
SEGMENTS_AHEAD = 2


def training_dataset(wanted: pa.Table, corpus: Shared[Corpus], stages: Stages, tasks: int) -> ray.data.Dataset:
    """A row for each `epoch` and `photograph` that is wanted, in order, made by `tasks` tasks at once."""

    def read(rows: Columns) -> Columns:
        cv2.setNumThreads(1)
        return stages.read(corpus.get(), rows["epoch"], rows["photograph"])

    def augment(rows: Columns) -> Columns:
        return stages.augment(rows)

    def score(rows: Columns) -> Columns:
        return stages.score(rows)

    blocks = np.array_split(np.arange(len(wanted)), min(len(wanted), BLOCKS_PER_TASK * tasks))
    pool = ray.data.TaskPoolStrategy(size=tasks)
    dataset: ray.data.Dataset = ray.data.from_blocks([wanted.take(rows) for rows in blocks])
    dataset = dataset.map_batches(read, compute=pool)
    dataset = dataset.map_batches(augment, compute=pool)
    if stages.scorers:  # plain MAE has none
        dataset = dataset.map_batches(score, compute=pool)
    dataset.context.execution_options.preserve_order = True
    limit_ray_data(dataset, cpus=tasks)
    return dataset


def training_stream(
    stages: Stages, corpus: Shared[Corpus], plan: ReadPlan, steps: range, rank: int, resources: WorkerPlan
) -> Generator[Columns, None, None]:
    """This worker's part of each pass of these steps. It spans epochs, so no epoch starts with a stall.

    It runs as short datasets, the segments, a few ahead of the trainer. One long dataset would be held back by the
    trainer, and Ray Data's scheduler spins while it is held back, which halves the speed of training on two cores.
    """
    if not ray.is_initialized():
        yield from stages.in_this_process(corpus.get(), plan, steps)
        return
    stages = with_own_code(stages, "retlab.pretraining.objectives")  # whose files would make the tasks import torch
    rows_per_step = plan.batch_size // resources.workers

    def compute(segment: range) -> Any:
        positions = np.arange(segment.start * rows_per_step, segment.stop * rows_per_step)
        epochs, photographs = plan.share(positions, rank, resources.workers)
        wanted = pa.table({"epoch": epochs, "photograph": photographs})
        return training_dataset(wanted, corpus, stages, resources.data_tasks).materialize()

    step_bytes = rows_per_step * 3 * stages.settings.model.image_size**2
    segments = computed_ahead(compute, _segments(steps, step_bytes, resources), SEGMENTS_AHEAD, threads=1)
    with contextlib.closing(segments):
        for dataset in segments:
            yield from dataset.iter_batches(batch_size=rows_per_step // plan.accumulation, prefetch_batches=2)


def _segments(steps: range, step_bytes: int, resources: WorkerPlan) -> Generator[range, None, None]:
    segment_bytes = resources.data_tasks * SEGMENT_BYTES_PER_TASK * (GPU_SEGMENT_FACTOR if resources.use_gpu else 1)
    usual_length = max(1, segment_bytes // step_bytes)
    length = math.ceil(usual_length / 4)  # the first is short, so that training starts sooner
    while steps:
        yield steps[:length]
        steps, length = steps[length:], usual_length


def warm_up(resources: WorkerPlan) -> None:
    """Have Ray's idle processes import the stream's code now, while the driver builds the model."""
    for _ in range(resources.workers * resources.data_tasks + 1):
        ray.remote(scheduling_strategy="DEFAULT")(_import_stream).remote()  # outside a trial's placement group


def _import_stream() -> None:
    """Ray imports this module to call it."""
    import ray.data  # noqa: F401
