import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

import retlab
from retlab.clinical.candidates import candidates_from
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.synthetic import synthetic_eye
from retlab.encoders.adapting import adapted
from retlab.encoders.joined import FIELD_INPUT, POOLED, JoinedNetwork
from retlab.encoders.mixing import DAMPING, fit_mixing
from retlab.encoders.timm_models import with_views
from retlab.io.storage import Location
from retlab.pretraining.lesion_training import untrained_network
from support.models import tiny_vit

EYES = [Image.fromarray(FIELD_INPUT.pixels(synthetic_eye(seed, 448).image)) for seed in range(3)]


@pytest.fixture(scope="module")
def views():
    whole = adapted(tiny_vit(64, patch_size=16), readout="blocks+patches")
    lesions = untrained_network(LesionNetworkSettings(network={"width": 4}))
    return whole, lesions, with_views(whole, JoinedNetwork(whole.model, whole.preprocessing, POOLED, lesions.model))


def test_each_view_gives_what_its_own_encoder_gives(views):
    whole, lesions, joined = views
    found = np.split(joined.embed(EYES), [whole.width, 2 * whole.width], 1)
    images = joined.normalise(torch.tensor(np.stack(EYES)))
    corners = zip(EYES, *(side.tolist() for side in joined.model.disc_corner(images)), strict=True)
    padded = ((np.pad(eye, ((99, 99), (99, 99), (0, 0)), "edge"), 99 + top, 99 + left) for eye, top, left in corners)
    crops = [eye[top : top + 128, left : left + 128] for eye, top, left in padded]
    assert found[0] == pytest.approx(whole.embed(EYES), abs=0.05)  # Pillow rounds to whole grey levels
    assert found[1] == pytest.approx(adapted(whole, 128).embed(crops), abs=1e-4)
    assert found[2] == pytest.approx(lesions.embed(EYES), abs=1e-5)


def test_the_crop_is_centred_on_the_disc(views):
    rows, columns = np.indices((448, 448))
    pixels = np.where((np.hypot(rows - 224, columns - 224) < 220)[..., None], (150, 70, 30), 0).astype(np.uint8)
    pixels[np.hypot(rows - 200, columns - 340) < 28] = (250, 210, 120)
    top, left = views[2].model.disc_corner(views[2].normalise(torch.tensor(pixels[None])))
    assert (int(top) + 64, int(left) + 64) == pytest.approx((200, 340), abs=12)


def test_it_is_saved_whole_and_timm_opens_its_vit(views, tmp_path):
    whole, _, joined = views
    joined.save(Location.of(tmp_path))
    again, plain = retlab.load_encoder(tmp_path), retlab.load_encoder(f"{tmp_path},readout=cls")
    fewer = with_views(whole, joined.model.changed(parts={"whole": 1, "lesions": 1}))
    assert again.fingerprint == joined.fingerprint != fewer.fingerprint
    assert (again.embed(EYES) == joined.embed(EYES)).all()
    images = plain.normalise(torch.tensor(np.asarray(EYES[0].resize((64, 64), Image.Resampling.BICUBIC))[None]))
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images)
    assert plain.embed(EYES[0]) == pytest.approx(theirs.detach().numpy(), abs=1e-4)


def test_another_size_keeps_every_view_and_another_pooling_is_refused(views):
    whole, _, joined = views
    larger = adapted(joined, image_size=96)
    assert (larger.readout, larger.width) == ("joined", joined.width)
    assert larger.embed(EYES)[:, : whole.width] == pytest.approx(adapted(whole, 96).embed(EYES), abs=0.05)
    with pytest.raises(retlab.UserError, match="readout=cls"):
        adapted(joined, pooling="mean")


@pytest.mark.parametrize("count", [20, 400])
def test_mixing_keeps_each_views_weight_through_z_scoring(count):
    random = np.random.default_rng(0)
    features = (random.normal(size=(count, 64)) * random.uniform(1, 50, 64) + 7).astype(np.float32)
    shares = np.r_[np.full(60, 0.6 / 60), np.full(4, 0.4 / 4)]
    mixing = fit_mixing(torch.tensor(features), torch.zeros(3, 64), shares, 64, 0)
    mixed = (features - mixing["centre"].numpy()) @ mixing["weight"].numpy()
    weighted = scale(features) * np.sqrt(64 * shares)
    assert mixed @ mixed.T == pytest.approx(weighted @ weighted.T, abs=0.01)
    assert np.corrcoef((scale(mixed) @ scale(mixed).T).ravel(), (mixed @ mixed.T).ravel())[0, 1] > 0.95


def test_a_probe_on_damped_features_is_one_that_is_also_penalised_for_following_the_camera():
    random = np.random.default_rng(0)
    features, truth = scale(random.normal(size=(200, 8))), random.normal(size=200)
    changes = random.normal(size=(5, 8)) * 0.1
    mixing = fit_mixing(torch.tensor(features), torch.tensor(changes), np.full(8, 1 / 8), 8, 0)
    mixed = features @ mixing["weight"].numpy()
    penalty = 30 * (np.eye(8) + DAMPING * changes.T @ changes / 5 / 8)
    expected = features @ np.linalg.solve(features.T @ features + penalty, features.T @ truth)
    assert Ridge(30, fit_intercept=False).fit(mixed, truth).predict(mixed) == pytest.approx(expected, abs=1e-5)


def test_each_candidates_encoder_gives_its_columns_of_the_source(views):
    whole, _, joined = views
    candidates = [*candidates_from(joined, True), *candidates_from(whole, True)]
    assert len({one.name for one in candidates}) == 3
    for one in candidates:
        assert one.encoder.embed(EYES[0]) == pytest.approx(one.source.embed(EYES[0])[:, one.columns], abs=1e-5)
        assert one.shares.sum() == pytest.approx(1)
