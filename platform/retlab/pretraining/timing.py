"""How long the parts of a run take on a device, from a few rounds of each."""

from __future__ import annotations

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from retlab.config.lesion_network import LesionNetworkSettings
from retlab.config.section import FeaturePrecision
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.adapting import adapted
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import INPUT, TEXTURED, VIEWS, WIDEST_READOUT, JoinedNetwork
from retlab.encoders.precision import choose_dtype
from retlab.encoders.timm_models import with_views
from retlab.encoders.view_samples import view_samples
from retlab.pretraining.lesion_training import train_network, untrained_network
from retlab.pretraining.sample import sample_step
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.trainer import Trainer

WARM_UP_ROUNDS, TIMED_ROUNDS = 2, {"cpu": 3, "cuda": 10, "mps": 5}
TIMED_PHOTOGRAPHS = {"cpu": 8, "cuda": 16, "mps": 8}  # whose views are read at once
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
        samples = view_samples(seen)
        readings = 0  # of one photograph's views
        if steps and settings.loss.start_views_weight:
            readings += samples.bases + seen + samples.altered
        if settings.views.join:
            readings += samples.bases + samples.mixed + samples.altered
        shared_out = images * self.training_image + readings * self.photograph_views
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
    views = _unlearnt_views(settings, start)
    views.model.to(device)
    inference, count = views.inference(choose_dtype(precision, device)), TIMED_PHOTOGRAPHS[device.type]
    pixels = np.random.default_rng(0).integers(0, 256, (count, INPUT.size, INPUT.size, 3), np.uint8)
    return _median_seconds(lambda: views.embed_batch(inference, pixels), device) / count


def _unlearnt_views(settings: PretrainSettings, start: Encoder) -> Encoder:
    """They cost as much to read as learnt ones."""
    reader: Any = adapted(copy.deepcopy(start), readout=WIDEST_READOUT)
    lesions: Any = untrained_network(LesionNetworkSettings.of_run(settings)).model
    blocks, width = len(reader.model.read), reader.model.vit.num_features
    bases = {view: torch.eye(width, shape.directions).repeat(blocks, 1, 1) for view, shape in VIEWS.items()}
    return with_views(reader, JoinedNetwork(reader.model, reader.preprocessing, TEXTURED, lesions, bases))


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
