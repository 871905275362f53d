"""Asking a cluster for nodes, saying what the job waits for, and giving up in time."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from retlab.cluster.connection import Cluster, explained_failures
from retlab.cluster.resources import WorkerPlan, counted
from retlab.cluster.stop_signals import POLL_SECONDS, in_background
from retlab.errors import RetlabError
from retlab.reports.terminal import say

Found = TypeVar("Found")
CHECK_SECONDS, REPEAT_SECONDS = 2, 60
ONE_CPU = WorkerPlan(1, False, 1, 0)


class ResourcesNeverCame(RetlabError):
    """The cluster didn't provide what a job asked for within `cluster.wait_seconds`."""


class Shortage:
    """Counts how long a job has lacked its nodes, tells the user, and ends the job after `cluster.wait_seconds`."""

    def __init__(self, cluster: Cluster, plan: WorkerPlan) -> None:
        self.cluster, self.plan = cluster, plan
        self._since = self._checked = time.monotonic()
        self._told: float | None = None

    def watch(self) -> None:
        """Call this often while work is under way, in case nodes are lost and not replaced."""
        if not self.cluster.is_local() and time.monotonic() - self._checked > CHECK_SECONDS:
            self._checked = time.monotonic()
            if self.plan.fits(self.cluster.running()):
                self._since, self._told = self._checked, None
            else:
                self.go_on_waiting()

    def watching(self, results: Iterator[Found]) -> Iterator[Found]:
        """The same results, with a `watch` while each is awaited."""
        if self.cluster.is_local():  # which has no node to lose
            yield from results
            return
        ended = object()
        while True:
            coming = in_background(functools.partial(next, results, ended))
            while not wait([coming], POLL_SECONDS).done:
                self.watch()
            if coming.result() is ended:
                return
            yield coming.result()

    def go_on_waiting(self) -> None:
        now, limit = time.monotonic(), self.cluster.settings.wait_seconds
        if now - self._since > limit:
            raise ResourcesNeverCame(
                f"The {'GPUs' if self.plan.gpus else 'CPUs'} never came. After {limit:g} s, {self._numbers()}\n"
                "`ray status` says why nodes didn't start: often a quota, or no spot capacity. Repeat the command with "
                "fewer workers, or with a longer cluster.wait_seconds. What was saved is kept."
            )
        if self._told is None or now - self._told > REPEAT_SECONDS:
            say(f"Waiting for nodes, for {limit - (now - self._since):.0f} s at most: {self._numbers()}")
            self._told = now

    def _numbers(self) -> str:
        up, free = self.cluster.running(), ray.available_resources()
        unused = counted(free.get("CPU", 0), free.get("GPU", 0))
        return f"the job needs {self.plan.needs()}. The cluster has {counted(up.cpus, up.gpus)}, with {unused} free."


def wait_for(cluster: Cluster, plan: WorkerPlan) -> None:
    """Until the plan's nodes are up, and its GPUs free. Work on CPUs alone may queue behind other jobs."""
    cluster.connect()
    if not cluster.is_local() and (plan.gpus or not plan.fits(cluster.running())):
        with _reserved(cluster, plan):
            pass


def ask_each_worker(cluster: Cluster, plan: WorkerPlan, question: Callable[[], Found]) -> list[Found]:
    """Wait for the plan's resources, and call `question` in each worker's place."""
    cluster.connect()
    with _reserved(cluster, plan) as group, explained_failures():
        task = ray.remote(num_cpus=1, num_gpus=int(plan.use_gpu), max_retries=0)(question)
        places = [PlacementGroupSchedulingStrategy(group, index) for index in range(plan.workers)]
        return list(ray.get([task.options(scheduling_strategy=place).remote() for place in places]))


def ask_other_nodes(question: Callable[[], Found]) -> Iterator[tuple[str, Found]]:
    """The address and the answer of each node that can run tasks, apart from this one and any that has just gone."""
    own_id = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    nodes = [node for node in nodes if node["NodeID"] != own_id]
    task = ray.remote(num_cpus=0, max_retries=0)(question)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            yield node["NodeManagerAddress"], ray.get(answer)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError:
            continue


@contextlib.contextmanager
def _reserved(cluster: Cluster, plan: WorkerPlan) -> Iterator[Any]:
    """A placement group makes any autoscaler add nodes. Unlike `request_resources`, it ends with a killed job."""
    shortage, group = Shortage(cluster, plan), ray.util.placement_group(plan.bundles())
    try:
        while not group.wait(CHECK_SECONDS):
            shortage.go_on_waiting()
        yield group
    finally:
        ray.util.remove_placement_group(group)
