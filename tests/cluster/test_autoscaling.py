"""Jobs through `ray job submit`, from a head with no GPU, under Ray's autoscaler, with logical GPUs and S3."""

import functools
import re

import pytest

import retlab
from retlab import tracking
from retlab.data.dataset import Dataset
from retlab.data.synthetic import write_synthetic_photographs
from retlab.io.storage import Location
from support.cluster_runs import DATA, SETTINGS, STEPS, SWITCH, checkpoint, pretrain, tracked, weights
from support.processes import kill_family
from support.site import BUCKET, Site

AS_MANY_AS_CAN_COME = "train.workers=null"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site() as site, pytest.MonkeyPatch.context() as patch:
        site.start(tmp_path_factory.mktemp("site"), most_gpu_nodes=2)
        trainer = site.folder / "project/platform/retlab/pretraining/trainer.py"
        trainer.write_text(trainer.read_text().replace("optimizer/head_lr", "optimizer/edited"))
        for name, value in site.variables.items():
            patch.setenv(name, value)
        write_synthetic_photographs(Location.of(site.folder / "mount/photos"), 96, size=64, held_out=True)
        yield site


@pytest.fixture(scope="module")
def prepared(site):
    """From a mount that is declared shared. It is killed while it writes a shard, and submitted again."""
    arguments = ["prepare", site.folder / "mount/photos", "--out", DATA]
    submit = functools.partial(site.submit, *arguments, RETLAB_SHARED_PATHS=f"/nowhere:{site.folder}/mount")
    trap = site.s3.trap(*["PUT /bucket/dataset/shards/"] * 8, further_bytes=5000)
    job = submit()
    job.reach(trap)
    job.kill()
    trap.released.set()
    with pytest.raises(retlab.UserError, match="unfinished"):
        Dataset.open(Location.of(DATA))
    return submit().output()


@pytest.fixture(scope="module")
def recovered(site, prepared):
    """A run on two GPU nodes, which loses one of them and MLflow at the switch to HighFreqMI."""
    lost, back = (site.s3.trap(checkpoint("recovered", step), "checkpoints") for step in (SWITCH, 40))
    site.s3.requests.clear()
    job = pretrain(site, "recovered", AS_MANY_AS_CAN_COME)
    job.reach(lost)
    nodes = [worker.parent() for worker, _ in site.training_workers()]
    assert len(set(nodes)) == 2
    site.mlflow.close()
    kill_family(nodes[0])
    lost.released.set()
    job.reach(back)
    assert len({worker.parent() for worker, _ in site.training_workers()} - {nodes[0]}) == 2
    site.mlflow.open()
    back.released.set()
    return Location.of(f"{BUCKET}/recovered"), job.output(), list(site.s3.requests)


def test_a_folder_on_the_head_is_refused_while_nodes_may_come(site):
    said = site.submit("prepare", site.folder / "mount/photos", "--out", DATA).output(succeeds=False)
    assert "s3:// path, or on a mount that all nodes share" in said


def test_a_killed_prepare_goes_on_from_its_shards(prepared):
    assert int(re.search(r"Going on from (\d+)", prepared)[1]) >= 32
    assert "Prepared 96 photographs" in prepared


def test_a_run_starts_its_gpus_and_says_what_it_trained_on(recovered):
    summary = (recovered[0] / "summary.json").read_json()
    assert (summary["gpus"], summary["device"]) == (2, "cpu")
    assert "the job needs 3 CPUs and 2 GPUs" in recovered[1]
    assert recovered[1].count("as a rehearsal with 2 GPUs reserved") >= 2  # in the log, and in the closing report
    assert "optimizer/edited" in summary["last_metrics"]  # the job's package, and not the installed one


def test_a_run_outlives_a_node_and_mlflow_gets_each_step_once(recovered):
    assert f"Resuming after step {SWITCH}" in recovered[1]
    assert "is down" in recovered[1]
    status, losses = tracked("recovered")
    assert (status, [step for step, _ in losses]) == ("FINISHED", list(range(1, STEPS + 1)))


def test_twelve_epochs_and_a_restart_fetch_each_shard_once(recovered):
    shards = Location.of(f"{DATA}/shards").names()
    fetched = [line for line in recovered[2] if line.startswith(b"GET /bucket/dataset/shards/")]
    assert len(shards) <= len(fetched) <= 3 * len(shards)  # and its footer and signatures, to choose photographs


def test_its_losses_are_those_of_one_undisturbed_worker_without_ray(recovered, tmp_path):
    for entry in Location.of(DATA).files():
        (Location.of(DATA) / entry.path).copy_to(Location.of(tmp_path / "dataset" / entry.path))
    retlab.pretrain("demo", tmp_path / "dataset", tmp_path / "alone", overrides=SETTINGS)
    disturbed, alone = ([loss for _, loss in tracked(name)[1]] for name in ("recovered", "alone"))
    assert disturbed == pytest.approx(alone, abs=3e-3)  # rounding gives 2e-4, and another batch 0.05


@pytest.mark.exhaustive
def test_it_ends_with_the_weights_of_an_undisturbed_run(site, recovered):
    pretrain(site, "undisturbed", AS_MANY_AS_CAN_COME).output()
    assert weights("recovered") == weights("undisturbed")


