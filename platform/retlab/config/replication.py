"""The settings of `replicate`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import Overrides, parse_overrides, resolve
from retlab.config.section import Section, Seed, Several
from retlab.io.records import flatten


class StudySettings(Section):
    """Which of the study's runs are made."""

    arms: Several[str] = ()
    """The arms to run. Unset, all."""
    seeds: Annotated[Several[Seed], Field(min_length=1)] = (0, 1, 2)
    """Each arm is pre-trained once with each. Some arms take only the first."""
    draws: Annotated[int, Field(ge=100)] = 10_000
    """Bootstrap draws."""


class _Own(Section):
    study: StudySettings = StudySettings()


@dataclass(frozen=True)
class ReplicateSettings:
    """The `--set` overrides of `replicate`, sorted by the step that they are for."""

    study: StudySettings
    evaluate: dict[str, Any]  # overrides for every evaluation
    pretrain: dict[str, Any]  # and for every arm

    @classmethod
    def of(cls, overrides: Overrides) -> ReplicateSettings:
        study, evaluate, pretrain = {}, {}, {}
        for key, value in flatten(parse_overrides(overrides)).items():
            if key.startswith("study."):
                study[key] = value
            elif key.startswith("evaluate."):
                evaluate[key.removeprefix("evaluate.")] = value
            else:
                pretrain[key] = value
        resolve(EvaluateSettings, evaluate)  # refuses a mistake now, and not after the training
        return cls(resolve(_Own, study).study, evaluate, pretrain)
