"""Fitting a job to a cluster. Ray would wait for ever, without a word, for resources that can't come."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from retlab.cluster.devices import is_rehearsal
from retlab.config.section import Device
from retlab.config.settings import TrainSettings
from retlab.errors import UserError

DATA_TASKS_PER_GPU = 12
LEAST_DATA_TASKS_PER_GPU = 4  # with fewer, a GPU is likely to wait for data
LEAST_PHOTOGRAPHS_PER_GPU = 4  # of a pass, where the number of workers is left to retlab
CPUS_PER_TRIAL_WORKER = 4


@dataclass(frozen=True)
class NodeType:
    """Nodes of one size, which are up, or which an autoscaler may start."""

    cpus: int
    gpus: int
    count: int = 1
    is_up: bool = True

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> NodeType:
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Capacity:
    """The nodes that a job can count on."""

    nodes: tuple[NodeType, ...]
    local_cores: int | None = None  # set for retlab's own local Ray, which has more CPU slots than cores
    open_ended: bool = False  # an autoscaler that we can't see, such as KubeRay's, may add any node

    @property
    def cpus(self) -> int:
        return sum(node.cpus * node.count for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus * node.count for node in self.nodes)

    @property
    def cores(self) -> int:
        return self.local_cores or self.cpus

    @property
    def may_grow(self) -> bool:
        return self.open_ended or not all(node.is_up for node in self.nodes)

    def uses_gpu(self, device: Device) -> bool:
        if device == "cuda" and not self.gpus and not self.open_ended:
            raise UserError(f"The device is set to cuda, but there are {self}. Set it to cpu or auto.")
        if device == "mps" and not self.local_cores:
            raise UserError("The device mps works on one Mac, and not on a cluster. Set it to auto.")
        return device == "cuda" or (device == "auto" and self.gpus > 0)

    def room_for(self, cpus: int, gpus: int) -> int:
        """How many processes of this size fit, given that none can span nodes."""
        room = 0
        for node in self.nodes:
            on_each = min(node.cpus // cpus, node.gpus // gpus) if gpus else node.cpus // cpus
            room += on_each * node.count
        return room

    def for_gpus(self, gpus: int) -> Capacity:
        """For a job that wants this many. No further GPU node is to be started for its CPUs, unless there are none."""
        nodes = [node for node in self.nodes if node.is_up or not node.gpus]
        startable = [node for node in self.nodes if node not in nodes]
        if self.open_ended:
            startable.append(NodeType(1 + LEAST_DATA_TASKS_PER_GPU, 1, gpus, is_up=False))
        lacking = gpus - sum(node.gpus * node.count for node in nodes)
        for node in startable:
            count = min(node.count, math.ceil(lacking / node.gpus))
            if count > 0:
                nodes.append(replace(node, count=count))
                lacking -= count * node.gpus
        return replace(self, nodes=tuple(nodes)) if any(node.cpus for node in nodes) else self

    def __str__(self) -> str:
        where = "in the cluster at its largest" if self.may_grow else "in the cluster"
        where = f"on this machine ({self.cores} cores)" if self.local_cores else where
        return f"{counted(self.cpus, self.gpus)} {where}"


def counted(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPU{'s' * (cpus != 1)} and {gpus:g} GPU{'s' * (gpus != 1)}"


def with_autoscaler(running: Sequence[NodeType], config: Mapping[str, Any] | None) -> Capacity:
    """`running`, whose first node is the head, and what an autoscaler with this `cluster.yaml` may add to it."""
    if config is None:
        unseen = [] if any(node.cpus for node in running) else [NodeType(2, 0, is_up=False)]
        return Capacity((*running, *unseen), open_ended=True)
    types = dict(config.get("available_node_types", {}))
    types.pop(config.get("head_node_type"), None)
    most_workers = config.get("max_workers", sum(spec.get("max_workers", 0) for spec in types.values()))
    workers_up = Counter(running[1:])
    free_places, added = most_workers - workers_up.total(), []
    most_gpus_first = sorted(types.values(), key=lambda spec: -spec.get("resources", {}).get("GPU", 0))
    for spec in most_gpus_first:
        node, allowed = NodeType.of(spec.get("resources", {})), spec.get("max_workers", most_workers)
        started = min(workers_up[node], allowed)
        workers_up[node] -= started
        count = min(allowed - started, free_places)
        if count > 0:
            added.append(replace(node, count=count, is_up=False))
            free_places -= count
    return Capacity((*running, *added))


@dataclass(frozen=True)
class WorkerPlan:
    """What a group of workers reserves."""

    workers: int
    use_gpu: bool
    cpus_per_worker: int  # reserved, and used as threads
    data_tasks: int  # at once, for each worker
    on_mps: bool = False  # Ray doesn't count Apple's GPU

    @property
    def gpus(self) -> int:
        return self.workers * self.use_gpu

    @property
    def cores(self) -> int | None:
        """How many cores train, or None where GPUs do."""
        return self.workers * self.cpus_per_worker if self.device == "cpu" else None

    @property
    def device(self) -> str:
        """The kind of torch device on which each worker computes."""
        if self.on_mps:
            return "mps"
        return "cuda" if self.use_gpu and not is_rehearsal() else "cpu"

    def bundles(self) -> list[dict[str, float]]:
        """A placement group's bundles: the workers', and the one CPU without which Ray Data would never run."""
        worker = {"CPU": self.cpus_per_worker} | ({"GPU": 1.0} if self.use_gpu else {})
        return [worker] * self.workers + [{"CPU": 1}] * (self.data_tasks > 0)

    def fits(self, capacity: Capacity) -> bool:
        placed = capacity.room_for(self.cpus_per_worker, int(self.use_gpu))
        return placed >= self.workers and capacity.cpus >= sum(bundle["CPU"] for bundle in self.bundles())

    def needs(self) -> str:
        return counted(sum(bundle["CPU"] for bundle in self.bundles()), self.gpus)

    def __str__(self) -> str:
        gpus = f"{self.gpus} GPU{'s' * (self.gpus > 1)}"
        if self.device != "cpu":
            return "Apple's GPU" if self.on_mps else gpus
        cpus = f"CPUs ({self.workers} x {self.cpus_per_worker} threads)"
        return f"{cpus}, as a rehearsal with {gpus} reserved" if self.use_gpu else f"{cpus}, with no GPU"


def plan_training(
    train: TrainSettings, capacity: Capacity, to_lower: str = "train.workers or train.cpus_per_worker"
) -> WorkerPlan:
    """Unless the workers are set, there are as many as have a GPU and share a pass evenly."""
    use_gpu, per_pass = capacity.uses_gpu(train.device), train.batch_size // train.accumulation
    most = min(capacity.gpus or 1, max(2, per_pass // LEAST_PHOTOGRAPHS_PER_GPU)) if use_gpu else 1
    workers = train.workers or max(n for n in range(1, most + 1) if per_pass % n == 0)
    if train.device == "mps" and workers > 1:
        raise UserError(f"A Mac has one GPU, for one worker. Lower {to_lower}.")
    plan = _plan_workers(train, workers, use_gpu, capacity.for_gpus(workers * use_gpu))
    if not plan.fits(capacity) and not capacity.open_ended:
        raise UserError(
            f"This job can never start. It needs {plan.needs()}: "
            f"{workers} training workers with {plan.cpus_per_worker} CPUs each on one node, and 1 CPU for Ray Data.\n"
            f"There are {capacity}. Lower {to_lower}, or add nodes."
        )
    return plan


def plan_trials(train: TrainSettings, capacity: Capacity, most: int) -> tuple[int, WorkerPlan]:
    """How many trials of a search run at once, and the plan of each. Together they leave Ray Data its CPUs."""
    alone = plan_training(train.model_copy(update={"workers": train.workers or 1}), capacity)
    workers, capacity = alone.workers, replace(capacity, open_ended=False).for_gpus(most * alone.gpus)
    cpus = train.cpus_per_worker or min(alone.cpus_per_worker, CPUS_PER_TRIAL_WORKER)
    placed = capacity.room_for(cpus, int(alone.use_gpu)) // workers
    fed = capacity.cpus // (workers * (cpus + 1))
    at_once = min(most, placed, fed, capacity.cores // (workers * cpus))
    if at_once <= 1 or alone.on_mps:
        return 1, alone
    data_tasks = min(alone.data_tasks, capacity.cpus // (at_once * workers) - cpus)
    return at_once, replace(alone, cpus_per_worker=cpus, data_tasks=data_tasks)


def _plan_workers(train: TrainSettings, workers: int, use_gpu: bool, capacity: Capacity) -> WorkerPlan:
    cpus = train.cpus_per_worker or (1 if use_gpu else _cpus_per_cpu_worker(workers, capacity))
    spare = min(capacity.cpus - workers * cpus, capacity.cores)
    wanted = DATA_TASKS_PER_GPU if use_gpu or train.device == "mps" else 1 + cpus // 4
    return WorkerPlan(workers, use_gpu, cpus, max(1, min(wanted, spare // workers)), train.device == "mps")


def _cpus_per_cpu_worker(workers: int, capacity: Capacity) -> int:
    if capacity.local_cores:
        return max(1, capacity.local_cores // workers)
    for_training = capacity.cpus - max(1, capacity.cpus // 8)
    return next((n for n in range(for_training // workers, 1, -1) if capacity.room_for(n, 0) >= workers), 1)
