"""Fixed changes to an encoder's input, uint8 [N, S, S, 3]: a stress test's shifts, other cameras, and quarters."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from retlab.data.lesions import FIELD_LEVEL

Pixels = NDArray[np.uint8]
Alteration = Callable[[Pixels, list[int]], Pixels]  # an `Augmentation` too. Its repr is its key in a cache


def _blurred(image: Image.Image, deviation: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(deviation * image.width))


def _scaled(image: Image.Image | NDArray[Any], gains: Any) -> Image.Image:
    return Image.fromarray((np.asarray(image) * np.array(gains)).round().clip(0, 255).astype(np.uint8))


def _compressed(image: Image.Image, quality: int) -> Image.Image:
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(content)


def _cropped(image: Image.Image, share: float, left: float = 0.5, top: float = 0.5) -> Image.Image:
    x, y = (image.width * (1 - share) * place for place in (left, top))
    return image.resize(image.size, Image.Resampling.BICUBIC, (x, y, x + share * image.width, y + share * image.width))


SHIFTS: dict[str, tuple[Callable[[Image.Image, Any], Image.Image], tuple[Any, ...]]] = {  # at strengths 1, 2 and 3
    "blur": (_blurred, (0.003, 0.006, 0.012)),
    "dim": (_scaled, (0.7, 0.45, 0.25)),
    "tint": (_scaled, ((0.9, 1.05, 1.15), (0.8, 1.1, 1.3), (0.65, 1.2, 1.6))),
    "compress": (_compressed, (50, 25, 10)),
    "crop": (_cropped, (0.9, 0.75, 0.6)),
}


@dataclass(frozen=True)
class Shift:
    """One way in which another clinic's photographs may be worse."""

    kind: str
    strength: int

    def __call__(self, images: Pixels, seeds: list[int]) -> Pixels:
        change, amounts = SHIFTS[self.kind]
        return np.array([change(Image.fromarray(image), amounts[self.strength - 1]) for image in images])

    def __str__(self) -> str:
        return f"{self.kind} {self.strength}"


@dataclass(frozen=True)
class OtherCamera:
    """Each photograph as some other camera might have taken it. Its seed decides which."""

    def __call__(self, images: Pixels, seeds: list[int]) -> Pixels:
        return np.array([_by_random_camera(image, seed) for image, seed in zip(images, seeds, strict=True)])

    def __str__(self) -> str:
        return "another camera"


def _by_random_camera(pixels: Pixels, seed: int) -> Image.Image:
    """With a narrower field, other colours and contrast, fewer pixels, and more compression."""
    random = np.random.default_rng(seed)
    field = pixels.max(2, keepdims=True) > FIELD_LEVEL
    narrower = np.asarray(_cropped(Image.fromarray(pixels), random.uniform(0.85, 1))) * field
    gamma = np.exp(random.normal(0, 0.15))
    gains = np.exp(random.normal(0, [0.08, 0.15, 0.25]))  # cameras differ most in blue
    recoloured = _scaled(255 * (narrower / 255) ** gamma, gains)
    side = round(len(pixels) * random.uniform(0.45, 1))
    reduced = _compressed(recoloured.resize((side, side)), quality=int(random.integers(60, 95)))
    return reduced.resize(recoloured.size)


@dataclass(frozen=True)
class Quarter:
    """A quarter of the input, enlarged to the whole."""

    number: int  # from 0, in reading order
    after: Alteration | None = None

    def __call__(self, images: Pixels, seeds: list[int]) -> Pixels:
        images = self.after(images, seeds) if self.after else images
        return np.array([_cropped(Image.fromarray(image), 0.5, self.number % 2, self.number // 2) for image in images])

    def __str__(self) -> str:
        return f"quarter {self.number + 1}" + (f" of {self.after}" if self.after else "")
