import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retlab.encoders import int8
from retlab.encoders.int8 import Int8Layers, Int8Linear
from support.models import tiny_vit


def random_layer(seed, tokens, inputs, outputs):
    random = torch.Generator().manual_seed(seed)
    shapes = (tokens, inputs), (outputs, inputs), (outputs,)
    return [torch.randn(shape, generator=random) for shape in shapes]


@given(st.integers(0, 99), st.integers(1, 9), st.integers(2, 400), st.integers(1, 40), st.floats(-5, 5))
def test_a_layer_errs_by_no_more_than_its_two_roundings_allow(seed, count, width, outputs, offset):
    tokens, weight, bias = random_layer(seed, count, width, outputs)
    tokens += offset
    token_error = (tokens.amax(1, keepdim=True) - tokens.amin(1, keepdim=True)) / 255 / 2
    weight_error = weight.abs().amax(1) / 63 / 2
    bound = token_error * weight.abs().sum(1) + (tokens.abs() + token_error).sum(1, keepdim=True) * weight_error
    error = Int8Linear(weight, bias)(tokens) - (tokens @ weight.T + bias)
    assert (error.abs() <= bound + 1e-3).all()


def test_the_largest_products_do_not_overflow():
    tokens, weight = torch.ones(2, 1536), torch.ones(3, 1536)
    tokens[:, 0] = 0
    assert Int8Linear(weight)(tokens).numpy() == pytest.approx(np.full((2, 3), 1535), rel=1e-5)


def test_a_constant_token_and_a_dead_output_are_exact():
    weight = torch.stack([torch.zeros(8), torch.ones(8)])
    assert Int8Linear(weight)(torch.full((1, 8), 3.0)).tolist() == [pytest.approx([0, 24], abs=1e-4)]


def test_a_device_without_the_kernel_computes_the_same(monkeypatch):
    tokens, weight, bias = random_layer(0, 20, 384, 64)
    expected = Int8Linear(weight, bias)(tokens)
    monkeypatch.setattr(int8, "has_fast_int8", lambda _: False)
    torch.testing.assert_close(Int8Linear(weight, bias)(tokens), expected, atol=1e-3, rtol=0)


def test_narrow_layers_stay_exact():
    tokens, weight, bias = random_layer(0, 4, 384, 7)
    with Int8Layers():
        found = torch.nn.functional.linear(tokens, weight, bias)
    assert torch.equal(found, torch.nn.functional.linear(tokens, weight, bias))


def test_features_are_near_float32s_whatever_else_is_in_the_batch():
    encoder = tiny_vit(embed_dim=256, depth=2)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 48, 48, 3), np.uint8)
    pixels[1:] //= 8
    exact, rounded = encoder.embed_pixels(pixels), encoder.embed_pixels(pixels, torch.int8)
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03
    np.testing.assert_allclose(encoder.embed_pixels(pixels[1:2], torch.int8), rounded[1:2], atol=2e-3)
    np.testing.assert_array_equal(encoder.embed_pixels(pixels), exact)
