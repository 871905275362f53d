"""Augmenting photographs: rotation, crop and flip as one warp, then colour jitter."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from retlab.config.settings import AugmentSettings

LEVELS = np.arange(256.0)
GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Transform:
    """One draw of the augmentation. Lengths are shares of the image's side."""

    degrees: float = 0
    left: float = 0
    top: float = 0
    width: float = 1
    height: float = 1
    flip: bool = False
    brightness: float = 1
    contrast: float = 1
    saturation: float = 1

    @classmethod
    def draw(cls, random: np.random.Generator, settings: AugmentSettings) -> Transform:
        area = random.uniform(settings.min_scale, 1)
        widest = min(math.log(settings.max_aspect), -math.log(area))  # a wider crop wouldn't fit
        aspect = math.exp(random.uniform(-1, 1) * widest)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        return cls(
            degrees=random.uniform(-1, 1) * settings.rotation,
            left=random.random() * (1 - width),
            top=random.random() * (1 - height),
            width=width,
            height=height,
            flip=random.random() < settings.flip,
            brightness=1 + random.uniform(-1, 1) * settings.brightness,
            contrast=1 + random.uniform(-1, 1) * settings.contrast,
            saturation=1 + random.uniform(-1, 1) * settings.saturation,
        )

    def matrix(self, size: int) -> NDArray[np.float64]:
        """[2, 3], from a source pixel's (x, y, 1) to its place in the augmented image."""
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        to_centred = np.array([[1 / size, 0, 0.5 / size - 0.5], [0, 1 / size, 0.5 / size - 0.5], [0, 0, 1]])
        rotate = np.array([[cos, sin, 0.5 - self.left], [-sin, cos, 0.5 - self.top], [0, 0, 1]])
        crop = np.diag([1 / self.width, 1 / self.height, 1])
        flip = np.array([[-1, 0, 1], [0, 1, 0], [0, 0, 1]]) if self.flip else np.eye(3)
        to_pixels = np.array([[size, 0, -0.5], [0, size, -0.5]])
        return np.asarray(to_pixels @ flip @ crop @ rotate @ to_centred)

    def as_numbers(self, size: int) -> NDArray[np.float32]:
        """[9], for a device: the matrix, and then the three colour factors."""
        return np.array([*self.matrix(size).ravel(), self.brightness, self.contrast, self.saturation], np.float32)


@dataclass(frozen=True)
class Augmentation:
    """One augmentation of every photograph, which follows from the seed, the number and its fingerprint."""

    settings: AugmentSettings
    seed: int
    number: int

    def __call__(self, images: NDArray[np.uint8], seeds: list[int]) -> NDArray[np.uint8]:
        draws = (np.random.default_rng([self.seed, self.number, own]) for own in seeds)
        return apply_transforms(images, [Transform.draw(random, self.settings) for random in draws])


def apply_transforms(images: NDArray[np.uint8], transforms: list[Transform], reduction: int = 1) -> NDArray[np.uint8]:
    """uint8 [N, S, S, 3] to [N, S / reduction, S / reduction, 3].

    Brightness and contrast are one table of levels, and saturation one matrix.
    """
    size, side = images.shape[1], images.shape[1] // reduction
    result = np.empty((len(images), side, side, 3), np.uint8)
    for image, transform, out in zip(images, transforms, result, strict=True):
        warped = cv2.warpAffine(image, transform.matrix(size), (size, size), flags=cv2.INTER_LINEAR)
        if reduction > 1:
            warped = cv2.resize(warped, (side, side), interpolation=cv2.INTER_AREA)
        brightened = (LEVELS * transform.brightness).clip(max=255)
        _, capped = cv2.threshold(warped, round(255 / max(1, transform.brightness)), 0, cv2.THRESH_TRUNC)
        grey = transform.brightness * (GREY_WEIGHTS @ cv2.mean(capped)[:3])  # the brightened image's mean
        levels = (grey + transform.contrast * (brightened - grey)).clip(0, 255).round().astype(np.uint8)
        saturating = transform.saturation * np.eye(3) + (1 - transform.saturation) * GREY_WEIGHTS
        cv2.transform(cv2.LUT(warped, levels), saturating, out)
    return result
