"""The two fixed filters of the token scores, as arrays."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from retlab.config.settings import FrequencySettings

REFERENCE_SIZE = 224  # the sigmas and the radius are stated at this size
NEGLIGIBLE = 1e-9  # products of smaller weights are subnormal floats, on which a CPU is many times slower
Blur = tuple[float, int]  # sigma and radius, in pixels


def blurs(settings: FrequencySettings, height: int, width: int) -> tuple[Blur, Blur]:
    """That of the field of view (equation 11), and that of the green channel (equation 14)."""
    scale = max(height, width) / REFERENCE_SIZE
    sigma = settings.fov_sigma * scale
    return (sigma, int(6 * sigma + 1) // 2), (settings.blur_sigma * scale, round(settings.blur_radius * scale))


@functools.lru_cache(maxsize=8)
def gaussian(sigma: float, radius: int) -> NDArray[np.float32]:
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights /= weights.sum()
    return np.where(weights < NEGLIGIBLE, 0, weights).astype(np.float32)


@functools.lru_cache(maxsize=8)
def banded_gaussian(size: int, sigma: float, radius: int) -> NDArray[np.float32]:
    """[size, size]. A product with it blurs along one axis, with zeros outside."""
    offsets = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    return np.asarray(np.append(gaussian(sigma, radius)[radius:], 0)[offsets.clip(max=radius + 1)], np.float32)


def butterworth(distance: NDArray[np.floating], cutoff: float, order: int) -> NDArray[np.float32]:
    """Equation 17: the high-pass gain at distances from zero frequency, in cycles per image."""
    with np.errstate(divide="ignore", over="ignore"):
        gain = 1 / (1 + (cutoff / distance) ** (2 * order))
    return np.where(gain < NEGLIGIBLE, 0, gain).astype(np.float32)
