"""Jobs on several nodes, through `ray job submit`, while their processes and servers are killed."""

import re
import time

import pytest

import retlab
from retlab import tracking
from retlab.data.dataset import Dataset
from retlab.data.synthetic import write_synthetic_photographs
from retlab.storage import Location
from support import digest
from support.processes import kill_family, wait_until
from support.site import BUCKET, Site

DATA = f"{BUCKET}/dataset"
STEPS, SWITCH = 50, 20  # an epoch has 4 steps
SETTINGS = [f"train.steps={STEPS}", "train.batch_size=16", "train.checkpoint_every=10"]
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
    """Killed while it writes a shard, and submitted again."""
    trap = site.s3.trap(*["PUT /bucket/dataset/shards/"] * 8, further_bytes=5000)
    job = site.submit("prepare", f"{BUCKET}/photos", "--out", DATA)
    job.reach(trap)
    job.kill()
    trap.released.set()
    with pytest.raises(retlab.UserError, match="unfinished"):
        Dataset.open(Location.of(DATA))
    return site.submit("prepare", f"{BUCKET}/photos", "--out", DATA).output()


@pytest.fixture(scope="module")
def recovered(site, prepared):
    """A run on both worker nodes, which loses one of them and MLflow at the switch to HighFreqMI."""
    lost, back = (site.s3.trap(checkpoint("recovered", step), "checkpoints") for step in (SWITCH, 40))
    job = pretrain(site, "recovered")
    job.reach(lost)
    (_, node), (_, other) = site.training_workers()
    assert node is not other
    site.mlflow.close()
    kill_family(node)
    site.add_worker_node()
    lost.released.set()
    job.reach(back)
    site.mlflow.open()
    back.released.set()
    return Location.of(f"{BUCKET}/recovered"), job.output()


@pytest.fixture(scope="module")
def undisturbed(site, prepared):
    pretrain(site, "undisturbed").output()
    return Location.of(f"{BUCKET}/undisturbed")


def pretrain(site, name, workers=2):
    settings = [word for setting in (*SETTINGS, f"train.workers={workers}") for word in ("--set", setting)]
    return site.submit("pretrain", "--recipe", "demo", "--data", DATA, "--out", f"{BUCKET}/{name}", *settings)


def checkpoint(name, step):
    return f"PUT /bucket/{name}/checkpoints/step-{step:09d}"


def weights(name):
    return digest(Location.of(f"{BUCKET}/{name}/encoder/model.safetensors"))


def tracked(name):
    """The one run of this name, and its losses."""
    tracker = tracking.Tracker("retlab")
    (run,) = tracker.client.search_runs([tracker.store.experiment_id("retlab")], f"run_name = '{name}'")
    points = tracker.client.get_metric_history(run.info.run_id, "loss/total")
    return run.info.status, sorted((point.step, point.value) for point in points)


def test_a_killed_prepare_goes_on_from_its_shards(prepared):
    assert int(re.search(r"Going on from (\d+)", prepared)[1]) >= 32
    assert "Prepared 96 photographs" in prepared


def test_the_workers_run_the_uploaded_package_and_not_the_installed_one(recovered):
    assert "optimizer/edited" in (recovered[0] / "summary.json").read_json()["last_metrics"]


