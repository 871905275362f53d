"""Every use of Ray's private parts. tests/integration/test_compat.py fails when a new Ray changes one."""

from __future__ import annotations

import contextlib
import functools
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

HEAD_RESOURCE = "node:__internal_head__"
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "runtime_env_agent_port", "dashboard_agent_listen_port")


def usable_cpus() -> int:
    """Within a container's limit."""
    return int(ray._private.utils.get_num_cpus(override_docker_cpu_warning=True))


def visible_gpus() -> int:
    """As Ray counts them, through NVML."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    gpus, visible = Nvidia.get_current_node_num_accelerators(), Nvidia.get_current_process_visible_accelerator_ids()
    return int(gpus if visible is None else min(gpus, len([device for device in visible if device != "-1"])))


def system_memory() -> int:
    return int(ray._common.utils.get_system_memory())


def largest_object_store() -> int:
    """Ray refuses to start with more."""
    limits = ray._private.ray_constants
    if sys.platform == "darwin":
        return int(limits.MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT)
    in_memory = ray._private.utils.get_shared_memory_bytes() * 9 // 10 if sys.platform == "linux" else 0
    return int(max(in_memory, limits.REQUIRE_SHM_SIZE_THRESHOLD))


def autoscaler_config() -> dict[str, Any] | None:
    """In `cluster.yaml`'s form. Empty for a cluster of fixed size, and None if an autoscaler may run out of sight."""
    if managed := ray._private.state.state.get_cluster_config():  # no open-source autoscaler fills this
        types = {
            group.name: {"resources": dict(group.resources), "max_workers": max(0, group.max_count)}
            for group in managed.node_group_configs
        }
        return {"available_node_types": types}
    session = ray.get_runtime_context().get_session_name()
    if ray.get_runtime_context().get_node_id() == head_node()["NodeID"]:
        return monitor_config(session)
    return ray.get(ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(monitor_config).remote(session))


def head_node() -> dict[str, Any]:
    return dict(next(node for node in ray.nodes() if node["Alive"] and HEAD_RESOURCE in node["Resources"]))


def monitor_config(session: str) -> dict[str, Any] | None:
    """The autoscaler tells nobody its node types, but its process on the head names the file that it reads."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        options = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_monitor = any(Path(word).name == "monitor.py" for word in words)
        if is_monitor and session in options.get("--logs-dir", ""):
            if not (name := options.get("--autoscaling-config")):
                return {}
            with contextlib.suppress(OSError, psutil.Error):
                name = process.environ()["HOME"] + name[1:] if name.startswith("~/") else name
                return dict(yaml.safe_load(Path(process.cwd(), name).read_bytes()))
    return None


def worker_log(process: str) -> Path | None:
    """The standard error of the worker with this process id, if it ran on this node."""
    node: Any = ray._private.worker.global_worker.node
    return next(Path(node.get_logs_dir_path()).glob(f"worker-*-{process}.err"), None)


def keep_ray_data_statistics_here() -> None:
    """Their actor lives on the node that first needs it. That would be a training worker's, which may be lost."""
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()


def nodes_on_loopback() -> contextlib.AbstractContextManager[None]:
    """Ray read this from the environment when it was imported."""
    return _replaced(ray._private.ray_constants, ENABLE_RAY_CLUSTER=False)


def without_api_server() -> contextlib.AbstractContextManager[None]:
    """For `ray.init`. Nor are the two monitors that feed a dashboard started."""
    unneeded = ("start_api_server", "start_monitor", "start_log_monitor")
    return _replaced(ray._private.node.Node, **dict.fromkeys(unneeded, lambda *_, **__: None))


def api_server_within(context: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """For `ray.init`: the API server alone is started under this decorator."""
    node = ray._private.node.Node
    return _replaced(node, start_api_server=context(node.start_api_server))


def processes_in_group(group: int) -> contextlib.AbstractContextManager[None]:
    """For `ray.init`."""
    services = ray._private.services
    return _replaced(services, ConsolePopen=functools.partial(services.ConsolePopen, process_group=group))


def init_on_loopback(**options: Any) -> Any:
    return ray.init(address="local", _node_ip_address="127.0.0.1", **options)


def without_waiting_for_agents() -> contextlib.AbstractContextManager[None]:
    """For `ray.init`: the ports of Ray's two agents are chosen beforehand.

    Left to choose, the agents have 15 seconds to report them, or the node aborts. A busy machine takes longer.
    """
    start_raylet = ray._private.node.Node.start_raylet
    core: Any = ray._raylet

    def start_with_known_ports(node: Any, *arguments: Any, **options: Any) -> None:
        for name in AGENT_PORTS:
            setattr(node._ray_params, name, _reserved_port())
        # The raylet is told the others, and reads this one from a file.
        name, port = core.DASHBOARD_AGENT_LISTEN_PORT_NAME, node.dashboard_agent_listen_port
        core.persist_port(node.get_session_dir_path(), node.node_id, name, port)
        start_raylet(node, *arguments, **options)

    return _replaced(ray._private.node.Node, start_raylet=start_with_known_ports)


def default_logs_folder() -> Path:
    """Of the Ray that was last started on this machine."""
    return Path(ray._common.utils.get_default_ray_temp_dir(), "session_latest/logs")


def _reserved_port() -> int:
    """A free port. A connection has just closed on it, so for a minute only a server that asks for it gets it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        connection, _ = server.accept()
        connection.close()
        return int(server.getsockname()[1])


def file_rendezvous(backend: str) -> Any:
    """A `TorchConfig` for one machine. torch's usual rendezvous listens on every interface and asks the DNS server."""
    import torch.distributed as dist
    from ray.train import get_context
    from ray.train.torch.config import TorchConfig, _set_torch_distributed_env_vars, _TorchBackend

    def join(address: str) -> None:
        _set_torch_distributed_env_vars()
        rank, workers = get_context().get_world_rank(), get_context().get_world_size()
        dist.init_process_group(backend, address, rank=rank, world_size=workers)

    class Rendezvous(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            self.folder = tempfile.TemporaryDirectory(prefix="retlab-ranks-")  # a new one after each restart
            worker_group.execute(join, f"file://{self.folder.name}/ranks")

        def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
            super().on_shutdown(worker_group, backend_config)
            self.folder.cleanup()

    class Config(TorchConfig):
        backend_cls = Rendezvous

    return Config(backend)


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))  # fails if a newer Ray has renamed it
            setattr(owner, name, value)
        yield
