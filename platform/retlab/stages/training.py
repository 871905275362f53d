"""Ray Train workers, each fed by its own Ray Data stream, and the driver's line to them."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray
import ray.data
import ray.train
import ray.train.torch
import torch

from retlab.errors import RetlabError
from retlab.pretraining.events import Event
from retlab.pretraining.run import train
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.stream import ViewStages
from retlab.stages.cluster import quieten_ray
from retlab.stages.local_process_group import LocalTorchConfig
from retlab.stages.resources import TrainingPlan
from retlab.stages.stream import training_stream
from retlab.storage import Location

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingJob:
    folder: Location
    schedule: Schedule
    resources: TrainingPlan
    patch_size: int
    corpus_and_plan: Any  # an ObjectRef to (Corpus, ReadPlan)
    auxiliary: Any  # an ObjectRef to features [photographs, C], or to None
    validation: Any = None  # an ObjectRef to the Corpus of --eval


def run_training(job: TrainingJob, handle: Callable[[Event], None], local: bool) -> None:
    """Train to the last step, passing each of the first worker's events to `handle` on this thread."""
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    mailbox = _mailbox_class().options(scheduling_strategy=here).remote()
    storage = job.folder / "ray-train"
    filesystem, storage_path = storage.arrow_path()
    trainer = ray.train.torch.TorchTrainer(
        lambda: _work(job, mailbox),
        torch_config=LocalTorchConfig("nccl" if job.resources.use_gpu else "gloo") if local else None,
        scaling_config=ray.train.ScalingConfig(
            num_workers=job.resources.workers,
            use_gpu=job.resources.use_gpu,
            resources_per_worker={"CPU": job.resources.cpus_per_worker},
        ),
        # Resuming rests on retlab's own checkpoints, so Ray Train's state is scratch, and new at each start.
        run_config=ray.train.RunConfig(
            name=f"{job.folder.name}-{uuid.uuid4().hex[:6]}",
            storage_path=storage_path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(max_failures=job.schedule.settings.train.max_failures),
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


def _work(job: TrainingJob, mailbox: Any) -> None:
    quieten_ray()
    torch.set_num_threads(job.resources.cpus_per_worker)
    rank = ray.train.get_context().get_world_rank()
    stages = ViewStages(job.schedule.settings, job.patch_size)
    try:
        train(
            job.folder,
            job.schedule,
            stream_from=lambda step: training_stream(
                stages, job.corpus_and_plan, range(step, job.schedule.steps), rank, job.resources
            ),
            auxiliary=ray.get(job.auxiliary),
            validation=job.validation and ray.get(job.validation),
            device=ray.train.torch.get_device(),
            report=mailbox.put.remote,
        )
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
