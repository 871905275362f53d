"""Heat maps add up to the model's own log-odds, and lie where its evidence is."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import retlab
from retlab.data.synthetic import synthetic_eye
from retlab.evaluation.probe import fit_probe
from retlab.io.storage import Location
from retlab.models.heatmaps import heat_maps
from retlab.models.loading import load_model
from support import PROJECT
from support.fitted import model_on
from support.models import tiny_vit

SIZE = 224
SAMPLES = PROJECT / "tests/samples/format-1-views"


def eye_for(model, seed=0):
    return model.encoder.preprocessing.pixels(synthetic_eye(seed, 448, 3).image)


@functools.cache
def lesion_model(name):
    encoder = retlab.load_encoder(name)
    features = encoder.embed(synthetic_eye(seed, SIZE, 3 * (seed % 2)).image for seed in range(24))
    train, val = ((features[part], np.arange(24)[part, None] % 2.0) for part in (slice(8, None), slice(8)))
    return model_on(encoder, features, head=fit_probe("binary", 1, train, val, [0.01]))


@pytest.mark.parametrize("kind", ["binary", "multilabel", "regression", "ordinal"])
def test_a_map_adds_up_to_what_the_photograph_changed(kind):
    encoder = tiny_vit()
    features = encoder.embed(synthetic_eye(seed, 48).image for seed in range(40))
    model = model_on(encoder, features, kind, temperature=1 if kind == "regression" else 2)
    if kind == "ordinal":  # with one rival, the log-odds is linear
        model = replace(model, head=replace(model.head, bias=np.array([0, 0, -np.inf])))
    pixels = eye_for(model)
    change = model.head.logits(encoder.embed_pixels(pixels[None]))[0]  # an average photograph's are zero
    (heat,) = heat_maps(model, pixels, [0 if kind == "regression" else 1])
    if kind == "regression":
        assert heat.sum() == pytest.approx(change[0] / model.head.logits(features).std(), rel=0.3)
    else:
        expected = change[1] - change[0] if kind == "ordinal" else change[-1]
        assert heat.sum() == pytest.approx(expected / 2, rel=1e-3)


@pytest.mark.parametrize("name", ["joined-fit", "textured-fit"])
def test_the_map_of_joined_views_adds_up_to_the_difference_between_two_photographs(name):
    model = load_model(Location.of(SAMPLES / name / "model"))
    photographs = [eye_for(model, seed) for seed in (0, 2)]
    images = model.encoder.normalise(torch.tensor(np.stack(photographs)))
    is_mirrored = (model.encoder.model.oriented(images, images) != images).flatten(1).any(1)
    photographs = [np.array(eye[:, ::-1]) if flip else eye for eye, flip in zip(photographs, is_mirrored, strict=True)]
    first, second = model.head.logits(model.encoder.embed_pixels(np.stack(photographs)))[:, 0]
    sums = [heat_maps(model, pixels, [1])[0].sum() for pixels in photographs]
    assert sums[0] - sums[1] == pytest.approx(first - second, rel=1e-2)


def test_a_mirrored_photograph_gets_the_mirrored_map():
    model = load_model(Location.of(SAMPLES / "textured-fit/model"))
    pixels = eye_for(model)
    (heat,), (mirrored,) = (heat_maps(model, np.array(eye), [1]) for eye in (pixels, pixels[:, ::-1]))
    assert heat.any()
    assert mirrored[:, ::-1] == pytest.approx(heat, abs=1e-3 * float(np.abs(heat).max()))


def test_each_part_gives_heat_only_as_far_as_the_head_reads_it():
    model = load_model(Location.of(SAMPLES / "joined-fit/model"))
    network, pixels = model.encoder.model, eye_for(model)
    part = np.repeat(list(network.widths()), list(network.widths().values()))

    def map_from(name):
        head = replace(model.head, weight=model.head.weight * (part == name)[:, None])
        return np.abs(heat_maps(replace(model, head=head), pixels, [1])[0])

    images = model.encoder.normalise(torch.tensor(pixels[None]))
    top, left, side = (length // 16 for length in network.places(images)[network.views.index("disc")])
    near_disc = np.zeros((28, 28), bool)
    near_disc[max(0, top - 2) : top + side + 4, max(0, left - 2) : left + side + 4] = True
    assert map_from("disc")[near_disc].any()
    assert not map_from("disc")[~near_disc].any()
    assert map_from("whole").std() > 0.1 * map_from("whole").mean()
    assert map_from("lesions")[~near_disc].any()


@pytest.mark.parametrize(
    "name",
    ["dinov2-small", "resnet50", pytest.param("dinov2-small,readout=blocks+patches", marks=pytest.mark.exhaustive)],
)
def test_the_peak_falls_on_a_planted_lesion_and_a_healthy_eye_stays_cold(name):
    model, hits, chance, warmth = lesion_model(name), [], [], []
    for seed in range(1000, 1008):
        eye = synthetic_eye(seed, SIZE, 3)
        pixels = model.encoder.preprocessing.pixels(eye.image)
        mask = model.encoder.preprocessing.pixels(Image.fromarray(eye.lesion_mask).convert("RGB"))[..., 0] > 127
        (heat,) = heat_maps(model, pixels, [1])
        cells = (len(heat), SIZE // len(heat)) * 2
        lesions, retina = mask.reshape(cells).any((1, 3)), (pixels.max(2) > 20).reshape(cells).any((1, 3))
        if heat.sum() > 0:  # or else the model has missed this eye
            hits.append(lesions.flat[heat.argmax()])
            chance.append(lesions.sum() / retina.sum())
            warmth.append(heat.max())
    assert len(hits) >= 4
    assert np.mean(hits) > (4 * np.mean(chance) if name == "resnet50" else 0.8)
    healthy = [model.encoder.preprocessing.pixels(synthetic_eye(seed, SIZE, 0).image) for seed in range(1000, 1003)]
    assert np.median([heat_maps(model, pixels, [1])[0].max() for pixels in healthy]) < np.median(warmth) / 4


def test_a_cnns_map_is_one_side_of_its_class_activation_map():
    model, pixels = lesion_model("resnet50"), np.asarray(synthetic_eye(1000, SIZE, 3).image)
    features = model.encoder.model.forward_features(model.encoder.normalise(torch.tensor(pixels[None])))[0].detach()
    activation = np.einsum("cyx,c->yx", features, model.head.weight[:, 0] / model.head.std)
    healthy, diseased = heat_maps(model, pixels, [0, 1])
    expected = (np.sign(diseased.sum()) * (activation - activation.mean())).clip(0)
    np.testing.assert_allclose(diseased / diseased.sum(), expected / expected.sum(), atol=1e-3)
    np.testing.assert_allclose(healthy, -diseased, atol=1e-6)
