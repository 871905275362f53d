"""How long the parts of a run take on a device, from a few rounds of each."""

from __future__ import annotations

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from retlab.config.lesion_network import LesionNetworkSettings
from retlab.config.section import FeaturePrecision
from retlab.config.settings import MOST_MIXED, PretrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.inference import Inference
from retlab.encoders.joined import INPUT, TEXTURED, WIDEST_READOUT, JoinedNetwork
from retlab.encoders.precision import choose_dtype
from retlab.pretraining.lesion_training import train_network, untrained_network
from retlab.pretraining.sample import sample_step
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.trainer import Trainer

WARM_UP_ROUNDS, TIMED_ROUNDS = 2, {"cpu": 3, "cuda": 10, "mps": 5}
TIMED_PHOTOGRAPHS = {"cpu": 2, "cuda": 16, "mps": 8}  # whose views are read at once
LARGEST_TIMED_CPU_PASS = 16


@dataclass(frozen=True)
class Speed:
    """One worker's seconds for each piece of work."""

    training_image: float
    photograph_views: float = 0
    lesion_step: float = 0

    def seconds(self, settings: PretrainSettings, steps: int, photographs: int, workers: int) -> float:
        """Of a whole run whose cache is empty. `steps` is zero for a ViT that is left alone."""
        images = steps * settings.train.batch_size
        seen = min(photographs, images or photographs)
        read_by_teacher = seen if steps and settings.loss.start_views_weight else 0
        read_for_mixing = min(seen, MOST_MIXED) if settings.views.join else 0
        shared_out = images * self.training_image + (read_by_teacher + read_for_mixing) * self.photograph_views
        return shared_out / workers + settings.lesion_steps * self.lesion_step


def measure_speed(
    settings: PretrainSettings,
    device: torch.device,
    per_pass: int,
    start: Encoder,
    teachers: Mapping[str, Encoder],
    corpus: Corpus | None,
    views_precision: FeaturePrecision,
) -> Speed:
    """Without a `corpus`, the lesion network isn't timed."""
    count = max(2, min(per_pass, LARGEST_TIMED_CPU_PASS) if device.type == "cpu" else per_pass)
    with torch.random.fork_rng(devices=[]):
        training_image = seconds_per_step(settings, device, count, start, teachers) / count
    if not settings.learns_views:
        return Speed(training_image)
    lesion_step = _seconds_per_lesion_step(settings, device, corpus) if corpus else 0
    return Speed(training_image, _seconds_per_photograph_views(settings, device, start, views_precision), lesion_step)


def seconds_per_step(
    settings: PretrainSettings,
    device: torch.device,
    count: int,
    start: Encoder | None = None,
    teachers: Mapping[str, Encoder] | None = None,
) -> float:
    """For one pass of `count` photographs, late in a run, when every term is on."""
    model, batch = sample_step(settings, device, count, start, teachers)
    trainer = Trainer(model, Schedule(settings, 1000), device)
    return _median_seconds(lambda: dict(trainer.step(999, [batch])), device)


def _seconds_per_photograph_views(
    settings: PretrainSettings, device: torch.device, start: Encoder, precision: FeaturePrecision
) -> float:
    reader: Any = adapted(copy.deepcopy(start), readout=WIDEST_READOUT)
    views = JoinedNetwork(reader.model, reader.preprocessing, TEXTURED).to(device)
    lesions = untrained_network(LesionNetworkSettings.of_run(settings)).model.to(device)
    dtype, count = choose_dtype(precision, device), TIMED_PHOTOGRAPHS[device.type]
    images = torch.full((count, 3, INPUT.size, INPUT.size), 0.5, device=device)

    def read() -> None:
        views.moments(images)
        lesions(images).cpu()

    with Inference(views, device, dtype).on_this_thread():
        return _median_seconds(read, device) / count


def _seconds_per_lesion_step(settings: PretrainSettings, device: torch.device, corpus: Corpus) -> float:
    wanted = LesionNetworkSettings.of_run(settings)
    encoder = untrained_network(wanted)
    encoder.model.to(device)
    losses = itertools.cycle(train_network(encoder, corpus, wanted))
    return _median_seconds(lambda: next(losses), device)


def _median_seconds(work: Callable[[], object], device: torch.device) -> float:
    """`work` must read its result, which waits for the device."""
    seconds = []
    for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS[device.type]):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARM_UP_ROUNDS:])
