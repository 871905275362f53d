"""retlab as a user has it: installed from a wheel, away from the checkout, starting its own Ray."""

import contextlib
import csv
import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import matplotlib
import psutil
import pytest
from sklearn.metrics import roc_auc_score

from support import PROJECT
from support.processes import descendants, recording_proxy, running, wait_until

LOOPBACK = {"127.0.0.1", "::1"}
TINY_RUN = ["--set=train={steps: 200, batch_size: 4}", "--set=model={image_size: 32, encoder_args: {depth: 1}}"]


def sockets_of(process):
    with contextlib.suppress(psutil.Error):
        return process.net_connections()
    return []


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def addresses_of(sockets):
    return {end.ip.removeprefix("::ffff:") for socket in sockets for end in (socket.laddr, socket.raddr) if end}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=PROJECT, check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", folder / "site", *folder.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder / "site"


def as_a_user(site, home):
    home.mkdir()
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("RAY", "MLFLOW", "RETLAB", "XDG"))}
    return kept | {"HOME": str(home), "PYTHONPATH": str(site), "MPLCONFIGDIR": matplotlib.get_cachedir()}


def test_the_wheel_fits_a_model_that_finds_lesions_and_has_the_built_in_spaces(site, photographs, tmp_path):
    script = f"""
import retlab
from retlab.search.space import load_space
assert retlab.__file__.startswith({str(site)!r})
encoder = "{PROJECT}/docs/examples/my_encoder.py:GreenDetail"
retlab.fit({str(photographs)!r}, None, "study", encoder=encoder, overrides=["report.draws=100", "choose.folds=2"])
assert "loss.hmi_weight" in load_space("loss_weights_tpe").keys
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=as_a_user(site, tmp_path / "home"), check=True)
    assert "not for diagnosis" in (tmp_path / "study/report.html").read_text()
    with (tmp_path / "study/predictions.csv").open() as file:
        predictions = list(csv.DictReader(file))
    truth, risks = ([float(row[column]) for row in predictions] for column in ("truth", "risk"))
    assert len(truth) == 48
    assert roc_auc_score(truth, risks) > 0.8  # chance gives 0.5, with a deviation of 0.08


@pytest.mark.exhaustive
def test_the_wheel_repeats_the_stored_filter_search(site, tmp_path):
    stored = PROJECT / "tests/samples/format-1"
    command = [site / "bin/retlab", "tune", "filter", "--data", stored / "masked", "--recipe=demo", "--trials=1"]
    subprocess.run([*command, "--out", "search"], cwd=tmp_path, env=as_a_user(site, tmp_path / "home"), check=True)
    now, then = (json.loads((folder / "search/summary.json").read_text()) for folder in (tmp_path, stored))
    assert now["reference_score"] == pytest.approx(then["reference_score"])


def test_the_wheel_pretrains_stops_with_a_checkpoint_resumes_and_stays_on_loopback(site, photographs, tmp_path):
    home = tmp_path / "home"
    with recording_proxy() as (proxy, requests):
        environment = as_a_user(site, home) | proxy
        command = [site / "bin/retlab", "pretrain", "--recipe", "demo", "--data", photographs, *TINY_RUN]
        options, log = {"cwd": tmp_path, "env": environment}, tmp_path / "first.log"
        with running([*command, "--set=train.workers=2"], log, process_group=0, **options) as first:
            wait_until(lambda: "Starting: training on CPUs (2 x" in log.read_text(), log)
            sockets = [found for each in (first, *first.children(recursive=True)) for found in sockets_of(each)]
            os.killpg(first.pid, signal.SIGTERM)  # as `timeout` does
            assert first.wait(120) == 130
        stopped_at = re.search(r"checkpoint after step (\d+) is saved.\nStopped. The same command", log.read_text())[1]
        assert len(sockets) > 10
        assert addresses_of(sockets) <= LOOPBACK

        run = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert run.returncode == 0, run.stderr
        assert f"Resuming after step {stopped_at}: training on CPUs (1 x" in run.stderr
        assert requests == []
        with pytest.raises(urllib.error.HTTPError):  # the recorder does record
            urllib.request.urlopen(proxy["http_proxy"])
        assert len(requests) == 1

    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "retlab.json").read_text())["provenance"]["commit"] is None  # not the checkout's code
    assert str(folder / "encoder") in run.stdout
    assert len(run.stderr.splitlines()) < 12, run.stderr
    assert (tmp_path / "mlflow.db").exists()
    assert {path.name for path in home.iterdir()} <= {".cache", ".config"}


def test_the_dashboard_stays_on_loopback_asks_no_cloud_and_all_of_ray_ends_with_a_killed_job(tmp_path):
    script = "from retlab.cluster.connection import Cluster\nwith Cluster(dashboard=True) as c: c.connect(); input()"
    log = tmp_path / "dashboard.log"
    with recording_proxy() as (proxy, requests):
        options = {"env": os.environ | proxy | {"HOME": str(tmp_path)}, "stdin": subprocess.PIPE}
        with running([sys.executable, "-c", script], log, **options) as command:
            wait_until(lambda: "dashboard is at http://127.0.0.1" in log.read_text(), log)
            (server, *_) = descendants(command, "dashboard/dashboard.py")
            assert Path(server.environ()["HOME"], "ray_bootstrap_config.yaml").is_file()
            sockets = [found for child in command.children(recursive=True) for found in sockets_of(child)]
            family = command.children(recursive=True)
            assert descendants(command, "agent")
            command.kill()
            wait_until(lambda: not any(map(is_alive, family)), log, seconds=15)  # Ray's agents would live on
    assert addresses_of(sockets) <= LOOPBACK
    assert requests == []
