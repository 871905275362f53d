"""Jobs on two nodes without GPUs, through `ray job submit`, while their processes and servers are killed."""

import re
import time

import pytest

from retlab.data.synthetic import write_synthetic_photographs
from retlab.io.storage import Location
from support.cluster_runs import DATA, STEPS, SWITCH, checkpoint, pretrain, tracked, weights
from support.processes import kill_family, wait_until
from support.site import BUCKET, Site

pytestmark = pytest.mark.exhaustive
KILLS = ["worker", "node", "job"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site() as site, pytest.MonkeyPatch.context() as patch:
        site.start(tmp_path_factory.mktemp("site"))
        trainer = site.folder / "project/platform/retlab/pretraining/trainer.py"
        trainer.write_text(trainer.read_text().replace("optimizer/head_lr", "optimizer/edited"))
        for name, value in site.variables.items():
            patch.setenv(name, value)
        write_synthetic_photographs(Location.of(f"{BUCKET}/photos"), 96, size=64, held_out=True)
        yield site


@pytest.fixture(scope="module")
def prepared(site):
    return site.submit("prepare", f"{BUCKET}/photos", "--out", DATA).output()


@pytest.fixture(scope="module")
def undisturbed(site, prepared):
    pretrain(site, "undisturbed", "train.workers=2").output()
    return Location.of(f"{BUCKET}/undisturbed")


@pytest.mark.parametrize("turn", range(3))
def test_kills_and_an_mlflow_outage_change_neither_the_weights_nor_the_curves(site, undisturbed, turn):
    name = f"disturbed{turn}"
    moments = {
        "mid-epoch": site.s3.trap(checkpoint(name, 10), "checkpoints"),
        "at the switch": site.s3.trap(checkpoint(name, SWITCH), "checkpoints"),
        "in a write": site.s3.trap(checkpoint(name, 40), further_bytes=100_000, cut=True),
    }
    jobs = [pretrain(site, name, "train.workers=2")]
    for (moment, trap), victim in zip(moments.items(), KILLS[turn:] + KILLS[:turn], strict=True):
        jobs[-1].reach(trap)
        workers = site.training_workers()
        if moment == "mid-epoch":
            site.mlflow.close()
            trap.released.set()
            time.sleep(0.2)
        if victim == "worker":
            workers[0][0].kill()
        elif victim == "node":
            kill_family(workers[0][1])
            site.add_worker_node()
        else:
            jobs[-1].kill()
            jobs.append(pretrain(site, name, "train.workers=2"))
        wait_until(lambda workers=workers: not any(worker.is_running() for worker, _ in workers), jobs[-1].log)
        if moment == "in a write":
            site.mlflow.open()
        trap.released.set()
    jobs[-1].output()

    said = "".join(job.log.read_text() for job in jobs)
    assert re.findall(r"Resuming after step (\d+)", said) == ["10", "20", "30"]
    assert "is down" in said
    assert weights(name) == weights("undisturbed")
    assert tracked(name) == tracked("undisturbed")
    assert [step for step, _ in tracked(name)[1]] == list(range(1, STEPS + 1))
    assert Location.of(f"{BUCKET}/{name}/checkpoints").names() == [f"step-{n:09d}.safetensors" for n in (40, 50)]


def test_a_run_outlasts_a_rival_a_stop_a_dead_store_and_a_damaged_checkpoint(site, undisturbed):
    # A trap holds a job only until its request times out, so the rival and the stop get one each.
    first, trap = (site.s3.trap(checkpoint("troubled", step), "checkpoints") for step in (10, 20))
    job = pretrain(site, "troubled", "train.workers=2")
    job.reach(first)
    assert "Another job is writing" in pretrain(site, "troubled", "train.workers=2").output(succeeds=False)
    first.released.set()
    job.reach(trap)
    job.stop()
    wait_until(lambda: "Stopping after this step" in job.log.read_text(), job.log)
    trap.released.set()
    stopped_at = re.search(r"The checkpoint after step (\d+) is saved", job.output())[1]

    trap = site.s3.trap(checkpoint("troubled", 40), further_bytes=100_000)
    job = pretrain(site, "troubled", "train.workers=2")
    job.reach(trap)
    site.s3.close()
    trap.released.set()
    said = job.output(succeeds=False)
    site.s3.open()
    assert f"Resuming after step {stopped_at}" in said
    assert "the object store doesn't answer" in said

    newest = Location.of(f"{BUCKET}/troubled/checkpoints/step-000000030.safetensors")
    newest.write_bytes(newest.read_bytes()[:-1000])
    assert f"Going back to step {stopped_at}" in pretrain(site, "troubled", "train.workers=2").output()
    assert weights("troubled") == weights("undisturbed")
    assert tracked("troubled") == tracked("undisturbed")


def test_the_workers_run_the_uploaded_package_and_not_the_installed_one(undisturbed):
    assert "optimizer/edited" in (undisturbed / "summary.json").read_json()["last_metrics"]


def test_a_folder_on_one_nodes_own_disk_is_refused_with_the_remedy(site, prepared):
    if not site.has_own_disks:
        pytest.skip("giving each node its own disk needs `unshare --mount`")
    said = site.submit("pretrain", "--recipe", "demo", "--data", DATA, "--out", site.own_disk / "run").output(False)
    assert f"can't see {site.own_disk}/run" in said
    assert "s3:// path, or on a mount that all nodes share" in said
    assert not (site.folder / "node0/run").exists()
