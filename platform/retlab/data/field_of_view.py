"""Where the retina is in the frame."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the frame
WHOLE_FRAME: Box = (0, 0, 1, 1)
WORKING_SIDE = 256
DARK_SURROUND, WHITE_SURROUND = 70, 240
PLAIN_NOISE = 6  # grey levels, in three quarters of the corners of a surround of any other colour
CONTRAST_SHARE = 0.08  # of the retina's difference from the surround
LINE_SHARE = 0.1  # of the fullest row or column; burnt-in text and noise fill less
FILLS_FRAME = 0.96  # a field that spans this share of the frame is left alone, since resampling would blur it
SMALLEST_FIELD = 0.6  # of the frame's short side. A smaller patch of light is part of a dark field
BLACK = 10  # the brightest surround that passes for black


@dataclass(frozen=True)
class FieldOfView:
    """The lit part of a photograph, and the colour around it."""

    box: Box
    area: float  # share of the frame
    surround: tuple[float, ...]  # RGB

    @property
    def was_found(self) -> bool:
        """A round field that reaches all four sides fills most of the frame, but not its corners."""
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top) < 0.97 or 0.6 < self.area < 0.97

    @property
    def is_round(self) -> bool:
        """It leaves the corners of its box unlit."""
        left, top, right, bottom = self.box
        return self.area < 0.95 * (right - left) * (bottom - top)


def find_field(image: Image.Image) -> FieldOfView:
    """The whole frame, for a photograph with no plain surround."""
    pixels = np.asarray(image.reduce(max(1, max(image.size) // WORKING_SIDE)))
    height, width, _ = pixels.shape
    edge = max(1, min(height, width) // 32)
    ends = np.r_[:edge, -edge:0]
    surround = np.median(pixels[np.ix_(ends, ends)].reshape(-1, 3), axis=0)
    red, green, blue = (np.abs(pixels[..., channel] - surround[channel].astype(np.int16)) for channel in range(3))
    difference = np.maximum(np.maximum(red, green), blue)
    inside = difference > max(3, CONTRAST_SHARE * float(np.quantile(difference[::4, ::4], 0.9)))
    is_plain = np.quantile(difference[np.ix_(ends, ends)], 0.75) <= PLAIN_NOISE
    if inside.mean() < 0.1 or not (is_plain or surround.max() < DARK_SURROUND or surround.min() > WHITE_SURROUND):
        return FieldOfView(WHOLE_FRAME, 1, tuple(surround.tolist()))
    columns, rows = (np.flatnonzero(counts > LINE_SHARE * counts.max()) for counts in (inside.sum(0), inside.sum(1)))
    box = (columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height)
    return FieldOfView(box, float(inside.mean()), tuple(surround.tolist()))


def field_mask(image: Image.Image) -> NDArray[np.bool_]:
    """[H, W]: the field of view. It is convex, so a shadow inside it stays part of it."""
    field, pixels = find_field(image), np.asarray(image, np.int16)
    if field.area == 1:
        return np.ones(pixels.shape[:2], bool)
    difference = np.abs(pixels - np.array(field.surround, np.int16)).max(2)
    level = max(3, CONTRAST_SHARE * float(np.quantile(difference[::4, ::4], 0.9)))
    lit = ndimage.minimum_filter(difference > level, 5)  # without noise and burnt-in text
    spans = [np.maximum.accumulate(np.flip(lit, axis), axis) for axis in (0, 1)]
    within = np.flip(spans[0], 0) & np.flip(spans[1], 1) & np.maximum.accumulate(lit, 0) & np.maximum.accumulate(lit, 1)
    return np.asarray(ndimage.maximum_filter(within, 5)) if within.any() else ~within


def field_box(image: Image.Image, field: FieldOfView) -> tuple[int, int, int, int]:
    """The pixels that `cut_to_field` keeps."""
    left, top, right, bottom = (round(edge) for edge in in_pixels(field.box, image.size))
    diameter = max(right - left, bottom - top)
    if SMALLEST_FIELD * min(image.size) <= diameter < FILLS_FRAME * max(image.size):
        return left, top, right, bottom
    return 0, 0, image.width, image.height


def cut_to_field(image: Image.Image) -> Image.Image:
    """The field of view alone, on black, however the camera framed it."""
    field = find_field(image)
    box = field_box(image, field)
    if field.is_round and max(field.surround) > BLACK:
        image = Image.fromarray(np.asarray(image) * field_mask(image)[..., None])
    return image.crop(box)


def in_pixels(box: Box, size: tuple[int, int]) -> Box:
    return box[0] * size[0], box[1] * size[1], box[2] * size[0], box[3] * size[1]
