"""Running training workers to their end: passing on what they send, stopping them, and replacing lost ones."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import ray
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.placement import needs_ray_train
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.cluster.stop_signals import POLL_SECONDS, StopRequest, deferred_stop, in_background
from retlab.errors import RetlabError, first_line
from retlab.io.storage import Location
from retlab.pipeline.channel import MEMORY_REMEDY, Channel, Mailbox, Work, do_work
from retlab.pretraining.events import Saved, Started
from retlab.reports.terminal import say, warn


def run_workers(
    cluster: Cluster, work: Work, handle: Callable[[Any], None], plan: WorkerPlan, folder: Location, max_failures: int
) -> None:
    """Run `work` on each worker, and again after a loss. What they send is passed to `handle`, on this thread.

    The restarts are made here and not by Ray Train's `FailureConfig`, whose allowance lasts for a whole run, and which
    waits for ever for a node. This one is renewed at each `Saved`, so a long run can lose any number of spot instances.
    """
    storage, failures = folder / "ray-train", 0
    on_ray = needs_ray_train(cluster, plan)
    with deferred_stop() as stop:
        while True:
            workers = _RayTrainWorkers(cluster, work, plan, storage) if on_ray else _ThreadWorker(work, plan)
            try:
                saved_step = _follow(workers, handle, stop)
            finally:
                stop.can_wait = False
                workers.dismiss()
            failure = workers.working.exception()
            if failure is None or stop.asked:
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


class _RayTrainWorkers:
    """One `TorchTrainer.fit`, on a thread of the driver."""

    def __init__(self, cluster: Cluster, work: Work, plan: WorkerPlan, storage: Location) -> None:
        from retlab.pipeline.train import torch_trainer  # imports Ray Train

        wait_for(cluster, plan)
        self.shortage = Shortage(cluster, plan)
        this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.mailbox: Any = ray.remote(num_cpus=0, label_selector=this_node)(Mailbox).remote()
        trainer = torch_trainer(with_plugins(work), plan, self.mailbox, storage, cluster.is_local())
        self.working = in_background(trainer.fit)

    def take_events(self, stop_asked: bool) -> list[Any]:
        self.shortage.watch()
        return list(ray.get(self.mailbox.take.remote(stop_asked)))

    def dismiss(self) -> None:
        """Workers that are still there leave when they miss the mailbox."""
        ray.kill(self.mailbox)


class _ThreadWorker:
    """A lone worker as a thread of the driver."""

    def __init__(self, work: Work, plan: WorkerPlan) -> None:
        self._mailbox, self._dismissed = Mailbox(), threading.Event()
        self._callers_threads = torch.get_num_threads()
        self.take_events = self._mailbox.take
        self.working = in_background(lambda: self._run(work, plan))

    def dismiss(self) -> None:
        """It ends when it next asks whether to stop, so within a step."""
        self._dismissed.set()
        wait([self.working])
        torch.set_num_threads(self._callers_threads)

    def _run(self, work: Work, plan: WorkerPlan) -> None:
        with torch.random.fork_rng(devices=[]):
            do_work(work, plan, Channel(self._mailbox.put, self._is_stop_asked))

    def _is_stop_asked(self) -> bool:
        if self._dismissed.is_set():
            raise SystemExit  # of this thread alone
        return self._mailbox.is_stop_asked()


def _follow(workers: _RayTrainWorkers | _ThreadWorker, handle: Callable[[Any], None], stop: StopRequest) -> int | None:
    """Until the workers end. Returns the last step that they saved."""
    saved_step, finished, user_was_told = None, False, False
    while not finished:
        finished = bool(wait([workers.working], POLL_SECONDS).done)
        if stop.asked and not user_was_told:
            say("Stopping after this step, with a checkpoint. Interrupt again to stop without one.")
            user_was_told = True
        for event in workers.take_events(stop.asked):
            if isinstance(event, RetlabError):
                raise event
            if isinstance(event, Started):
                stop.can_wait = True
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
