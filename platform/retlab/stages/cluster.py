"""Joining a Ray cluster, or starting a local Ray that contacts no other host."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

import retlab
from retlab.errors import RetlabError, StorageError, UserError, first_line
from retlab.reports.terminal import say
from retlab.stages.resources import Capacity, NodeType

OBJECT_STORE_BYTES_PER_CPU = 256 * 2**20
# Ray's CPUs are slots, not cores. Training workers hold theirs while they wait for data, so a local node has spares.
SLOTS_PER_CORE = 2


class Cluster(contextlib.ExitStack):
    """Connects on first need, so that mistakes and finished work cost no start-up. Stops only what it started."""

    def __init__(self, capacity: Capacity | None = None, dashboard: bool = False) -> None:
        """A Ray worker can't see the machine's GPUs, so it is given its driver's `capacity`."""
        super().__init__()
        self._capacity, self._dashboard = capacity, dashboard

    def connect(self) -> None:
        if not ray.is_initialized():
            self.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if os.environ.get("RAY_ADDRESS"):
                _join(os.environ["RAY_ADDRESS"])
            else:
                self._start_local()
            if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack dump
        quieten_ray()

    def is_local(self) -> bool:
        """Whether this is retlab's own Ray on one machine, started or not."""
        return self.capacity().local_cores is not None

    def running(self) -> Capacity:
        """The nodes that are up now."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return Capacity(tuple(NodeType(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes))

    def capacity(self) -> Capacity:
        """What a job can count on, with the nodes that an autoscaler may add."""
        if self._capacity:
            return self._capacity
        if ray.is_initialized() or os.environ.get("RAY_ADDRESS"):
            self.connect()
        if not ray.is_initialized() or "retlab_cores" in ray.nodes()[0]["Resources"]:
            self._capacity = _local_capacity()
            return self._capacity
        running = self.running()
        config = ray._private.state.state.get_cluster_config()
        groups = config.node_group_configs if config else []
        planned = Capacity(
            tuple(
                NodeType(int(group.resources.get("CPU", 0)), int(group.resources.get("GPU", 0)), group.max_count)
                for group in groups
                if group.max_count > 0
            )
        )
        return planned if planned.cpus > running.cpus or planned.gpus > running.gpus else running

    def _start_local(self) -> None:
        # Ray's head asks the cloud metadata addresses where it is, unless its home holds this file.
        home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="retlab-ray-")))
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        if "RAY_AUTH_TOKEN" not in os.environ and "RAY_AUTH_TOKEN_PATH" not in os.environ:
            # It stays set: Ray's client keeps the first token that it reads for the life of the process.
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        capacity = _local_capacity()
        for_workers = {"HOME": str(Path.home())}
        for_ray = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on loopback, on Linux too
            # Ray warns at four times this many processes, which two trials of a search reach on a laptop.
            "RAY_worker_maximum_startup_concurrency": str(2 * capacity.cpus),
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        if (source_root := Path(retlab.__file__).parents[1]).name == "platform":  # a checkout, perhaps not installed
            for_ray["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source_root), os.environ.get("PYTHONPATH")]))
        constants = ray._private.ray_constants  # this process read that variable when it imported Ray
        self.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = False
        # One machine is no spot instance, and the watcher is another process to start for each run.
        self.enter_context(environment({"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}))
        with environment(for_ray), _outside_our_process_group():
            started = ray.init(
                address="local",
                num_cpus=capacity.cpus,
                num_gpus=capacity.gpus,
                resources={"retlab_cores": capacity.cores},
                object_store_memory=_object_store_bytes(capacity.cpus),
                include_dashboard=self._dashboard,
                dashboard_host="127.0.0.1",
                runtime_env={"env_vars": for_workers},
                log_to_driver=False,
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
            )
        if self._dashboard:
            token = os.environ.get("RAY_AUTH_TOKEN_PATH", home / "token")  # only this user can enter that home
            (home / "token").write_text(os.environ.get("RAY_AUTH_TOKEN", ""))
            say(f"Ray's dashboard is at http://{started.dashboard_url} while this runs. Its token is in {token}")


def quieten_ray() -> None:
    """Ray's own logs stay in its log folder."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no named form yet


def keep_ray_data_statistics_here() -> None:
    """Their actor lives on the node that first needs it. That would be a training worker's, which may be lost."""
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Raise a RetlabError from a Ray task as itself, without Ray's wrapping."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        cause: BaseException | None = error.cause
        while cause is not None and type(cause) not in (RetlabError, StorageError, UserError):
            cause = getattr(cause, "cause", None) or cause.__cause__
        if cause is None:
            raise
        raise cause from None


@contextlib.contextmanager
def _outside_our_process_group() -> Iterator[None]:
    """A SIGTERM for the whole group, as `timeout` sends, would end Ray before a checkpoint could be saved."""
    services: Any = ray._private.services
    start = services.ConsolePopen
    if sys.platform == "linux":  # where the kernel ends Ray's processes with this one
        services.ConsolePopen = functools.partial(start, process_group=0)
    try:
        yield
    finally:
        services.ConsolePopen = start


def _join(address: str) -> None:
    # Workers get this very package, not whichever version their node has installed.
    package = {"py_modules": [str(Path(retlab.__file__).parent)], "excludes": ["__pycache__"]}
    try:
        # Ray's core would print false alarms, such as one for each actor that may restart. Real faults are raised.
        with environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1", "RAY_BACKEND_LOG_LEVEL": "fatal"}):
            ray.init(address, runtime_env=package, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Can't join the Ray cluster at RAY_ADDRESS={address.rpartition('@')[2]}: {first_line(error)}\n"
            "Use `ray job submit` for a remote cluster, or unset RAY_ADDRESS to run on this machine."
        ) from error


def _local_capacity() -> Capacity:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = max(1, min(allowed, int(get_num_cpus(override_docker_cpu_warning=True))))
    gpus = Nvidia.get_current_node_num_accelerators()
    if (visible := Nvidia.get_current_process_visible_accelerator_ids()) is not None:
        gpus = min(gpus, len([device for device in visible if device != "-1"]))
    return Capacity((NodeType(max(4, SLOTS_PER_CORE * cores), gpus),), local_cores=cores)


def _object_store_bytes(cpus: int) -> int:
    from ray._common.utils import get_system_memory

    return int(min(OBJECT_STORE_BYTES_PER_CPU * cpus, get_system_memory() // 5))


@contextlib.contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
