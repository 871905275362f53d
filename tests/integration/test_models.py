"""From fine-tuning to predictions and exports."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
from PIL import Image

import retlab
from retlab.cluster.connection import Cluster
from retlab.io.storage import Location
from retlab.models.loading import load_model
from support import PROJECT
from support.clinic import eye
from support.clip import CNN, small_clip
from support.models import tiny_vit

FINETUNE = {"epochs": 2, "lr": 1e-5}
SETTINGS = {"report.draws": 200, "features.precision": "float32", "finetune": FINETUNE}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    torch.manual_seed(0)
    small_clip(folder := tmp_path_factory.mktemp("clip"), CNN)
    return folder


@pytest.fixture(scope="module")
def result(clinic, elsewhere, clip, tmp_path_factory):
    encoders, out = [tiny_vit(), f"openclip@{clip}"], tmp_path_factory.mktemp("tuned")
    found = retlab.evaluate(encoders, clinic, out, external=elsewhere, protocol="finetune", overrides=SETTINGS)
    return Path(found.out)


def read(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_each_finetuning_is_reported_beside_its_probe_with_a_paired_test(result):
    values = {
        row["protocol"]: float(row["value"])
        for row in read(result / "results.csv")
        if (row["dataset"], row["task"], row["encoder"], row["metric"]) == ("clinic", "size", "tiny", "r2")
    }
    against_probes = [row for row in read(result / "comparisons.csv") if row["other_protocol"] == "probe"]
    (row,) = (
        row for row in against_probes if (row["dataset"], row["task"], row["other"]) == ("clinic", "size", "tiny")
    )
    assert float(row["difference"]) == pytest.approx(values["finetune"] - values["probe"])
    assert float(row["ci_low"]) < float(row["difference"]) < float(row["ci_high"])
    assert "Fine-tuning tiny changes its probe's AUROC" in json.loads((result / "summary.json").read_text())["answer"]


@pytest.mark.parametrize("task", ["finding", "grade", "size", "tags"])
@pytest.mark.parametrize("encoder", ["tiny", "openclip"])
@pytest.mark.parametrize("protocol", ["probe", "finetune"])
def test_a_moved_model_reproduces_the_evaluation_from_the_files(
    result, clinic, tmp_path, monkeypatch, task, encoder, protocol
):
    monkeypatch.setattr(Cluster, "connect", None)  # a handful of photographs needs no Ray
    name = f"clinic.{task}.{encoder}{'.finetune' * (protocol == 'finetune')}.fold0"
    moved = shutil.copytree(result / "models" / name, tmp_path / "moved")
    assert {file.suffix for file in moved.rglob("*.*")} == {".json", ".md", ".parquet", ".safetensors"}
    wanted = {"dataset": "clinic", "task": task, "encoder": encoder, "protocol": protocol}
    scored = pq.read_table(result / "predictions.parquet", filters=[(k, "=", v) for k, v in wanted.items()]).to_pandas()
    files = [Path(clinic).with_name("photos") / path for path in scored.path]
    rows = read(retlab.predict(moved, files, tmp_path / "out.csv").out)

    columns = {"finding": ["spotted"], "grade": ["0", "1", "2"], "size": ["prediction"]}.get(task)
    columns = columns or json.loads((moved / "model.json").read_text())["task"]["classes"]
    found = [[float(row[column] or "nan") for column in columns] for row in rows]
    np.testing.assert_allclose(found, np.stack(scored.calibrated_probabilities), atol=2e-4)
    if task == "finding":
        assert [row["prediction"] == "spotted" for row in rows] == list(
            np.concatenate(scored.logits) > scored.threshold
        )


def test_bad_and_strange_files_get_rows_and_ray_gives_the_same(result, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed in range(6):
        eye(5000 + seed, seed % 2).save(photos / f"eye{seed}.png")
    (photos / "=broken.jpg").write_text("not an image")
    Image.effect_mandelbrot((96, 96), (-2, -1, 1, 1), 30).save(photos / "fractal.png")
    model = result / "models/clinic.finding.tiny.fold0"
    found = retlab.predict(model, photos, tmp_path / "here.csv", heatmaps=True)
    broken, *eyes, fractal = rows = read(found.out)
    assert (broken["path"], broken["spotted"]) == ("'=broken.jpg", "")
    assert "not an image" in broken["problem"]
    assert float(fractal["distance"]) > 3 * max(float(row["distance"]) for row in eyes)
    assert (fractal["unfamiliar"], np.median([float(row["distance"]) for row in eyes]) < 1) == ("True", True)
    assert Image.open(Path(found.heatmaps, eyes[0]["heatmaps"])).width == 896

    on_ray = retlab.predict(model, photos, tmp_path / "ray.csv", heatmaps=True, overrides="without_ray=0")
    assert [(row["path"], row["prediction"]) for row in read(on_ray.out)] == [
        (r["path"], r["prediction"]) for r in rows
    ]
    assert len(list(Path(on_ray.heatmaps).iterdir())) == 7
    assert retlab.predict(model, photos, found.out).photographs == 8
    with pytest.raises(retlab.UserError, match="holds something else"):
        retlab.predict(model, photos / "eye0.png", found.out)


def test_a_reference_is_verified_and_can_be_given_again(result, clip, photographs, tmp_path):
    model, other = result / "models/clinic.finding.openclip.fold0", tmp_path / "other"
    small_clip(other, CNN)
    with pytest.raises(retlab.UserError, match="its features differ"):
        retlab.predict(model, photographs, tmp_path / "out.csv", encoder=f"openclip@{other}")
    moved = shutil.copytree(clip, tmp_path / "moved")
    assert retlab.predict(model, photographs, tmp_path / "out.csv", encoder=f"openclip@{moved}").photographs == 48


def test_a_model_keeps_the_input_and_pooling_that_it_was_fitted_with(result, tmp_path):
    """The first release ignored a pooling that an encoder lacks, and gave some files another's statistics."""
    model = shutil.copytree(result / "models/clinic.finding.openclip.fold0", tmp_path / "model")
    about = json.loads((model / "model.json").read_text())
    about["format_version"] = 1
    del about["encoder"]["readout"]
    about["encoder"]["loaded_as"]["pooling"], about["encoder"]["preprocessing"]["fit"] = "cls", "stretch"
    (model / "model.json").write_text(json.dumps(about))
    assert load_model(Location.of(model)).encoder.preprocessing.fit == "stretch"


