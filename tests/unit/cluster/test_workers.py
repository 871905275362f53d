"""The driver's rules for restarts and stops, with one worker in a thread."""

import os
import signal
import time

import pytest
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.resources import Capacity, NodeType, WorkerPlan
from retlab.errors import RetlabError
from retlab.io.storage import Location
from retlab.pipeline.workers import run_workers
from retlab.pretraining.events import Progress, Saved, Started


def run(work, folder, handle=print):
    local = Cluster(Capacity((NodeType(4, 0),), local_cores=2))
    run_workers(local, work, handle, WorkerPlan(1, False, 1, 1), Location.of(folder), max_failures=2)


def test_each_checkpoint_renews_the_allowance_of_restarts(tmp_path):
    starts = []

    def work(device, channel):
        starts.append(device)
        if len(starts) <= 5:
            channel.send(Saved(len(starts)))
        raise ConnectionError("a peer has gone")

    with pytest.raises(RetlabError, match="a peer has gone"):
        run(work, tmp_path)
    assert len(starts) == 5 + 2


def test_running_out_of_memory_is_not_tried_again(tmp_path):
    starts = []

    def work(device, channel):
        starts.append(device)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with pytest.raises(RetlabError, match=r"(?s)ran out of memory.*2.00 GiB.*train.gpu_memory"):
        run(work, tmp_path)
    assert len(starts) == 1


def test_ctrl_c_waits_for_the_checkpoint_even_when_it_is_passed_on_twice(tmp_path, capsys):
    def work(device, channel):
        channel.send(Started(Progress(), "float32"))
        while not channel.stop_asked():
            time.sleep(0.01)
        channel.send(Saved(7))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(work, tmp_path, lambda _: [os.kill(os.getpid(), signal.SIGINT) for _ in range(2)])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert "The checkpoint after step 7 is saved" in capsys.readouterr().err
