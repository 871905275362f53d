"""What passes between the driver and whatever trains for it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import torch

MEMORY_REMEDY = (
    "In pre-training on GPUs, lower train.gpu_memory, and the same command goes on in smaller passes. "
    "Otherwise raise train.accumulation, or lower finetune.batch_size, in a new --out."
)


@dataclass(frozen=True)
class Channel:
    """A worker's end. Work that sends `Started` promises to save and return once `stop_asked` is true."""

    send: Callable[[Any], None]
    stop_asked: Callable[[], bool]


Work = Callable[[torch.device, Channel], None]


class WorkerGroup(Protocol):
    """One start of the workers."""

    working: Future[object]

    def take_events(self, stop_asked: bool) -> list[Any]: ...

    def dismiss(self) -> None: ...
