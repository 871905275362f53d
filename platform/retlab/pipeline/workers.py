"""Running training workers to their end: passing on what they send, stopping them, and replacing lost ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from retlab.cluster.background import POLL_SECONDS
from retlab.cluster.connection import Cluster
from retlab.cluster.resources import WorkerPlan
from retlab.cluster.stop_signals import StopRequest, deferred_stop
from retlab.errors import RetlabError, first_line
from retlab.io.storage import Location
from retlab.pipeline.channel import MEMORY_REMEDY, Work, WorkerGroup
from retlab.pipeline.thread_worker import ThreadWorker
from retlab.pretraining.events import Saved, Started
from retlab.reports.terminal import say, warn


def run_workers(
    cluster: Cluster,
    work: Work,
    handle: Callable[[Any], None],
    resources: WorkerPlan,
    folder: Location,
    max_failures: int,
) -> None:
    """Run `work` on each worker, and again after a loss. What they send is passed to `handle`, on this thread.

    The restarts are made here and not by Ray Train's `FailureConfig`, whose allowance lasts for a whole run, and which
    waits for ever for a node. This one is renewed at each `Saved`, so a long run can lose any number of spot instances.
    """
    storage, failures = folder / "ray-train", 0
    start: Callable[[], WorkerGroup] = functools.partial(ThreadWorker, work, resources)
    if resources.workers > 1 or resources.use_gpu or not cluster.is_local():
        from retlab.pipeline.train import RayTrainWorkers

        start = functools.partial(RayTrainWorkers, cluster, work, resources, storage)
    with deferred_stop() as stop:
        while True:
            group = start()
            try:
                saved_step = _follow(group, handle, stop)
            finally:
                stop.can_wait = False
                group.dismiss()
            if (failure := group.working.exception()) is None or stop.asked:
                break
            if "running low on memory" in str(failure):  # Ray's memory monitor killed it
                raise RetlabError(f"A worker's node ran out of memory.\n{MEMORY_REMEDY}") from failure
            failures = 1 if saved_step is not None else failures + 1
            if failures > max_failures:
                message = f"Training failed. The same command resumes it from the last checkpoint.\n{failure}"
                raise RetlabError(message) from failure
            warn(f"A training worker was lost ({_reason(failure)}). Starting again from the last checkpoint.")
        storage.remove()
        if stop.asked and saved_step is not None:
            say(f"The checkpoint after step {saved_step} is saved.")


def _follow(group: WorkerGroup, handle: Callable[[Any], None], stop: StopRequest) -> int | None:
    """Until the workers end. Returns the last step that they saved."""
    saved_step, finished, told = None, False, False
    while not finished:
        finished = bool(wait([group.working], POLL_SECONDS).done)
        if stop.asked and not told:
            say("Stopping after this step, with a checkpoint. Interrupt again to stop without one.")
            told = True
        for event in group.take_events(stop.asked):
            if isinstance(event, RetlabError):
                raise event
            stop.can_wait |= isinstance(event, Started)
            if isinstance(event, Saved):
                saved_step = event.step
            else:
                handle(event)
    return saved_step


def _reason(failure: BaseException) -> str:
    """Of the workers' errors, a death explains the others' broken connections."""
    errors = list(getattr(failure, "worker_failures", {}).values()) or [failure]
    if any(hasattr(error, "health_check_failure") for error in errors):
        return "its process or its node died"
    return first_line(errors[0])[:200]
