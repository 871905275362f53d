"""`ray job submit` against a head that `ray start` runs, with token authentication on."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import retlab
from retlab import tracking
from retlab.data.synthetic import synthetic_eye
from retlab.io.storage import Location
from retlab.search.dice import VERSIONS
from retlab.search.journal import Journal
from support import PROJECT, free_port
from support.processes import running, wait_until


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """Yields the head's home, which holds the project, and a function that submits a job."""
    home = tmp_path_factory.mktemp("head")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # stops Ray's cloud metadata look-up
    for part in ("jobs", "platform", "tune_spaces"):
        shutil.copytree(PROJECT / part, home / "project" / part, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(PROJECT / ".rayignore", home / "project")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_AUTH", "RETLAB"))}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only
    environment |= {"RAY_enable_worker_prestart": "0", "RAY_worker_niceness": "0"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["ray", "get-auth-token", "--generate"], env=environment, check=True, capture_output=True)
    dashboard, log = free_port(), home / "ray.log"

    def submit(*arguments):
        client = environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        command = ["ray", "job", "submit", *map(str, arguments)]
        return subprocess.run(command, cwd=home / "project", env=client, capture_output=True, text=True, timeout=600)

    with tempfile.TemporaryDirectory() as sockets:  # their paths must be short
        start = f"ray start --head --block --num-cpus 2 --node-ip-address 127.0.0.1 --port {free_port()}"
        start += f" --dashboard-port {dashboard} --dashboard-agent-listen-port {free_port()} --temp-dir {sockets}"
        start += " --min-worker-port 0 --max-worker-port 0 --object-store-memory 500000000"
        with running(start.split(), log, cwd=home / "project", env=environment | {"PYTHONUNBUFFERED": "1"}):
            wait_until(lambda: "Ray runtime started" in log.read_text(), log)
            yield home, submit


@pytest.mark.exhaustive
def test_the_literal_command_runs_the_demo(head):
    home, submit = head
    job = submit("jobs/pretrain.py")
    assert job.returncode == 0, job.stdout
    (summary,) = (json.loads(path.read_text()) for path in home.glob("project/runs/demo-*/summary.json"))
    assert summary["synthetic"]
    assert summary["last_metrics"]["mi/hmi"] > 0.3
    assert "on synthetic validation data" in job.stdout


def test_a_run_takes_a_users_objective_which_is_uploaded(head, dataset, tmp_path):
    home, submit = head
    shutil.copy(PROJECT / "docs/examples/my_objective.py", home / "project")
    settings = ["loss.custom.contrast.objective=my_objective:Contrast", "train.steps=4", "train.batch_size=8"]
    command = ["jobs/pretrain.py", "--recipe", "demo", "--data", dataset, "--out", tmp_path / "run"]
    job = submit("--working-dir", ".", "--", *command, *(f"--set={setting}" for setting in settings))
    assert job.returncode == 0, job.stdout
    assert json.loads((tmp_path / "run/summary.json").read_text())["last_metrics"]["loss/contrast"] > 0


def test_a_search_that_is_killed_halfway_ends_with_the_asked_number_of_trials(head, cluster, tmp_path):
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
    for seed in range(9):
        eye = synthetic_eye(seed, 96, lesions=8)
        eye.image.save(tmp_path / f"photos/{seed}.png")
        Image.fromarray(eye.lesion_mask & (seed > 0)).save(tmp_path / f"masks/{seed}.png")
    data, out = retlab.prepare(tmp_path / "photos", tmp_path / "data", masks=tmp_path / "masks").out, tmp_path / "out"
    home, submit = head
    command = ["--", "jobs/tune.py", "tune_spaces/filter.yaml", "--data", data, "--out", out, "--trials", 40]
    command += ["--recipe", "demo"]

    def trials():
        return Journal(Location.of(out / "journal")).trials

    submit("--no-wait", *command)
    wait_until(lambda: len(trials()) >= 15, home / "ray.log")
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if str(out) in process.cmdline():
                process.kill()
    before = trials()
    assert len(before) < 40

    job = submit(*command)
    assert job.returncode == 0, job.stdout
    assert "40 trials: 40 finished" in job.stdout
    assert "1 with an empty mask" in job.stdout
    after = trials()
    assert all(old == new for old, new in zip(before, after, strict=False) if old.state == "finished")
    summary = json.loads((out / "summary.json").read_text())
    assert summary["best_score"] > summary["reference_score"] == pytest.approx(after[0].score)
    assert [(row["view"], row["patients"]) for row in summary["held_out"]] == [(name, 3) for name in VERSIONS]
    assert len(tracking.Tracker("retlab").children(summary["mlflow_run_id"])) == 40
    events = EventAccumulator(str(out / "tensorboard/trial-00039")).Reload()
    assert events.Scalars("dice")[0].value == pytest.approx(after[39].score)
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


@pytest.mark.exhaustive
def test_a_job_that_can_never_fit_fails_with_numbers(head):
    job = head[1]("--", "jobs/pretrain.py", "--set", "train.workers=2", "--out", "runs/too-large")
    assert job.returncode != 0
    assert "needs 3 CPUs" in job.stdout
    assert "There are 2 CPUs" in job.stdout
