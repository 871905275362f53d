import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import retlab
from retlab.data.synthetic import synthetic_eye
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.weights import read_tensors
from retlab.io.storage import Location

EYES = [synthetic_eye(seed, lesions=seed).image for seed in range(2)]
TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2}


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_plain_timm_loads_a_saved_encoder_with_its_preprocessing(tmp_path, architecture):
    encoder = retlab.load_encoder(f"timm:{architecture}", pretrained=False, image_size=112, model_args=TINY)
    encoder.save(Location.of(tmp_path))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    wide = EYES[0].crop((0, 30, 224, 190))
    np.testing.assert_allclose(encoder.embed([wide]), model(transform(wide)[None]).detach(), atol=1e-5)
    for name in (tmp_path, f"timm:local-dir:{tmp_path}"):
        assert retlab.load_encoder(name).fingerprint == encoder.fingerprint
    assert retlab.load_encoder(tmp_path, image_size=224).embed(EYES).shape == (2, 32)


def test_a_timm_model_with_a_classifier_is_still_loaded_strictly(tmp_path):
    model = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    for name in (tmp_path, f"timm:local-dir:{tmp_path}"):
        assert retlab.load_encoder(name).width == model.num_features
    del model.norm.bias
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    for name in (tmp_path, f"timm:local-dir:{tmp_path}"):
        with pytest.raises(retlab.UserError, match=r"norm\.bias"):
            retlab.load_encoder(name)


def test_embed_takes_paths_images_and_arrays(tmp_path):
    encoder = retlab.load_encoder("timm:vit_tiny_patch16_224", pretrained=False, model_args=TINY)
    EYES[0].save(tmp_path / "eye.png")
    features = encoder.embed([tmp_path / "eye.png", EYES[0], np.asarray(EYES[0])], batch_size=2)
    np.testing.assert_allclose(features, encoder.embed(str(tmp_path / "eye.png")).repeat(3, 0), atol=1e-5)
    assert encoder.embed([]).shape == (0, 32)
    with pytest.raises(retlab.UserError, match=r"absent\.png"):
        encoder.embed([tmp_path / "absent.png"])


@pytest.mark.parametrize(("fit", "rows"), [("pad", [2, 3, 4, 5]), ("pad-corner", [0, 1, 2, 3]), ("crop", range(8))])
def test_padding_is_black_and_keeps_the_aspect_ratio(fit, rows):
    pixels = Preprocessing(8, fit).pixels(Image.new("RGB", (40, 20), "white"))
    assert np.flatnonzero(pixels.any((1, 2))).tolist() == list(rows)


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_pickled_payload_is_refused_and_arguments_are_allowed(tmp_path):
    file = Location.of(tmp_path / "weights.pth")
    torch.save(
        {"model": {"a": torch.ones(1)}, "args": argparse.Namespace(out=tmp_path), "best": np.float64(1)}, file.uri
    )
    assert list(read_tensors(file, "model")) == ["a"]
    torch.save({"model": {"a": torch.ones(1)}, "args": Payload(str(tmp_path / "ran"))}, file.uri)
    with pytest.raises(retlab.UserError, match="could run code"):
        read_tensors(file, "model")
    assert not Path(tmp_path / "ran").exists()
