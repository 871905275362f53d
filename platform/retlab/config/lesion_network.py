"""The settings of `retlab lesions`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from retlab.config.common import ClusterSettings, PrepareSettings
from retlab.config.lesions import LesionSettings
from retlab.config.section import Device, Precision, Section, Seed
from retlab.config.settings import PretrainSettings


class NetworkSettings(Section):
    """The lesion network, and how it is trained."""

    image_size: Annotated[int, Field(ge=96)] = 448
    """Side of the square photograph that it sees."""
    width: Annotated[int, Field(ge=2)] = 32
    """Channels of its convolutions."""
    steps: PositiveInt = 500
    """Optimiser steps, each on 24 windows of 96 pixels from 8 photographs."""
    lr: PositiveFloat = 8e-3
    """The peak rate."""
    density: PositiveFloat = 4
    """Factor on each kind's number of clusters."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the device has it, else float32."""


class LesionNetworkSettings(Section):
    """All that decides a lesion network."""

    seed: Seed = 0
    """Decides the random weights, the windows and the lesions."""
    separate_patient_ids: bool = False
    """Each source numbers its patients apart, so an equal ID in two of them is not one person."""
    device: Device = "auto"
    """`cpu`, `cuda`, `mps` or `auto`, as for `train.device`."""
    lesions: LesionSettings = LesionSettings()
    network: NetworkSettings = NetworkSettings()
    prepare: PrepareSettings = PrepareSettings()
    cluster: ClusterSettings = ClusterSettings()

    @classmethod
    def of_run(cls, settings: PretrainSettings) -> LesionNetworkSettings:
        """Those of a pre-training run's views."""
        network = NetworkSettings(steps=settings.lesion_steps, width=settings.views.lesion_width)
        seed = settings.seed if settings.views.seed is None else settings.views.seed
        return cls(seed=seed, device=settings.train.device, lesions=settings.lesions, network=network)
