"""The training loop on several real processes, without Ray, so that a test can afford to kill it many times."""

import errno
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from retlab.config.loading import load_recipe
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.read_plan import ReadPlan
from retlab.errors import RetlabError
from retlab.io.storage import Location
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.run import TrainingRun
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import starting_encoder
from support.models import AUX_WIDTH, TINY

STEPS, SWITCH = 20, 8
SETTINGS = TINY | {"loss.hmi_start": SWITCH / STEPS, "train.batch_size": 6, "train.checkpoint_every": 3}


@dataclass(frozen=True)
class Faults:
    """Steps are counted from 1."""

    kill_before_step: int | None = None  # the last rank
    kill_in_checkpoint: int | None = None
    disk_full_at_checkpoint: int | None = None
    stop_asked_before_step: int | None = None  # only the last rank hears of it
    poisoned_steps: tuple = ()  # only the last rank's auxiliary features


@dataclass
class Outcome:
    exit_codes: list
    events: list  # the first rank's
    seen: dict  # each step's photographs, over all ranks
    errors: list

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def run_ranks(dataset, folder, workers, faults=Faults(), changes=()):
    settings = load_recipe("demo", SETTINGS | dict(changes))
    if not (folder / "start").exists():
        starting_encoder(settings).save(Location.of(folder / "start"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["retlab.pretraining.run", "torch._dynamo"])  # imported only once
    with tempfile.TemporaryDirectory() as scratch:
        common = (workers, Path(scratch), dataset, folder, settings, faults)
        ranks = [context.Process(target=_rank, args=(rank, *common)) for rank in range(workers)]
        for process in ranks:
            process.start()
        while any(process.is_alive() for process in ranks) and not any(process.exitcode for process in ranks):
            multiprocessing.connection.wait([process.sentinel for process in ranks if process.is_alive()], 1)
        for process in ranks:  # as Ray Train ends the others
            process.join(1)
            process.kill()
            process.join()
        notes = [note for rank in range(workers) for note in _notes(Path(scratch, str(rank)))]
    seen = {}
    for step, photographs in (note for note in notes if isinstance(note, tuple)):
        seen.setdefault(step, []).extend(photographs)
    errors = [str(note) for note in notes if isinstance(note, RetlabError)]
    events = [note for note in notes if not isinstance(note, tuple | RetlabError)]
    return Outcome([process.exitcode for process in ranks], events, seen, errors)


def _notes(file):
    with file.open("rb") as stream:
        while stream.peek():
            yield pickle.load(stream)


def _rank(rank, workers, scratch, dataset, folder, settings, faults):
    log = (scratch / str(rank)).open("ab", buffering=0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/rendezvous", rank=rank, world_size=workers)
    corpus, batch_size = Corpus.of([Dataset.open(Location.of(dataset))]), settings.train.batch_size
    plan, stages = ReadPlan(corpus.row_groups(), settings.seed, batch_size), stream_stages(settings, 8)
    clean = np.random.default_rng(0).normal(size=(len(corpus), AUX_WIDTH)).astype(np.float32)
    auxiliary, is_last, step = clean.copy(), rank == workers - 1, 0

    def note(what):
        log.write(pickle.dumps(what))

    def stream_from(steps_done):
        nonlocal step
        share = batch_size // workers
        for step in range(steps_done + 1, STEPS + 1):
            if is_last and step == faults.kill_before_step:
                os.kill(os.getpid(), signal.SIGKILL)
            auxiliary[:] = np.nan if is_last and step in faults.poisoned_steps else clean
            epochs, photographs = plan.share(np.arange((step - 1) * share, step * share), rank, workers)
            note((step, photographs.tolist()))
            yield stages.score(stages.augment(stages.read(corpus, epochs, photographs)))

    def fsync(descriptor):
        if step in (faults.kill_in_checkpoint, faults.disk_full_at_checkpoint):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            if step == faults.kill_in_checkpoint:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def stop_asked():
        return is_last and step == faults.stop_asked_before_step

    try:
        with mock.patch("os.fsync", fsync):
            schedule, device = Schedule(settings, STEPS), torch.device("cpu")
            run = TrainingRun(Location.of(folder), schedule, {"auxiliary": auxiliary}, None, device, note)
            run.train(stream_from(run.progress.steps), stop_asked)
    except RetlabError as error:
        note(error)
        sys.exit(1)
    torch.distributed.destroy_process_group()
