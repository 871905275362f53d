"""What needs downloaded weights: agreement with transformers."""

import numpy as np
import pytest
import torch

import retlab
from retlab.data.synthetic import synthetic_eye
from retlab.data.tasks import Task
from retlab.evaluation.zero_shot import zero_shot_logits


@pytest.mark.parametrize("size", [224, 518])
def test_dinov2_small_matches_transformers(size):
    from transformers import Dinov2Model

    eyes = [synthetic_eye(1, lesions=1).image]
    encoder = retlab.load_encoder("dinov2-small", image_size=size)
    pixels = encoder.normalise(torch.tensor(np.stack([encoder.preprocessing.pixels(eye) for eye in eyes])))
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()(pixels)
        tokens = encoder.model.forward_features(pixels)
    print(f"largest difference at {size}: {(tokens - expected.last_hidden_state).abs().max():.1e}")
    torch.testing.assert_close(tokens, expected.last_hidden_state, atol=1e-3, rtol=0)
    np.testing.assert_allclose(encoder.embed(eyes), expected.pooler_output, atol=1e-3)


def test_dinov2_small_keeps_its_features_in_int8():
    encoder = retlab.load_encoder("dinov2-small")
    pixels = np.stack([encoder.preprocessing.pixels(synthetic_eye(seed, lesions=3).image) for seed in range(2)])
    exact, rounded = (torch.tensor(encoder.embed_pixels(pixels, dtype)) for dtype in (torch.float32, torch.int8))
    assert torch.cosine_similarity(exact, rounded).min() > 0.985


def test_siglip_gives_transformers_own_logits():
    from transformers import PreTrainedTokenizerFast, SiglipImageProcessorPil, SiglipModel

    name, sentences = "google/siglip-base-patch16-224", ["A retinal fundus photograph.", "two cats on a sofa"]
    eye, encoder = synthetic_eye(1, 300, 3).image.crop((0, 20, 300, 280)), retlab.load_encoder("siglip")
    task, texts = Task("any", "multiclass", ()), encoder.text.embed(sentences)[:, None]
    found = zero_shot_logits(task, encoder.project(encoder.embed(eye)), texts, encoder.text.logit_scale)
    tokenizer, model = PreTrainedTokenizerFast.from_pretrained(name), SiglipModel.from_pretrained(name).eval()
    ids = tokenizer(sentences, padding="max_length", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        output = model(input_ids=ids, **SiglipImageProcessorPil.from_pretrained(name)(eye, return_tensors="pt"))
        expected = (output.logits_per_image - model.logit_bias).numpy()
    print(f"largest difference: {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert found[0, 0] > found[0, 1] + 5
