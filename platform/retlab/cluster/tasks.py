"""Plain functions as Ray tasks or, for short work on one machine, on threads. Also the values that they share."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from threadpoolctl import threadpool_limits

from retlab.cluster.connection import Cluster, explained_failures, limit_ray_data
from retlab.cluster.object_store import Shared
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import ONE_CPU, Shortage, wait_for

Value = TypeVar("Value")


def run_tasks(
    cluster: Cluster, function: Callable[..., Value], calls: Iterable[tuple[Any, ...]], is_short: bool = False
) -> Iterator[Value]:
    """`function(*call)` for each call, in order. A `Shared` argument arrives as its value.

    Each task has a core and one thread, so that results don't depend on the machine's size. Work that `is_short`
    may run on threads, so it must leave its arguments and torch's random state alone.
    """
    if is_short and not cluster.has_ray():
        yield from _on_threads(cluster, function, calls)
        return

    def on_one_thread(*arguments: Any) -> Value:
        with threadpool_limits(1):
            return function(*arguments)

    wait_for(cluster, ONE_CPU)
    capacity = cluster.capacity()
    task = ray.remote(num_cpus=max(1, capacity.cpus // capacity.cores))(with_plugins(on_one_thread))
    pending = [task.remote(*(one.reference() if isinstance(one, Shared) else one for one in call)) for call in calls]
    pending.reverse()
    with explained_failures():
        while pending:
            yield ray.get(pending.pop())


def map_items(
    cluster: Cluster, function: Callable[[Value], object], items: Sequence[Value], is_short: bool = False
) -> Iterator[int]:
    """Call `function` on each item through Ray Data, one to a core. Yields each item's place once it is done."""
    if is_short and not cluster.has_ray():
        yield from (place for place, _ in enumerate(_on_threads(cluster, function, zip(items))))
        return
    wait_for(cluster, ONE_CPU)

    def call(row: dict[str, Any]) -> dict[str, int]:
        function(pickle.loads(row["item"]))
        return {"place": row["place"]}

    rows = [{"place": place, "item": pickle.dumps(item)} for place, item in enumerate(items)]
    at_once = min(len(items), cluster.capacity().for_gpus(0).cores)
    done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        call, compute=ray.data.TaskPoolStrategy(size=at_once)
    )
    limit_ray_data(done, at_once)
    with explained_failures():
        for batch in Shortage(cluster, ONE_CPU).watching(iter(done.iter_batches(batch_size=None, prefetch_batches=0))):
            yield from batch["place"].tolist()


def _on_threads(cluster: Cluster, function: Callable[..., Value], calls: Iterable[tuple[Any, ...]]) -> Iterator[Value]:
    def run(call: tuple[Any, ...]) -> Value:
        return function(*(one.get() if isinstance(one, Shared) else one for one in call))

    # Threads that catch warnings restore each other's filters. As on Ray, none of their warnings is shown.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "blas"), contextlib.ExitStack() as end:
        pool = ThreadPoolExecutor(cluster.capacity().cores)
        end.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(run, calls)
