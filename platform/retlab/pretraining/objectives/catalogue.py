"""From settings to the objectives that they turn on, and to what those need from the stream."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from retlab.config.settings import PretrainSettings
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError, some_of
from retlab.plugins import load_plugin
from retlab.pretraining.objectives.auxiliary import Auxiliary
from retlab.pretraining.objectives.base import Objective
from retlab.pretraining.objectives.block_distillation import BlockDistillation
from retlab.pretraining.objectives.distillation import Distillation
from retlab.pretraining.objectives.high_frequency import HighFrequency
from retlab.pretraining.objectives.patch_distillation import PatchDistillation
from retlab.pretraining.objectives.planted_lesions import PlantedLesions
from retlab.pretraining.objectives.reconstruction import Reconstruction
from retlab.pretraining.objectives.view_distillation import ViewDistillation
from retlab.pretraining.start import patch_size_of
from retlab.pretraining.stream import Columns, Stage, Stages, Term

BUILT_IN: dict[str, type[Objective]] = {
    "reconstruction": Reconstruction,
    "hmi": HighFrequency,
    "aux": Auxiliary,
    "patch": PatchDistillation,
    "blocks": BlockDistillation,
    "lesions": PlantedLesions,
    "start_views": ViewDistillation,
    "teacher": Distillation,
}


def chosen_objectives(settings: PretrainSettings, patch_size: int) -> Iterator[tuple[type[Objective], Term]]:
    """Those that have a weight, in the order in which they are built and run."""
    for name, chosen in settings.loss.terms().items():
        if not chosen.weight:
            continue
        objective = load_plugin(chosen.objective) if name in settings.loss.custom else BUILT_IN[chosen.objective]
        if not (inspect.isclass(objective) and issubclass(objective, Objective)):
            raise UserError(f"{chosen.objective} must be a subclass of retlab.pretraining.objectives.Objective.")
        yield objective, Term(name, chosen.weight, _options(name, objective, chosen.options), settings, patch_size)


def stream_stages(settings: PretrainSettings, patch_size: int) -> Stages:
    """The stream's stages, as these objectives need them."""
    second_image, scorers = False, {}
    for objective, term in chosen_objectives(settings, patch_size):
        second_image |= bool(objective.wants_second_image(term))
        is_left_to_device = settings.train.views_on_device and objective.stage_on_device
        if objective.stage and not is_left_to_device:
            scorers[term.name] = _bound(objective.stage, term)
    return Stages(settings, patch_size, second_image, scorers)


def load_teachers(settings: PretrainSettings, start: Encoder) -> dict[str, Encoder]:
    """By the name that each one's features have in a batch."""
    teachers: dict[str, Encoder] = {}
    for objective, term in chosen_objectives(settings, patch_size_of(start)):
        own = objective.teachers(term, start)
        if taken := own.keys() & {"start", "start_views", *teachers}:
            raise UserError(f"The objective '{term.name}' needs another name for its teacher '{min(taken)}'.")
        teachers |= own
    return teachers


def _bound(stage: Callable[[Columns, Term], Columns], term: Term) -> Stage:
    return lambda rows: stage(rows, term)


def _options(name: str, objective: type[Objective], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each is read as the type of its default."""
    options = dict(objective.defaults)
    for key, value in given.items():
        setting = f"loss.custom.{name}.options.{key}"
        if key not in options:
            raise UserError(f"Unknown setting '{setting}'. Its objective's options: {some_of(options) or 'none'}.")
        try:
            options[key] = value if options[key] is None else TypeAdapter(type(options[key])).validate_python(value)
        except ValidationError:
            raise UserError(f"Setting {setting} takes a value like {options[key]!r}, not {value!r}.") from None
    return options