def test_a_run_outlives_a_node_and_mlflow_gets_each_step_once(recovered):
    assert f"Resuming after step {SWITCH}" in recovered[1]
    assert "is down" in recovered[1]
    status, losses = tracked("recovered")
    assert (status, [step for step, _ in losses]) == ("FINISHED", list(range(1, STEPS + 1)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("turn", range(3))
def test_kills_and_an_mlflow_outage_change_neither_the_weights_nor_the_curves(site, undisturbed, turn):
    name = f"disturbed{turn}"
    moments = {
        "mid-epoch": site.s3.trap(checkpoint(name, 10), "checkpoints"),
        "at the switch": site.s3.trap(checkpoint(name, SWITCH), "checkpoints"),
        "in a write": site.s3.trap(checkpoint(name, 40), further_bytes=100_000, cut=True),
    }
    jobs = [pretrain(site, name)]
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
            jobs.append(pretrain(site, name))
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


@pytest.mark.exhaustive
def test_a_run_outlasts_a_rival_a_stop_a_dead_store_and_a_damaged_checkpoint(site, undisturbed):
    # A trap holds a job only until its request times out, so the rival and the stop get one each.
    first, trap = (site.s3.trap(checkpoint("troubled", step), "checkpoints") for step in (10, 20))
    job = pretrain(site, "troubled")
    job.reach(first)
    assert "Another job is writing" in pretrain(site, "troubled").output(succeeds=False)
    first.released.set()
    job.reach(trap)
    job.stop()
    wait_until(lambda: "Stopping after this step" in job.log.read_text(), job.log)
    trap.released.set()
    stopped_at = re.search(r"The checkpoint after step (\d+) is saved", job.output())[1]

    trap = site.s3.trap(checkpoint("troubled", 40), further_bytes=100_000)
    job = pretrain(site, "troubled")
    job.reach(trap)
    site.s3.close()
    trap.released.set()
    said = job.output(succeeds=False)
    site.s3.open()
    assert f"Resuming after step {stopped_at}" in said
    assert "the object store doesn't answer" in said

    newest = Location.of(f"{BUCKET}/troubled/checkpoints/step-000000030.safetensors")
    newest.write_bytes(newest.read_bytes()[:-1000])
    assert f"Going back to step {stopped_at}" in pretrain(site, "troubled").output()
    assert weights("troubled") == weights("undisturbed")
    assert tracked("troubled") == tracked("undisturbed")


def test_evaluate_and_tune_finish(site, recovered):
    space = Location.of(f"{BUCKET}/space.yaml")
    space.write_text(
        "search: {recipe: demo}\nset: {train: {steps: 4, batch_size: 16}}\ngrid: {loss.hmi_weight: [0, 1]}"
    )
    search = site.submit("tune", space, "--data", DATA, "--out", f"{BUCKET}/search")
    evaluation = site.submit("evaluate", "--encoder", recovered[0], "--data", DATA, "--out", f"{BUCKET}/evaluation")
    assert "2 trials: 2 finished" in search.output()
    evaluation.output()
    assert b"recovered,probe" in Location.of(f"{BUCKET}/evaluation/results.csv").read_bytes()
    for name, children in (("search", 2), ("evaluation", 1)):
        summary = Location.of(f"{BUCKET}/{name}/summary.json").read_json()
        assert len(tracking.Tracker("retlab").children(summary["mlflow_run_id"])) == children


@pytest.mark.exhaustive
def test_fine_tuning_analysis_and_prediction_finish(site, undisturbed):
    common = ["--encoder", undisturbed, "--data", DATA, "--out"]
    options = ["--protocol", "finetune", "--set", "finetune.epochs=2", "--set", "finetune.workers=2"]
    site.submit("evaluate", *common, f"{BUCKET}/tuned", *options).output()
    site.submit("analyze", *common, f"{BUCKET}/analysis", "--set", "analysis.draws=200").output()
    site.submit("embed", *common, f"{BUCKET}/features.parquet").output()
    models = Location.of(f"{BUCKET}/tuned/models")
    model = models / next(name for name in models.names() if "finetune" in name)
    job = site.submit("predict", model, f"{BUCKET}/photos", "--out", f"{BUCKET}/new.csv", "--set", "without_ray=0")
    assert "Wrote 96 rows" in job.output()


def test_a_folder_on_one_nodes_own_disk_is_refused_with_the_remedy(site, prepared):
    if not site.has_own_disks:
        pytest.skip("giving each node its own disk needs `unshare --mount`")
    said = site.submit("pretrain", "--recipe", "demo", "--data", DATA, "--out", site.own_disk / "run").output(False)
    assert f"can't see {site.own_disk}/run" in said
    assert "s3:// path, or on a mount that all nodes share" in said
    assert not (site.folder / "node0/run").exists()


def test_no_credential_is_stored_logged_or_tracked(site, recovered):
    bucket = Location.of(BUCKET)
    files = [bucket / entry.path for entry in bucket.files()]
    local = [
        *site.folder.glob("job*.log"),
        *site.folder.glob("mlflow/**/*"),
        *site.sockets.glob("*/session_2*/logs/**/*"),
    ]
    files += [Location.of(path) for path in local if path.is_file()]
    assert {"config.yaml", "mlflow.db", "raylet.out"} < {file.name for file in files}
    for file in files:
        content = file.read_bytes()
        assert [name for name, secret in site.secrets.items() if secret.encode() in content] == [], file
