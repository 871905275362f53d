"""Waiting for a run's GPUs, and splitting its batch into passes that fit them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.devices import describe_gpu
from retlab.cluster.reservations import ask_each_worker, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.config.settings import PretrainSettings
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.io.records import Record
from retlab.pretraining.memory import MemoryUse, fitting_accumulation, weigh
from retlab.reports.terminal import say, warn


@dataclass(frozen=True)
class Hardware:
    """What a run trains on."""

    description: str
    gpu_memory: float | None  # GiB that each worker may use, where it is known


def await_hardware(cluster: Cluster, plan: WorkerPlan, settings: PretrainSettings) -> Hardware:
    """A GPU that torch can't use is refused here, before any training."""
    if plan.device != "cuda":
        wait_for(cluster, plan)
        return Hardware(str(plan), settings.train.gpu_memory if plan.use_gpu else None)
    gpus = ask_each_worker(cluster, plan, describe_gpu)
    smallest = min(gpu.memory_gib for gpu in gpus)
    names = ", ".join(sorted({gpu.name for gpu in gpus}))
    return Hardware(f"{plan} ({names})", min(smallest, settings.train.gpu_memory or smallest))


def memory_on_gpu(settings: PretrainSettings, start: Encoder, teachers: Mapping[str, Encoder]) -> MemoryUse:
    return weigh(settings, torch.float32 if settings.train.precision == "float32" else torch.bfloat16, start, teachers)


def fitted_to_gpus(
    settings: PretrainSettings, workers: int, hardware: Hardware, record: Record, use: Callable[[], MemoryUse]
) -> PretrainSettings:
    """With an accumulation that fits. A resumed run keeps its own where it can, since that decides the negatives."""
    train = settings.train
    passes = before = record.details.get("accumulation", train.accumulation)
    if hardware.gpu_memory:
        passes = fitting_accumulation(train, workers, use(), hardware.gpu_memory, least=before)
    if train.batch_size % (passes * workers):
        raise UserError(f"This run splits its batch into {passes} passes, which {workers} workers can't share evenly.")
    if passes != train.accumulation:
        each = train.batch_size // passes
        say(f"To fit the GPUs' memory, each batch of {train.batch_size} is taken in {passes} passes of {each}.")
    if record.details.setdefault("accumulation", passes) != passes:
        warn(f"This run began with {before} passes, so from here on each photograph has fewer negatives.")
        record.details["accumulation"] = passes
    return settings.model_copy(update={"train": train.model_copy(update={"accumulation": passes})})
