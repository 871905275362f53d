"""Training views: rotation, crop and flip as one kornia warp, then colour jitter."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from kornia import enhance
from kornia.geometry.transform import warp_affine
from numpy.typing import NDArray

from retlab.config.settings import AugmentSettings

IMAGES_PER_PASS = 4  # their float copies stay in a CPU's cache


@dataclass(frozen=True)
class View:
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
    def draw(cls, random: np.random.Generator, settings: AugmentSettings) -> View:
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
        """[2, 3], from a source pixel's (x, y, 1) to its place in the view."""
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        to_centred = np.array([[1 / size, 0, 0.5 / size - 0.5], [0, 1 / size, 0.5 / size - 0.5], [0, 0, 1]])
        rotate = np.array([[cos, sin, 0.5 - self.left], [-sin, cos, 0.5 - self.top], [0, 0, 1]])
        crop = np.diag([1 / self.width, 1 / self.height, 1])
        flip = np.array([[-1, 0, 1], [0, 1, 0], [0, 0, 1]]) if self.flip else np.eye(3)
        to_pixels = np.array([[size, 0, -0.5], [0, size, -0.5]])
        return np.asarray(to_pixels @ flip @ crop @ rotate @ to_centred)


@dataclass(frozen=True)
class Augmentation:
    """One view of every photograph, which follows from the seed, the number and its fingerprint."""

    settings: AugmentSettings
    seed: int
    number: int

    def __call__(self, images: NDArray[np.uint8], seeds: list[int]) -> NDArray[np.uint8]:
        draws = (np.random.default_rng([self.seed, self.number, own]) for own in seeds)
        return apply_views(images, [View.draw(random, self.settings) for random in draws])


def apply_views(images: NDArray[np.uint8], views: list[View]) -> NDArray[np.uint8]:
    """uint8 [N, S, S, 3] in and out."""
    size = images.shape[1]
    matrices = torch.from_numpy(np.stack([view.matrix(size) for view in views])).float()
    colours = torch.tensor([[view.brightness, view.contrast, view.saturation] for view in views], dtype=torch.float32)
    result = np.empty_like(images)
    for start in range(0, len(images), IMAGES_PER_PASS):
        part = slice(start, start + IMAGES_PER_PASS)
        brightness, contrast, saturation = colours[part].T
        pixels = torch.from_numpy(images[part].transpose(0, 3, 1, 2).copy()).float().div_(255)
        pixels = warp_affine(pixels, matrices[part], (size, size))
        pixels = enhance.adjust_brightness_accumulative(pixels, brightness)
        pixels = enhance.adjust_contrast_with_mean_subtraction(pixels, contrast)
        pixels = enhance.adjust_saturation_with_gray_subtraction(pixels, saturation)
        result[part] = pixels.mul_(255).round_().byte().permute(0, 2, 3, 1).numpy()
    return result
