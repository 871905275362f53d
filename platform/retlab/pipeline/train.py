"""Ray Train: the `TorchTrainer` that runs some work on each worker, under one process group."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from retlab.cluster import compat
from retlab.cluster.connection import quieten_ray
from retlab.cluster.resources import WorkerPlan
from retlab.cluster.stop_signals import POLL_SECONDS
from retlab.io.storage import Location
from retlab.pipeline.channel import Channel, Work, do_work


def torch_trainer(work: Work, plan: WorkerPlan, mailbox: Any, storage: Location, on_one_machine: bool) -> TorchTrainer:
    """`mailbox` is a `Mailbox` actor. Resuming rests on retlab's own checkpoints, so `storage` is scratch."""
    backend = "nccl" if plan.device == "cuda" else "gloo"
    filesystem, storage_path = storage.arrow_path()
    return TorchTrainer(
        lambda: _train_loop(work, plan, mailbox),
        torch_config=compat.file_rendezvous(backend) if on_one_machine else TorchConfig(backend),
        scaling_config=ScalingConfig(
            num_workers=plan.workers,
            use_gpu=plan.use_gpu,
            resources_per_worker={"CPU": plan.cpus_per_worker},
            # GPUs on one node talk fastest. CPU workers compete for a node's memory bandwidth.
            placement_strategy="PACK" if plan.use_gpu else "SPREAD",
        ),
        run_config=RunConfig(
            name=f"{storage.parent.name}-{uuid.uuid4().hex[:6]}",  # with an earlier name, Ray Train would resume
            storage_path=storage_path,
            storage_filesystem=filesystem,
        ),
    )


def _train_loop(work: Work, plan: WorkerPlan, mailbox: Any) -> None:
    quieten_ray()
    stop_asked = threading.Event()
    threading.Thread(target=_listen, args=(mailbox, stop_asked), daemon=True).start()
    do_work(work, plan, Channel(mailbox.put.remote, stop_asked.is_set), get_device().index)
    ray.get(mailbox.is_stop_asked.remote())  # calls arrive in order, so all events are in once this is answered


def _listen(mailbox: Any, stop_asked: threading.Event) -> None:
    with contextlib.suppress(ray.exceptions.RayActorError):
        while True:
            if ray.get(mailbox.is_stop_asked.remote()):
                stop_asked.set()
            time.sleep(POLL_SECONDS)
    os._exit(1)  # the driver has gone. This worker may be stuck in a collective, and must write no more
