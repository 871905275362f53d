import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from sklearn.datasets import load_sample_images

from retlab.data.field_of_view import field_mask
from retlab.data.photographs import as_rgb_image, decode_stored, encode_jpeg
from retlab.data.quality import measure_quality
from retlab.data.synthetic import synthetic_eye

SPOILT = {
    "dark": lambda image: image.point(lambda level: level // 10),
    "overexposed": lambda image: image.point(lambda level: min(255, 6 * level)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 100)),
    "cut off": lambda image: image.crop((0, 0, image.width, 0.45 * image.height)),
}


def reasons(images):
    return [measure_quality(decode_stored(encode_jpeg(image))).reason for image in images]


@pytest.mark.parametrize("reason", SPOILT)
def test_a_spoilt_synthetic_eye_is_flagged_for_its_fault(reason):
    eyes = [synthetic_eye(seed, 448, lesions=12 * seed).image for seed in range(2)]
    assert reasons(eyes) == ["", ""]
    assert reasons(map(SPOILT[reason], eyes)) == [reason] * 2


def test_real_photographs_pass_and_their_spoilt_copies_do_not(real_data):
    photographs = [as_rgb_image(file) for file in sorted((real_data / "odir5k/images").iterdir())[2000:3200:20]]
    assert np.mean([not reason for reason in reasons(photographs)]) > 0.9
    for reason in ("dark", "blurred"):
        assert np.mean([bool(found) for found in reasons(map(SPOILT[reason], photographs))]) >= 0.9


def on_a_slide(eye):
    """In a pale mount that is grainy and unevenly lit."""
    framed = ImageOps.expand(eye, (160, 60))
    shading = np.linspace(-25, 25, framed.width)[:, None]
    grain = np.random.default_rng(0).normal(0, 6, (framed.height, framed.width, 1))
    mount = np.clip((215, 210, 200) + shading + grain, 0, 255).astype(np.uint8)
    return Image.fromarray(np.where(field_mask(framed)[..., None], framed, mount))


def test_a_scanned_slide_is_judged_as_its_photograph_is():
    sharp = synthetic_eye(0, 448).image
    eyes = [sharp, SPOILT["blurred"](sharp)]
    in_a_white_mount = [ImageOps.expand(eye, 150, "ivory") for eye in eyes]
    assert reasons(map(on_a_slide, eyes)) == reasons(in_a_white_mount) == ["", "blurred"]


def test_a_close_up_passes_unless_it_is_blurred(real_data):
    close_ups = []
    for file in sorted((real_data / "camera-size").rglob("*.jpg"))[:4]:
        eye = Image.open(file).reduce(4)
        brightness = np.asarray(eye.filter(ImageFilter.GaussianBlur(30)).convert("L"))
        y, x = np.unravel_index(brightness.argmax(), brightness.shape)
        close_ups.append(eye.crop((x - 110, y - 110, x + 110, y + 110)))
    assert reasons(close_ups) == [""] * 4
    assert reasons(image.filter(ImageFilter.GaussianBlur(6)) for image in close_ups) == ["blurred"] * 4


def test_other_pictures_are_not_a_fundus_and_a_red_free_one_is():
    scenes = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    assert set(reasons([*scenes, ImageOps.grayscale(scenes[0]).convert("RGB")])) == {"not a fundus"}
    assert reasons([synthetic_eye(0, 448).image.getchannel("G").convert("RGB")]) == [""]


@given(st.integers(1, 80), st.integers(1, 80), st.integers(0, 255), st.integers(0, 255))
def test_any_picture_has_a_score_that_agrees_with_its_flag(width, height, low, high):
    pixels = np.random.default_rng(0).integers(min(low, high), max(low, high) + 1, (height, width, 3), np.uint8)
    quality = measure_quality(Image.fromarray(pixels))
    assert 0 <= quality.score <= 1
    assert quality.ungradable == (quality.score < 0.5)