def test_what_isnt_a_model_says_how_to_get_one(result, photographs, tmp_path):
    advice = {
        "dinov2-small": "retlab fit --encoder dinov2-small",
        result / "models/clinic.finding.tiny.fold0/encoder": "is an encoder",
        result: r"Give one of them: .*models/clinic\.finding",
        tmp_path: "is not a model",
    }
    for given, message in advice.items():
        with pytest.raises(retlab.UserError, match=message):
            retlab.predict(given, photographs, tmp_path / "out.csv")
    with pytest.raises(retlab.UserError, match=advice[result]):
        retlab.export(result, "onnx", tmp_path / "onnx")


def test_several_models_are_refused(result, photographs, tmp_path):
    first, second, *_ = sorted((result / "models").iterdir())
    for model, photos in ((first, [second, photographs]), ([first, second], photographs)):
        with pytest.raises(retlab.UserError, match=f"one model, and was given 2: .*{second.name}"):
            retlab.predict(model, photos, tmp_path / "out.csv")


def test_the_example_encoder_is_evaluated_and_its_model_imports_only_what_is_named(clinic, tmp_path, monkeypatch):
    name = f"{PROJECT}/docs/examples/my_encoder.py:GreenDetail"
    found = retlab.evaluate(name, clinic, tmp_path / "results", task="finding", overrides=SETTINGS)
    assert found.leaderboard[0]["value"] > 0.9
    model, photo = tmp_path / "results/models/clinic.finding.GreenDetail.fold0", tmp_path / "new.png"
    eye(5000, diseased=1).save(photo)
    predicted = retlab.predict(model, photo, tmp_path / "out.csv", encoder=name)
    assert float(read(predicted.out)[0]["spotted"]) > 0.5

    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(tmp_path)
    (model / "model.json").write_text((model / "model.json").read_text().replace(name, "planted:Net"))
    with pytest.raises(retlab.UserError, match="add: --encoder planted:Net"):
        retlab.predict(model, photo, tmp_path / "out.csv")
    assert not (tmp_path / "imported").exists()


