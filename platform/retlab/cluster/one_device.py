"""Work that needs one device and can't be shared out, such as training a small network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
import torch

from retlab.cluster.connection import Cluster, explained_failures
from retlab.cluster.devices import open_device
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.config.section import Device
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.reports.terminal import say

Report = TypeVar("Report")
MOST_THREADS = 4


def on_one_device(
    cluster: Cluster,
    work: Callable[[torch.device], Iterator[Report]],
    device: Device,
    title: str,
    threads: int | None = None,
) -> Iterator[Report]:
    """What `work` yields, as it comes. On a cluster it is a task with resources of its own, and never the driver."""
    capacity = cluster.capacity_for(device)
    use_gpu = capacity.uses_gpu(device)
    largest_node = max(node.cpus for node in capacity.for_gpus(int(use_gpu)).nodes)
    threads = threads or (1 if use_gpu else min(MOST_THREADS, largest_node))
    plan = WorkerPlan(1, use_gpu, threads, data_tasks=0, on_mps=device == "mps")
    if cluster.is_local() and not (use_gpu and ray.is_initialized()):
        yield from _computed(work, plan.device)
        return

    wait_for(cluster, plan)
    say(f"{title} on {plan}.")

    def task() -> Iterator[Report]:
        torch.set_num_threads(plan.cpus_per_worker)
        yield from _computed(work, plan.device)

    # The default strategy keeps it outside a search trial's placement group, which has room for the trial alone.
    remote: Any = ray.remote(num_cpus=threads, num_gpus=plan.gpus, scheduling_strategy="DEFAULT")(_calling)
    references = remote.remote(with_plugins(task))
    with explained_failures():
        for reference in Shortage(cluster, plan).watching(references):
            yield ray.get(reference)


def _calling(task: Callable[[], Iterator[Report]]) -> Iterator[Report]:
    yield from task()


def _computed(work: Callable[[torch.device], Iterator[Report]], kind: str) -> Iterator[Report]:
    device = open_device(kind)
    with keeping_freed_memory(device):
        yield from work(device)
