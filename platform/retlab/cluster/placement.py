"""Whether a piece of work needs Ray. This is decided here, and nowhere else.

Ray and its workers take 6 to 10 seconds to start, so short work is done in this process, with the same results.
With RETLAB_WITHOUT_RAY=1, work of any size counts as short.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

from retlab.cluster.connection import Cluster
from retlab.cluster.devices import cuda_fault, is_switched_on
from retlab.cluster.resources import WorkerPlan
from retlab.config.settings import Device

Kind = Literal["files", "stored", "probes", "protocols", "embedding", "prediction", "one device"]
SHORT_UP_TO: dict[Kind, int] = {
    "files": 2000,  # photographs or masks that are read from their original files
    "stored": 5000,  # photographs that are read from a dataset
    "probes": 200_000,  # photographs times rows of results
    "embedding": 256,  # photographs that go through a network, as a part of a longer job
    "prediction": 256,  # the same, where someone waits for just that
}
THREADS_PER_CPU_ACTOR = 4


@dataclass(frozen=True)
class Workload:
    """The kind and the amount of some work. `SHORT_UP_TO` has each kind's unit.

    Work of the first three kinds may run on threads, so it must leave its arguments and torch's random state alone.
    "protocols" makes no such promise, and always has processes of its own. "one device" can't be shared out.
    """

    kind: Kind
    size: int = 1
    device: Device = "cpu"
    short_up_to: int | None = None  # a user's own limit

    @property
    def runs_network(self) -> bool:
        return self.kind in ("embedding", "prediction")

    @property
    def is_short(self) -> bool:
        limit = SHORT_UP_TO.get(self.kind, 0) if self.short_up_to is None else self.short_up_to
        return self.size <= limit or is_switched_on("RETLAB_WITHOUT_RAY")


def needs_ray(cluster: Cluster, workload: Workload) -> bool:
    device = workload.device
    match workload.kind:
        case "files" | "stored" | "probes":
            return cluster.has_ray() or not workload.is_short
        case "protocols":
            return True
        case _ if device == "mps":  # Ray doesn't know Apple's GPU
            return False
        case "prediction":  # a few photographs don't wait for a cluster's nodes, unless they must have a GPU
            return not workload.is_short or (device == "cuda" and own_device(device) != "cuda")

    capacity = cluster.capacity_for(device)
    if not cluster.is_local():  # a cluster's head is no place to compute
        return True
    if capacity.uses_gpu(device):
        # A running Ray hands out the GPUs. Embedding starts one, so that it has them all and then frees them.
        wants_every_gpu = workload.kind == "embedding" and not is_switched_on("RETLAB_WITHOUT_RAY")
        return cluster.has_ray() or wants_every_gpu
    if workload.kind == "one device" or workload.is_short:
        return False
    return cluster.has_ray() or capacity.cores > THREADS_PER_CPU_ACTOR  # a lone actor would only add its start-up


def needs_ray_train(cluster: Cluster, plan: WorkerPlan) -> bool:
    """A lone worker on this machine's CPUs, or on Apple's GPU, is a thread of this process, which has torch loaded."""
    return plan.workers > 1 or plan.use_gpu or not cluster.is_local()


def needs_ray_data(cluster: Cluster, plan: WorkerPlan, images: int, are_on_disk: bool) -> bool:
    """For a pre-training run's stream. A short run on a thread makes its own batches, between its steps."""
    is_short = not needs_ray(cluster, Workload("stored", images))
    return needs_ray_train(cluster, plan) or plan.on_mps or not are_on_disk or not is_short


def own_device(device: Device) -> str:
    """The kind of device on which this process computes. A cluster's GPUs are used only by those who reserve them."""
    if device in ("cpu", "mps"):
        return device
    return "cpu" if os.environ.get("RAY_ADDRESS") or cuda_fault() else "cuda"
