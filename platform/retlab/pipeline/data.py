"""One training worker's Ray Data stream: read and decode, augment, then the objectives' own stages."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle

from retlab.cluster.connection import limit_ray_data
from retlab.cluster.plugins import send_plugins_by_value
from retlab.cluster.resources import WorkerPlan
from retlab.pretraining.stream import Columns, Stage, ViewStages, stream_without_ray

BLOCKS_PER_TASK = 4
SEGMENT_BYTES_PER_TASK = 16 * 2**20
GPU_SEGMENT_FACTOR = 4  # a GPU drains a short segment faster than the next one starts
SEGMENTS_AHEAD = 2


def training_stream(
    stages: ViewStages, own: Mapping[str, Stage], corpus_and_plan: Any, steps: range, rank: int, resources: WorkerPlan
) -> Generator[Columns, None, None]:
    """This worker's part of each pass of these steps. It spans epochs, so no epoch starts with a stall.

    It runs as short datasets, a few ahead of the trainer. One long dataset would be held back by the trainer, and
    Ray Data's scheduler spins while it is held back, which halves the speed of training on two cores.
    """
    train, (corpus, plan) = stages.settings.train, corpus_and_plan.get()
    if not ray.is_initialized():
        yield from stream_without_ray(stages, own, corpus, plan, steps)
        return
    per_step = train.batch_size // resources.workers
    step_bytes = per_step * 3 * stages.settings.model.image_size**2
    segment_bytes = resources.data_tasks * SEGMENT_BYTES_PER_TASK * (GPU_SEGMENT_FACTOR if resources.use_gpu else 1)
    length = max(1, segment_bytes // step_bytes)
    further = [_without_torch(name, stage) for name, stage in own.items()]

    # The first is a quarter as long, so that training starts sooner.
    starts = [*steps[:1], *steps[-(-length // 4) :: length], steps.stop]

    def compute(first_step: int, end_step: int) -> Any:
        positions = np.arange(first_step * per_step, end_step * per_step)
        epochs, photographs = plan.share(positions, rank, resources.workers)
        return _segment(stages, further, corpus_and_plan, epochs, photographs, resources).materialize()

    with contextlib.ExitStack() as end:
        background = ThreadPoolExecutor(1)
        end.callback(background.shutdown, cancel_futures=True)
        segments = (background.submit(compute, *ends) for ends in itertools.pairwise(starts))
        ahead = deque(itertools.islice(segments, SEGMENTS_AHEAD))
        while ahead:
            segment = ahead.popleft().result()
            ahead.extend(itertools.islice(segments, 1))
            yield from segment.iter_batches(batch_size=per_step // train.accumulation, prefetch_batches=2)


def warm_up(resources: WorkerPlan) -> None:
    """Have Ray's idle processes import the stream's code now, while the driver builds the model."""
    for _ in range(resources.workers * resources.data_tasks + 1):
        ray.remote(scheduling_strategy="DEFAULT")(_is_imported).remote()  # outside a trial's placement group


def _is_imported() -> None:
    """Ray imports this module to call it."""
    import ray.data  # noqa: F401


def _without_torch(name: str, stage: Stage) -> Stage:
    """A map that adds the stage's columns. It carries its own code, since the objective's file would import torch."""
    package = sys.modules["retlab.pretraining.objectives"]
    send_plugins_by_value()
    cloudpickle.register_pickle_by_value(package)
    try:
        copy: Stage = cloudpickle.loads(cloudpickle.dumps(stage))
    finally:
        cloudpickle.unregister_pickle_by_value(package)

    def add_columns(rows: Columns) -> Columns:
        return rows | copy(rows)

    add_columns.__name__ = name  # in Ray's dashboard
    return add_columns


def _segment(
    stages: ViewStages,
    further: list[Stage],
    corpus_and_plan: Any,
    epochs: np.ndarray,
    photographs: np.ndarray,
    resources: WorkerPlan,
) -> Any:
    def decode(block: Columns) -> Columns:
        cv2.setNumThreads(1)
        return stages.decode(corpus_and_plan.get()[0], block["epoch"], block["photograph"])

    pool = ray.data.TaskPoolStrategy(size=resources.data_tasks)
    blocks = np.array_split(np.arange(len(epochs)), min(len(epochs), BLOCKS_PER_TASK * resources.data_tasks))
    segment = ray.data.from_blocks(
        [pa.table({"epoch": epochs[rows], "photograph": photographs[rows]}) for rows in blocks]
    )
    for stage in (decode, stages.augment, *further):
        segment = segment.map_batches(stage, compute=pool)
    segment.context.execution_options.preserve_order = True
    limit_ray_data(segment, resources.data_tasks)
    return segment
