"""How training workers and their driver talk: events go to the driver, and a request to stop comes back.

This stands in for `ray.train.report`, which makes all workers wait for a poll that comes every two seconds, reaches
only Train's controller, and has no way back. The module imports no torch, so that a mailbox's actor starts quickly.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retlab.cluster.connection import explained_failures
from retlab.cluster.devices import explained_memory, open_device
from retlab.cluster.resources import WorkerPlan
from retlab.errors import RetlabError

if TYPE_CHECKING:
    import torch

Work = Callable[["torch.device", "Channel"], None]
MEMORY_REMEDY = (
    "In pre-training on GPUs, lower train.gpu_memory, and the same command goes on in smaller passes. "
    "Otherwise raise train.accumulation, or lower finetune.batch_size, in a new --out."
)


@dataclass(frozen=True)
class Channel:
    """A worker's end. Work that sends `Started` promises to save and return once `stop_asked` is true."""

    send: Callable[[Any], None]
    stop_asked: Callable[[], bool]


class Mailbox:
    """The driver's end. It holds the workers' events until they are taken."""

    def __init__(self) -> None:
        self._events: deque[Any] = deque()
        self._stop_asked = False

    def put(self, event: Any) -> None:
        self._events.append(event)

    def take(self, stop_asked: bool) -> list[Any]:
        self._stop_asked = stop_asked
        return [self._events.popleft() for _ in range(len(self._events))]

    def is_stop_asked(self) -> bool:
        return self._stop_asked


def do_work(work: Work, plan: WorkerPlan, channel: Channel, gpu_index: int | None = None) -> None:
    """On one worker. An error that a restart wouldn't mend is sent to the driver, and not raised."""
    import torch

    torch.set_num_threads(plan.cpus_per_worker)
    try:
        with explained_memory(MEMORY_REMEDY), explained_failures():
            work(open_device(plan.device, gpu_index), channel)
    except RetlabError as error:
        channel.send(error)
