"""The settings of `retlab lesions`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from retlab.config.common import ClusterSettings, PrepareSettings
from retlab.config.lesions import LesionSettings
from retlab.config.section import Precision, Section, Seed
from retlab.config.settings import LATER, PretrainSettings


class NetworkSettings(Section):
    """The lesion network, and how it is trained."""

    image_size: Annotated[int, Field(ge=96)] = 448
    """Side of the square photograph that it sees."""
    width: Annotated[int, Field(ge=2)] = 32
    """Channels of its convolutions."""
    steps: PositiveInt = 1500
    """Optimiser steps, each on 24 windows of 96 pixels from 8 photographs."""
    lr: PositiveFloat = 4e-3
    """The peak rate."""
    density: PositiveFloat = 4
    """Factor on each kind's number of clusters."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the device has it, else float32."""


class LesionNetworkSettings(Section):
    """All that decides a lesion network."""

    seed: Seed = 0
    """Decides the random weights, the windows and the lesions."""
    separate_patient_ids: Annotated[bool, LATER] = False
    """Each source numbers its patients apart, so an equal ID in two of them is not one person."""
    lesions: LesionSettings = LesionSettings()
    network: NetworkSettings = NetworkSettings()
    prepare: PrepareSettings = PrepareSettings()
    cluster: ClusterSettings = ClusterSettings()

    @classmethod
    def of_run(cls, settings: PretrainSettings) -> LesionNetworkSettings:
        """Those of a pre-training run's views."""
        network = NetworkSettings(steps=settings.lesion_steps, width=settings.views.lesion_width)
        return cls(seed=settings.seed, lesions=settings.lesions, network=network)
