"""The groups of settings that most commands have."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PositiveFloat

from retlab.config.section import Section


class PrepareSettings(Section):
    """How photographs are stored in a dataset."""

    long_side: Annotated[int, Field(ge=32, le=8192)] = 512
    """Photographs are reduced to this many pixels on their long side, and never enlarged."""
    crop_to_field: bool = False
    """Cut away the surround of the field of view first."""


class ClusterSettings(Section):
    """How a job gets its machines."""

    wait_seconds: PositiveFloat = 1200
    """How long a job waits for the GPUs or CPUs that it asked for, before it fails."""


class TrackingSettings(Section):
    """What goes to MLflow."""

    experiment: Annotated[str, Field(min_length=1)] = "retlab"
    """The MLflow experiment."""
    pictures: bool | None = None
    """Log pictures that show photographs. Unset, only synthetic ones."""
