import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as vision

from retlab.config.settings import AugmentSettings
from retlab.data import augment_on_device
from retlab.data.augment import Transform, apply_transforms
from retlab.data.synthetic import synthetic_eye

EYE = np.asarray(synthetic_eye(1, 64, lesions=3).image)


def test_the_neutral_view_changes_nothing():
    np.testing.assert_array_equal(apply_transforms(EYE[None], [Transform()])[0], EYE)


def test_one_warp_equals_pillows_rotation_crop_and_flip():
    transform = Transform(degrees=90, left=0.25, top=0.125, width=0.5, height=0.75, flip=True)
    expected = Image.fromarray(EYE).rotate(90).resize((64, 64), Image.Resampling.BILINEAR, box=(16, 8, 48, 56))
    np.testing.assert_allclose(
        apply_transforms(EYE[None], [transform])[0], np.asarray(expected)[:, ::-1].astype(int), atol=1
    )


def test_colours_match_torchvision():
    image = torch.tensor(EYE).permute(2, 0, 1) / 255
    expected = vision.adjust_saturation(vision.adjust_contrast(vision.adjust_brightness(image, 1.2), 0.8), 1.3)
    actual = apply_transforms(EYE[None], [Transform(brightness=1.2, contrast=0.8, saturation=1.3)])[0]
    np.testing.assert_allclose(actual, expected.permute(1, 2, 0) * 255, atol=1.5)  # two roundings to 8 bits


@given(st.integers(0, 2**32))
def test_drawn_views_keep_to_their_settings(seed):
    transform = Transform.draw(np.random.default_rng(seed), AugmentSettings())
    assert 0.2 <= transform.width * transform.height <= 1
    assert 3 / 4 <= transform.width / transform.height <= 4 / 3
    assert 0 <= transform.left <= 1 - transform.width
    assert 0 <= transform.top <= 1 - transform.height
    assert abs(transform.degrees) <= 10
    assert all(0.7 <= factor <= 1.3 for factor in (transform.brightness, transform.contrast, transform.saturation))


@given(st.integers(0, 2**32))
def test_opencvs_images_are_the_devices_within_rounding(seed):
    transform = Transform.draw(np.random.default_rng(seed), AugmentSettings(rotation=180, brightness=0.9))
    numbers = torch.tensor(transform.as_numbers(len(EYE))[None])
    in_floats = augment_on_device.apply_transforms(torch.tensor(EYE[None]), numbers)
    difference = apply_transforms(EYE[None], [transform]).astype(int) - in_floats.numpy()
    assert np.abs(difference).max() <= 3
    assert abs(difference.mean()) < 0.6
