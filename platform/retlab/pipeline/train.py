"""Ray Train workers, and the mailbox through which they reach the driver.

The mailbox stands in for `ray.train.report`, which makes all workers wait for a poll that comes every two seconds,
reaches only Train's controller, and has no way back for a request to stop.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from retlab.cluster import compat
from retlab.cluster.background import POLL_SECONDS, in_background
from retlab.cluster.connection import Cluster, explained_failures, quieten_ray
from retlab.cluster.devices import explained_memory, open_device
from retlab.cluster.plugins import with_plugins
from retlab.cluster.reservations import Shortage, wait_for
from retlab.cluster.resources import WorkerPlan
from retlab.errors import RetlabError
from retlab.io.storage import Location
from retlab.pipeline.channel import MEMORY_REMEDY, Channel, Work


class RayTrainWorkers:
    """One `TorchTrainer.fit`, on a thread, with the events that its workers send."""

    def __init__(self, cluster: Cluster, work: Work, resources: WorkerPlan, storage: Location) -> None:
        wait_for(cluster, resources)
        self.shortage, kind = Shortage(cluster, resources), resources.device
        backend = "nccl" if kind == "cuda" else "gloo"
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.mailbox = mailbox = _mailbox_class().options(label_selector=here).remote()
        work = with_plugins(work)
        filesystem, storage_path = storage.arrow_path()
        trainer = ray.train.torch.TorchTrainer(
            lambda: _on_worker(work, kind, resources.cpus_per_worker, mailbox),
            torch_config=(compat.file_rendezvous if cluster.is_local() else ray.train.torch.TorchConfig)(backend),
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
        self.working = in_background(trainer.fit)

    def take_events(self, stop_asked: bool) -> list[Any]:
        self.shortage.watch()
        return list(ray.get(self.mailbox.take.remote(stop_asked)))

    def dismiss(self) -> None:
        """Workers that are still there leave when they miss the mailbox."""
        ray.kill(self.mailbox)


def _on_worker(work: Work, kind: str, threads: int, mailbox: Any) -> None:
    quieten_ray()
    torch.set_num_threads(threads)
    stop_asked = threading.Event()
    threading.Thread(target=_listen, args=(mailbox, stop_asked), daemon=True).start()
    try:
        with explained_memory(MEMORY_REMEDY), explained_failures():
            work(open_device(kind, ray.train.torch.get_device().index), Channel(mailbox.put.remote, stop_asked.is_set))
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
