"""Ray Train workers, the driver's line to them, and starting them again when one is lost."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from retlab.errors import RetlabError, first_line
from retlab.pretraining.events import Saved, Started
from retlab.reports.terminal import say, warn
from retlab.stages.cluster import Cluster, explained_failures, quieten_ray
from retlab.stages.local_process_group import LocalTorchConfig
from retlab.stages.resources import TrainingPlan
from retlab.stages.stop_signals import StopRequest, deferred_stop
from retlab.storage import Location

POLL_SECONDS, CAPACITY_CHECK_SECONDS = 0.25, 10


@dataclass(frozen=True)
class Line:
    """A worker's end. Work that sends `Started` promises to save and return once `stop_asked` is true."""

    send: Callable[[Any], None]
    stop_asked: Callable[[], bool]


Work = Callable[[torch.device, Line], None]


def run_workers(
    cluster: Cluster,
    work: Work,
    handle: Callable[[Any], None],
    resources: TrainingPlan,
    folder: Location,
    max_failures: int,
) -> None:
    """Run `work` on each worker, and again after a loss. What they send is passed to `handle`, on this thread.

    The restarts are made here and not by Ray Train, whose allowance lasts for a whole run. This one is renewed at
    each `Saved`, so a long run can lose any number of spot instances.
    """
    storage, failures = folder / "ray-train", 0
    with deferred_stop() as stop:
        while True:
            attempt = _Attempt(cluster, work, resources, storage)
            try:
                failure = attempt.follow(handle, stop)
            finally:
                stop.can_wait = False
                attempt.end()
            if failure is None or stop.asked:
                break
            failures = 1 if attempt.saved_step is not None else failures + 1
            if failures > max_failures:
                raise RetlabError(f"Training failed. The same command resumes it from the last checkpoint.\n{failure}")
            warn(f"A training worker was lost ({_reason(failure)}). Starting again from the last checkpoint.")
        storage.remove()
        if stop.asked and attempt.saved_step is not None:
            say(f"The checkpoint after step {attempt.saved_step} is saved.")


class _Attempt:
    def __init__(self, cluster: Cluster, work: Work, resources: TrainingPlan, storage: Location) -> None:
        self.cluster, self.resources = cluster, resources
        self.saved_step: int | None = None
        self._was_short, self._checked = False, time.monotonic()
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.mailbox = mailbox = _mailbox_class().options(label_selector=here).remote()
        filesystem, storage_path = storage.arrow_path()
        trainer = ray.train.torch.TorchTrainer(
            lambda: _on_worker(work, resources.cpus_per_worker, mailbox),
            torch_config=LocalTorchConfig("nccl" if resources.use_gpu else "gloo") if cluster.is_local() else None,
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=resources.use_gpu,
                resources_per_worker={"CPU": resources.cpus_per_worker},
                # GPUs on one node talk fastest. CPU workers compete for a node's memory bandwidth.
                placement_strategy="PACK" if resources.use_gpu else "SPREAD",
            ),
            # Resuming rests on retlab's own checkpoints, so Ray Train's state is scratch, and new at each start.
            run_config=ray.train.RunConfig(
                name=f"{storage.parent.name}-{uuid.uuid4().hex[:6]}",
                storage_path=storage_path,
                storage_filesystem=filesystem,
            ),
        )
        self.fitting = _in_background(trainer.fit)

    def follow(self, handle: Callable[[Any], None], stop: StopRequest) -> BaseException | None:
        """Until the workers end. Returns what ended them, if they failed."""
        finished = told = False
        while not finished:
            finished = bool(wait([self.fitting], POLL_SECONDS).done)
            if stop.asked and not told:
                say("Stopping after this step, with a checkpoint. Interrupt again to stop without one.")
                told = True
            for event in ray.get(self.mailbox.take.remote(stop.asked)):
                if isinstance(event, RetlabError):
                    raise event
                stop.can_wait |= isinstance(event, Started)
                if isinstance(event, Saved):
                    self.saved_step = event.step
                else:
                    handle(event)
            self._tell_of_shortage()
        return self.fitting.exception()

    def end(self) -> None:
        """Workers that are still there leave when they miss the mailbox."""
        ray.kill(self.mailbox)

    def _tell_of_shortage(self) -> None:
        if self.cluster.is_local() or time.monotonic() - self._checked < CAPACITY_CHECK_SECONDS:
            return
        running = self.cluster.running()
        is_short = not self.resources.fits(running)
        if is_short and not self._was_short:
            say(
                f"Waiting for nodes: the job needs {self.resources.needs()}, and {running.cpus} CPUs and "
                f"{running.gpus} GPUs are up. To go on with those, stop it and repeat it with fewer workers."
            )
        self._was_short, self._checked = is_short, time.monotonic()


def _reason(failure: BaseException) -> str:
    """Of the workers' errors, a death explains the others' broken connections."""
    errors = list(getattr(failure, "worker_failures", {}).values()) or [failure]
    if any(hasattr(error, "health_check_failure") for error in errors):
        return "its process or its node died"
    return first_line(errors[0])[:200]


def _on_worker(work: Work, threads: int, mailbox: Any) -> None:
    quieten_ray()
    torch.set_num_threads(threads)
    stop_asked = threading.Event()
    threading.Thread(target=_listen, args=(mailbox, stop_asked), daemon=True).start()
    try:
        with explained_failures():
            work(ray.train.torch.get_device(), Line(mailbox.put.remote, stop_asked.is_set))
    except RetlabError as error:  # a restart wouldn't help
        mailbox.put.remote(error)
    ray.get(mailbox.put.remote(None))  # calls arrive in order, so all events are in


def _listen(mailbox: Any, stop_asked: threading.Event) -> None:
    with contextlib.suppress(ray.exceptions.RayActorError):
        while True:
            if ray.get(mailbox.is_stop_asked.remote()):
                stop_asked.set()
            time.sleep(POLL_SECONDS)
    os._exit(1)  # the driver has gone. This worker may be stuck in a collective, and must write no more


def _mailbox_class() -> Any:
    """Defined in a function so that Ray sends it by value, and its process imports no torch."""

    class Mailbox:
        def __init__(self) -> None:
            self.events: list[object] = []
            self.stop_asked = False

        def put(self, event: object) -> None:
            if event is not None:
                self.events.append(event)

        def take(self, stop_asked: bool) -> list[object]:
            events, self.events, self.stop_asked = self.events, [], stop_asked
            return events

        def is_stop_asked(self) -> bool:
            return self.stop_asked

    return ray.remote(num_cpus=0)(Mailbox)


def _in_background(function: Callable[[], object]) -> Future[object]:
    """On a daemon thread, which Ctrl-C needn't wait for."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
