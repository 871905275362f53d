"""A single worker on one machine's CPUs, or on Apple's GPU, as a thread of the driver, which has torch imported."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import wait
from typing import Any

import torch

from retlab.cluster.background import in_background
from retlab.cluster.connection import explained_failures
from retlab.cluster.devices import explained_memory, open_device
from retlab.cluster.resources import WorkerPlan
from retlab.errors import RetlabError
from retlab.pipeline.channel import MEMORY_REMEDY, Channel, Work


class _Dismissed(BaseException):
    pass


class ThreadWorker:
    """Stands in for Ray Train, whose new processes would take longer to start than a short run takes."""

    def __init__(self, work: Work, plan: WorkerPlan) -> None:
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop_asked, self._dismissed = threading.Event(), threading.Event()
        self._callers_threads = torch.get_num_threads()
        self.working = in_background(lambda: self._run(work, plan))

    def take_events(self, stop_asked: bool) -> list[Any]:
        if stop_asked:
            self._stop_asked.set()
        return [self._events.get() for _ in range(self._events.qsize())]

    def dismiss(self) -> None:
        """It ends when it next asks whether to stop, so within a step."""
        self._dismissed.set()
        wait([self.working])
        torch.set_num_threads(self._callers_threads)

    def _run(self, work: Work, plan: WorkerPlan) -> None:
        torch.set_num_threads(plan.cpus_per_worker)
        try:
            with explained_memory(MEMORY_REMEDY), explained_failures(), torch.random.fork_rng(devices=[]):
                work(open_device(plan.device), Channel(self._events.put, self._is_stop_asked))
        except RetlabError as error:
            self._events.put(error)

    def _is_stop_asked(self) -> bool:
        if self._dismissed.is_set():
            raise _Dismissed
        return self._stop_asked.is_set()