def test_a_read_out_is_probed_fine_tuned_predicted_and_exported(clinic, tmp_path):
    import onnxruntime

    tiny_vit().save(Location.of(tmp_path / "tiny"))
    encoders = [f"{tmp_path}/tiny,readout=blocks+patches,image_size=32", tmp_path / "tiny"]
    settings = SETTINGS | {"finetune": {"epochs": 1, "lr": 1e-4, "workers": 1}, "features.readout": "blocks"}
    retlab.evaluate(
        encoders, clinic, out := tmp_path / "results", task="finding", protocol="finetune", overrides=settings
    )
    scores, widths = pq.read_table(out / "predictions.parquet").to_pandas(), {}
    for folder in (out / "models").iterdir():
        model = load_model(Location.of(folder))
        name, protocol = model.manifest.encoder.name, model.manifest.protocol
        widths[name, model.encoder.preprocessing.size] = model.encoder.width
        scored = scores[(scores.encoder == name) & (scores.protocol == protocol)][:4]
        files = [Path(clinic).with_name("photos") / path for path in scored.path]
        rows = read(retlab.predict(folder, files, tmp_path / f"{folder.name}.csv", heatmaps=True).out)
        expected = np.concatenate(scored.calibrated_probabilities.tolist())
        np.testing.assert_allclose([float(row["spotted"]) for row in rows], expected, atol=2e-4)
    assert widths == {("tiny,image_size=32,readout=blocks+patches", 32): 2 * 3 * 32, ("tiny", 48): 3 * 32}

    (folder,) = (out / "models").glob("*patches*.finetune.*")
    exported, (pixels, _, chances) = retlab.export(folder, "onnx", tmp_path / "onnx"), inputs_and_answers(folder)
    found = onnxruntime.InferenceSession(exported.out).run(None, {"images": normalised(pixels, exported.preprocessing)})
    np.testing.assert_allclose(found[0], chances, atol=5e-4)
    with pytest.raises(retlab.UserError, match="can't build the read-out"):
        retlab.export(folder, "timm", tmp_path / "timm")


def test_a_card_says_which_fold_it_is_and_views_change_the_probe(elsewhere, tmp_path):
    def weights(out, views):
        settings = SETTINGS | {"splits.folds": 2, "probe": {"views": views, "c_grid": 1}}
        retlab.evaluate(tiny_vit(), elsewhere, tmp_path / out, task="finding", overrides=settings)
        return load_model(Location.of(tmp_path / out / "models/elsewhere.finding.tiny.fold1")).head.weight

    assert np.abs(weights("plain", 0) - weights("views", 1)).max() > 0.01
    card = (tmp_path / "views/models/elsewhere.finding.tiny.fold1/README.md").read_text()
    assert "fold 1 of a cross-validation's 2 fits" in card
    assert (
        read(tmp_path / "views/results.csv")[0]["train_labels"]
        == read(tmp_path / "plain/results.csv")[0]["train_labels"]
    )


def inputs_and_answers(folder):
    model = load_model(Location.of(folder))
    pixels = np.stack([model.encoder.preprocessing.pixels(eye(seed, seed % 2)) for seed in range(5)])
    features = model.encoder.embed_pixels(pixels)
    return pixels, features, model.probabilities(model.head.logits(features))


def normalised(pixels, preprocessing_file):
    described = json.loads(Path(preprocessing_file).read_text())
    return ((pixels / 255 - described["mean"]) / described["std"]).transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize("name", ["tags.openclip.fold0", "grade.tiny.fold0/encoder"])
def test_onnx_runtime_agrees_with_torch(result, tmp_path, name):
    import onnxruntime

    exported = retlab.export(result / f"models/clinic.{name}", "onnx", tmp_path / "model.onnx")
    pixels, features, chances = inputs_and_answers(result / f"models/clinic.{name.removesuffix('/encoder')}")
    outputs = onnxruntime.InferenceSession(exported.out).run(
        None, {"images": normalised(pixels, exported.preprocessing)}
    )
    for found, expected in zip(outputs, [features] if name.endswith("encoder") else [chances, features], strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-4)
    assert b"site-packages" not in Path(exported.out).read_bytes()
    with pytest.raises(retlab.UserError, match="exists"):
        retlab.export(tiny_vit(), "onnx", exported.out)


@pytest.mark.parametrize("task", ["finding", "grade"])
def test_plain_timm_gives_a_models_probabilities(result, tmp_path, task):
    folder = result / f"models/clinic.{task}.tiny.finetune.fold0"
    exported, (pixels, _, chances) = retlab.export(folder, "timm", tmp_path), inputs_and_answers(folder)
    network = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    found = network(torch.tensor(normalised(pixels, exported.preprocessing))).softmax(1).detach()
    np.testing.assert_allclose(found, chances, atol=5e-4)
    assert len(network.pretrained_cfg["label_names"]) == chances.shape[1]
    with pytest.raises(retlab.UserError, match="Use --format onnx"):
        retlab.export(result / f"models/clinic.{task}.openclip.fold0", "timm", tmp_path / "clip")
