"""High-frequency token scores on a CPU: equations 8 to 23 of the RetMAE paper.

One image at a time, so that its maps stay in the cache, and without torch, so that Ray's data workers start quickly.
"""

from __future__ import annotations

import functools

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from retlab.config.settings import FrequencySettings
from retlab.errors import UserError
from retlab.frequency.filters import banded_gaussian, blurs, butterworth, gaussian

Map = NDArray[np.float32]  # [H, W]
SLIDING_RADIUS = 6  # up to here, a sliding window beats a matrix product
BAND_ROWS = 32


def token_scores(
    images: ArrayLike, patch_size: int = 14, settings: FrequencySettings | None = None
) -> NDArray[np.float32]:
    """Each patch's mean high-frequency magnitude: uint8 [N, H, W, 3] to float32 [N, tokens], row-major."""
    pixels = np.asarray(images)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] != 3:
        raise UserError(f"token_scores takes uint8 [N, H, W, 3], not {pixels.dtype} {list(pixels.shape)}.")
    count, height, width, _ = pixels.shape
    if not 0 < patch_size <= min(height, width) or height % patch_size or width % patch_size:
        raise UserError(f"Images of {height} x {width} pixels don't divide into patches of {patch_size}.")
    scores = np.empty((count, (height // patch_size) * (width // patch_size)), np.float32)
    for row, image in zip(scores, pixels, strict=True):
        strips = high_frequency_map(image, settings or FrequencySettings()).reshape(-1, patch_size, width).sum(1)
        row[:] = strips.reshape(-1, patch_size).sum(1) / patch_size**2  # equation 22
    return scores


def top_tokens(scores: NDArray[np.float32], ratio: float) -> NDArray[np.int64]:
    """Equation 23: [N, tokens] to the indices [N, k] of the highest scores. Ties go to the lower index."""
    return np.sort(np.argsort(-scores, axis=1, kind="stable")[:, : top_count(scores.shape[1], ratio)], axis=1)


def top_count(tokens: int, ratio: float) -> int:
    return max(1, round(tokens * ratio))


def high_frequency_map(image: NDArray[np.uint8], settings: FrequencySettings) -> Map:
    """uint8 [H, W, 3] to float32 [H, W]."""
    height, width, _ = image.shape
    field_blur, green_blur = blurs(settings, height, width)
    red, green, blue = cv2.split(image)

    grey = red.astype(np.int16) + green + blue  # equation 8, up to a factor that the threshold cancels
    inside = grey > int(settings.fov_threshold * int(grey.max()))  # equations 9 and 10
    field = _blur(inside.astype(np.float32), *field_blur)  # equations 11 and 12

    low, high = int(green.min()), int(green.max())
    softened = _blur((green - low) * field, *green_blur)  # equations 13 and 14, with the division left for later
    spectrum = cv2.dft(softened) * _packed_gain(height, width, settings.cutoff, settings.order)  # equations 15 to 18
    magnitude: Map = np.abs(cv2.idft(spectrum, flags=cv2.DFT_REAL_OUTPUT), dtype=np.float32)  # equations 19 and 20
    magnitude *= 1 / (height * width * max(1, high - low))
    magnitude *= field > (settings.boundary if settings.boundary < 1 else np.inf)  # equation 21; sums can round past 1
    return magnitude


def _blur(values: Map, sigma: float, radius: int) -> Map:
    """A separable Gaussian with zeros outside."""
    if radius <= SLIDING_RADIUS:
        weights = gaussian(sigma, radius)
        return np.asarray(cv2.sepFilter2D(values, -1, weights, weights, borderType=cv2.BORDER_CONSTANT))
    down, blurred = np.empty_like(values), np.empty_like(values)
    for source, target in ((values, down), (down.T, blurred.T)):
        matrix = banded_gaussian(len(source), sigma, radius)
        for top in range(0, len(source), BAND_ROWS):
            rows, band = slice(top, top + BAND_ROWS), slice(max(0, top - radius), top + BAND_ROWS + radius)
            np.matmul(matrix[rows, band], source[band], out=target[rows])
    return blurred


@functools.lru_cache(maxsize=8)
def _packed_gain(height: int, width: int, cutoff: float, order: int) -> Map:
    """In OpenCV's packed layout. Real and imaginary parts alternate along rows, but down the purely real columns."""
    across = (np.arange(width) + 1) // 2
    is_real = (across == 0) | (2 * across == width)
    rows = np.arange(height)[:, None]
    down = np.where(is_real, (rows + 1) // 2, np.minimum(rows, height - rows))
    return butterworth(np.hypot(down, across), cutoff, order)
