"""A step without data: for timing it, weighing its memory, and trying users' objectives before any work."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from retlab.config.settings import PretrainSettings
from retlab.encoders.encoder import Encoder
from retlab.errors import RetlabError, UserError, some_of
from retlab.pretraining.batches import Batches
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.objectives.base import Batch
from retlab.pretraining.objectives.catalogue import load_teachers, stream_stages
from retlab.pretraining.objectives.view_distillation import START_VIEWS
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.stream import Columns

TRIED_IMAGES = 16  # at most


def sample_step(
    settings: PretrainSettings,
    device: torch.device,
    count: int,
    start: Encoder | None = None,
    teachers: Mapping[str, Encoder] | None = None,
) -> tuple[PretrainingModel, Batch]:
    """The model that these settings train, with every term on, and a batch of `count` random images."""
    encoder: Any = copy.deepcopy(start) if start else starting_encoder(settings)
    random, numbers = np.random.default_rng(0), np.arange(count)
    targets = {
        name: teacher.project(random.random((count, teacher.width), np.float32))
        for name, teacher in (load_teachers(settings, encoder) if teachers is None else teachers).items()
    }
    if settings.loss.start_views_weight:
        targets[START_VIEWS] = random.random((count, settings.loss.start_views_components), np.float32)
    widths = {name: features.shape[1] for name, features in targets.items()}
    model = PretrainingModel(encoder.model, encoder.preprocessing, settings, widths).to(device).train()
    size = settings.model.image_size * settings.train.oversampling
    images = random.integers(0, 256, (count, size, size, 3), np.uint8)
    rows: Columns = {"photograph": numbers, "epoch": 0 * numbers, "key": numbers, "image": images}
    stages = stream_stages(settings, model.patch_size)
    rows = stages.augment(rows)
    for name, scorer in stages.scorers.items():
        added = scorer(rows)
        if wrong := [key for key, column in added.items() if np.shape(column)[:1] != (count,)]:
            raise UserError(f"The stage of the objective '{name}' must give one row of '{wrong[0]}' for each image.")
        rows |= added
    return model, Batches(settings, model.patch_size, targets, device).make(rows)


def check_objectives(
    settings: PretrainSettings, start: Encoder | None = None, teachers: Mapping[str, Encoder] | None = None
) -> None:
    """If there are users' objectives, refuse what would fail only when one starts, or only on several workers."""
    if not (own := {name: term.objective for name, term in settings.loss.custom.items() if term.weight}):
        return
    count = min(TRIED_IMAGES, settings.train.batch_size // settings.train.accumulation)
    try:
        with torch.random.fork_rng(devices=[]):
            model, batch = sample_step(settings, torch.device("cpu"), count, start, teachers)
            for name in own:
                model.objectives[name].before_first_step()
            _check_gradients(model, batch, Schedule(settings, steps=1000))
            for name in own:
                model.objectives[name].after_step(0, 1, torch.ones(()))
    except RetlabError:
        raise
    except Exception as error:
        cause = "".join(traceback.format_exception(error, limit=-3)).rstrip()
        raise UserError(f"A step with {some_of(own.values())} on {count} random images failed.\n{cause}") from error


def _check_gradients(model: PretrainingModel, batch: Batch, schedule: Schedule) -> None:
    """DDP waits for the gradient of each parameter that trains, in each phase."""
    for phase in dict.fromkeys(map(schedule.phase, range(schedule.steps))):
        model.set_phase(phase)
        model.zero_grad()
        metrics = model(batch)
        if wrong := [name for name, value in metrics.items() if not torch.is_tensor(value) or value.ndim]:
            raise UserError(f"An objective must return tensors of one number, and {wrong[0]} isn't one.")
        if not metrics["loss/total"].requires_grad:
            raise UserError(f"Nothing would train in the part of the run that has only {some_of(phase.terms)}.")
        metrics["loss/total"].backward()
        if idle := [name for name, part in model.named_parameters() if part.requires_grad and part.grad is None]:
            raise UserError(f"No loss depends on {some_of(idle, 3)}. Use each, or call requires_grad_(False) on it.")
