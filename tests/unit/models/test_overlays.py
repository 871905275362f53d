import io

import numpy as np
from PIL import Image

from retlab.reports.overlays import heat_overlay

DARK = np.full((64, 64, 3), (90, 30, 10), np.uint8)


def colour(total, grid=2):
    """Where an even map that adds up to this is drawn."""
    drawn = heat_overlay(DARK, np.full((grid, grid), total / grid**2, np.float32), "")
    return np.array(Image.open(io.BytesIO(drawn)).getpixel((670, 250)))


def test_heat_is_yellow_over_a_dark_photograph_too():
    red, green, blue = colour(100)
    assert min(red, green) > 200 > 40 > blue


def test_all_maps_have_one_scale_whatever_their_grid():
    assert np.ptp(colour(-20)) < 3
    assert np.ptp(colour(0.1)) < 6 < np.ptp(colour(5)) < np.ptp(colour(15))
    np.testing.assert_allclose(colour(15, grid=28), colour(15, grid=7), atol=2)
