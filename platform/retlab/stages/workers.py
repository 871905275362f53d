"""Ray Train workers, and the driver's line to them."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from retlab.errors import RetlabError
from retlab.stages.cluster import Cluster, quieten_ray
from retlab.stages.local_process_group import LocalTorchConfig
from retlab.stages.resources import TrainingPlan
from retlab.storage import Location

POLL_SECONDS = 0.5
Send = Callable[[Any], None]


def run_workers(
    cluster: Cluster,
    work: Callable[[torch.device, Send], None],
    handle: Send,
    resources: TrainingPlan,
    folder: Location,
    max_failures: int,
) -> None:
    """Run `work` on each worker. What they send is passed to `handle`, on this thread."""
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    mailbox = _mailbox_class().options(scheduling_strategy=here).remote()
    storage, local = folder / "ray-train", cluster.capacity().local_cores is not None
    filesystem, storage_path = storage.arrow_path()
    trainer = ray.train.torch.TorchTrainer(
        lambda: _on_worker(work, resources.cpus_per_worker, mailbox),
        torch_config=LocalTorchConfig("nccl" if resources.use_gpu else "gloo") if local else None,
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.workers,
            use_gpu=resources.use_gpu,
            resources_per_worker={"CPU": resources.cpus_per_worker},
        ),
        # Resuming rests on retlab's own checkpoints, so Ray Train's state is scratch, and new at each start.
        run_config=ray.train.RunConfig(
            name=f"{folder.name}-{uuid.uuid4().hex[:6]}",
            storage_path=storage_path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(max_failures=max_failures),
        ),
    )
    fitting = _in_background(trainer.fit)
    finished = False
    while not finished:
        finished = bool(wait([fitting], POLL_SECONDS).done)
        for event in ray.get(mailbox.take.remote()):
            if isinstance(event, RetlabError):
                raise event
            handle(event)
    if (failure := fitting.exception()) is not None:
        raise RetlabError(f"Training failed. The same command resumes it from the last checkpoint.\n{failure}")
    storage.remove()


def _on_worker(work: Callable[[torch.device, Send], None], threads: int, mailbox: Any) -> None:
    quieten_ray()
    torch.set_num_threads(threads)
    try:
        work(ray.train.torch.get_device(), mailbox.put.remote)
    except RetlabError as error:  # a restart wouldn't help
        mailbox.put.remote(error)
    ray.get(mailbox.put.remote(None))  # calls arrive in order, so all events are in


def _mailbox_class() -> Any:
    """Defined in a function so that Ray sends it by value, and its process imports no torch."""

    class Mailbox:
        def __init__(self) -> None:
            self.events: list[object] = []

        def put(self, event: object) -> None:
            if event is not None:
                self.events.append(event)

        def take(self) -> list[object]:
            events, self.events = self.events, []
            return events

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
