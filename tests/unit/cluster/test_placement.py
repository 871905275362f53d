"""The one decision on whether work needs Ray, against the table in the manual."""

import pytest

from retlab.cluster.connection import Cluster
from retlab.cluster.placement import Workload, needs_ray
from retlab.cluster.resources import Capacity, NodeType

LAPTOP = Capacity((NodeType(8, 0),), local_cores=4)
SERVER = Capacity((NodeType(64, 0),), local_cores=32)
WITH_GPU = Capacity((NodeType(8, 1),), local_cores=4)
NODES = Capacity((NodeType(4, 0), NodeType(8, 1)))


@pytest.fixture(autouse=True)
def no_ray_yet(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)


@pytest.mark.parametrize(
    ("kind", "limit"), [("files", 2000), ("stored", 5000), ("probes", 200_000), ("embedding", 256), ("prediction", 256)]
)
def test_short_work_starts_no_ray_and_a_script_can_call_all_work_short(kind, limit, monkeypatch):
    assert not needs_ray(Cluster(SERVER), Workload(kind, limit))
    assert needs_ray(Cluster(SERVER), Workload(kind, limit + 1))
    monkeypatch.setenv("RETLAB_WITHOUT_RAY", "1")
    assert not needs_ray(Cluster(SERVER), Workload(kind, 10**7))


@pytest.mark.parametrize(
    ("capacity", "workload", "expected"),
    [
        (LAPTOP, Workload("embedding", 10**6, "auto"), False),
        (LAPTOP, Workload("protocols"), True),
        (LAPTOP, Workload("prediction", 1, short_up_to=0), True),
        (SERVER, Workload("embedding", 10**6, "mps"), False),
        (WITH_GPU, Workload("embedding", 1, "auto"), True),
        (WITH_GPU, Workload("one device", device="auto"), False),
    ],
)
def test_on_one_machine_the_hardware_decides_too(capacity, workload, expected):
    assert needs_ray(Cluster(capacity), workload) is expected


def test_a_cluster_takes_all_work_but_a_few_predictions(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    for kind in ("files", "stored", "probes", "embedding", "one device"):
        assert needs_ray(Cluster(NODES), Workload(kind))
    assert not needs_ray(Cluster(NODES), Workload("prediction", 3, "auto"))
    assert needs_ray(Cluster(NODES), Workload("prediction", 3, "cuda"))
