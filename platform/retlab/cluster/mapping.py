"""Calling one function many times: in this process, as Ray tasks, or on a pool of actors that each hold a network."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
import ray
from threadpoolctl import threadpool_limits

from retlab.cluster.connection import Cluster, explained_failures, limit_ray_data
from retlab.cluster.object_store import Shared
from retlab.cluster.placement import THREADS_PER_CPU_ACTOR, Workload, needs_ray
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import CHECK_SECONDS, ONE_CPU, Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.reports.terminal import say

Result = TypeVar("Result")
Call = tuple[Any, ...]  # a function's arguments
ROWS_WORTH_A_NEW_GPU = 51_200  # one that is up embeds fewer in less time than a node takes to start


def map_calls(
    cluster: Cluster, function: Callable[..., Result], calls: Iterable[Call], workload: Workload, title: str = ""
) -> Iterator[Result]:
    """`function(*call)` for each call, in order. `title` names work that runs a network, in messages.

    In work that runs no network, a `Shared` argument arrives as its value.
    """
    results: Iterator[Result]
    if not needs_ray(cluster, workload):
        results = itertools.starmap(function, calls) if workload.runs_network else _on_threads(cluster, function, calls)
    elif workload.runs_network:
        results = _on_actors(cluster, function, list(calls), workload, title)
    else:
        results = _on_tasks(cluster, function, calls)
    with explained_failures():
        yield from results


def _on_threads(cluster: Cluster, function: Callable[..., Result], calls: Iterable[Call]) -> Iterator[Result]:
    def run(call: Call) -> Result:
        return function(*(value.get() if isinstance(value, Shared) else value for value in call))

    # Threads that catch warnings restore each other's filters. As on Ray, none of their warnings is shown.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "blas"), contextlib.ExitStack() as end:
        pool = ThreadPoolExecutor(cluster.capacity().cores)
        end.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(run, calls)


def _on_tasks(cluster: Cluster, function: Callable[..., Result], calls: Iterable[Call]) -> Iterator[Result]:
    """Each task has a core and one thread, so that results don't depend on the machine's size."""

    def on_one_thread(*arguments: Any) -> Result:
        with threadpool_limits(1):
            return function(*arguments)

    wait_for(cluster, ONE_CPU)
    capacity, shortage = cluster.capacity(), Shortage(cluster, ONE_CPU)
    task = ray.remote(num_cpus=max(1, capacity.cpus // capacity.cores))(with_plugins(on_one_thread))
    at_once = capacity.for_gpus(0).cores  # more would make an autoscaler start GPU nodes for their CPUs
    in_order: deque[Any] = deque()
    running: list[Any] = []

    def results_until(most_running: int) -> Iterator[Result]:
        while len(running) > most_running:
            _, running[:] = ray.wait(running, timeout=CHECK_SECONDS)
            shortage.watch()
            while in_order and in_order[0] not in running:
                yield ray.get(in_order.popleft())

    for call in calls:
        in_order.append(task.remote(*(value.reference() if isinstance(value, Shared) else value for value in call)))
        running.append(in_order[-1])
        yield from results_until(at_once - 1)
    yield from results_until(0)


def _on_actors(
    cluster: Cluster, function: Callable[..., Result], calls: list[Call], workload: Workload, title: str
) -> Iterator[Result]:
    """On a Ray Data actor pool. Each actor unpickles `function`, and so its network, once."""
    actor, most_actors = _plan_actors(cluster, workload, len(calls))
    wait_for(cluster, actor)
    if actor.use_gpu or not cluster.is_local():
        at_most = ", at most" if most_actors > 1 else ""
        say(f"{title} on {replace(actor, workers=most_actors)}{at_most}.")
    blocks = [pa.table({"call": [pickle.dumps(call)]}) for call in calls]
    results = ray.data.from_blocks(blocks).map_batches(
        _Actor,
        fn_constructor_args=(Shared(with_plugins(function)), actor.cpus_per_worker),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=most_actors),
        num_cpus=actor.cpus_per_worker,
        num_gpus=actor.gpus,
        # Restarts make Ray print a false alarm, and only a cluster has nodes to lose.
        max_restarts=0 if cluster.is_local() else -1,
    )
    results.context.execution_options.preserve_order = True
    limit_ray_data(results, cpus=most_actors * actor.cpus_per_worker, gpus=most_actors * actor.gpus)
    batches = iter(results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    for batch in Shortage(cluster, actor).watching(batches):
        yield from map(pickle.loads, batch["result"].to_pylist())


def _plan_actors(cluster: Cluster, workload: Workload, calls: int) -> tuple[WorkerPlan, int]:
    """What one actor reserves, and how many there may be."""
    use_gpu = cluster.capacity_for(workload.device).uses_gpu(workload.device)
    if use_gpu:
        capacity = cluster.capacity().for_gpus(math.ceil(workload.size / ROWS_WORTH_A_NEW_GPU))
        threads, wanted = 1, capacity.gpus
    else:
        capacity = cluster.capacity().for_gpus(0)
        threads = min(THREADS_PER_CPU_ACTOR, capacity.cores, max(node.cpus for node in capacity.nodes))
        wanted = capacity.cores // threads
    return WorkerPlan(1, use_gpu, threads, data_tasks=0), min(calls, wanted, capacity.room_for(threads, use_gpu))


class _Actor:
    def __init__(self, function: Shared[Callable[..., Any]], threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self.function = function.get()

    def __call__(self, block: pa.Table) -> pa.Table:
        calls = map(pickle.loads, block["call"].to_pylist())
        return pa.table({"result": [pickle.dumps(self.function(*call)) for call in calls]})
