"""retlab as a user has it: installed from a wheel, away from the checkout, starting its own Ray."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from support import PROJECT
from support.processes import recording_proxy


def test_the_wheel_pretrains_and_sends_nothing(photographs, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    home.mkdir()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PROJECT, check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    users = {key: value for key, value in os.environ.items() if not key.startswith(("RAY", "MLFLOW", "RETLAB", "XDG"))}
    with recording_proxy() as (proxy, requests):
        environment = users | proxy | {"HOME": str(home), "PYTHONPATH": str(site)}
        command = [site / "bin/retlab", "pretrain", "--recipe", "demo", "--data", photographs, "--set", "train.steps=4"]
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stderr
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
