"""A run's hardware: waiting for it, splitting the batch into passes that fit it, and saying how long it will take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.devices import describe_gpu
from retlab.cluster.on_device import on_one_device
from retlab.cluster.reservations import ask_each_worker, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.io.records import Record
from retlab.pretraining.memory import MemoryUse, fitting_accumulation, weigh
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.timing import Speed, measure_speed
from retlab.reports.formats import count_of
from retlab.reports.terminal import say, warn
from retlab.workflows.feature_precision import quickest_precision

LEAST_IMAGES_WORTH_TIMING = 2000  # a shorter run is over about as soon as its timing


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


def forecast(
    cluster: Cluster,
    schedule: Schedule,
    plan: WorkerPlan,
    start: Encoder,
    teachers: Mapping[str, Encoder],
    corpus: Corpus,
) -> str:
    settings, steps = schedule.settings, schedule.steps
    epochs = round(steps * settings.train.batch_size / len(corpus), 1)
    length = (
        f"The run has {count_of(steps, 'step')} of {settings.train.batch_size} photographs: "
        f"{epochs:g} passes over the {len(corpus):,}."
    )
    if steps * settings.train.batch_size < LEAST_IMAGES_WORTH_TIMING:
        return length
    per_pass = settings.train.batch_size // settings.train.accumulation // plan.workers
    speed = speed_on(cluster, plan, settings, per_pass, start, teachers, corpus)
    seconds = speed.seconds(settings, steps, len(corpus), plan.workers)
    return f"{length} On {plan}, expect about {roughly(seconds)}."


def speed_on(
    cluster: Cluster,
    plan: WorkerPlan,
    settings: PretrainSettings,
    per_pass: int,
    start: Encoder,
    teachers: Mapping[str, Encoder],
    corpus: Corpus | None,
) -> Speed:
    """Measured on one device like those of the plan's workers."""
    views_precision = quickest_precision(cluster, start, settings.train.device, settings.train.precision)

    def work(device: torch.device) -> Iterator[Speed]:
        yield measure_speed(settings, device, per_pass, start, teachers, corpus, views_precision)

    (speed,) = on_one_device(cluster, work, settings.train.device, "Timing a few steps", plan.cpus_per_worker)
    return speed


def roughly(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return count_of(minutes, "minute") if minutes < 120 else f"{minutes / 60:,.1f} hours"
