"""What the first training worker tells the driver. Steps are counted from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class Progress:
    """How far a run has come. Each checkpoint holds it."""

    steps: int = 0
    timed_steps: int = 0  # those after each start's warm-up
    timed_seconds: float = 0
    data_wait_seconds: float = 0
    skipped_steps: int = 0
    collapsed_at: int | None = None
    recent_metrics: list[dict[str, float]] = field(default_factory=list)  # of the steps up to `steps`


@dataclass(frozen=True)
class Started:
    """The workers have loaded their checkpoint, if there is one."""

    progress: Progress
    precision: str


@dataclass(frozen=True)
class Stepped:
    """One step's metrics, over all workers."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Caution:
    """A warning for the user."""

    message: str


@dataclass(frozen=True)
class Saved:
    """A checkpoint is whole."""

    step: int


@dataclass(frozen=True)
class Preview:
    """What the picture of a few augmented images is drawn from."""

    step: int
    images: NDArray[np.uint8]  # [N, S, S, 3]
    high_frequency_maps: NDArray[np.float32]  # [N, S, S]
    chosen: NDArray[np.int64]  # [N, H] the teacher's patches
    visible: NDArray[np.int64]  # [N, K] the student's
    reconstructions: NDArray[np.uint8]  # [N, S, S, 3]
    patch_size: int


@dataclass(frozen=True)
class Embedded:
    """The validation photographs' features, before training (step 0) or at a checkpoint."""

    step: int
    features: NDArray[np.float32]
    weights: str  # the encoder's fingerprint
    blend: float | None = None  # one of export.other_blends


@dataclass(frozen=True)
class Finished:
    """The encoder has been exported."""

    progress: Progress
    precision: str


Event = Started | Stepped | Caution | Saved | Preview | Embedded | Finished
