"""Ray on one machine: on loopback, with a token, contacting no other host, and with no process that isn't needed."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import ray

import retlab
from retlab.cluster import compat
from retlab.cluster.resources import Capacity, NodeType
from retlab.errors import RetlabError, first_line
from retlab.reports.terminal import say

OBJECT_STORE_BYTES_PER_CPU = 256 * 2**20
# Ray's CPUs are slots, not cores. Training workers hold theirs while they wait for data, so a local node has spares.
SLOTS_PER_CORE = 2
START_SECONDS = 300  # for each of Ray's processes. Its own limits, of 30 to 60, are too short for a busy machine
HIDE_UNRESERVED_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}  # or a task that reserved no GPU sees them all
LOCAL_MARK = "retlab_cores"  # a resource that only this kind of node has


def start_local_ray(until: contextlib.ExitStack, dashboard: bool) -> None:
    if "RAY_AUTH_TOKEN" not in os.environ and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # It stays set: Ray's client keeps the first token that it reads for the life of the process.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    capacity = local_capacity()
    for_ray = HIDE_UNRESERVED_GPUS | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on loopback, on Linux too
        # Ray warns at four times this many processes, which two trials of a search reach on a laptop.
        "RAY_worker_maximum_startup_concurrency": str(2 * capacity.cpus),
        "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
        "RAY_agent_register_timeout_ms": str(1000 * START_SECONDS),
        "RAY_worker_register_timeout_seconds": str(START_SECONDS),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if (source_root := Path(retlab.__file__).parents[1]).name == "platform":  # a checkout, perhaps not installed
        for_ray["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source_root), os.environ.get("PYTHONPATH")]))
    until.enter_context(compat.nodes_on_loopback())
    until.enter_context(compat.without_waiting_for_agents())
    # One machine is no spot instance, and the watcher is another process to start for each run.
    until.enter_context(environment({"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}))
    home = Path(until.enter_context(tempfile.TemporaryDirectory(prefix="retlab-ray-")))
    in_own_group = _own_process_group(until)
    until.callback(ray.shutdown)
    with environment(for_ray), in_own_group, _head_processes(home, dashboard), _explained_start():
        started = compat.init_on_loopback(
            num_cpus=capacity.cpus,
            num_gpus=capacity.gpus,
            resources={LOCAL_MARK: capacity.cores},
            object_store_memory=object_store_bytes(capacity.cpus),
            include_dashboard=dashboard,
            dashboard_host="127.0.0.1",
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    if dashboard:
        token = os.environ.get("RAY_AUTH_TOKEN_PATH", home / "token")  # only this user can enter that home
        (home / "token").write_text(os.environ.get("RAY_AUTH_TOKEN", ""))
        say(f"Ray's dashboard is at http://{started.dashboard_url} while this runs. Its token is in {token}")


def local_capacity() -> Capacity:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = max(1, min(allowed, compat.usable_cpus()))
    return Capacity((NodeType(max(4, SLOTS_PER_CORE * cores), compat.visible_gpus()),), local_cores=cores)


def object_store_bytes(cpus: int) -> int:
    return min(OBJECT_STORE_BYTES_PER_CPU * cpus, compat.system_memory() // 5, compat.largest_object_store())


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


@contextlib.contextmanager
def _explained_start() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises a bare Exception for a timeout
        raise RetlabError(
            f"Ray didn't start on this machine: {first_line(error)}\n"
            "The usual causes are a very busy machine and a full disk. Repeat the command.\n"
            f"Ray's logs are in {compat.default_logs_folder()}"
        ) from error


def _head_processes(home: Path, dashboard: bool) -> contextlib.AbstractContextManager[None]:
    """Ray's API server asks the cloud metadata addresses where it is, unless its home holds a cluster's config.

    So it gets such a home. Without a dashboard it isn't started at all.
    """
    if not dashboard:
        return compat.without_api_server()
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    user_packages = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
    return compat.api_server_within(environment({"HOME": str(home), "PYTHONUSERBASE": user_packages}))


def _own_process_group(until: contextlib.ExitStack) -> contextlib.AbstractContextManager[None]:
    """In ours, a SIGTERM for the whole group, as `timeout` sends, would end Ray before a checkpoint could be saved.

    The group's leader ends it once our pipe closes, however we end. Ray's two agents would outlive a killed job.
    """
    if sys.platform != "linux":  # elsewhere, it is by their group that Ray's processes end with this one
        return contextlib.nullcontext()
    leader = subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
    return compat.processes_in_group(until.enter_context(leader).pid)
