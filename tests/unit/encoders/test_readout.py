"""Read-outs, sizes and poolings are met or refused, and users' own encoders plug in."""

import numpy as np
import pytest
import torch
from torch import nn

import retlab
from retlab.config.features import FeatureSettings
from retlab.config.loading import load_recipe
from retlab.data.synthetic import synthetic_eye
from retlab.encoders.adapting import adapted
from retlab.encoders.vit import Vit
from retlab.io.storage import Location
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.workflows.features import as_encoder
from support import PROJECT
from support.clip import small_clip
from support.models import tiny_vit

EYE = synthetic_eye(0, 64, lesions=3).image
EXAMPLE = f"{PROJECT}/docs/examples/my_encoder.py:GreenDetail"


def images_for(encoder):
    return encoder.normalise(torch.tensor(encoder.preprocessing.pixels(EYE))[None])


def cnn():
    return retlab.load_encoder("timm:test_resnet", pretrained=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_vit(depth=12, reg_tokens=2).save(Location.of(saved := tmp_path_factory.mktemp("saved") / "tiny"))
    return saved


@pytest.mark.parametrize(("readout", "blocks"), [("blocks", range(12, 3, -1)), ("blocks+patches", (12, 9, 6))])
def test_a_read_out_joins_timms_own_intermediates(folder, readout, blocks):
    plain, encoder = retlab.load_encoder(folder), retlab.load_encoder(folder, readout=readout)
    with torch.no_grad():
        layers = plain.model.get_intermediate_layers(images_for(plain), 12, return_prefix_tokens=True, norm=True)
    expected = []
    for patches, prefix in (layers[block - 1] for block in blocks):
        expected += [prefix[:, 0]] if readout == "blocks" else [prefix[:, 0], patches.mean(1), patches.amax(1)]
    np.testing.assert_allclose(encoder.embed(EYE), torch.cat(expected, 1), atol=1e-5)


def test_each_choice_has_its_own_fingerprint_and_survives_saving(folder, tmp_path):
    options = ["", ",readout=blocks", ",readout=blocks+patches", ",image_size=32", ",pooling=mean,readout=blocks"]
    encoders = [retlab.load_encoder(f"{folder}{option}") for option in options]
    assert [encoder.name for encoder in encoders] == [f"tiny{option}" for option in options]
    assert len({encoder.fingerprint for encoder in encoders}) == len(options)
    assert adapted(encoders[1], readout="cls").fingerprint == encoders[0].fingerprint
    for encoder in encoders:
        encoder.save(Location.of(tmp_path))
        np.testing.assert_array_equal(retlab.load_encoder(tmp_path).embed(EYE), encoder.embed(EYE))


def test_an_object_gets_the_settings_as_its_name_does_and_is_left_as_it_was(folder):
    settings = FeatureSettings(image_size=64, pooling="mean", readout="blocks")
    given = retlab.load_encoder(folder)
    before = given.embed(EYE)
    np.testing.assert_allclose(
        as_encoder(given, settings).embed(EYE), as_encoder(folder, settings).embed(EYE), atol=1e-5
    )
    np.testing.assert_array_equal(given.embed(EYE), before)
    alone = as_encoder(f"{folder},image_size=32,readout=cls", settings)
    assert (alone.preprocessing.size, alone.readout, alone.model.global_pool) == (32, "cls", "avg")


def test_a_cnn_takes_any_size_and_the_pooling_that_it_has(tmp_path):
    cnn().save(Location.of(tmp_path))
    for given in (cnn(), tmp_path):
        assert as_encoder(given, FeatureSettings(image_size=40, pooling="mean")).preprocessing.size == 40


def test_an_encoder_whose_pooling_is_fixed_keeps_it_and_says_so(tmp_path):
    small_clip(tmp_path)
    for given, pooling in [(cnn(), "cls"), (f"openclip@{tmp_path}", "mean")]:
        with pytest.warns(UserWarning, match=f"can't be pooled by {pooling}, and keeps its own"):
            pooled = as_encoder(given, FeatureSettings(pooling=pooling))
        assert pooled.fingerprint == as_encoder(given, FeatureSettings()).fingerprint


def test_what_cant_be_done_is_refused(folder, tmp_path):
    small_clip(tmp_path)
    fixed = retlab.Encoder("fixed", nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), retlab.Preprocessing(4))
    for given, settings, message in [
        (cnn(), {"readout": "blocks"}, "write ,readout=cls after its name"),
        (fixed, {"image_size": 8}, "can't take images of 8 pixels"),
        (f"openclip@{tmp_path}", {"readout": "blocks", "projected": True}, "takes no read-out"),
        (f"{folder},size=64", {}, "no option 'size'. It has: image_size"),
        (f"{folder},readout=all", {}, "'blocks'"),
    ]:
        with pytest.raises(retlab.UserError, match=message):
            as_encoder(given, FeatureSettings(**settings))
    with pytest.raises(retlab.UserError, match="Give it once"):
        retlab.load_encoder(f"{folder},image_size=32", image_size=64)
    with pytest.raises(retlab.UserError, match="without a read-out"):
        Vit(retlab.load_encoder(folder, readout="blocks"))


def test_a_clip_models_zero_shot_features_ignore_its_read_out(tmp_path):
    small_clip(tmp_path)
    plain, wide = (retlab.load_encoder(f"openclip@{tmp_path}", readout=name) for name in ("cls", "blocks+patches"))
    assert wide.width == 2 * 3 * plain.width
    np.testing.assert_allclose(wide.project(wide.embed(EYE)), plain.project(plain.embed(EYE)), atol=1e-5)


def test_the_example_is_an_auxiliary_encoder_at_any_size():
    settings = load_recipe("demo", {"loss": {"aux_encoder": EXAMPLE, "aux_weight": 1, "aux_image_size": 96}})
    encoder = load_teachers(settings, tiny_vit())["auxiliary"]
    assert (encoder.name, encoder.preprocessing.size, encoder.embed(EYE).shape) == ("GreenDetail", 96, (1, 18))


def test_own_code_gives_the_same_weights_each_time_and_an_edit_a_new_fingerprint(tmp_path):
    file = tmp_path / "own_encoders.py"
    file.write_text(
        "import retlab, torch\n"
        "class Random(retlab.Encoder):\n"
        "    def __init__(self):\n"
        "        network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))\n"
        "        super().__init__('random', network, retlab.Preprocessing(4))\n"
    )
    first, again = (retlab.load_encoder(f"{file}:Random") for _ in range(2))
    assert first.fingerprint == again.fingerprint
    file.write_text(file.read_text() + "# edited\n")
    assert retlab.load_encoder(f"{file}:Random").fingerprint != first.fingerprint
    for name, message in (("collections:Counter", "not Counter"), ("torch.nn:Linear", "failed with TypeError")):
        with pytest.raises(retlab.UserError, match=message):
            retlab.load_encoder(name)
