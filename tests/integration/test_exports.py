"""Each export, used in its tool's ordinary way, gives retlab's answer or isn't written."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import retlab
from retlab.config.loading import load_recipe
from retlab.data.field_of_view import field_mask
from retlab.data.photographs import as_rgb_image
from retlab.data.synthetic import synthetic_eye
from retlab.io.storage import Location
from retlab.models.input_script import input_script
from retlab.models.loading import load_model
from retlab.models.photographs import InputPhotograph
from retlab.reports.encoder_card import write_encoder_card
from support import PROJECT
from support.clinic import eye
from support.models import tiny_vit

SAMPLES = PROJECT / "tests/samples/format-1-views"
WIDE = ImageOps.pad(synthetic_eye(0, lesions=3).image, (448, 224))
WITHOUT_RETLAB = """
import sys
import numpy

sys.modules["retlab"] = None
from preprocess import preprocess

numpy.save("inputs.npy", numpy.concatenate([preprocess(path) for path in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A wide photograph, a large one that lies on its side, and a 16-bit grey one."""
    folder = tmp_path_factory.mktemp("photographs")
    ImageOps.pad(eye(1, 1), (336, 224)).save(folder / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    ImageOps.pad(eye(2, 0).resize((900, 900)), (1400, 2100)).save(folder / "b.jpg", exif=exif)
    Image.fromarray(np.asarray(eye(3, 1).convert("L"), np.uint16) * 16).save(folder / "c.tif")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def model(clinic, tmp_path_factory):
    out = tmp_path_factory.mktemp("exports") / "results"
    retlab.evaluate(
        tiny_vit(), clinic, out, task="finding", overrides=["report.draws=100", "features.precision=float32"]
    )
    return out / "models/clinic.finding.tiny.fold0"


def inputs_by_script(folder, files):
    subprocess.run([sys.executable, "-c", WITHOUT_RETLAB, *files], cwd=folder, check=True)
    return np.load(Path(folder, "inputs.npy"))


def by_timm(folder, image):
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network(transform(image)[None]).detach()


def test_both_formats_give_predicts_risks_from_the_files(model, files, tmp_path):
    import onnxruntime

    rows = list(csv.DictReader(Path(retlab.predict(model, files, tmp_path / "risks.csv").out).read_text().splitlines()))
    risks = [float(row["spotted"]) for row in rows]

    exported = retlab.export(model, "onnx", tmp_path / "onnx")
    images = inputs_by_script(tmp_path / "onnx", files)
    chances, _ = onnxruntime.InferenceSession(exported.out).run(None, {"images": images})
    assert chances[:, 1] == pytest.approx(risks, abs=1e-4)
    assert json.loads(Path(exported.preprocessing).read_text())["threshold"] == float(rows[0]["threshold"])

    folder = retlab.export(model, "timm", tmp_path / "timm").out
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    chances = network(torch.tensor(inputs_by_script(folder, files))).softmax(1).detach()
    assert chances[:, 1].tolist() == pytest.approx(risks, abs=1e-4)
    assert retlab.load_encoder(folder).provenance.with_labels().photographs.num_rows > 0
    card = ModelCard.load(Path(folder, "README.md")).text
    assert "# finding on clinic" in card
    assert "retlab predict" not in card


def test_a_model_of_cropped_photographs_has_a_script_that_crops_and_no_timm_export(model, files, tmp_path):
    cropping = shutil.copytree(model, tmp_path / "model")
    about = json.loads((cropping / "model.json").read_text())
    about["prepare"]["crop_to_field"] = True
    (cropping / "model.json").write_text(json.dumps(about))
    loaded = load_model(Location.of(cropping))
    fit = loaded.encoder.preprocessing
    (tmp_path / "preprocess.py").write_text(input_script(fit, loaded.manifest))
    for file, found in zip(files, inputs_by_script(tmp_path, files), strict=True):
        image, _ = InputPhotograph(file.name, Location.of(file)).read(loaded.manifest)
        pixels = torch.tensor(fit.pixels(image))
        np.testing.assert_allclose(found, loaded.encoder.normalise(pixels[None])[0], atol=1e-5)
    with pytest.raises(retlab.UserError, match=r"can't crop.*onnx"):
        retlab.export(cropping, "timm", tmp_path / "timm")
    assert not (tmp_path / "timm").exists()


def test_the_script_cuts_to_the_field_where_the_encoder_does(files, tmp_path):
    encoder = replace(tiny_vit(), preprocessing=retlab.Preprocessing(48, "field"))
    (tmp_path / "preprocess.py").write_text(input_script(encoder.preprocessing, None))
    pixels = np.stack([encoder.preprocessing.pixels(as_rgb_image(file)) for file in files])
    np.testing.assert_allclose(inputs_by_script(tmp_path, files), encoder.normalise(torch.tensor(pixels)), atol=1e-5)
    with pytest.raises(retlab.UserError, match=r"can't crop.*onnx"):
        retlab.export(encoder, "timm", tmp_path / "timm")


def test_a_segmenters_script_gives_the_canvas_that_predict_reads(files, tmp_path):
    segmenter = load_model(Location.of(next((SAMPLES / "segmentation/models").iterdir())))
    (tmp_path / "preprocess.py").write_text(input_script(segmenter.encoder.preprocessing, segmenter.manifest))
    image, _ = InputPhotograph("", Location.of(files[1])).read(segmenter.manifest)
    expected = segmenter.manifest.canvas.place(field_mask(image)).photograph(image)
    np.testing.assert_array_equal(inputs_by_script(tmp_path, files[1:2]), expected)


@pytest.mark.parametrize("arguments", [{}, {"pre_norm": True}, {"reg_tokens": 2, "no_embed_class": True}], ids=str)
def test_timms_own_transform_pads_a_wide_photograph_as_retlab_does(tmp_path, arguments):
    encoder = tiny_vit(**arguments)
    expected = encoder.embed(WIDE)
    retlab.export(encoder, "timm", tmp_path)
    np.testing.assert_allclose(by_timm(tmp_path, WIDE), expected, atol=1e-4)
    np.testing.assert_allclose(retlab.load_encoder(tmp_path).embed(WIDE), expected, atol=1e-4)
    np.testing.assert_array_equal(encoder.embed(WIDE), expected)


@pytest.mark.parametrize("fit", ["pad", "pad-corner"])
def test_padding_that_timm_cant_follow_is_refused(tmp_path, fit):
    encoder = replace(
        retlab.load_encoder("timm:test_resnet", pretrained=False), preprocessing=retlab.Preprocessing(64, fit)
    )
    with pytest.raises(retlab.UserError, match=r"can't pad.*onnx"):
        retlab.export(encoder, "timm", tmp_path)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_adds_a_fresh_head_to_a_saved_encoder(tmp_path, name):
    encoder = retlab.load_encoder(f"timm:{name}", pretrained=False)
    encoder.save(Location.of(tmp_path))
    network = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=5).eval()
    images = torch.randn(1, 3, 160, 160)
    assert network(images).shape == (1, 5)
    network.reset_classifier(0)
    torch.testing.assert_close(network(images), encoder.model(images))
    assert by_timm(tmp_path, WIDE).shape == (1, encoder.width)


def test_of_joined_views_timm_gets_only_a_vit_that_was_trained(tmp_path):
    run = shutil.copytree(SAMPLES / "textured-run", tmp_path / "run")
    for untrained in (run, SAMPLES / "joined-fit/model/encoder", run / "encoder/lesions"):
        with pytest.raises(retlab.UserError, match="--format onnx"):
            retlab.export(untrained, "timm", tmp_path / "timm")

    weights = load_file(run / "encoder/model.safetensors")
    save_file(weights | {"norm.bias": weights["norm.bias"] + 1}, run / "encoder/model.safetensors")
    with pytest.warns(UserWarning, match="views"):
        retlab.export(run, "timm", tmp_path / "timm")
    start, exported = (retlab.load_encoder(folder).embed(WIDE) for folder in (run / "start", tmp_path / "timm"))
    np.testing.assert_allclose(exported, start + 1, atol=1e-4)


def test_a_card_credits_the_start_names_no_path_and_goes_with_an_export(tmp_path, monkeypatch):
    folder, summary = tmp_path / "encoder", {"steps": 40, "photographs": 900, "synthetic": False}
    tiny_vit().save(Location.of(folder))
    changes = {"model.encoder": f"retfound@{tmp_path}/Jane.pth", "model.image_size": 48, "model.pretrained": True}
    changes |= {"loss.aux_weight": 0.1, "loss.aux_encoder": f"{tmp_path}/Jane"}
    write_encoder_card(Location.of(folder), load_recipe("paper", changes), summary)
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.base_model) == ("cc-by-nc-4.0", "YukunZhou/RETFound_mae_natureCFP")
    assert all(words in card.text for words in ("40 steps", "900 fundus", "HighFreqMI 0.1", "not for diagnosis"))
    assert "Jane" not in card.content

    monkeypatch.chdir(tmp_path)
    WIDE.save("eye.jpg")
    found = []
    for block in card.text.split("```python")[1:]:
        exec(block.partition("```")[0].replace("THIS_FOLDER", "encoder"), names := {})
        found.append(np.array(names["features"].tolist()))
    np.testing.assert_allclose(*found, atol=1e-4)

    exported = ModelCard.load(Path(retlab.export(folder, "timm", "exported").out, "README.md"))
    assert (exported.data.license, "40 steps" in exported.text) == ("cc-by-nc-4.0", True)
    assert "retlab.load_encoder" not in exported.text

    write_encoder_card(Location.of("next"), load_recipe("paper", {"model.encoder": str(tmp_path)}), summary)
    assert ModelCard.load("next/README.md").data.license == "cc-by-nc-4.0"