def test_with_no_recipe_retmae_trains_on_two_gpus_and_nothing_on_the_head(site, recovered):
    tiny = ["model.encoder=timm:vit_tiny_patch16_224", "model.pretrained=false", "model.image_size=32"]
    tiny += ["model.encoder_args={patch_size: 16, embed_dim: 32, depth: 6, num_heads: 2}", "views.lesion_width=2"]
    short = ["train.epochs=1", "train.data_fraction=0.5", "views.lesion_steps=2", "views.features=16"]
    settings = [f"--set={setting}" for setting in (*tiny, *short)]
    said = site.submit("pretrain", "--data", DATA, "--out", f"{BUCKET}/default", *settings).output()
    summary = Location.of(f"{BUCKET}/default/summary.json").read_json()
    assert (summary["gpus"], summary["workers"], summary["joined_views"]) == (2, 2, True)
    assert summary["last_metrics"].keys() >= {"loss/reconstruction", "mi/hmi", "loss/lesions", "loss/start_views"}
    for part in ("Training the lesion network", "Learning the textures' directions", "Embedding", "Mixing the views"):
        assert re.search(rf"{part}.* on .* GPUs? reserved", said), part


def test_gpus_that_never_come_end_the_job_with_the_numbers(site, prepared):
    with site.gpus_taken():
        said = pretrain(site, "never", AS_MANY_AS_CAN_COME, "cluster.wait_seconds=3").output(succeeds=False)
    assert "The GPUs never came. After 3 s, the job needs 3 CPUs and 2 GPUs. The cluster has" in said


def test_evaluate_embeds_on_a_gpu(site, recovered):
    quick = ["--set=report.draws=100"]
    job = site.submit("evaluate", "--encoder", recovered[0], "--data", DATA, "--out", f"{BUCKET}/evaluation", *quick)
    assert re.search(r"Embedding with recovered on .* 1 GPU reserved", job.output())
    assert b"recovered,probe" in Location.of(f"{BUCKET}/evaluation/results.csv").read_bytes()
    summary = Location.of(f"{BUCKET}/evaluation/summary.json").read_json()
    assert len(tracking.Tracker("retlab").children(summary["mlflow_run_id"])) == 1


@pytest.mark.exhaustive
def test_trials_run_at_once_on_a_gpu_each(site, prepared):
    space = Location.of(f"{BUCKET}/space.yaml")
    space.write_text(
        "search: {recipe: demo}\nset: {train: {steps: 4, batch_size: 16}}\ngrid: {loss.hmi_weight: [0, 1]}"
    )
    traps = [site.s3.trap("/checkpoints/step-000000004") for _ in range(2)]
    search = site.submit("tune", space, "--data", DATA, "--out", f"{BUCKET}/search")
    for trap in traps:
        search.reach(trap)
    assert len({worker.parent() for worker, _ in site.training_workers()}) == 2
    for trap in traps:
        trap.released.set()
    assert "2 trials: 2 finished" in search.output()
    assert Location.of(f"{BUCKET}/search/trials/trial-00001/summary.json").read_json()["gpus"] == 1
    summary = Location.of(f"{BUCKET}/search/summary.json").read_json()
    assert len(tracking.Tracker("retlab").children(summary["mlflow_run_id"])) == 2


@pytest.mark.exhaustive
def test_the_other_commands_finish_on_gpus(site, recovered):
    common = ["--encoder", recovered[0], "--data", DATA, "--out"]
    options = ["--protocol", "finetune", "--set", "finetune.epochs=2", "--set", "finetune.workers=2"]
    assert "2 GPUs reserved" in site.submit("evaluate", *common, f"{BUCKET}/tuned", *options).output()
    assert "reserved" in site.submit("analyze", *common, f"{BUCKET}/analysis", "--set", "analysis.draws=200").output()
    assert (
        "reserved"
        in site.submit("embed", *common, f"{BUCKET}/new.parquet", "--set=features.precision=float32").output()
    )
    models = Location.of(f"{BUCKET}/tuned/models")
    model = models / next(name for name in models.names() if "finetune" in name)
    said = site.submit("predict", model, DATA, "--out", f"{BUCKET}/new.csv", "--set=device=cuda").output()
    assert re.search(r"(?s)1 GPU reserved.*Wrote 96 rows", said)
    assert "should work here" in site.submit("doctor", "--recipe", "demo", "--data", DATA).output()


@pytest.mark.exhaustive
def test_a_logical_gpu_is_refused_outside_a_rehearsal(site, prepared):
    job = site.submit("pretrain", "--recipe", "demo", "--data", DATA, RETLAB_REHEARSE_GPUS="0")
    assert "that torch can't use" in job.output(succeeds=False)


def test_mlflows_own_store_and_files_outlive_the_machine(site, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for head in ("first", "second", "laptop"):
        (tmp_path / head).mkdir()
        monkeypatch.chdir(tmp_path / head)
        tracker = tracking.Tracker("history")
        with tracker.run(head, {}, {}) as run:
            run.log_metrics({"loss": 1})
            run.log_file("config.yaml", head.encode())
    runs = tracker.client.search_runs([tracker.store.experiment_id("history")], order_by=["start_time"])
    assert [(run.info.run_name, run.data.metrics) for run in runs] == [
        (name, {"loss": 1}) for name in ("first", "second", "laptop")
    ]
    assert (Location.of(runs[0].info.artifact_uri) / "config.yaml").read_bytes() == b"first"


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
