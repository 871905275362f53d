import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

import retlab
from retlab import tracking
from retlab.data.synthetic import synthetic_eye
from retlab.io.records import read_record
from retlab.io.storage import Location
from support import PROJECT, digest

SETTINGS = {
    "train": {"steps": 60, "batch_size": 16, "checkpoint_every": 20, "keep_checkpoints": 3},
    "loss.aux_weight": 0.1,
    "loss.custom.contrast": {"objective": f"{PROJECT}/docs/examples/my_objective.py:Contrast", "weight": 0.1},
    "optimizer.freeze_encoder": 0.1,
    "export.other_blends": 0.5,
    "tracking.pictures": True,
}


@pytest.fixture(scope="module")
def sources(dataset, photographs, tmp_path_factory):
    """A prepared dataset, and a plain folder that shares one photograph with it."""
    folder = tmp_path_factory.mktemp("more")
    shutil.copy(photographs / "synthetic_000000.jpg", folder)
    for seed in range(100, 116):
        synthetic_eye(seed, 96).image.save(folder / f"{seed}.png")
    return [dataset, folder]


@pytest.fixture(scope="module")
def run(sources, tmp_path_factory):
    return pretrain(sources, tmp_path_factory.mktemp("runs") / "first")


def pretrain(sources, out, **changes):
    return retlab.pretrain("demo", sources, out, eval=sources[0], overrides=SETTINGS | changes)


def last_weights(run):
    return digest(Path(run, "last" if Path(run, "last").is_dir() else "encoder", "model.safetensors"))


def history(run, metric):
    found = tracking.Tracker("retlab").client.get_metric_history(run.mlflow_run_id, metric)
    return {point.step: point.value for point in found}, len(found)


def test_it_learns_from_both_sources(run):
    summary = json.loads(Path(run.out, "summary.json").read_text())
    assert (summary["steps"], summary["images_seen"], summary["photographs"]) == (
        60,
        960,
        64 - 16,
    )  # a third of --eval is held out
    assert summary["images_per_second"] > 0
    reconstruction, information = history(run, "loss/reconstruction")[0], history(run, "mi/hmi")[0]
    assert reconstruction[60] < 0.7 * reconstruction[1]
    contrast = history(run, "loss/contrast")[0]
    assert contrast[60] < 0.3 * contrast[1]
    assert list(information) == list(range(25, 61))


def test_mlflow_has_the_settings_terms_speeds_and_pictures(run):
    client = tracking.Tracker("retlab").client
    stored = client.get_run(run.mlflow_run_id)
    assert (stored.info.status, stored.data.params["loss.aux_weight"]) == ("FINISHED", "0.1")
    assert {"loss/hmi", "loss/aux", "speed/images_per_second", "speed/data_wait_seconds"} < set(stored.data.metrics)
    assert len(client.list_artifacts(run.mlflow_run_id, "pictures")) == 3


def test_eval_probes_the_start_and_the_checkpoints_and_ends_with_a_verdict(run):
    curve, report = history(run, "validation/macro_auroc")[0], Path(run.validation["report"])
    summary = json.loads(report.with_name("summary.json").read_text())
    assert list(curve) == [0, 20, 40, 60]
    scores = {f"step-{step}": curve[step] for step in (60, 40, 20)}
    scores["step-60-blend-0.5"] = history(run, "blend_0.5/validation/macro_auroc")[0][60]
    assert run.validation["scores"] == scores | {"start": curve[0]}
    assert scores[run.validation["exported"]] == max(scores.values())
    assert [row["value"] for row in summary["leaderboard"]] == pytest.approx([curve[0], max(scores.values())])
    assert Path(run.out, "last").is_dir() == (run.validation["exported"] != "step-60")
    assert not Path(run.out, "candidates").exists()
    assert "synthetic validation data" in run.validation["answer"]
    assert not any("saw" in warning for warning in summary["warnings"])

    tracker = tracking.Tracker("retlab")
    children = [tracker.client.get_run(child).data for child in tracker.children(summary["mlflow_run_id"]).values()]
    links = {child.params["encoder"]: child.params["pretraining_run"] for child in children}
    assert links == {"start": "", "pre-trained": run.mlflow_run_id}


@pytest.mark.parametrize(
    ("found", "said", "recommended"),
    [
        ({"verdict": "worse", "worse_on": ["dr"], "beats_start": True}, "GOT WORSE on dr", "start"),
        ({"verdict": "unclear", "beats_start": False}, "No checkpoint beats the start", "start"),
        ({"verdict": "better", "beats_start": True}, "got better", "encoder"),
    ],
)
def test_the_start_is_recommended_unless_it_was_beaten(run, found, said, recommended):
    text = str(replace(run, validation=run.validation | found))
    assert said in text
    assert f"Recommended: {run.out}/{recommended}" in text


def test_plain_timm_gives_retlabs_features(run, photographs):
    model = timm.create_model(f"local-dir:{run.encoder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photograph = photographs / "synthetic_000003.jpg"
    features = retlab.load_encoder(run.out).embed([photograph])
    np.testing.assert_allclose(features, model(transform(Image.open(photograph))[None]).detach(), atol=1e-5)
    assert np.abs(features - retlab.load_encoder(f"{run.out}/start").embed([photograph])).max() > 0.1


def test_the_encoder_loads_without_the_file_of_the_users_objective(run, tmp_path):
    copy = shutil.copytree(run.out, tmp_path / "run")
    for file in (copy / "config.yaml", copy / "retlab.json"):
        file.write_text(file.read_text().replace("my_objective.py", "lost_objective.py"))
    assert retlab.load_encoder(copy).fingerprint == retlab.load_encoder(run.out).fingerprint


def test_the_same_command_returns_and_another_is_refused(run, sources):
    assert pretrain(sources, run.out) == run
    with pytest.raises(retlab.UserError, match="seed: 0 there, 1 now"):
        pretrain(sources, run.out, seed=1)
    with pytest.raises(retlab.UserError, match="photographs: 65 there, 48 now"):
        pretrain(sources[:1], run.out)


def test_a_moved_run_resumes_to_the_same_weights_and_logs_no_step_twice(run, sources, tmp_path):
    copy = Location.of(shutil.copytree(run.out, tmp_path / "moved"))
    for lost in (
        "encoder",
        "last",
        "evaluation",
        "summary.json",
        *(f"checkpoints/step-{step:09d}.safetensors" for step in (40, 60)),
    ):
        (copy / lost).remove()
    record = read_record(copy)
    record.complete = False
    record.write(copy)
    with pytest.raises(retlab.UserError, match="hasn't finished"):
        retlab.load_encoder(copy)

    resumed = pretrain(sources, copy)
    assert last_weights(copy.uri) == last_weights(run.out)
    assert resumed.mlflow_run_id == run.mlflow_run_id
    assert history(resumed, "loss/total")[1] == 60


def test_too_few_photographs_name_the_batch_that_fits(dataset):
    with pytest.raises(retlab.UserError, match=r"train\.batch_size=48"):
        retlab.pretrain("demo", dataset, overrides={"train.batch_size": 64})


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["demo", "demo-views"])
def test_each_demo_gets_better(recipe, tmp_path):
    assert retlab.pretrain(recipe, out=tmp_path / "run").validation["verdict"] == "better"
