"""Running an encoder over many rows, a block at a time, on a Ray Data actor pool or in this process."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import ray
import torch

from retlab.cluster.connection import Cluster, explained_failures, limit_ray_data
from retlab.cluster.devices import cuda_fault, explained_memory, is_out_of_memory, open_device
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.config.section import Device
from retlab.data.read_plan import Indices
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.reports.terminal import progress_bar, say

Result = TypeVar("Result")
Work = Callable[[Indices, torch.device], Result]
ROWS_PER_BLOCK = {"cpu": 64, "cuda": 512, "mps": 128}
THREADS_PER_CPU_ACTOR = 4
BLOCKS_WORTH_A_NEW_GPU = 100  # one that is up embeds fewer in less time than a node takes to start
MEMORY_REMEDY = "Even one photograph at a time doesn't fit. Use a smaller encoder, or a device with more memory."
FASTER_THAN_AN_ACTOR = 256  # rows, on one machine's CPUs, where an actor would only add its start-up


def map_rows(
    cluster: Cluster, work: Work[Result], count: int, device: Device, title: str, without_ray_up_to: int | None = None
) -> Iterator[tuple[Indices, Result]]:
    """Each block of `range(count)` with its result, in any order. Each actor unpickles `work` once.

    If memory runs out, `work` is called again on fewer of the same rows.
    """
    if without_ray_up_to is None:
        capacity = cluster.capacity_for(device)
        on_own_cpus = capacity.local_cores and not capacity.uses_gpu(device)
        has_one_actor = not cluster.has_ray() and capacity.cores <= THREADS_PER_CPU_ACTOR
        without_ray_up_to = 0 if not on_own_cpus else count if has_one_actor else FASTER_THAN_AN_ACTOR
    done, kind = 0, device_without_ray(device, count, without_ray_up_to)
    if kind and device == "auto" and os.environ.get("RAY_ADDRESS"):
        say(f"{title} on this node's CPUs, since there are few photographs. The device cuda would wait for a GPU.")
    with progress_bar(title, count) as advance, explained_failures():
        for rows, result in _here(work, count, kind) if kind else _on_actors(cluster, work, count, device, title):
            yield rows, result
            advance(done := done + len(rows), "")


def device_without_ray(device: Device, count: int, without_ray_up_to: int) -> str | None:
    """Where this process does the work itself, the kind of device. A cluster's GPUs are used only when reserved."""
    has_own_gpu = device in ("auto", "cuda") and not os.environ.get("RAY_ADDRESS") and not cuda_fault()
    if device != "mps" and (count > without_ray_up_to or (device == "cuda" and not has_own_gpu)):
        return None
    return "mps" if device == "mps" else "cuda" if has_own_gpu else "cpu"


def _blocks(count: int, kind: str) -> list[Indices]:
    """A GPU's are all of one size but the last, as Ray would otherwise join and cut them again."""
    rows, size = np.arange(count), ROWS_PER_BLOCK[kind]
    return np.array_split(rows, range(size, count, size) if kind == "cuda" else -(-count // size)) if count else []


class _WithinMemory(Generic[Result]):
    """Does the work of a block in parts, which are halved for good whenever the device runs out of memory."""

    def __init__(self, work: Work[Result], kind: str) -> None:
        self.work, self.kind = work, kind
        self.most_rows: int | None = None

    def __call__(self, rows: Indices) -> list[tuple[Indices, Result]]:
        device, results = open_device(self.kind), []
        with explained_memory(MEMORY_REMEDY):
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


def _here(work: Work[Result], count: int, kind: str) -> Iterator[tuple[Indices, Result]]:
    run = _WithinMemory(work, kind)
    with keeping_freed_memory(torch.device(kind)):
        for rows in _blocks(count, kind):
            yield from run(rows)


def _on_actors(
    cluster: Cluster, work: Work[Result], count: int, device: Device, title: str
) -> Iterator[tuple[Indices, Result]]:
    use_gpu = cluster.capacity_for(device).uses_gpu(device)
    blocks = [pa.table({"row": rows}) for rows in _blocks(count, "cuda" if use_gpu else "cpu")]
    capacity = cluster.capacity().for_gpus(use_gpu * -(-len(blocks) // BLOCKS_WORTH_A_NEW_GPU))
    threads = 1 if use_gpu else min(THREADS_PER_CPU_ACTOR, capacity.cores, max(node.cpus for node in capacity.nodes))
    most = min(
        len(blocks), capacity.room_for(threads, use_gpu), capacity.gpus if use_gpu else capacity.cores // threads
    )
    one = WorkerPlan(1, use_gpu, threads, data_tasks=0)
    wait_for(cluster, one)
    if use_gpu or not capacity.local_cores:
        say(f"{title} on {replace(one, workers=most)}{', at most' * (most > 1)}.")
    results = ray.data.from_blocks(blocks).map_batches(
        _Actor,
        fn_constructor_args=([ray.put(with_plugins(work))], one.device, threads),
        batch_size=blocks[0].num_rows if use_gpu else None,  # Ray asks for one with GPUs
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=most),
        num_cpus=threads,
        num_gpus=int(use_gpu),
        # Restarts make Ray print a false alarm, and only a cluster has nodes to lose.
        max_restarts=0 if capacity.local_cores else -1,
    )
    limit_ray_data(results, cpus=most * threads, gpus=most * use_gpu)
    batches = iter(results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    for batch in Shortage(cluster, one).watching(batches):
        yield from map(pickle.loads, batch["result"].to_pylist())


class _Actor:
    def __init__(self, shared: list[Any], kind: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.run = _WithinMemory[Any](ray.get(shared[0]), kind)

    def __call__(self, block: dict[str, Any]) -> pa.Table:
        with keeping_freed_memory(torch.device(self.run.kind)):
            results = self.run(np.array(block["row"]))
        return pa.table({"result": [pickle.dumps(result) for result in results]})
