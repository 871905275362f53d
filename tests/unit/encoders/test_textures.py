import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.linalg import sqrtm
from sklearn.decomposition import PCA

import retlab
from retlab.clinical.candidates import candidates_from
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.data.synthetic import synthetic_eye
from retlab.encoders.adapting import adapted
from retlab.encoders.joined import FIELD_INPUT, TEXTURED, JoinedNetwork
from retlab.encoders.texture import fit_basis, square_root, texture, token_moments
from retlab.encoders.timm_models import with_views
from retlab.io.storage import Location
from retlab.pretraining.lesion_training import untrained_network
from support.models import tiny_vit

EYES = [Image.fromarray(FIELD_INPUT.pixels(synthetic_eye(seed, 448).image)) for seed in range(3)]


@pytest.fixture(scope="module")
def textured():
    whole = adapted(tiny_vit(64, patch_size=16), readout="blocks+patches")
    reader = with_views(whole, JoinedNetwork(whole.model, whole.preprocessing, TEXTURED))
    with torch.no_grad():
        moments = reader.model.moments(reader.normalise(torch.tensor(np.stack(EYES))))
    lesions = untrained_network(LesionNetworkSettings(network={"width": 4}))
    bases = {view: fit_basis(sums, 4) for view, sums in moments.items()}
    return with_views(whole, JoinedNetwork(whole.model, whole.preprocessing, TEXTURED, lesions.model, bases))


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.45, 2, math.inf]))
def test_a_texture_is_the_root_of_numpys_weighted_covariance(seed, spread):
    random = np.random.default_rng(seed)
    patches, basis = random.normal(5, 1, (64, 6)), np.linalg.qr(random.normal(size=(6, 3)))[0]
    from_centre = np.hypot(*(np.indices((8, 8)) - 3.5) / 4).ravel()
    covariance = np.cov((patches @ basis).T, aweights=np.exp(-((from_centre / spread) ** 2) / 2), ddof=0)
    found = texture(torch.tensor(patches).float()[None, None], torch.tensor(basis).float()[None], spread)
    assert found[0].numpy() == pytest.approx(sqrtm(covariance)[np.triu_indices(3)], abs=1e-3)


def test_a_view_without_any_texture_has_a_root_of_zero():
    assert not square_root(torch.zeros(1, 4, 4)).any()


def test_the_basis_is_scikit_learns_principal_components_half_whitened():
    patches = torch.tensor(np.random.default_rng(0).normal(3, [1, 5, 2, 9, 3], (40, 1, 16, 5))).float()
    basis = fit_basis(token_moments(patches[:25], math.inf) + token_moments(patches[25:], math.inf), 3)
    theirs = PCA(3).fit(patches.reshape(-1, 5).numpy())
    expected = theirs.components_.T / theirs.explained_variance_**0.25
    assert basis[0].flip(1).abs().numpy() == pytest.approx(abs(expected), abs=1e-3)


def test_a_right_eye_differs_from_its_mirror_image_in_its_side_alone(textured):
    mirrored = [eye.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for eye in EYES]
    features = textured.embed(EYES)
    of_mirrored = textured.embed(mirrored)
    assert of_mirrored[:, :-1] == pytest.approx(features[:, :-1], abs=1e-5)
    assert (of_mirrored[:, -1] == 1 - features[:, -1]).all()
    assert features.shape[1] == len(textured.model.shares())
    assert not np.allclose(features[0], features[1], atol=1e-3)


def test_the_macula_is_read_from_the_side_away_from_the_disc(textured):
    eye = eye_with_disc_at(210, 350)
    near_disc, far_from_it = eye.copy(), eye.copy()
    near_disc[300:310, 330:340] = far_from_it[300:310, 125:135] = (90, 30, 20)
    widths = textured.model.widths()
    parts = np.split(textured.embed([eye, near_disc, far_from_it]), np.cumsum([*widths.values()]), 1)
    macula = parts[[*widths].index("macula texture")]
    assert macula[1] == pytest.approx(macula[0], abs=1e-6)
    assert macula[2] != pytest.approx(macula[0], abs=1e-4)


def eye_with_disc_at(row, column):
    rows, columns = np.indices((448, 448))
    eye = np.where((np.hypot(rows - 224, columns - 224) < 222)[..., None], (150, 70, 30), 0).astype(np.uint8)
    eye[np.hypot(rows - row, columns - column) < 28] = (250, 210, 120)
    return eye


@pytest.mark.parametrize(("disc", "fovea"), [((212, 116), (222, 266)), ((220, 180), (230, 330))])
def test_the_macula_follows_the_disc(textured, disc, fovea):
    image = textured.normalise(torch.tensor(eye_with_disc_at(*disc)[None]))
    top, left, side = textured.model.places(image)[textured.model.views.index("macula")]
    assert (top + side / 2, left + side / 2) == pytest.approx(fovea, abs=8)


@pytest.mark.parametrize("surround", [0, 40, 255])
@pytest.mark.parametrize(("size", "corner"), [((900, 600), (300, 60)), ((520, 700), (30, 200))])
def test_a_cameras_frame_and_surround_are_cut_away(textured, size, corner, surround):
    eye = eye_with_disc_at(210, 120)
    framed = Image.new("RGB", size, (surround,) * 3)
    framed.paste(Image.fromarray(eye), corner, Image.fromarray(eye.any(2)))
    differs = np.abs(textured.preprocessing.pixels(framed).astype(int) - eye).max(2) > 30
    assert differs.mean() < 0.03  # the rim


def test_a_photograph_whose_field_fills_its_frame_is_not_resampled(textured):
    eye = eye_with_disc_at(210, 120)
    assert (textured.preprocessing.pixels(Image.fromarray(eye)) == eye).all()


def test_it_is_saved_whole_and_is_one_candidate_for_fit(textured, tmp_path):
    textured.save(Location.of(tmp_path))
    again = retlab.load_encoder(tmp_path)
    assert again.fingerprint == textured.fingerprint
    assert (again.embed(EYES) == textured.embed(EYES)).all()
    (candidate,) = candidates_from(again, False)
    assert (candidate.encoder, len(candidate.columns)) == (again, again.width)
