"""Telling the user, before a run begins, how long it is and how long it should take."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import on_one_device
from retlab.cluster.resources import WorkerPlan
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.encoder import Encoder
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.timing import Speed, measure_speed

LEAST_IMAGES_WORTH_TIMING = 2000  # a shorter run is over about as soon as its timing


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
        f"The run has {steps:,} steps of {settings.train.batch_size} photographs: "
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

    def work(device: torch.device) -> Iterator[Speed]:
        yield measure_speed(settings, device, per_pass, start, teachers, corpus)

    (speed,) = on_one_device(cluster, work, settings.train.device, "Timing a few steps", plan.cpus_per_worker)
    return speed


def roughly(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 120 else f"{minutes / 60:,.1f} hours"
