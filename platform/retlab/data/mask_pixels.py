"""A mask file's pixels as colours, and the colour of a palette that each pixel stands for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Colour = tuple[int, ...]  # red, green, blue and opacity. A class number is a very dark grey
Pixels = NDArray[np.uint8]  # [H, W, 4]
Labels = NDArray[np.uint8]  # [H, W]: places in a palette

CLEAR: Colour = (0, 0, 0, 0)
BLACK: Colour = (0, 0, 0, 255)
WHITE: Colour = (255, 255, 255, 255)
NOISE = 16  # grey levels, by which compression may move a flat colour
FAINT = 2 * NOISE  # marks that are no stronger are class numbers, which compression destroys
VIVID = 175  # compression leaves no stray hue that is as strong
HALF = 0.495  # so that 127 is half of 255
EDGE = np.ones((5, 5), np.uint8)  # the most that a soft edge spans


def colour_pixels(mask: Image.Image) -> Pixels:
    """Each pixel is either opaque or `CLEAR`."""
    if mask.mode.startswith(("I", "F")):
        mask = Image.fromarray(_as_grey(np.asarray(mask)))
    pixels = np.array(mask.convert("RGBA"))
    if mask.has_transparency_data:
        is_clear = pixels[..., 3] <= pixels[..., 3].max() // 2
        pixels[..., 3] = 255
        is_drawn_on_black = np.mean(~is_clear & (packed(pixels) == packed(BLACK))) > 0.5
        pixels[is_clear] = BLACK if is_drawn_on_black else CLEAR
    return pixels


def label_pixels(pixels: Pixels, palette: Sequence[Colour]) -> Labels:
    """The palette starts with the background. A shade is marked if it is at least half of the faintest mark."""
    labels = np.zeros(pixels.shape[:2], np.uint8)
    background, *marks = palette
    if not marks:
        return labels
    differs = packed(pixels) != packed(background)
    codes, places = np.unique(packed(pixels)[differs], return_inverse=True)
    colours = unpacked(codes)
    errors = np.stack([_squared_error(colours, mark) for mark in marks])  # [marks, colours]
    faintest = min(distance(mark, background) for mark in marks)
    is_marked = np.abs(colours - background).max(1) >= HALF * faintest
    labels[differs] = np.where(is_marked, 1 + errors.argmin(0), 0)[places]
    has_shades = errors.min(0).any()
    return _without_halos(labels, pixels, palette) if has_shades and len(marks) > 1 else labels


def palette_of(background: Colour, colours: Iterable[Colour]) -> list[Colour]:
    """The background, and then the other colours from the faintest to the strongest."""
    return sorted({background, *colours}, key=lambda colour: (_squared_error(np.array(colour), background), colour))


def distance(first: Colour, second: Colour) -> int:
    return max(abs(own - other) for own, other in zip(first, second, strict=True))


def share_a_hue(colours: NDArray[np.integer] | Colour, other: Colour, background: Colour) -> NDArray[np.bool_]:
    """Whether they lead away from the background as `other` does, to within 50 degrees. A blend is 45 away at most."""
    steps, direction = np.subtract(colours, background), np.subtract(other, background)
    lengths = np.linalg.norm(steps, axis=-1) * np.linalg.norm(direction)
    return np.asarray(steps @ direction >= np.cos(np.radians(50)) * lengths)


def colour_name(colour: Colour) -> str:
    """A grey's value, or else six hexadecimal digits."""
    red, green, blue, _ = colour
    if colour == CLEAR:
        return "transparent"
    return str(red) if red == green == blue else f"{red:02x}{green:02x}{blue:02x}"


def packed(pixels: Pixels | Colour) -> NDArray[np.uint32]:
    """One number for each colour: [..., 4] to [...]."""
    return np.ascontiguousarray(pixels, np.uint8).view(np.uint32)[..., 0]


def unpacked(codes: NDArray[np.uint32]) -> NDArray[np.int32]:
    return codes.view(np.uint8).reshape(-1, 4).astype(np.int32)


def _as_grey(values: NDArray[np.number]) -> NDArray[np.uint8]:
    """Probabilities and 16-bit greys fill 0 to 255. Class numbers stay as they are."""
    values = np.nan_to_num(values).clip(0)
    if values.dtype.kind == "f" and values.max() <= 1 and (values % 1).any():
        values = np.round(255 * values)
    elif values.max() > 255:
        values = np.ceil(values / 257)
    return np.asarray(values.clip(0, 255), np.uint8)


def _without_halos(labels: Labels, pixels: Pixels, palette: Sequence[Colour]) -> Labels:
    """The soft edge of a white mark on black passes through grey, which isn't the grey class."""
    fainter, stronger = cv2.erode(labels, EDGE), cv2.dilate(labels, EDGE)
    on_edge = (fainter < labels) & (labels < stronger)
    sides = np.stack([fainter[on_edge], stronger[on_edge]]).astype(np.intp)  # [2, pixels on an edge]
    errors = _squared_error(np.array(palette)[sides], pixels[on_edge])
    labels[on_edge] = np.where(errors[1] <= errors[0], sides[1], sides[0])
    return labels


def _squared_error(colours: NDArray[np.integer], other: Pixels | Colour) -> NDArray[np.integer]:
    return np.asarray(np.square(colours - other).sum(-1))
