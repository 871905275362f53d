"""Masks over their photograph."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from retlab.data.masks.annotations import Mask
from retlab.reports.pages import data_uri

COLOURS = ("#00d0ff", "#ffe000", "#ff50c8", "#40ff80", "#ff8000", "#a090ff", "#ffffff")  # to show on grey
HIT, FALSE_ALARM, MISS = "#00d0ff", "#ffe000", "#ff3020"
SIDE = 700


def class_colours(classes: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(classes)}


def outlined(image: Image.Image, masks: Mask, colours: Sequence[str] = COLOURS) -> np.ndarray:
    """[classes, H, W] on a dim grey copy. A large region is only tinted inside, so that its content shows."""
    green = np.asarray(image, np.float32)[..., 1:2]
    pixels = np.repeat(green * min(3, 140 / max(1, float(np.quantile(green[::4, ::4], 0.99)))), 3, 2)
    for index in np.argsort(-masks.sum((1, 2))):  # the smallest on top
        opacity = (masks[index] - 0.6 * ndimage.minimum_filter(masks[index], 9))[..., None]
        pixels += opacity * (np.array(ImageColor.getrgb(colours[index % len(colours)])) - pixels)
    return pixels.clip(0, 255).astype(np.uint8)


def with_errors(image: Image.Image, truth: Mask, called: Mask) -> np.ndarray:
    return outlined(image, np.stack([truth & called, called & ~truth, truth & ~called]), (HIT, FALSE_ALARM, MISS))


def as_jpeg(pixels: np.ndarray, side: int) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side))
    image.save(content := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return content.getvalue()


def picture(pixels: np.ndarray, field: Mask) -> str:
    """The field of view, for a page."""
    return data_uri(as_jpeg(pixels[field.any(1)][:, field.any(0)], SIDE), "jpeg")
