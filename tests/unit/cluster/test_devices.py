"""GPUs that are too old or too small, played by the CPU."""

import numpy as np
import pytest
import torch

from retlab.cluster import compat
from retlab.cluster.connection import Cluster
from retlab.cluster.devices import cuda_fault, open_device
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload, own_device
from retlab.cluster.resources import Capacity, NodeType
from retlab.encoders.precision import autocast
from retlab.errors import RetlabError, UserError


@pytest.fixture
def install_gpu(monkeypatch):
    """`install_gpu(capability)` makes Ray and torch report one GPU, as a build for CUDA 13 would."""

    def install(capability):
        monkeypatch.setattr("ray.is_initialized", lambda: False)
        monkeypatch.setattr(compat, "visible_gpus", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")

    return install


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 1)])
def test_a_gpu_that_is_new_enough_is_used(install_gpu, capability):
    install_gpu(capability)
    assert cuda_fault() is None
    assert Cluster().capacity_for("auto").gpus == 1
    assert own_device("auto") == "cuda"


def test_a_gpu_that_is_too_old_leaves_the_work_to_the_cpus(install_gpu, capsys):
    install_gpu((7, 0))
    blocks = list(map_rows(Cluster(), lambda rows, device: device.type, Workload("embedding", 10, "auto"), "Embedding"))
    assert [device for _, device in blocks] == ["cpu"]
    assert "runs on CPUs" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Tesla V100 has compute capability 7\.0.*needs 7\.5"):
        open_device("cuda")


def test_a_trial_that_sees_no_gpu_keeps_those_of_its_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Cluster(Capacity((NodeType(4, 2),), local_cores=2)).capacity_for("auto").gpus == 2


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_float32_convolutions_on_a_gpu_are_not_rounded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with autocast(torch.device("cuda"), torch.float32):
        assert not torch.backends.cudnn.allow_tf32


def squares_on_a_device_that_holds(most_rows, failures):
    def work(rows, device):
        if len(rows) > most_rows:
            failures.append(len(rows))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return rows**2

    return list(map_rows(Cluster(), work, Workload("prediction", 128), "Squaring"))


def test_a_batch_is_halved_until_it_fits_and_stays_so():
    failures = []
    blocks = squares_on_a_device_that_holds(20, failures)
    np.testing.assert_array_equal(np.concatenate([squares for _, squares in blocks]), np.arange(128) ** 2)
    np.testing.assert_array_equal(np.concatenate([rows for rows, _ in blocks]), np.arange(128))
    assert failures == [64, 32]


def test_a_device_that_holds_no_photograph_says_so():
    with pytest.raises(RetlabError, match="Even one photograph"):
        squares_on_a_device_that_holds(0, [])
