"""Starting Ray on one machine, when that goes slowly or not at all."""

import os
import subprocess
import sys

import pytest

from retlab.cluster import compat
from retlab.cluster.connection import Cluster
from retlab.errors import RetlabError

STALLED_AGENTS = """
import sys, threading

if any(word.endswith(("agent.py", "agent/main.py")) for word in sys.orig_argv[:4]):
    threading.Event().wait()
"""
JOB = """
import os, ray
from retlab.cluster.connection import Cluster

with Cluster() as cluster:
    cluster.connect()
    print(repr(ray.get(ray.remote(lambda: os.environ.get("CUDA_VISIBLE_DEVICES")).remote())))
"""


def test_ray_starts_before_its_agents_and_a_task_sees_no_gpu_that_it_did_not_reserve(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALLED_AGENTS)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    job = subprocess.run([sys.executable, "-c", JOB], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert job.stdout.strip() == b"''", job.stderr.decode()


def test_a_start_that_fails_names_the_cause_and_the_logs(monkeypatch):
    def time_out(**options):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.shutdown", lambda: None)  # other tests share a Ray in this process
    monkeypatch.setattr(compat, "init_on_loopback", time_out)
    with pytest.raises(RetlabError, match=r"(?s)timed out.*busy machine.*session_latest/logs"), Cluster() as cluster:
        cluster.connect()
