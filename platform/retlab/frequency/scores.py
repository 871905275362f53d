"""High-frequency token scores: equations 8 to 23 of the RetMAE paper."""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d

from retlab.config.settings import FrequencySettings
from retlab.errors import UserError

REFERENCE_SIZE = 224  # the sigmas and the radius are stated at this size
NEGLIGIBLE = 1e-9  # products of smaller weights are subnormal floats, on which a CPU is many times slower
IMAGES_PER_PASS = 4  # their intermediate maps stay in a CPU's cache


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
    for start in range(0, count, IMAGES_PER_PASS):
        part = slice(start, start + IMAGES_PER_PASS)
        magnitude = high_frequency_map(torch.from_numpy(pixels[part].copy()), settings or FrequencySettings())
        scores[part] = avg_pool2d(magnitude[:, None], patch_size).flatten(1).numpy()  # equation 22
    return scores


def top_tokens(scores: NDArray[np.float32], ratio: float) -> NDArray[np.int64]:
    """Equation 23: [N, tokens] to the indices [N, k] of the highest scores. Ties go to the lower index."""
    count = max(1, round(scores.shape[1] * ratio))
    return np.sort(np.argsort(-scores, axis=1, kind="stable")[:, :count], axis=1)


def high_frequency_map(images: Tensor, settings: FrequencySettings) -> Tensor:
    """uint8 [N, H, W, 3] to float32 [N, H, W]."""
    height, width = images.shape[1:3]
    scale = max(height, width) / REFERENCE_SIZE
    red, green, blue = (channel.float() for channel in images.unbind(-1))

    grey = red + green + blue  # equation 8, up to a factor that the threshold cancels
    inside = grey.gt_(settings.fov_threshold * grey.amax((1, 2), keepdim=True))  # equations 9 and 10
    sigma = settings.fov_sigma * scale
    field = _blur(inside, sigma, int(6 * sigma + 1) // 2).clamp_(0, 1)  # equations 11 and 12

    low, high = green.amin((1, 2), keepdim=True), green.amax((1, 2), keepdim=True)
    green = (green - low) / (high - low).clamp_min(1)  # equation 13; a range of whole numbers is 0 or at least 1
    green = _blur(green * field, settings.blur_sigma * scale, round(settings.blur_radius * scale))  # equation 14

    gain = _butterworth(height, width, settings.cutoff, settings.order).to(images.device)
    high_pass: Tensor = torch.fft.irfft2(torch.fft.rfft2(green) * gain, s=(height, width))  # equations 15 to 19
    return high_pass.abs_().mul_(field.gt_(settings.boundary))  # equations 20 and 21


def _blur(maps: Tensor, sigma: float, radius: int) -> Tensor:
    """A separable Gaussian with zeros outside, as two matrix products."""
    down, across = (_banded_gaussian(size, sigma, radius).to(maps.device) for size in maps.shape[1:])
    return down @ (maps @ across)


@functools.lru_cache(maxsize=8)
def _banded_gaussian(size: int, sigma: float, radius: int) -> Tensor:
    offsets = np.subtract.outer(np.arange(size), np.arange(size))
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= radius)
    weights /= np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).sum()
    weights[weights < NEGLIGIBLE] = 0
    return torch.from_numpy(weights).float()


@functools.lru_cache(maxsize=8)
def _butterworth(height: int, width: int, cutoff: float, order: int) -> Tensor:
    """Equation 17 on the real FFT's half plane: [H, W // 2 + 1]."""
    distance = np.hypot(np.fft.fftfreq(height, 1 / height)[:, None], np.fft.rfftfreq(width, 1 / width))
    with np.errstate(divide="ignore", over="ignore"):
        return torch.from_numpy(1 / (1 + (cutoff / distance) ** (2 * order))).float()
