import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch

import retlab
from retlab.cluster.connection import Cluster
from retlab.config.loading import load_recipe
from retlab.data.dataset import Dataset
from retlab.data.photographs import as_rgb_image
from retlab.data.selection import select_for_pretraining
from retlab.encoders.adapting import vit_alone
from retlab.io.storage import Location
from retlab.pretraining.start import starting_encoder
from retlab.workflows.features import features_of
from support import PROJECT, view_samples

SHORT = {"train": {"steps": 2, "batch_size": 8}, "model.encoder_args": {"patch_size": 32, "embed_dim": 16, "depth": 2}}
SMALL_VIEWS = {"views": {"lesion_steps": 2, "lesion_width": 2, "features": 24}}
FLOAT32 = {"train.precision": "float32"}


@pytest.fixture(scope="module")
def run(photographs, dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("views") / "run"
    return retlab.pretrain("demo-views", dataset, out, eval=dataset, overrides=SHORT | SMALL_VIEWS)


def test_the_joined_encoder_is_what_is_judged_and_its_vit_serves_everything_else(run):
    joined, start = retlab.load_encoder(run.out), retlab.load_encoder(f"{run.out}/start")
    assert (joined.readout, joined.width, start.readout, start.width) == ("joined", 24, "cls", 16)
    assert joined.fingerprint in (Path(run.out) / "evaluation/retlab.json").read_text()
    assert timm.create_model(f"local-dir:{run.encoder}", pretrained=True)(torch.zeros(1, 3, 64, 64)).shape == (1, 16)
    again = starting_encoder(load_recipe("demo", {"model.encoder": run.out, "model.encoder_args": {}}))
    assert again.fingerprint == retlab.load_encoder(run.out, readout="cls").fingerprint != start.fingerprint


def test_the_teacher_is_the_starts_views_and_the_encoder_is_the_trained_vits(run):
    assert run.last_metrics.keys() >= {"loss/reconstruction", "mi/hmi", "loss/lesions", "loss/start_views"}
    teacher, encoder = retlab.load_encoder(f"{run.out}/views"), retlab.load_encoder(run.out)
    start = retlab.load_encoder(f"{run.out}/start")
    assert vit_alone(teacher).fingerprint == start.fingerprint != vit_alone(encoder).fingerprint
    assert encoder.model.views == teacher.model.views == ["whole", "disc", "macula"]
    torch.testing.assert_close(encoder.model.lesions.state_dict(), teacher.model.lesions.state_dict())


@pytest.mark.exhaustive
def test_it_is_fine_tuned_and_exported(run, dataset, photographs, tmp_path):
    overrides = {"finetune.epochs": 1, "splits": {"folds": 2, "score_on": "validation"}, "report.draws": 100}
    retlab.evaluate(run.out, dataset, tmp_path / "tuned", protocol="finetune", overrides=overrides)
    model, file = next((tmp_path / "tuned/models").glob("*finetune*")), min(photographs.glob("*.jpg"))
    row = next(csv.DictReader(Path(retlab.predict(model, file, tmp_path / "p.csv").out).read_text().splitlines()))
    encoder = retlab.load_encoder(model / "encoder")
    images = encoder.normalise(torch.tensor(encoder.preprocessing.pixels(as_rgb_image(file))[None])).numpy()
    session = onnxruntime.InferenceSession(retlab.export(model, "onnx", tmp_path / "m.onnx").out)
    chances, features = session.run(None, {"images": images})
    assert features == pytest.approx(encoder.embed(file), abs=1e-2, rel=1e-2)
    assert chances[0, 0] == pytest.approx(float(list(row.values())[2]), abs=0.1)  # `predict` compresses it first


def test_a_vit_that_is_left_alone_gets_views_whose_cached_features_are_right(dataset, tmp_path):
    views = {"train_vit": False, "lesion_steps": 2, "lesion_width": 2, "features": 24}
    run = retlab.pretrain(
        "demo-views", dataset, tmp_path / "run", eval=dataset, overrides=SHORT | {"views": views} | FLOAT32
    )
    assert (run.steps, list(run.last_metrics), run.validation["scores"].keys()) == (0, ["loss/lesions"], {"start"})
    assert "left the ViT as it was" in str(run)
    assert (tmp_path / "run/lesions.png").is_file()
    assert (
        retlab.load_encoder(run.out, readout="cls").fingerprint == retlab.load_encoder(f"{run.out}/start").fingerprint
    )
    encoder, corpus = retlab.load_encoder(run.out), select_for_pretraining([Dataset.open(Location.of(dataset))]).corpus
    with Cluster() as cluster:
        cached = features_of(cluster, encoder, corpus, precision="float32")[:4]
    assert cached == pytest.approx(encoder.embed_stored(corpus, np.arange(4), torch.float32), abs=0.02)


def test_a_run_that_began_under_an_earlier_meaning_of_its_recipe_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(PROJECT / "tests/samples/format-1-views", tmp_path / "stored"))
    run = retlab.pretrain("small", "dataset", "textured-run", overrides=view_samples.RUN)
    assert (run.steps, run.joined_views) == (0, True)
    assert "began under an earlier 'small'" in capsys.readouterr().err
    with pytest.raises(retlab.UserError, match="made differently"):
        retlab.pretrain("small", "dataset", "textured-run", overrides=view_samples.RUN | {"seed": 5})


def test_a_finished_run_is_not_lengthened_and_the_refusal_says_how_to_go_on(run, dataset):
    with pytest.raises(retlab.UserError, match=f"--set model.encoder={run.out} and choose another --out"):
        retlab.pretrain(
            "demo-views", dataset, run.out, eval=dataset, overrides=SHORT | SMALL_VIEWS | {"train.steps": 9}
        )
