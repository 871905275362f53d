"""Ray's private parts, as retlab uses them. One of these fails when a new Ray changes one."""

import inspect
import re

import psutil
import ray
from ray._private import services
from ray._private.node import Node
from ray.autoscaler._private import commands

from retlab.cluster import compat, local_ray
from support import PROJECT


def test_no_other_file_reaches_into_ray():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray\S* import .*\b_[a-zA-Z]")
    files = (PROJECT / "platform").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["compat.py"]


def test_the_machine_is_measured_as_ray_measures_it(monkeypatch):
    assert 1 <= compat.usable_cpus() <= psutil.cpu_count()
    assert 0 < compat.system_memory() <= psutil.virtual_memory().total
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert compat.visible_gpus() == 0


def test_a_large_machine_asks_for_no_object_store_that_ray_would_refuse(monkeypatch):
    monkeypatch.setattr(compat, "system_memory", lambda: 2**40)
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: 64 * 2**20)  # Docker's default
    assert local_ray.object_store_bytes(256) == 10**10
    monkeypatch.setattr("sys.platform", "darwin")
    assert local_ray.object_store_bytes(24) == 2 * 2**30


def test_what_is_replaced_during_a_start_is_still_what_ray_calls():
    starting = inspect.getsource(Node)
    assert all(f"self.{name}(" in starting for name in ("start_api_server", "start_monitor", "start_log_monitor"))
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    before = Node.start_api_server
    with compat.without_api_server(), compat.nodes_on_loopback():
        assert Node.start_api_server is not before
    assert Node.start_api_server is before


def test_the_autoscalers_process_still_names_its_file():
    source = inspect.getsource(services.start_monitor)
    assert all(word in source for word in ('"monitor.py"', "--logs-dir=", "--autoscaling-config="))
    assert "~/ray_bootstrap_config.yaml" in inspect.getsource(commands)


def test_a_running_ray_answers(cluster):
    assert compat.head_node()["NodeID"] == ray.get_runtime_context().get_node_id()
    assert compat.autoscaler_config() is None  # a local Ray has no monitor
    compat.keep_ray_data_statistics_here()
    assert compat.file_rendezvous("gloo").backend_cls().share_cuda_visible_devices
