import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from retlab.cluster.resources import Capacity, NodeType, WorkerPlan, plan_training, plan_trials, with_autoscaler
from retlab.config.settings import TrainSettings
from retlab.errors import UserError

HEAD, GPU_NODE = NodeType(4, 0), NodeType(48, 4)
CONFIG = {
    "max_workers": 5,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 4}},
        "cpu": {"resources": {"CPU": 32}, "max_workers": 3},
        "gpu": {"resources": {"CPU": 48, "GPU": 4}, "max_workers": 4},
    },
}


def test_two_workers_on_two_cpus_would_starve_ray_data():
    with pytest.raises(UserError, match=r"(?s)needs 3 CPUs.*There are 2 CPUs"):
        plan_training(TrainSettings(workers=2), Capacity((NodeType(2, 0),)))


def test_a_local_machine_gives_its_cores_to_the_workers():
    laptop = Capacity((NodeType(4, 0),), local_cores=2)
    assert plan_training(TrainSettings(), laptop) == WorkerPlan(1, False, 2, 1)
    assert plan_training(TrainSettings(workers=2), laptop) == WorkerPlan(2, False, 1, 1)
    with pytest.raises(UserError, match="0 GPUs"):
        plan_training(TrainSettings(device="cuda"), laptop)


def test_gpus_that_the_autoscaler_can_add_count():
    cloud = with_autoscaler([HEAD], CONFIG)
    assert plan_training(TrainSettings(), cloud) == WorkerPlan(16, True, 1, 12)
    with pytest.raises(UserError, match="32 GPUs"):
        plan_training(TrainSettings(workers=32), cloud)


@pytest.mark.parametrize("started", range(5))
def test_the_largest_cluster_is_the_same_however_many_nodes_are_up(started):
    cloud = with_autoscaler([HEAD, *[GPU_NODE] * started], CONFIG)
    assert (cloud.cpus, cloud.gpus) == (4 + 4 * 48 + 32, 16)


def test_no_gpu_node_is_started_for_its_cpus():
    cloud = with_autoscaler([HEAD], CONFIG)
    assert [cloud.for_gpus(wanted).gpus for wanted in (0, 1, 4, 5, 99)] == [0, 4, 4, 8, 16]
    assert plan_training(TrainSettings(device="cpu"), cloud).cpus_per_worker == 32
    assert plan_training(TrainSettings(batch_size=16), cloud).gpus == 4


def test_behind_an_unseen_autoscaler_cuda_asks_for_gpus_and_a_fixed_cluster_refuses():
    train = TrainSettings(device="cuda", workers=8)
    assert plan_training(train, with_autoscaler([NodeType(0, 0)], None)).gpus == 8
    with pytest.raises(UserError, match="0 GPUs in the cluster"):
        plan_training(train, with_autoscaler([HEAD], {}))


def test_a_rehearsal_reserves_gpus_and_says_that_the_cpu_computes(monkeypatch):
    plan = plan_training(TrainSettings(workers=2), Capacity((GPU_NODE,)))
    assert (plan.device, str(plan)) == ("cuda", "2 GPUs")
    monkeypatch.setenv("RETLAB_REHEARSE_GPUS", "1")
    assert (plan.device, plan.bundles()[0]["GPU"]) == ("cpu", 1)
    assert "rehearsal with 2 GPUs reserved" in str(plan)


def test_mps_is_one_worker_on_one_machine():
    mac = Capacity((NodeType(16, 0),), local_cores=8)
    assert plan_training(TrainSettings(device="mps"), mac).device == "mps"
    with pytest.raises(UserError, match="not on a cluster"):
        plan_training(TrainSettings(device="mps"), Capacity((HEAD,)))


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=1, max_size=4), st.integers(1, 4))
def test_an_accepted_plan_fits_and_leaves_a_cpu_for_data(nodes, workers):
    try:
        plan = plan_training(TrainSettings(workers=workers), Capacity(tuple(NodeType(*node) for node in nodes)))
    except UserError:
        return
    free = [list(node) for node in nodes]
    for _ in range(workers):
        node = next(node for node in free if node[0] >= plan.cpus_per_worker and node[1] >= plan.use_gpu)
        node[:] = node[0] - plan.cpus_per_worker, node[1] - plan.use_gpu
    assert sum(cpus for cpus, _ in free) >= 1


@given(st.integers(3, 64), st.integers(0, 4), st.integers(1, 4), st.integers(1, 2))
def test_trials_together_leave_each_worker_a_cpu_for_ray_data(cpus, gpus, nodes, workers):
    capacity = Capacity((NodeType(cpus, gpus, nodes),))
    assume(not gpus or gpus * nodes >= workers)
    at_once, plan = plan_trials(TrainSettings(workers=workers), capacity, 8)
    assert at_once * workers <= capacity.room_for(plan.cpus_per_worker, int(plan.use_gpu))
    assert at_once == 1 or at_once * workers * (plan.cpus_per_worker + plan.data_tasks) <= capacity.cpus
    assert plan.data_tasks >= 1
