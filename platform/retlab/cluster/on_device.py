"""Work that needs a torch device: a network over many rows, or one computation that can't be shared out."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import ray
import torch

from retlab.cluster.connection import Cluster, explained_failures
from retlab.cluster.devices import explained_memory, is_out_of_memory, open_device
from retlab.cluster.mapping import map_calls
from retlab.cluster.placement import THREADS_PER_CPU_ACTOR, Workload, needs_ray, own_device
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.config.settings import Device
from retlab.data.read_plan import Indices
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.reports.terminal import progress_bar, say

Result = TypeVar("Result")
RowWork = Callable[[Indices, torch.device], Result]
ROWS_PER_BLOCK = {"cpu": 64, "cuda": 512, "mps": 128}
MEMORY_REMEDY = "Even one photograph at a time doesn't fit. Use a smaller encoder, or a device with more memory."


def map_rows(
    cluster: Cluster, work: RowWork[Result], workload: Workload, title: str
) -> Iterator[tuple[Indices, Result]]:
    """Each block of `range(workload.size)` with its result, in order, under a progress bar.

    If memory runs out, `work` is called again on fewer of the same rows.
    """
    if needs_ray(cluster, workload):
        use_gpu = cluster.capacity_for(workload.device).uses_gpu(workload.device)
        kind = WorkerPlan(1, use_gpu, 1, data_tasks=0).device
        blocks = _blocks(workload.size, "cuda" if use_gpu else "cpu")
    else:
        kind = own_device(workload.device)
        blocks = _blocks(workload.size, kind)
        if workload.device == "auto" and os.environ.get("RAY_ADDRESS"):
            say(f"{title} on this node's CPUs, since there are few photographs. The device cuda would wait for a GPU.")
    with progress_bar(title, workload.size) as advance:
        for parts in map_calls(cluster, _WithinMemory(work, kind), zip(blocks), workload, title):
            for rows, result in parts:
                yield rows, result
                advance(int(rows[-1]) + 1, "")


def on_one_device(
    cluster: Cluster,
    work: Callable[[torch.device], Iterator[Result]],
    device: Device,
    title: str,
    threads: int | None = None,
) -> Iterator[Result]:
    """What `work` yields, as it comes. On a cluster it is a task with resources of its own, and never the driver."""
    capacity = cluster.capacity_for(device)
    use_gpu = capacity.uses_gpu(device)
    largest_node = max(node.cpus for node in capacity.for_gpus(int(use_gpu)).nodes)
    threads = threads or (1 if use_gpu else min(THREADS_PER_CPU_ACTOR, largest_node))
    plan = WorkerPlan(1, use_gpu, threads, data_tasks=0, on_mps=device == "mps")

    def compute() -> Iterator[Result]:
        opened = open_device(plan.device)
        with keeping_freed_memory(opened):
            yield from work(opened)

    if not needs_ray(cluster, Workload("one device", device=device)):
        yield from compute()
        return
    wait_for(cluster, plan)
    say(f"{title} on {plan}.")
    # The default strategy keeps it outside a search trial's placement group, which has room for the trial alone.
    task: Any = ray.remote(num_cpus=threads, num_gpus=plan.gpus, scheduling_strategy="DEFAULT")(_with_threads)
    with explained_failures():
        for reference in Shortage(cluster, plan).watching(task.remote(with_plugins(compute), threads)):
            yield ray.get(reference)


def _with_threads(compute: Callable[[], Iterator[Result]], threads: int) -> Iterator[Result]:
    torch.set_num_threads(threads)
    yield from compute()


def _blocks(count: int, kind: str) -> list[Indices]:
    """A GPU's blocks are all full but the last. Others are as even as they can be."""
    if not count:
        return []
    rows, size = np.arange(count), ROWS_PER_BLOCK[kind]
    return np.split(rows, range(size, count, size)) if kind == "cuda" else np.array_split(rows, math.ceil(count / size))


class _WithinMemory(Generic[Result]):
    """Does the work of a block in parts, which are halved for good whenever the device runs out of memory."""

    def __init__(self, work: RowWork[Result], kind: str) -> None:
        self.work, self.kind = work, kind
        self.most_rows: int | None = None

    def __call__(self, rows: Indices) -> list[tuple[Indices, Result]]:
        device, results = open_device(self.kind), []
        with explained_memory(MEMORY_REMEDY), keeping_freed_memory(device):
            while len(rows):
                part = rows[: self.most_rows]
                try:
                    results.append((part, self.work(part, device)))
                    rows = rows[len(part) :]
                except (MemoryError, RuntimeError) as error:
                    if len(part) == 1 or not is_out_of_memory(error):
                        raise
                    self.most_rows = len(part) // 2
        return results
