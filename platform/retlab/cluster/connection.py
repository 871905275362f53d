"""Joining a Ray cluster, or starting a local Ray that contacts no other host."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

import retlab
from retlab.cluster import compat
from retlab.cluster.devices import cuda_fault, is_rehearsal
from retlab.cluster.local_ray import HIDE_UNRESERVED_GPUS, LOCAL_MARK, environment, local_capacity, start_local_ray
from retlab.cluster.resources import Capacity, NodeType, with_autoscaler
from retlab.config.common import ClusterSettings
from retlab.config.section import Device
from retlab.errors import RetlabError, UserError, first_line
from retlab.reports.terminal import warn

_warn_once = functools.cache(warn)


class Cluster(contextlib.ExitStack):
    """A job's connection to Ray: to the cluster at RAY_ADDRESS, or else to a local Ray of its own.

    It connects on first need, so that mistakes and finished work cost no start-up. It stops only what it started.
    """

    def __init__(
        self, capacity: Capacity | None = None, dashboard: bool = False, settings: ClusterSettings | None = None
    ) -> None:
        """A Ray worker can't see the machine's GPUs, so it is given its driver's `capacity`."""
        super().__init__()
        self._capacity, self._dashboard = capacity, dashboard
        self._sees_gpus = capacity is None
        self.settings = settings or ClusterSettings()

    def connect(self) -> None:
        if not ray.is_initialized():
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if os.environ.get("RAY_ADDRESS"):
                self.callback(ray.shutdown)
                _join(os.environ["RAY_ADDRESS"])
            else:
                start_local_ray(self, self._dashboard)
            if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack dump
        quieten_ray()

    def has_ray(self) -> bool:
        """Whether a Ray is running in this process, or RAY_ADDRESS names one."""
        return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))

    def is_local(self) -> bool:
        """Whether this is retlab's own Ray on one machine, started or not."""
        return self.capacity().local_cores is not None

    def running(self) -> Capacity:
        """The nodes that are up now, the head first."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return Capacity(tuple(map(NodeType.of, sorted(nodes, key=lambda node: compat.HEAD_RESOURCE not in node))))

    def capacity(self) -> Capacity:
        """What a job can count on, with the nodes that an autoscaler may add."""
        if self._capacity:
            return self._capacity
        if self.has_ray():
            self.connect()
        if not ray.is_initialized() or LOCAL_MARK in ray.nodes()[0]["Resources"]:
            self._capacity = local_capacity()
            return self._capacity
        return with_autoscaler(self.running().nodes, self._autoscaler_config)

    def capacity_for(self, device: Device) -> Capacity:
        """The same, less this machine's GPUs if torch can't use them. Falling back to CPUs is always said."""
        capacity = self.capacity()
        if device == "auto" and capacity.open_ended and not capacity.gpus:
            _warn_once("No GPU is up, so this runs on CPUs. If an autoscaler can add GPUs, set the device to cuda.")
        has_own_gpus = self._sees_gpus and capacity.local_cores and capacity.gpus and not is_rehearsal()
        if device == "auto" and has_own_gpus and (why := cuda_fault()):
            warn(f"This runs on CPUs, since torch can't use this machine's GPU: {why}.")
            self._capacity = capacity = replace(capacity, nodes=(NodeType(capacity.cpus, 0),))
        return capacity

    @functools.cached_property
    def _autoscaler_config(self) -> dict[str, Any] | None:
        return compat.autoscaler_config()


def quieten_ray() -> None:
    """Ray's own logs stay in its log folder."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.raise_original_map_exception = True  # Ray Data's wrapper would lose the cause
    context.print_on_execution_start = False
    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no named form yet


def limit_ray_data(dataset: Any, cpus: int, gpus: int = 0) -> None:
    """Otherwise a busy dataset asks the autoscaler for one more node of each kind, GPU nodes too."""
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=cpus, gpu=gpus)


@contextlib.contextmanager
def explained_failures(wrapper: type[Exception] = ray.exceptions.RayTaskError) -> Iterator[None]:
    """Raise a RetlabError as itself, without the `wrapper` that Ray has put around it."""
    try:
        yield
    except wrapper as error:
        cause: BaseException | None = error
        while cause is not None and (isinstance(cause, ray.exceptions.RayError) or not isinstance(cause, RetlabError)):
            cause = getattr(cause, "cause", None) or cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise cause from None


def _join(address: str) -> None:
    # Workers get this very package, not whichever version their node has installed.
    package = {"py_modules": [str(Path(retlab.__file__).parent)], "excludes": ["__pycache__"]}
    runtime_env = package | {"env_vars": HIDE_UNRESERVED_GPUS}
    try:
        with environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
            ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Can't join the Ray cluster at RAY_ADDRESS={address.rpartition('@')[2]}: {first_line(error)}\n"
            "Use `ray job submit` for a remote cluster, or unset RAY_ADDRESS to run on this machine."
        ) from error
