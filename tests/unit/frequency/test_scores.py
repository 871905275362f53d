import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage

import retlab
from retlab.config.settings import FrequencySettings
from retlab.data.augment import Transform, apply_transforms
from retlab.data.synthetic import synthetic_eye
from retlab.frequency import on_device
from retlab.frequency.scores import top_tokens


def scores_by_the_equations(image, patch_size):
    rgb = image / 255
    height, width, _ = rgb.shape
    scale = max(height, width) / 224
    grey, green, sigma = rgb.mean(2), rgb[..., 1], 10.1332 * scale
    inside = (grey > 0.0869 * grey.max()).astype(float)
    field = ndimage.gaussian_filter(inside, sigma, mode="constant", radius=int(6 * sigma + 1) // 2).clip(0, 1)
    green = (green - green.min()) / (np.ptp(green) + 1e-12) * field
    green = ndimage.gaussian_filter(green, 0.5185 * scale, mode="constant", radius=round(scale))
    u, v = np.mgrid[:height, :width]
    gain = 1 / (1 + (14.047 / np.hypot(u - height // 2, v - width // 2).clip(1e-9)) ** 4)
    magnitude = np.abs(np.fft.ifft2(np.fft.ifftshift(gain * np.fft.fftshift(np.fft.fft2(green))))) * (field > 0.6701)
    return magnitude.reshape(height // patch_size, patch_size, -1, patch_size).mean((1, 3)).ravel()


def test_scores_match_the_stored_float64_answers(real_data):
    answers = json.loads((real_data / "token-scores/scores.json").read_text())
    images = np.stack([np.asarray(Image.open(real_data / "token-scores" / name).convert("RGB")) for name in answers])
    scores = retlab.token_scores(images)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, list(answers.values()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("height", "width", "patch_size"), [(224, 224, 14), (448, 448, 16), (63, 105, 7)])
def test_scores_match_scipy_at_any_size(height, width, patch_size):
    image = np.asarray(synthetic_eye(3, width, lesions=4).image)[:height]
    expected = scores_by_the_equations(image, patch_size)
    np.testing.assert_allclose(retlab.token_scores(image[None], patch_size)[0], expected, atol=1e-5)


@pytest.mark.parametrize("grey", [0, 200])
def test_a_constant_image_still_has_its_quarter_of_tokens(grey):
    scores = retlab.token_scores(np.full((1, 224, 224, 3), grey, np.uint8))
    assert top_tokens(scores, 0.25).tolist() == [list(range(64))]


@given(arrays(np.float32, (2, 16), elements=st.sampled_from([0, 0.25, 1])), st.integers(1, 16))
def test_top_tokens_are_the_highest_with_ties_to_the_lower_index(scores, count):
    expected = [sorted(sorted(range(16), key=lambda i: (-row[i], i))[:count]) for row in scores]
    assert top_tokens(scores, count / 16).tolist() == expected
    assert on_device.top_tokens(torch.tensor(scores), count / 16).tolist() == expected


@given(st.floats(1, 60), st.integers(1, 20), st.floats(0.1, 40), st.floats(0.1, 9), st.integers(0, 30))
def test_the_device_gives_the_same_scores_for_any_filter(cutoff, order, fov_sigma, blur_sigma, radius):
    settings = FrequencySettings(
        cutoff=cutoff, order=order, fov_sigma=fov_sigma, blur_sigma=blur_sigma, blur_radius=radius
    )
    images = np.asarray(synthetic_eye(3, 112, lesions=4).image)[None]
    expected = on_device.token_scores(torch.tensor(images), 14, settings)
    np.testing.assert_allclose(retlab.token_scores(images, 14, settings), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "row", "column"),
    [
        (Transform(), 11, 5),
        (Transform(flip=True), 11, 10),
        (Transform(left=0.125, top=0.375, width=0.5, height=0.5), 11, 7),
    ],
)
def test_the_best_token_follows_a_lesion_through_a_flip_and_a_crop(transform, row, column):
    image = np.asarray(synthetic_eye(0).image).copy()
    image[158:166, 75:83] = (255, 255, 160)
    scores = retlab.token_scores(apply_transforms(image[None], [transform]))
    assert divmod(int(scores.argmax()), 16) == (row, column)
    assert 16 * row + column in top_tokens(scores, 0.25)[0]


@pytest.mark.parametrize("images", [np.zeros((1, 28, 28, 3)), np.zeros((1, 30, 28, 3), np.uint8)])
def test_other_arrays_are_refused(images):
    with pytest.raises(retlab.UserError):
        retlab.token_scores(images)
