"""Heat maps and masks, drawn over a grey copy of their photograph."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont
from scipy import ndimage

from retlab.data.annotations import Mask
from retlab.reports.pages import data_uri

HEAT_SIDE, CAPTION_HEIGHT, PAGE_SIDE = 448, 26, 700
FULL_HEAT = 50  # the one scale of all maps: a rise of 0.5 in the log-odds, from a hundredth of the picture
COLOURS = ("#00d0ff", "#ffe000", "#ff50c8", "#40ff80", "#ff8000", "#a090ff", "#ffffff")  # of classes
HIT, FALSE_ALARM, MISS = "#00d0ff", "#ffe000", "#ff3020"


def heat_overlay(pixels: NDArray[np.uint8], heat: NDArray[np.float32], caption: str) -> bytes:
    """A JPEG of what the encoder saw, beside a grey copy that is red, and then yellow, where the score was raised."""
    from matplotlib import font_manager  # slow to import

    size = (HEAT_SIDE, HEAT_SIDE)
    seen = Image.fromarray(pixels).resize(size)
    density = np.asarray(Image.fromarray(heat * heat.size).resize(size))
    level = (density / FULL_HEAT).clip(0, 1)[..., None]
    colours = (255, 0, 0) + level * (0, 255, 0)
    opacity = 0.8 * np.minimum(3 * level, 1)  # it rises fast, so that a small lesion still shows beside a large one
    overlaid = (1 - opacity) * _grey(seen, 170) + opacity * colours

    panels = np.hstack([np.asarray(seen), overlaid.clip(0, 255).astype(np.uint8)])
    page = Image.fromarray(np.pad(panels, ((CAPTION_HEIGHT, 0), (0, 0), (0, 0))))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 15)
    ImageDraw.Draw(page).text((6, 4), f"{' '.join(caption.split())}. For research, not for diagnosis.", "white", font)
    return as_jpeg(np.asarray(page), page.width)


def class_colours(classes: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(classes)}


def outlined(image: Image.Image, masks: Mask, colours: Sequence[str] = COLOURS) -> np.ndarray:
    """[classes, H, W] on a dim grey copy. A large region is only tinted inside, so that its content shows."""
    pixels = _grey(image, 140)
    for index in np.argsort(-masks.sum((1, 2))):  # the smallest on top
        opacity = (masks[index] - 0.6 * ndimage.minimum_filter(masks[index], 9))[..., None]
        pixels += opacity * (np.array(ImageColor.getrgb(colours[index % len(colours)])) - pixels)
    return pixels.clip(0, 255).astype(np.uint8)


def with_errors(image: Image.Image, truth: Mask, called: Mask) -> np.ndarray:
    return outlined(image, np.stack([truth & called, called & ~truth, truth & ~called]), (HIT, FALSE_ALARM, MISS))


def picture(pixels: np.ndarray, field: Mask) -> str:
    """The field of view, for a page."""
    return data_uri(as_jpeg(pixels[field.any(1)][:, field.any(0)], PAGE_SIDE), "jpeg")


def as_jpeg(pixels: np.ndarray, longest_side: int) -> bytes:
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.save(content, "JPEG", quality=88, subsampling=0)
    return content.getvalue()


def _grey(image: Image.Image, brightest: float) -> NDArray[np.float32]:
    """[H, W, 3] of the green channel, which shows vessels and lesions best."""
    green = np.asarray(image, np.float32)[..., 1:2]
    gain = min(3, brightest / max(1, float(np.quantile(green[::4, ::4], 0.99))))
    return np.repeat(green * gain, 3, 2)
